"""`trainer.evaluate` and `trainer.predict`."""

import copy
import dataclasses
import io
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import towerflow as tf
from tests.support.kit import Line, Noisy, assert_same_bits, line_data, line_flow, on, seeded, sync, train

ROWS = 10_007


class Untrainable(Noisy):
    optimizer = tf.ModelDesc.optimizer


def plain(model, rows=ROWS, batch=64):
    model, (x, y) = copy.deepcopy(model).eval(), map(torch.tensor, line_data(rows))
    with torch.no_grad():
        parts = zip(x.split(batch), y.split(batch), strict=True)
        return torch.cat([model(a.clone(), b.clone())["prediction"] for a, b in parts]).numpy()


@pytest.mark.parametrize("devices", [1, *(pytest.param(count, marks=pytest.mark.slow) for count in (2, 3))])
def test_every_row_comes_in_order_with_the_plain_loops_bits(devices):
    model = seeded(Untrainable)
    made = sync(3, devices).predict(model, line_flow(64, ROWS, shuffle=False), ["prediction", "y"])
    assert np.array_equal(made["prediction"], plain(model)) and np.array_equal(made["y"], line_data(ROWS)[1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [tf.SyncMultiGPUTrainerSharded, tf.AsyncMultiGPUTrainer])
def test_a_loader_is_evaluated_on_two_devices_of_any_trainer(kind):
    model, (x, y) = seeded(Untrainable), line_data(101)
    before = copy.deepcopy(model)
    loader = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), 8)
    stats = sync(2, 2, kind).evaluate(model, loader, [tf.ScalarStats("loss")])
    assert stats == {"validation_loss": pytest.approx(np.mean((plain(before, 101) - y) ** 2), rel=1e-5)}
    assert_same_bits(model, before)


def test_nothing_else_is_touched(logdir, capsys):
    trainer = train(tf.ModelSaver(), model=seeded(Noisy))
    tf.logger.set_logger_dir(logdir, action="d")
    model, files = trainer.model, sorted(logdir.iterdir())
    model.body[1].eval()
    state, modes, random = (
        copy.deepcopy(trainer.state_dict()),
        [m.training for m in model.modules()],
        torch.get_rng_state(),
    )
    model.linear.bias.grad = gradient = torch.ones(1)
    capsys.readouterr()
    trainer.evaluate(model, line_flow(), tf.ScalarStats("loss"))
    assert [m.training for m in model.modules()] == modes and torch.equal(random, torch.get_rng_state())
    assert_same_bits(trainer.state_dict()["model"], state["model"])
    assert model.linear.bias.grad is gradient
    assert trainer.global_step == 5 and trainer.optimizer.state and sorted(logdir.iterdir()) == files
    assert "poch" not in (out := capsys.readouterr().out) and "Training has" not in out


def test_other_peoples_plain_modules_need_no_wrapper():
    import timm
    import transformers

    net, images = seeded(timm.create_model, "test_resnet"), torch.randn(5, 3, 32, 32)
    made = sync().predict(net, DataLoader(TensorDataset(images), 2), "output")
    assert net.training
    torch.testing.assert_close(torch.tensor(made["output"]), net.eval()(images))

    gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_layer=1, n_head=1, n_embd=4)).eval()
    ragged = [{"input_ids": torch.randint(9, shape)} for shape in ((2, 5), (1, 3))]
    logits = sync().predict(gpt, ragged, ["logits"])["logits"]
    assert logits.shape == (3,) and logits.dtype == object
    torch.testing.assert_close(torch.tensor(logits[2]), gpt(**ragged[1]).logits[0])


@pytest.mark.parametrize("rows", [2, 4, 5])
def test_several_outputs_are_joined_one_by_one(rows):
    Pair = dataclasses.make_dataclass("Pair", ["a", "b"])

    class Heads(tf.ModelDesc):
        def forward(self, x):
            return {
                "tuple": (x, -x),
                "list": [x, -x, x],
                "record": Pair(x, None),
                "rows": list(x),
                "bad": {"m": x.sum()},
            }

    x = np.arange(3.0 * rows).reshape(rows, 3)
    data = tf.BatchData(tf.DataFromArrays(x, shuffle=False), 2, remainder=True)
    made = sync().predict(Heads(), data, ["tuple", "list", "record", "rows"])
    np.testing.assert_equal(
        made | {"rows": np.stack(made["rows"])},
        {"tuple": (x, -x), "list": [x, -x, x], "record": {"a": x, "b": None}, "rows": x},
    )
    with pytest.raises(ValueError, match="one value for a whole batch"):
        sync().predict(Heads(), data, "bad")


