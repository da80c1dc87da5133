"""Two CUDA devices for a machine that has none. Tensors have CUDA's type, the host's memory and the CPU's kernels.

`memory` makes such tensors, `kernels` runs operations on them, `stream` knows when the host waits, `order` finds races
between streams, `nccl` is a process group, and `runtime` puts them all into torch. That cannot be undone, so the GPU
tests have a process of their own.
"""

import os
from pathlib import Path

import torch

# Where it is set, every interpreter that the tests start gets the devices too; see quick_start/sitecustomize.py.
VARIABLE = "TOWERFLOW_TEST_SIMULATES_GPUS"


def why_unavailable():
    """It leans on torch's internals, so it runs only on the version that CI installs. None if this is that one."""
    pins = (Path(__file__).parents[3] / "tools/constraints.txt").read_text().split()
    pinned = next(pin.removeprefix("torch==") for pin in pins if pin.startswith("torch=="))
    if torch.__version__.partition("+")[0] != pinned or not torch.version.cuda:
        return f"the simulated one needs a CUDA build of torch {pinned}, and this is {torch.__version__}"
    return None


def is_installed():
    return VARIABLE in os.environ


def install():
    from tests.support.simulated_gpu import runtime

    os.environ[VARIABLE] = "1"
    runtime.install()
