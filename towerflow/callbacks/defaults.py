"""What a config gets when it leaves `extra_callbacks` or `monitors` out."""

import importlib.util

from towerflow.callbacks.base import Callback
from towerflow.callbacks.events import TFEventWriter
from towerflow.callbacks.monitors import JSONWriter, MonitorBase, ScalarPrinter
from towerflow.callbacks.progress import ProgressBar
from towerflow.callbacks.recorder import RunRecorder
from towerflow.utils import logger


def DEFAULT_CALLBACKS() -> list[Callback]:
    """Return a new ProgressBar and a new RunRecorder, which are the default `extra_callbacks`."""
    return [ProgressBar(), RunRecorder()]


def DEFAULT_MONITORS() -> list[MonitorBase]:
    """Return a new JSONWriter and ScalarPrinter, after a TFEventWriter if tensorboard is installed."""
    monitors: list[MonitorBase] = [JSONWriter(), ScalarPrinter(enable_step=None)]
    if importlib.util.find_spec("tensorboard"):
        return [TFEventWriter(), *monitors]
    if logger.get_logger_dir():
        logger.info("No TensorBoard events are written. For them: pip install tensorboard")
    return monitors
