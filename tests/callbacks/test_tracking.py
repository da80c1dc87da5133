"""The monitors for MLflow and W&B, with the real clients on local files and on servers that the tests set up."""

import collections
import json
import os
import pickle
import random
import shutil
import signal
import socket
import struct
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import towerflow as tf
from tests.support.kit import Crash, Line, crash_at, line_flow, on, run_script, sync, train, wait_until
from towerflow.callbacks import tracking

pytestmark = [pytest.mark.sealed, pytest.mark.slow]
Stored = collections.namedtuple("Stored", "name outcome params scalars images")


@pytest.fixture(scope="module", autouse=True)
def private_clients(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("clients"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
            patch.delenv(name)
        settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "WANDB_ERROR_REPORTING": "false"}
        settings |= {f"WANDB_{kind}_DIR": home for kind in ("CACHE", "CONFIG", "DATA")}
        for name, value in settings.items():
            patch.setenv(name, value)
        yield
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    """Making the tables takes seconds."""
    import mlflow

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("mlflow"))
        mlflow.MlflowClient(f"sqlite:///{folder}/empty.db").search_experiments()
    return folder / "empty.db"


class MLflowStore:
    def __init__(self, folder, empty_database):
        self.uri = f"sqlite:///{shutil.copy(empty_database, folder / 'mlflow.db')}"

    def monitor(self, params=None, **keywords):
        return tf.MLflowMonitor("demo", tracking_uri=self.uri, params=params, **keywords)

    def runs(self):
        import mlflow

        client = mlflow.MlflowClient(self.uri)
        found = client.search_runs([client.get_experiment_by_name("demo").experiment_id], order_by=["start_time"])
        return [self._read(client, run.info, run.data) for run in found]

    def _read(self, client, info, data):
        histories = {name: client.get_metric_history(info.run_id, name) for name in data.metrics}
        scalars = {name: sorted({(m.step, m.value) for m in history}) for name, history in histories.items()}
        images = Path(info.artifact_uri.removeprefix("file://")).rglob("*.png")
        return Stored(info.run_name, info.status.lower(), data.params, scalars, list(images))


class WandbStore:
    def __init__(self, folder):
        self.folder = folder

    def monitor(self, params=None, **keywords):
        settings = {"console": "off", "x_disable_stats": True, "x_disable_meta": True, "x_save_requirements": False}
        return tf.WandbMonitor("demo", mode="offline", dir=self.folder, config=params, settings=settings, **keywords)

    def runs(self):
        """Offline, each launch has its own file. Those with one id are one run."""
        launches = collections.defaultdict(list)
        for path in sorted(self.folder.glob("wandb/offline-*/*.wandb"), key=os.path.getmtime):
            records = list(self._records(path))
            launches[next(r.run.run_id for r in records if r.HasField("run"))] += records
        return [self._read(key, records) for key, records in launches.items()]

    def _records(self, path):
        """The file is a LevelDB log: blocks of 32 KiB, with a header before each piece of a record."""
        from wandb.proto.wandb_internal_pb2 import Record

        content, at, pieces = path.read_bytes(), 7, b""
        while at + 7 <= len(content):
            _, size, kind = struct.unpack_from("<IHB", content, at)
            pieces += content[at + 7 : (at := at + 7 + size)]
            at += -at % 32768 if -at % 32768 < 7 else 0
            if kind in (1, 4):  # whole, or the last piece
                yield Record.FromString(pieces)
                pieces = b""

    def _read(self, key, records):
        def fields(kind):
            return [getattr(record, kind) for record in records if record.HasField(kind)]

        assert {(m.glob_name, m.step_metric) for m in fields("metric")} >= {("*", "global_step")}
        scalars = collections.defaultdict(set)
        for history in fields("history"):
            row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in history.item}
            for name, value in row.items():
                if isinstance(value, (int, float)) and not name.startswith("_"):
                    scalars[name].add((row["global_step"], value))
        run, outcome = fields("run")[-1], {0: "finished", 1: "failed", 255: "killed"}[fields("exit")[-1].exit_code]
        params = {item.key: json.loads(item.value_json) for item in run.config.update if item.key != "_wandb"}
        images = list(self.folder.glob(f"wandb/offline-*-{key}/files/**/*.png"))
        return Stored(run.display_name, outcome, params, {n: sorted(v) for n, v in scalars.items()}, images)


