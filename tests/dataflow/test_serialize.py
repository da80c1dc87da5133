"""Tensorpack's side of each exchange is played by the libraries that it calls: lmdb, pickle and msgpack-numpy."""

import functools
import os
import pickle
from pathlib import Path

import lmdb
import msgpack
import msgpack_numpy
import numpy as np
import pytest
import torch

import pack_images
import towerflow as tf
from tests.support.pictures import distance, encode, picture, write, write_folder
from towerflow import dataset
from towerflow.dataflow import serialize

POINTS = [
    [np.arange(6, dtype=np.float32).reshape(2, 3).T + n, n, np.int16(n), "é", b"\0", {"none": None, "yes": np.True_}]
    for n in range(12)
] + [[np.zeros((0, 4)), np.array(["a", "bc"]), np.array([1, "x"], object), np.zeros(2, [("a", "<i4")]), np.array(2.5)]]
WRITERS = {
    **{f"pickle {n}": functools.partial(pickle.dumps, protocol=n) for n in (2, 4, 5)},
    "msgpack": functools.partial(msgpack.packb, default=msgpack_numpy.encode),
}


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def assert_same(read, written):
    assert len(read) == len(written)
    for one, other in zip(read, written, strict=True):
        np.testing.assert_equal(list(one), list(other))
        assert [(type(x), getattr(x, "dtype", None)) for x in one] == [
            (type(x), getattr(x, "dtype", None)) for x in other
        ]


def write_as_tensorpack(path, points, dumps):
    keys = [f"{number:08}".encode() for number in range(len(points))]
    with lmdb.open(path, subdir=os.path.isdir(path)) as environment, environment.begin(write=True) as writing:
        for key, value in zip([*keys, b"__keys__"], [*points, keys], strict=True):
            writing.put(key, dumps(value))


def read_as_tensorpack(path, loads=pickle.loads):
    with lmdb.open(path, subdir=os.path.isdir(path), readonly=True, lock=False) as environment:
        records = dict(environment.begin().cursor())
    assert loads(records.pop(b"__keys__")) == list(records) == [f"{n:08}".encode() for n in range(len(records))]
    return [loads(value) for value in records.values()]


@pytest.mark.parametrize("writer", WRITERS)
def test_reading_what_tensorpack_wrote(writer):
    write_as_tensorpack("a.lmdb", POINTS, WRITERS[writer])
    flow, again = tf.LMDBSerializer.load("a.lmdb", shuffle=False), tf.LMDBSerializer.load("a.lmdb")
    assert_same(list(flow), POINTS)
    again.seed(0)
    order = [point[1] for point in again if len(point) == 6]
    assert sorted(order) == list(range(12)) != order and next(iter(flow))[0].flags.writeable


@pytest.mark.parametrize("choice", ["pickle", "msgpack"])
def test_tensorpack_reads_what_was_written(choice, monkeypatch):
    monkeypatch.setenv("TENSORPACK_SERIALIZE", choice)
    os.mkdir("folder")
    loads = pickle.loads if choice == "pickle" else functools.partial(msgpack.unpackb, object_hook=msgpack_numpy.decode)
    points = POINTS if choice == "pickle" else POINTS[:-1]
    for path in ("new/a.lmdb", "folder"):
        tf.LMDBSerializer.save(tf.DataFromList(points, shuffle=False), path, write_frequency=5)
        assert_same(read_as_tensorpack(path, loads), points)
        assert_same(list(tf.LMDBSerializer.load(path, shuffle=False)), points)
        with pytest.raises(FileExistsError, match="never overwritten"):
            tf.LMDBSerializer.save(tf.DataFromList([[1]]), path)


def test_nothing_is_lost_when_the_map_grows(monkeypatch):
    monkeypatch.setattr(serialize, "_FIRST_MAP_BYTES", 1 << 16)
    tf.LMDBSerializer.save([[torch.full((3000,), n)] for n in range(60)], "a.lmdb", write_frequency=7)
    assert [int(values[-1]) for (values,) in tf.LMDBSerializer.load("a.lmdb", shuffle=False)] == list(range(60))


