"""The entry point."""

from towerflow.config import TrainConfig
from towerflow.train.cluster_launch import launch_on_cluster
from towerflow.train.session import launched
from towerflow.train.trainers import TowerTrainer


def launch_train_with_config(config: TrainConfig, trainer: TowerTrainer) -> None:
    """Train. Afterwards `config.model` is an ordinary module that holds the trained weights."""
    if not isinstance(config, TrainConfig) or not isinstance(trainer, TowerTrainer):
        raise TypeError(
            "Call launch_train_with_config(TrainConfig(...), SimpleTrainer()), with instances in this order."
        )
    if trainer.cluster:
        launch_on_cluster(config, trainer, trainer.cluster)
        return
    with launched(config, trainer):
        while trainer.has_work():
            trainer.advance()
