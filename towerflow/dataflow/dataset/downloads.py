"""Downloading and unpacking files, and the datasets that fetch their own.

These are MNIST (LeCun, Cortes and Burges), Fashion-MNIST (Zalando Research), and CIFAR-10 and CIFAR-100 (Krizhevsky).
A file appears under its name only once it is complete and checked.
"""

import gzip
import hashlib
import os
import tarfile
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

import numpy as np

from towerflow.dataflow.codec import unpickle
from towerflow.dataflow.dataset.folders import absolute, default_folder
from towerflow.dataflow.sources import DataFromArrays
from towerflow.folders import files
from towerflow.utils import checks, logger

_TIMEOUT_SECONDS = 30


def download(url: str, path: Path, md5: str | None = None, size: int | None = None) -> Path:
    """Fetch `url` to `path` unless that exists, check its `md5` and its `size` if given, and return `path`."""
    if path.exists():
        return path
    # Here, or every data process would pay for them as it starts.
    import http.client
    import urllib.request

    from tqdm import tqdm

    logger.info("Downloading %s to %s.", url, path.parent)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as reply,
            files.replacing(path, contended=True) as file,
        ):
            digest = hashlib.md5(usedforsecurity=False)
            with tqdm(desc=path.name, total=reply.length, unit="B", unit_scale=True, mininterval=1) as bar:
                while chunk := reply.read(1 << 16):
                    digest.update(chunk)
                    bar.update(file.write(chunk))
            if md5 not in (None, digest.hexdigest()) or size not in (None, file.tell()):
                raise OSError(f"the {file.tell()} bytes that came have the wrong checksum or size")
    except (OSError, http.client.HTTPException) as error:
        raise OSError(
            f"Could not download {url}: {error}. Try again, or fetch it on another machine and put it at {path}."
        ) from error
    return path


def unpack(archive: Path, names: Collection[str], folder: Path) -> None:
    """Write the files called `names` into `folder`, wherever they are in the tar `archive`. Nothing else is written."""
    try:
        with tarfile.open(archive) as tar:
            found = {PurePosixPath(member.name).name: member for member in tar if member.isfile()}
            while tar.fileobj and tar.fileobj.read(1 << 20):  # gzip checks its CRC at the very end
                pass
            if missing := sorted({*names} - found.keys()):
                raise tarfile.TarError(f"it has no {missing[0]}")
            folder.mkdir(parents=True, exist_ok=True)
            for name in sorted(names, key=lambda name: found[name].offset):
                with files.replacing(folder / name, contended=True) as file:
                    file.write(tar.extractfile(found[name]).read())  # type: ignore[union-attr]
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise _damaged(archive, error) from error


def _damaged(path: Path, cause: object) -> ValueError:
    """Return the error that tells the user that the file `path` is damaged, and the `cause`."""
    return ValueError(f"{path} is damaged or is another file ({cause}). Delete it, and it is fetched again.")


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
            raise _damaged(labels_file, f"it has {len(labels)} labels for {len(images)} images")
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
        raise _damaged(path, error) from error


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
            raise _damaged(path, repr(error)) from error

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
