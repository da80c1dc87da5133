#!/usr/bin/env python
"""Forward to `python tools/benchmark.py data`."""

import sys

from benchmark import main

if __name__ == "__main__":
    main(["data", *sys.argv[1:]])
