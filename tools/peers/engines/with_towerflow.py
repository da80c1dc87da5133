"""towerflow, with a plain config, its default callbacks and monitors, and a log folder."""

import towerflow as tf
from peers.case import EPOCH_STEPS
from peers.engines.clock import Clock
from peers.work import Work, loss_of


def launch(work: Work, callbacks: list[tf.Callback]) -> None:
    case = work.case
    tf.logger.set_logger_dir("log")
    config = tf.TrainConfig(
        model=tf.ModelDesc.wrap(work.net, loss_of, work.optimizer),
        dataflow=tf.BatchData(tf.DataFromArrays(work.x, work.y, shuffle=case.shuffle), case.batch),
        callbacks=callbacks,
        steps_per_epoch=EPOCH_STEPS,
    )
    if case.towers == 1:
        tf.launch_train_with_config(config, tf.SimpleTrainer(threads=1))
    else:
        tf.launch_train_with_config(config, tf.SyncMultiGPUTrainer(case.towers, devices=case.devices, threads=1))


def train(work: Work, clock: Clock) -> None:
    class Tick(tf.Callback):
        def _trigger_step(self) -> None:
            clock.tick()

    launch(work, [Tick()])
