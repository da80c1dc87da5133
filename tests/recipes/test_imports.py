"""A recipe can be copied: it needs few other files, and only towerflow's public names."""

import ast
import importlib

import pytest

from tests.support.kit import ROOT

SOURCES = {path.stem: path.read_text("utf-8") for path in sorted((ROOT / "recipes").glob("*.py"))}
# Each script's network file and helper file, as docs/recipes.md lists them.
NEEDS = {
    "a3c": {"a3c_networks", "a3c_games"},
    "cifar10_resnet": {"resnet", "image_utils"},
    "dcgan": {"image_utils"},
    "fashion_mnist": set(),
    "finetune_lm": set(),
    "imagenet_alexnet": {"dense_head", "image_utils"},
    "imagenet_resnet": {"resnet", "image_utils"},
    "imagenet_shufflenet": {"shufflenet", "image_utils"},
    "imagenet_vgg16": {"dense_head", "image_utils"},
    "pretrain_gpt": {"image_utils"},
    "simclr": {"resnet", "image_utils"},
}


def imports(source):
    """Yields the name that each import binds, and the dotted path that it imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((alias.asname or alias.name, prefix + alias.name) for alias in node.names)


def files_needed(name):
    direct = {path.split(".")[0] for _, path in imports(SOURCES[name])} & SOURCES.keys()
    return direct.union(*map(files_needed, direct))


def is_public(path):
    """Follows the path through the public packages and the documented modules, `logger`, `imgaug` and `dataset`."""
    holder = importlib.import_module("towerflow")
    for name in path.split(".")[1:]:
        if name.startswith("_") or name not in getattr(holder, "__all__", [name]):
            return False
        holder = getattr(holder, name)
    return True


def private_names(source):
    """Returns the internals that the source imports, or reaches as attributes of what it imports."""
    bound = {name: path for name, path in imports(source) if path.split(".")[0] == "towerflow"}
    used = set(bound.values())
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            if root in bound and rest.replace(".", "").isidentifier():
                used.add(f"{bound[root]}.{rest}")
    return sorted(path for path in used if not is_public(path))


def test_each_script_needs_at_most_a_network_file_and_a_helper():
    scripts = [name for name, source in SOURCES.items() if '__name__ == "__main__"' in source]
    assert {name: files_needed(name) for name in scripts} == NEEDS


def test_the_recipes_use_only_public_names():
    assert {name: found for name, source in SOURCES.items() if (found := private_names(source))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from towerflow.utils.checks import import_extra",
        "from towerflow import utils",
        "import towerflow.utils.gpu",
        "import towerflow as tf; tf.utils.gpu",
        "import towerflow as tf; tf.dataset.folders.absolute('.')",
        "from towerflow import dataset; dataset.folders",
    ],
)
def test_an_internal_name_is_found(source):
    assert private_names(source)
