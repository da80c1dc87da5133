"""Small helpers: the log, argument checks, seeding, nested values, and facts about the machine and its GPUs."""