@pytest.fixture
def mlflow_store(tmp_path, empty_database):
    return MLflowStore(tmp_path, empty_database)


@pytest.fixture(params=["mlflow", "wandb"])
def store(request, tmp_path):
    return request.getfixturevalue("mlflow_store") if request.param == "mlflow" else WandbStore(tmp_path)


def put(name, value):
    return lambda self: self.trainer.monitors.put_scalar(name, value)


def resumable(monitor, *callbacks):
    later = on(trigger=lambda self: self.trainer.monitors.put_scalar("later", self.epoch_num / 2))
    early = on(setup_graph=put("set-up", 0.5), before_train=put("start", 1.5))
    listed = (early, tf.ModelSaver(), later, *callbacks)
    return train(*listed, monitors=[monitor], kind=tf.AutoResumeTrainConfig, max_epoch=3)


def assert_has_the_history(stored, trainer):
    assert {"loss", "later", "set-up", "start"} <= stored.scalars.keys()
    for name in ("loss", "learning_rate", "later", "set-up", "start"):
        assert stored.scalars[name] == trainer.monitors.get_history(name)


def test_a_pickled_monitor_stores_scalars_images_and_params(store, logdir):
    pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    picture = on(before_train=lambda self: self.trainer.monitors.put_image("samples/first", pixels))
    trainer = resumable(pickle.loads(pickle.dumps(store.monitor({"depth": "18"}))), picture)
    (stored,) = store.runs()
    assert stored[:3] == ("log", "finished", {"depth": "18"})
    assert_has_the_history(stored, trainer)
    assert [np.array(Image.open(path)).tolist() for path in stored.images] == [pixels.tolist()]
    assert "towerflow-tracking" not in {thread.name for thread in threading.enumerate()}


@pytest.mark.parametrize("crash", [crash_at(7), crash_at(10, "trigger")], ids=["in-a-step", "in-a-trigger"])
def test_a_failed_run_is_marked_and_then_continued(store, logdir, crash):
    with pytest.raises(Crash):
        resumable(store.monitor(), crash)
    assert [stored.outcome for stored in store.runs()] == ["failed"]
    trainer = resumable(store.monitor())
    (stored,) = store.runs()
    assert stored.outcome == "finished"
    assert_has_the_history(stored, trainer)


def test_each_new_launch_is_a_run_with_its_own_outcome(store):
    def stop(self):
        raise tf.StopTraining

    monitor = store.monitor()
    with pytest.raises(SystemExit):
        train(on(trigger_step=lambda self: signal.raise_signal(signal.SIGTERM)), monitors=[monitor])
    try:
        train(crash_at(0, "before_epoch"), monitors=[monitor])
    except Crash:
        train(monitors=[monitor])
    train(on(trigger=stop), monitors=[monitor])
    train(monitors=[monitor], max_epoch=0)
    assert [stored.outcome for stored in store.runs()] == ["killed", "failed", "finished", "finished", "finished"]


def test_the_client_leaves_the_towers_generator_alone(store):
    states = []

    def seed_and_deliver(self):
        random.seed(0)
        monitor.process_scalar("probe", 0.5)
        monitor._before_epoch()
        monitor._courier._wake.set()
        wait_until(lambda: not monitor._courier.scalars, 60)
        states.append(random.getstate())

    monitor = store.monitor()
    train(on(before_epoch=seed_and_deliver), monitors=[monitor])
    assert states == [random.Random(0).getstate()]


def test_mlflow_gets_names_that_it_would_refuse(mlflow_store):
    names = {"HostFreeMemory (GB)": "HostFreeMemory _GB_", "/a//../b/": "_/a/_/_/b/_", "x" * 300: "x" * 249}
    train(
        *(on(trigger=put(name, 1)) for name in names), on(trigger=put("odd", np.nan)), monitors=[mlflow_store.monitor()]
    )
    assert {*names.values(), "odd"} <= mlflow_store.runs()[0].scalars.keys()


def test_mlflow_says_that_it_keeps_a_runs_first_params(mlflow_store, logdir, capsys):
    with pytest.raises(Crash):
        resumable(mlflow_store.monitor({"epochs": 2}), crash_at(7))
    resumable(mlflow_store.monitor({"epochs": 3, "new": True}, run_name="second"))
    assert mlflow_store.runs()[0][:3] == ("second", "finished", {"epochs": "2", "new": "True"})
    assert "keeps the old epochs" in capsys.readouterr().out


