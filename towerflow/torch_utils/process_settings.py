"""torch's process-wide settings that change arithmetic. A script sets them in the chief, and workers need them."""

import contextlib
import functools
import linecache
import os
from typing import Any

import torch

# Attributes of `torch.backends`. Each of the later ones may be overwritten by one before it.
_FLAGS = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.benchmark_limit", "cudnn.deterministic", "cudnn.allow_tf32"),
    *("mkldnn.enabled", "mkldnn.deterministic", "opt_einsum.enabled", "opt_einsum.strategy"),
    *(f"cuda.matmul.allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
    "cuda.matmul.allow_fp16_accumulation",
    *("fp32_precision", "cudnn.fp32_precision", "cuda.matmul.fp32_precision"),
    *(f"{part}.fp32_precision" for part in ("cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")),
)
# Those that a pair of functions in `torch.backends` reads and sets.
_SWITCHES = {
    **{f"cuda.{kind}_sdp_enabled": f"cuda.enable_{kind}_sdp" for kind in ("flash", "mem_efficient", "math", "cudnn")},
    "cuda.fp16_bf16_reduction_math_sdp_allowed": "cuda.allow_fp16_bf16_reduction_math_sdp",
    "mha.get_fastpath_enabled": "mha.set_fastpath_enabled",
}


def process_settings() -> dict[str, Any]:
    """Return this process's torch settings, and a notebook's source code for tracebacks."""
    sources = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and not os.path.exists(name)}
    return torch_settings() | {"sources": sources}


def torch_settings() -> dict[str, Any]:
    """Return only the torch settings."""
    settings: dict[str, Any] = {
        "dtype": torch.get_default_dtype(),
        "default_is_gpu": torch.get_default_device().type == "cuda",
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "anomalies": torch.is_anomaly_enabled(),
        "flush_denormal": bool(torch.tensor(1e-30, dtype=torch.float32, device="cpu") * 1e-10 == 0),
        "flags": {flag: value for flag in _FLAGS if (value := _read(flag)) is not None},
        "switches": {setter: is_on() for getter, setter in _SWITCHES.items() if (is_on := _read(getter))},
    }
    with contextlib.suppress(RuntimeError):  # see `_read`
        settings["matmul"] = torch.get_float32_matmul_precision()
    return settings


def adopt_process_settings(settings: dict[str, Any]) -> None:
    """Make this process's settings those that `process_settings` or `torch_settings` gave in another."""
    torch.set_default_dtype(settings["dtype"])
    if settings["default_is_gpu"] and torch.cuda.is_available():
        torch.set_default_device("cuda")  # each process's own card
    if settings["deterministic"] or torch.are_deterministic_algorithms_enabled():  # the call imports the compiler
        torch.use_deterministic_algorithms(settings["deterministic"], warn_only=settings["warn_only"])
    torch.set_anomaly_enabled(settings["anomalies"])
    torch.set_flush_denormal(settings["flush_denormal"])
    if "matmul" in settings:
        torch.set_float32_matmul_precision(settings["matmul"])
    for flag, value in settings["flags"].items():
        if _read(flag) != value:  # setting an operator's precision stops it from following its backend's
            holder, _, name = flag.rpartition(".")
            setattr(_read(holder) if holder else torch.backends, name, value)
    for setter, value in settings["switches"].items():
        _read(setter)(value)
    linecache.cache.update(settings.get("sources", {}))


def _read(path: str) -> Any:
    """Return an attribute of `torch.backends`, or None if torch lacks it or newer flags contradict it."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return functools.reduce(getattr, path.split("."), torch.backends)
    return None
