import gc

import psutil
import pytest
import torch

from tests.support import warm_start
from tests.support.hosts import is_sealed
from towerflow import logger
from towerflow.utils import process


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("sealed") and not is_sealed():
            item.add_marker(pytest.mark.skip(reason="needs a network namespace with no way out; see tools/check.sh"))


def _own_children():
    children = []
    for child in psutil.Process().children(recursive=True):
        try:
            if "towerflow.utils.process" in " ".join(child.cmdline()):
                children.append(child)
        except psutil.Error:
            continue
    return children


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    """Each test starts in an empty folder with no log folder, and must leave no worker or data process."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    if not any(map(request.node.get_closest_marker, ("fresh_workers", "gpu"))):
        monkeypatch.setattr(process, "subprocess", warm_start.stand_in)
    yield
    logger.set_logger_dir(None)
    while warm_start.started:
        assert warm_start.started.pop().poll() is not None
    if _own_children():
        gc.collect()  # a flow that was iterated by hand stops its processes when it is collected
        assert not _own_children()


@pytest.fixture
def logdir(tmp_path):
    logger.set_logger_dir(tmp_path / "log")
    return tmp_path / "log"
