"""Augmentation of HWC images with values from 0 to 255."""

from towerflow.dataflow.imgaug.base import AugmentorList, ImageAugmentor, MapImage, RandomOrderAug
from towerflow.dataflow.imgaug.colour import BrightnessScale, Contrast, Lighting, Saturation, ToFloat32, ToUint8
from towerflow.dataflow.imgaug.geometry import CenterCrop, Flip, GoogleNetRandomCropAndResize, ResizeShortestEdge

__all__ = [
    "AugmentorList",
    "BrightnessScale",
    "CenterCrop",
    "Contrast",
    "Flip",
    "GoogleNetRandomCropAndResize",
    "ImageAugmentor",
    "Lighting",
    "MapImage",
    "RandomOrderAug",
    "ResizeShortestEdge",
    "Saturation",
    "ToFloat32",
    "ToUint8",
]
