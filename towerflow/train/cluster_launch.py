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
from typing import Any

from towerflow.callbacks.base import layers
from towerflow.callbacks.monitors import Monitors
from towerflow.callbacks.saver import savers_among
from towerflow.checkpoint import encoding
from towerflow.cluster.base import Cluster, Request
from towerflow.cluster.driver import Attempt, WorkerLost
from towerflow.cluster.rank import unpack
from towerflow.cluster.team import Team
from towerflow.config import TrainConfig
from towerflow.errors import Interrupted
from towerflow.folders.pointer import POINTER
from towerflow.processes import process
from towerflow.processes.channel import Channel, PeerLost
from towerflow.processes.serialization import Serialized
from towerflow.processes.user_globals import WithUserGlobals
from towerflow.torch_utils import model_tensors
from towerflow.torch_utils.process_settings import adopt_process_settings, process_settings
from towerflow.train import session
from towerflow.train.model_state import ModelExtras, fit_shapes
from towerflow.train.modes import start_training
from towerflow.utils import linux, logger, torchrun_env

_COPIED_BACK = ("global_step", "epoch_num", "local_step", "steps_per_epoch", "seed", "placement")
_STATS = ("_last_readings", "_own_seconds")


@logger.launching()
def launch_on_cluster(config: TrainConfig, trainer: Any, cluster: Cluster) -> None:
    request = _request(trainer, cluster)
    session.begin(config, trainer)
    with contextlib.ExitStack() as stack:
        folders = session.claim_folders(config, trainer, stack, getattr(config, "resumes", False))
    if cluster.max_restarts and not savers_among(trainer.callbacks):
        logger.warning("There is no ModelSaver among the callbacks, so a restart would begin at the first step.")
    packed, pointers = _pack(config, trainer), _read_pointers(folders)
    with cluster.session(), trainer.stop_signals.handling(), contextlib.suppress(Interrupted):
        for restarts in range(cluster.max_restarts + 1):
            try:
                return _attempt(config, trainer, request, packed, folders, _read_pointers(folders) != pointers)
            except WorkerLost as error:
                if restarts == cluster.max_restarts or trainer.stop_signals.received:
                    more = f"\nThe run was restarted {restarts} time(s)." if restarts else ""
                    raise WorkerLost(f"{error}{more}") from None
                logger.warning("%s\nRestart %d of at most %d follows.", error, restarts + 1, cluster.max_restarts)


def _request(trainer: Any, cluster: Cluster) -> Request:
    if torchrun_env.torchrun_rank() is not None or not linux.is_linux():
        raise ValueError(f"A run on {cluster.name} is launched by one plain Python process, on Linux.")
    devices = trainer._devices
    if isinstance(devices, list) or trainer._gpu_ids:
        raise ValueError(f"{cluster.name} chooses the devices, so give the trainer counts, not lists.")
    if devices and cluster.num_workers and devices != cluster.num_workers:
        raise ValueError(f"devices={devices}, but num_workers={cluster.num_workers}. They are one thing; give one.")
    if (count := devices or cluster.num_workers) and count > trainer.towers:
        logger.info("There are only %d tower(s), so only as many of the %d workers are used.", trainer.towers, count)
    return Request(count and min(count, trainer.towers), trainer.towers, trainer.threads)


def _read_pointers(folders: list[Path]) -> list[Any]:
    """These differ once this launch has saved. An earlier run's checkpoints must not be taken for its own."""
    stamps = []
    for folder in folders:
        with contextlib.suppress(FileNotFoundError), open(folder / POINTER, "rb") as file:
            stamps.append((folder, file.read(), os.fstat(file.fileno()).st_mtime_ns))
    return stamps


def _pack(config: TrainConfig, trainer: Any) -> Serialized:
    """What earlier launches have left on the trainer and the callbacks stays behind, as set-up makes it anew."""
    listed = [*(config.callbacks or ()), *(config.extra_callbacks or ()), *(config.monitors or ())]
    parts = [layer for callback in listed for layer in layers(callback)]
    parts += [inferencer for part in parts for inferencer in getattr(part, "infs", ())]
    earlier = {part.trainer for part in parts if vars(part).get("trainer") is not None}
    setters_hold = [other.hyperparameters for other in earlier if "hyperparameters" in vars(other)]
    known = [trainer.cluster, *(earlier - {trainer}), *setters_hold]  # each arrives as None
    with _as_before_any_launch([trainer, *parts]):
        try:
            return Serialized.pack(WithUserGlobals((config, trainer)), known)
        except Exception:
            fix = "Open files, sockets and threads in a hook such as _before_train, which runs on the cluster."
            for part in (config.model, config.source, *reversed(parts), trainer, config):
                Serialized.pack_or_explain(part, f"{type(part).__name__} cannot be sent to the cluster", fix, known)
            raise


