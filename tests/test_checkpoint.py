"""Checkpoint files: whole, checked, and never at the cost of an earlier one."""

import collections
import errno
import os
import pathlib
import threading

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import towerflow as tf
from tests.support.kit import (
    Fetch,
    Noisy,
    assert_same_bits,
    checkpoints_in,
    on,
    read_until,
    run_script,
    seeded,
    start_script,
    stats_in,
    sync,
    train,
)
from towerflow import checkpoint
from towerflow.checkpoint import encoding


def resume(*more, **fields):
    return train(tf.ModelSaver(), *more, kind=tf.AutoResumeTrainConfig, **fields)


@pytest.mark.slow
def test_plain_torch_opens_it_and_it_does_not_depend_on_the_devices():
    for devices in (1, 2):
        tf.logger.set_logger_dir(f"on-{devices}")
        train(tf.ModelSaver(), model=seeded(Noisy), trainer=sync(4, devices))
    output = run_script("""
        import torch
        one, two = (torch.load(f"on-{n}/model-2.pt", weights_only=True) for n in (1, 2))
        assert "towerflow" not in sys.modules
        for state in (one, two):
            state["optimizer"]["groups"] = state["optimizer"].pop("param_groups")[0]["params"]
        torch.testing.assert_close([one["model"], one["optimizer"]], [two["model"], two["optimizer"]], rtol=0, atol=0)
        print(two["format_version"], two["global_step"], len(two["optimizer"]["state"]))
    """)
    assert output.split() == ["1", "2", "7"]
    model, saved = Noisy(), torch.load("on-2/model-2.pt", weights_only=True)
    model.load_state_dict(saved["model"])
    model.optimizer().load_state_dict(saved["optimizer"])
    assert pathlib.Path("on-2/checkpoint").read_text() == "model-2.pt\n"


@settings(max_examples=300, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(where=st.floats(0, 1, exclude_max=True), from_end=st.integers(0, 150), flip=st.integers(0, 255))
def test_any_cut_or_changed_byte_is_noticed(where, from_end, flip):
    path = pathlib.Path("model-1.pt")
    checkpoint.write({"format_version": 1, "model": {"w": torch.arange(50.0)}}, path)
    content = bytearray(path.read_bytes())
    index = len(content) - from_end if from_end % 2 else int(where * len(content))
    content[index] ^= flip
    path.write_bytes(content if flip else content[:index])
    with pytest.raises(checkpoint.DamagedCheckpoint):
        checkpoint.read(path)


def edit(path):
    state = torch.load(path, weights_only=True)
    state["model"]["linear.bias"] += 1
    torch.save(state, path)


@pytest.mark.parametrize("damage", [lambda p: os.truncate(p, 900), lambda p: os.truncate(p, 0), os.unlink, edit])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, logdir, capsys):
    expected, stats = resume(max_epoch=3).model, stats_in(logdir)
    damage(logdir / "model-15.pt")
    assert_same_bits(resume(fetch := Fetch("y"), max_epoch=3).model, expected)
    assert len(fetch.seen) == 5 and stats_in(logdir) == stats
    assert any("WARNING" in line and "model-15.pt" in line for line in capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    "text", [b"", b"model-5.pt\r\n", b"\xef\xbb\xbf model-5.pt \n\n", "model-5.pt".encode("utf-16"), b'"log/model-5"']
)
def test_the_pointer_may_be_edited_by_hand(text, logdir):
    resume(max_epoch=2)
    (logdir / "checkpoint").write_bytes(text)
    assert checkpoint.find_newest(logdir).state["global_step"] == (5 if text else 10)


def test_if_all_are_damaged_the_run_does_not_silently_start_again(logdir):
    resume()
    os.truncate(logdir / "model-5.pt", 100)
    with pytest.raises(tf.CheckpointError, match=r"No checkpoint .* can be loaded.*backup"):
        resume(max_epoch=2)


def test_a_newer_format_asks_for_an_upgrade(logdir):
    resume(max_epoch=2)
    checkpoint.write({"format_version": 4}, logdir / "model-10.pt")
    with pytest.raises(tf.CheckpointError, match=r"format version 4.*Upgrade"):
        resume(max_epoch=3)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("save", [torch.save, checkpoint.write])
def test_loading_runs_no_code(save, logdir):
    save({"format_version": 1, "model": MakesAFolder()}, logdir / "model-5.pt")
    np.save("weights.npy", {"linear.bias": MakesAFolder()}, allow_pickle=True)
    for load in (resume, *(lambda p=p: train(session_init=tf.SmartInit(p)) for p in ("log/model-5.pt", "weights.npy"))):
        with pytest.raises((tf.CheckpointError, ValueError)):
            load()
    assert not os.path.exists("ran")


