"""Fashion-MNIST under towerflow, on two devices."""

import torch
import torch.nn.functional as F

import towerflow as tf
from peers.case import write_result
from peers.programs import job


class Model(tf.ModelDesc):
    def __init__(self) -> None:
        super().__init__()
        self.net = job.network()

    def forward(self, image: torch.Tensor, label: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.net(image[:, None])
        return {"loss": F.cross_entropy(logits, label), "wrong": logits.argmax(1) != label}

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), job.RATE)


epochs, steps = job.length()
tf.logger.set_logger_dir("log")
test = tf.BatchData(tf.dataset.FashionMnist("test", shuffle=False), job.VALIDATION_BATCH)
config = tf.TrainConfig(
    model=Model(),
    dataflow=tf.BatchData(tf.dataset.FashionMnist("train"), job.BATCH),
    callbacks=[
        tf.ModelSaver(),
        tf.ScheduledHyperParamSetter("learning_rate", [(job.EPOCHS_AT_RATE, job.LAST_RATE)]),
        tf.DataParallelInferenceRunner(test, [tf.ClassificationError("wrong", "val-error")]),
    ],
    steps_per_epoch=steps,
    max_epoch=epochs,
)
tf.launch_train_with_config(config, trainer := tf.SyncMultiGPUTrainer(2, devices=2))
write_result(accuracy=1 - trainer.monitors.get_latest("val-error"))
