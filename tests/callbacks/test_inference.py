"""Validation counts every sample once."""

import os

import numpy as np
import pytest
import torch

import towerflow as tf
from tests.support.kit import (
    EVERY_TRANSPORT,
    Line,
    Noisy,
    assert_same_bits,
    line_data,
    line_flow,
    on,
    seeded,
    sync,
    train,
)


class Judged(Line):
    def forward(self, x, y, wrong=None):
        outputs = super().forward(x, y)
        if wrong is not None:
            assert not self.training and not torch.is_grad_enabled()
            outputs |= {"share": wrong.float().mean(), "pid": os.getpid()}
        return outputs


class Collect(tf.Inferencer):
    def __init__(self):
        self.passes, self.pids = [], set()

    def _before_inference(self):
        self.passes.append([])

    def _get_fetches(self):
        return ["y", "pid"]

    def _on_fetches(self, results):
        self.passes[-1].extend(results[0].astype(int).tolist())
        self.pids.add(results[1])


KINDS = {
    "indexed": lambda flow: flow,
    "unsized": lambda flow: tf.DataFromGenerator(flow),
    "streamed": lambda flow: tf.MapData(flow, list),
    "thread": lambda flow: tf.QueueInput(tf.MapData(flow, list)),
    "list": list,
}


def numbered(size, batch, wrong):
    rows = tf.DataFromArrays(np.zeros((size, 3)), np.arange(size, dtype="f"), np.arange(size) == wrong, shuffle=False)
    return tf.BatchData(rows, batch, remainder=True)


