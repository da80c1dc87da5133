"""Flows over datasets on a disk or behind a URL."""

from towerflow.dataflow.dataset.classes import read_classes
from towerflow.dataflow.dataset.downloads import Cifar10, Cifar100, FashionMnist, Mnist
from towerflow.dataflow.dataset.folders import ImageFolder, UnlabelledImages, class_folders, default_folder, part_folder
from towerflow.dataflow.dataset.ilsvrc import ILSVRC12, ILSVRC12Files
from towerflow.dataflow.dataset.image_list import ImageList
from towerflow.dataflow.dataset.json_lines import JsonLines
from towerflow.dataflow.dataset.packs import ImagePack, find_classes, open_part, pack_images
from towerflow.dataflow.dataset.parquet import Parquet
from towerflow.dataflow.dataset.tar_shards import TarShards
from towerflow.dataflow.dataset.tokens import Tokens

__all__ = [
    "ILSVRC12", "Cifar10", "Cifar100", "FashionMnist", "ILSVRC12Files", "ImageFolder", "ImageList", "ImagePack",
    "JsonLines", "Mnist", "Parquet", "TarShards", "Tokens", "UnlabelledImages", "class_folders", "default_folder",
    "find_classes", "open_part", "pack_images", "part_folder", "read_classes",
]  # fmt: skip
