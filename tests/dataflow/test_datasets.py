import functools
import gzip
import hashlib
import http.server
import io
import pickle
import struct
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torchvision

import towerflow as tf
from tests.support.pictures import distance, encode, picture, write
from towerflow import dataset

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
RNG = np.random.default_rng(0)
DIGITS = RNG.integers(256, size=(5, 28, 28), dtype=np.uint8)
IDX = {
    "t10k-images-idx3-ubyte.gz": gzip.compress(struct.pack(">4i", 0x803, 5, 28, 28) + DIGITS.tobytes()),
    "t10k-labels-idx1-ubyte.gz": gzip.compress(struct.pack(">2i", 0x801, 5) + bytes([9, 0, 3, 3, 1])),
}


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Serves `served/` on loopback, in place of every dataset's real address."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, target):
            target.write(source.read(100 if Path(tmp_path, "hang up").exists() else -1))

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("TENSORPACK_DATASET", str(tmp_path / "home"))
        for kind in (dataset.Mnist, dataset.FashionMnist):
            monkeypatch.setattr(kind, "url", address)
            monkeypatch.setattr(kind, "checksums", {name: md5(content) for name, content in IDX.items()})
        for kind, field in ((dataset.Cifar10, "url"), (dataset.Cifar100, "url"), (dataset.ILSVRC12, "meta_url")):
            monkeypatch.setattr(kind, field, address + getattr(kind, field).rpartition("/")[2])
        yield server
        server.shutdown()


def md5(content):
    return hashlib.md5(content).hexdigest()