@pytest.mark.parametrize("devices", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3))])
def test_every_sample_counts_once_in_order_at_awkward_sizes(devices):
    cases = [
        (size, batch, wrong, kind)
        for size, batch, wrong in [(11, 2, 0), (17, 8, 16), (1, 5, 0), (12, 4, 5)]
        for kind in KINDS
    ]
    runners, collectors = [], []
    for number, (size, batch, wrong, kind) in enumerate(cases):
        collectors.append(Collect())
        inferencers = [
            collectors[-1],
            tf.ClassificationError("wrong", f"e{number}"),
            tf.ScalarStats("share", f"s{number}"),
        ]
        runners.append(tf.DataParallelInferenceRunner(KINDS[kind](numbered(size, batch, wrong)), inferencers))
    monitors = train(*runners, model=Judged(), trainer=sync(3, devices), max_epoch=2).monitors
    for number, (size, batch, _, _) in enumerate(cases):
        assert collectors[number].passes == [list(range(size))] * 2
        assert len(collectors[number].pids) == min(devices, -(-size // batch))
        assert monitors.get_latest(f"e{number}") == 1 / size
        assert monitors.get_latest(f"s{number}_share") == pytest.approx(1 / size)


@pytest.mark.slow
def test_runners_keep_to_the_devices_that_they_are_given():
    collectors = [Collect() for _ in range(3)]
    runners = [
        tf.InferenceRunner(numbered(9, 2, 0), collectors[0]),
        tf.InferenceRunner(numbered(9, 2, 0), collectors[1], device=1),
        tf.DataParallelInferenceRunner(numbered(9, 2, 0), collectors[2], [0]),
    ]
    train(*runners, model=Judged(), trainer=sync(2, 2))
    assert [os.getpid() in collector.pids for collector in collectors] == [True, False, True]
    assert all(len(collector.pids) == 1 and collector.passes == [list(range(9))] for collector in collectors)


@pytest.mark.slow
def test_validation_through_data_processes_repeats_and_equals_an_offline_test():
    flow = tf.MultiProcessRunner(tf.MapData(numbered(23, 4, 7), list, one_to_one=True), 3, 2)
    runner = tf.DataParallelInferenceRunner(flow, [collect := Collect(), tf.ScalarStats("loss")])
    trainer = train(runner, model=Judged(), trainer=sync(2, 2), dataflow=None, steps_per_epoch=0, max_epoch=3)
    offline = trainer.model(torch.zeros(23, 3), torch.arange(23.0))["loss"].item()
    assert collect.passes == [list(range(23))] * 3
    assert [score for _, score in trainer.monitors.get_history("validation_loss")] == pytest.approx([offline] * 3)


@EVERY_TRANSPORT
def test_the_saved_model_reproduces_a_mid_epoch_score(kind, devices, logdir):
    x, y = line_data(8)
    runner = tf.DataParallelInferenceRunner(line_flow(3), tf.ScalarStats("loss"))
    periodic = [tf.PeriodicTrigger(callback, every_k_steps=3) for callback in (runner, tf.ModelSaver())]
    shifted = [[x, y], [x + 5, y]]  # the towers' BatchNorm statistics differ widely
    trainer = train(*periodic, model=Noisy(), dataflow=shifted, steps_per_epoch=5, trainer=sync(2, devices, kind))
    (model := Noisy().eval()).load_state_dict(torch.load(logdir / "model-3.pt", weights_only=True)["model"])
    expected = model(*map(torch.tensor, line_data()))["loss"].item()
    assert trainer.monitors.get_history("validation_loss") == [(3, pytest.approx(expected, rel=1e-5))]


def test_validation_changes_nothing_in_training_even_on_the_same_flow():
    def run(validate):
        flow = tf.MapData(line_flow(), list)
        runner = tf.PeriodicTrigger(tf.InferenceRunner(flow, tf.ScalarStats("loss")), every_k_steps=2)
        freeze = on(before_train=lambda self: self.trainer.model.body[1].eval())
        return train(freeze, runner if validate else on(), model=seeded(Noisy), dataflow=flow, max_epoch=3).model

    model = run(validate=True)
    assert_same_bits(model, run(validate=False))
    assert model.training and not model.body[1].training


def test_dropped_samples_are_reported(capsys):
    loader = torch.utils.data.DataLoader(list(zip(*line_data(11), strict=True)), 4, drop_last=True)
    for flow in (tf.BatchData(tf.DataFromArrays(*line_data(11)), 4), loader):
        train(tf.InferenceRunner(flow, tf.ScalarStats("loss")))
        assert "leaves out 3 samples" in capsys.readouterr().out


class Sharded(torch.utils.data.IterableDataset):
    """With two workers, its loader gives more batches than its length says."""

    def __len__(self):
        return 10

    def __iter__(self):
        for number in range(torch.utils.data.get_worker_info().id, 10, 2):
            yield np.zeros(3), np.float32(number), False


class Cursor(tf.DataFlow):
    """It rewinds only at the end of a pass."""

    at = 0

    def __iter__(self):
        while self.at < 10:
            self.at += 2
            yield [np.zeros((2, 3)), np.float32([self.at - 2, self.at - 1]), np.zeros(2)]
        self.at = 0


class SizedCursor(Cursor):
    def __len__(self):
        return 5


@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
@pytest.mark.parametrize(
    "flow", [lambda: torch.utils.data.DataLoader(Sharded(), 4, num_workers=2), Cursor, SizedCursor]
)
def test_streamed_passes_run_to_their_end(flow):
    train(tf.InferenceRunner(flow(), collect := Collect()), model=Judged(), max_epoch=2)
    assert [sorted(seen) for seen in collect.passes] == [list(range(10))] * 2


def test_an_endless_flow_is_cut_at_its_length(capsys):
    class Endless(SizedCursor):
        def __iter__(self):
            while True:
                yield from super().__iter__()

    train(tf.InferenceRunner(Endless(), collect := Collect()), model=Judged())
    assert collect.passes == [list(range(10))] and "stops after the 5 batches" in capsys.readouterr().out


class Classifier(Line):
    def forward(self, x, y):
        score = self.linear(x)[:, 0]
        return {**super().forward(x, y), "score": score.sigmoid(), "positive": score > 0.5, "truth": (y > 0).long()}


@EVERY_TRANSPORT
def test_whole_set_metrics_equal_torchmetrics_on_the_whole_set(kind, devices):
    """Under torch.distributed, a metric would wait for the workers if it could see the process group."""
    from torchmetrics import MetricCollection, classification
    from torchmetrics.functional import classification as functional

    both = MetricCollection({"auc": classification.BinaryAUROC(), "table": classification.BinaryConfusionMatrix()})
    inferencers = [
        tf.BinaryClassificationStats("positive", "truth"),
        tf.TorchMetric(both, ["score", "truth"], "val"),
        tf.TorchMetric(classification.BinaryF1Score(), ["positive", "truth"]),
    ]
    runner = tf.DataParallelInferenceRunner(line_flow(7, rows=50), inferencers)
    trainer = train(runner, model=Classifier(), trainer=sync(2, devices, kind), steps_per_epoch=1, max_epoch=2)
    whole = trainer.model(*map(torch.tensor, line_data(50)))
    expected = {
        "val_precision": functional.binary_precision(whole["positive"], whole["truth"]),
        "val_recall": functional.binary_recall(whole["positive"], whole["truth"]),
        "validation_BinaryF1Score": functional.binary_f1_score(whole["positive"], whole["truth"]),
        "val/auc": functional.binary_auroc(whole["score"], whole["truth"]),
        "val/table/1/0": functional.binary_confusion_matrix(whole["score"], whole["truth"])[1, 0],
    }
    assert 0 < expected["val_recall"] < 1
    assert {n: trainer.monitors.get_latest(n) for n in expected} == pytest.approx(
        {n: v.item() for n, v in expected.items()}
    )


def test_binary_stats_refuse_scores():
    with pytest.raises(ValueError, match="only 0 and 1"):
        train(tf.InferenceRunner(line_flow(), tf.BinaryClassificationStats("score", "truth")), model=Classifier())
