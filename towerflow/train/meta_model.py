"""Filling a model that was built, wholly or partly, on the meta device, by running its own initialisers again.

They run on stand-ins for the model's tensors, and twice. The first time these are on the meta device, which shows
whether construction wrote more often than the initialisers do. The second time they are `Lazy`, and pass the values on
to the tensors that need them.
"""

import collections
import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter

from towerflow.torch_utils import lazy
from towerflow.utils import checks, logger, nested, seeding

_SKIP_META = {"trunc_normal_", "orthogonal_", "dirac_", "sparse_"}  # these functions of nn.init leave no trace there
_TABLES = vars(Module()).keys()
_LOAD = "load them with SmartInit, or create them with device='cpu'."
_UNFILLED = f"no initialiser fills them. Give their module a reset_parameters() that does, {_LOAD}"
_BY_HAND = (
    "they were initialised by code that cannot be run again, such as lines in __init__. Move that code into a "
    f"reset_parameters() of the module that has it, {_LOAD}"
)
_ADAPTER = f"only plain LoRA, with init_lora_weights=True, False or 'gaussian', can start there. Use that, {_LOAD}"
_NESTED = "they are inside a container. Register each as a buffer, or create them with device='cpu'."
_ALIASED = (
    "they share memory with other parameters. Tie them as one Parameter, as a Hugging Face model's tie_weights() does, "
    "or build the model under torch.device('meta')."
)


class _Slot(NamedTuple):
    """The place of a parameter, a buffer or a tensor attribute in a module."""

    module: Module
    table: dict[str, Any]
    key: str

    @property
    def tensor(self) -> torch.Tensor:
        """What is there now."""
        return self.table[self.key]


class _Step(NamedTuple):
    """One call of an initialiser, which writes to tensors within `module`."""

    label: str
    module: Module
    call: Callable[[], Any]
    runs_on_meta: bool = True


class _Target(lazy.Source):
    """One tensor as the initialisers see it: on the host, and deaf to the writes that it must not get."""

    def __init__(self, tensor: torch.Tensor, was_meta: bool) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self.tensor, self.was_meta = tensor, was_meta
        self.slots: dict[str, _Slot] = {}
        self.step: _Step | None = None  # the running one, if it may write
        self.filled_by: _Step | None = None
        self.is_filled = self.read_blank = False

    def read(self) -> torch.Tensor:
        self.read_blank = not self.is_filled
        return lazy.fetched(self.tensor).detach().to("cpu", copy=True).contiguous()

    def write(self, whole: torch.Tensor) -> None:
        if self.was_meta and self.step:
            self.tensor.copy_(whole)
            self.filled_by = self.step
            self.is_filled = not (whole.isnan().any() if _can_be_nan(whole) else self.read_blank)
        self.read_blank = False


