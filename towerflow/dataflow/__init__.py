"""Input pipelines. This package works without the trainer, and without importing torch."""

from towerflow.dataflow import dataset, imgaug
from towerflow.dataflow.base import DataFlow, ProxyDataFlow, RNGDataFlow
from towerflow.dataflow.prefetch import MultiProcessRunner, PrefetchData, QueueInput
from towerflow.dataflow.sources import (
    DataFromArrays,
    DataFromDataset,
    DataFromGenerator,
    DataFromList,
    DataFromQueue,
    FakeData,
)
from towerflow.dataflow.transforms import AugmentImageComponent, BatchData, MapData, MapDataComponent

__all__ = [
    "AugmentImageComponent",
    "BatchData",
    "DataFlow",
    "DataFromArrays",
    "DataFromDataset",
    "DataFromGenerator",
    "DataFromList",
    "DataFromQueue",
    "FakeData",
    "MapData",
    "MapDataComponent",
    "MultiProcessRunner",
    "PrefetchData",
    "ProxyDataFlow",
    "QueueInput",
    "RNGDataFlow",
    "dataset",
    "imgaug",
]
