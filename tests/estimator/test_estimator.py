"""The Estimator on this machine. Its tests on Ray and Spark are in tests/cluster/test_engines.py."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import towerflow as tf
from tests.cluster.jobs import DiesOnce
from tests.support.hosts import ThreadCluster
from tests.support.kit import Crash, Fetch, assert_close, assert_same_bits, crash_at, on
from towerflow.estimator import Estimator, create_config

X = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
Y = X[:, :3].argmax(1)
SHARDS = [{"x": X[start:stop], "y": Y[start:stop]} for start, stop in ((0, 35), (35, 50), (0, 0))]


def make(metrics=None, config=None, **keywords):
    config = config or create_config("sgd", {"learning_rate": 0.1, "momentum": 0.9}, seed=0)
    return Estimator(config, lambda _: nn.Linear(4, 3), lambda _: F.cross_entropy, lambda _: metrics, **keywords)


def loader(config, kv):
    own = TensorDataset(*map(torch.tensor, SHARDS[kv.rank].values()))
    assert kv.num_workers == 3
    return DataLoader(own, config["batch_size"])


def plain(net, epochs, batch):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    for start in [*range(0, 35, batch)] * epochs:
        x, y = (torch.tensor(np.concatenate([shard[key][start : start + batch] for shard in SHARDS])) for key in "xy")
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
    return net


@pytest.mark.slow
@pytest.mark.parametrize("servers", [None, 0, 1])
def test_unequal_and_empty_shards_train_as_one_loop_over_their_rows_and_fit_goes_on(servers):
    estimator = make(num_workers=3, num_servers=servers)
    expected = plain(estimator.get_model(), epochs=3, batch=8)
    results = estimator.fit(loader, 2, batch_size=8) + estimator.fit(loader, batch_size=8)
    assert_close(estimator.get_model(), expected)
    assert [(result["epoch"], result["num_samples"]) for result in results] == [(1, 50), (2, 50), (3, 50)]


FORMS = {
    "arrays": (X, Y),
    "tensors": (torch.tensor(X), torch.tensor(Y)),
    "dict": {"x": X, "y": Y},
    "shards": SHARDS,
    "dataset": TensorDataset(torch.tensor(X), torch.tensor(Y)),
}


@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("data", FORMS.values(), ids=FORMS)
def test_every_form_of_data_gives_each_row_once_an_epoch_in_a_new_order(data, workers):
    make(num_workers=workers).fit(data, 2, batch_size=8, callbacks=[fetch := Fetch("x")])
    first, second = np.concatenate([x for (x,) in fetch.seen])[:, 0].reshape(2, 50)
    assert sorted(first) == sorted(second) == sorted(X[:, 0]) and list(first) != list(second)


@pytest.mark.slow
def test_metrics_of_every_kind_are_merged_over_all_rows():
    def top_score(prediction, y):
        return prediction.max(1).values

    metrics = ["accuracy", top_score, torchmetrics.F1Score("multiclass", num_classes=3, average="macro")]
    estimator = make(metrics, create_config(optimizer_params={"lr": 0}, seed=0), num_workers=3)
    scores, y = estimator.get_model()(torch.tensor(X)).detach(), torch.tensor(Y)
    expected = {
        "accuracy": (scores.argmax(1) == y).float().mean().item(),
        "top_score": top_score(scores, y).mean().item(),
        "MulticlassF1Score": copy.deepcopy(metrics[2])(scores, y).item(),
        "num_samples": 50,
    }
    loss = F.cross_entropy(scores, y).item()
    (result,) = estimator.fit(SHARDS, batch_size=8, validation_data=SHARDS)
    wanted = {**expected, **{f"val_{k}": v for k, v in expected.items()}, "train_loss": loss, "val_loss": loss}
    assert {name: result[name] for name in wanted} == pytest.approx(wanted, rel=1e-5)
    assert estimator.evaluate(SHARDS, batch_size=7) == pytest.approx({**expected, "val_loss": loss}, rel=1e-5)


def test_predictions_keep_the_order_and_the_form_of_the_input():
    estimator = make()
    expected = estimator.get_model()(torch.tensor(X)).detach().numpy()
    for data in (X, FORMS["arrays"], FORMS["dict"], FORMS["dataset"], lambda *_: DataLoader(FORMS["dataset"], 9)):
        np.testing.assert_allclose(estimator.predict(data, batch_size=7), expected, atol=1e-6)
    first, second, empty = estimator.predict(SHARDS)
    np.testing.assert_allclose(np.concatenate([first["prediction"], second["prediction"]]), expected, atol=1e-6)
    assert len(empty["prediction"]) == 0 and first["y"] is SHARDS[0]["y"]


def test_a_loaded_estimator_goes_on_as_the_saved_one_does():
    one, other = make(), make()
    one.fit((X, Y), 2)
    other.load(path := one.save("saved/estimator.pt"))
    tf.SmartInit(path).init(net := nn.Linear(4, 3))
    assert_same_bits(net, one.get_model())
    assert one.fit((X, Y))[0]["epoch"] == other.fit((X, Y))[0]["epoch"] == 3
    assert_same_bits(one.get_model(), other.get_model())
    with pytest.raises(ValueError, match="does not fit this model"):
        Estimator(create_config(), lambda _: nn.Linear(5, 3)).load(path)


def test_a_failed_fit_leaves_the_estimator_as_it_was():
    before = (estimator := make()).get_model()
    with pytest.raises(Crash):
        estimator.fit((X, Y), callbacks=[crash_at(2)])
    assert_same_bits(estimator.get_model(), before)


def test_resizing_seed_init_log_interval_and_the_checkpoint_prefix(logdir):
    config = create_config(extra_config={"model": "out/net"})
    assert_same_bits(make(config=config, seed=0).get_model(), make(config=config, seed=0).get_model())
    estimator = make(config=config, init="zeros", log_interval=3)
    assert not estimator.get_model().weight.any()
    assert [r["num_samples"] for r in estimator.fit((X, Y), 2, 10, train_resize_batch_num=7)] == [70, 70]
    assert (logdir / "log.log").read_text().count("samples a second") == 4
    assert sorted(path.name for path in Path("out").iterdir()) == ["net-0001.pt", "net-0002.pt"]


@pytest.mark.slow
def test_a_second_fit_that_loses_a_worker_gives_the_unbroken_results(logdir):
    def run(backend, *callbacks):
        estimator = make(torchmetrics.Accuracy("multiclass", num_classes=3), num_workers=2, backend=backend)
        results = estimator.fit(SHARDS, 1, 8) + estimator.fit(SHARDS, 3, 8, callbacks=callbacks)
        return estimator.get_model(), [{**result, "epoch_time": 0} for result in results]

    fault = on(before_train=lambda self: self.trainer.add_hook(DiesOnce(0, step=12)))
    broken, whole = run(ThreadCluster(max_restarts=1), fault), run("local")
    assert Path("died").exists() and broken[1] == [pytest.approx(result, rel=1e-4) for result in whole[1]]
    assert_close(broken[0], whole[0])


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda: make("acuracy"), "Did you mean 'accuracy'"),
        (lambda: make(config=create_config("adm")), "no optimizer 'adm'"),
        (lambda: make(config=create_config("sgd", {"momentun": 1})), "no setting 'momentun'"),
        (lambda: make(backend="dask"), "backend"),
        (lambda: Estimator(create_config(), nn.Linear(1, 1)), "function of the config"),
        (lambda: Estimator(create_config(), lambda _: nn.Linear(4, 3)).fit((X, Y)), "needs a loss"),
        (lambda: make().fit((X, Y[:-1])), "one row for each sample"),
        (lambda: make().fit(X), "must be"),
        (lambda: make().fit(DataLoader(FORMS["dataset"])), "can return a loader"),
        (lambda: make().fit((X, Y), feature_cols=["a"]), "Ray Dataset or a Spark DataFrame"),
        (lambda: make().fit((X[:0], Y[:0])), "No tower"),
    ],
)
def test_wrong_arguments_are_explained(wrong, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wrong()
