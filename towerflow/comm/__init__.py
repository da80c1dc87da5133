"""Collectives between devices, on shared memory or torch.distributed. They move bytes and never run the model."""