@pytest.mark.slow
def test_a_hugging_face_model_that_has_returned_hidden_states_goes_to_a_worker():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=9, output_hidden_states=True, **sizes)).eval()
    ids = torch.randint(9, (5, 4))
    wanted = bert(input_ids=ids).hidden_states
    made = sync(2, 2).predict(bert, [{"input_ids": part} for part in ids.split(2)], "hidden_states")["hidden_states"]
    torch.testing.assert_close(tuple(map(torch.tensor, made)), wanted)


def test_texts_and_dicts_keep_their_rows():
    class Named(tf.ModelDesc):
        def forward(self, x, name):
            return {"parts": {"double": 2 * x}}

    made = sync().predict(Named(), [[np.ones(2), ["a", "b"]], [np.zeros(1), ["c"]]], ["name", "parts"])
    assert made["name"].tolist() == ["a", "b", "c"] and made["parts"]["double"].tolist() == [2, 2, 0]


def loader(**keywords):
    return DataLoader(TensorDataset(*map(torch.tensor, line_data(10))), 4, **keywords)


def stream():
    return tf.DataFromGenerator(lambda: map(list, zip(*line_data(10), strict=True)))


@pytest.mark.parametrize(
    ("make", "warning"),
    [
        (lambda: line_flow(shuffle=False), None),
        (loader, None),
        (lambda: tf.BatchData(stream(), 4, remainder=True), None),
        (line_flow, "DataFromArrays shuffles"),
        (lambda: loader(shuffle=True), "DataLoader shuffles"),
        (lambda: tf.LocallyShuffleData(line_flow(shuffle=False), 2), "LocallyShuffleData shuffles"),
        (lambda: loader(drop_last=True), "leaves out 2 samples"),
        (lambda: tf.BatchData(tf.DataFromArrays(*line_data(10), shuffle=False), 4), "leaves out 2 samples"),
        (lambda: tf.BatchData(stream(), 4), "drops the last batch"),
    ],
)
def test_a_flow_that_shuffles_or_drops_is_warned_of(make, warning, capsys):
    sync().predict(Line(), make(), ["prediction"])
    out = capsys.readouterr().out
    assert warning in out if warning else "WARNING" not in out


def test_values_that_are_not_one_for_each_row(capsys):
    with pytest.raises(ValueError, match="'loss' is one value for a whole batch"):
        sync().predict(Line(), loader(), ["loss"])
    with pytest.raises(tf.TowerError, match="Did you mean 'prediction'"):
        sync().predict(Line(), loader(), ["predictions"])
    sync().predict(nn.Flatten(0), [[np.ones((2, 3))]], "output")
    assert "do not line up" in capsys.readouterr().out


def test_there_is_a_bar_on_a_terminal(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    sync().predict(Line(), loader(), ["prediction"])
    assert "3/3" in terminal.getvalue()


@pytest.mark.parametrize("kind", [tf.SyncMultiGPUTrainer, tf.SyncMultiGPUTrainerSharded])
def test_a_meta_model_takes_its_weights_from_a_checkpoint(kind, logdir):
    trained = train(tf.ModelSaver()).model
    with torch.device("meta"):
        empty = Line()
    with pytest.raises(ValueError, match="session_init=SmartInit"):
        sync(kind=kind).predict(empty, loader(), "prediction")
    files = sorted(logdir.iterdir())
    made = sync(kind=kind).predict(empty, loader(), "prediction", session_init=tf.SmartInit(logdir))
    assert np.array_equal(made["prediction"], plain(trained, 10, 4)) and sorted(logdir.iterdir()) == files


def test_the_precision_is_used():
    model, (x, y) = seeded(Line), map(torch.tensor, line_data(4))
    with torch.autocast("cpu", torch.bfloat16):
        wanted = F.mse_loss(model.linear(x)[:, 0], y).item()
    assert sync().evaluate(model, [[x, y]], tf.ScalarStats("loss", None), precision="bf16") == {"loss": wanted}


def test_within_a_launch_it_names_the_way():
    with pytest.raises(RuntimeError, match="DataParallelInferenceRunner"):
        train(on(trigger=lambda self: self.trainer.predict(self.trainer.model, loader(), "prediction")))
