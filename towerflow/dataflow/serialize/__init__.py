"""Saving a flow's datapoints to a file and reading them back, in Tensorpack's formats."""

from towerflow.dataflow.serialize.lmdb_file import LMDBData, LMDBSerializer
from towerflow.dataflow.serialize.numpy_file import NumpySerializer

__all__ = ["LMDBData", "LMDBSerializer", "NumpySerializer"]
