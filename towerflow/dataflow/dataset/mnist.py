"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Zalando Research)."""

import gzip
import os
import zlib
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from towerflow.dataflow.dataset.download import damaged, download
from towerflow.dataflow.dataset.folders import absolute, default_folder
from towerflow.dataflow.sources import DataFromArrays
from towerflow.utils import checks


class Mnist(DataFromArrays):
    """Yields `[28x28 float32 image from 0 to 1, label]`. Files that `dir` lacks are downloaded into it."""

    url = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    checksums: ClassVar[dict[str, str]] = {
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    }
    _folder_name = "mnist_data"
    _system_folders: tuple[Path, ...] = ()

    def __init__(self, train_or_test: str, shuffle: bool = True, dir: str | os.PathLike[str] | None = None) -> None:
        checks.one_of("train_or_test", train_or_test, ("train", "test"))
        self.train_or_test = train_or_test
        folders = [default_folder(self._folder_name), *self._system_folders] if dir is None else [Path(absolute(dir))]
        part = "train" if train_or_test == "train" else "t10k"
        images_file, labels_file = (
            self._find(f"{part}-{name}-ubyte.gz", folders) for name in ("images-idx3", "labels-idx1")
        )
        images, labels = _read_idx(images_file, 3), _read_idx(labels_file, 1)
        if len(images) != len(labels):
            raise damaged(labels_file, f"it has {len(labels)} labels for {len(images)} images")
        super().__init__(images, labels.astype(np.int32), shuffle=shuffle)  # a quarter the size of floats

    def _find(self, name: str, folders: list[Path]) -> Path:
        plain = name.removesuffix(".gz")  # browsers unpack it, sometimes under a changed name
        paths = (folder / form for folder in folders for form in (name, plain, plain.replace("-idx", ".idx")))
        return next(filter(Path.is_file, paths), None) or download(
            self.url + name, folders[0] / name, self.checksums[name]
        )

    @property
    def images(self) -> np.ndarray:
        """All the images, as float32 from 0 to 1."""
        return _scaled(self.arrays[0])

    @property
    def labels(self) -> np.ndarray:
        """All the labels, as int32."""
        return self.arrays[1]

    def _item(self, number: int) -> Any:
        return [_scaled(self.arrays[0][number]), int(self.labels[number])]

    def read_batch_at(self, pass_num: int, rows: range) -> Any:
        images, labels = super().read_batch_at(pass_num, rows)
        return [_scaled(images), labels]


class FashionMnist(Mnist):
    """Fashion-MNIST, in the format of Mnist. Without `dir`, Debian's `dataset-fashion-mnist` saves the download."""

    url = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
    checksums: ClassVar[dict[str, str]] = {
        "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
    }
    _folder_name = "fashion_mnist_data"
    _system_folders = (Path("/usr/share/datasets/fashion-mnist"),)


def _scaled(pixels: np.ndarray) -> np.ndarray:
    return np.divide(pixels, 255, dtype=np.float32)


def _read_idx(path: Path, axes: int) -> np.ndarray:
    content = path.read_bytes()
    try:
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        if content[:4] != bytes([0, 0, 8, axes]):
            raise ValueError("it has no idx header")
        return np.frombuffer(content, np.uint8, offset=4 + 4 * axes).reshape(np.frombuffer(content, ">i4", axes, 4))
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged(path, error) from error
