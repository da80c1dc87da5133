"""Sharded checkpoints, and checkpoints that are read a tensor at a time."""

import itertools
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import towerflow as tf
from tests.support.kit import assert_same_bits
from tests.support.sharded_files import write_sharded
from towerflow import checkpoint
from towerflow.checkpoint import shards
from towerflow.folders import locks
from towerflow.torch_utils.lazy import Lazy, fetched
from towerflow.utils.nested import map_leaves


def plain(state):
    return map_leaves(fetched, state)


def write_step(kind, step, path, **more):
    state = checkpoint.of_weights(step, {"w": torch.full((5, 2), float(step))})
    (write_sharded if kind == "sharded" else checkpoint.write)(state, Path(path), **more)


def test_the_pieces_make_up_the_tensors_and_safetensors_opens_them():
    tied = torch.randn(7, 3)
    weights = {"embed": tied, "head": tied, "half": torch.randn(5).bfloat16(), "one": torch.tensor(True)}
    weights |= {"none": torch.ones(0, 2), "wide": torch.randn(4, dtype=torch.complex128)}
    write_sharded(checkpoint.of_weights(3, weights), path := Path("model-3.pt"), point_to=True)
    pieces = [load_file(share)["embed"] for share in sorted(path.glob("*.safetensors"))]
    assert len(pieces) == 3 and torch.equal(torch.cat(pieces), tied.flatten())
    assert torch.load(path / "index.pt", weights_only=True)["format_version"] == 3
    state = checkpoint.find_newest(Path()).state
    assert all(isinstance(tensor, Lazy) for tensor in state["model"].values())
    assert state["model"]["embed"] is state["model"]["head"] and not list(Path().glob(".*"))
    shards.remove(path), shards.remove(path)
    assert not path.exists() and not list(Path().glob(".*"))
    torch.testing.assert_close(plain(state["model"]), weights, rtol=0, atol=0)


def flip_the_last_byte(path):
    path.write_bytes(path.read_bytes()[:-1] + b"?")


@pytest.mark.parametrize("part", ["share-00001*", "index.pt"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 20), flip_the_last_byte])
def test_a_damaged_part_gives_way_to_the_checkpoint_before(part, damage):
    for step in (1, 2):
        write_step("sharded", step, f"model-{step}.pt", point_to=True)
    damage(next(Path("model-2.pt").glob(part)))
    newest = checkpoint.find_newest(Path())
    assert newest.skipped_newer and newest.state["model"]["w"].eq(1).all()


def test_an_index_reads_only_its_own_directory():
    write_step("sharded", 1, "model-1.pt")
    index = torch.load("model-1.pt/index.pt")
    index["shares"] = [(f"../model-1.pt/{name}", *rest) for name, *rest in index["shares"]]
    checkpoint.write(index, Path("model-1.pt/index.pt"))
    with pytest.raises(checkpoint.DamagedCheckpoint, match="no share in that directory"):
        checkpoint.read(Path("model-1.pt"))


@pytest.mark.parametrize("piece", [torch.ones(9), torch.ones(10, dtype=torch.int32)])
def test_pieces_that_do_not_fit_replace_nothing(piece):
    write_step("sharded", 1, path := Path("best.pt"))
    share = pickle.loads(pickle.dumps(shards.write_share(partial := shards.start(Path()), 0, {"w": piece})))
    with pytest.raises(tf.CheckpointError, match=r"pieces of 'w'.*intact"):
        shards.commit({"model": {"w": shards.reference("w", (5, 2), torch.float32)}}, partial, [share], path)
    assert checkpoint.read(path)["global_step"] == 1
    with pytest.raises(FileNotFoundError):
        shards.write_share(partial, 0, {"w": piece})


@pytest.mark.parametrize(("old", "new"), [("sharded", "sharded"), ("sharded", "file"), ("file", "sharded")])
def test_a_kill_at_any_moment_leaves_the_old_or_the_new_one(old, new, monkeypatch):
    write_step(old, 1, Path("run").mkdir() or "run/best.pt")
    moments, is_copying = [], []

    def after_a_copy(real):
        def call(*arguments, **named):
            if not is_copying:
                is_copying.append(True)
                moments.append(Path(shutil.copytree("run", f"killed-{len(moments)}")))
                is_copying.clear()
            return real(*arguments, **named)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        write_step(new, 2, "run/best.pt")
    steps = []
    for folder in (*moments, Path("run")):
        with locks.claiming([folder]):
            assert sorted(os.listdir(folder)) == [".lock", "best.pt"]
        steps.append((state := checkpoint.read(folder / "best.pt"))["global_step"])
        assert state["model"]["w"].eq(steps[-1]).all()
    assert [step for step, _ in itertools.groupby(steps)] == [1, 2]
    assert len(os.listdir("run/best.pt")) == 4 if new == "sharded" else Path("run/best.pt").is_file()


