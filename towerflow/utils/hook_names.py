"""Finding methods that were meant as hooks and would never be called as such."""

import difflib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from towerflow.utils import bytecode, logger

_CLOSE_ENOUGH = 0.85
_DESCRIPTORS = (property, functools.cached_property, classmethod, staticmethod)
# What other engines call the hooks, without "on_" or an underscore.
_FOREIGN = {
    "_setup_graph": ("setup",),
    "_before_train": ("train_start", "train_begin", "fit_start"),
    "_before_epoch": ("epoch_start", "epoch_begin", "train_epoch_start"),
    "_before_run": ("before_step", "before_batch", "batch_begin", "train_batch_start"),
    "_trigger_step": ("after_step", "after_batch", "step_end", "batch_end", "train_batch_end"),
    "_trigger_epoch": ("epoch_end", "train_epoch_end"),
    "_after_train": ("train_end", "fit_end"),
}


def check_hooks(obj: object) -> None:
    """Look for misnamed hooks in `obj`. A certain mistake raises a TypeError, and a likely one logs a warning."""
    ours = [kind for kind in type(obj).__mro__ if kind.__module__.startswith("towerflow.")]
    theirs = [kind for kind in type(obj).__mro__ if kind not in ours and kind.__module__ != "threading"]
    hooks = {name: getattr(kind, name) for kind in ours for name in vars(kind).get("_hook_names", ())}
    mentioned = {name for kind in theirs for member in vars(kind).values() for name in _names_in(member)}
    for kind in theirs:
        methods = {name: member for name, member in vars(kind).items() if isinstance(member, types.FunctionType)}
        unused = [hook for hook in hooks if hook not in methods]
        for name, method in methods.items():
            where = f"{kind.__name__}.{name}"
            if name in hooks and getattr(type(obj), name) is hooks[name] and hooks[name] is not method:
                logger.warning("%s is never called, as a base that is listed before it has that hook too.", where)
            elif name in hooks:
                _check_signature(where, getattr(obj, name), hooks[name])
            elif f"_{name}" in unused:
                if not {name, f"_{name}"} & set(_names_in(method)):  # one that passes the call on is deliberate
                    raise TypeError(f"{where} lacks its underscore. Rename it to _{name}.")
            elif name not in mentioned and not name.startswith("__") and not any(hasattr(k, name) for k in ours):
                _report_near_miss(where, name, unused)


def _report_near_miss(where: str, name: str, unused_hooks: list[str]) -> None:
    by_stem = {hook.lstrip("_"): hook for hook in unused_hooks}
    stem = name.strip("_").lower()
    close = [by_stem[match] for match in difflib.get_close_matches(stem, by_stem, 1, _CLOSE_ENOUGH)]
    foreign = [hook for hook in unused_hooks if stem.removeprefix("on_") in (*_FOREIGN.get(hook, ()), hook[1:])]
    if meant := foreign or close:
        message = f"{where} is no hook, so the trainer never calls it. Did you mean {meant[0]}?"
        if close and name.startswith("_"):
            raise TypeError(f"{message} If not, give it a name that is less like a hook's.")
        logger.warning("%s", message)
    elif name in (*_FOREIGN, "_after_epoch", "_trigger", "state_dict"):
        logger.warning("%s is never called: only a Callback has that hook.", where)


def _check_signature(where: str, bound: Callable[..., Any], original: Callable[..., Any]) -> None:
    wanted = list(inspect.signature(original).parameters)
    try:
        inspect.signature(bound, follow_wrapped=False).bind(*wanted[1:])
    except (TypeError, ValueError):
        raise TypeError(f"{where} has the wrong parameters. Define it with ({', '.join(wanted)}).") from None


def _names_in(member: Any) -> list[str]:
    """Return the names that a method or a property uses, and none for any other member of a class."""
    for holder in ("fget", "func", "__func__"):
        member = getattr(member, holder, member) if isinstance(member, _DESCRIPTORS) else member
    code = getattr(inspect.unwrap(member), "__code__", None)
    return [] if code is None else bytecode.names_in(code)
