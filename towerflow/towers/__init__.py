"""Towers on devices: where they run, what they compute, and how their gradients meet."""