@contextlib.contextmanager
def _as_before_any_launch(holders: list[Any]) -> Iterator[None]:
    states = [vars(holder) for holder in holders]
    added = [{key: own.pop(key) for key in own.keys() - own.get("_first_names", own)} for own in states]
    try:
        yield
    finally:
        for own, values in zip(states, added, strict=True):
            own.update(values)


def _attempt(
    config: TrainConfig, trainer: Any, request: Request, packed: Serialized, folders: Any, resume: bool
) -> None:
    def on_stat(step: int, name: str, value: float) -> None:
        trainer.global_step = step
        trainer.monitors.put_scalar(name, value)

    trainer.monitors = Monitors([], lambda: trainer.global_step)
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(tempfile.NamedTemporaryFile(dir=f, prefix=".probe-")).name for f in folders]
        job = functools.partial(_lead, packed, process_settings(), logger.settings(), probes, resume)
        attempt = Attempt(Serialized.pack(job), lambda: trainer.stop_signals.received, on_stat)
        result = attempt.run(trainer.cluster, trainer.cluster.offer(request))
    _adopt(config, trainer, result)
    if result["was_stopped"] and not trainer.stop_signals.received:
        raise WorkerLost(attempt.outside_signal)


def _lead(
    packed: Serialized, settings: Any, log: Any, probes: list[str], resume: bool, team: Team, signals: Channel
) -> dict[str, Any]:
    """Runs in rank 0."""
    adopt_process_settings(settings)
    logger.adopt(*log)
    config, trainer = unpack(packed, known=collections.defaultdict(lambda: None))
    session.begin(config, trainer)
    _check_folders(probes, trainer)
    trainer.monitors.listeners.append(lambda *stat: process.tell_parent("stat", (trainer.global_step, *stat)))
    threading.Thread(target=_hear_signals, args=(signals, trainer), daemon=True).start()
    try:
        with logger.launching(), session.leading(config, trainer, team, restarted=resume):
            while trainer.has_work():
                trainer.advance()
    except (KeyboardInterrupt, SystemExit):
        if not trainer.stop_signals.received:
            raise
    has_run = "group" in vars(trainer)
    return {
        "state": trainer.state_dict() if has_run else {"model": encoding.plain(config.model.state_dict(), "The model")},
        "buffer_names": [name for name, _ in config.model.named_buffers()],
        "extras": encoding.encode(trainer.model_extras.state_dict(), "The model") if has_run else None,
        "history": trainer.monitors.state_dict(),
        "attributes": {name: getattr(trainer, name) for name in (*_COPIED_BACK, *_STATS)},
        "was_stopped": bool(trainer.stop_signals.received),
    }


def _check_folders(probes: list[str], trainer: Any) -> None:
    for folder in (Path(probe).parent for probe in probes if not os.path.exists(probe)):
        problem = f"The chief runs on {socket.gethostname()}, which does not share {folder} with the caller"
        if savers_among(trainer.callbacks):
            raise ValueError(f"{problem}, so the checkpoints would be lost. Use a folder that every machine mounts.")
        logger.warning("%s. Only log.log is written on the caller's side.", problem)


def _hear_signals(channel: Channel, trainer: Any) -> None:
    with contextlib.suppress(PeerLost):
        trainer.stop_signals.note(channel.receive())


def _adopt(config: TrainConfig, trainer: Any, result: dict[str, Any]) -> None:
    model, state = config.model, result["state"]
    fit_shapes(model, state["model"], result["buffer_names"])
    missing, unexpected = model_tensors.load_state(model, state["model"], strict=False)
    if missing or unexpected:
        logger.warning("The model changed on the cluster, so it differs from the caller's in %s.", missing + unexpected)
    if result["extras"]:
        device = next((parameter.device for parameter in model.parameters()), None)
        start_training(model, model.parameters())
        ModelExtras(model, resuming=False).load_state_dict(encoding.decode(result["extras"]), device)
    vars(trainer).update(result["attributes"], config=config, model=model)
    trainer._state_from_cluster = state if "optimizer" in state else None
    trainer.monitors.load_state_dict(result["history"])
