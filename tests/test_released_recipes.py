"""Users copy the recipes, so whatever a released recipe imports from towerflow must stay importable."""

import pytest

# From the recipes of commits deeeb79 and 6137d68. The last two check what those use of the modules they import.
IMPORTS = """
import towerflow as tf
from towerflow import dataset, imgaug, logger
from towerflow.dataflow.dataset.classes import read_classes
from towerflow.dataflow.dataset.folders import PART_NAMES, class_folders, default_folder, images_under, part_folder
from towerflow.dataflow.dataset.image_source import ImageFiles
from towerflow.sessinit import read_weights, without_wrappers
from towerflow.utils import process, seeding
from towerflow.utils.channel import Channel, PeerLost
from towerflow.utils.checks import import_extra
from towerflow.utils.concurrency import StoppableThread
from towerflow.utils.linux import usable_cores
from towerflow.utils.process import set_activity
from towerflow.utils.text import numbered_lines, read_text
from towerflow.utils.process import Child
from towerflow.utils.seeding import derive
"""


@pytest.mark.parametrize("statement", IMPORTS.strip().splitlines())
def test_an_import_of_a_released_recipe_still_resolves(statement):
    exec(statement, {})
