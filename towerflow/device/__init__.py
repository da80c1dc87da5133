"""What runs on each device: its copy of the model, the towers' forward and backward passes, and the update."""
