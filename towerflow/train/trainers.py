"""The trainers that users choose among. Each checks its arguments, and makes a strategy of them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from towerflow.cluster.base import Cluster
from towerflow.sharded.units import Wanted, as_predicate
from towerflow.sharing import (
    EncodedGradientsAccumulator,
    GradientsAccumulator,
    ResidualPostProcessor,
    ThresholdAlgorithm,
)
from towerflow.strategies.asynchronous import Asynchronous, refuse_other_machines
from towerflow.strategies.base import Strategy
from towerflow.strategies.compressed_updates import CompressedUpdates
from towerflow.strategies.local_sgd import LocalSGD, MakeOptimizer
from towerflow.strategies.synchronous import ParameterServer, Synchronous
from towerflow.train.base import TowerTrainer
from towerflow.train.forwarding import forwarded
from towerflow.utils import checks, logger
from towerflow.utils.hook_names import check_hooks

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LIVE = "_latest_session.strategy."  # where the settings are that a callback may change during a run


class TrainerKeywords(TypedDict, total=False):
    """The keywords that every trainer passes on to `TowerTrainer`."""

    devices: Any
    threads: int | None
    timeout: float | None
    cluster: Cluster | None


class SimpleTrainer(TowerTrainer):
    """Trains one tower, as a plain loop does."""

    def __init__(self, **keywords: "Unpack[TrainerKeywords]") -> None:
        super().__init__(1, **keywords)

    def make_strategy(self) -> Strategy:
        return Synchronous()


class SyncMultiGPUTrainer(TowerTrainer):
    """Trains synchronously, in the fastest way: through shared memory on one machine's CPUs, else by all-reduce."""

    def make_strategy(self) -> Strategy:
        return ParameterServer(self.towers, only_if_shared=True)


class SyncMultiGPUTrainerReplicated(TowerTrainer):
    """All-reduces the gradients, and every device updates its own copy. `average=False` sums the towers' gradients.

    With `compression="bf16"`, gradients are rounded to half the bytes on their way between devices.
    """

    average: bool = forwarded(_LIVE + "average")

    def __init__(
        self,
        gpus: int | Sequence[int],
        average: bool = True,
        mode: str | None = None,
        *,
        compression: str | None = None,
        **keywords: "Unpack[TrainerKeywords]",
    ) -> None:
        super().__init__(gpus, **keywords)
        checks.one_of("mode", mode, (None, "nccl", "hierarchical", "cpu", "gpu"))
        if mode is not None:
            logger.info("mode=%r has no effect: GPUs always use NCCL, and CPUs gloo.", mode)
        checks.one_of("compression", compression, (None, "bf16"))
        self.average, self.compression = average, compression

    def make_strategy(self) -> Strategy:
        return Synchronous(self.average, in_bf16=bool(self.compression))


class SyncMultiGPUTrainerParameterServer(TowerTrainer):
    """Gives each parameter one owner, which sums its gradients and updates it.

    CPUs exchange through shared memory, unless `transport="distributed"`.
    """

    def __init__(
        self,
        gpus: int | Sequence[int],
        ps_device: str | None = None,
        *,
        transport: str | None = None,
        **keywords: "Unpack[TrainerKeywords]",
    ) -> None:
        super().__init__(gpus, **keywords)
        checks.one_of("ps_device", ps_device, (None, "cpu", "gpu"))
        checks.one_of("transport", transport, (None, "distributed"))
        if ps_device is not None:
            logger.info("ps_device=%r has no effect: the parameters are spread over the towers' devices.", ps_device)
        self._may_share_memory = transport is None

    def make_strategy(self) -> Strategy:
        return ParameterServer(self.towers, self._may_share_memory)


class SyncMultiGPUTrainerSharded(TowerTrainer):
    """Trains synchronously, with the weights, the gradients and the optimizer's state divided among the devices.

    The weights of a unit are whole only while it runs. `units` is module classes or a function of a module; by default
    they are the model's repeated blocks. With `offload`, the shards stay on the host. The model may be on `meta`.
    """

    def __init__(
        self,
        gpus: int | Sequence[int],
        *,
        units: Wanted = None,
        offload: bool = False,
        **keywords: "Unpack[TrainerKeywords]",
    ) -> None:
        super().__init__(gpus, **keywords)
        as_predicate(units)
        checks.one_of("offload", offload, (False, True))
        self.units, self.offload = units, offload

    def make_strategy(self) -> Strategy:
        from towerflow.strategies.sharded import FullySharded  # torch takes a second to import its part

        return FullySharded(self.units, self.offload)


