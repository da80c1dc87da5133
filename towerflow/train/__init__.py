"""The loop, the trainers, and the launch."""

from towerflow.config import AutoResumeTrainConfig, TrainConfig
from towerflow.device.hooks import TowerHook
from towerflow.errors import CheckpointError, StopTraining, TowerError
from towerflow.model import ModelDesc
from towerflow.strategies.asynchronous import AsyncMultiGPU, AsyncMultiGPUTrainer
from towerflow.strategies.synchronous import (
    SimpleTrainer,
    SyncMultiGPU,
    SyncMultiGPUTrainer,
    SyncMultiGPUTrainerParameterServer,
    SyncMultiGPUTrainerReplicated,
)
from towerflow.train.averaging import ParameterAveragingTrainer
from towerflow.train.launch import launch_train_with_config
from towerflow.train.loop import Trainer
from towerflow.train.own_loop import distribute_data, scale_learning_rate
from towerflow.train.shared_gradients import SharedGradientsTrainer
from towerflow.train.trainers import TowerTrainer

__all__ = [
    "AsyncMultiGPU",
    "AsyncMultiGPUTrainer",
    "AutoResumeTrainConfig",
    "CheckpointError",
    "ModelDesc",
    "ParameterAveragingTrainer",
    "SharedGradientsTrainer",
    "SimpleTrainer",
    "StopTraining",
    "SyncMultiGPU",
    "SyncMultiGPUTrainer",
    "SyncMultiGPUTrainerParameterServer",
    "SyncMultiGPUTrainerReplicated",
    "TowerError",
    "TowerHook",
    "TowerTrainer",
    "TrainConfig",
    "Trainer",
    "distribute_data",
    "launch_train_with_config",
    "scale_learning_rate",
]
