import os
import pathlib
import subprocess

import pytest

import towerflow as tf
from tests.support.kit import checkpoints_in, run_script, train
from towerflow import logger


@pytest.fixture
def used(tmp_path):
    (tmp_path / "used").mkdir()
    (tmp_path / "used/notes.txt").write_text("mine")
    (tmp_path / "used/log.log").write_text("earlier\n")
    return tmp_path / "used"


@pytest.mark.parametrize("closed", [True, False], ids=["stdin-closed", "idle-pipe"])
def test_a_used_folder_is_kept_without_a_prompt(used, closed):
    reader, writer = os.pipe()
    program = "from towerflow.utils import logger; logger.set_logger_dir('used'); logger.info('100% später')"
    run_script(f"import os; {closed} and os.close(0)\n{program}", stdin=subprocess.DEVNULL if closed else reader)
    os.close(reader), os.close(writer)
    log = (used / "log.log").read_text("utf-8")
    assert (used / "notes.txt").exists() and log.startswith("earlier\n") and log.endswith("100% später\n")


@pytest.mark.parametrize(
    ("action", "in_place", "anywhere", "same"), [("d", 0, 0, True), ("b", 0, 1, True), ("n", 1, 1, False)]
)
def test_actions(used, action, in_place, anywhere, same):
    logger.set_logger_dir(used, action)
    assert (used / "notes.txt").exists() == in_place and len(list(used.parent.rglob("notes.txt"))) == anywhere
    assert (logger.get_logger_dir() == str(used)) == same
    assert "earlier" not in pathlib.Path(logger.get_logger_dir(), "log.log").read_text()


def test_the_working_directory_is_never_emptied(used):
    with pytest.raises(ValueError, match="working directory"):
        logger.set_logger_dir(".", "d")
    assert used.exists()


@pytest.mark.parametrize(
    "loading",
    [
        lambda: {"session_init": tf.SmartInit("used/model-10.pt")},
        lambda: {"session_init": tf.SmartInit(["used"])},
        lambda: {"kind": tf.AutoResumeTrainConfig},
    ],
)
def test_deleting_the_checkpoint_that_is_about_to_be_loaded_is_refused(used, loading):
    logger.set_logger_dir(used)
    train(tf.ModelSaver(), max_epoch=2)
    logger.set_logger_dir(used, "d")
    with pytest.raises(ValueError, match=r"would delete\. Nothing was deleted"):
        train(tf.ModelSaver(), **loading())
    assert checkpoints_in(used) == [5, 10] and (used / "notes.txt").exists()
    train(tf.ModelSaver())
    names = [name.partition(".out.")[0] for name in sorted(os.listdir(used))]
    assert names == [".lock", "checkpoint", "events", "launches.jsonl", "log.log", "model-5.pt", "stats.json"]
