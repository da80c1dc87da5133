"""A launch on Ray or Spark: the config goes to rank 0, which is then the chief, and the results come back."""

import collections
import contextlib
import functools
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from towerflow.callbacks.base import as_before_any_launch, layers
from towerflow.callbacks.saver import savers_among
from towerflow.checkpoint import encoding
from towerflow.cluster.base import Cluster, Request
from towerflow.cluster.driver import Driver, WorkerLost
from towerflow.cluster.rank_process import unpack
from towerflow.cluster.remote_workers import World
from towerflow.config import TrainConfig
from towerflow.errors import Interrupted
from towerflow.folders import remote
from towerflow.folders.pointer import POINTER
from towerflow.placement import Hardware, Placement
from towerflow.processes import process
from towerflow.processes.channel import Channel, PeerLost
from towerflow.processes.serialization import Serialized
from towerflow.processes.user_globals import WithUserGlobals
from towerflow.sharded.lending import emptied, has_weights
from towerflow.torch_utils.process_settings import adopt_process_settings, process_settings
from towerflow.train import preparation
from towerflow.train.components import load_weights
from towerflow.train.meta_model import MetaModel
from towerflow.train.model_state import ModelExtras
from towerflow.train.modes import start_training
from towerflow.train.position import Position
from towerflow.train.session import Session
from towerflow.train.stats import RunStats
from towerflow.utils import linux, logger, torchrun_env
from towerflow.utils.invocation import Invocation

if TYPE_CHECKING:
    from towerflow.train.base import TowerTrainer


class _SessionResult(NamedTuple):
    """What a trainer shows after a launch."""

    state: dict[str, Any] | None
    position: Position
    steps_per_epoch: int
    history: dict[str, Any]
    seed: int
    placement: Placement
    stats: RunStats
    predictions: Any

    @classmethod
    def of(cls, session: Session) -> "_SessionResult":
        """Return how the session on the cluster stands at its end."""
        loop = session.loop
        state = session.state_dict() if session.config.trains and has_weights(session.model) else None
        rest = session.seed, session.placement, session.stats, session.predictions
        return cls(state, loop.position, loop.steps_per_epoch, loop.monitors.state_dict(), *rest)

    def give_to(self, session: Session) -> None:
        """Make the caller's session show the same."""
        session.state_from_cluster, session.predictions = self.state, self.predictions
        session.seed, session.placement, session.stats = self.seed, self.placement, self.stats
        session.loop.plan(self.steps_per_epoch)
        session.loop.stand_at(self.position, self.history)


class _Result(NamedTuple):
    """What rank 0 sends back."""

    session: _SessionResult
    weights: dict[str, Any] | None  # None if they are only in sharded checkpoints
    buffer_names: list[str]
    extras: Any  # encoded, or None if the run had finished already
    was_stopped: bool


@logger.launching()
def launch_on_cluster(config: TrainConfig, trainer: "TowerTrainer", cluster: Cluster) -> None:
    """Train on the cluster, restart after a lost worker, and leave the results in the model and the trainer."""
    session = trainer.new_session(config)
    request = _request(session.hardware, cluster)
    with preparation.claiming_folders(session.loop, config, config.resumes) as folders:
        pass  # the chief locks them for itself
    if cluster.max_restarts and not savers_among(trainer.callbacks):
        logger.warning("There is no ModelSaver among the callbacks, so a restart would begin at the first step.")
    mirrored = preparation.mirrored_folders(trainer.callbacks)
    shared = [folder for folder in folders if folder not in mirrored]
    packed, pointers = _pack(config, trainer), _read_pointers(folders)
    with (
        _syncing_after(mirrored),
        cluster.session(),
        trainer.stop_signals.handling(),
        contextlib.suppress(Interrupted),
    ):
        for restarts in range(cluster.max_restarts + 1):
            try:
                resume = restarts > 0 and _read_pointers(folders) != pointers
                return _attempt(session, cluster, request, packed, shared, resume)
            except WorkerLost as error:
                if restarts == cluster.max_restarts or trainer.stop_signals.received:
                    more = f"\nThe run was restarted {restarts} time(s)." if restarts else ""
                    raise WorkerLost(f"{error}{more}") from None
                logger.warning("%s\nRestart %d of at most %d follows.", error, restarts + 1, cluster.max_restarts)


@contextlib.contextmanager
def _syncing_after(mirrored: list[Path]) -> Iterator[None]:
    """The chief has uploaded its own files. This process writes `log.log`, and its caller may want to read the rest."""
    try:
        yield
    finally:
        try:
            remote.sync(mirrored)
        except (OSError, RuntimeError) as error:
            logger.warning("The end of log.log was not uploaded. %s", error)


def _request(hardware: Hardware, cluster: Cluster) -> Request:
    if torchrun_env.torchrun_rank() is not None or not linux.is_linux():
        raise ValueError(f"A run on {cluster.name} is launched by one plain Python process, on Linux.")
    towers, gpu_ids, devices, threads = hardware
    if isinstance(devices, list) or gpu_ids:
        raise ValueError(f"{cluster.name} chooses the devices, so give the trainer counts, not lists.")
    if devices and cluster.num_workers and devices != cluster.num_workers:
        raise ValueError(f"devices={devices}, but num_workers={cluster.num_workers}. They are one thing; give one.")
    if (count := devices or cluster.num_workers) and count > towers:
        logger.info("There are only %d tower(s), so only as many of the %d workers are used.", towers, count)
    return Request(count and min(count, towers), towers, threads)


