"""What data processes make goes to a GPU with no copy on the training thread, and changes nothing."""

import os
import threading

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import towerflow as tf
from tests.gpu.kit import on_gpus
from tests.support.kit import Crash, Fetch, assert_close, crash_at, on_one_and_two_devices, seeded, sync, train

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
WIDTH = 40_000  # so that one row is a large array


class Wide(tf.ModelDesc):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, x, number):
        ends = x[:, [0, -1]]
        x.zero_()
        return {"loss": (self.weight * ends.mean() / 24 - 1) ** 2, "ends": ends}

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def wide_flow(streamed, convert=np.asarray):
    def widen(datapoint):
        return [convert(np.arange(WIDTH, dtype="f") / WIDTH + datapoint[0]), datapoint[0]]

    rows = tf.MapData(tf.DataFromList([[number] for number in range(24)]), widen, one_to_one=not streamed)
    return tf.MultiProcessRunner(tf.BatchData(rows, 4), 4, 1)


class HostCopies(TorchDispatchMode):
    """Counts the large tensors that this thread writes on the host."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator._opname in ("copy_", "clone", "_to_copy"):
            self.count += result.is_cpu and result.numel() >= WIDTH
        return result


@pytest.mark.parametrize("split_batch", [False, True])
@pytest.mark.parametrize(("streamed", "convert"), [(False, np.asarray), (True, np.asarray), (False, torch.tensor)])
def test_the_training_thread_neither_receives_nor_copies_a_batch(streamed, convert, split_batch, monkeypatch):
    readers, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: readers.append(threading.get_ident()) or read(*arguments))
    fetches, fields = [Fetch("ends", "number") for _ in range(2)], {"split_batch": split_batch, "max_epoch": 2}
    expected = train(fetches[0], model=Wide(), trainer=sync(), dataflow=wide_flow(streamed, convert).ds, **fields)
    with HostCopies() as copies:
        got = train(fetches[1], model=Wide(), trainer=on_gpus(2, 1), dataflow=wide_flow(streamed, convert), **fields)
    assert readers and threading.get_ident() not in readers and copies.count == 0
    assert_close(got.model, expected.model)
    for ends, number in fetches[1].seen:
        np.testing.assert_allclose(ends, number[:, None] + [0, 1], atol=1e-4)
    assert sorted(np.concatenate([number for _, number in fetches[1].seen])) == sorted([*range(24)] * 2)


@on_one_and_two_devices
def test_validation_is_staged_too_and_counts_every_row(devices):
    runner = tf.DataParallelInferenceRunner(wide_flow(False), tf.ScalarStats("number"))
    with HostCopies() as copies:
        trainer = train(runner, model=Wide(), trainer=on_gpus(2, devices), dataflow=wide_flow(False), max_epoch=2)
    assert [value for _, value in trainer.monitors.get_history("validation_number")] == [11.5] * 2
    assert copies.count == 0


class Doubles(tf.TowerHook):
    def pre_update(self, tower, inputs):
        inputs["x"].mul_(2)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("first_on_gpu", [False, True])
def test_a_staged_run_whose_hook_writes_to_its_inputs_resumes_on_another_kind_of_device(first_on_gpu, streamed, logdir):
    def launch(trainer, *callbacks, **fields):
        trainer.add_hook(Doubles())
        return train(*callbacks, model=seeded(Wide), trainer=trainer, dataflow=wide_flow(streamed), **fields).model

    expected, saver = launch(sync(), max_epoch=3), tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=2)
    first, second = [on_gpus(2, 1), sync()][:: 1 if first_on_gpu else -1]
    with pytest.raises(Crash):
        launch(first, saver, crash_at(5), max_epoch=3, kind=tf.AutoResumeTrainConfig)
    assert_close(launch(second, saver, max_epoch=3, kind=tf.AutoResumeTrainConfig), expected)
