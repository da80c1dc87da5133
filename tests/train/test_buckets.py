"""Runs whose data, log folder and starting weights are on a real S3 server."""

import gzip
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch

import towerflow as tf
from tests.support.hosts import ThreadCluster
from tests.support.kit import assert_same_bits, read_until, run_script, start_script, sync, train, wait_until
from tests.support.s3 import KEY, SECRET, Proxy, needs_s3, s3  # noqa: F401
from towerflow import checkpoint, cli

pytestmark = needs_s3

# A packed mixture of files in the bucket. The arguments: the log folder, the devices, and a step at which to wait.
JOB = """
    import os, sys, time, torch, towerflow as tf
    from towerflow.folders import lease

    lease.RENEW_SECONDS, lease.EXPIRY_SECONDS = 0.5, 2
    lease._is_known_dead = lambda holder: False  # as on another machine

    class Bigram(tf.ModelDesc):
        def __init__(self):
            super().__init__()
            self.tokens, self.places = torch.nn.Embedding(50, 50), torch.nn.Embedding(8, 50)

        def forward(self, input_ids, position_ids):
            logits = (self.tokens(input_ids) + self.places(position_ids))[:, :-1]
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), input_ids[:, 1:].flatten())

        def optimizer(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    class Waits(tf.Callback):
        def _before_epoch(self):
            while str(self.global_step) in sys.argv[3:] and not os.path.exists("go"):
                time.sleep(0.05)
            time.sleep(float(os.environ.get("PAUSE", 0)))

    torch.manual_seed(0)
    tf.logger.set_logger_dir(sys.argv[1])
    sources = [tf.dataset.JsonLines("s3://bucket/data/*.jsonl.gz"), tf.dataset.Parquet("s3://bucket/data")]
    flow = tf.BatchData(tf.PackedData(tf.RandomMixData(sources, [2, 1]), 8), 2)
    config = tf.AutoResumeTrainConfig(
        model=Bigram(), dataflow=flow, callbacks=[tf.ModelSaver(1), Waits()], steps_per_epoch=10, max_epoch=5, seed=1
    )
    tf.launch_train_with_config(config, tf.SyncMultiGPUTrainer(2, devices=["cpu"] * int(sys.argv[2]), threads=1))
    torch.save(config.model.state_dict(), os.path.join(tf.logger.get_logger_dir(), "result.pt"))
"""


@pytest.fixture
def store(s3):  # noqa: F811
    rng = np.random.default_rng(0)
    rows = [{"input_ids": rng.integers(50, size=rng.integers(1, 20)).tolist()} for _ in range(60)]
    s3.fs.pipe_file("bucket/data/a.jsonl.gz", gzip.compress("\n".join(map(json.dumps, rows[:40])).encode()))
    with s3.fs.open("bucket/data/b.parquet", "wb") as file:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows[40:]), file)
    return s3


def newest(store, folder="bucket/run"):
    return (
        store.fs.cat_file(f"{folder}/checkpoint").decode().strip() if store.fs.exists(f"{folder}/checkpoint") else None
    )


def wipe_the_disk():
    shutil.rmtree(os.environ["TOWERFLOW_CACHE"])


def assert_ends_as_an_unbroken_run(store):
    run_script(JOB, "local", 1)
    with store.fs.open("bucket/run/result.pt") as file:
        assert_same_bits(torch.load(file), torch.load("local/result.pt"))
    assert json.loads(store.fs.cat_file("bucket/run/stats.json")) == json.loads(Path("local/stats.json").read_text())
    assert [name for name in store.names("bucket/run") if name.startswith("model")] == ["model-50.pt"]


def test_killed_during_an_upload_it_resumes_from_an_empty_disk_on_other_devices(store):
    proxy = Proxy(store.port, hold=b"PUT /bucket/run/model-30.pt")
    job = start_script(JOB, "s3://bucket/run", 2, 20, 30, env={**os.environ, "AWS_ENDPOINT_URL": proxy.url})
    wait_until(lambda: newest(store) == "model-20.pt", 120)
    Path("go").touch()
    assert proxy.is_holding.wait(60)
    os.killpg(job.pid, signal.SIGKILL)
    job.communicate(), proxy.close()
    assert newest(store) == "model-20.pt" and "model-30.pt" not in store.names("bucket/run")
    wipe_the_disk()
    output = run_script(JOB, "s3://bucket/run", 1)
    assert "Waiting up to 2 seconds" in output and "at step 20" in output
    assert_ends_as_an_unbroken_run(store)
    log = store.fs.cat_file("bucket/run/log.log").decode()
    assert log.count("Epoch 1 of 5") == 1 and "Training has finished" in log and SECRET not in log


