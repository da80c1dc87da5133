"""A resumed run is the unbroken run."""

import collections
import functools
import queue
import random
import shutil

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import towerflow as tf
from tests.support.kit import (
    EVERY_TRANSPORT,
    ROOT,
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
from towerflow.dataflow import stream

slow = pytest.mark.slow
resume = functools.partial(train, kind=tf.AutoResumeTrainConfig)


def every_step():
    return tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=1)


def crashing(*callbacks, **fields):
    with pytest.raises(Crash):
        resume(*callbacks, **fields)


class Busy(tf.Callback):
    """Keeps state, resets it in both `before` hooks, draws random numbers, and changes the model."""

    def _before_train(self):
        self.recent = collections.deque(maxlen=3)
        with torch.no_grad():
            self.trainer.model.linear.bias += 0.1

    def _before_epoch(self):
        self.in_epoch = np.zeros(1, np.float32)
        self.trainer.model.gain *= 0.9
        self.trainer.monitors.put_scalar("at_start", random.random())

    def _before_run(self, ctx):
        return "loss"

    def _after_run(self, ctx, values):
        self.recent.append(np.float32(values.results))
        self.in_epoch += np.random.rand()

    def _trigger_step(self):
        if self.global_step % 3 == 0:
            self.trainer.monitors.put_scalar("recent", sum(self.recent) + torch.rand(()))

    def _trigger_epoch(self):
        model = self.trainer.model
        self.trainer.monitors.put_scalar("in_epoch", self.in_epoch[0] + np.random.rand())
        model.body[1].train(not model.body[1].training)
        model.body[0].requires_grad_(self.epoch_num != 1)

    def state_dict(self):
        return {"recent": self.recent, "in_epoch": self.in_epoch}

    def load_state_dict(self, state):
        self.recent, self.in_epoch = state["recent"], state["in_epoch"]


class Halve(tf.HyperParamSetter):
    def _get_value_to_set(self):
        return self.get_current_value() / 2


def busy_run(folder, saver_at=0, every=2, crash=None, crash_position=0, **fields):
    tf.logger.set_logger_dir(folder)
    validation = tf.DataParallelInferenceRunner(line_flow(7), tf.ScalarStats("loss"))
    callbacks = [Busy(), Halve("learning_rate"), validation, tf.MinSaver("validation_loss")]
    callbacks.insert(saver_at, tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=every, every_k_epochs=1))
    callbacks.insert(crash_position, crash or on())
    trainer = resume(*callbacks, **{"model": seeded(Noisy), "max_epoch": 3, "steps_per_epoch": 4, **fields})
    best = torch.load(f"{folder}/min-validation_loss.pt", weights_only=True)["model"]
    tensors = trainer.model.state_dict(), trainer.optimizer.state_dict()["state"], best
    return tensors, (stats_in(folder), trainer.monitors.get_history("recent"), trainer.model.gain)


@functools.cache
def unbroken_busy_run():
    return busy_run("unbroken")


