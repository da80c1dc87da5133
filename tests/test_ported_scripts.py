"""Configs as Tensorpack's users write them, with only the imports and the model changed."""

import queue
import re
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import towerflow as tf
from tests.support.kit import Line, assert_close, checkpoints_in, line_data, run_script, seeded, stats_in, sync
from tests.support.plain_loop import plain_loop

SCRIPT = """
    import os
    import numpy as np
    import torch
    from towerflow import *
    from towerflow.callbacks import GPUUtilizationTracker, HumanHyperParamSetter
    from towerflow.dataflow import BatchData, DataFromList
    from towerflow.predict import OfflinePredictor, PredictConfig
    from towerflow.train import launch_train_with_config
    from towerflow.utils import logger
    from towerflow.utils.concurrency import ensure_proc_terminate, start_proc_mask_signal
    from towerflow.utils.gpu import get_num_gpu

    os.environ["CUDA_VISIBLE_DEVICES"] = "40,41"  # as a --gpu flag does; no machine has these
    TOTAL_BATCH = 32

    class Model(ModelDesc):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 4)

        def forward(self, input, label=None):
            logits = self.linear(input)
            if label is None:
                return {"logits": logits}
            loss = torch.nn.functional.cross_entropy(logits, label)
            return {"loss": loss, "rows": len(input), "wrong-top1": logits.argmax(1) != label}

        def optimizer(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def get_data(name, batch):
        x = np.random.RandomState(name == "train").randn(640 if name == "train" else 101, 4)
        return BatchData(DataFromList([[row, int(row.argmax())] for row in x]), batch, remainder=name != "train")

    def get_config(model):
        nr_tower = max(get_num_gpu(), 1)
        batch = TOTAL_BATCH // nr_tower
        infs = [ClassificationError("wrong-top1", "val-error-top1"), ScalarStats(["loss"])]
        callbacks = [
            ModelSaver(10, 0.5),
            EstimatedTimeLeft(),
            GPUUtilizationTracker([40, 41] if not os.path.exists("/dev/nvidiactl") else None),
            GPUMemoryTracker([40, 41]),
            HostMemoryTracker(),
            ThroughputTracker(TOTAL_BATCH),
            ScheduledHyperParamSetter("learning_rate", [(0, 0.1), (3, 0.04)]),
            ScheduledHyperParamSetter("learning_rate", [(0, 0.1), (2, 0.4)], interp="linear"),
            HumanHyperParamSetter("learning_rate"),
            DataParallelInferenceRunner(QueueInput(get_data("val", batch)), infs, list(range(nr_tower))),
            MinSaver("val-error-top1").set_chief_only(),
        ]
        return TrainConfig(
            model=model,
            data=StagingInput(QueueInput(get_data("train", batch)), nr_stage=1),
            callbacks=callbacks,
            extra_callbacks=[MovingAverageSummary(), ProgressBar(["loss"]), MergeAllSummaries(), RunUpdateOps()],
            monitors=DEFAULT_MONITORS() + [ScalarPrinter(True, whitelist=["loss"])],
            session_creator=sesscreate.NewSessionCreator(config=get_default_sess_config(0.5)),
            steps_per_epoch=640 // TOTAL_BATCH,
            max_epoch=4,
        )

    logger.auto_set_dir("d")
    torch.manual_seed(0)
    config = get_config(Model())
    config.session_init = SmartInit(None)
    launch_train_with_config(config, SyncMultiGPUTrainerReplicated([40, 41], mode="nccl"))
    weights = SmartInit(os.path.join(logger.get_logger_dir(), "checkpoint"))
    config = PredictConfig(model=Model(), session_init=weights, input_names=["input"], output_names=["logits"])
    print("classes", OfflinePredictor(config)(np.eye(4))[0].argmax(1))
"""


