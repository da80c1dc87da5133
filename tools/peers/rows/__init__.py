"""What is compared, and the targets."""

from peers.rows import growth, saving, stepping, whole_runs

COMPARISONS = [*stepping.COMPARISONS, *whole_runs.COMPARISONS, *saving.COMPARISONS, *growth.COMPARISONS]
