"""Where worker processes start, and who watches them."""

from towerflow.cluster.ray import RayCluster
from towerflow.cluster.spark import SparkCluster

__all__ = ["RayCluster", "SparkCluster"]