def test_it_outlasts_a_server_that_is_away_for_a_while(store):
    job = start_script(JOB, "s3://bucket/run", 1, 10, env={**os.environ, "PAUSE": "0.5"})
    wait_until(lambda: newest(store) == "model-10.pt", 120)
    store.kill()
    Path("go").touch()
    read_until(job, "model-30.pt")
    job.send_signal(signal.SIGTERM)
    read_until(job, "Stopping at step")
    store.start()
    output = job.communicate()[0]
    assert job.returncode == 143 and newest(store) in ("model-30.pt", "model-40.pt"), output
    wipe_the_disk()
    assert "Waiting" not in run_script(JOB, "s3://bucket/run", 2)
    assert_ends_as_an_unbroken_run(store)


def test_a_server_that_stays_away_ends_the_run_and_the_local_copy_goes_on(store):
    job = start_script(JOB, "s3://bucket/run", 1, 10, env={**os.environ, "TOWERFLOW_STORE_TIMEOUT": "1"})
    wait_until(lambda: newest(store) == "model-10.pt", 120)
    store.kill()
    Path("go").touch()
    output = job.communicate()[0]
    assert job.returncode == 1 and "EndpointConnectionError" in output and "files are kept in" in output, output
    assert SECRET not in output and KEY not in output
    store.start()
    output = run_script(JOB, "s3://bucket/run", 1)
    assert "Epoch 2 of 5" not in output
    assert_ends_as_an_unbroken_run(store)


def test_a_second_run_is_kept_out_and_one_that_was_taken_for_dead_stops(store):
    other_machine = {**os.environ, "TOWERFLOW_CACHE": "other-disk"}
    first = start_script(JOB, "s3://bucket/run", 1, 10)
    wait_until(lambda: newest(store) == "model-10.pt", 120)
    second = start_script(JOB, "s3://bucket/run", 1, env=other_machine)
    assert f"Another live run, process {first.pid}" in second.communicate()[0] and second.returncode == 1
    first.suspend()
    run_script(JOB, "s3://bucket/run", 1, env=other_machine)
    before = store.fs.find("bucket/run", detail=True)
    Path("go").touch()
    first.resume()
    assert "has taken over s3://bucket/run" in first.communicate()[0] and first.returncode == 1
    assert store.fs.find("bucket/run", detail=True) == before


def test_a_sharded_run_a_cluster_and_the_commands(store, capsys):
    def launch(url, epochs, trainer):
        tf.logger.set_logger_dir(url)
        return train(tf.ModelSaver(1), trainer=trainer, max_epoch=epochs, kind=tf.AutoResumeTrainConfig)

    launch("s3://bucket/run", 2, sync(2, 2, tf.SyncMultiGPUTrainerSharded))
    assert [name[:5] for name in store.names("bucket/run/model-10.pt")] == ["index", "share", "share"]
    wipe_the_disk()
    trainer = launch(Path("s3://bucket/run"), 3, tf.SyncMultiGPUTrainer(2, threads=1, cluster=ThreadCluster(2)))
    assert [name for name in store.names("bucket/run") if name.startswith("model")] == ["model-15.pt"]
    assert "Epoch 3 of 3" in store.fs.cat_file("bucket/run/log.log").decode()
    tf.logger.set_logger_dir(None)
    for url in ("s3://bucket/run", "s3://bucket/run/model-15", "s3://bucket/run/checkpoint"):
        assert_same_bits(dict(tf.read_weights(url)), trainer.model)
    for command in (
        "inspect s3://bucket/run",
        "export s3://bucket/run s3://bucket/w.safetensors",
        "report s3://bucket/run",
    ):
        assert cli.main(command.split()) == 0
    output = capsys.readouterr().out
    assert (
        "s3://bucket/run/model-15.pt to s3://bucket/w.safetensors" in output
        and "Wrote s3://bucket/run/report" in output
    )
    assert b"model-15.pt" in store.fs.cat_file("bucket/run/report.html")
    started = train(session_init=tf.SmartInit("s3://bucket/w.safetensors"), steps_per_epoch=0)
    assert_same_bits(started.model, trainer.model)
    store.fs.get_file("bucket/run/model-15.pt", "copy.pt")
    assert checkpoint.read(Path("copy.pt"))["global_step"] == 15


def test_wrong_keys_and_a_missing_bucket_fail_at_once(s3, monkeypatch):  # noqa: F811
    tf.logger.set_logger_dir("s3://absent/run")
    with pytest.raises(FileNotFoundError, match=r"s3://absent/run.*bucket does not exist"):
        train()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-made-up-secret")
    type(s3.fs).clear_instance_cache()
    with pytest.raises(OSError, match=r"s3://bucket/run cannot be used.*credentials"):
        tf.logger.set_logger_dir("s3://bucket/run")


def test_a_misspelt_index_folder_makes_no_bucket(store, capsys):
    assert len(tf.dataset.Parquet("s3://bucket/data", index_dir="s3://bukcet/indexes")) == 20
    assert "Indexes cannot be kept in s3://bukcet/indexes" in "".join(capsys.readouterr())
    assert store.fs.ls("", refresh=True) == ["bucket"]