@pytest.mark.parametrize("serializer", [tf.LMDBSerializer, tf.NumpySerializer])
def test_a_failed_save_leaves_no_file(serializer):
    with pytest.raises(ZeroDivisionError):
        serializer.save(tf.MapData([[1], [0]], lambda dp: [1 / dp[0]]), "a")
    assert os.listdir() == []


@pytest.mark.parametrize("writer", ["pickle 5", "msgpack", "npz"])
def test_code_in_a_file_runs_only_if_it_is_trusted(writer):
    point = [np.array([Bomb()], object)]
    if writer == "npz":
        np.savez("a.npz", buffer=np.array([point], object))
    else:
        write_as_tensorpack("a.npz", [point], WRITERS[writer])
    load = (tf.NumpySerializer if writer == "npz" else tf.LMDBSerializer).load
    with pytest.raises(ValueError, match=r"a\.npz was not opened: it holds posix\.mkdir.*trusted=True"):
        list(load("a.npz"))
    assert not os.path.exists("ran")
    list(load("a.npz", trusted=True))
    assert os.path.exists("ran")


def test_the_list_of_keys_runs_no_code_either():
    write_as_tensorpack("a.lmdb", [[1]], lambda _: pickle.dumps(Bomb()))
    with pytest.raises(ValueError, match=r"list of keys .* was not opened"):
        tf.LMDBData("a.lmdb")
    assert not os.path.exists("ran")


def test_raw_records_under_any_keys():
    with lmdb.open("a.lmdb", subdir=False) as environment, environment.begin(write=True) as writing:
        writing.put(b"k1", b"one"), writing.put(b"k0", b"zero")
    everything = [[b"k0", b"zero"], [b"k1", b"one"]]
    assert list(tf.LMDBData("a.lmdb", False)) == list(tf.LMDBData("a.lmdb", False, "k{}")) == everything
    assert list(tf.LMDBData("a.lmdb", keys=["k1"])) == everything[1:]
    with pytest.raises(LookupError, match=r"Record k2 of .* is missing"):
        list(tf.LMDBData("a.lmdb", keys=["k2"]))
    with pytest.raises(ValueError, match=r"Record k0 of .* neither pickle nor msgpack"):
        list(tf.LMDBSerializer.load("a.lmdb", shuffle=False))


def test_a_cut_or_foreign_file_is_an_error_and_no_crash():
    tf.LMDBSerializer.save([[bytes(9000)]] * 20, "a.lmdb")
    for content, message in ((Path("a.lmdb").read_bytes()[:100_000], "cut short"), (b"text", "cannot be opened")):
        with pytest.raises(ValueError, match=rf"b\.lmdb .*{message}"):
            tf.LMDBSerializer.load(write("b.lmdb", content))


def test_numpy_files_both_ways():
    tf.NumpySerializer.save(tf.DataFromList(POINTS, shuffle=False), "ours")
    assert_same(np.load("ours.npz", allow_pickle=True)["buffer"], POINTS)
    assert_same(list(tf.NumpySerializer.load("ours", shuffle=False)), POINTS)
    np.savez_compressed("theirs.npz", buffer=np.asarray(POINTS[:-1], dtype=object))
    assert_same(list(tf.NumpySerializer.load("theirs.npz", shuffle=False)), POINTS[:-1])


def test_a_pack_has_the_folders_images_and_classes_and_tensorpack_reads_it():
    write_folder("data/train", "abc"), write_folder("data/val", "ac")
    write("data/train/b/other.png", encode(picture(), "PNG"))
    pack_images.main(["data", "packs", "--processes", "2"])
    for part in ("train", "val"):
        flows = dataset.ImageFolder(f"data/{part}"), dataset.ImagePack(f"packs/{part}.lmdb")
        assert_same(*(flow.seed(1) or list(flow) for flow in flows))
        assert flows[1].classes == dataset.find_classes("packs") == ["a", "b", "c"]
    assert {label for _, label in dataset.ImagePack("packs/val.lmdb", classes=list("cbxa"))} == {0, 3}
    del flows
    content, label = read_as_tensorpack("packs/val.lmdb")[-1]
    assert content.tobytes() == Path("data/val/c/2.jpg").read_bytes() and label == 2


