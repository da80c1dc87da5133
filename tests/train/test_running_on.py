"""Workers take step after step without answering the chief, which nothing but the speed may show."""

import collections
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch

import towerflow as tf
from tests.support.kit import (
    OWNERS_ON_GLOO,
    Fetch,
    Line,
    Noisy,
    assert_close,
    assert_same_bits,
    checkpoints_in,
    line_data,
    on,
    seeded,
    sync,
    train,
)
from tests.support.plain_loop import plain_loop
from towerflow.comm.tree import parents_in_tree
from towerflow.processes.channel import Channel

slow = pytest.mark.slow
KINDS = [tf.SyncMultiGPUTrainer, tf.SyncMultiGPUTrainerReplicated, OWNERS_ON_GLOO]
STEPS = 130  # more than the devices keep their scalars for


def test_the_tree_is_shallow_and_its_subtrees_are_runs_of_ranks():
    for size in (*range(1, 40), 1024):
        parents = parents_in_tree(size)
        children = collections.defaultdict(list)
        for child, parent in parents.items():
            children[parent].append(child)

        def walk(rank, depth, children=children):
            return [(rank, depth), *(each for child in children[rank] for each in walk(child, depth + 1))]

        ranks, depths = zip(*walk(0, 0), strict=True)
        assert ranks == tuple(range(size)) and max(depths) < size.bit_length()
        assert max(map(len, children.values())) <= 2


@pytest.fixture
def traffic(monkeypatch):
    """Counts the messages that the chief sends and receives in an epoch's steps, by whether they are pickled."""
    counts, send, receive = collections.Counter(), Channel.send_parcel, Channel.receive_parcel

    def count(parcel):
        counts["plain" if isinstance(parcel, bytes) else "pickled"] += 1
        return parcel

    monkeypatch.setattr(Channel, "send_parcel", lambda self, parcel: send(self, count(parcel)))
    monkeypatch.setattr(Channel, "receive_parcel", lambda *given: count(receive(*given)))
    seen = collections.Counter()
    return seen, on(before_epoch=lambda self: counts.clear(), after_epoch=lambda self: seen.update(counts))


class Spare(Line):
    """Has a parameter that no tower uses, and one that only some use."""

    def __init__(self):
        super().__init__()
        self.never, self.sometimes = (torch.nn.Parameter(torch.ones(())) for _ in range(2))

    def forward(self, x, y):
        return super().forward(x * self.sometimes if x[0, 0] > 0.8 else x, y)

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9, weight_decay=0.01)


@slow
@pytest.mark.parametrize("kind", KINDS[:2])
def test_five_devices_equal_a_plain_loop_and_the_chief_talks_to_two_of_them_without_pickles(kind, traffic):
    (counts, counter), model, steps = traffic, seeded(Spare), 300
    x, y = line_data(77)
    batches = [[x[start : start + 1 + start % 5], y[start : start + 1 + start % 5]] for start in range(0, 77, 3)]
    expected, _, losses = plain_loop(model, batches, 6, steps, 7)
    fields = {"dataflow": tf.DataFromList(batches, shuffle=False), "steps_per_epoch": steps}
    trainer = train(counter, model=model, trainer=sync(6, 5, kind), **fields)
    assert_close(model, expected)
    weights, values = np.array(losses).reshape(-1, 2).T
    assert trainer.monitors.get_latest("loss") == pytest.approx(np.average(values, weights=weights), rel=1e-4)
    assert counts["pickled"] < steps / 3 and counts["plain"] < 2 * 7 * steps


