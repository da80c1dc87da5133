"""The public names and signatures: describing them, and finding the changes that would break a program."""

import ast
import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

import towerflow as tf

# `import *` from these gives their public names.
PACKAGES = (
    *("towerflow", "towerflow.callbacks", "towerflow.cluster", "towerflow.dataflow", "towerflow.dataflow.dataset"),
    *("towerflow.dataflow.imgaug", "towerflow.estimator", "towerflow.predict", "towerflow.report", "towerflow.sharing"),
    "towerflow.train",
)
# These also hold the engine's own helpers, so their public names are listed.
MODULES = {
    "towerflow.sesscreate": "NewSessionCreator get_default_sess_config",
    "towerflow.sessinit": "ChainInit DictRestore SaverRestore SessionInit SmartInit get_model_loader",
    "towerflow.utils.concurrency": "StoppableThread ensure_proc_terminate start_proc_mask_signal",
    "towerflow.utils.gpu": "get_num_gpu",
    "towerflow.utils.logger": (
        "auto_set_dir critical debug error exception get_logger_dir info log setLevel set_logger_dir warn warning"
    ),
}
PROTOCOLS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
VALUE = "a value"  # stands for the signature of anything that is not called

Description = dict[str, Any]


def _is_ours(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "towerflow"


def _source_of(default: Any) -> str:
    """A literal, or else a name, as other objects' reprs may hold addresses."""
    try:
        ast.literal_eval(repr(default))
    except (SyntaxError, ValueError):
        return repr(default) if isinstance(default, float) else getattr(default, "__name__", type(default).__name__)
    return repr(default)


class _Verbatim(str):
    __repr__ = str.__str__


def signature_of(value: Any, skip: int = 0) -> str:
    if not callable(value):
        return VALUE
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else _Verbatim(_source_of(p.default)))
        for p in list(inspect.signature(value).parameters.values())[skip:]
    ]
    return str(inspect.Signature(parameters))


def _member(kind: type, name: str) -> str:
    return signature_of(getattr(kind, name, None), skip=inspect.isfunction(inspect.getattr_static(kind, name)))


def _member_names(kind: type) -> list[str]:
    """The constructor, methods, properties and hooks. What only torch or Python defines is not ours to keep."""
    ours = [vars(base) for base in kind.__mro__ if _is_ours(base)]
    hooks = {name for members in ours for name in members.get("_hook_names", ())}
    names = {name for members in ours for name in members}
    return sorted(name for name in names if not name.startswith("_") or name in {"__init__", *PROTOCOLS, *hooks})


def _star(module: str) -> list[str]:
    exec(f"from {module} import *", names := dict[str, Any]())
    return sorted(names.keys() - {"__builtins__"})


def _handed_out() -> dict[str, type]:
    """The classes that users never import, but whose objects they are given."""
    found: dict[str, Any] = {}

    class Watcher(tf.Callback):
        def _after_run(self, ctx: Any, values: Any) -> None:
            found.update(ctx=ctx, values=values, writer=self.trainer.writer)

    class Hook(tf.TowerHook):
        def pre_update(self, tower: Any, inputs: Any) -> None:
            found["tower"] = tower

    model = tf.ModelDesc.wrap(torch.nn.Linear(1, 1), lambda net, x: net(x).sum(), torch.optim.SGD)
    (trainer := tf.SimpleTrainer(devices=["cpu"], threads=1)).add_hook(Hook())
    with trainer.start(tf.TrainConfig(model=model, callbacks=[Watcher()], extra_callbacks=[], monitors=[])) as run:
        run.step([torch.ones(1, 1)])
    return {f"<{name}>": type(value) for name, value in {**found, "run": run}.items()}


