"""The cores and the network that the benchmark keeps to, and a line that describes them."""

import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import psutil

from peers.catalogue import PEERS
from peers.processes import TOOLS

CORES = 2


def keep_to_cores() -> None:
    """Every process that is started from here on inherits them."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])


def is_sealed() -> bool:
    return [name for name, stats in psutil.net_if_stats().items() if stats.isup] == ["lo"]


def restart_sealed() -> None:
    """Peers may listen on every interface, so start again with only loopback, where the system allows it."""
    script = str(TOOLS / "sealed.sh")
    if not is_sealed() and subprocess.run([script, "true"], capture_output=True).returncode == 0:
        os.execv(script, [script, sys.executable, *sys.orig_argv[1:]])


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def describe() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ["torch", *(package for module, package in PEERS.items() if is_installed(module))]
    versions = ", ".join(f"{package} {importlib.metadata.version(package)}" for package in packages)
    cores = f"{len(os.sched_getaffinity(0))} of {os.cpu_count()} cores"
    return f"{model[1] if model else platform.machine()}, {cores}; Python {platform.python_version()}, {versions}."


def lacks_torchvision() -> str | None:
    return None if is_installed("torchvision") else "it needs `pip install torchvision`"
