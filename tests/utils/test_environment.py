import getpass
import importlib.metadata
import socket
import sys

import torch

from towerflow.utils import environment


def test_versions_are_those_that_are_installed(tmp_path, monkeypatch):
    (tmp_path / "opencv_python-4.8.0.76.dist-info").mkdir()
    (tmp_path / "lmdb-0.1-py3.11.egg-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    described = environment.describe()
    assert described["opencv-python"] == "4.8.0.76" and described["lmdb"] == "0.1"
    assert described["numpy"] == importlib.metadata.version("numpy") and described["torch"] == torch.__version__
    assert {"towerflow", "Python", "CUDA", "OS", "CPU", "cores", "GPUs"} < described.keys()
    assert all(type(value) is str and value for value in described.values())


def test_it_names_no_path_host_or_user():
    values = environment.describe().values()
    assert sys.prefix not in " ".join(values)
    assert not {socket.gethostname(), getpass.getuser()} & {word for value in values for word in value.split()}
