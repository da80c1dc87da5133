"""What a script sets on torch in the chief holds in every worker."""

import pytest
import torch

from tests.support.kit import Line, assert_same_bits, on, run_script, sync, train

SCRIPT = """
from tests.support import warm_start
from tests.support.kit import *
from towerflow.processes import process

def settings():
    cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    operators = cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    switches = cuda.flash_sdp_enabled(), torch.backends.mha.get_fastpath_enabled(), cudnn.benchmark
    return [each.fp32_precision for each in operators], switches, cuda.matmul.allow_bf16_reduced_precision_reduction

class Compares(Line):
    def forward(self, x, y):
        assert settings() == self.wanted, (settings(), self.wanted)
        return super().forward(x, y)

if __name__ == "__main__":
    process.subprocess, backends, model = warm_start.stand_in, torch.backends, Compares()
    for line in sys.argv[1:]:
        before = settings()
        exec(line)
        model.wanted = settings()
        assert model.wanted != before, line
        train(model=model, trainer=sync(2, 2), steps_per_epoch=1)
"""
LINES = [
    "torch.set_float32_matmul_precision('high')",
    "backends.cudnn.allow_tf32 = False",
    "backends.cudnn.benchmark = True; backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
    "backends.cuda.enable_flash_sdp(False); backends.mha.set_fastpath_enabled(False)",
    "backends.cudnn.conv.fp32_precision = 'tf32'",
    "backends.cudnn.conv.fp32_precision = backends.cuda.matmul.fp32_precision = 'ieee'",
    "backends.mkldnn.conv.fp32_precision = backends.mkldnn.matmul.fp32_precision = 'bf16'",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'ieee'",
]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has no per-operator precision")
def test_precisions_and_kernel_choices_reach_the_workers():
    assert run_script(SCRIPT, *LINES).count("Training has finished") == len(LINES)


@pytest.mark.slow
def test_a_setting_that_a_callback_changes_reaches_the_workers(request):
    class Depends(Line):
        def forward(self, x, y):
            return super().forward(x, y + torch.backends.mha.get_fastpath_enabled())

    request.addfinalizer(lambda: torch.backends.mha.set_fastpath_enabled(True))
    switch = on(before_epoch=lambda self: torch.backends.mha.set_fastpath_enabled(self.epoch_num != 2))
    models = [Depends(), Depends()]
    models[1].load_state_dict(models[0].state_dict())
    for devices, model in enumerate(models, 1):
        train(switch, model=model, trainer=sync(2, devices), max_epoch=3)
    assert_same_bits(*models)
