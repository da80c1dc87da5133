"""A plain DataLoader: the chief draws the indices, and each device loads its own batches."""

import collections
import functools
import os
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
    random_split,
)

import towerflow as tf
from tests.support.kit import (
    Crash,
    Line,
    assert_close,
    assert_same_bits,
    crash_at,
    line_data,
    on,
    seeded,
    sync,
    train,
)
from tests.support.plain_loop import plain_loop
from towerflow import checkpoint
from towerflow.device import loader_trial
from towerflow.train import preparation

slow = pytest.mark.slow
SETTINGS, _LABELS = {"shift": 0.0}, {}


class Rows(Dataset):
    """Notes which process reads each row. It has 7 batches of 4, so that steps straddle the passes."""

    def __init__(self, noise=0.0):
        (self.x, self.y), self.noise, self.scale = line_data(27), noise, 1.0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        with open("reads", "a") as file:
            print(os.getpid(), file=file)
        noise = self.noise * (random.random() + np.random.rand() + torch.rand(()).item())
        shift = SETTINGS["shift"] + float(os.environ.get("ROWS_SHIFT", 0)) + _LABELS.get(row, 0)
        return np.float32(self.scale * self.x[row] + noise + shift), self.y[row]


class WithEpochs(Rows):
    def set_epoch(self, epoch):
        self.scale = 1 / (1 + epoch)


def reads():
    counts = collections.Counter(map(int, Path("reads").read_text().split()))
    os.remove("reads")
    return counts


def run(loader, *callbacks, devices=1, towers=2, **fields):
    fields = {"steps_per_epoch": 4, "max_epoch": 3, **fields}
    return train(*callbacks, dataflow=loader, trainer=sync(towers, devices), **fields).model


def as_torch_does(loader, steps=12, towers=2, before_step=None, **keywords):
    def batches():
        for epoch in range(100):
            getattr(loader.dataset, "set_epoch", int)(epoch)
            yield from loader

    return plain_loop(seeded(Line), batches(), towers, steps, 7, before_step=before_step, **keywords)[0]


def centred(samples):
    x, y = default_collate(samples)
    return x - x.mean(0), y


@slow
@pytest.mark.parametrize(
    ("options", "split"),
    [
        ({}, False),
        ({}, True),
        ({"num_workers": 2}, False),
        ({"num_workers": 1, "persistent_workers": True, "drop_last": True}, True),
        ({"collate_fn": centred}, True),
    ],
)
def test_it_trains_as_a_loop_over_the_loader_does(options, split, capsys):
    def loader():
        kind = Rows if options.get("persistent_workers") else WithEpochs
        return DataLoader(kind(), 4, shuffle=True, generator=torch.Generator().manual_seed(3), **options)

    ours = run(loader(), devices=2, split_batch=split)
    assert "changed itself" not in capsys.readouterr().out
    by_process = reads()
    if "collate_fn" not in options:
        assert max(by_process.values()) < 0.56 * by_process.total()
    assert_close(ours, as_torch_does(loader(), split=split))


@slow
@pytest.mark.parametrize(("workers", "split"), [(0, False), (0, True), (2, False)])
def test_the_same_bits_on_any_devices_and_after_a_stop_that_loads_nothing_again(workers, split, logdir):
    def loader():
        return DataLoader(Rows(noise=0.1), 4, shuffle=True, num_workers=workers)

    settings = {"towers": 3, "split_batch": split, "max_epoch": 10}
    expected = run(loader(), **settings)
    total, saver = reads().total(), tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=39)
    with pytest.raises(Crash):
        run(loader(), saver, crash_at(39), devices=3, **settings)
    reads()
    assert_same_bits(run(loader(), saver, devices=2, kind=tf.AutoResumeTrainConfig, **settings), expected)
    assert reads().total() <= 36 + 12 + 35 * bool(workers) < total / 3  # the trial, the step, and reading ahead


@slow
@pytest.mark.parametrize(
    ("hook", "workers", "what"),
    [
        ("trigger_step", 0, "attribute"),
        ("trigger_step", 0, "global"),
        ("trigger_step", 0, "environment"),
        ("trigger_epoch", 0, "array"),
        ("trigger_step", 1, "attribute"),
    ],
)
def test_a_callbacks_changes_reach_the_devices_when_the_loader_would_see_them(hook, workers, what, monkeypatch, capsys):
    def change(dataset, step):
        if step == 4 and what == "array":
            dataset.x[::2] *= 0.5
        elif step == 4 and what == "environment":
            os.environ["ROWS_SHIFT"] = "0.3"
        elif step == 4:
            SETTINGS.update(shift=0.3) if what == "global" else setattr(dataset, "scale", 0.5)

    monkeypatch.setitem(SETTINGS, "shift", 0.0)
    monkeypatch.setenv("ROWS_SHIFT", "0")
    ours, theirs = (DataLoader(Rows(), 4, num_workers=workers) for _ in range(2))
    model = run(ours, on(**{hook: lambda self: change(ours.dataset, self.global_step)}), devices=2)
    assert len(reads()) > 2 and "changed itself" not in capsys.readouterr().out
    SETTINGS["shift"], os.environ["ROWS_SHIFT"] = 0.0, "0"
    assert_close(model, as_torch_does(theirs, before_step=lambda step, *_: change(theirs.dataset, step)))