def archive(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return file.getvalue()


def files_under(folder):
    return sorted(path.name for path in Path(folder).rglob("*") if path.is_file())


def test_mnist_is_downloaded_once_with_progress(capsys):
    served = [write(f"served/{name}", content) for name, content in IDX.items()]
    flow = dataset.Mnist("test", shuffle=False)
    assert "100%" in capsys.readouterr().err and files_under("home/mnist_data") == list(IDX)
    for path in served:
        path.unlink()
    ((images, labels),) = tf.BatchData(dataset.Mnist("test", shuffle=False), 5)
    assert images.dtype == np.float32 and np.allclose(images, DIGITS / 255) and labels.tolist() == [9, 0, 3, 3, 1]
    assert np.array_equal([image for image, _ in flow], images) and [label for _, label in flow] == labels.tolist()


@pytest.mark.parametrize("fault", ["altered", "cut off", "missing", "offline"])
def test_a_failed_download_leaves_nothing_and_says_what_to_put_where(fault, server, tmp_path):
    name = "t10k-images-idx3-ubyte.gz"
    if fault != "missing":
        write(f"served/{name}", IDX[name] + b"!" * (fault == "altered"))
    if fault == "cut off":
        write("hang up")
    if fault == "offline":
        server.shutdown(), server.server_close()
    with pytest.raises(OSError, match=f"http://127.*/{name}.* put it at {tmp_path}/mine/{name}"):
        dataset.Mnist("test", dir="mine")
    assert files_under("mine") == []


def test_files_put_there_by_hand_may_be_unpacked_but_not_cut():
    for name, content in IDX.items():
        write(f"mine/{name.removesuffix('.gz')}", gzip.decompress(content))
    assert len(dataset.FashionMnist("test", dir="mine")) == 5
    write("mine/t10k-images-idx3-ubyte.gz", IDX["t10k-images-idx3-ubyte.gz"][:99])
    with pytest.raises(ValueError, match=r"ubyte\.gz is damaged.*Delete it"):
        dataset.FashionMnist("test", dir="mine")


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_debians_fashion_mnist_agrees_with_torchvisions_reader():
    for path in DEBIAN.glob("*.gz"):
        write(f"FashionMNIST/raw/{path.stem}", gzip.decompress(path.read_bytes()))
    flow, peer = dataset.FashionMnist("test"), torchvision.datasets.FashionMNIST(".", train=False)
    assert np.array_equal(flow.images, peer.data / 255) and np.array_equal(flow.labels, peer.targets)


@pytest.mark.parametrize(
    ("kind", "folder", "key", "names"),
    [
        (dataset.Cifar10, "cifar-10-batches-py", b"labels", [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]),
        (dataset.Cifar100, "cifar-100-python", b"fine_labels", ["train", "test"]),
    ],
)
def test_cifar(kind, folder, key, names, monkeypatch):
    images = RNG.integers(256, size=(len(names), 4, 32, 32, 3), dtype=np.uint8)
    members = {
        f"{folder}/{name}": pickle.dumps({b"data": part.transpose(0, 3, 1, 2).reshape(4, -1), key: [3, 1, 4, 1]}, 2)
        for name, part in zip(names, images, strict=True)
    }
    served = write(f"served/{kind.url.rpartition('/')[2]}", archive({**members, "../../escape": b"!"}))
    monkeypatch.setattr(kind, "checksum", md5(served.read_bytes()))
    test, training = kind("test"), kind("train")
    assert np.array_equal([image for image, _ in test], images[-1]) and [n for _, n in test] == [3, 1, 4, 1]
    assert training.shuffle and len(training) == 4 * len(images[:-1]) and "escape" not in files_under(".")
    assert np.allclose(test.get_per_pixel_mean(), images[:-1].mean((0, 1)))
    assert np.allclose(training.get_per_pixel_mean(("train", "test")), images.mean((0, 1)))


META = {
    "synsets.txt": b"n01\nn02\nn03\n",
    "train.txt": b"n03/n03_7.JPEG 2\nn01/n01_5.JPEG 0\n",
    "val.txt": b"ILSVRC2012_val_1.JPEG 2\nILSVRC2012_val_2.JPEG 0\n",
    "test.txt": b"ILSVRC2012_test_1.JPEG 0\n",
}


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("val", ["ILSVRC2012_val_1.JPEG", "ILSVRC2012_val_2.JPEG"]),
        ("val", ["n03/ILSVRC2012_val_1.JPEG", "n01/ILSVRC2012_val_2.JPEG"]),
        ("train", ["n03/n03_7.JPEG", "n01/n01_5.JPEG"]),
    ],
)
def test_ilsvrc12_in_each_layout(name, paths, monkeypatch):
    files = [write(f"data/{name}/{path}", encode(picture(seed=n), quality=95)) for n, path in enumerate(paths)]
    write(f"data/{name}/.DS_Store", b"")
    with pytest.raises(OSError, match=r"put it at .*home/ilsvrc_metadata/caffe_ilsvrc12\.tar\.gz"):
        dataset.ILSVRC12("data", name)
    monkeypatch.setattr(
        dataset.ILSVRC12, "meta_size", write("served/caffe_ilsvrc12.tar.gz", archive(META)).stat().st_size
    )
    (first, two), (_, zero) = dataset.ILSVRC12("data", name, shuffle=False)
    assert distance(first[..., ::-1], picture()) < 2 and (two, zero) == (2, 0)
    listed = dataset.ILSVRC12Files("data", name, "home/ilsvrc_metadata")
    assert sorted(listed) == sorted([[str(files[0].absolute()), 2], [str(files[1].absolute()), 0]])
    assert listed.shuffle == (name == "train")


def test_class_folders_need_only_a_list_of_classes():
    write("data/val/n03/any.JPEG"), write("data/synsets.txt", META["synsets.txt"])
    assert [label for _, label in dataset.ILSVRC12("data", "val")] == [2]
    write("data/val.txt", META["val.txt"])
    with pytest.raises(FileNotFoundError, match="Check dir and dir_structure"):
        dataset.ILSVRC12("data", "val", dir_structure="original")


def test_a_flat_validation_folder_takes_the_labels_of_a_training_subset():
    for name in ("train/n02/1.JPEG", "train/n03/1.JPEG", "val/ILSVRC2012_val_1.JPEG", "val/ILSVRC2012_val_2.JPEG"):
        write(f"data/{name}")
    for name, content in META.items():
        write(f"home/ilsvrc_metadata/{name}", content)
    assert [label for _, label in dataset.open_part("data", "val", False, dataset.find_classes("data"))] == [1]
