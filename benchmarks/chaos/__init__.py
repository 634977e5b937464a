"""Trees of tasks on real processes that are killed at random: `python -m benchmarks.chaos`."""