class OwnGenerator(Rows):
    def __init__(self):
        super().__init__()
        self.transform = {"rng": np.random.default_rng(0)}

    def __getitem__(self, row):
        return self.x[row] + np.float32(row > 15 and self.transform["rng"].random()), self.y[row]


class Caching(Rows):
    def __getitem__(self, row):
        return vars(self).setdefault("cache", {}).setdefault(row, super().__getitem__(row))


class Counting(Rows):
    count = 0

    def __getitem__(self, row):
        self.count += 1
        self.scale = 1.0 if self.count < 30 else 0.5
        return super().__getitem__(row)


class ScalesLaterRowsInPlace(Rows):
    def __getitem__(self, row):
        self.x[row] *= 0.5 if row >= 16 else 1
        return super().__getitem__(row)


class Locked(Rows):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


@slow
@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (OwnGenerator, "generator of its own"),
        (Caching, "changes as it"),
        (Counting, "changes as it"),
        (ScalesLaterRowsInPlace, "changes as it"),
        (Locked, "be pickled"),
    ],
)
def test_a_dataset_that_copies_cannot_stand_in_for_is_read_by_the_chief(kind, reason, capsys):
    assert_close(run(DataLoader(kind(), 4), devices=2), as_torch_does(DataLoader(kind(), 4)))
    assert reason in next(line for line in capsys.readouterr().out.splitlines() if "chief reads all" in line)


class ScalesOneRowInPlace(Rows):
    """It has too many rows for the launch's trial to come upon that one."""

    def __init__(self):
        super().__init__()
        self.x, self.y = line_data(200)

    def __getitem__(self, row):
        self.x[row] *= 0.5 if row == 25 else 1
        return self.x[row], self.y[row]


@slow
@pytest.mark.parametrize(("workers", "wrapped"), [(0, False), (1, False), (0, True)])
def test_a_rare_change_in_place_is_forgotten_with_torchs_workers_and_is_always_told(workers, wrapped, capsys):
    ours, theirs = (DataLoader(ScalesOneRowInPlace(), 4, num_workers=workers) for _ in range(2))
    model = run(tf.RepeatedData(ours, 1) if wrapped else ours, devices=1 + wrapped, steps_per_epoch=25)
    assert_close(model, as_torch_does(theirs, steps=75))
    assert capsys.readouterr().out.count("has changed itself") == (not wrapped)


@functools.cache
def shift_on_disk():
    return np.float32(Path("shift").read_text())


class Shifted(Rows):
    def __getitem__(self, row):
        return self.x[row] + shift_on_disk(), self.y[row]


@slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_cached_function_whose_file_a_callback_rewrites(workers):
    def write(step):
        if step in (0, 4):
            Path("shift").write_text(str(step))
            shift_on_disk.cache_clear()

    ours, theirs = (DataLoader(Shifted(), 4, num_workers=workers, prefetch_factor=workers or None) for _ in range(2))
    theirs.dataset.x, theirs.dataset.y = ours.dataset.x, ours.dataset.y = line_data(32)
    write(0)
    model = run(ours, on(trigger_epoch=lambda self: write(self.global_step)), devices=2)
    write(0)
    assert_close(model, as_torch_does(theirs, before_step=lambda step, *_: write(step)))


@slow
def test_a_dataset_that_depends_on_its_worker():
    class ByWorker(Rows):
        def __getitem__(self, row):
            return self.x[row] + np.float32(get_worker_info().id), self.y[row]

    ours, theirs = (DataLoader(ByWorker(), 4, num_workers=2) for _ in range(2))
    assert_close(run(ours, devices=2), as_torch_does(theirs))


@slow
def test_a_dataset_that_holds_the_model_sees_it_learn():
    class SelfTaught(Rows):
        def __getitem__(self, row):
            return self.x[row], self.y[row] + self.model.linear.bias.item()

    def trained(devices):
        (dataset := SelfTaught()).model = seeded(Line)
        return run(DataLoader(dataset, 4), devices=devices, model=dataset.model)

    assert_same_bits(trained(1), trained(2))


