import contextlib
import os
import sysconfig

import psutil
import pytest
import torch

from tests.support import simulated_gpu, warm_start
from tests.support.hosts import is_sealed
from tests.support.kit import ROOT
from tests.support.orphans import MARK, Census, command_of
from tests.support.quick_start import deferred_dynamo
from towerflow import logger
from towerflow.comm import control_channel
from towerflow.folders import last_upload, remote
from towerflow.processes import process, user_globals

GPU_TESTS = ROOT.resolve() / "tests/gpu"
# The whole suite's imports are in each test's process, and a launch would spend seconds on reading their settings.
INSTALLED = {name.partition(".")[0] for name in os.listdir(sysconfig.get_path("purelib"))}
SLOW_TO_READ = INSTALLED - {"PIL"}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only tests/gpu, on simulated GPUs if there is no card")


def _runs_only_gpu_tests(config):
    paths = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    return config.getoption("gpu") or all(path.is_relative_to(GPU_TESTS) for path in paths)


def pytest_configure(config):
    if _runs_only_gpu_tests(config) and not torch.cuda.is_available() and not simulated_gpu.why_unavailable():
        simulated_gpu.install()
    os.environ[deferred_dynamo.VARIABLE] = "" if _runs_only_gpu_tests(config) else "1"
    paths = [str(ROOT / "tests/support/quick_start"), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # whatever spins takes its core from another test


def pytest_ignore_collect(collection_path, config):
    is_wanted = collection_path.is_relative_to(GPU_TESTS) or GPU_TESTS.is_relative_to(collection_path)
    return True if config.getoption("gpu") and not is_wanted else None


def pytest_collection_modifyitems(config, items):
    if config.getoption("gpu"):
        items[:] = [item for item in items if item.get_closest_marker("gpu")]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            reason = simulated_gpu.why_unavailable() or "`pytest --gpu` simulates one"
            item.add_marker(pytest.mark.skip(reason=f"needs a CUDA device; {reason}"))
        if item.get_closest_marker("sealed") and not is_sealed():
            item.add_marker(pytest.mark.skip(reason="needs a network namespace with no way out; see tools/check.sh"))


@pytest.fixture
def census(monkeypatch):
    """Fails a test that leaves a process running, and ends the process."""
    census = Census()
    monkeypatch.setenv(MARK, census.mark)
    yield census
    orphans = census.orphans()
    commands = [command_of(orphan)[:300] for orphan in orphans]
    for orphan in orphans:
        with contextlib.suppress(psutil.NoSuchProcess):
            orphan.kill()
    assert not orphans, f"The test left these running: {commands}"


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch, request, census):
    """Each test starts in an empty folder with no log folder, and must leave no process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOWERFLOW_CACHE", str(tmp_path_factory.getbasetemp() / "caches" / tmp_path.name))
    for registry in ("_mirrors", "_urls"):
        monkeypatch.setattr(remote, registry, {})
    monkeypatch.setattr(last_upload, "_duties", {})
    torch.manual_seed(0)
    has_card = request.node.get_closest_marker("gpu") and not simulated_gpu.is_installed()
    if not request.node.get_closest_marker("fresh_workers") and not has_card:
        monkeypatch.setattr(process, "subprocess", warm_start.stand_in)
        monkeypatch.setattr(control_channel, "SPIN_SECONDS", 0)  # another test can use the core
        monkeypatch.setattr(user_globals, "_LEFT_OUT", user_globals._LEFT_OUT | SLOW_TO_READ)
        if request.node.get_closest_marker("slow"):
            warm_start.start_server()
    else:
        monkeypatch.setenv(deferred_dynamo.VARIABLE, "")
    yield
    logger.set_logger_dir(None)


@pytest.fixture
def logdir(tmp_path):
    logger.set_logger_dir(tmp_path / "log")
    return tmp_path / "log"
