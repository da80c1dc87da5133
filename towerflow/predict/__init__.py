"""Running a model on arrays: on live weights, on saved ones, and in batches for many callers."""

from towerflow.predict.batching import MultiThreadAsyncPredictor
from towerflow.predict.offline import OfflinePredictor, PredictConfig
from towerflow.predict.predictor import Predictor

__all__ = ["MultiThreadAsyncPredictor", "OfflinePredictor", "PredictConfig", "Predictor"]
