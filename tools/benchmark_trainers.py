#!/usr/bin/env python
"""Forward to `python tools/benchmark.py trainers`."""

import sys

from benchmark import main

if __name__ == "__main__":
    main(["trainers", *sys.argv[1:]])