class MetaModel:
    """The tensors of a model that are on the meta device. Call `allocate`, `initialise`, any loader, and `check`."""

    def __init__(self, model: Module) -> None:
        self._model = model
        self._slots: dict[str, _Slot] = {}
        contained: dict[int, str] = {}
        for path, module in model.named_modules():
            for table in (module._parameters, module._buffers, vars(module)):
                for key, value in table.items():
                    name = f"{path}.{key}".lstrip(".")
                    if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
                        self._slots[name] = _Slot(module, table, key)
                    elif type(value) in (list, tuple, dict) and key not in _TABLES:
                        contained |= {id(leaf): name for leaf in nested.leaves(value) if _is_meta(leaf)}
        meta = {name: slot.tensor for name, slot in self._slots.items() if slot.tensor.is_meta}
        self._writes = {name: _version(tensor) for name, tensor in meta.items()}
        self._unfilled = dict.fromkeys(meta, _UNFILLED)  # with the reason
        self._blanks: dict[str, tuple[torch.Tensor, int]] = {}
        self._refused = {contained[key]: _NESTED for key in contained.keys() - set(map(id, meta.values()))}
        owners: dict[torch.UntypedStorage, torch.Tensor] = {}
        for name, tensor in meta.items():
            if isinstance(tensor, Parameter) and owners.setdefault(tensor.untyped_storage(), tensor) is not tensor:
                self._refused[name] = _ALIASED

    def __bool__(self) -> bool:
        return bool(self._writes or self._refused)

    def allocate(self, parameters: bool) -> None:
        """Give meta buffers and attributes, and parameters if asked, memory on the host. Floats start as NaN."""
        made: dict[torch.Tensor, torch.Tensor] = {}
        for slot in (self._slots[name] for name in self._writes):
            tensor = slot.tensor
            if tensor.is_meta and not isinstance(tensor, Parameter):
                if tensor not in made:
                    made[tensor] = _blank(tensor)
                slot.table[slot.key] = made[tensor]
            elif tensor.is_meta and parameters:
                lazy.become(tensor, _blank(tensor))

    def initialise(self, seed: int, provided: Collection[str]) -> None:
        """Run the initialisers that have something to fill besides `provided`, the names that will be loaded."""
        if not self._writes:
            return
        targets: dict[int, _Target] = {}
        for name, slot in self._slots.items():
            targets.setdefault(id(slot.tensor), _Target(slot.tensor, name in self._writes)).slots[name] = slot
        loaded = {id(value) for key, value in self._model.state_dict(keep_vars=True).items() if key in provided}
        needed = [target for key, target in targets.items() if target.was_meta and key not in loaded]
        replay = _Replay(self._model, list(targets.values()), set(needed))
        with seeding.owning_globals(), seeding.preserved_globals(), torch.no_grad():
            writes = replay.count_writes()
            replay.fill(seed)
            doubts = replay.doubts()
            self._unfilled, used = {}, collections.Counter[str]()
            for target in needed:
                name = next(iter(target.slots))
                by_hand = self._writes[name] > max(writes[target], 1)
                if target.is_filled and target.filled_by and not by_hand and target not in doubts:
                    used[target.filled_by.label] += 1
                    continue
                # It is not refused yet, as a session_init may still load it.
                self._unfilled[name] = doubts.get(target, _BY_HAND if target.is_filled else _UNFILLED)
                if target.filled_by:
                    target.tensor.copy_(_blank(target.tensor))
                self._blanks[name] = target.tensor, _version(target.tensor)
        if used:
            tied = [next(iter(target.slots)) for target in needed if len(target.slots) > 1]
            logger.info(
                f"Initialised the tensors on the meta device: {', '.join(f'{n} by {by}' for by, n in used.items())}. "
                + (f"Tied ones start as under their first name ({checks.abridge(tied)}). " if tied else "")
                + "Any other code that set their values, as through .data, has had no effect."
            )

    def check(self) -> None:
        """Raise a ValueError if a tensor has been neither initialised nor loaded."""
        names = collections.defaultdict(list)
        for name, reason in (self._unfilled | self._refused).items():
            if name in self._refused or self._is_blank(name):
                names[reason].append(name)
        if names:
            lines = (f"{checks.abridge(each)}: {reason}" for reason, each in names.items())
            raise ValueError("\n".join(["These tensors were built on the meta device and have no values.", *lines]))

    def _is_blank(self, name: str) -> bool:
        tensor = self._slots[name].tensor
        if tensor.is_meta or _can_be_nan(tensor):
            return tensor.is_meta or bool(lazy.fetched(tensor).isnan().any())
        blank, version = self._blanks.get(name, (None, 0))
        return not (tensor is blank and _version(tensor) > version) and tensor.numel() > 0 and not tensor.any()


