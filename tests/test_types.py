"""What a type checker sees in a user's program."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

import towerflow as tf
from tests.support.kit import ROOT
from towerflow.config import ConfigKeywords

PROGRAM = """
import towerflow as tf

class Own(tf.Callback):
    def _trigger(self) -> None:
        self.trainer.monitors.put_scalar("step", self.trainer.global_step + 1)
        self.trainer.monitor.put_scalar("step", 1)  # wrong
        self.trainer.global_step.upper()  # wrong
        self.trainer.stop(reason=3)  # wrong

tf.TrainConfig(max_epoch=1).replace(seed=1)
tf.TrainConfig(max_epochs=1)  # wrong
tf.TrainConfig().replace(max_epochs=1)  # wrong
tf.AutoResumeTrainConfig(False, max_epoch=1)
tf.AutoResumeTrainConfig(max_epochs=1)  # wrong
tf.SimpleTrainer(threads=1)
tf.SimpleTrainer(thread=1)  # wrong
"""
TRAINERS = {kind.__name__ for kind in tf.TowerTrainer.__subclasses__() if kind.__name__ in tf.__all__}


def test_the_keywords_that_it_knows_are_the_configs_fields():
    assert list(ConfigKeywords.__annotations__) == [field.name for field in dataclasses.fields(tf.TrainConfig)]


@pytest.mark.slow
def test_it_reports_the_misspelt_names_and_no_others():
    with_towers = sorted(TRAINERS - {"SimpleTrainer"})
    program = PROGRAM + "".join(f"tf.{name}(2, devices=1)\ntf.{name}(2, device=1)  # wrong\n" for name in with_towers)
    (path := Path("program.py").resolve()).write_text(program)
    said = subprocess.run([sys.executable, "-m", "mypy", path], cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(program.splitlines(), 1) if line.endswith("# wrong")}
    assert len(with_towers) == 7 and set(map(int, re.findall(r":(\d+): error", said))) == wrong, said