@pytest.mark.parametrize("returns", ["in-the-run", "after-a-crash"])
def test_stats_wait_out_an_outage(tmp_path, empty_database, logdir, monkeypatch, returns):
    def repair(self=None):
        wait_until(lambda: "cannot deliver" in (logdir / "log.log").read_text(), 60)
        if folder.is_file():
            folder.unlink()
            (tmp_path / "away").rename(folder)

    (folder := tmp_path / "store").mkdir()
    store = MLflowStore(folder, empty_database)
    folder.rename(tmp_path / "away")
    folder.touch()
    monkeypatch.setattr(tracking._Courier, "BATCH", 2)
    if returns == "after-a-crash":
        with pytest.raises(Crash):
            resumable(store.monitor(), crash_at(12))
        assert "could not end its tracked run" in (logdir / "log.log").read_text()
        repair()
    trainer = resumable(store.monitor(), on(trigger=repair))
    (stored,) = store.runs()
    assert_has_the_history(stored, trainer)


def test_images_that_cannot_be_kept_cost_no_scalars(mlflow_store, monkeypatch, capsys):
    Path("mlruns").touch()  # where the images would go
    monkeypatch.setattr(tracking._Courier, "MOST_IMAGES", 2)
    pictures = on(before_train=lambda self: self.trainer.monitors.put_image("batch", np.zeros((5, 8, 8, 3))))
    train(pictures, monitors=[mlflow_store.monitor()])
    (stored,) = mlflow_store.runs()
    assert stored.outcome == "finished" and "loss" in stored.scalars
    log = capsys.readouterr().out
    assert log.count("drops images") == log.count("lost an image") == 1


def test_a_loop_of_ones_own_that_raises_is_a_failure(mlflow_store):
    config = tf.TrainConfig(model=Line(), dataflow=line_flow(), monitors=[mlflow_store.monitor()])
    with pytest.raises(Crash), sync().start(config) as run:
        run.step()
        raise Crash
    assert mlflow_store.runs()[0].outcome == "failed"


def test_servers_that_never_answer_hold_up_neither_training_nor_the_exit():
    with (
        socket.create_server(("127.0.0.1", 0)) as mlflow_server,
        socket.create_server(("127.0.0.1", 0)) as wandb_server,
    ):
        output = run_script(
            """
            import select, socket
            import towerflow as tf
            from tests.support.kit import on, train

            servers = [socket.socket(fileno=int(number)) for number in sys.argv[1:]]
            first, second = ("http://{}:{}".format(*server.getsockname()) for server in servers)
            settings = {"base_url": second, "api_key": "0" * 40}
            monitors = [
                tf.MLflowMonitor("demo", tracking_uri=first, timeout=0.5),
                tf.WandbMonitor("demo", settings=settings, timeout=0.5),
            ]

            def await_both_clients(self):
                assert all(select.select([server], [], [], 60)[0] for server in servers)

            print("Steps:", train(on(trigger=await_both_clients), monitors=monitors, max_epoch=2).global_step)
            """,
            *(numbers := [mlflow_server.fileno(), wandb_server.fileno()]),
            pass_fds=numbers,
        )
    assert "Steps: 10" in output and output.count("could not end its tracked run") == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tf.MLflowMonitor(""), "experiment must be a name"),
        (lambda: tf.MLflowMonitor("demo", params=[1]), "params must be a dict"),
        (lambda: tf.MLflowMonitor("demo", timeout=0), "timeout must be"),
        (lambda: tf.WandbMonitor(None), "project must be a name"),
        (lambda: tf.WandbMonitor("demo", id="mine"), "sets id itself"),
        (lambda: tf.WandbMonitor("demo", tag=["a"]), "Did you mean 'tags'"),
        (lambda: tf.WandbMonitor("demo", mode="ofline"), "offline"),
    ],
)
def test_wrong_arguments_are_refused_before_the_launch(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(("kind", "module"), [(tf.MLflowMonitor, "mlflow"), (tf.WandbMonitor, "wandb")])
def test_a_missing_client_gives_the_install_command(kind, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {module}"):
        kind("demo")
