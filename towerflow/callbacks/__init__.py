"""The built-in callbacks and monitors, which do everything that happens around the training steps."""

from towerflow.callbacks.actions import CallbackFactory, RunOp, RunUpdateOps, SendStat, StartProcOrThread
from towerflow.callbacks.base import Callback, ProxyCallback
from towerflow.callbacks.defaults import DEFAULT_CALLBACKS, DEFAULT_MONITORS
from towerflow.callbacks.ema import WeightEMA
from towerflow.callbacks.events import TFEventWriter
from towerflow.callbacks.gpu import GPUUtilizationTracker
from towerflow.callbacks.hyper_file import HumanHyperParamSetter
from towerflow.callbacks.inference import DataParallelInferenceRunner, InferenceRunner
from towerflow.callbacks.inferencers import (
    BinaryClassificationStats,
    ClassificationError,
    Inferencer,
    ScalarStats,
    TorchMetric,
)
from towerflow.callbacks.memory import GPUMemoryTracker, HostMemoryTracker, PeakMemoryTracker
from towerflow.callbacks.mlflow_monitor import MLflowMonitor
from towerflow.callbacks.monitors import JSONWriter, MonitorBase, Monitors, ScalarPrinter
from towerflow.callbacks.param import (
    HyperParam,
    HyperParamSetter,
    HyperParamSetterWithFunc,
    ObjAttrParam,
    ScheduledHyperParamSetter,
)
from towerflow.callbacks.profiler import ProfilerWindow
from towerflow.callbacks.progress import EstimatedTimeLeft, ProgressBar, ThroughputTracker
from towerflow.callbacks.recorder import RunRecorder
from towerflow.callbacks.saver import MaxSaver, MinSaver, ModelSaver
from towerflow.callbacks.scheduler import LRSchedulerCallback
from towerflow.callbacks.summary import GradientNormTracker, MergeAllSummaries, MovingAverageSummary
from towerflow.callbacks.tensors import DumpTensors, TensorPrinter
from towerflow.callbacks.trigger import EnableCallbackIf, PeriodicCallback, PeriodicTrigger
from towerflow.callbacks.wandb_monitor import WandbMonitor
from towerflow.callbacks.watching import EarlyStopping, StatMonitorParamSetter

__all__ = [
    "DEFAULT_CALLBACKS",
    "DEFAULT_MONITORS",
    "BinaryClassificationStats",
    "Callback",
    "CallbackFactory",
    "ClassificationError",
    "DataParallelInferenceRunner",
    "DumpTensors",
    "EarlyStopping",
    "EnableCallbackIf",
    "EstimatedTimeLeft",
    "GPUMemoryTracker",
    "GPUUtilizationTracker",
    "GradientNormTracker",
    "HostMemoryTracker",
    "HumanHyperParamSetter",
    "HyperParam",
    "HyperParamSetter",
    "HyperParamSetterWithFunc",
    "InferenceRunner",
    "Inferencer",
    "JSONWriter",
    "LRSchedulerCallback",
    "MLflowMonitor",
    "MaxSaver",
    "MergeAllSummaries",
    "MinSaver",
    "ModelSaver",
    "MonitorBase",
    "Monitors",
    "MovingAverageSummary",
    "ObjAttrParam",
    "PeakMemoryTracker",
    "PeriodicCallback",
    "PeriodicTrigger",
    "ProfilerWindow",
    "ProgressBar",
    "ProxyCallback",
    "RunOp",
    "RunRecorder",
    "RunUpdateOps",
    "ScalarPrinter",
    "ScalarStats",
    "ScheduledHyperParamSetter",
    "SendStat",
    "StartProcOrThread",
    "StatMonitorParamSetter",
    "TFEventWriter",
    "TensorPrinter",
    "ThroughputTracker",
    "TorchMetric",
    "WandbMonitor",
    "WeightEMA",
]
