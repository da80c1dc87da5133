"""Each engine's way to train a Case without end. These run in the measured processes."""
