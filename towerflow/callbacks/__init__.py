"""Everything that happens around the steps."""

from towerflow.callbacks.base import Callback, ProxyCallback
from towerflow.callbacks.gpu import GPUUtilizationTracker
from towerflow.callbacks.inference import DataParallelInferenceRunner, InferenceRunner
from towerflow.callbacks.inferencers import ClassificationError, Inferencer, ScalarStats
from towerflow.callbacks.monitors import JSONWriter, MonitorBase, Monitors, ScalarPrinter
from towerflow.callbacks.param import HyperParam, HyperParamSetter, ObjAttrParam, ScheduledHyperParamSetter
from towerflow.callbacks.progress import EstimatedTimeLeft, ProgressBar, ThroughputTracker
from towerflow.callbacks.saver import MaxSaver, MinSaver, ModelSaver
from towerflow.callbacks.trigger import PeriodicTrigger

__all__ = [
    "Callback",
    "ClassificationError",
    "DataParallelInferenceRunner",
    "EstimatedTimeLeft",
    "GPUUtilizationTracker",
    "HyperParam",
    "HyperParamSetter",
    "InferenceRunner",
    "Inferencer",
    "JSONWriter",
    "MaxSaver",
    "MinSaver",
    "ModelSaver",
    "MonitorBase",
    "Monitors",
    "ObjAttrParam",
    "PeriodicTrigger",
    "ProgressBar",
    "ProxyCallback",
    "ScalarPrinter",
    "ScalarStats",
    "ScheduledHyperParamSetter",
    "ThroughputTracker",
]
