"""A folder that is deleted, moved or replaced during the run."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
import torch

import towerflow as tf
from tests.support.kit import Crash, assert_same_bits, checkpoints_in, crash_at, on, slow_down_the_disk, stats_in, train
from towerflow.folders import locks


def resume(*callbacks, **fields):
    return train(*callbacks, **{"kind": tf.AutoResumeTrainConfig, "max_epoch": 4, **fields})


def at(step, action, hook="trigger_step"):
    def act(self):
        if self.global_step == step:
            self.trainer.writer.wait()
            action()

    return on(**{hook: act})


def is_locked(folder):
    try:
        with contextlib.closing(locks.FolderLock(Path(folder))):
            return False
    except RuntimeError:
        return True


def unbroken():
    tf.logger.set_logger_dir("unbroken")
    return resume(tf.ModelSaver()).model, stats_in("unbroken")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


ACCIDENTS = {
    "deleted": shutil.rmtree,
    "moved": lambda folder: os.rename(folder, "elsewhere"),
    "made anew": lambda folder: (shutil.rmtree(folder), os.mkdir(folder)),
    "copied back": lambda folder: (os.rename(folder, "elsewhere"), shutil.copytree("elsewhere", folder)),
    "unlocked": lambda folder: os.unlink(f"{folder}/.lock"),
    "emptied": lambda folder: [path.unlink() for path in Path(folder).glob("[!.]*")],
}


@pytest.mark.parametrize(
    ("accident", "folder"), [(a, f) for a in ACCIDENTS for f in ("log", "own") if (a, f) != ("emptied", "own")]
)
def test_the_run_takes_its_folder_back_and_saves_at_once(accident, folder, logdir):
    def savers():
        return tf.PeriodicTrigger(tf.ModelSaver(1, checkpoint_dir=folder), every_k_steps=7), tf.MinSaver("loss")

    locked = []
    meddling = at(8, lambda: ACCIDENTS[accident](folder)), at(11, lambda: locked.append(is_locked(folder)))
    with pytest.raises(Crash):
        resume(*savers(), *meddling, crash_at(12))
    log = (logdir / "log.log").read_text()
    assert locked == [True] and log.count("was deleted, moved") == 1
    assert [log.count(f"Epoch {epoch} of 4 starts") for epoch in (1, 2, 3)] == [1, 1, 1]
    assert len(stats_in(logdir)) == 2 and checkpoints_in(folder) in ([8], [9], [10])

    model, stats = resume(*savers()).model, stats_in(logdir)
    assert torch.load(logdir / "min-loss.pt")["global_step"] == min(stats, key=lambda r: r["loss"])["global_step"]
    expected_model, expected_stats = unbroken()
    assert_same_bits(model, expected_model)
    assert stats == expected_stats


@pytest.mark.parametrize("accident", ["moved", "copied back", "unlocked"])
def test_checkpoints_that_are_queued_during_the_accident_are_deleted_in_their_turn(accident, logdir, monkeypatch):
    slow_down_the_disk(monkeypatch)
    meddle = on(trigger_step=lambda self: self.global_step == 3 and ACCIDENTS[accident](logdir))
    train(tf.PeriodicTrigger(tf.ModelSaver(1), every_k_steps=1), meddle, max_epoch=2)
    assert checkpoints_in(logdir) == [10]


def test_a_deletion_after_the_last_save_costs_no_checkpoint(logdir):
    model = train(
        tf.ModelSaver(), at(5, lambda: shutil.rmtree(logdir), "trigger"), monitors=[], extra_callbacks=[]
    ).model
    assert_same_bits(torch.load(logdir / "model-5.pt")["model"], model)


def test_a_deletion_during_a_save_does_not_end_the_run(logdir, monkeypatch):
    real, deletions = torch.save, [logdir]

    def save(*arguments):
        real(*arguments)
        while deletions:
            shutil.rmtree(deletions.pop().rename("gone"))  # at one stroke, as the chief would make its files again

    monkeypatch.setattr(torch, "save", save)
    train(tf.ModelSaver(), at(5, lambda: None, "trigger"), max_epoch=2)
    assert checkpoints_in(logdir) == [5, 10] and len(stats_in(logdir)) == 2


def test_a_best_savers_own_folder_comes_back_with_a_model(capsys):
    scores = on(trigger=lambda self: self.trainer.monitors.put_scalar("score", self.epoch_num))
    train(scores, tf.MinSaver("score", checkpoint_dir="best"), at(7, lambda: shutil.rmtree("best")), max_epoch=3)
    assert torch.load("best/min-score.pt")["global_step"] == 15
    assert "best was deleted or moved" in capsys.readouterr().out


def test_the_files_of_a_finished_run_that_takes_its_place_are_kept():
    tf.logger.set_logger_dir("other")
    train(tf.ModelSaver(), tf.MinSaver("loss"), max_epoch=3, seed=8)
    theirs = {content for name, content in contents("other").items() if name.endswith((".pt", ".json"))}
    tf.logger.set_logger_dir("log")
    resume(tf.ModelSaver(1), tf.MinSaver("loss"), at(7, lambda: (shutil.rmtree("log"), os.rename("other", "log"))))
    assert len(theirs) == 5 and theirs < set(contents("log").values()) and len(stats_in("log")) == 4


def test_if_a_live_run_takes_its_place_it_saves_beside_it_and_stops(logdir):
    with contextlib.ExitStack() as other_run:

        def take_over():
            ACCIDENTS["made anew"](logdir)
            other_run.enter_context(contextlib.closing(locks.FolderLock(logdir)))

        with pytest.raises(tf.CheckpointError, match="This run has stopped, and its files are in") as error:
            resume(tf.ModelSaver(), at(7, take_over))
    tf.logger.info("A later line.")
    (beside,) = logdir.parent.glob("log.*")
    assert os.listdir(logdir) == [".lock"] and str(beside) in str(error.value)
    assert "Epoch 1 of 4" in (beside / "log.log").read_text()

    tf.logger.set_logger_dir(beside)
    trainer = resume(tf.ModelSaver())
    model, stats = unbroken()
    assert_same_bits(trainer.model, model)
    assert trainer.starting_epoch > 1 and stats_in(beside) == stats