def test_packing_shrinks_only_large_images_and_stops_at_a_bad_one(capsys):
    write_folder("data", "a", 1, height=120, width=90), write_folder("data", "b", 1, height=20, width=25)
    write("data/b/cut.jpg", b"")
    arguments = ["data", "a.lmdb", "--resize", "30", "--processes", "0"]
    with pytest.raises(SystemExit, match=r"cut\.jpg is empty.*--skip-bad"):
        pack_images.main(arguments)
    assert os.listdir() == ["data"]
    pack_images.main([*arguments, "--skip-bad"])
    output = capsys.readouterr()
    assert "Packed 2 images into a.lmdb; skipped 1" in output.out and "a.lmdb:" in output.err
    (large, _), (small, _) = dataset.ImagePack("a.lmdb", shuffle=False)
    assert distance(large, picture(40, 30)) < 4 and small.shape == (20, 25, 3)


def test_tensorpacks_own_image_packs():
    write_as_tensorpack("a.lmdb", [[np.frombuffer(encode(picture()), np.uint8), 7], [picture(), 0]], pickle.dumps)
    flow = iter(dataset.ImagePack("a.lmdb", shuffle=False))
    image, label = next(flow)
    assert distance(image, picture()) < 4 and label == 7
    with pytest.raises(ValueError, match=r"Record 00000001 of .* is not \[encoded image, label\]"):
        next(flow)


def test_a_damaged_record_is_a_bad_image():
    write_as_tensorpack("a.lmdb", [None, [encode(picture()), 7]], lambda x: pickle.dumps(x) if x else bytes(9000))
    assert [label for _, label in dataset.ImagePack("a.lmdb", on_error="skip")] == [7]
    with pytest.raises(ValueError, match=r"^Record 00000000 of \S+ is damaged.{,300}$"):
        list(dataset.ImagePack("a.lmdb"))


def test_packing_tells_parts_from_classes_and_carries_on_after_a_bad_file(capsys):
    for name in ("bus", "train"):
        write_folder(f"vehicles/{name}", ["day1", "day2"], 1)
    pack_images.main(["vehicles", "one.lmdb", "--processes", "0"])
    assert [label for _, label in dataset.ImagePack("one.lmdb", shuffle=False)] == [0, 0, 1, 1]
    for name in ("Train", "valid", "test"):
        write_folder(f"parts/{name}")
    write("parts/valid/a/empty.jpg", b"")
    with pytest.raises(SystemExit, match="--skip-bad"):
        pack_images.main(["parts", "packs", "--processes", "0"])
    pack_images.main(["parts", "packs", "--processes", "0", "--skip-bad"])
    assert [len(dataset.ImagePack(f"packs/{part}.lmdb")) for part in ("train", "val")] == [6, 6]
    assert "Left out: test" in capsys.readouterr().out
    write("bad/a/empty.jpg", b"")
    with pytest.raises(SystemExit, match="Nothing could be read"):
        pack_images.main(["bad", "none.lmdb", "--processes", "0", "--skip-bad"])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", [tf.LMDBData, tf.LMDBSerializer.load, dataset.ImagePack])
def test_the_kernel_reads_ahead_only_for_a_flow_in_order(kind, shuffle):
    tf.LMDBSerializer.save(tf.DataFromList([[np.frombuffer(encode(picture()), np.uint8), 0]]), "a.lmdb")
    flow = kind("a.lmdb", shuffle=shuffle)
    assert len(list(flow)) == 1
    mapping = Path("/proc/self/smaps").read_text().partition(str(Path("a.lmdb").resolve()))[2]
    assert ("rr" in mapping.partition("VmFlags:")[2].splitlines()[0].split()) == shuffle  # for random reads
