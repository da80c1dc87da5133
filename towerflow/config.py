"""What to train: a model, a dataflow and callbacks."""

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict

import torch

from towerflow.callbacks.base import Callback, innermost
from towerflow.callbacks.monitors import MonitorBase
from towerflow.callbacks.param import ObjAttrParam
from towerflow.dataflow.input_source import PerTowerInput
from towerflow.dataflow.stage import as_dataflow
from towerflow.device.settings import COMPILE_MODES, PRECISIONS
from towerflow.model import ModelDesc
from towerflow.sesscreate import NewSessionCreator, SessionConfig
from towerflow.sessinit import SessionInit
from towerflow.torch_utils import model_tensors
from towerflow.utils import checks

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ConfigKeywords(TypedDict, total=False):
    """`TrainConfig`'s fields, for type checkers to follow through `**kwargs`."""

    dataflow: Any
    data: Any
    model: ModelDesc
    callbacks: Sequence[Callback] | None
    extra_callbacks: Sequence[Callback] | None
    monitors: Sequence[MonitorBase] | None
    session_creator: NewSessionCreator | None
    session_config: SessionConfig | None
    session_init: SessionInit | None
    starting_epoch: int
    steps_per_epoch: int | None
    max_epoch: int
    split_batch: bool
    seed: int | None
    precision: str
    clip_grad_norm: float | None
    compile: bool | str
    channels_last: bool | None
    cast_inputs: bool
    max_steps: int | None
    on_nonfinite: str


_NO_LAST_EPOCH = 99999


