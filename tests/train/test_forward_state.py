"""What `forward` keeps in attributes, metrics and untrained parameters, under every trainer."""

import collections
import dataclasses
import functools
import random
import sys
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import towerflow as tf
from tests.support.kit import (
    EVERY_TRANSPORT,
    TWO,
    Crash,
    Fetch,
    Line,
    assert_close,
    assert_same_bits,
    crash_at,
    line_flow,
    on,
    on_one_and_two_devices,
    run_script,
    seeded,
    sync,
    train,
)
from tests.support.plain_loop import plain_loop

DATA = list(line_flow(rows=48, shuffle=False))  # three steps of four towers
IN_ORDER = functools.partial(tf.AsyncMultiGPUTrainer, max_staleness=0)
TRAINERS = {
    "synchronous": tf.SyncMultiGPUTrainer,
    "replicated": tf.SyncMultiGPUTrainerReplicated,
    "averaging": functools.partial(tf.ParameterAveragingTrainer, averaging_frequency=2),
    "sharing": tf.SharedGradientsTrainer,
    "asynchronous": tf.AsyncMultiGPUTrainer,
}
Pair = collections.namedtuple("Pair", "total count")


@dataclasses.dataclass
class Meter:
    total: float = 0.0


@dataclasses.dataclass(slots=True)
class InSlots:
    total: float = 0.0


class Counts(Line):
    """Adds up a number from each of its tower's batches in every way, and returns all of the sums."""

    def __init__(self):
        super().__init__()
        self.number, self.tensor, self.through_data, self.array = 0.0, torch.zeros(1), torch.zeros(20_000), np.zeros(2)
        self.items, self.table, self.window = [], collections.defaultdict(float), collections.deque(maxlen=99)
        self.pair, self.meter, self.nested = Pair(torch.zeros(()), 0), Meter(), {"a": [torch.zeros(())]}
        self.viewed, self.rng, self.with_graph = torch.zeros(2), random.Random(0), 0
        self.in_slots, self.front, self.back = InSlots(), [], []
        self.view, self.hooked = self.viewed[:1], (hooked := [])
        self.linear.register_forward_hook(lambda module, inputs, output: hooked.append(float(inputs[0][0, 0])))

    def forward(self, x, y):
        outputs, own = super().forward(x, y), float(x[0, 0])
        self.number += own
        self.tensor += own
        self.through_data.data.add_(own)
        self.array += own
        self.items.append(own)
        self.table[len(self.items) % 2] += own
        self.window.append(torch.tensor(own))
        self.pair = Pair(self.pair.total + own, self.pair.count + 1)
        self.meter.total += own
        self.in_slots.total += own
        self.front, self.back = self.back, self.front
        self.front.append(own)
        self.items = list(self.items)  # after a change in place
        self.nested["a"][0].add_(own)
        self.view += own
        self.late = getattr(self, "late", Meter())
        self.late.total += own
        self.with_graph = float(torch.as_tensor(self.with_graph).detach()) + own + 0 * outputs["loss"]
        draws = random.Random(0)
        assert self.rng.random() == [draws.random() for _ in range(self.pair.count)][-1]
        if dist.is_initialized() and self.pair.count % 2:
            dist.barrier()
        sums = [self.number, self.tensor, self.through_data[-1], self.array[1], sum(self.items), sum(self.window)]
        sums += [sum(self.table.values()), self.pair.total, self.meter.total, self.nested["a"][0], self.viewed[0]]
        sums += [
            self.late.total,
            self.with_graph.detach(),
            sum(self.hooked),
            self.in_slots.total,
            sum(self.front + self.back),
        ]
        return {**outputs, "sums": torch.tensor([[own, *map(float, sums)]])}


def assert_each_tower_has_its_own_sums(seen, towers):
    """Each row has the batch's own number, and then every one of the model's sums."""
    rows = np.concatenate([results[0] for results in seen]).reshape(-1, towers, 17)
    np.testing.assert_allclose(rows[..., 1:], rows[..., :1].cumsum(0).repeat(16, 2), atol=1e-5)


def validation():
    return tf.DataParallelInferenceRunner(DATA[:3], tf.ScalarStats("loss"))


