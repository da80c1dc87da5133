"""CIFAR-10 and CIFAR-100 (Krizhevsky)."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from towerflow.dataflow.dataset.download import damaged, download, unpack
from towerflow.dataflow.dataset.folders import absolute, default_folder
from towerflow.dataflow.serialize.codec import unpickle
from towerflow.dataflow.sources import DataFromArrays
from towerflow.utils import checks


class Cifar10(DataFromArrays):
    """Yields `[32x32x3 RGB uint8 image, label]`. By default only the training set is shuffled."""

    url = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
    checksum = "c58f30108f718f92721af3b95e74349a"
    _folder_name, _unpacked_name, _label_key = "cifar10_data", "cifar-10-batches-py", "labels"
    _files: ClassVar[dict[str, list[str]]] = {
        "train": [f"data_batch_{number}" for number in range(1, 6)],
        "test": ["test_batch"],
    }

    def __init__(
        self, train_or_test: str, shuffle: bool | None = None, dir: str | os.PathLike[str] | None = None
    ) -> None:
        checks.one_of("train_or_test", train_or_test, self._files)
        self.train_or_test = train_or_test
        self.dir = default_folder(self._folder_name) if dir is None else Path(absolute(dir))
        super().__init__(*self._load(train_or_test), shuffle=train_or_test == "train" if shuffle is None else shuffle)

    def _load(self, part: str) -> tuple[np.ndarray, np.ndarray]:
        folder = self.dir if self.dir.name == self._unpacked_name else self.dir / self._unpacked_name
        if not all((folder / name).is_file() for name in self._files[part]):
            archive = download(self.url, folder.parent / self.url.rpartition("/")[2], self.checksum)
            unpack(archive, [name for names in self._files.values() for name in names], folder)
        images, labels = zip(*(self._read_file(folder / name) for name in self._files[part]), strict=True)
        return np.ascontiguousarray(np.concatenate(images)), np.concatenate(labels)

    def _read_file(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        content = path.read_bytes()
        try:
            fields = {os.fsdecode(key): value for key, value in unpickle(content).items()}
            labels = np.array(fields[self._label_key], np.int32)
            return fields["data"].reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1), labels
        except Exception as error:
            raise damaged(path, repr(error)) from error

    def _item(self, number: int) -> Any:
        return [self.arrays[0][number].copy(), int(self.arrays[1][number])]

    def get_per_pixel_mean(self, names: Sequence[str] = ("train",)) -> np.ndarray:
        """Return the mean 32x32x3 image of the parts in `names`. By default the test set is left out."""
        names = [names] if isinstance(names, str) else list(names)
        for name in names or [""]:
            checks.one_of("Each of names", name, self._files)
        parts = [self.arrays[0] if name == self.train_or_test else self._load(name)[0] for name in names]
        total = np.sum([part.sum(0, np.float64) for part in parts], axis=0)
        return (total / sum(map(len, parts))).astype(np.float32)


class Cifar100(Cifar10):
    """CIFAR-100, in the format of Cifar10, with the 100 fine labels."""

    url = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
    checksum = "eb9058c3a382ffc7106e4002c42a8d85"
    _folder_name, _unpacked_name, _label_key = "cifar100_data", "cifar-100-python", "fine_labels"
    _files: ClassVar[dict[str, list[str]]] = {"train": ["train"], "test": ["test"]}
