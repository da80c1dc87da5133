import collections
import copy
import functools
import threading

import numpy as np
import pytest
import torch
from torch import nn

import towerflow as tf
from tests.support.kit import EVERY_TRANSPORT, Line, Noisy, assert_same_bits, line_data, on, seeded, sync, train

X, Y = line_data(6)


def plain_prediction(model):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(torch.tensor(X), torch.tensor(Y))["prediction"].numpy()


class Asker(tf.Callback):
    """Asks from the training thread and from another, and notes what plain torch gives."""

    def _setup_graph(self):
        self.predictor, self.answers = self.trainer.get_predictor(["x", "y"], ["prediction"]), []

    def _trigger_step(self):
        thread = threading.Thread(target=lambda: self.answers.append(self.predictor(X, Y)))
        thread.start()
        thread.join()
        self.answers[-1] += [*self.predictor(X, Y), plain_prediction(self.trainer.model)]

    _before_train = _trigger = _trigger_step


@EVERY_TRANSPORT
def test_live_predictions_follow_the_weights_in_eval_mode_and_leave_the_run_alone(kind, devices):
    def edit():
        return on(trigger=lambda self: self.trainer.model.linear.bias.data.add_(1))

    fields = {"session_init": tf.SmartInit({"linear.bias": [3.0]}), "max_epoch": 2}
    trainer = train(edit(), asker := Asker(), model=seeded(Noisy), trainer=sync(2, devices, kind), **fields)
    assert len(asker.answers) == 13
    for from_thread, from_hook, expected in asker.answers:
        np.testing.assert_allclose([from_thread, from_hook], [expected, expected], 1e-5, 1e-6)
    assert_same_bits(trainer.model, train(edit(), model=seeded(Noisy), **fields).model)
    np.testing.assert_allclose(asker.predictor(X, Y)[0], plain_prediction(trainer.model), 1e-5, 1e-6)


