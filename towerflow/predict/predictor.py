"""A model as a function from named arrays to named arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from towerflow.device import outputs
from towerflow.device.inputs import casts_for, tensors_on
from towerflow.device.settings import autocast
from towerflow.model import ModelDesc
from towerflow.utils import checks

Names = str | Sequence[str]


class Predictor:
    """A function from a batch of each input to a list of output arrays. Any number of threads may call it."""

    def __init__(
        self,
        get_model: Callable[[], ModelDesc],
        input_names: Names | None,
        output_names: Names,
        device: torch.device,
        precision: str,
        cast_inputs: bool = True,
    ) -> None:
        self._get_model, self.device, self._precision = get_model, device, precision
        self._casts = casts_for(get_model(), cast_inputs)
        parameters = get_model()._input_signature().parameters.values()
        known = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._required = [p.name for p in parameters if p.name in known and p.default is p.empty]
        self._names_given = input_names is not None
        self.input_names = known if input_names is None else checks.names("input_names", input_names)
        self.output_names = checks.names("output_names", output_names)
        if not self.output_names:
            raise ValueError("output_names is empty. Name the values that forward returns, such as ['logits'].")
        self._by_position = any(p.kind in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY) for p in parameters)
        unknown = [name for name in self.input_names if name not in known]
        if any(p.kind is p.VAR_KEYWORD for p in parameters) or not unknown:
            self._by_position &= self.input_names == known[: len(self.input_names)]
        elif not self._by_position:
            raise ValueError(f"forward has no input {unknown[0]!r}. {checks.suggest(unknown[0], known)}")

    def __call__(self, *arrays: Any) -> Any:
        if len(arrays) > len(self.input_names) or (self._names_given and len(arrays) < len(self.input_names)):
            raise TypeError(f"The predictor takes an argument for each of {self.input_names}, but got {len(arrays)}.")
        inputs = dict(zip(self.input_names, tensors_on(self.device, list(arrays), self._casts), strict=False))
        missing = [name for name in self._required if name not in inputs]
        model, given = self._get_model(), inputs | dict.fromkeys(missing)
        try:
            with torch.no_grad(), autocast(self.device, self._precision):
                named = outputs.by_name(model(*given.values()) if self._by_position else model(**given))
        except Exception as error:
            if missing:
                raise RuntimeError(
                    f"forward failed ({error}) with None for {missing}, which the predictor does not get. Return "
                    f"early `if {missing[0]} is None`, or add it to input_names."
                ) from error
            raise
        return outputs.fetch(self.output_names, {**inputs, **named})
