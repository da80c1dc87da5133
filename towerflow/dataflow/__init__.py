"""Input pipelines, which are called dataflows. This package works without the trainer, and without importing torch."""

from towerflow.dataflow import dataset, imgaug
from towerflow.dataflow.augment import AugmentImageComponent
from towerflow.dataflow.base import DataFlow, ProxyDataFlow, RNGDataFlow
from towerflow.dataflow.combine import ConcatData, JoinData, RandomMixData
from towerflow.dataflow.diagnostics import PrintData, TestDataSpeed
from towerflow.dataflow.input_source import FeedInput, PerTowerInput, QueueInput, StagingInput, TFDatasetInput
from towerflow.dataflow.packing import PackedData
from towerflow.dataflow.parallel_map import MultiProcessMapData, MultiProcessMapDataZMQ, MultiThreadMapData
from towerflow.dataflow.passes import CacheData, FixedSizeData, LocallyShuffleData, RepeatedData
from towerflow.dataflow.prefetch import (
    MultiProcessRunner,
    MultiProcessRunnerZMQ,
    MultiThreadPrefetchData,
    MultiThreadRunner,
    PrefetchData,
    PrefetchDataZMQ,
)
from towerflow.dataflow.serialize import LMDBData, LMDBSerializer, NumpySerializer
from towerflow.dataflow.sources import (
    DataFromArrays,
    DataFromDataset,
    DataFromGenerator,
    DataFromList,
    DataFromQueue,
    FakeData,
)
from towerflow.dataflow.transforms import BatchData, MapData, MapDataComponent, SelectComponent

__all__ = [
    "AugmentImageComponent",
    "BatchData",
    "CacheData",
    "ConcatData",
    "DataFlow",
    "DataFromArrays",
    "DataFromDataset",
    "DataFromGenerator",
    "DataFromList",
    "DataFromQueue",
    "FakeData",
    "FeedInput",
    "FixedSizeData",
    "JoinData",
    "LMDBData",
    "LMDBSerializer",
    "LocallyShuffleData",
    "MapData",
    "MapDataComponent",
    "MultiProcessMapData",
    "MultiProcessMapDataZMQ",
    "MultiProcessRunner",
    "MultiProcessRunnerZMQ",
    "MultiThreadMapData",
    "MultiThreadPrefetchData",
    "MultiThreadRunner",
    "NumpySerializer",
    "PackedData",
    "PerTowerInput",
    "PrefetchData",
    "PrefetchDataZMQ",
    "PrintData",
    "ProxyDataFlow",
    "QueueInput",
    "RNGDataFlow",
    "RandomMixData",
    "RepeatedData",
    "SelectComponent",
    "StagingInput",
    "TFDatasetInput",
    "TestDataSpeed",
    "dataset",
    "imgaug",
]
