"""Orca's Estimator, as a thin layer over TrainConfig and PerTowerInput."""

from towerflow.estimator.estimator import Estimator
from towerflow.estimator.settings import create_config

__all__ = ["Estimator", "create_config"]
