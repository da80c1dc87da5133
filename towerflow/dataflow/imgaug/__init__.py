"""Augmentation of HWC images with values from 0 to 255."""

from towerflow.dataflow.imgaug.base import AugmentorList, ImageAugmentor, MapImage, RandomOrderAug
from towerflow.dataflow.imgaug.colour import BrightnessScale, Contrast, Lighting, Saturation, ToFloat32, ToUint8
from towerflow.dataflow.imgaug.geometry import (
    CenterCrop,
    CenterPaste,
    Flip,
    GoogleNetRandomCropAndResize,
    RandomCrop,
    ResizeShortestEdge,
)

__all__ = [
    "AugmentorList",
    "BrightnessScale",
    "CenterCrop",
    "CenterPaste",
    "Contrast",
    "Flip",
    "GoogleNetRandomCropAndResize",
    "ImageAugmentor",
    "Lighting",
    "MapImage",
    "RandomCrop",
    "RandomOrderAug",
    "ResizeShortestEdge",
    "Saturation",
    "ToFloat32",
    "ToUint8",
]
