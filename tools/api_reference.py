"""Write docs/api.md from the public names' signatures and docstrings."""

import collections
import importlib
import inspect
import types
from pathlib import Path
from typing import Any

from towerflow import api

PAGE = Path(__file__).parents[1] / "docs/api.md"
STARRED = ("train", "callbacks", "dataflow", "predict", "sharing", "cluster")
QUALIFIED = ("dataflow.dataset", "dataflow.imgaug", "estimator")
INTRODUCTION = """# API reference

`from towerflow import *` gives these names, with three exceptions: those of `dataset` and `imgaug` are reached through
their module, as in `imgaug.Flip`, and those of `towerflow.estimator` are imported from there.
`python tools/api_reference.py` writes this page from the source.
"""


class _Verbatim(str):
    __repr__ = str.__str__


def _signature(value: Any) -> str:
    """Without annotations, whose text differs between versions of Python."""
    try:
        signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    except TypeError:  # a module or a constant
        return ""
    if inspect.isclass(value) and not inspect.isfunction(value.__init__):
        return ""
    parameters = []
    for parameter in list(signature.parameters.values())[inspect.isclass(value) :]:
        default = parameter.default
        if default is not parameter.empty and callable(default):  # its repr may hold an address
            default = _Verbatim(getattr(default, "__name__", "..."))
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def _row(name: str, value: Any, module: types.ModuleType) -> str:
    own_name = getattr(value, "__name__", name)
    if own_name != name and own_name in module.__all__:
        return f"| `{name}` | Another name for `{own_name}`. |"
    summary = inspect.cleandoc(value.__doc__ or "").split("\n\n")[0].replace("\n", " ").replace("|", r"\|")
    return f"| `{name}{_signature(value)}` | {summary} |"


def _sections() -> dict[str, list[str]]:
    modules = {name: importlib.import_module(f"towerflow.{name}") for name in (*STARRED, *QUALIFIED)}
    sections = collections.defaultdict(list)
    for module in (*modules.values(), api):
        for name in sorted(module.__all__, key=str.lower):
            if module is not api or not any(name in modules[package].__all__ for package in STARRED):
                title = "Other names" if module is api else module.__name__
                sections[title].append(_row(name, getattr(module, name), module))
                if name == "ModelDesc":
                    sections[title].append(_row("ModelDesc.wrap", api.ModelDesc.wrap, module))
    return sections


def page() -> str:
    head = "| Name | Summary |\n|---|---|\n"
    return INTRODUCTION + "".join(
        f"\n## {title}\n\n{head}" + "\n".join(rows) + "\n" for title, rows in _sections().items()
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