def _resolve(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(importlib.import_module(module), attribute, None)
    except ImportError:
        return None


def describe() -> Description:
    modules = {module: _star(module) for module in PACKAGES} | {m: names.split() for m, names in MODULES.items()}
    values = {f"{module}.{name}": _resolve(f"{module}.{name}") for module, names in modules.items() for name in names}
    first_names = {id(value): name for name, value in reversed(values.items())}
    objects: Description = {}
    for name, value in values.items():
        if (first := first_names[id(value)]) != name:
            objects[name] = {"same as": first}
        elif inspect.isclass(value):
            public = [base for base in value.__mro__[1:] if id(base) in first_names]
            foreign = [base for base in value.__mro__[1:-1] if not _is_ours(base) and base.__module__ != "typing"]
            inherited = {m: _member(base, m) for base in reversed(public) for m in _member_names(base)}
            objects[name] = {
                "bases": [first_names[id(b)] for b in public] + [f"{b.__module__}.{b.__name__}" for b in foreign],
                "members": {m: own for m in _member_names(value) if (own := _member(value, m)) != inherited.get(m)},
            }
        else:
            objects[name] = {"signature": signature_of(value)}
    for name, kind in _handed_out().items():
        objects[name] = {"bases": [], "members": {m: _member(kind, m) for m in _member_names(kind) if m != "__init__"}}
    return objects


def _parameters(signature: str) -> dict[str, tuple[str, int | None, str | None]]:
    """By name: the kind, the position if it has one, and the default."""
    function = ast.parse(f"def f{signature}: ...").body[0]
    assert isinstance(function, ast.FunctionDef)
    args = function.args
    ordered = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(ordered) - len(args.defaults)) + args.defaults
    found: dict[str, tuple[str, int | None, Any]] = {}
    for index, (arg, default) in enumerate(zip(ordered, defaults, strict=True)):
        found[f"number {index + 1}" if arg in args.posonlyargs else arg.arg] = ("positional", index, default)
    found |= {arg.arg: ("keyword", None, d) for arg, d in zip(args.kwonlyargs, args.kw_defaults, strict=True)}
    found |= {"*args": ("rest", len(ordered), None)} if args.vararg else {}
    found |= {"**kwargs": ("rest", None, None)} if args.kwarg else {}
    return {name: (kind, index, default and ast.unparse(default)) for name, (kind, index, default) in found.items()}


def signature_breaks(before: str, now: str) -> Iterator[str]:
    """The ways in which a call that fitted `before` would fail, or mean something else, under `now`."""
    if VALUE in (before, now):
        if before != now:
            yield f"was {before} and is now {now}"
        return
    old, new = _parameters(before), _parameters(now)
    for name, (_, index, default) in old.items():
        if name.startswith("number"):  # positional only, so its name does not matter
            new[name] = new.pop(next((n for n in new if new[n][:2] == ("positional", index)), name), ("", -1, None))
        if name not in new:
            yield f"has lost the parameter {name}"
        elif index is not None and new[name][1] != index:
            yield f"no longer takes {name} at position {index + 1}"
        elif default is not None and new[name][2] != default:
            yield f"had {name}={default}, and now has {name}={new[name][2]}"
    for name, (kind, _, default) in new.items():
        if name not in old and kind != "rest" and default is None:
            yield f"has the new required parameter {name}"


def _class_breaks(name: str, kind: type, entry: Description, pinned: Description) -> Iterator[str]:
    members: dict[str, str] = {}
    for base in reversed(entry["bases"]):
        members |= pinned.get(base, {}).get("members", {})
        # A base of ours that is gone has its own complaint, and another library may drop one of its own.
        if inspect.isclass(parent := _resolve(base)) and not issubclass(kind, parent):
            yield f"{name} is no longer a subclass of {base}"
    for member, before in (members | entry["members"]).items():
        if hasattr(kind, member):
            yield from (f"{name}.{member} {how}" for how in signature_breaks(before, _member(kind, member)))
        else:
            yield f"{name}.{member} is gone"


def breaks(pinned: Description) -> Iterator[str]:
    """A sentence for each thing in a release's description that a program can no longer rely on."""
    handed_out = _handed_out()
    starred = {f"{module}.{name}" for module in PACKAGES for name in _star(module)}
    for name, entry in pinned.items():
        value = handed_out[name] if name.startswith("<") else _resolve(name)
        if value is None:
            yield f"{name} is gone"
            continue
        if name.rpartition(".")[0] in PACKAGES and name not in starred:
            yield f"{name} no longer comes with import *"
        if "same as" in entry:
            entry = pinned[entry["same as"]]
        if "signature" in entry:
            yield from (f"{name} {how}" for how in signature_breaks(entry["signature"], signature_of(value)))
        elif inspect.isclass(value):
            yield from _class_breaks(name, value, entry, pinned)
        else:
            yield f"{name} is no longer a class"
