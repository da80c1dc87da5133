import mmap
import os
import warnings

import numpy as np
import psutil
import pytest
import torch

import towerflow as tf
from tests.support.kit import Line, assert_same_bits, line_data, on, seeded, sync, train
from towerflow.processes import memory_maps
from towerflow.processes.serialization import Serialized
from towerflow.processes.user_globals import WithUserGlobals

ROWS = np.arange(512 * 1024, dtype=np.float32).reshape(512, 1024)


def mapped(mode="r", rows=ROWS, name="my rows.npy"):
    np.save(name, rows)
    return np.load(name, mmap_mode=mode)


def tensor_of(array):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.from_numpy(array)


def loaded_by_torch():
    torch.save({"before": torch.ones(3), "rows": torch.from_numpy(ROWS)}, "rows.pt")
    return torch.load("rows.pt", mmap=True)["rows"]


def raw_file():
    ROWS.tofile("rows.bin")
    return "rows.bin"


@pytest.fixture(autouse=True)
def without_settings(monkeypatch):
    """They would be most of each parcel."""
    monkeypatch.setattr("towerflow.processes.user_globals._read_modules", dict)


def packed(value):
    parcel = Serialized.pack(WithUserGlobals(value))
    assert not parcel.blocks and parcel.size < ROWS.nbytes / 16
    return parcel


