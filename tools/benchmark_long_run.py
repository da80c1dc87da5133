#!/usr/bin/env python
"""Forward to `python tools/benchmark.py long-run`."""

import sys

from benchmark import main

if __name__ == "__main__":
    main(["long-run", *sys.argv[1:]])