def logged(trainer):
    return {name: trainer.monitors.get_history(name) for name in trainer.monitors.state_dict()}


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_schedules_averages_and_triggers_give_what_they_give_when_every_step_is_answered(kind):
    def run(*more):
        means, ema = [], tf.WeightEMA(0.9)
        callbacks = (
            tf.LRSchedulerCallback(lambda own: torch.optim.lr_scheduler.OneCycleLR(own, 0.02, STEPS + 1), True),
            tf.ScheduledHyperParamSetter("gain", [(10, 1.0), (30, 2.0)], "linear", step_based=True),
            tf.PeriodicTrigger(on(trigger=lambda self: means.append(self.trainer.means.current())), every_k_steps=47),
            tf.PeriodicCallback(tf.GradientNormTracker(), every_k_steps=9),
            tf.PeriodicCallback(tf.ProgressBar(["loss"]), every_k_steps=31),
            tf.MovingAverageSummary(),
            tf.MergeAllSummaries(53),
        )
        trainer = train(*callbacks, ema, *more, model=seeded(Noisy), trainer=sync(3, 2, kind), steps_per_epoch=STEPS)
        return trainer.state_dict()["model"], ema.average, means, logged(trainer)

    ahead, answered = run(), run(Fetch("loss"))
    assert_same_bits(ahead[:2], answered[:2])
    assert ahead[2:] == answered[2:] and len(ahead[2]) == 2


@slow
@pytest.mark.parametrize("way", ["hook", "listener", "scheduler"])
def test_a_users_code_between_steps_sees_every_steps_scalars(way):
    trainer, held, rows = sync(2, 2), [], []

    def look(*_):
        rows.append(held[0].sums.get("loss", [0, 0])[1])
        return 1

    callback = {
        "hook": on(after_run=lambda *_: look()),
        "listener": on(setup_graph=lambda self: trainer.scalar_listeners.append(look)),
        "scheduler": tf.LRSchedulerCallback(lambda own: torch.optim.lr_scheduler.LambdaLR(own, look), step_based=True),
    }[way]
    train(on(setup_graph=lambda self: held.append(trainer.means)), callback, trainer=trainer)
    assert [count for count in rows if count] == [8, 16, 24, 32, 40]


@slow
def test_looking_at_the_means_does_not_use_up_a_broadcast():
    def shrink(self):
        self.trainer.broadcast()
        self.trainer.means.current()
        self.trainer.model.linear.weight.data.mul_(0.9)

    one, two = (train(on(trigger_step=shrink), trainer=sync(2, count, KINDS[1])).model for count in (1, 2))
    assert_close(one, two)


@slow
def test_a_thread_that_watches_the_scalars_does_not_disturb_the_run():
    trainer, over, looks = sync(2, 2), threading.Event(), []

    def watch():
        while not over.wait(0.001):
            trainer.read_scalars()
            looks.append(len(trainer.means.sums))

    thread = threading.Thread(target=watch)
    watching = on(before_train=lambda self: thread.start(), after_train=lambda self: over.set())
    train(watching, trainer=trainer, steps_per_epoch=STEPS)
    thread.join()
    assert looks and logged(trainer) == logged(train(steps_per_epoch=STEPS))


class Strikes(Line):
    """Does something in the datapoint that is marked."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, x, y, is_marked):
        return super().forward(x, y)["loss"] * (self.action() or 1 if is_marked[0] else 1)


def strike_in_last_tower(action, trainer, *callbacks, step=7, **fields):
    marked = step * trainer.towers - 1
    data = tf.DataFromList([[*line_data(4), [n == marked]] for n in range(50 * trainer.towers)], shuffle=False)
    return train(*callbacks, model=Strikes(action), dataflow=data, trainer=trainer, **fields)


@slow
def test_a_signal_stops_the_run_after_the_step_under_way(logdir):
    chief = os.getpid()
    with pytest.raises(SystemExit):
        strike_in_last_tower(lambda: os.kill(chief, signal.SIGTERM), sync(2, 2), tf.ModelSaver())
    assert checkpoints_in(logdir) == [7]


@slow
@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: float("nan"), "'loss' is nan in tower 4 at step 7"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "Device 4 .* SIGKILL while running tower 4 at step 7"),
        (lambda: time.sleep(60), r"timeout\.\nDevice 4 .* is stuck while running tower 4 at step 7"),
    ],
    ids=["nan", "death", "hang"],
)
def test_a_fault_on_a_device_that_is_not_the_chiefs_neighbour_ends_the_run_in_its_step(action, message):
    trainer = sync(5, 5, timeout=3)
    assert parents_in_tree(5)[4] != 0
    with pytest.raises(tf.TowerError, match=message):
        strike_in_last_tower(action, trainer)
    assert trainer.global_step == 6
