"""Training by steps, and the gradient's norm."""

import io
import itertools
import re
import sys

import numpy as np
import pytest
import torch

import towerflow as tf
from tests.support.kit import (
    EVERY_TRANSPORT,
    Crash,
    Fetch,
    Line,
    Noisy,
    assert_close,
    assert_same_bits,
    checkpoints_in,
    crash_at,
    line_data,
    line_flow,
    on,
    seeded,
    stats_in,
    sync,
    train,
)
from tests.support.plain_loop import plain_loop
from towerflow.train.model_table import model_table

RESUMES = tf.AutoResumeTrainConfig


def batches():
    return list(line_flow(shuffle=False))


def by_steps(max_steps, *callbacks, **fields):
    fields = {"dataflow": line_flow(shuffle=False), "model": seeded(Noisy), "max_epoch": 99999, **fields}
    return train(*callbacks, max_steps=max_steps, **fields)


@pytest.mark.parametrize(("max_steps", "ends"), [(0, []), (1, [1]), (5, [5]), (12, [5, 10, 12])])
def test_it_ends_at_that_step_after_the_epochs_triggers(max_steps, ends, logdir):
    seen = []
    validation = tf.InferenceRunner(line_flow(), tf.ScalarStats("loss"))
    trainer = by_steps(max_steps, validation, tf.ModelSaver(), on(trigger=lambda self: seen.append(self.global_step)))
    assert trainer.global_step == trainer.total_steps == max_steps and seen == ends == checkpoints_in(logdir)
    assert_close(trainer.model, plain_loop(seeded(Noisy), batches(), 2, max_steps, seed=7)[0])
    if ends:
        assert [(s["global_step"], "loss" in s, "validation_loss" in s) for s in stats_in(logdir)] == [
            (end, True, True) for end in ends
        ]


def test_the_first_limit_ends_the_run_but_the_default_of_max_epoch_is_none():
    assert by_steps(100, max_epoch=2).global_step == 10
    assert by_steps(3, steps_per_epoch=1, starting_epoch=99999).global_step == 3


def test_a_trainers_own_attributes_of_those_names_stay_its_own():
    trainer = sync()
    trainer.max_steps, trainer.total_steps = 2, 3
    train(trainer=trainer)
    assert (trainer.global_step, trainer.max_steps, trainer.total_steps) == (5, 2, 3)


def endless():
    return tf.DataFromGenerator(lambda: itertools.cycle(batches()))


def test_endless_data_needs_no_epochs(logdir):
    trainer = by_steps(1003, tf.ModelSaver(), dataflow=endless(), model=seeded(Line), trainer=sync(1))
    assert checkpoints_in(logdir) == [1000, 1003]
    assert_close(trainer.model, plain_loop(seeded(Line), batches(), 1, 1003, seed=7)[0])
    with pytest.raises(ValueError, match="steps_per_epoch or max_steps"):
        train(dataflow=endless())


@pytest.mark.parametrize("kind", [tf.AsyncMultiGPUTrainer, tf.ParameterAveragingTrainer, tf.SharedGradientsTrainer])
def test_other_trainers_equal_an_epoch_of_that_length(kind):
    assert_same_bits(
        by_steps(3, trainer=sync(kind=kind)).model,
        by_steps(None, steps_per_epoch=3, max_epoch=1, trainer=sync(kind=kind)).model,
    )


def test_shards_of_unknown_length_are_cut_too():
    data = tf.PerTowerInput(lambda tower, towers: (batch for batch in batches()[tower::towers]))
    seen = []
    by_steps(7, on(trigger=lambda self: seen.append(self.global_step)), dataflow=data)
    assert seen == [5, 7]


def schedules():
    plateau = lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)  # noqa: E731
    return [
        tf.ModelSaver(),
        tf.ScheduledHyperParamSetter("weight_decay", [(1, 0.5), (2, 0.1)]),
        tf.HyperParamSetterWithFunc("gain", lambda epoch, old: old * 0.9),
        tf.LRSchedulerCallback(lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)),
        tf.InferenceRunner(line_flow(), tf.ScalarStats("loss")),
        tf.LRSchedulerCallback(plateau, monitor_stat="validation_loss"),
    ]