class _Replay:
    """The initialisers of a model that have one of the `needed` tensors within reach."""

    def __init__(self, model: Module, targets: list[_Target], needed: set[_Target]) -> None:
        self._targets = targets
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._modules = [module for module in _children_first(model, set()) if id(module) in self._paths]
        self._own = collections.defaultdict(list)
        for target in targets:
            for slot in target.slots.values():
                self._own[id(slot.module)].append(target)
        steps = [step for module in self._modules for step in _steps_of(module)]
        # Adapters come last, as they were added to a model that had been initialised.
        configs = {key: value for each in self._modules for key, value in vars(each).get("peft_config", {}).items()}
        self._other_adapters: list[Any] = []
        for layer in (module for module in self._modules if hasattr(type(module), "adapter_layer_names")):
            starts = {name: getattr(configs.get(name), "init_lora_weights", None) for name in getattr(layer, "r", ())}
            if starts and set(starts.values()) <= {True, False, "gaussian"} and not getattr(layer, "lora_variant", 1):
                steps.append(_Step("reset_lora_parameters", layer, functools.partial(_reset_lora, layer, starts)))
            else:
                self._other_adapters.append(layer)
        self._steps = [step for step in steps if not needed.isdisjoint(self._within(step.module))]

    def count_writes(self) -> collections.Counter[_Target]:
        """Return how far the initialisers raise each tensor's version on the meta device, as at construction."""
        writes = collections.Counter[_Target]()
        with self._standing_in(meta=True) as stand_ins, torch.device("meta"):
            for step in (step for step in self._steps if step.runs_on_meta):
                before = {target: stand_ins[target]._version for target in self._open(step)}
                with contextlib.suppress(Exception):  # then construction has not called it there either
                    step.call()
                for target, version in before.items():
                    new = _put_back(target, stand_ins[target])
                    count = stand_ins[target]._version - version + getattr(new, "_version", 0)
                    if count and target.step:
                        writes[target] += count
                        target.filled_by = step
        for target in self._targets:
            target.filled_by = target.step = None
        return writes

    def fill(self, seed: int) -> None:
        """Run the initialisers, each with a seed of its own."""
        with self._standing_in(meta=False) as stand_ins, torch.device("cpu"):
            for step in self._steps:
                path, targets = self._paths[id(step.module)], self._open(step)
                seeding.seed_globals(seeding.derive(seed, "initialise", path, step.label))
                try:
                    step.call()
                    for target in targets:
                        if (new := _put_back(target, stand_ins[target])) is not None:
                            stand_ins[target].data = new.to(target.dtype)
                        target.step = None
                except Exception as error:
                    raise ValueError(
                        f"{step.label} failed on {path or 'the model'}, which has tensors from the meta device: "
                        f"{error!r}. Make it write to them in place, {_LOAD}"
                    ) from error

    def doubts(self) -> dict[_Target, str]:
        """Return the tensors that construction seems to have given other values without a trace, with the reason."""
        doubts = {}
        for module in self._modules:
            for names in _untraced_writes(type(module)):  # type: ignore[arg-type]
                inner = {id(each) for each in module.modules() if each is not module}
                named = [child for name, child in module.named_children() if name in names]
                for child in named or ([] if names & module._parameters.keys() else [module]):
                    for target in self._within(child):
                        if target.filled_by and id(target.filled_by.module) in inner:
                            doubts[target] = _BY_HAND
        for layer in self._other_adapters:
            doubts |= dict.fromkeys(self._within(layer).keys() - self._within(layer.get_base_layer()), _ADAPTER)
        return doubts

    def _within(self, module: Module) -> dict[_Target, None]:
        return {target: None for each in module.modules() for target in self._own[id(each)]}

    def _open(self, step: _Step) -> Collection[_Target]:
        """Let `step` write to its module's tensors, except those tied to one that was filled elsewhere. Return all."""
        inside, targets = {id(module) for module in step.module.modules()}, self._within(step.module)
        for target in targets:
            is_free = len(target.slots) == 1 or not target.filled_by or id(target.filled_by.module) in inside
            target.step = step if is_free else None
        return targets

    @contextlib.contextmanager
    def _standing_in(self, meta: bool) -> Iterator[dict[_Target, torch.Tensor]]:
        stand_ins = {}
        try:
            for target in self._targets:
                new = torch.empty(target.shape, dtype=target.dtype, device="meta") if meta else lazy.Lazy(target)
                marks = {key: value for key, value in vars(target.tensor).items() if key != "_is_hf_initialized"}
                vars(new).update(marks | vars(new), _is_param=isinstance(target.tensor, Parameter))
                stand_ins[target] = new.requires_grad_(target.tensor.requires_grad)
                _put_back(target, new)
            yield stand_ins
        finally:
            for target in self._targets:
                _put_back(target, target.tensor)


