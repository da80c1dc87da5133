#!/usr/bin/env python
"""Forward to `python tools/benchmark.py gpu`."""

import sys

from benchmark import main

if __name__ == "__main__":
    main(["gpu", *sys.argv[1:]])
