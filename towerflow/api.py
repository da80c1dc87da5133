"""What `from towerflow import *` gives."""

from typing import TYPE_CHECKING

from towerflow import callbacks, cluster, dataflow, predict, sesscreate, sharing, train
from towerflow.callbacks import *
from towerflow.cluster import *
from towerflow.dataflow import *
from towerflow.predict import *
from towerflow.processes.process import Child as ChildProcess
from towerflow.sesscreate import get_default_sess_config
from towerflow.sessinit import *
from towerflow.sharing import *
from towerflow.train import *
from towerflow.utils import logger
from towerflow.utils.checks import import_extra
from towerflow.utils.concurrency import StoppableThread, ensure_proc_terminate, start_proc_mask_signal
from towerflow.utils.gpu import get_num_gpu
from towerflow.utils.linux import usable_cores
from towerflow.utils.seeding import derive as derive_seed
from towerflow.utils.text import read_text

if not TYPE_CHECKING:  # type checkers cannot follow a computed list, and would see none of its names
    __all__ = [
        *callbacks.__all__,
        *cluster.__all__,
        *dataflow.__all__,
        *predict.__all__,
        *sharing.__all__,
        *train.__all__,
        *("StoppableThread", "ensure_proc_terminate", "start_proc_mask_signal"),
        *("ChainInit", "DictRestore", "SaverRestore", "SessionInit", "SmartInit", "get_model_loader"),
        *("get_default_sess_config", "get_num_gpu", "logger", "sesscreate"),
        *("ChildProcess", "derive_seed", "import_extra", "read_text", "read_weights", "usable_cores"),
    ]
