"""Whole scripts as a user would write them. Each is measured in a new process and an empty folder."""
