"""TensorBoard's event files."""

import io
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from towerflow.callbacks.monitors import MonitorBase
from towerflow.folders import files, locks
from towerflow.utils import checks, logger


class TFEventWriter(MonitorBase):
    """Writes scalars and images by `global_step`, to `logdir` or else to the log folder, if there is one.

    Events are written each epoch, or once `max_queue` are waiting or `flush_secs` have passed.
    With `split_files`, each epoch gets a file.
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str] | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        split_files: bool = False,
    ) -> None:
        if logdir:
            files.local_path(logdir)
        self._logdir, self._split_files = logdir, split_files
        self._max_queue = checks.whole_number("max_queue", max_queue, minimum=0)
        self._flush_secs = checks.positive_number("flush_secs", flush_secs)
        self._event = checks.import_extra("tensorboard.compat.proto.event_pb2", "tensorboard").Event
        self._lock = threading.RLock()
        self._waiting: list[Any] = []  # stats may be put before this monitor is set up
        self._running = False

    def _setup_graph(self) -> None:
        folder = self._logdir or logger.get_logger_dir()
        self._folder = files.local_path(folder) if folder else None
        self._path: Path | None = None
        self._flushed_at = time.monotonic()

    def _before_train(self) -> None:
        self._running = True
        # A mark at step 0 hides an earlier run. Readers ignore the first mark, so a run that goes on sets a far one.
        is_new = not self.trainer.resuming and self.trainer.starting_epoch == 1
        self._waiting.insert(0, self._restart_mark(0 if is_new else 2**62))

    def _restart_mark(self, step: int) -> Any:
        """Return an event that makes TensorBoard drop the earlier events from `step` on."""
        return self._event(wall_time=time.time(), step=step, session_log={"status": "START"})

    def _add(self, name: str, **content: Any) -> None:
        step = self.global_step if self._running else 0
        with self._lock:
            self._waiting.append(
                self._event(wall_time=time.time(), step=step, summary={"value": [{"tag": name, **content}]})
            )
            if len(self._waiting) >= self._max_queue:
                self._flush()

    def process_scalar(self, name: str, val: float) -> None:
        """Queue an event with the scalar `val` under `name`."""
        self._add(name, simple_value=val)

    def process_image(self, name: str, val: Any) -> None:
        """Queue an event with a PNG for each image in `val`."""
        for own_name, picture in named_pictures(name, val):
            picture.save(file := io.BytesIO(), "PNG")
            image = {"height": picture.height, "width": picture.width, "encoded_image_string": file.getvalue()}
            self._add(own_name, image=image)

    def _flush(self) -> None:
        with self._lock:
            if not self._running:
                return
            events, self._waiting, self._flushed_at = self._waiting, [], time.monotonic()
            if self._folder and events:
                try:
                    self._append(locks.renewed(self._folder), events)
                except OSError as error:
                    self._path = None  # a reader stops at half a record
                    self.trainer.warn_once(f"Some TensorBoard events were lost: {error}. stats.json has the scalars.")

    def _append(self, folder: Path, events: list[Any]) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        if self._path is None or self._path.parent != folder or not self._path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            # Readers take files in the order of their names.
            self._path = folder / "events.out.tfevents.{}.{:09d}".format(*divmod(time.time_ns(), 10**9))
            events = [self._event(wall_time=events[0].wall_time, file_version="brain.Event:2"), *events]
        with open(self._path, "ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())

    def _trigger_step(self) -> None:
        if self._waiting and time.monotonic() - self._flushed_at > self._flush_secs:
            self._flush()

    def _trigger(self) -> None:
        with self._lock:
            self._flush()
            if self._split_files:
                self._path = None

    def _after_train(self) -> None:
        self._flush()
        self._running = False

    def state_dict(self) -> Any:
        """Write the queued events, and return an empty state."""
        self._flush()  # whatever a checkpoint has seen is in the files
        return {}

    def load_state_dict(self, state: Any) -> None:
        """Drop the events that came after the checkpoint. Some share its step, so that step's are written anew."""
        monitors = self.trainer.monitors
        with self._lock:
            self._waiting.append(self._restart_mark(self.global_step))
            for name, (steps, values) in monitors.state_dict().items():
                for value in values[steps == self.global_step]:
                    self.process_scalar(name, float(value))
            self._flush()


def named_pictures(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a name and a Pillow image for each image in `value`. Those of a batch are numbered."""
    images = _as_images(name, value)
    for index, pixels in enumerate(images):
        picture = checks.import_extra("PIL.Image", "pillow").fromarray(pixels)
        yield name if len(images) == 1 else f"{name}/{index}", picture


def _as_images(name: str, value: Any) -> list[np.ndarray]:
    """Return uint8 pictures from HW, HWC or CHW, or a batch of them. Floats run from 0 to 1, or else to 255."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().float() if value.is_floating_point() else value.cpu()
    array = np.asarray(value)
    shape, channels = array.shape, (1, 3, 4)
    array = array[None, ..., None] if array.ndim == 2 else array[None] if array.ndim == 3 else array
    if array.ndim == 4 and array.shape[3] not in channels:
        array = array.transpose(0, 2, 3, 1) if array.shape[1] in channels else array[0, ..., None]
    if array.ndim != 4 or array.shape[3] not in channels or not array.size or array.size != np.prod(shape):
        raise ValueError(f"The image {name!r} has the shape {shape}. Give HW, HWC or CHW, or a batch of them.")
    if array.dtype.kind in "fb" and np.nanmax(array) <= 1:
        array = array * 255.0
    array = np.nan_to_num(array.astype(np.float32)).round().clip(0, 255).astype(np.uint8)
    return list(array[..., 0] if array.shape[3] == 1 else array)
