"""Real Ray and Spark. The Estimator's tests on them are here too, as each engine starts only once."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import towerflow as tf
from tests.cluster.jobs import DiesOnce, FailsInTower, on_cluster
from tests.support.engines import ray_session, spark_session
from tests.support.kit import Noisy, assert_close, is_gone, line_data, seeded, sync, train, wait_until
from towerflow.cluster.base import TooFewResources
from towerflow.estimator import Estimator, create_config

pytestmark = [pytest.mark.slow, pytest.mark.sealed]
FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture(scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in ("ray", "spark")])
def engine(request):
    on_ray = request.param == "ray"
    with ray_session() if on_ray else spark_session() as session:
        cluster = tf.RayCluster if on_ray else tf.SparkCluster
        yield SimpleNamespace(name=request.param, session=session, cluster=cluster)


class NotesItsProcess(tf.TowerHook):
    def __init__(self):
        self.folder = Path.cwd()

    def pre_update(self, tower, inputs):
        (self.folder / f"{os.getpid()}.pid").touch()


def test_four_towers_on_two_workers_give_the_local_weights_though_a_worker_is_lost(engine, logdir):
    (trainer := on_cluster(engine.cluster(2, max_restarts=1))).add_hook(DiesOnce(3, step=5))
    train(tf.ModelSaver(), model=seeded(Noisy), trainer=trainer, max_epoch=4)
    log = (logdir / "log.log").read_text()
    assert "Restart 1 of at most 1" in log and "runs towers 2 to 3" in log and log.count("Epoch 1 of 4") == 1
    assert_close(trainer.model, train(model=seeded(Noisy), trainer=sync(4), max_epoch=4).model, 1e-4)


def test_a_sharded_run_from_the_meta_device_gives_the_local_weights(engine, logdir):
    with torch.device("meta"):
        model, local = Noisy(), Noisy()
    train(tf.ModelSaver(), model=model, trainer=on_cluster(engine.cluster(2), tf.SyncMultiGPUTrainerSharded))
    assert model.linear.weight.is_meta and len(list(logdir.glob("model-*.pt/*.safetensors"))) == 2
    assert_close(tf.read_weights(logdir), train(model=local, trainer=sync(4)).model, 1e-4)


def test_an_error_in_rank_1_comes_back_with_its_traceback_and_leaves_no_process(engine):
    (trainer := on_cluster(engine.cluster(2), tf.ParameterAveragingTrainer)).add_hook(FailsInTower(3, step=3))
    trainer.add_hook(NotesItsProcess())
    with pytest.raises(tf.TowerError, match=r"(?s)tower 3.*jobs\.py.*ZeroDivisionError"):
        train(trainer=trainer, max_epoch=3)
    ranks = [int(path.stem) for path in Path().glob("*.pid")]
    assert len(ranks) == 2
    wait_until(lambda: all(map(is_gone, (process for process in psutil.process_iter() if process.pid in ranks))))


def test_too_few_resources_is_an_error_at_once(engine):
    with pytest.raises(TooFewResources, match=r"needs 4 worker.*room for 3"):
        train(trainer=on_cluster(engine.cluster(4)))


def held(engine, shards):
    if engine.name == "ray":
        return engine.session.data.from_blocks([as_block(shard) for shard in shards])
    return engine.session.sparkContext.parallelize(shards, len(shards))


def as_block(shard):
    import pyarrow

    rows = pyarrow.FixedSizeListArray.from_arrays(shard["x"].ravel(), shard["x"].shape[1])
    return pyarrow.table({"x": rows, "y": shard["y"]})


class Classifier(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, x):
        return super().forward(x / 255 - 0.3)  # centred pixels are learnt sooner


def fashion(part):
    flow = tf.dataset.FashionMnist(part, shuffle=False, dir=FASHION)
    images, labels = next(iter(tf.BatchData(flow, len(flow))))
    return {"x": (images.reshape(len(flow), -1) * 255).round().astype(np.uint8), "y": labels}


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_estimator_learns_fashion_mnist_from_shards_of_70_30_and_0_percent(engine, logdir):
    whole, test = fashion("train"), fashion("test")
    shards = [{k: v[start:stop] for k, v in whole.items()} for start, stop in ((0, 42000), (42000, 60000), (0, 0))]
    config = create_config("adam", {"learning_rate": 0.003}, log_interval=100, seed=0)
    estimator = Estimator(
        config, lambda _: Classifier(), nn.CrossEntropyLoss(), lambda _: "accuracy", num_workers=3, backend=engine.name
    )
    results = estimator.fit(held(engine, shards), epochs=2, batch_size=256, validation_data=held(engine, [test]))
    log = (logdir / "log.log").read_text()
    assert all(f"Worker {rank} has {rows} row(s) of data" in log for rank, rows in enumerate((42000, 18000, 0)))
    assert [(epoch["num_samples"], epoch["val_num_samples"]) for epoch in results] == [(60000, 10000)] * 2
    accuracy = (estimator.get_model()(torch.tensor(test["x"])).argmax(1).numpy() == test["y"]).mean()
    assert results[-1]["val_accuracy"] == pytest.approx(accuracy, abs=3e-4) and accuracy > 0.81


def test_a_table_of_one_partition_trains_two_workers_and_is_predicted_in_order(engine):
    x, y = line_data(30)

    def table(rows):
        records = [dict(zip("abcy", map(float, (*x[row], y[row])), strict=True)) for row in rows]
        if engine.name == "ray":
            return engine.session.data.from_items(records, override_num_blocks=1)
        return engine.session.createDataFrame(records).coalesce(1)

    def make(backend):
        creators = (lambda _: nn.Sequential(nn.Linear(3, 1), nn.Flatten(0))), nn.MSELoss()
        return Estimator(create_config(seed=0), *creators, num_workers=2, backend=backend)

    there, here, columns = make(engine.name), make("local"), {"feature_cols": ["a", "b", "c"]}
    (result,) = there.fit(table(range(30)), batch_size=8, validation_data=table([0]), label_cols="y", **columns)
    here.fit([{"x": x, "y": y}], batch_size=8)
    assert_close(there.get_model(), here.get_model())
    assert (result["num_samples"], result["val_num_samples"]) == (30, 1)
    predicted = there.predict(table(range(30)).repartition(1), batch_size=7, **columns)
    rows = predicted.take_all() if engine.name == "ray" else predicted.collect()
    assert [row["prediction"] for row in rows] == pytest.approx(here.predict(x), abs=1e-5)
