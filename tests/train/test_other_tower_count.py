"""Resuming with another number of towers, as after running out of memory."""

import random

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, TensorDataset

import towerflow as tf
from tests.support.kit import Crash, Fetch, Line, assert_close, crash_at, line_data, line_flow, seeded, sync, train


def run(trainer, *callbacks, make=lambda: line_flow(7), model=Line, **fields):
    own = (
        tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=4),
        tf.ScheduledHyperParamSetter("learning_rate", [(0, 0.1), (12, 0.0)], "linear", True),
    )
    fields = {"split_batch": True, "max_epoch": 2, "kind": tf.AutoResumeTrainConfig, **fields}
    return train(*own, *callbacks, trainer=trainer, dataflow=make(), model=seeded(model), **fields)


def interrupt(trainer, **fields):
    with pytest.raises(Crash):
        run(trainer, crash_at(5), **fields)


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x, y + torch.rand(()) + random.random()


def shuffling_loader():
    return DataLoader(Augmented(*map(torch.tensor, line_data())), 7, shuffle=True)


@pytest.mark.parametrize(
    "make", [lambda: line_flow(7), shuffling_loader, lambda: tf.LocallyShuffleData(line_flow(7), 3)]
)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda: sync(1), lambda: sync(3)),
        (lambda: sync(4), lambda: sync(2, kind=tf.SyncMultiGPUTrainerSharded)),
    ],
)
def test_the_data_and_the_schedule_go_on_unchanged(before, after, make, logdir):
    interrupt(before(), make=make)
    resumed = run(after(), seen := Fetch("y", "learning_rate"), make=make)
    assert f"The tower count was {before().towers} and is now {after().towers}" in (logdir / "log.log").read_text()
    tf.logger.set_logger_dir("straight")
    assert_close(resumed.model, run(before(), wanted := Fetch("y", "learning_rate"), make=make).model)
    torch.testing.assert_close(seen.seen, wanted.seen[4:], check_dtype=False)


class Counts(Line):
    def __init__(self):
        super().__init__()
        self.steps, self.hidden, self.rows = 0, None, torchmetrics.SumMetric()

    def forward(self, x, y):
        self.steps += 1
        self.ones = torch.ones(len(x)) if getattr(self, "ones", None) is None else self.ones
        self.sums = getattr(self, "sums", 0) + torch.ones(3)
        y = y * self.ones
        self.hidden = x if self.hidden is None else 0.5 * self.hidden + x
        self.rows.update(len(x))
        return super().forward(x, y)


@pytest.mark.parametrize(("before", "devices"), [(1, 1), (2, 1), pytest.param(2, 2, marks=pytest.mark.slow)])
def test_counters_and_metrics_are_kept_and_a_towers_own_rows_are_named(before, devices, logdir):
    interrupt(sync(before), model=Counts, make=lambda: line_flow(8))
    model = run(sync(4, devices), model=Counts, make=lambda: line_flow(8)).model
    assert (model.steps, model.rows.compute(), len(model.hidden)) == (10, 80, 2)
    assert (
        model.sums.tolist() == [10] * 3 and "Each tower had its own hidden, ones, " in (logdir / "log.log").read_text()
    )


def summing(towers):
    return sync(towers, kind=tf.SyncMultiGPUTrainerReplicated, average=False)


def averaging(towers):
    return sync(towers, kind=tf.ParameterAveragingTrainer)


@pytest.mark.parametrize(
    ("before", "after", "split"),
    [(sync, sync, False), (summing, summing, True), (averaging, sync, True), (sync, averaging, True)],
)
def test_where_the_count_decides_the_update_it_is_refused(before, after, split, logdir):
    interrupt(before(2), split_batch=split)
    with pytest.raises(tf.CheckpointError, match=r"tower count was 2 and is now 3.*only in a run with split_batch"):
        run(after(3), split_batch=split)