def _read_pointers(folders: list[Path]) -> list[Any]:
    """These differ once this launch has saved. An earlier run's checkpoints must not be taken for its own."""
    stamps = []
    for folder in folders:
        remote.refresh(folder)
        with contextlib.suppress(FileNotFoundError), open(folder / POINTER, "rb") as file:
            stamps.append((folder, file.read(), os.fstat(file.fileno()).st_mtime_ns))
    return stamps


def _pack(config: TrainConfig, trainer: "TowerTrainer") -> Serialized:
    """What earlier launches have left on the trainer and the callbacks stays behind, as set-up makes it anew."""
    listed = [*(config.callbacks or ()), *(config.extra_callbacks or ()), *(config.monitors or ())]
    parts = [layer for callback in listed for layer in layers(callback)]
    parts += [inferencer for part in parts for inferencer in getattr(part, "infs", ())]
    earlier = {part.trainer for part in parts if getattr(part, "trainer", None) is not None}
    known = [trainer.cluster, *(earlier - {trainer})]  # each arrives as None
    with as_before_any_launch([trainer, *parts]):
        try:
            return Serialized.pack(WithUserGlobals((config, trainer)), known)
        except Exception:
            fix = "Open files, sockets and threads in a hook such as _before_train, which runs on the cluster."
            for part in (config.model, config.source, *reversed(parts), trainer, config):
                Serialized.pack_or_explain(part, f"{type(part).__name__} cannot be sent to the cluster", fix, known)
            raise


def _attempt(
    session: Session, cluster: Cluster, request: Request, packed: Serialized, shared: list[Path], resume: bool
) -> None:
    loop = session.loop
    loop.stand_at(loop.position, {})
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(tempfile.NamedTemporaryFile(dir=f, prefix=".probe-")).name for f in shared]
        job = functools.partial(
            _lead, packed, process_settings(), logger.settings(), session.invocation, probes, resume
        )
        driver = Driver(Serialized.pack(job), lambda: loop.signals.received, loop.follow_stat)
        result = driver.run(cluster, cluster.offer(request))
    if session.config.trains:
        _adopt_model(session.model, result)
    result.session.give_to(session)
    if result.was_stopped and not loop.signals.received:
        raise WorkerLost(driver.outside_signal)


def _lead(
    packed: Serialized,
    settings: Any,
    log: Any,
    invocation: Invocation | None,
    probes: list[str],
    resume: bool,
    world: World,
    signals: Channel,
) -> _Result:
    """Runs in rank 0."""
    adopt_process_settings(settings)
    logger.adopt(*log)
    config, trainer = unpack(packed, known=collections.defaultdict(lambda: None))
    session: Session = trainer.new_session(config)
    session.invocation = invocation  # the caller's
    _check_folders(probes, trainer)
    trainer.monitors.listeners.append(lambda *stat: process.tell_parent("stat", (trainer.global_step, *stat)))
    threading.Thread(target=_hear_signals, args=(signals, trainer), daemon=True).start()
    try:
        with logger.launching(), session.open(world, restarted=resume):
            while trainer.has_work():
                trainer.advance()
    except (KeyboardInterrupt, SystemExit):
        if not trainer.stop_signals.received:
            raise
    result, names = _SessionResult.of(session), [name for name, _ in config.model.named_buffers()]
    weights = result.state["model"] if result.state else None
    if weights is None and config.trains and has_weights(config.model):
        weights = encoding.plain(config.model.state_dict(), "The model")
    extras = encoding.encode(session.model_state.extras.state_dict(), "The model") if session.has_devices else None
    return _Result(result, weights, names, extras, bool(trainer.stop_signals.received))


def _check_folders(probes: list[str], trainer: "TowerTrainer") -> None:
    for folder in (Path(probe).parent for probe in probes if not os.path.exists(probe)):
        problem = f"The chief runs on {socket.gethostname()}, which does not share {folder} with the caller"
        if savers_among(trainer.callbacks):
            raise ValueError(
                f"{problem}, so the checkpoints would be lost. Use a folder that every machine mounts, or a URL."
            )
        logger.warning("%s. Only log.log is written on the caller's side.", problem)


def _hear_signals(channel: Channel, trainer: "TowerTrainer") -> None:
    with contextlib.suppress(PeerLost):
        trainer.stop_signals.note(channel.receive())


def _adopt_model(model: torch.nn.Module, result: _Result) -> None:
    if result.weights is None:
        emptied.add(model)
        return
    MetaModel(model).allocate(parameters=True)
    if differing := load_weights(model, result.weights, result.buffer_names):
        logger.warning("The model changed on the cluster, so it differs from the caller's in %s.", differing)
    if result.extras:
        device = next((parameter.device for parameter in model.parameters()), None)
        start_training(model, model.parameters())
        ModelExtras(model, resuming=False).load_state_dict(encoding.decode(result.extras), device)
