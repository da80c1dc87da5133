"""`towerflow replay`: running one step of a training script again, to look at it."""

from towerflow.replay.script import replay
from towerflow.replay.session import Wishes

__all__ = ["Wishes", "replay"]