@on_one_and_two_devices
@pytest.mark.parametrize("kind", [*list(TRAINERS.values())[:4], IN_ORDER], ids=TRAINERS)
def test_each_tower_keeps_its_own_through_epochs_validation_and_a_resume(kind, devices, logdir):
    def run(devices, *more):
        callbacks = fetch, tf.PeriodicTrigger(validation(), 2), tf.PeriodicTrigger(tf.ModelSaver(), 4), *more
        fields = {"dataflow": DATA, "max_epoch": 3, "kind": tf.AutoResumeTrainConfig}
        return train(*callbacks, model=Counts(), trainer=sync(towers, devices, kind), **fields).model

    fetch, towers = Fetch("sums"), 2 if kind is IN_ORDER else 4
    with pytest.raises(Crash):
        run(devices, crash_at(5))
    del fetch.seen[4:]
    model = run(devices if kind in (IN_ORDER, tf.SyncMultiGPUTrainer) else 1)
    assert_each_tower_has_its_own_sums(fetch.seen, towers)
    assert model.items == [float(x[0, 0]) for x, _ in DATA[::towers]] * 3 and type(model.pair) is Pair


def test_one_tower_keeps_all_of_it_across_a_resume_in_the_same_process(logdir):
    fetch, model, fields = Fetch("sums"), Counts(), {"dataflow": DATA, "kind": tf.AutoResumeTrainConfig, "max_epoch": 2}
    with pytest.raises(Crash):
        train(fetch, tf.ModelSaver(), validation(), crash_at(15), model=model, trainer=sync(1), **fields)
    del fetch.seen[12:]
    train(fetch, tf.ModelSaver(), validation(), model=model, trainer=sync(1), **fields)
    assert_each_tower_has_its_own_sums(fetch.seen, 1)


class Tally(Line):
    def __init__(self):
        super().__init__()
        self.count, self.tensor, self.items = 0, torch.zeros(1), [0]

    def forward(self, x, y):
        """The first tower never changes the count."""
        self.count += int(dist.get_rank() > 0)
        self.tensor += 1 + dist.get_rank()
        self.items.append(dist.get_rank())
        return {**super().forward(x, y), "state": torch.tensor([[self.count, self.tensor, sum(self.items)]])}


ASSIGNMENTS = {
    "the value that the first tower has": (lambda model: setattr(model, "count", 0), 0, 0),
    "another value": (lambda model: setattr(model, "count", 10), 0, 10),
    "a new tensor": (lambda model: setattr(model, "tensor", torch.full([1], 10.0)), 1, 10),
    "a write to a tensor": (lambda model: model.tensor.fill_(10), 1, 10),
    "a write through data": (lambda model: model.tensor.data.fill_(10), 1, 10),
    "a change to a list": (lambda model: model.items.append(10), 2, 10),
}


@pytest.mark.parametrize("name", ASSIGNMENTS)
@pytest.mark.parametrize(
    ("hook", "devices"), [("trigger_step", 1), ("trigger_epoch", 1), pytest.param("both", 2, marks=TWO.marks)]
)
def test_callbacks_see_the_first_towers_and_what_they_assign_reaches_all(name, hook, devices):
    def assign(self):
        model = self.trainer.model
        if self.global_step == 3:
            assert (model.count, model.tensor.item(), model.items) == (0, 3, [0] * 4)
            change(model)

    change, column, value = ASSIGNMENTS[name]
    for each in ("trigger_step", "trigger_epoch") if hook == "both" else [hook]:
        fetch = Fetch("state")
        train(fetch, on(**{each: assign}), model=Tally(), trainer=sync(4, devices), dataflow=DATA, max_epoch=2)
        growth = np.array([[rank > 0, rank + 1, rank] for rank in range(4)])
        expected = 6 * growth
        expected[:, column] = value + 3 * growth[:, column]
        np.testing.assert_array_equal(fetch.seen[-1][0], expected)


@EVERY_TRANSPORT
def test_what_a_step_hook_or_before_update_assigns_is_not_taken_for_a_towers_own(kind, devices):
    class Annealed(Line):
        def __init__(self):
            super().__init__()
            self.settings, self.updates = types.SimpleNamespace(steps=0), 0

        def forward(self, x, y):
            return {**super().forward(x, y), "state": torch.tensor([[self.gain, self.settings.steps, self.updates]])}

        def before_update(self):
            self.updates += 1

    def assign(self):
        self.trainer.model.gain, self.trainer.model.settings.steps = 1 / (1 + self.global_step), self.global_step

    train(
        fetch := Fetch("state"),
        on(trigger_step=assign),
        model=Annealed(),
        trainer=sync(4, devices, kind),
        dataflow=DATA,
    )
    np.testing.assert_allclose(
        [own for (own,) in fetch.seen], [[[1 / (1 + step), step, step]] * 4 for step in range(3)]
    )


