"""The loss and the optimizer for subclasses of `imagenet.ImageNetRecipe`. They are defined in image_utils.py."""

from image_utils import DecayLoss, loss_and_errors, sgd

__all__ = ["DecayLoss", "loss_and_errors", "sgd"]