def _put_back(target: _Target, tensor: torch.Tensor) -> torch.Tensor | None:
    """Put `tensor` in all the target's places, and return any other that was in one."""
    other = None
    for slot in target.slots.values():
        other = other if slot.tensor is tensor else slot.tensor
        slot.table[slot.key] = tensor
    return other


def _children_first(module: Module, seen: set[int], enter: Callable[[Module], bool] | None = None) -> Iterator[Module]:
    seen.add(id(module))
    for child in module.children():
        if id(child) not in seen and (enter is None or enter(child)):
            yield from _children_first(child, seen, enter)
    yield module


def _steps_of(module: Module) -> Iterator[_Step]:
    """Yield a module's initialisers: inherited ones first, and `reset_parameters` as the last of its class."""
    kind = type(module)
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    names = [name for name in ("init_weights", "_init_weights") if _required(module, name) in ([], ["module"])][:1]
    names = ["_init_weights"] if isinstance(module, pretrained) else names
    names += [name for name in ("_reset_parameters", "reset_parameters") if _required(module, name) == []][-1:]
    for name in sorted(names, key=lambda name: -[name in vars(base) for base in kind.__mro__].index(True)):
        method = getattr(module, name)
        label = name if kind.__module__.startswith("torch.nn.") else f"{kind.__name__}.{name}"
        if name == "_init_weights" and isinstance(module, pretrained):
            has_run = vars(module).get("_is_hf_initialized", False)  # transformers skips it on the meta device
            for each in _children_first(module, set(), lambda child: not isinstance(child, pretrained)):
                if not has_run or vars(each).get("_is_hf_initialized"):  # or else it was attached afterwards
                    yield _Step(label, each, functools.partial(method, each), has_run)
        else:
            yield _Step(label, module, functools.partial(module.apply, method) if _required(module, name) else method)


def _required(module: Module, name: str) -> list[str] | None:
    """Return the arguments that a method needs, or None if the class lacks it. Wrappers may forward the name."""
    if not callable(getattr(type(module), name, None)):
        return None
    arguments = inspect.signature(getattr(module, name)).parameters.values()
    names = [each.name for each in arguments if each.default is each.empty and "VAR" not in each.kind.name]
    return ["module" if each in ("m", "mod", "layer") else each for each in names]


def _reset_lora(layer: Any, starts: dict[str, Any]) -> None:
    for part in (*layer.lora_A.values(), *layer.lora_B.values()):
        part.reset_parameters()
    for adapter, start in starts.items():
        layer.reset_lora_parameters(adapter, start)


@functools.lru_cache(maxsize=256)
def _untraced_writes(kind: type) -> list[set[str]]:
    """Return the names on each line of a class's constructors that writes without raising a meta tensor's version."""
    lines = collections.defaultdict(set)
    for base in kind.__mro__:
        if code := getattr(inspect.unwrap(vars(base).get("__init__", len)), "__code__", None):
            starts, line = dict(dis.findlinestarts(code)), None
            for instruction in dis.get_instructions(code):
                line = starts.get(instruction.offset, line)
                if instruction.opcode in dis.hasname:
                    lines[base, line].add(instruction.argval)
    writes = {name for name in (*dir(torch.Tensor), *dir(torch.nn.init)) if name[-1] == "_" != name[0]}
    return [
        names
        for names in lines.values()
        if names & _SKIP_META or ("data" in names and names & {"weight", "bias", *writes})
    ]


def _is_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _can_be_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    return torch.full_like(tensor, torch.nan if _can_be_nan(tensor) else 0, device="cpu")
