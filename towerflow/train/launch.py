"""The entry point."""

from typing import TYPE_CHECKING

from towerflow.config import TrainConfig
from towerflow.placement import forced_devices
from towerflow.train.cluster_launch import launch_on_cluster

if TYPE_CHECKING:
    from towerflow.train.base import TowerTrainer


def launch_train_with_config(config: TrainConfig, trainer: "TowerTrainer") -> None:
    """Train `config.model` with the trainer. Afterwards it is an ordinary module that holds the trained weights."""
    if not isinstance(config, TrainConfig) or not hasattr(type(trainer), "new_session"):
        raise TypeError(
            "Call launch_train_with_config(TrainConfig(...), SimpleTrainer()), with instances in this order."
        )
    if trainer.cluster and not forced_devices():
        launch_on_cluster(config, trainer, trainer.cluster)
        return
    with trainer.launched(config):
        while trainer.has_work():
            trainer.advance()
