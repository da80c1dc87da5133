import gc

import psutil
import pytest
import torch

from towerflow import logger


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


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
def isolated(tmp_path, monkeypatch):
    """Each test starts in an empty folder with no log folder, and must leave no worker or data process."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield
    logger.set_logger_dir(None)
    if _own_children():
        gc.collect()  # a flow that was iterated by hand stops its processes when it is collected
        assert not _own_children()


@pytest.fixture
def logdir(tmp_path):
    logger.set_logger_dir(tmp_path / "log")
    return tmp_path / "log"