@slow
def test_workers_are_set_up_as_torch_does_and_an_error_names_its_cause():
    class Opened(Rows):
        def __getitem__(self, row):
            Path(f"worker-{get_worker_info().id}-of-{get_worker_info().num_workers}-{self.opened_by}").touch()
            return super().__getitem__(row) if row < 20 else {}["missing"]

    def init(number):
        get_worker_info().dataset.opened_by = number

    with pytest.raises(tf.TowerError, match=r"(?s)reading data.*KeyError: 'missing'"):
        run(DataLoader(Opened(), 4, num_workers=2, worker_init_fn=init))
    assert sorted(path.name for path in Path().glob("worker-*")) == ["worker-0-of-2-0", "worker-1-of-2-1"]


@pytest.mark.parametrize("options", [{"sampler": "weighted", "batch_size": 4}, {"batch_size": None}])
def test_other_samplers_and_loaders_of_whole_batches(options, logdir, monkeypatch):
    monkeypatch.setattr(loader_trial, "try_out", lambda packed: loader_trial.Verdict())  # which would take a process

    def loader():
        if "sampler" not in options:
            return DataLoader([[x, y] for x, y in DataLoader(Rows(), 4)], **options)
        sampler = WeightedRandomSampler(range(1, 28), 27, generator=torch.Generator().manual_seed(1))
        return DataLoader(Rows(), **{**options, "sampler": sampler})

    run(loader(), tf.ModelSaver(), max_epoch=2)
    assert_close(run(loader(), tf.ModelSaver(), kind=tf.AutoResumeTrainConfig), as_torch_does(loader()))


@slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_checkpoint_of_the_loaders_own_stream_goes_on_in_that_stream(workers, logdir, monkeypatch):
    def loader():
        return DataLoader(Rows(noise=0.1), 4, shuffle=True, num_workers=workers)

    with monkeypatch.context() as patch:
        patch.setattr(preparation, "is_plain_loader", lambda source: False)  # as the first release read every loader
        expected = run(loader())
        run(loader(), tf.ModelSaver(), max_epoch=1)
    for epochs in (2, 3):
        model = run(loader(), tf.ModelSaver(), devices=epochs - 1, max_epoch=epochs, kind=tf.AutoResumeTrainConfig)
    assert_same_bits(model, expected)
    assert "of_indices" not in checkpoint.read(logdir / "model-12.pt")["data"]


@slow
@pytest.mark.parametrize(("workers", "devices"), [(0, 2), (1, 1)])
def test_copies_have_the_large_variables_and_the_default_type_that_the_script_has_set(workers, devices, monkeypatch):
    class Typed(Rows):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + np.float32(torch.ones(1).element_size()), y

    monkeypatch.setitem(globals(), "_LABELS", dict.fromkeys(range(10, 20_000), 0.5))
    model = seeded(Line)
    try:
        torch.set_default_dtype(torch.float64)
        ours = run(DataLoader(Typed(), 4, num_workers=workers), devices=devices, model=model, steps_per_epoch=1)
        assert len(reads()) > 2
        expected = [*DataLoader(Typed(), 4)]
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(ours, plain_loop(seeded(Line), expected, 2, 3, 7)[0])


@slow
def test_a_sampler_that_changes_the_dataset():
    class ManyScales(list):
        def __iter__(self):
            for number, indices in enumerate(super().__iter__()):
                self.dataset.scale = 1.0 if number < 3 else 1 / number
                yield indices

    def loader():
        (sampler := ManyScales([row, row + 1] for row in range(9))).dataset = Rows()
        return DataLoader(sampler.dataset, batch_sampler=sampler)

    assert_close(run(loader()), as_torch_does(loader()))


@pytest.mark.parametrize("hook", ["trigger_step", "after_epoch"])
def test_validation_may_share_the_loaders_generator(hook, logdir):
    def launch(*callbacks, **fields):
        rows, generator = TensorDataset(*map(torch.tensor, line_data(27))), torch.Generator().manual_seed(0)
        training, held = (DataLoader(rows, 4, shuffle=True, generator=generator) for _ in range(2))
        saver = tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=2)
        validation = tf.InferenceRunner(held, tf.ScalarStats("loss"))
        return run(training, saver, *callbacks, validation, steps_per_epoch=2, max_epoch=6, **fields)

    with pytest.raises(Crash):
        launch(crash_at(6, hook))
    assert_same_bits(launch(kind=tf.AutoResumeTrainConfig), launch())


def test_resuming_with_another_split_of_the_data_warns(logdir, capsys):
    for epochs, seed in enumerate((0, 0, 1), 1):
        rows = TensorDataset(*map(torch.tensor, line_data()))
        part, _ = random_split(rows, [30, 10], torch.Generator().manual_seed(seed))
        run(DataLoader(part, 4), tf.ModelSaver(), max_epoch=epochs, kind=tf.AutoResumeTrainConfig)
        assert ("gives other samples" in capsys.readouterr().out) == (seed == 1)