def test_a_folder_that_is_no_checkpoint_is_not_replaced():
    Path("notes.pt").mkdir(), Path("notes.pt/mine.txt").write_text("mine")
    with pytest.raises(tf.CheckpointError):
        write_step("file", 1, "notes.pt")
    assert os.listdir("notes.pt") == ["mine.txt"]


def test_the_time_of_saving_is_found_in_the_index():
    state = checkpoint.of_weights(1, {"w": torch.ones(2)}) | {"callbacks": {"saver": {"kept": [("model-1.pt", 5.0)]}}}
    write_sharded(state, Path("model-1.pt"))
    assert checkpoint.saved_at(Path("model-1.pt")) == 5.0


def large_weights():
    large = torch.randn(600, 512)
    kernel = torch.randn(64, 64, 8, 8).to(memory_format=torch.channels_last)
    weights = torch.nn.BatchNorm1d(2).state_dict()
    weights.update(large=large, tied=large, rows=large[50:], kernel=kernel, row=large[3], none=torch.ones(0))
    return weights


def test_large_tensors_stay_in_a_file_that_is_read_lazily():
    weights = large_weights()
    state = checkpoint.of_weights(1, weights) | {"optimizer": {"state": {0: {"m": -weights["large"]}}}}
    checkpoint.write(state | {"callbacks": {"ema": weights["large"] * 2}}, Path("model-1.pt"))
    found = checkpoint.find_newest(Path(), lazily=True).state
    write_step("file", 2, "model-1.pt")
    assert [name for name, t in found["model"].items() if isinstance(t, Lazy)] == ["large", "tied", "rows", "kernel"]
    assert isinstance(moment := found["optimizer"]["state"][0]["m"], Lazy) and torch.equal(moment, -weights["large"])
    assert isinstance(ema := found["callbacks"]["ema"], Lazy) and torch.equal(ema, weights["large"] * 2)
    assert found["model"]._metadata == weights._metadata
    assert found["model"]["kernel"].fetch().stride() == weights["kernel"].stride()
    assert_same_bits(plain(found["model"]), weights)


def repack(weights, path, compression):
    torch.save(weights, "first.pt")
    with zipfile.ZipFile("first.pt") as source, zipfile.ZipFile(path, "w", compression) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))


@pytest.mark.parametrize(
    "save",
    [
        lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False),
        lambda weights, path: repack(weights, path, zipfile.ZIP_STORED),
        lambda weights, path: repack(weights, path, zipfile.ZIP_DEFLATED),
        lambda weights, path: weights.update(sparse=torch.eye(3).to_sparse()) or torch.save(weights, path),
        lambda weights, path: weights.update(conj=torch.tensor([1j]).conj()) or torch.save(weights, path),
    ],
)
def test_unusual_files_are_still_read_correctly(save):
    save(weights := large_weights(), "w.pt")
    found = checkpoint.read(Path("w.pt"), need_seal=False, lazily=True)
    torch.testing.assert_close(plain(found), weights, rtol=0, atol=0)


def test_a_file_that_is_overwritten_in_place_gives_no_values():
    torch.save({"w": torch.ones(600, 512)}, "w.pt")
    weight = checkpoint.read(Path("w.pt"), need_seal=False, lazily=True)["w"]
    torch.save({"w": torch.zeros(700, 512)}, "w.pt")
    with pytest.raises(tf.CheckpointError, match="was changed while"):
        weight.sum()


def test_a_digest_depends_on_type_shape_and_values_alone():
    values = torch.arange(6.0).view(2, 3)
    write_sharded({"model": {"w": values}}, Path("w.pt"))
    same = [values.t().contiguous().t(), torch.nn.Parameter(values), checkpoint.read(Path("w.pt"))["model"]["w"]]
    assert {checkpoint.digest(tensor) for tensor in same} == {checkpoint.digest(values)}
    assert checkpoint.digest(values.to_sparse()) == checkpoint.digest(values.to_sparse_csr())
    others = [values, values.view(3, 2), values.view(torch.int32), -values, values.bfloat16(), values[:0], values[0, 0]]
    others += [values.to_sparse(), values.flip(0).to_sparse()]
    assert len(set(map(checkpoint.digest, others))) == len(others)
