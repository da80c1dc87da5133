"""Every interpreter that the tests start runs this, as conftest.py puts this folder on PYTHONPATH."""

import atexit
import contextlib
import gc
import os
import sys

import deferred_dynamo

# Importing torch makes a million objects that all stay. Walking them, again and again at the start and once more at
# the exit, is a third of a short program's time.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
if os.environ.get(deferred_dynamo.VARIABLE):
    deferred_dynamo.install()


@contextlib.contextmanager
def _simulating_gpus(module):
    yield
    from tests.support import simulated_gpu

    simulated_gpu.install()


if "TOWERFLOW_TEST_SIMULATES_GPUS" in os.environ:  # only once torch is imported, which most data processes never do
    from towerflow.processes.import_watcher import ImportWatcher

    sys.path.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))
    ImportWatcher(_simulating_gpus).watch("torch")
