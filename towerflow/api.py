"""What `from towerflow import *` gives."""

from towerflow import callbacks, dataflow, sesscreate, train
from towerflow.callbacks import *
from towerflow.dataflow import *
from towerflow.sesscreate import get_default_sess_config
from towerflow.sessinit import ChainInit, DictRestore, SaverRestore, SessionInit, SmartInit, get_model_loader
from towerflow.train import *
from towerflow.utils import logger
from towerflow.utils.gpu import get_num_gpu

__all__ = [
    "ChainInit",
    "DictRestore",
    "SaverRestore",
    "SessionInit",
    "SmartInit",
    "get_default_sess_config",
    "get_model_loader",
    "get_num_gpu",
    "logger",
    "sesscreate",
]
__all__ += callbacks.__all__
__all__ += dataflow.__all__
__all__ += train.__all__
