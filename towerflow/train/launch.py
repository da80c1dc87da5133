"""The entry point."""

from towerflow.config import TrainConfig
from towerflow.train.base import TowerTrainer
from towerflow.train.cluster_launch import launch_on_cluster


def launch_train_with_config(config: TrainConfig, trainer: TowerTrainer) -> None:
    """Train `config.model` with the trainer. Afterwards it is an ordinary module that holds the trained weights."""
    if not isinstance(config, TrainConfig) or not isinstance(trainer, TowerTrainer):
        raise TypeError(
            "Call launch_train_with_config(TrainConfig(...), SimpleTrainer()), with instances in this order."
        )
    if trainer.cluster:
        launch_on_cluster(config, trainer, trainer.cluster)
        return
    with trainer.launched(config):
        while trainer.has_work():
            trainer.advance()
