"""The loop, the trainers, and the launch."""

from towerflow.config import AutoResumeTrainConfig, TrainConfig
from towerflow.device.hooks import TowerHook
from towerflow.device.step import DeviceStep
from towerflow.errors import CheckpointError, StopTraining, TowerError
from towerflow.model import ModelDesc
from towerflow.ranks.functions import gather_rows
from towerflow.strategies.base import Strategy
from towerflow.train.base import TowerTrainer, Trainer
from towerflow.train.launch import launch_train_with_config
from towerflow.train.own_loop import distribute_data, scale_learning_rate
from towerflow.train.trainers import (
    AsyncMultiGPU,
    AsyncMultiGPUTrainer,
    ParameterAveragingTrainer,
    SharedGradientsTrainer,
    SimpleTrainer,
    SyncMultiGPU,
    SyncMultiGPUTrainer,
    SyncMultiGPUTrainerParameterServer,
    SyncMultiGPUTrainerReplicated,
    SyncMultiGPUTrainerSharded,
)

__all__ = [
    "AsyncMultiGPU",
    "AsyncMultiGPUTrainer",
    "AutoResumeTrainConfig",
    "CheckpointError",
    "DeviceStep",
    "ModelDesc",
    "ParameterAveragingTrainer",
    "SharedGradientsTrainer",
    "SimpleTrainer",
    "StopTraining",
    "Strategy",
    "SyncMultiGPU",
    "SyncMultiGPUTrainer",
    "SyncMultiGPUTrainerParameterServer",
    "SyncMultiGPUTrainerReplicated",
    "SyncMultiGPUTrainerSharded",
    "TowerError",
    "TowerHook",
    "TowerTrainer",
    "TrainConfig",
    "Trainer",
    "distribute_data",
    "gather_rows",
    "launch_train_with_config",
    "scale_learning_rate",
]