WAYS = {
    "np.load": mapped,
    "np.memmap with an offset": lambda: np.memmap(raw_file(), np.float32, "r+", offset=5000 * 4),
    "np.asarray": lambda: np.asarray(mapped("c")),
    "Fortran order": lambda: mapped(rows=np.asfortranarray(ROWS)),
    "a field of records": lambda: mapped(rows=ROWS.view([("a", "f4"), ("b", "f4")]))["b"],
    "from_numpy": lambda: tensor_of(mapped())[3:, ::2].T,
    "torch.load": loaded_by_torch,
    "from_file": lambda: torch.from_file(raw_file(), True, ROWS.size, dtype=torch.int16),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_mapped_array_travels_as_a_reference(way):
    sent = WAYS[way]()
    got = packed(sent).open()
    assert type(got) is type(sent) and got.dtype == sent.dtype and got.shape == sent.shape and (got == sent).all()


def test_any_view_of_a_map_arrives_with_its_values():
    rng, whole = np.random.default_rng(0), mapped()
    cuts = [
        tuple(slice(*rng.integers(0, size, 2), rng.choice([-7, -1, 1, 2])) for size in ROWS.shape) for _ in range(200)
    ]
    for cut, got in zip(cuts, packed([whole[cut].T for cut in cuts]).open(), strict=True):
        np.testing.assert_array_equal(got, ROWS[cut].T)


def test_advice_about_a_part_of_a_map_does_not_hide_it():
    whole = mapped()
    whole._mmap.madvise(mmap.MADV_RANDOM, 16 * mmap.PAGESIZE, mmap.PAGESIZE)
    np.testing.assert_array_equal(packed(whole).open(), ROWS)


@pytest.mark.parametrize("make", [lambda: mapped("c"), loaded_by_torch])
def test_a_copy_on_write_map_keeps_what_was_written_to_it(make):
    sent, wanted = make(), ROWS.copy()
    assert sent.sum() > 0  # pages that were only read stay behind
    for rows in (sent, wanted):
        rows[0, 0], rows[100:103], rows[-1, -1] = -1, -2, -3
    got = packed(sent).open()
    np.testing.assert_array_equal(np.asarray(got), wanted)
    got[7] = -4
    assert sent[7, 0] == ROWS[7, 0]


def test_a_writable_map_writes_to_its_file_and_a_read_only_one_cannot():
    writable, read_only = packed([mapped("r+"), np.load("my rows.npy", mmap_mode="r")]).open()
    writable[3] = -1
    writable.flush()
    assert np.load("my rows.npy")[3, 0] == read_only[3, 0] == -1 and not read_only.flags.writeable


@pytest.mark.parametrize("when", ["before packing", "after packing"])
@pytest.mark.parametrize("replaced", [False, True])
def test_a_map_outlasts_the_name_of_its_file(when, replaced):
    sent = mapped()
    parcel = packed(sent)
    os.remove("my rows.npy")
    if replaced:
        np.save("my rows.npy", -ROWS)
    np.testing.assert_array_equal((parcel if when == "after packing" else packed(sent)).open(), ROWS)


def test_a_file_that_nothing_can_open_any_more_is_copied_only_if_small(capsys, monkeypatch):
    sent = loaded_by_torch()  # torch closes the file
    os.remove("rows.pt")
    torch.save({"before": torch.ones(3), "rows": -sent}, "rows.pt")
    assert torch.equal(Serialized.pack(WithUserGlobals(sent)).open(), torch.from_numpy(ROWS))
    assert "rows.pt (it was deleted or replaced)" in capsys.readouterr().out
    monkeypatch.setattr(memory_maps, "_MOST_COPIED_BYTES", ROWS.nbytes // 2)
    flow = tf.MultiProcessRunner(tf.DataFromArrays(sent, shuffle=False), 2, 1)
    np.testing.assert_array_equal([row for (row,) in flow], ROWS)
    assert "rows.pt, as it was deleted or replaced), so it is read here" in capsys.readouterr().out


def test_datapoints_and_weights_travel_by_value():
    rows, model = mapped("r+"), torch.nn.BatchNorm1d(1024)
    model.weight.data, model.running_mean = tensor_of(rows[1]), tensor_of(rows[2])
    parcels = Serialized.pack([rows[:4]]), Serialized.pack(WithUserGlobals(model))
    rows[:] = 0
    (datapoint,), model = (parcel.open() for parcel in parcels)
    assert (datapoint == ROWS[:4]).all() and model.weight[0] == ROWS[1, 0] and model.running_mean[0] == ROWS[2, 0]


def test_another_machine_needs_an_equal_file(monkeypatch):
    parcel = packed(mapped())
    monkeypatch.setattr(memory_maps, "_identity", lambda fd: ("another machine", 0, 0))
    os.remove("my rows.npy")
    with pytest.raises(OSError, match=r"my rows\.npy is memory-mapped.*missing.*every machine"):
        parcel.open()
    np.save("my rows.npy", -ROWS)
    with pytest.raises(OSError, match="different"):
        parcel.open()
    np.save("my rows.npy", ROWS)
    np.testing.assert_array_equal(parcel.open(), ROWS)


def processes_mapping(name):
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    family = [member for member in family if member.status() != psutil.STATUS_ZOMBIE]
    return sum(any(os.path.abspath(name) in region.path for region in member.memory_maps()) for member in family)


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_workers_and_data_processes_map_the_file_themselves(sharded):
    def run(load, devices):
        x, y = line_data()
        rows, held_out, seen = load(rows=x), load(rows=x, name="held out.npy"), []
        flow = tf.MultiProcessRunner(tf.BatchData(tf.DataFromArrays(rows, y), 4), 2, 2 * (devices - 1))
        shards = tf.PerTowerInput(lambda tower, towers: tf.BatchData(tf.DataFromArrays(rows[tower::2], y[tower::2]), 4))
        validation = tf.DataParallelInferenceRunner(
            tf.BatchData(tf.DataFromArrays(held_out, y), 4), tf.ScalarStats("loss")
        )
        count = on(trigger=lambda _: seen.extend(map(processes_mapping, ["my rows.npy", "held out.npy"])))
        source = {"dataflow": None, "data": shards} if sharded else {"dataflow": flow}
        trainer = train(validation, count, model=seeded(Line), trainer=sync(2, devices), **source)
        return trainer.model, trainer.monitors.get_latest("validation_loss"), seen

    in_memory, from_files = run(lambda rows, name=None: rows, 1), run(mapped, 2)
    assert_same_bits(in_memory[0], from_files[0])
    assert in_memory[1] == from_files[1] and from_files[2] == [2 if sharded else 4, 2]
