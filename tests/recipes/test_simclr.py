import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import simclr
import towerflow as tf
from tests.recipes.image_kit import config_for, frugal, run, write_colours  # noqa: F401
from tests.support.kit import Crash, assert_close, assert_same_bits, crash_at, stats_in, sync, train
from tests.support.pictures import encode, write

TINY = "--data photos --size 8 --width 4 --batch 8"


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr(tf, "usable_cores", lambda: 1)


def test_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        simclr.main(["--help"])
    assert "--temperature" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ("--data nowhere", "Give --data a folder with train/<class>/ and val/<class>/"),
        ("--data no-val", "Expected images in"),
        ("--batch 9", "There are 8 training images, too few for a batch of 9. Lower --batch."),
        ("--batch 1 --towers 1", "--batch must be at least 2"),
        ("--towers 9", "--towers cannot exceed --batch"),
        ("--temperature 0", "must be numbers above 0"),
        ("--rate nan", "must be numbers above 0"),
    ],
)
def test_bad_input_names_the_fix(flags, fix, capsys):
    write_colours("photos", train=2, val=1)
    shutil.copytree("photos/train", "no-val/train")
    with pytest.raises(SystemExit) as stop:
        run(simclr, f"{TINY} {flags}")
    assert fix in f"{stop.value}{capsys.readouterr().err}"


def test_a_folder_of_classes_is_trained_on_with_a_warning():
    write_colours("photos", train=2, val=0)
    run(simclr, f"{TINY} --data photos/train --epochs 1 --logdir log")
    assert "nothing is validated" in Path("log/log.log").read_text()
    assert ["val-knn-accuracy" in row for row in stats_in("log")] == [False]


def test_skip_bad_leaves_a_file_out_of_the_memory_and_the_queries():
    write_colours("photos", train=3, val=1)
    for part in ("train", "val"):
        Path("photos", part, "blue", "cut.jpg").write_bytes(b"\xff\xd8")
    run(simclr, f"{TINY} --skip-bad --epochs 1 --logdir log")
    assert stats_in("log")[0]["val-knn-accuracy"] == 1


def test_the_two_views_are_drawn_apart_and_a_fifth_are_grey():
    augmentor = simclr.TwoViews(8)
    image = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    flow = tf.AugmentImageComponent(tf.DataFromList([[image]] * 150), [augmentor])
    flow.seed(0)
    views = np.stack([pair for (pair,) in flow])
    assert (views.shape, views.dtype) == ((150, 2, 8, 8, 3), np.uint8)
    assert (views[:, 0] != views[:, 1]).any((1, 2, 3)).all()
    is_grey = (views == views[..., :1]).all((2, 3, 4))
    assert 0.12 < is_grey.mean() < 0.28
    assert is_grey.all(1).mean() < 0.1


@pytest.mark.parametrize(("size", "side"), [(64, 64), (96, 24)])
def test_only_large_images_are_shrunk_by_the_stem(size, side):
    encoder = simclr.Model(18, 2, size, 0.2, 0.1).encoder
    assert encoder.maxpool(encoder.conv1(torch.zeros(1, 3, size, size))).shape[-1] == side


def test_the_rate_warms_up_and_then_follows_a_cosine():
    factors = [simclr.rate_factor(step, 40) for step in (0, 3, 4, 16, 22, 40)]
    assert factors == pytest.approx([0.25, 1, 1, 0.75, 0.5, 0])


def test_near_neighbours_outvote_far_ones_and_queries_do_not_vote():
    angles = np.array([0, 1, 1.1, 1.2, 0.1, 0.9, 0.1, 0.1])
    features = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)
    labels, is_query = np.array([0, 1, 1, 1, 0, 1, 2, 2]), np.arange(8) >= 4
    inferencer = simclr.NearestNeighbours()
    inferencer._before_inference()
    for rows in (slice(5), slice(5, 8)):
        inferencer._on_fetches([features[rows], labels[rows], is_query[rows]])
    assert inferencer._after_inference() == {"val-knn-accuracy": 0.5}


