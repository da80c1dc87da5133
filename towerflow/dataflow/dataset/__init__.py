"""Flows over datasets on disk."""

from towerflow.dataflow.dataset.cifar import Cifar10, Cifar100
from towerflow.dataflow.dataset.classes import read_classes
from towerflow.dataflow.dataset.folders import class_folders, default_folder, part_folder
from towerflow.dataflow.dataset.ilsvrc import ILSVRC12, ILSVRC12Files
from towerflow.dataflow.dataset.image_folder import ImageFolder, UnlabelledImages
from towerflow.dataflow.dataset.image_list import ImageList
from towerflow.dataflow.dataset.image_pack import ImagePack, pack_images
from towerflow.dataflow.dataset.mnist import FashionMnist, Mnist
from towerflow.dataflow.dataset.parts import find_classes, open_part

__all__ = [
    "ILSVRC12", "Cifar10", "Cifar100", "FashionMnist", "ILSVRC12Files", "ImageFolder", "ImageList", "ImagePack",
    "Mnist", "UnlabelledImages", "class_folders", "default_folder", "find_classes", "open_part", "pack_images",
    "part_folder", "read_classes",
]  # fmt: skip