@pytest.mark.parametrize("limits", [(3, 7, 7, 13), (5, 10, 13), (12, 4, 13)])
def test_a_run_that_is_given_more_steps_equals_one_that_always_had_them(limits, logdir):
    for limit in limits:
        trainer = by_steps(limit, *schedules(), kind=RESUMES)
    means = {s["global_step"]: s["loss"] for s in stats_in(logdir)}
    tf.logger.set_logger_dir("straight")
    assert_same_bits(trainer.model, by_steps(13, *schedules()).model)
    assert all(means[s["global_step"]] == s["loss"] for s in stats_in("straight"))


def test_an_epoch_that_goes_on_does_not_begin_again_and_hooks_at_its_end_are_named(logdir):
    def halve(self):
        self.trainer.optimizer.param_groups[0]["lr"] /= 2

    for limit in (3, 8):
        trainer = by_steps(limit, tf.ModelSaver(), on(before_epoch=halve), kind=RESUMES)
    assert "WARNING" not in (logdir / "log.log").read_text()
    assert_same_bits(trainer.model, by_steps(8, on(before_epoch=halve)).model)
    by_steps(9, tf.ModelSaver(), on(trigger=halve), kind=RESUMES)
    assert "will act again at the real one: On." in (logdir / "log.log").read_text()


def test_a_crash_in_the_last_triggers_is_made_up_for(logdir):
    with pytest.raises(Crash):
        by_steps(7, tf.ModelSaver(), crash_at(7, "trigger"), *schedules()[1:], kind=RESUMES)
    trainer = by_steps(7, tf.ModelSaver(), on(), *schedules()[1:], kind=RESUMES)
    assert [step for step, _ in trainer.monitors.get_history("validation_loss")] == [5, 7]


def test_a_periodic_callback_runs_at_the_last_step_and_a_periodic_saver_saves_it(logdir):
    seen = []
    last = tf.PeriodicCallback(on(trigger=lambda self: seen.append(self.global_step)), every_k_epochs=9)
    by_steps(7, last, tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=4))
    assert seen == [7] and checkpoints_in(logdir) == [4, 7]


@pytest.mark.parametrize(("limit", "validated"), [(7, [4, 7]), (8, [4, 8]), (10, [4, 8, 10])])
def test_a_periodic_validation_sees_the_last_step_and_changes_no_schedule_there(limit, validated, logdir, capsys):
    def callbacks():
        saver, *_, runner, plateau = schedules()
        return saver, tf.PeriodicTrigger(runner, every_k_steps=4), plateau, tf.MergeAllSummaries(3)

    trainer = by_steps(limit, *callbacks(), kind=RESUMES)
    assert [step for step, _ in trainer.monitors.get_history("validation_loss")] == validated
    assert re.search(r"Step 3: learning_rate 0.01, loss [\d.]+\n.*Step 4: validation_loss", capsys.readouterr().out)
    extended = by_steps(13, *callbacks(), kind=RESUMES)
    tf.logger.set_logger_dir("straight")
    assert_same_bits(extended.model, by_steps(13, *callbacks()).model)


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
@pytest.mark.parametrize("step_based", [False, True])
def test_timms_schedulers_give_the_rates_of_timms_own_loop_across_a_resume(step_based, logdir):
    from timm.scheduler import CosineLRScheduler, PlateauLRScheduler

    def make(optimizer):
        return CosineLRScheduler(
            optimizer, 15 if step_based else 3, warmup_t=1, warmup_lr_init=1e-3, t_in_epochs=not step_based
        )

    optimizer, wanted = Noisy().optimizer(), []
    scheduler = make(optimizer)
    for step in range(1, 16):
        wanted.append([optimizer.param_groups[0]["lr"]])
        scheduler.step_update(step) if step % 5 or step_based else scheduler.step(step // 5)
    rates = Fetch("learning_rate")
    for limit in (7, 15):
        by_steps(limit, tf.ModelSaver(), tf.LRSchedulerCallback(make, step_based), rates, kind=RESUMES)
    assert rates.seen == wanted
    with pytest.raises(ValueError, match="would never act"):
        train(tf.LRSchedulerCallback(make, not step_based))
    with pytest.raises(TypeError, match="cannot step and resume"):
        train(tf.LRSchedulerCallback(PlateauLRScheduler))


def test_one_bar_spans_the_run_and_a_resumed_one_starts_where_it_was(monkeypatch, logdir):
    by_steps(7, tf.ModelSaver(), kind=RESUMES)
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    by_steps(18, tf.ModelSaver(), kind=RESUMES)
    shown = terminal.getvalue()
    assert " 7/18 " in shown and " 18/18 " in shown and shown.count("\n") == 1


@pytest.mark.parametrize("value", [-1, 2.5, "ten"])
def test_a_wrong_limit_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="max_steps"):
        by_steps(value)


