"""The table of a model's parameters that a launch logs."""

import re
from collections.abc import Sequence

import torch
from tabulate import tabulate

_FEWEST_ROWS, _MOST_ROWS = 3, 40
Named = Sequence[tuple[str, torch.Tensor]]


def model_table(model: torch.nn.Module) -> str:
    """Return a table with a row for each parameter or, if that would be long, for each module."""
    named = list(model.named_parameters())
    if len(named) > _MOST_ROWS:
        groups = list(_by_module(named).items())
        groups.append(("total", [parameter for _, parameter in named]))
        rows = [(name, len(own), _size(own), _size([p for p in own if p.requires_grad])) for name, own in groups]
        headers, align = ("module", "tensors", "size", "trained"), ("left", "right", "right", "right")
        return tabulate(rows, headers, colalign=align, disable_numparse=True)
    lines = [(name, str(list(p.shape)), _size([p]), "yes" if p.requires_grad else "no") for name, p in named]
    lines.append(("total", "", _size([parameter for _, parameter in named]), ""))
    headers, align = ("parameter", "shape", "size", "trained"), ("left", "left", "right", "left")
    return tabulate(lines, headers, colalign=align, disable_numparse=True)


def _size(parameters: Sequence[torch.Tensor]) -> str:
    return f"{sum(parameter.numel() for parameter in parameters):,}"


def _by_module(named: Named) -> dict[str, list[torch.Tensor]]:
    """Group the parameters by module. Numbered blocks share a row, as `layers.*`, unless that leaves next to none."""
    groups = _group([(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), parameter) for name, parameter in named])
    return groups if len(groups) >= _FEWEST_ROWS else max(groups, _group(named), key=len)


def _group(named: Named) -> dict[str, list[torch.Tensor]]:
    """Group the parameters by the deepest modules that fit in the table."""
    paths = [name.split(".") for name, _ in named]
    for depth in reversed(range(1, max(map(len, paths)) + 1)):
        groups: dict[str, list[torch.Tensor]] = {}
        for path, (_, parameter) in zip(paths, named, strict=True):
            groups.setdefault(".".join((path[:-1] or path)[:depth]), []).append(parameter)
        if len(groups) <= _MOST_ROWS:
            return groups
    rows = list(groups.items())
    rest = [parameter for _, own in rows[_MOST_ROWS:] for parameter in own]
    return dict(rows[:_MOST_ROWS]) | {f"{len(rows) - _MOST_ROWS} more": rest}
