"""Stats at a finer grain, and TensorBoard's files as its own readers see them."""

import io
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import towerflow as tf
from tests.support.kit import Crash, Fetch, crash_at, on, on_one_and_two_devices, sync, train


def read(folder):
    return event_accumulator.EventAccumulator(str(folder), {"scalars": 0, "images": 0}).Reload()


def assert_shows(folder, monitors, names):
    newer = plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0})
    newer.Reload()
    for name in names:
        history = monitors.get_history(name)
        assert [(e.step, e.value) for e in read(folder).Scalars(name)] == [(s, np.float32(v)) for s, v in history]
        assert [event.step for event in newer.Tensors(name)] == [step for step, _ in history] != []


def stepwise():
    return on(trigger_step=lambda self: self.trainer.monitors.put_scalar("na\u00efve/step", self.global_step))


def scored():
    return on(trigger=lambda self: self.trainer.monitors.put_scalar("score", self.epoch_num))


def test_a_resumed_run_shows_each_stat_once_and_a_new_run_hides_the_old(logdir):
    fields = {"kind": tf.AutoResumeTrainConfig, "max_epoch": 4}
    for step in (8, 14):
        with pytest.raises(Crash):
            train(tf.ModelSaver(), stepwise(), scored(), crash_at(step), **fields)
    monitors = train(tf.ModelSaver(), stepwise(), scored(), on(), **fields).monitors
    assert len(monitors.get_history("na\u00efve/step")) == 20
    assert_shows(logdir, monitors, ["loss", "learning_rate", "na\u00efve/step", "score"])
    assert_shows(logdir, train(max_epoch=2).monitors, ["loss"])


def test_its_own_folder_a_file_for_each_epoch_and_a_stat_from_the_set_up(tmp_path):
    early = on(setup_graph=lambda self: self.trainer.monitors.put_scalar("size", 4))
    monitors = train(early, monitors=[tf.TFEventWriter("events", 0, 1, split_files=True)], max_epoch=3).monitors
    assert len(list((tmp_path / "events").iterdir())) == 3
    assert_shows("events", monitors, ["size", "loss"])


PICTURE = np.random.default_rng(0).integers(256, size=(5, 6, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (PICTURE, {"it": PICTURE}),
        (PICTURE[..., 0], {"it": PICTURE[..., 0]}),
        (PICTURE.astype(float), {"it": PICTURE}),
        (torch.tensor(PICTURE / 255, requires_grad=True).permute(2, 0, 1), {"it": PICTURE}),
        (np.stack([PICTURE, PICTURE[::-1]]), {"it/0": PICTURE, "it/1": PICTURE[::-1]}),
    ],
)
def test_images(given, expected, logdir):
    train(on(trigger=lambda self: self.trainer.monitors.put_image("it", given)))
    for tag, pixels in expected.items():
        (event,) = read(logdir).Images(tag)
        assert event.step == 5 and (np.array(Image.open(io.BytesIO(event.encoded_image_string))) == pixels).all()


def test_without_tensorboard_the_default_says_so_and_the_writer_names_the_install(logdir, monkeypatch, capsys):
    for name in ("tensorboard", "tensorboard.compat.proto.event_pb2"):
        monkeypatch.setitem(sys.modules, name, None)
    train()
    assert "pip install tensorboard" in capsys.readouterr().out and not list(logdir.glob("events*"))
    with pytest.raises(ImportError, match="pip install tensorboard"):
        tf.TFEventWriter()


@on_one_and_two_devices
def test_periodic_means_and_moving_averages_leave_the_epochs_mean_alone(devices):
    extras = [tf.MovingAverageSummary(), tf.ProgressBar(), tf.MergeAllSummaries(period=2), tf.RunUpdateOps()]
    monitors = train(fetch := Fetch("loss"), extra_callbacks=extras, trainer=sync(2, devices), max_epoch=2).monitors
    losses = np.array(fetch.seen)[:, 0]
    spans = [(0, 2), (2, 4), (0, 5), (5, 6), (6, 8), (5, 10)]
    np.testing.assert_allclose(
        monitors.get_history("loss"), [(stop, losses[start:stop].mean()) for start, stop in spans]
    )
    expected = [(step, np.average(losses[:step], weights=0.95 ** np.arange(step)[::-1])) for _, step in spans]
    np.testing.assert_allclose(monitors.get_history("loss/EMA"), expected)