def plain_norms(towers, steps, clip):
    norms, model = [], seeded(Noisy)

    def note(self):
        norms.append(float(torch.nn.utils.get_total_norm([p.grad for p in self.parameters()])))

    model.__class__ = type("Noting", (Noisy,), {"before_update": note})
    plain_loop(model, batches(), towers, steps, seed=7, clip=clip)
    return norms


@EVERY_TRANSPORT
def test_the_norm_is_the_plain_loops_before_clipping(kind, devices, logdir):
    fetch, each_step = Fetch("grad_norm"), tf.MergeAllSummaries(1)
    trainer = by_steps(
        5, fetch, tf.GradientNormTracker(), each_step, clip_grad_norm=0.5, trainer=sync(2, devices, kind)
    )
    norms = plain_norms(2, 5, clip=0.5)
    assert min(norms) > 0.5
    np.testing.assert_allclose(np.ravel(fetch.seen), norms, rtol=1e-4)
    logged = [value for _, value in trainer.monitors.get_history("grad_norm")]
    np.testing.assert_allclose(logged, [*norms[:4], np.mean(norms)], rtol=1e-4)


@pytest.mark.parametrize(
    "kind",
    [tf.SyncMultiGPUTrainerSharded, tf.AsyncMultiGPUTrainer, tf.ParameterAveragingTrainer, tf.SharedGradientsTrainer],
)
def test_every_trainer_has_a_norm(kind):
    fetch = Fetch("grad_norm")
    trainer = by_steps(1, fetch, tf.GradientNormTracker(), trainer=sync(1, kind=kind))
    (norm,) = plain_norms(1, 1, clip=None)
    assert [fetch.seen[0][0], trainer.monitors.get_latest("grad_norm")] == pytest.approx([norm, norm], rel=1e-5)


def test_measuring_the_norm_changes_no_bit():
    assert_same_bits(by_steps(5, tf.GradientNormTracker()).model, by_steps(5).model)


def test_a_models_own_grad_norm_is_still_fetched_and_is_not_mixed_with_the_trackers():
    class Own(Line):
        def forward(self, x, y):
            return {**super().forward(x, y), "grad_norm": 3.0}

    train(fetch := Fetch("grad_norm"), model=Own(), dataflow=[line_data(4)])
    assert fetch.seen == [[3.0]]
    with pytest.raises(tf.TowerError, match="Rename that output"):
        train(tf.GradientNormTracker(), model=Own())


def test_a_long_table_of_parameters_is_summarised_by_module(capsys):
    model = Line()
    model.blocks = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(100))
    model.head = torch.nn.Linear(1, 1, bias=False)
    model.blocks[0].requires_grad_(False)
    train(model=model)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["blocks.*.*", "200", "600", "594"] in rows and ["total", "203", "605", "599"] in rows and len(rows) < 40
    layers = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(30)))
    assert ["29", "2", "6", "6"] in [line.split() for line in model_table(layers).splitlines()]
