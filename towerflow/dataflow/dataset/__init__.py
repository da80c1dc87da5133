"""Flows over datasets on disk."""

from towerflow.dataflow.dataset.image_folder import ImageFolder

__all__ = ["ImageFolder"]