@on_one_and_two_devices
def test_validation_sees_the_first_towers_values_and_keeps_what_only_it_changes(devices):
    class Validated(Line):
        def __init__(self):
            super().__init__()
            self.last, self.validated = 0.0, []

        def forward(self, x, y):
            if self.training:
                self.last = float(y[0])
            else:
                self.validated.append(1)
            return {**super().forward(x, y), "last": torch.tensor(self.last)}

    runner = tf.DataParallelInferenceRunner(DATA[:4], tf.ScalarStats("last"))
    clear = on(before_epoch=lambda self: self.trainer.model.validated.clear())
    trainer = train(clear, runner, model=Validated(), trainer=sync(4, devices), dataflow=DATA, max_epoch=2)
    assert trainer.monitors.get_latest("validation_last") == pytest.approx(DATA[8][1][0])
    assert len(trainer.model.validated) == 4 // devices


def test_a_resumed_run_names_what_a_checkpoint_could_not_hold(logdir, capsys):
    class Sampler(Line):
        def forward(self, x, y):
            self.prior = torch.distributions.Normal(y.mean(), 1)
            return super().forward(x, y)

    for epochs in (1, 2):
        train(tf.ModelSaver(), model=Sampler(), kind=tf.AutoResumeTrainConfig, max_epoch=epochs)
    assert "cannot hold what forward had put into prior" in capsys.readouterr().out


SETTINGS = types.SimpleNamespace(scale=1.0, weights=torch.ones(1))
OFFSET = 0.0


class Configured(Line):
    SHIFT = 0.0

    def forward(self, x, y):
        state = torch.tensor([[OFFSET, SETTINGS.scale, SETTINGS.weights, self.SHIFT]])
        return {**super().forward(x, y), "state": state}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [tf.SyncMultiGPUTrainer, tf.ParameterAveragingTrainer, IN_ORDER])
def test_a_global_that_a_callback_changes_reaches_the_workers_at_the_next_step(kind, monkeypatch):
    def change(self):
        monkeypatch.setattr(sys.modules[__name__], "OFFSET", self.global_step)
        SETTINGS.scale = Configured.SHIFT = self.global_step
        SETTINGS.weights.fill_(self.global_step)

    fetch = Fetch("state")
    train(
        fetch, on(before_train=change, trigger_step=change), model=Configured(), trainer=sync(2, 2, kind), max_epoch=2
    )
    np.testing.assert_array_equal([own for (own,) in fetch.seen], np.arange(10)[:, None, None] * np.ones((2, 4)))


