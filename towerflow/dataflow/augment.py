"""Applying `imgaug` steps to a flow's images."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from towerflow.dataflow import datapoints, imgaug
from towerflow.dataflow.base import stages
from towerflow.dataflow.dataset.image_source import ImageSource
from towerflow.dataflow.images import BadImage, Resized, TooThin, open_image, pixels_of
from towerflow.dataflow.stage import Dropped, Router, indexed_length, library_stages
from towerflow.dataflow.transforms import MapDataComponent
from towerflow.utils import checks, logger

# Decoding empties the CPU's caches and halves Python's speed, so several images are planned before any is decoded.
_PLANNED_AT_ONCE = 16


def _is_builtin(step: imgaug.ImageAugmentor) -> bool:
    ours = type(step).__module__.startswith("towerflow.") and not isinstance(step, imgaug.MapImage)
    return ours and all(map(_is_builtin, getattr(step, "augmentors", ())))


def _is_encoded(image: Any) -> bool:
    return image is None or isinstance(image, (bytes, bytearray)) or (isinstance(image, Mapping) and "bytes" in image)


class AugmentImageComponent(MapDataComponent):
    """Applies `imgaug` steps to the image at `index`.

    The component may be an array, the bytes of an image file, or a dict with those as "bytes", as Hugging Face stores
    them. For those and over an image dataset, leading crops and resizes come before decoding, which then does less.
    `copy` protects any other source from steps that work in place. With `catch_exceptions`, a datapoint whose
    augmentation fails is logged and dropped, so the flow is streamed.
    """

    is_expensive = True

    def __init__(
        self, ds: Any, augmentors: Any, index: Any = 0, copy: bool = True, catch_exceptions: bool = False
    ) -> None:
        self.augs = imgaug.AugmentorList(augmentors if isinstance(augmentors, (list, tuple)) else [augmentors])
        self.augs.reset_state()  # here, so that every copy of the flow has the same
        super().__init__(ds, self._augment_array, index, one_to_one=not catch_exceptions)
        self._copy = copy
        self.may_keep_state, self.may_drop = False, catch_exceptions
        self.calls_user_code = not _is_builtin(self.augs)
        if skipping := [stage for stage in library_stages(self.ds) if stage.skips_bad_records]:
            self.may_drop, self.skipped = True, skipping[0].skipped

    def map_datapoint(self, datapoint: Any, number: int) -> Any:
        try:
            return super().map_datapoint(datapoint, number)
        except (BadImage, LookupError) as error:
            name, source = self._trace(number)
            is_missing = isinstance(datapoint, Mapping) and self.index not in datapoint
            if not (name if is_missing else isinstance(error, BadImage) and _is_encoded(datapoint[self.index])):
                raise
            key = datapoint.get("__key__", number) if isinstance(datapoint, Mapping) else number
            subject = f"{name}," if name else f"Datapoint {key}"
            if isinstance(error, BadImage):
                problem = error.about(f"{subject} has an image that")
            else:
                problem = f"{subject} has no {self.index!r}, only {list(datapoint)}."
            skips = source.skips_bad_records if name else self.skipped is not None
            if skips:
                return Dropped(name or f"datapoint {key}", problem)
            if not self.one_to_one:
                logger.warning("Dropped a datapoint whose augmentation failed: %s", problem)
                return Dropped()
            fix = 'To leave such images out, pass on_error="skip" to the dataset, or catch_exceptions=True here.'
            raise ValueError(f"{problem} {fix}") from error.__cause__

    def _augment_array(self, image: Any) -> Any:
        if _is_encoded(image):
            content = image["bytes"] if isinstance(image, Mapping) else image
            if content is None:
                raise BadImage("has no bytes. Store the images themselves in the dataset, and not only their paths.")
            return self._augment(open_image(bytes(content)))
        if np.ndim(image) < 2:
            raise TypeError(
                f"Component {self.index!r} is not an HWC image, but {checks.quote(image, 60)}. "
                "Check index. For encoded images in LMDB, read them with dataset.ImagePack."
            )
        return self._augment(np.array(image) if self._copy else image)

    def _augment(self, image: Any) -> Any:
        try:
            return pixels_of(self.augs.augment(image))
        except Exception as error:
            if self.one_to_one or (isinstance(error, BadImage) and not isinstance(error, TooThin)):
                raise
            logger.warning("Dropped a datapoint whose augmentation failed: %s", checks.quote(error, 1000))
            return None

    def read_at(self, pass_num: int, index: int) -> Any:
        return self._read_with(self._augment, pass_num, index)

    def _read_with(self, augment: Callable[[Any], Any], pass_num: int, index: int) -> Any:
        """Return a datapoint as `read_at` does, but pass an image that a dataset has not yet decoded to `augment`."""
        number, source = pass_num * indexed_length(self) + index, self.ds
        while isinstance(source, Router):
            source, pass_num, index = source.route_at(pass_num, index)
        if not (isinstance(source, ImageSource) and self.index == 0):
            return self.map_datapoint(source.read_at(pass_num, index), number)
        self._seed_for(number)
        datapoint = source.read_with(augment, pass_num, index)
        return Dropped() if self.may_drop and isinstance(datapoint, list) and datapoint[0] is None else datapoint

    def read_batch_at(self, pass_num: int, rows: range) -> Any:
        from_files = all(isinstance(stage, (Router, ImageSource)) for stage in stages(self.ds))
        if from_files and self.index == 0 and not self.calls_user_code:
            with contextlib.suppress(ValueError):  # the plain way says which file, or which shapes, are at fault
                return self._decode_into_batch(pass_num, rows)
        return super().read_batch_at(pass_num, rows)

    def _decode_into_batch(self, pass_num: int, rows: range) -> Any:
        batch, labels = None, list[Any]()
        for start in range(0, len(rows), _PLANNED_AT_ONCE):
            group = rows[start : start + _PLANNED_AT_ONCE]
            for image, label in [self._read_with(self.augs.augment, pass_num, row) for row in group]:
                if batch is None:
                    batch = np.empty((len(rows), *image.shape), getattr(image, "dtype", np.uint8))
                if image.shape != batch.shape[1:]:
                    raise ValueError("The images differ in shape.")
                if isinstance(image, Resized):
                    image.decode(into=batch[len(labels)])
                else:
                    batch[len(labels)] = pixels_of(image)
                labels.append([label])
        return [batch, *datapoints.stack(labels)]
