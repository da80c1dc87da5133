"""Logging, GPUs and processes. Nothing here imports the rest of towerflow."""