@pytest.mark.slow
def test_so_do_a_scripts_own_globals_and_a_closures_variables():
    run_script("""
        from tests.support.kit import *

        TEMPERATURE, schedule = 0, {"weight": 0}

        def make():
            margin = 0

            class Model(Line):
                def forward(self, x, y):
                    state = torch.tensor([[TEMPERATURE, schedule["weight"], margin]])
                    return {**super().forward(x, y), "state": state}

            def change(self):
                global TEMPERATURE
                nonlocal margin
                TEMPERATURE = schedule["weight"] = margin = self.epoch_num

            return Model(), on(before_epoch=change)

        (model, change), fetch = make(), Fetch("state")
        train(fetch, change, model=model, trainer=sync(2, 2), steps_per_epoch=1, max_epoch=3)
        assert [own.tolist() for (own,) in fetch.seen] == [[[epoch] * 3] * 2 for epoch in (1, 2, 3)], fetch.seen
    """)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (tf.ParameterAveragingTrainer, "averaging_frequency", 2),
        (tf.SyncMultiGPUTrainerReplicated, "average", False),
        (tf.AsyncMultiGPUTrainer, "scale_gradient", False),
    ],
)
def test_a_trainers_setting_that_a_callback_changed_holds_after_a_resume(kind, name, value, logdir, capsys):
    def run(*more, **fields):
        change = on(trigger_step=lambda self: self.global_step == 2 and setattr(self.trainer, name, value))
        return train(change, *more, trainer=sync(2, 1, kind), max_epoch=2, **fields).model

    expected = run()
    with pytest.raises(Crash):
        run(tf.ModelSaver(), crash_at(7), kind=tf.AutoResumeTrainConfig)
    assert_same_bits(run(tf.ModelSaver(), kind=tf.AutoResumeTrainConfig), expected)
    assert "will differ" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_hugging_face_model_that_hooks_itself_once_returns_its_hidden_states(logdir):
    import transformers

    def loss(net, x, y):
        states = net(inputs_embeds=x[:, None], output_hidden_states=True).hidden_states
        assert len(states) == 3
        return F.mse_loss(states[-2][:, 0, 0], y)

    def make():
        sizes = {"hidden_size": 3, "num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 4}
        config = transformers.BertConfig(vocab_size=4, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
        return tf.ModelDesc.wrap(seeded(transformers.BertModel, config), loss, lambda ps: torch.optim.SGD(ps, 0.01))

    for epochs, devices in ((1, 1), (3, 2)):
        fields = {"trainer": sync(4, devices), "dataflow": DATA, "kind": tf.AutoResumeTrainConfig, "max_epoch": epochs}
        model = train(validation(), tf.ModelSaver(), model=make(), **fields).model
    assert_close(model, plain_loop(make(), DATA, 4, 9, 7)[0], 1e-4)


def test_a_predictor_leaves_the_towers_state_alone():
    fetch = Fetch("sums")
    ask = on(trigger_step=lambda self: self.trainer.get_predictor(["x", "y"], ["loss"])(*DATA[0]))
    train(fetch, ask, model=Counts(), trainer=sync(4), dataflow=DATA)
    assert_each_tower_has_its_own_sums(fetch.seen, 4)


def test_a_callback_that_sets_one_field_of_a_dict_leaves_the_towers_their_others():
    class Recorded(Line):
        def __init__(self):
            super().__init__()
            self.state = {"scale": 0, "total": 0}

        def forward(self, x, y):
            self.state["total"] += dist.get_rank()
            return {**super().forward(x, y), "state": torch.tensor([[*self.state.values()]])}

    change = on(trigger_step=lambda self: self.trainer.model.state.update(scale=self.global_step))
    train(fetch := Fetch("state"), change, model=Recorded(), trainer=sync(4), dataflow=DATA)
    assert fetch.seen[-1][0].tolist() == [[2, 3 * rank] for rank in range(4)]


def test_a_write_to_a_large_array_that_begins_late_is_reported_at_the_epochs_end(capsys):
    class Bank(Line):
        def __init__(self):
            super().__init__()
            self.bank, self.steps = np.zeros(10_000), 0

        def forward(self, x, y):
            self.steps += 1
            self.bank[0] += self.steps > 2
            return super().forward(x, y)

    train(model=Bank())
    assert "bank changed during the last steps" in capsys.readouterr().out


@pytest.mark.parametrize("has_alias", [False, True])
def test_a_long_list_or_a_large_array_becomes_an_object_of_each_towers_unless_it_has_an_alias(has_alias, logdir):
    class Long(Line):
        def __init__(self):
            super().__init__()
            self.history, self.bank = [0] * 998, np.zeros(10_000)
            self.aliases = (self.history.append, self.bank[:1]) if has_alias else None

        def forward(self, x, y):
            append, bank = self.aliases or (self.history.append, self.bank)
            append(dist.get_rank())
            bank[0] += dist.get_rank()
            state = [[sum(self.history), self.bank[0], id(self.history), id(self.bank)]]
            return {**super().forward(x, y), "state": torch.tensor(state, dtype=torch.float64)}

    fetch, fields = Fetch("state"), {"dataflow": DATA, "kind": tf.AutoResumeTrainConfig}
    for epochs in (2, 3):
        train(fetch, tf.ModelSaver(), model=Long(), trainer=sync(4), max_epoch=epochs, **fields)
    for step, (state,) in enumerate(fetch.seen, 1):
        assert state[:, :2].tolist() == [[step * rank] * 2 for rank in range(4)]
    assert [len(set(column)) for column in fetch.seen[5][0][:, 2:].T] == [1 if has_alias else 4] * 2
