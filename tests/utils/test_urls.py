"""A URL is refused, instead of becoming a local folder."""

import os
from pathlib import Path

import pytest
import torch

import towerflow as tf
from tests.support.kit import ROOT, line_data, train
from towerflow import cli
from towerflow.estimator import Estimator, create_config
from towerflow.folders import files


def estimator(**config):
    return Estimator(create_config(extra_config=config), lambda _: torch.nn.Linear(3, 1), torch.nn.MSELoss())


USES = {
    "log folder": tf.logger.set_logger_dir,
    "ModelSaver": lambda url: train(tf.ModelSaver(checkpoint_dir=url)),
    "MinSaver": lambda url: train(tf.MinSaver("loss", checkpoint_dir=url)),
    "MinSaver's file": lambda url: tf.MinSaver("loss", filename=url),
    "WeightEMA": lambda url: train(tf.WeightEMA(checkpoint_dir=url)),
    "TFEventWriter": tf.TFEventWriter,
    "hyper.txt": lambda url: tf.HumanHyperParamSetter("learning_rate", url),
    "SmartInit": tf.SmartInit,
    "Estimator.save": lambda url: estimator().save(url),
    "Estimator.load": lambda url: estimator().load(url),
    "Estimator's init": lambda url: estimator(init=url),
    "Estimator's model": lambda url: estimator(model=url).fit(line_data()),
}


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("use", USES)
def test_wherever_a_path_is_given(use, kind):
    with pytest.raises(ValueError, match=r"s3:/+bucket/run is a URL.*Mount"):
        USES[use](kind("s3://bucket/run"))
    assert os.listdir() == []


def test_in_the_commands(logdir, capsys):
    train()
    url, weights = "gs://bucket/out.pt", str(ROOT / "tests/data/format-1")
    for arguments in (["inspect", url], ["export", weights, url], ["report", url], ["report", "log", "-o", url]):
        assert cli.main(arguments) == 1 and "is a URL" in capsys.readouterr().err
    assert os.listdir() == ["log"]


def test_what_counts_as_one():
    for url in ("S3://b/x", "file:///x", "simplecache::s3://b/x", "oci://b@n/x", Path("gs://b/x").absolute()):
        with pytest.raises(ValueError, match="is a URL"):
            files.local_path(url)
    os.mkdir("s3:")
    for name in ("train_log/script:name", "script:name/x", "C:/runs", "12:30/run", "./s3:/made/earlier"):
        assert files.local_path(name) == Path.cwd() / name