@dataclass(eq=False, repr=False)
class TrainConfig:
    """A model, its data and its callbacks. The fields are described in docs/training.md. Set them before the launch."""

    dataflow: Any = None
    data: Any = None
    model: ModelDesc = None  # type: ignore[assignment]
    callbacks: Sequence[Callback] | None = None
    extra_callbacks: Sequence[Callback] | None = None
    monitors: Sequence[MonitorBase] | None = None
    session_creator: NewSessionCreator | None = None
    session_config: SessionConfig | None = None
    session_init: SessionInit | None = None
    starting_epoch: int = 1
    steps_per_epoch: int | None = None
    max_epoch: int = _NO_LAST_EPOCH
    _: KW_ONLY
    split_batch: bool = False
    seed: int = None  # type: ignore[assignment]
    precision: str = "fp32"
    clip_grad_norm: float | None = None
    compile: bool | str = False
    channels_last: bool | None = None
    cast_inputs: bool = True
    max_steps: int | None = None
    on_nonfinite: str = "raise"
    trains: ClassVar[bool] = True  # A launch that does not needs no optimizer, and leaves the log folder alone.

    def __post_init__(self) -> None:
        self._counterparts: list[tuple[Any, Any]] = []
        if self.callbacks is None:
            self.callbacks = []
        self.check()

    def check(self) -> None:
        """Raise if a field is wrong, and draw a seed if there is none."""
        if self.seed is None:
            self.seed = int(torch.randint(2**31, (), device="cpu"))
        self.seed = checks.whole_number("seed", self.seed, minimum=0)
        if not isinstance(self.model, ModelDesc):
            raise TypeError(
                f"model must be an instance of a ModelDesc subclass, not {self.model!r:.60}. "
                "Use ModelDesc.wrap(module, loss, optimizer) for a plain torch module."
            )
        if self.dataflow is not None and self.data is not None:
            raise ValueError("Give dataflow or data, not both.")
        if self.source is not None:
            as_dataflow(self.source)
        if isinstance(self.source, PerTowerInput) and self.split_batch:
            raise ValueError("A PerTowerInput gives each tower its own batches, so leave split_batch out.")
        if self.session_creator is not None and self.session_config is not None:
            raise ValueError("Give session_creator or session_config, not both.")
        self._check_types()
        self.starting_epoch = checks.whole_number("starting_epoch", self.starting_epoch)
        self.max_epoch = checks.whole_number("max_epoch", self.max_epoch, minimum=0)
        if self.steps_per_epoch is not None:
            self.steps_per_epoch = checks.whole_number("steps_per_epoch", self.steps_per_epoch, minimum=0)
        if self.max_steps is not None:
            self.max_steps = checks.whole_number("max_steps", self.max_steps, minimum=0)
            if self.max_steps and self.steps_per_epoch == 0:
                raise ValueError("With steps_per_epoch=0 the run only validates, so leave max_steps out.")
        if self.clip_grad_norm is not None:
            self.clip_grad_norm = checks.positive_number("clip_grad_norm", self.clip_grad_norm)
        checks.one_of("precision", self.precision, PRECISIONS)
        checks.one_of("split_batch", self.split_batch, (False, True))
        checks.one_of("compile", self.compile, (False, True, *COMPILE_MODES))
        checks.one_of("channels_last", self.channels_last, (None, False, True))
        checks.one_of("cast_inputs", self.cast_inputs, (False, True))
        checks.one_of("on_nonfinite", self.on_nonfinite, ("raise", "skip"))

    def _check_types(self) -> None:
        for name, kind in (("callbacks", Callback), ("extra_callbacks", Callback), ("monitors", MonitorBase)):
            listed = getattr(self, name)
            if not isinstance(listed, (list, tuple, type(None))):
                raise TypeError(f"{name} must be a list, not {type(listed).__name__}.")
            for item in listed or ():
                if not isinstance(item, kind):
                    raise TypeError(f"{name} must hold instances of {kind.__name__}, not {item!r}.")
        for name, expected, maker in (
            ("session_init", SessionInit, "SmartInit(path)"),
            ("session_config", SessionConfig, "get_default_sess_config(fraction)"),
            ("session_creator", NewSessionCreator, "sesscreate.NewSessionCreator(config=...)"),
        ):
            checks.instance(name, getattr(self, name), expected | None, maker)

    @property
    def source(self) -> Any:
        """The training data, whether it was given as `dataflow` or as `data`."""
        return self.data if self.dataflow is None else self.dataflow

    @property
    def gpu_memory_fraction(self) -> float | None:
        """The share of each GPU's memory that the run may use, or None for all of it."""
        return (self.session_creator or NewSessionCreator(config=self.session_config)).mem_fraction

    @property
    def resumes(self) -> bool:
        """Whether a launch continues from the newest checkpoint."""
        return False

    def counterpart_of(self, obj: Any) -> Any:
        """Return the part of this model that stands for `obj`, a part of the model from before `replace`."""
        return next((new for old, new in self._counterparts if old is obj), obj)

    def replace(self, **changes: "Unpack[ConfigKeywords]") -> "TrainConfig":
        """Return a config with these changes, the same seed and its own copy of the model as it now stands."""
        names = [field.name for field in fields(self)]
        for name in changes.keys() - {*names, *vars(self)}:
            raise TypeError(f"A config has no field {name!r}. {checks.suggest(name, names)}")
        other = copy.copy(self)
        if changes.keys() & {"data", "dataflow"}:
            other.data = other.dataflow = None
        if "model" not in changes:
            copies: dict[int, Any] = {}
            other.model = model_tensors.deep_copy(self.model, copies)
            params = (getattr(innermost(callback), "param", None) for callback in self.callbacks or ())
            holders = [param.obj for param in params if isinstance(param, ObjAttrParam)]
            other._counterparts = [(h, copies.get(id(own := self.counterpart_of(h)), own)) for h in holders]
        for name in ("callbacks", "extra_callbacks", "monitors"):
            setattr(other, name, copy.copy(getattr(self, name)))
        vars(other).update(changes)
        other.check()
        return other


class AutoResumeTrainConfig(TrainConfig):
    """Continues from the newest whole checkpoint, if there is one.

    With `always_resume=False`, a `session_init` or a `starting_epoch` starts a new run instead.
    """

    def __init__(self, always_resume: bool = True, **kwargs: "Unpack[ConfigKeywords]") -> None:
        if not isinstance(always_resume, bool):
            raise TypeError("AutoResumeTrainConfig takes TrainConfig's arguments by keyword: dataflow=...")
        self.always_resume = always_resume
        super().__init__(**kwargs)  # type: ignore[arg-type]

    @property
    def resumes(self) -> bool:
        return self.always_resume or not (self.session_init or self.starting_epoch != 1)


def last_epoch_of(config: TrainConfig) -> int:
    """Return the epoch after which the run ends at the latest. The default `max_epoch` never cuts `max_steps` short."""
    if config.max_steps and config.max_epoch == _NO_LAST_EPOCH:
        return max(config.max_epoch, config.starting_epoch + config.max_steps)
    return config.max_epoch