class AsyncMultiGPUTrainer(TowerTrainer):
    """Makes one update for each tower in a step, from whichever devices are ready. Only an epoch's end waits for all.

    `scale_gradient` divides each gradient by the number of towers. A gradient's staleness is the number of updates
    since its weights were read; with `max_staleness`, devices wait rather than let one exceed it.
    """

    scale_gradient: bool = forwarded(_LIVE + "scale_gradient")
    max_staleness: int | None = forwarded(_LIVE + "max_staleness")

    def __init__(
        self,
        gpus: int | Sequence[int],
        scale_gradient: bool = True,
        max_staleness: int | None = None,
        **keywords: "Unpack[TrainerKeywords]",
    ) -> None:
        super().__init__(gpus, **keywords)
        if self.cluster:
            refuse_other_machines()
        checks.one_of("scale_gradient", scale_gradient, (False, True))
        self.scale_gradient = scale_gradient
        self.max_staleness = None if max_staleness is None else checks.whole_number("max_staleness", max_staleness, 0)

    def make_strategy(self) -> Strategy:
        return Asynchronous(self.scale_gradient, self.max_staleness, type(self).run_step is TowerTrainer.run_step)


class ParameterAveragingTrainer(TowerTrainer):
    """Averages the towers' own weights every `averaging_frequency` steps, at each epoch's end, and on stopping.

    Towers count by their samples. `average_updaters` includes the optimizer's state. `report_score` logs
    `averaged_loss`. `outer_optimizer(parameters)` builds an optimizer that takes the mean change as its gradient.
    """

    averaging_frequency: int = forwarded(_LIVE + "averaging_frequency")
    report_score: bool = forwarded(_LIVE + "report_score")

    def __init__(
        self,
        gpus: int | Sequence[int],
        averaging_frequency: int = 5,
        average_updaters: bool = True,
        report_score: bool = False,
        outer_optimizer: MakeOptimizer | None = None,
        **keywords: "Unpack[TrainerKeywords]",
    ) -> None:
        super().__init__(gpus, **keywords)
        self.averaging_frequency = checks.whole_number("averaging_frequency", averaging_frequency)
        checks.one_of("average_updaters", average_updaters, (False, True))
        checks.one_of("report_score", report_score, (False, True))
        if outer_optimizer is not None and not callable(outer_optimizer):
            raise TypeError("outer_optimizer is a function: lambda parameters: torch.optim.SGD(parameters, lr=0.7).")
        self.average_updaters, self.report_score, self._make_outer = average_updaters, report_score, outer_optimizer

    def make_strategy(self) -> Strategy:
        return LocalSGD(self.averaging_frequency, self.average_updaters, self.report_score, self._make_outer)


class SharedGradientsTrainer(TowerTrainer):
    """Has each tower take its own optimizer step, which travels threshold-encoded or as `accumulator` encodes it.

    The weights move by the mean of the updates, weighted by samples, or with `average=False` by their sum.
    """

    average: bool = forwarded(_LIVE + "average")

    def __init__(
        self,
        gpus: int | Sequence[int],
        threshold_algorithm: ThresholdAlgorithm | None = None,
        residual_post_processor: ResidualPostProcessor | None = None,
        accumulator: GradientsAccumulator | None = None,
        *,
        max_message_bytes: int | None = None,
        average: bool = True,
        **keywords: "Unpack[TrainerKeywords]",
    ) -> None:
        super().__init__(gpus, **keywords)
        encoding = (threshold_algorithm, residual_post_processor, max_message_bytes)
        checks.instance("accumulator", accumulator, GradientsAccumulator | None, "a GradientsAccumulator subclass")
        if accumulator is not None and encoding != (None, None, None):
            raise ValueError(
                "An accumulator does its own encoding. Leave out threshold_algorithm, residual_post_processor "
                "and max_message_bytes, or give them to an EncodedGradientsAccumulator."
            )
        self.accumulator, self.average = accumulator or EncodedGradientsAccumulator(*encoding), average
        check_hooks(self.accumulator)

    def make_strategy(self) -> Strategy:
        return CompressedUpdates(self.accumulator, self.average)


SyncMultiGPU, AsyncMultiGPU = SyncMultiGPUTrainer, AsyncMultiGPUTrainer
