"""Starting from the meta device, sharded checkpoints, and checkpoints of only the trained weights."""

import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

import towerflow as tf
from tests.cluster.jobs import DiesOnce, FailsInTower
from tests.support.kit import Crash, assert_close, assert_same_bits, checkpoints_in, crash_at, on, seeded, sync, train
from tests.support.plain_loop import plain_loop
from tests.support.sharded_models import Deep, token_batches, token_flow
from tests.train.test_sharded import sharded
from towerflow import checkpoint
from towerflow.sharded import saving


def on_meta(kind=Deep):
    with torch.device("meta"):
        return kind()


def go_on(*callbacks, trainer, model=None, epochs=3, saver=None, **fields):
    fields = {"dataflow": token_flow(), "steps_per_epoch": 2, "max_epoch": epochs, **fields}
    saver = saver or tf.ModelSaver(2)
    return train(saver, *callbacks, model=model or on_meta(), trainer=trainer, kind=tf.AutoResumeTrainConfig, **fields)


@pytest.mark.slow
def test_a_meta_model_starts_alike_everywhere_and_resumes_under_any_trainer_on_any_devices(logdir):
    start = train(model=on_meta(), trainer=sync(4), dataflow=token_flow(), steps_per_epoch=0).model
    wanted, optimizer, _ = plain_loop(start, token_batches(), 4, 10, 7)
    average = (
        train(
            ema := tf.WeightEMA(0.5, filename=None),
            model=start,
            trainer=sync(4),
            dataflow=token_flow(),
            steps_per_epoch=10,
        )
        and ema.average
    )
    kinds = []
    for epochs, trainer in enumerate([sharded(4, 3), sharded(4, 2), sync(4, 2), sharded(4, 1), sync(4, 1)], 1):
        go_on(ema := tf.WeightEMA(0.5), trainer=trainer, epochs=epochs)
        kinds.append((logdir / f"model-{2 * epochs}.pt").is_dir())
        assert trainer.model.scale.is_meta == kinds[-1]
    assert kinds == [True, True, False, True, False] and checkpoints_in(logdir) == [8, 10]
    assert_close(trainer.model, wanted)
    assert_close(trainer.optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    assert_close(ema.average, average)
    assert not list(logdir.glob(".*partial"))


@pytest.mark.slow
def test_a_run_resumes_with_equal_bits_after_a_lost_worker_and_an_error_in_a_tower(logdir):
    wanted = go_on(trainer=sharded(4, 2), model=seeded(Deep), epochs=4, saver=tf.ModelSaver(checkpoint_dir="whole"))
    tf.logger.set_logger_dir(logdir, "d")
    for hook, message in ((FailsInTower(0, step=2), "ZeroDivision"), (DiesOnce(3, step=5), "SIGKILL")):
        (trainer := sharded(4, 2)).add_hook(hook)
        with pytest.raises(tf.TowerError, match=message):
            go_on(trainer=trainer, model=(model := seeded(Deep)), epochs=4)
        assert 2 in checkpoints_in(logdir)  # which was being written as the tower failed
    with pytest.raises(RuntimeError, match="only in its checkpoints"):
        trainer.state_dict()
    assert_same_bits(go_on(trainer=sharded(4, 2), model=model, epochs=4) and tf.read_weights(logdir), wanted.model)


def test_the_shares_are_safetensors_and_a_damaged_one_costs_only_its_checkpoint(logdir):
    wanted = go_on(trainer=sharded(2), model=seeded(Deep), epochs=2).model
    (share,) = (logdir / "model-4.pt").glob("*.safetensors")
    assert_same_bits(safetensors.torch.load_file(share)["model/embed.weight"], wanted.embed.weight.flatten())
    share.write_bytes(share.read_bytes()[:-1] + b"?")
    assert_same_bits(go_on(trainer=sharded(2), model=seeded(Deep), epochs=2).model, wanted)
    assert "model-2.pt is loaded instead" in (logdir / "log.log").read_text()


@pytest.mark.parametrize("most_copied", [0, saving.MOST_COPIED_BYTES])
def test_a_slow_write_holds_the_weights_of_its_own_step(most_copied, logdir, monkeypatch):
    write, go, seen = checkpoint.shards.write_share, threading.Event(), []
    monkeypatch.setattr(saving, "MOST_COPIED_BYTES", most_copied)
    monkeypatch.setattr(
        checkpoint.shards,
        "write_share",
        lambda *given: (seen.append(go.wait(5 if most_copied else 0.3)), write(*given))[1],
    )
    go_on(
        on(trigger_step=lambda self: self.global_step == 3 and go.set()),
        trainer=sharded(2),
        model=seeded(Deep),
        epochs=2,
    )
    assert seen[0] == bool(most_copied)  # the next update waits only for a share that was too large to copy
    assert_close(tf.read_weights(logdir / "model-2.pt"), plain_loop(seeded(Deep), token_batches(), 2, 2, 7)[0])


def test_a_full_disk_or_ruined_weights_leave_the_earlier_checkpoint(logdir, monkeypatch):
    go_on(trainer=sharded(2), epochs=1)
    ruin = on(after_epoch=lambda self: self.trainer.model.unused.bias.data[1].fill_(torch.inf))
    with pytest.raises(tf.CheckpointError, match=r"not finite in unused\.bias"):
        go_on(ruin, trainer=sharded(2), epochs=2)
    monkeypatch.setattr(checkpoint.shards, "write_share", lambda *_: Path("/dev/full").write_text("x"))
    with pytest.raises(tf.CheckpointError, match=r"No space left.*device 0"):
        go_on(trainer=sharded(2), epochs=2)
    assert checkpoints_in(logdir) == [2]


def test_a_signal_saves_and_an_emptied_model_is_not_started_afresh(logdir):
    stop = on(trigger_step=lambda self: self.global_step == 3 and os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        go_on(stop, trainer=sharded(2), model=(model := on_meta()))
    assert checkpoints_in(logdir) == [2, 3]
    tf.logger.set_logger_dir("next")
    with pytest.raises(ValueError, match="only in that run's checkpoints"):
        go_on(trainer=sharded(2), model=model)
    train(model=model, trainer=sync(2), dataflow=token_flow(), steps_per_epoch=0, session_init=tf.SmartInit(logdir))
    assert_same_bits(model, tf.read_weights(logdir))


def test_a_meta_model_that_is_stopped_early_leaves_its_last_weights(logdir):
    def stop(self):
        if self.global_step == 3:
            self.weights = self.trainer.state_dict()["model"]
            raise tf.StopTraining

    go_on(stopper := on(trigger_step=stop), trainer=sharded(2))
    assert_same_bits(tf.read_weights(logdir / "weights-3.pt"), stopper.weights)


class Adapted(Deep):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False).blocks[1].requires_grad_()


@pytest.mark.parametrize(("first", "then"), [(sync, sync), (sharded, sharded), (sharded, sync)])
def test_trained_only_leaves_out_what_never_changed_and_resumes_exactly(first, then, logdir):
    torch.save((base := seeded(Adapted)).state_dict(), "base.pt")

    def run(trainer, *more, source="base.pt"):
        nudge = on(before_epoch=lambda self: self.epoch_num == 1 and self.trainer.model.scale.data.fill_(0.7) is None)
        callbacks = [nudge, tf.WeightEMA(0.5), tf.MinSaver("loss"), *more]
        fields = {"saver": tf.ModelSaver(trained_only=True), "session_init": tf.SmartInit(source)}
        return go_on(*callbacks, trainer=trainer(2), model=on_meta(Adapted), **fields)

    with pytest.raises(Crash):
        run(first, crash_at(5))
    changed = {"scale", "mean", *(f"blocks.1.{name}" for name in base.blocks[1].state_dict())}
    for name in ("model-4.pt", "min-loss.pt", "ema.pt"):
        assert set(tf.read_weights(logdir / name)) == changed
    assert set(checkpoint.read(logdir / "model-4.pt")["callbacks"]["WeightEMA"]["average"]) == changed
    with pytest.raises(tf.CheckpointError, match=r"other values in unused\.bias"):
        run(then, source=base.state_dict() | {"unused.bias": torch.ones(2)})
    run(then)
    resumed = {name: tf.read_weights(logdir / name) for name in ("model-6.pt", "ema.pt")}
    finished = run(sync).model
    assert_same_bits(finished, base.state_dict() | resumed["model-6.pt"])
    shutil.move(logdir, "resumed")
    tf.logger.set_logger_dir("straight")
    run(then)
    straight = {name: tf.read_weights(f"straight/{name}") for name in resumed}
    assert_same_bits(resumed, straight) if first is then else assert_close(resumed, straight)
