"""What `from towerflow import *` gives."""

from typing import TYPE_CHECKING

from towerflow import callbacks, dataflow, sesscreate, train
from towerflow.callbacks import *
from towerflow.dataflow import *
from towerflow.sesscreate import get_default_sess_config
from towerflow.sessinit import ChainInit, DictRestore, SaverRestore, SessionInit, SmartInit, get_model_loader
from towerflow.train import *
from towerflow.utils import logger
from towerflow.utils.gpu import get_num_gpu

if not TYPE_CHECKING:  # type checkers cannot follow a computed list, and would see none of its names
    __all__ = [
        *callbacks.__all__,
        *dataflow.__all__,
        *train.__all__,
        *("ChainInit", "DictRestore", "SaverRestore", "SessionInit", "SmartInit", "get_model_loader"),
        *("get_default_sess_config", "get_num_gpu", "logger", "sesscreate"),
    ]
