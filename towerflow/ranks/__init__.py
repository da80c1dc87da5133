"""Towers as the ranks of `torch.distributed`, whether they share a device or not."""