def test_it_is_synced_before_it_is_renamed_and_old_ones_go_last(logdir, monkeypatch):
    events = []

    def watch(module, name, describe):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: (events.append(f"{name} {describe(*a)}"), real(*a, **k))[1])

    watch(os, "fsync", lambda fd: os.path.basename(os.readlink(f"/proc/self/fd/{fd}")))
    watch(os, "replace", lambda _, target: target.name)
    watch(pathlib.Path, "unlink", lambda path: path.name)
    train(tf.PeriodicTrigger(tf.ModelSaver(1), every_k_steps=2), monitors=[])
    assert [event for event in events if not event.startswith("unlink .")][6:] == [
        *("fsync .model-4.pt.partial", "replace model-4.pt", "fsync log"),
        *("fsync .checkpoint.partial", "replace checkpoint", "fsync log", "unlink model-2.pt"),
    ]


def test_training_goes_on_during_the_write_which_holds_the_weights_of_its_step(logdir, monkeypatch):
    later, real, weights = threading.Event(), torch.save, {}

    def save(*arguments):
        assert later.wait(60)
        real(*arguments)

    def watch(self):
        weights[self.global_step] = self.trainer.state_dict()["model"]
        if self.global_step == 5:
            later.set()

    monkeypatch.setattr(torch, "save", save)
    train(tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=3), on(trigger_step=watch))
    assert_same_bits(torch.load(logdir / "model-3.pt", weights_only=True)["model"], weights[3])


@pytest.mark.parametrize("last_epoch", [2, 50], ids=["last-save", "mid-run"])
def test_a_full_disk_is_reported_and_the_earlier_checkpoint_stays(last_epoch, logdir, monkeypatch):
    real = torch.save

    class Full:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            if self.file.tell() > 2000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return self.file.write(data)

    monkeypatch.setattr(
        torch, "save", lambda state, file: real(state, Full(file) if state["global_step"] > 5 else file)
    )
    with pytest.raises(tf.CheckpointError, match=r"model-10\.pt.*No space left on device.*Free some space"):
        train(tf.ModelSaver(max_to_keep=1), max_epoch=last_epoch, trainer=(trainer := sync()))
    assert trainer.epoch_num < 6 and checkpoints_in(logdir) == [5] and not list(logdir.glob(".*.partial"))
    assert checkpoint.find_newest(logdir).state["global_step"] == 5


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_one_before(logdir):
    child = start_script("""
        from tests.support.kit import *
        real = torch.save

        def slowed(state, file):
            if state["global_step"] == 10:
                file.write(b"half of it"); file.flush(); print("SAVING", flush=True); time.sleep(600)
            real(state, file)

        torch.save = slowed
        tf.logger.set_logger_dir("log")
        train(tf.ModelSaver(1), kind=tf.AutoResumeTrainConfig, max_epoch=3)
    """)
    read_until(child, "SAVING")
    child.kill()
    child.communicate()
    resumed = resume(fetch := Fetch("y"), max_epoch=3).model
    assert len(fetch.seen) == 10 and not list(logdir.glob(".*.partial"))
    assert_same_bits(resumed, train(max_epoch=3).model)


def test_state_that_would_not_load_is_refused_when_it_is_saved(logdir):
    class Holder(tf.Callback):
        def state_dict(self):
            return {"parts": [1, threading.Lock()]}

        def load_state_dict(self, state):
            pass

    with pytest.raises(tf.CheckpointError, match=r"Holder.state_dict\(\)\['parts'\]\[1\] is a lock"):
        resume(Holder())


LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(),
    st.binary(),
    st.floats(width=32, allow_nan=False).map(np.float32),
    st.lists(st.integers(0, 255)).map(lambda values: np.array(values, np.uint8)),
    st.lists(st.integers(-9, 9)).map(torch.tensor),
    st.sets(st.integers(0, 5)),
    st.sampled_from([pathlib.Path("a/b"), np.bool_(True), np.array(["x", "yz"]), 2**3000, collections.Counter("aab")]),
)


def containers(inner):
    keys = st.one_of(st.text(max_size=3), st.integers(), st.tuples(st.integers(), st.integers()))
    return st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.lists(inner, max_size=3).map(lambda items: collections.deque(items, 5)),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(keys, inner, max_size=3).map(lambda items: collections.defaultdict(list, items)),
    )


@settings(max_examples=200, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.recursive(LEAVES, containers, max_leaves=8))
def test_state_comes_back_with_its_types(value):
    torch.save(encoding.encode(value, "state"), "state.pt")
    assert repr(encoding.decode(torch.load("state.pt", weights_only=True))) == repr(value)
