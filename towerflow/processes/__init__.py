"""Starting other Python processes, and sending them messages, code and settings."""
