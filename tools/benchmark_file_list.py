#!/usr/bin/env python
"""Forward to `python tools/benchmark.py file-list`."""

import sys

from benchmark import main

if __name__ == "__main__":
    main(["file-list", *sys.argv[1:]])
