"""The loop, the trainers, and the launch."""

from towerflow.config import AutoResumeTrainConfig, TrainConfig
from towerflow.model import ModelDesc
from towerflow.train.launch import launch_train_with_config
from towerflow.train.loop import Trainer
from towerflow.train.synchronous import (
    SimpleTrainer,
    SyncMultiGPU,
    SyncMultiGPUTrainer,
    SyncMultiGPUTrainerParameterServer,
    SyncMultiGPUTrainerReplicated,
)
from towerflow.train.tower_trainer import TowerTrainer
from towerflow.utils.errors import CheckpointError, StopTraining, TowerError

__all__ = [
    "AutoResumeTrainConfig",
    "CheckpointError",
    "ModelDesc",
    "SimpleTrainer",
    "StopTraining",
    "SyncMultiGPU",
    "SyncMultiGPUTrainer",
    "SyncMultiGPUTrainerParameterServer",
    "SyncMultiGPUTrainerReplicated",
    "TowerError",
    "TowerTrainer",
    "TrainConfig",
    "Trainer",
    "launch_train_with_config",
]