def use_plain_norms(module, kind):
    for name, child in module.named_children():
        if isinstance(child, nn.SyncBatchNorm):
            setattr(module, name, norm := kind(child.num_features).double())
            norm.load_state_dict(child.state_dict())
        use_plain_norms(child, kind)


def nt_xent(first, second, temperature):
    """Equation 1 of the paper, for one anchor at a time."""
    rows, terms = [*first, *second], []
    for index, anchor in enumerate(rows):
        scores = [(F.cosine_similarity(anchor, row, dim=0) / temperature).exp() for row in rows]
        positive = scores[(index + len(first)) % len(rows)]
        terms.append(-(positive / sum(scores[:index] + scores[index + 1 :])).log())
    return sum(terms) / len(terms)


def test_unequal_towers_make_the_update_of_a_plain_loop_on_the_joined_batch():
    """In float64, as rounding grows quickly in batch norms over so few rows."""
    model = simclr.Model(18, 2, 8, temperature=0.3, rate=0.1).double()
    model.encoder.register_forward_pre_hook(lambda module, inputs: inputs[0].double())
    plain = copy.deepcopy(model)
    use_plain_norms(plain.encoder, nn.BatchNorm2d)
    use_plain_norms(plain.head, nn.BatchNorm1d)
    batches = torch.randint(256, (2, 5, 2, 8, 8, 3), dtype=torch.uint8)
    train(model=model, dataflow=[[batch] for batch in batches], split_batch=True, channels_last=True, trainer=sync(3))

    optimizer = plain.optimizer()
    for batch in batches:
        pixels = torch.cat([batch[:, 0], batch[:, 1]]).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
        optimizer.zero_grad()
        nt_xent(*plain.head(plain.encoder(pixels)).chunk(2), temperature=0.3).backward()
        optimizer.step()
    assert_close(model, plain, 1e-9)


def outcome(folder):
    stats = [{name: row.get(name) for name in ("epoch_num", "loss", "val-knn-accuracy")} for row in stats_in(folder)]
    return stats, tf.read_weights(folder)


@pytest.mark.slow
def test_a_run_that_crashed_and_resumed_on_two_devices_equals_an_unbroken_one():
    write_colours("photos", train=4, val=2)
    flags = f"{TINY} --towers 3 --epochs 2"
    run(simclr, f"{flags} --logdir straight")

    tf.logger.set_logger_dir("resumed")
    config = config_for(simclr, flags)
    config.callbacks.append(crash_at(3))
    with pytest.raises(Crash):
        tf.launch_train_with_config(config, sync(3))
    run(simclr, f"{flags} --logdir resumed --devices 2")

    (stats, weights), (resumed_stats, resumed_weights) = outcome("straight"), outcome("resumed")
    assert [row["epoch_num"] for row in stats if row["val-knn-accuracy"] is not None] == [0, 1, 2]
    assert resumed_stats == stats
    assert_same_bits(resumed_weights, weights)
    assert Path("resumed/log.log").read_text().count("Epoch 0, step 0") == 1


def write_tints(root):
    """A dark blue class and a light yellow one. In val/ they swap their brightness, which the jitter varies too."""
    rng = np.random.default_rng(0)
    for part, count, levels in (("train", 128, (110, 150)), ("val", 8, (150, 110))):
        for name, tint, level in zip(("blue", "yellow"), ((0.9, 0.9, 1.15), (1.1, 1.1, 0.85)), levels, strict=True):
            for number in range(count):
                pixels = rng.normal(level * np.array(tint), 3, (8, 8, 3))
                write(Path(root, part, name, f"{number}.jpg"), encode(pixels.astype(np.uint8)))


@pytest.mark.slow
def test_it_learns_to_go_by_the_tint_and_not_the_brightness():
    write_tints("photos")
    run(simclr, f"{TINY} --batch 16 --rate 0.03 --towers 1 --epochs 4 --logdir log")
    untrained, first, *_, last = stats_in("log")
    assert last["loss"] < first["loss"] - 0.15
    assert untrained["val-knn-accuracy"] <= 0.5
    assert last["val-knn-accuracy"] > 0.9
