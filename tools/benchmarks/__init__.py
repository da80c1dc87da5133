"""The benchmarks that `tools/benchmark.py` runs. Each is a row, which the command line selects by name.

All of them time and print through `timing`. The rows in `data_loading`, `long_run`, `trainers`, `scaling` and `gpu`
run in the command's own process. Those in `comparisons` use `processes` to start each engine apart from the others:
either an endless training loop from `engines`, or a whole script from `programs`.
"""
