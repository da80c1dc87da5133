"""The benchmarks that `tools/benchmark.py` runs. Each is a row, which the command line selects by name.

All of them time and print through `timing`. The rows in `data_loading`, `long_run`, `trainers` and `gpu` run in the
command's own process. Those in `comparisons` start each engine apart from the others, and print through `reports`.
An engine is either a whole script from `programs`, which `processes` runs, or an endless loop from `engines`,
`validation`, `features` or `chief_time`, which `turns` forks from a `template` and runs in turns.
"""
