"""Dividing a model's weights, gradients and optimizer state among the devices."""
