"""The parts of tools/benchmark.py.

`rows` says what is compared. It starts `engines`, which stay alive and take turns, and `programs`, which run once.
"""
