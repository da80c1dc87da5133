"""The versions and hardware that a bug report needs. Every launch asks, so nothing here may be slow."""

import collections
import contextlib
import os
import platform
import re
import sys

import pynvml

from towerflow.utils import gpu, linux

_PACKAGES = (
    *("numpy", "ale-py", "gymnasium", "lmdb", "matplotlib", "mlflow", "mlflow-skinny", "msgpack", "opencv-python"),
    *("opencv-python-headless", "pillow", "pyspark", "ray", "safetensors", "simplejpeg", "tensorboard"),
    *("torchvision", "transformers", "wandb"),
)


def describe() -> dict[str, str]:
    """Return the versions and hardware, but no path, host, user or environment variable. It does not start CUDA."""
    import torch

    versions = _installed_versions()
    return {
        "towerflow": versions.get("towerflow", "not installed"),
        "Python": f"{platform.python_version()} ({platform.python_implementation()})",
        "torch": str(torch.__version__),
        "CUDA": torch.version.cuda or (f"ROCm {torch.version.hip}" if torch.version.hip else "not in this torch"),
        "OS": f"{platform.system()} {platform.release()} on {platform.machine()}",
        "CPU": _processor(),
        "cores": f"{linux.usable_cores()} usable of {os.cpu_count()}",
        "GPUs": _gpus() or ("Apple MPS" if torch.backends.mps.is_available() else "none found"),
        **{name: versions[name] for name in _PACKAGES if name in versions},
    }


def _installed_versions() -> dict[str, str]:
    """Read versions from the metadata folders' names, as importlib.metadata would parse each package's README."""
    versions: dict[str, str] = {}
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder or "."):
                if entry.endswith("-info") and (match := re.match(r"([^-]+)-([^-]+).*\.(dist|egg)-info", entry)):
                    versions.setdefault(match[1].lower().replace("_", "-"), match[2])
    return versions


def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _gpus() -> str:
    with contextlib.suppress(pynvml.NVMLError), gpu.nvml_cards() as cards:
        if counts := collections.Counter(pynvml.nvmlDeviceGetName(card) for card in cards.values()):
            listed = ", ".join(f"{count} x {name}" for name, count in counts.items())
            return f"{listed} (driver {pynvml.nvmlSystemGetDriverVersion()})"
    return ""