@pytest.mark.slow
def test_a_script_for_two_gpus_runs_on_a_machine_with_none():
    output = run_script(SCRIPT)
    stats = stats_in("train_log/script")
    assert [record["learning_rate"] for record in stats] == pytest.approx([0.1, 0.25, 0.4, 0.04])
    assert stats[-1]["rows"] == 16 and stats[-1]["val-error-top1"] < 0.1 and "classes [0 1 2 3]" in output
    assert checkpoints_in("train_log/script") == [20, 40, 60, 80]
    assert re.search(r"No GPU was found", output) and output.count("GPUMemoryTracker found no GPU") == 1


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_queue_that_a_callbacks_thread_fills_with_the_help_of_a_predictor(devices):
    x, y = line_data(80)

    class Master(threading.Thread, tf.Callback):
        def __init__(self):
            super().__init__(daemon=True)
            self.queue, self.predictions = queue.Queue(maxsize=8), []

        def _setup_graph(self):
            predictors = [self.trainer.get_predictor(["x", "y"], ["prediction"], device % 2) for device in range(3)]
            self.batcher = tf.MultiThreadAsyncPredictor(predictors, batch_size=4)

        def _before_train(self):
            self.batcher.start()
            self.start()

        def run(self):
            for row in zip(x, y, strict=True):
                self.predictions.append(self.batcher.put_task(row).result()[0])
                self.queue.put(row)

        def _after_train(self):
            self.batcher.stop()

    master, model = Master(), seeded(Line)
    expected = plain_loop(model, [[x[i : i + 4], y[i : i + 4]] for i in range(0, 80, 4)], 2, 10, 0)[0]
    first = model(torch.tensor(x), torch.tensor(y))["prediction"][0].item()
    data = tf.QueueInput(tf.BatchData(tf.DataFromQueue(master.queue), 4))
    config = tf.TrainConfig(data=data, model=model, callbacks=[master], steps_per_epoch=5, max_epoch=2)
    tf.launch_train_with_config(config, sync(2, devices))
    assert_close(model, expected)
    assert master.predictions[0] == pytest.approx(first)


CELL = 4


def scenes(count, seed):
    """Pictures of unequal sizes, each with up to three bright squares."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        rows, columns = rng.integers(3, 6, 2)
        image = rng.normal(0, 0.2, (1, rows * CELL, columns * CELL)).astype(np.float32)
        corners = np.stack(np.divmod(rng.choice(rows * columns, number % 4, replace=False), columns), 1) * CELL
        for top, left in corners:
            image[0, top : top + CELL, left : left + CELL] += 1
        yield {"images": image, "targets": {"corners": corners, "name": f"scene {number}"}}


class Detector(tf.ModelDesc):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(1, 1, CELL, CELL)

    def forward(self, images, targets):
        maps = [self.head(image[None])[0, 0] for image in images]
        if not self.training:
            return {"found": [{"corners": (m > -1).nonzero() * CELL, "scores": m[m > -1]} for m in maps]}
        truths = [torch.zeros_like(m) for m in maps]
        for truth, target in zip(truths, targets, strict=True):
            truth[tuple((target["corners"] // CELL).T)] = 1
        return torch.stack(list(map(F.binary_cross_entropy_with_logits, maps, truths))).mean()

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)


def average_precision(pairs):
    """It ranks the detections of the whole set, so it is no mean over batches."""
    scored = [
        (-score, corner in target["corners"].tolist())
        for found, target in pairs
        for corner, score in zip(found["corners"].tolist(), found["scores"].tolist(), strict=True)
    ]
    hits = np.array([hit for _, hit in sorted(scored)])
    return (hits * hits.cumsum() / np.arange(1, len(hits) + 1)).sum() / sum(len(t["corners"]) for _, t in pairs)


class AveragePrecision(tf.Inferencer):
    def _before_inference(self):
        self.pairs = []

    def _get_fetches(self):
        return ["found", "targets"]

    def _on_fetches(self, results):
        self.pairs += zip(*results, strict=True)

    def _after_inference(self):
        return {"AP": average_precision(self.pairs), "at epoch": self.epoch_num}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [tf.SyncMultiGPUTrainer, tf.SyncMultiGPUTrainerReplicated])
def test_a_detector_with_ragged_inputs_and_a_whole_set_metric_on_two_devices(kind):
    def batches(count, seed, size):
        return tf.BatchData(tf.DataFromList(list(scenes(count, seed))), size, remainder=True, use_list=True)

    runner = tf.DataParallelInferenceRunner(batches(23, 1, 3), [metric := AveragePrecision()], [0, 1])
    callbacks = [tf.PeriodicTrigger(runner, every_k_epochs=2, before_train=True)]
    config = tf.TrainConfig(batches(100, 0, 5), model=Detector(), callbacks=callbacks, max_epoch=2, split_batch=True)
    tf.launch_train_with_config(config, trainer := sync(2, 2, kind))
    held_out = list(scenes(23, 1))
    assert sorted(target["name"] for _, target in metric.pairs) == sorted(s["targets"]["name"] for s in held_out)
    found = config.model.eval()([torch.tensor(scene["images"]) for scene in held_out], None)["found"]
    expected = average_precision(list(zip(found, (scene["targets"] for scene in held_out), strict=True)))
    (_, before), (_, after) = trainer.monitors.get_history("AP")
    assert after == pytest.approx(expected) and before < 0.8 and after > 0.95
    assert trainer.monitors.get_latest("at epoch") == 2
