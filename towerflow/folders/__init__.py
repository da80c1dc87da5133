"""Files and folders that survive a kill: atomic writes, locks, the pointer to the newest checkpoint, and stores."""
