#!/usr/bin/env python
"""Forward to `python tools/benchmark.py scaling`."""

import sys

from benchmark import main

if __name__ == "__main__":
    main(["scaling", *sys.argv[1:]])
