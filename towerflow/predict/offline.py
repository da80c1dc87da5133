"""Predicting from saved weights, with no trainer."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from towerflow.device.settings import PRECISIONS
from towerflow.device.snapshot import snapshot
from towerflow.model import ModelDesc
from towerflow.placement import check_devices, place
from towerflow.predict.predictor import Names, Predictor
from towerflow.sesscreate import NewSessionCreator
from towerflow.sessinit import SessionInit
from towerflow.torch_utils.moving import move
from towerflow.utils import checks


@dataclass(eq=False, repr=False)
class PredictConfig:
    """The model, weights, inputs and outputs of an OfflinePredictor. docs/prediction.md describes the fields."""

    model: ModelDesc = None  # type: ignore[assignment]
    tower_func: None = None
    input_signature: None = None
    input_names: Names | None = None
    output_names: Names = None  # type: ignore[assignment]
    session_creator: NewSessionCreator | None = None
    session_init: SessionInit | None = None
    return_input: bool = False
    create_graph: bool = True
    _: KW_ONLY
    device: str | torch.device | None = None
    precision: str = "fp32"
    cast_inputs: bool = True

    def __post_init__(self) -> None:
        if self.tower_func is not None or self.input_signature is not None or not self.create_graph:
            raise ValueError(
                "There is no graph for tower_func, input_signature or create_graph to describe. "
                "Give a model; the parameters of its forward are the inputs."
            )
        checks.instance("model", self.model, ModelDesc, "a ModelDesc subclass or ModelDesc.wrap(...)")
        checks.instance("session_init", self.session_init, SessionInit | None, "SmartInit(path)")
        checks.instance("session_creator", self.session_creator, NewSessionCreator | None, "NewSessionCreator(...)")
        checks.names("output_names", self.output_names)
        checks.one_of("precision", self.precision, PRECISIONS)
        checks.one_of("cast_inputs", self.cast_inputs, (False, True))


class OfflinePredictor(Predictor):
    """Loads the weights into a copy of the config's model, on the first GPU if there is one."""

    def __init__(self, config: PredictConfig) -> None:
        checks.instance("config", config, PredictConfig, "PredictConfig(model=..., output_names=...)")
        device = place(1, None, check_devices(config.device), None).devices[0]
        if device.type == "cuda" and config.session_creator and (fraction := config.session_creator.mem_fraction):
            torch.cuda.set_per_process_memory_fraction(fraction, device)
        self.model = snapshot(config.model)
        if config.session_init:
            config.session_init.init(self.model.train())  # some layers fold their weights together in eval()
        move(self.model, device)
        self.model.eval()
        self.return_input = config.return_input
        super().__init__(
            lambda: self.model, config.input_names, config.output_names, device, config.precision, config.cast_inputs
        )

    def __call__(self, *arrays: Any) -> Any:
        results = super().__call__(*arrays)
        return (arrays, results) if self.return_input else results
