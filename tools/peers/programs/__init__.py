"""Whole programs as a user would write them, each measured in a new process and an empty folder."""
