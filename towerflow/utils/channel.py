"""Another name for `towerflow.processes.channel`, which copies of the released recipes import."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("towerflow.processes.channel")