class Counters(tf.ModelDesc):
    """Every step raises every weight by one."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(20000) for _ in range(8))

    def forward(self, x):
        weights = torch.cat(list(self.parts))
        return {"loss": -weights.sum(), "range": torch.stack(weights.aminmax()), "training": self.training}

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=1)


@EVERY_TRANSPORT
def test_threads_never_see_half_an_update(kind, devices):
    class Watcher(tf.StoppableThread, tf.Callback):
        def _setup_graph(self):
            self.predictor, self.seen = self.trainer.get_predictor("x", ["range", "training"]), []

        def run(self):
            while not self.stopped():
                self.seen.append(self.predictor(X))

    watchers = [Watcher(), Watcher()]
    fields = {"model": Counters(), "dataflow": [[X]], "steps_per_epoch": 60}
    train(*watchers, tf.StartProcOrThread(watchers), trainer=sync(2, devices, kind), **fields)
    for watcher in watchers:
        ranges = np.array([seen[0] for seen in watcher.seen])
        assert (ranges[:, 0] == ranges[:, 1]).all() and (np.diff(ranges[:, 0]) >= 0).all()
        assert len(set(ranges[:, 0])) > 1 and not any(seen[1] for seen in watcher.seen)


class Tangled(tf.ModelDesc):
    def __init__(self):
        super().__init__()
        self.lstm, self.drop = nn.LSTM(3, 3), nn.Dropout()
        self.first, self.last = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), nn.Linear(3, 3)
        self.steps, self.finish, self.lock = [self.first, self.drop], self._finish, threading.Lock()

    def _finish(self, x):
        return self.drop(self.last(x))

    def forward(self, x, label):
        for step in self.steps:
            x = step(x)
        out = self.finish(self.lstm(x)[0])
        return {"out": out} if label is None else {"loss": (out - label).square().mean()}


def test_an_offline_predictor_loads_into_its_own_copy_of_any_model():
    trained, fresh = Tangled().eval(), Tangled()
    before = copy.deepcopy(fresh.state_dict())
    torch.save(trained.state_dict(), "weights.pt")
    config = tf.PredictConfig(fresh, None, None, ["x"], ["out", "x"], session_init=tf.SmartInit("weights.pt"))
    out, x = tf.OfflinePredictor(config)(X.astype(np.float64))
    np.testing.assert_allclose(
        out, trained(torch.tensor(X), None)["out"].detach(), atol=1e-3 if torch.cuda.is_available() else 1e-6
    )
    assert_same_bits(fresh, before)
    assert fresh.training and (x == X).all()


def test_wrapped_modules_default_names_and_returned_inputs():
    net = nn.Linear(3, 1)
    for loss, names in ((lambda net, x, y=None: {"out": net(x)}, None), (lambda net, *a: {"out": net(a[0])}, "a[0]")):
        model = tf.ModelDesc.wrap(net, loss, torch.optim.SGD)
        config = tf.PredictConfig(model, input_names=names, output_names="out", return_input=True)
        inputs, (out,) = tf.OfflinePredictor(config)(X)
        assert inputs[0] is X
        np.testing.assert_allclose(out, net(torch.tensor(X)).detach(), 1e-5)


@pytest.mark.parametrize(
    ("inputs", "outputs", "arrays", "message"),
    [
        (["xx"], ["prediction"], [X], "no input 'xx'. Did you mean 'x'"),
        (["x", "y"], ["predictions"], [X, Y], "Did you mean 'prediction'"),
        (["x", "y"], ["prediction"], [X], "an argument for each of"),
        (["x"], ["prediction"], [X], "Return early `if y is None`"),
        (["x"], None, [X], "output_names must be"),
    ],
)
def test_mistakes_name_their_fix(inputs, outputs, arrays, message):
    with pytest.raises((ValueError, LookupError, TypeError, RuntimeError), match=message):
        tf.OfflinePredictor(tf.PredictConfig(Line(), input_names=inputs, output_names=outputs))(*arrays)


def test_waiting_tasks_are_batched_and_each_gets_its_own_row_or_error():
    sizes, called = [], []

    def predict(x, scale):
        sizes.append(len(x))
        if (scale < 0).any():
            raise ValueError("negative")
        return [x * scale[:, None], [{"sum": row.sum()} for row in x]]

    batcher, row = tf.MultiThreadAsyncPredictor([predict], batch_size=4), np.zeros(2)
    futures = [batcher.put_task([np.add(row, 1, out=row), 10], called.append) for _ in range(6)]
    futures[1].cancel()
    batcher.start()
    for number in (0, 2, 3, 4, 5):
        scaled, extra = futures[number].result(10)
        assert scaled.tolist() == [10 * (number + 1)] * 2 and extra == {"sum": 2 * (number + 1)}
    batcher.stop()
    assert sizes == [3, 2] and set(called) == set(futures) and batcher.put_task([row, 1]).cancelled()
    batcher = tf.MultiThreadAsyncPredictor([predict] * 2)
    short, bad, long = (batcher.put_task([np.ones(size), scale]) for size, scale in ((2, 1), (2, -1), (3, 2)))
    batcher.start()
    assert short.result(10)[0].tolist() == [1, 1] and long.result(10)[0].tolist() == [2, 2, 2]
    assert str(bad.exception(10)) == "negative"
    batcher.stop()
    assert not any(thread.is_alive() for thread in batcher.threads)


class Indirect(tf.ModelDesc):
    """Reaches its layer in one of several ways, and registers a hook when it first runs, as transformers does."""

    def __init__(self, way):
        super().__init__()
        self.layer, self.kept = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), collections.OrderedDict()
        self.layer.register_forward_hook(self._keep)
        self.body = {
            "partial": lambda: functools.partial(Indirect._body, self),
            "closure": lambda: lambda x: self.layer(x),
            "compiled": lambda: torch.compile(self._body, backend="eager"),
        }[way]()

    def _body(self, x):
        return self.layer(x)

    def _keep(self, module, inputs, output):
        self.kept["out"] = output

    def forward(self, x):
        self.layer[0].register_forward_hook(lambda *_: None)
        return {"out": self.body(x), "kept": self.kept["out"]}


@pytest.mark.parametrize("way", ["partial", "closure", "compiled"])
def test_a_copy_never_runs_or_changes_the_original(way):
    trained, fresh = Indirect(way).eval(), Indirect(way)
    config = tf.PredictConfig(
        fresh, output_names=["out", "kept"], session_init=tf.SmartInit(trained.state_dict()), device="cpu"
    )
    expected = trained.layer(torch.tensor(X)).detach()
    np.testing.assert_allclose(tf.OfflinePredictor(config)(X), [expected, expected], atol=1e-6)
    assert not fresh.kept and not fresh.layer[0]._forward_hooks and fresh.layer[1].num_batches_tracked == 0


def test_a_traced_module_keeps_its_training_graph():
    from torchvision.models.feature_extraction import create_feature_extractor

    class Dropping(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x, 1.0, self.training)

    net = create_feature_extractor(nn.Sequential(Dropping(), nn.Linear(3, 1, bias=False)), {"1": "out"})
    model = tf.ModelDesc.wrap(net, lambda net, x: net(x), torch.optim.SGD)
    assert tf.OfflinePredictor(tf.PredictConfig(model, output_names="out"))(X)[0].all()
    assert not net(torch.tensor(X))["out"].any()
