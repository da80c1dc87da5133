"""The wheel, built from the sdist, in an environment that has the core dependencies and nothing else."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import towerflow as tf
from tests.support.kit import ROOT, stats_in
from tests.test_docs import examples

pytestmark = pytest.mark.slow


def run(*command, status=0):
    # One would let the checkout in, and the other makes setuptools warn.
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")}
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)
    assert result.returncode == status, result.stdout
    return result.stdout


def build_wheel():
    """From a copy, as a build leaves files behind and takes the checkout's old list of them into account."""
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "dist", "train_log"))
    log = run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source")
    assert "Building wheel from sdist" in log
    assert [line for line in log.splitlines() if "warning" in line.lower()] == []
    return Path(f"dist/towerflow-{tf.__version__}-py3-none-any.whl")


def dependencies(distribution, extras=()):
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield (needed := metadata.distribution(requirement.name))
            yield from dependencies(needed, requirement.extras)


def link(distribution, site):
    """Installing torch again would take gigabytes."""
    for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (site / name).exists():
            (site / name).symlink_to(distribution.locate_file(name))


def install(wheel, folder):
    venv.create(folder, symlinks=True)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-index", "--no-deps", wheel)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    (installed,) = metadata.distributions(name="towerflow", path=[str(site)])
    for distribution in {needed.name: needed for needed in dependencies(installed)}.values():
        link(distribution, site)
    return folder / "bin/python", folder / "bin/towerflow"


def test_the_wheel_works_with_only_the_core_dependencies(tmp_path):
    wheel = build_wheel()
    names = set(zipfile.ZipFile(wheel).namelist())
    own = {str(path.relative_to("source")) for path in Path("source/towerflow").rglob("*.*") if path.suffix != ".pyc"}
    assert {name for name in names if ".dist-info/" not in name} == own and "towerflow/py.typed" in own
    assert any(name.endswith("/LICENSE") for name in names)

    python, towerflow = install(wheel, tmp_path / "environment")
    example = examples(ROOT / "README.md")[0]
    assert "SyncMultiGPUTrainer(4)" in example
    ending = "import towerflow.estimator; print(towerflow.__file__)"
    Path("example.py").write_text(example.replace("Trainer(4)", "Trainer(4, devices=['cpu', 'cpu'])") + ending)
    assert str(tmp_path / "environment") in run(python, "example.py").splitlines()[-1]
    assert stats_in("train_log/demo")[-1]["val-error"] < 0.1

    assert run(towerflow, "--version") == f"towerflow {tf.__version__}\n"
    assert torch.__version__ in run(towerflow, "env")
    assert "checksum matches" in run(towerflow, "inspect", "train_log/demo")
    run(python, "-m", "towerflow", "export", "train_log/demo", "weights.pt")
    assert "net.0.weight" in torch.load("weights.pt")
    (hint,) = run(towerflow, "report", "train_log/demo", status=1).splitlines()
    assert "pip install" in hint
