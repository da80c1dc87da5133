"""A sample of `tools/sweep.py`, and proof that its comparison notices a wrong result."""

import subprocess
import sys

import pytest

import sweep
from sweeping.case import ONE_ROW, ROWS_EACH
from sweeping.compare import Comparison, compare
from towerflow.channels_last import audit, layout

SAMPLE = {
    "plain": "torch/cyclegan torch/wgan-gp torch/unet torch/rgb-residual-block torch/lstm torch/transformer "
    "torchvision/retinanet torchvision/lraspp torchvision/shufflenet",
    "third-party": "timm/convnext timm/resnet-dropblock timm/xcit transformers/llama transformers/segformer "
    "optimizer/timm-adamp optimizer/timm-lion optimizer/transformers-adafactor optimizer/pytorch-optimizer-sm3",
}


@pytest.mark.slow
@pytest.mark.parametrize("names", SAMPLE.values(), ids=SAMPLE)
def test_a_sample_agrees_with_the_plain_loop(names):
    done = subprocess.run([sys.executable, sweep.__file__, *names.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {line.split()[1] for line in done.stdout.splitlines() if line.startswith("ok")} == set(names.split())
    assert "channels_last on" in done.stdout and "channels_last off" in done.stdout


def test_it_notices_channels_last_that_is_taken_on_trust(monkeypatch):
    (case,) = sweep.select(["torch/dropout-after-convolution"])
    assert compare(case, ONE_ROW).failure is None
    monkeypatch.setattr(audit, "audit", lambda *_: None)
    monkeypatch.setattr(layout, "known_hazard", lambda _: None)
    assert "differ" in compare(case, ONE_ROW).failure


def test_it_notices_one_tensor_that_is_off_by_a_hundredth():
    (case,) = sweep.select(["torch/lstm"])
    comparison = Comparison(case, ROWS_EACH)
    changes, name = comparison.in_plain_loop(), comparison.weights[-1]
    assert comparison.judge(changes).failure is None
    assert name in comparison.judge(changes | {name: changes[name] * 1.01}).failure
