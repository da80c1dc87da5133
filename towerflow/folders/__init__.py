"""Files and folders that survive a kill: atomic writes, locks, and the pointer to the newest checkpoint."""