@settings(max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(
    saver_at=st.integers(0, 4),
    every=st.integers(1, 5),
    crashes=st.lists(
        st.tuples(
            st.sampled_from(["trigger_step", "after_epoch", "trigger_epoch"]), st.integers(1, 12), st.integers(0, 5)
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_a_run_that_crashes_anywhere_ends_with_the_same_bits_and_stats(saver_at, every, crashes):
    shutil.rmtree("broken", ignore_errors=True)
    expected_tensors, expected_stats = unbroken_busy_run()
    for hook, step, position in sorted(crashes, key=lambda crash: crash[1]):
        step = step if hook == "trigger_step" else -(-step // 4) * 4
        try:
            tensors, stats = busy_run("broken", saver_at, every, crash_at(step, hook), position)
            break  # that moment had passed already
        except Crash:
            continue
    else:
        tensors, stats = busy_run("broken", saver_at, every)
    assert_same_bits(tensors, expected_tensors)
    assert stats == expected_stats


@slow
@EVERY_TRANSPORT
def test_resuming_on_each_transport(kind, devices):
    expected = busy_run("unbroken", trainer=sync(4, devices, kind))
    with pytest.raises(Crash):
        busy_run("broken", crash=crash_at(7), trainer=sync(4, devices, kind))
    tensors, stats = busy_run("broken", trainer=sync(4, devices, kind))
    assert_same_bits(tensors, expected[0])
    assert stats == expected[1]


@slow
def test_resuming_on_other_devices_reuses_the_seed_and_the_threads():
    expected = busy_run("unbroken", trainer=sync(4, 1))
    with pytest.raises(Crash):
        busy_run("broken", crash=crash_at(4, "trigger_epoch"), crash_position=1, trainer=sync(4, 2))
    trainer = tf.SyncMultiGPUTrainer(4, devices=["cpu"])
    tensors, stats = busy_run("broken", trainer=trainer, seed=123, model=Noisy())
    assert trainer.placement.threads == 1
    assert_same_bits(tensors, expected[0])
    assert stats == expected[1]


class Shuffling(tf.RNGDataFlow):
    def __iter__(self):
        x, y = line_data()
        for row in self.rng.permutation(40):
            yield [x[row], y[row] + np.float32(np.random.rand())]


class Carrying(tf.RNGDataFlow):
    def reset_state(self):
        super().reset_state()
        self.rows = list(zip(*line_data(), strict=True))

    def __iter__(self):
        self.rng.shuffle(self.rows)
        return iter(self.rows)


class Counting(tf.DataFlow):
    """It can only be resumed through its state: replaying it is an error."""

    def __init__(self):
        self.number, self.made = 0, []

    def __iter__(self):
        while True:
            self.number += 1
            self.made.append(self.number)
            yield [np.zeros(3), np.float32(self.number / 100)]

    def state_dict(self):
        return {"number": np.int64(self.number)}

    def load_state_dict(self, state):
        self.number = state["number"]


def samples():
    return tf.DataFromArrays(*line_data())


def loader(**keywords):
    return DataLoader(TensorDataset(*map(torch.tensor, line_data())), 3, shuffle=True, **keywords)


def sometimes(datapoint):
    return datapoint if random.random() < 0.8 else None


FLOWS = {
    "indexed": lambda: tf.BatchData(samples(), 3, remainder=True),
    "two data processes": lambda: tf.MultiProcessRunner(tf.BatchData(samples(), 3), 4, 2),
    "filtered": lambda: tf.BatchData(tf.MapData(samples(), sometimes), 3, remainder=True),
    "generator": lambda: tf.BatchData(Shuffling(), 3, remainder=True),
    "state_dict": lambda: tf.BatchData(Counting(), 3),
    "DataLoader": loader,
    "DataLoader with a generator": lambda: loader(generator=torch.Generator().manual_seed(1)),
    "in a thread": lambda: tf.QueueInput(tf.BatchData(tf.MapData(samples(), list), 3, remainder=True)),
    "in a process": lambda: tf.BatchData(tf.MultiProcessRunner(tf.MapData(samples(), lambda dp: dp), 9, 1), 3, True),
    "generator in a process": lambda: tf.MultiProcessRunner(tf.BatchData(Shuffling(), 3), 4, 1),
    "order carried over": lambda: tf.BatchData(Carrying(), 3),
}


def targets_seen(make_flow, stops):
    fetch, fields = Fetch("y"), {"steps_per_epoch": 10, "max_epoch": 3, "model": Line().requires_grad_(True)}
    for stop in stops:
        crashing(every_step(), fetch, crash_at(stop), dataflow=make_flow(), **fields)
    resume(every_step(), fetch, on(), dataflow=make_flow(), **fields)
    return [y.tolist() for (y,) in fetch.seen]


@pytest.mark.parametrize("whole_replay", [True, False], ids=["replay-all", "replay-pass"])
@pytest.mark.parametrize("name", [pytest.param(n, marks=slow) if "process" in n else n for n in FLOWS])
def test_every_kind_of_flow_continues_where_it_stopped(name, whole_replay, monkeypatch, capsys):
    if not whole_replay:
        monkeypatch.setattr(stream, "REPLAY_ALL_SECONDS", 0)
    tf.logger.set_logger_dir("unbroken")
    expected = targets_seen(FLOWS[name], [])
    tf.logger.set_logger_dir("broken")
    seen = targets_seen(FLOWS[name], [4, 7, 20])  # 7 is the end of a pass, and 20 of an epoch
    if name == "order carried over" and not whole_replay:
        assert "replaying it gave other datapoints" in capsys.readouterr().out and len(seen) == len(expected)
    else:
        assert seen == expected and "cannot continue exactly" not in capsys.readouterr().out


@slow
def test_the_next_epoch_has_the_same_order_with_any_number_of_data_processes(logdir):
    def epochs(processes, last):
        fetch = Fetch("y")
        resume(tf.ModelSaver(), fetch, dataflow=tf.MultiProcessRunner(line_flow(), 3, processes), max_epoch=last)
        return np.concatenate([y for (y,) in fetch.seen]).tolist()

    epochs(0, 2)
    shutil.copytree(logdir, "copy")
    third = epochs(0, 3)
    tf.logger.set_logger_dir("copy")
    (flow := line_flow()).seed(7)
    passes = [np.concatenate([y for _, y in flow]).tolist() for _ in range(3)]
    assert third == epochs(2, 3) == passes[2] != passes[0]


def test_a_flow_with_a_state_dict_is_not_replayed(logdir):
    resume(tf.ModelSaver(), dataflow=tf.BatchData(Counting(), 3), steps_per_epoch=2)
    resume(tf.ModelSaver(), dataflow=tf.BatchData(source := Counting(), 3), steps_per_epoch=2, max_epoch=2)
    assert source.made == list(range(13, 25))


def test_a_live_queue_is_not_consumed_by_resuming_and_the_log_says_so_once(logdir, capsys):
    items = queue.Queue()
    for _ in range(8):
        items.put(line_data(4))
    for last in (1, 2):
        resume(tf.ModelSaver(), dataflow=tf.DataFromQueue(items), steps_per_epoch=2, max_epoch=last)
        assert capsys.readouterr().out.count("cannot be rewound") == 1
    assert items.empty()


def test_replaying_gives_up_at_its_time_limit(logdir, capsys, monkeypatch):
    resume(tf.ModelSaver(), dataflow=loader())
    monkeypatch.setattr(stream, "REPLAY_LIMIT_SECONDS", -1)
    assert resume(tf.ModelSaver(), dataflow=loader(), max_epoch=2).global_step == 14
    assert "replaying it takes over" in capsys.readouterr().out


def test_seeking_reads_nothing_that_it_skips(logdir):
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            Counted.reads += 1
            return super().__getitem__(index)

    def flow():
        return tf.BatchData(tf.DataFromDataset(Counted(zip(*line_data(), strict=True))), 4)

    def jump(self):
        self.trainer.feed.steps = 1_000_000

    resume(on(after_epoch=jump), tf.ModelSaver(), dataflow=flow(), steps_per_epoch=1)
    Counted.reads = 0
    trainer = resume(on(), tf.ModelSaver(), dataflow=flow(), steps_per_epoch=1, max_epoch=2)
    assert (trainer.feed.steps, Counted.reads) == (1_000_001, 8)


def rates(*setters, **fields):
    seen = {}
    watch = on(before_run=lambda self, _: seen.update({self.epoch_num: self.trainer.optimizer.param_groups[0]["lr"]}))
    resume(tf.ModelSaver(), *setters, watch, steps_per_epoch=1, **fields)
    return seen


def decay_then_warm_up():
    return (
        tf.ScheduledHyperParamSetter("learning_rate", [(0, 0.01), (3, 0.004), (5, 0.0)]),
        tf.ScheduledHyperParamSetter("learning_rate", [(0, 0.01), (2, 0.04)], interp="linear"),
    )


def test_two_setters_on_one_parameter_stay_right_across_restarts(logdir):
    seen = {}
    for last in range(1, 8):
        seen |= rates(*decay_then_warm_up(), max_epoch=last)
    assert list(seen.values()) == pytest.approx([0.01, 0.025, 0.04, 0.004, 0.004, 0, 0])


@pytest.mark.parametrize(("first", "rate"), [(2, 0.025), (3, 0.04), (5, 0.004), (7, 0)])
def test_a_late_start_gets_the_value_that_was_written_last(first, rate, logdir):
    assert rates(*decay_then_warm_up(), starting_epoch=first, max_epoch=first) == {first: pytest.approx(rate)}


class Scores(tf.Callback):
    def __init__(self, *scores):
        self.scores = scores

    def _trigger(self):
        self.trainer.monitors.put_scalar("score", self.scores[self.epoch_num - 1])


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)])
def test_the_best_model_survives_a_restart(order, logdir):
    for last in (2, 3):
        callbacks = tf.ModelSaver(), Scores(0.5, 0.2, 0.4), tf.MinSaver("score")
        resume(*(callbacks[index] for index in order), max_epoch=last)
    best, second = (torch.load(logdir / name, weights_only=True) for name in ("min-score.pt", "model-10.pt"))
    assert best["global_step"] == 10
    assert_same_bits(best["model"], second["model"])


class Patience(tf.Callback):
    def _before_train(self):
        self.waited = 0

    def _trigger(self):
        self.waited += 1
        if self.waited > 3:
            raise tf.StopTraining

    def state_dict(self):
        return {"waited": self.waited}

    def load_state_dict(self, state):
        self.waited = state["waited"]


@pytest.mark.parametrize("direction", [1, -1])
def test_restarts_do_not_reset_patience(direction, logdir):
    ends = [resume(*[tf.ModelSaver(), Patience()][::direction], max_epoch=last).epoch_num for last in (2, 4, 6, 8)]
    assert ends == [2, 4, 4, 4]


def test_triggers_after_the_saver_take_effect_once_and_a_finished_run_does_nothing(logdir):
    fired = []
    before, after = (on(trigger=lambda self, n=name: fired.append((n, self.epoch_num))) for name in ("before", "after"))
    crashing(before, tf.ModelSaver(), crash_at(5, "trigger"), after, max_epoch=2)
    trained = resume(before, tf.ModelSaver(), on(), after, max_epoch=2).model
    assert fired == [("before", 1), ("after", 1), ("before", 2), ("after", 2)]
    files = {path: path.read_bytes() for path in logdir.iterdir() if path.name != "log.log"}
    again = resume(before, tf.ModelSaver(), on(), after, max_epoch=2)
    assert len(fired) == 4 and files == {path: path.read_bytes() for path in files}
    assert_same_bits(again.model, trained)
    assert again.global_step == 10 and len(again.monitors.get_history("loss")) == 2


def test_a_finished_run_with_a_periodic_saver_is_not_trained_again(logdir):
    for _ in range(2):
        resume(tf.PeriodicTrigger(tf.ModelSaver(), every_k_epochs=2), fetch := Fetch("y"), max_epoch=3)
    assert not fetch.seen and checkpoints_in(logdir) == [10, 15]


@pytest.mark.parametrize("direction", [1, -1])
def test_a_crash_in_validation_does_not_cost_the_epoch(direction, logdir):
    class Failing(tf.ScalarStats):
        def _on_fetches(self, results):
            raise Crash

    crashing(*[tf.ModelSaver(), tf.InferenceRunner(line_flow(), Failing("loss"))][::direction])
    resume(
        *[tf.ModelSaver(), tf.InferenceRunner(line_flow(), tf.ScalarStats("loss"))][::direction], fetch := Fetch("y")
    )
    assert not fetch.seen
    assert [sorted(record) for record in stats_in(logdir)] == [
        ["epoch_num", "global_step", "learning_rate", "loss", "validation_loss"]
    ]


def test_the_loss_scale_and_added_groups_are_restored():
    class Late(Line):
        def optimizer(self):
            return torch.optim.SGD([self.linear.weight], lr=np.float64(0.1), momentum=0.9)

    def add(self):
        if self.global_step == 1:
            self.trainer.optimizer.add_param_group({"params": self.trainer.model.linear.bias, "lr": 0.01})

    tf.logger.set_logger_dir("unbroken")
    expected = resume(on(trigger_step=add), every_step(), model=seeded(Late), precision="fp16", max_epoch=3)
    tf.logger.set_logger_dir("broken")
    crashing(on(trigger_step=add), every_step(), crash_at(8), model=seeded(Late), precision="fp16", max_epoch=3)
    resumed = resume(on(trigger_step=add), every_step(), model=seeded(Late), precision="fp16", max_epoch=3)
    assert (
        resumed.train_session.pool.worker.store.loss_scale
        == expected.train_session.pool.worker.store.loss_scale
        < 2**16
    )
    assert_same_bits(resumed.model, expected.model)


class Cached(tf.ModelDesc):
    """A convolution in channels_last, with buffers that grow, appear late, or are not persistent."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 2)
        self.register_buffer("grows", torch.zeros(0))
        self.register_buffer("late", None)
        self.register_buffer("hidden", torch.zeros(()), persistent=False)

    def forward(self, x, y):
        shift = self.grows.sum() + self.hidden + (0 if self.late is None else self.late)
        loss = (self.conv(x[:, :, None, None] * torch.arange(9.0).view(3, 3)) - shift).square().mean()
        self.grows, self.late, self.hidden = torch.cat([self.grows, y[:1]]), y.mean(), self.hidden + 0.1
        return loss

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def test_unusual_buffers_and_the_memory_format_are_restored(logdir):
    expected = train(model=seeded(Cached), max_epoch=2).model
    crashing(every_step(), crash_at(3), model=seeded(Cached), max_epoch=2)
    assert_same_bits(resume(every_step(), model=Cached(), max_epoch=2).model, expected)


class Wider(Line):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)


class WithAdam(Line):
    def optimizer(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"trainer": sync(4)}, "tower count was 2 and is now 4. Give the trainer 2 towers"),
        (lambda: {"dataflow": line_flow(8)}, "batch size was 4 and is now 8. Use the batch size 4"),
        (lambda: {"dataflow": line_flow(rows=80)}, "dataflow length was 10 and is now 20"),
        (lambda: {"split_batch": True}, "split_batch was False"),
        (lambda: {"model": Noisy()}, "model has changed .*body.0.weight is new"),
        (lambda: {"model": Wider()}, r"linear.weight was \(1, 3\) and is now \(2, 3\)"),
        (lambda: {"model": WithAdam()}, "optimizer was SGD and is now Adam"),
    ],
)
def test_a_changed_run_is_refused_and_nothing_is_lost(change, message, logdir):
    resume(tf.ModelSaver())
    files = {path: path.read_bytes() for path in logdir.iterdir() if path.name != "log.log"}
    with pytest.raises(tf.CheckpointError, match=f"{message}.*SmartInit"):
        resume(tf.ModelSaver(), max_epoch=2, **change())
    assert files == {path: path.read_bytes() for path in files}


@pytest.mark.parametrize("wrap", [list, tf.DataFromList, lambda batches: tf.MapData(tf.DataFromList(batches), list)])
def test_a_batch_size_that_only_the_datapoints_show_is_checked_too(wrap, logdir):
    resume(tf.ModelSaver(), dataflow=wrap([line_data(4)] * 10))
    with pytest.raises(tf.CheckpointError, match=r"batch size was 4 and is now 8.*SmartInit"):
        resume(tf.ModelSaver(), dataflow=wrap([line_data(8)] * 10), max_epoch=2)


def test_always_resume_false_lets_the_configs_own_start_win(logdir):
    weights = {"linear.bias": torch.tensor([9.0])}
    resume(tf.ModelSaver())
    assert resume(tf.ModelSaver(), session_init=tf.SmartInit(weights), max_epoch=2).starting_epoch == 2
    assert resume(tf.ModelSaver(), always_resume=False, session_init=tf.SmartInit(weights)).global_step == 5


def format_1_run(*more):
    """The run that wrote tests/data/format-1, which was stopped at step 7."""
    model = Line()
    model.load_state_dict({"linear.weight": torch.tensor([[0.5, 0.25, -1]]), "linear.bias": torch.tensor([0.125])})
    start = plain_loop(model, [], 2, 0, 7)[0]
    schedule = tf.ScheduledHyperParamSetter("gain", [(1, 0.5)])
    saver = tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=7)
    return start, resume(saver, schedule, Scores(2, 1, 3), tf.MinSaver("score"), *more, model=model, max_epoch=3)


def test_a_checkpoint_of_format_1_still_resumes():
    tf.logger.set_logger_dir(shutil.copytree(ROOT / "tests/data/format-1", "log"))
    start, trainer = format_1_run(fetch := Fetch("y"))
    (flow := line_flow()).seed(7)
    data = [datapoint for _ in range(3) for datapoint in flow]
    expected = plain_loop(start, data, 2, 15, 7, before_step=lambda s, m, _: setattr(m, "gain", 1 if s < 5 else 0.5))
    assert len(fetch.seen) == 8 and [record["score"] for record in stats_in("log")] == [2, 1, 3]
    assert_close(trainer.model, expected[0])
