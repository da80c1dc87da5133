"""Another name for `towerflow.processes.process`, which copies of the released recipes import."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("towerflow.processes.process")
