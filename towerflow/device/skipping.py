"""`on_nonfinite="skip"`: leaving out a step whose loss or gradient is not finite, as if it had not run."""

from typing import Any

import torch

from towerflow.device.messages import StepRequest
from towerflow.device.worker import DeviceWorker
from towerflow.forward_state.towers import Own
from towerflow.torch_utils.buffers import Packed
from towerflow.utils import notices


class SkippableStep:
    """Make it before a step's towers run, so that it can keep what `forward` may change. Then call `update`.

    On a GPU the host does not learn whether the step is skipped, where that can be avoided. The fused optimizers read
    the verdict on the card, and the buffers are chosen there.
    """

    def __init__(self, worker: DeviceWorker, request: StepRequest, towers: list[int]) -> None:
        self._worker, self._runner, self._request = worker, worker.runner, request
        state = self._runner.tower_state
        self._buffers = self._runner.buffers.pack()
        self._own = {tower: state.export(tower) if state.has_own_values else Own({}, {}) for tower in towers}
        self._runner.losses.clear()

    def update(self, sparse: bool) -> None:
        """Apply the summed gradient if it and all the losses are finite, and otherwise undo the towers' work."""
        worker, runner, request = self._worker, self._runner, self._request
        norm: Any = worker.store.gradient_norm(request.optimizer, worker.comm)
        has_bad_loss = self._has_bad_loss()
        is_bad = ~norm.isfinite() | has_bad_loss
        after = None if runner.device_type == "cpu" else runner.buffers.pack()
        if after is None or self._must_wait(sparse, after):
            if is_bad := bool(is_bad):
                self._undo()
        else:
            self._undo_if(is_bad, after)
        if runner.settings.precision == "fp16":
            if is_bad and not has_bad_loss:
                worker.store.note_overflow()
            norm = None  # it has the loss scale in it
        worker.store.update(request.optimizer, worker.comm, sparse, skip=is_bad, norm=norm)
        runner.scalars.add_verdict(request, is_bad)

    def _has_bad_loss(self) -> Any:
        runner, comm = self._runner, self._worker.comm
        if runner.device_type == "cpu":
            return comm.has_bad_loss
        losses = [loss.float().reshape(1) for loss in runner.losses] or [torch.zeros(1, device=runner.device)]
        count = (~torch.cat(losses).isfinite()).sum(0, keepdim=True, dtype=torch.float32)
        comm.all_reduce([count])
        return count[0] > 0

    def _must_wait(self, sparse: bool, buffers: Packed) -> bool:
        runner, layouts = self._runner, (self._buffers[0], buffers[0])
        reason = self._worker.store.why_host_must_decide(self._request.optimizer, sparse)
        if runner.tower_state.has_own_values:
            reason = "forward keeps values in attributes or metrics"
        elif runner.buffers.added() or any(
            torch.is_tensor(a) or torch.is_tensor(b) or a != b for a, b in zip(*layouts, strict=True)
        ):
            reason = "the model has buffers that are sparse, or that forward adds or resizes"
        if reason and self._worker.store.updates:  # the first update has to create the optimizer's state
            notices.warn_once(f'With on_nonfinite="skip", the host has to wait for the GPU in a step where {reason}.')
        return reason is not None

    def _undo(self) -> None:
        runner = self._runner
        runner.buffers.set_added({})
        runner.buffers.unpack(self._buffers)
        runner.undo_writes()
        runner.tower_state.load(self._own)

    def _undo_if(self, is_bad: torch.Tensor, after: Packed) -> None:
        layout, before = self._buffers
        chosen = {
            dtype: torch.where(is_bad, before[dtype].view(torch.uint8), flat.view(torch.uint8)).view(dtype)
            for dtype, flat in after[1].items()
        }
        self._runner.buffers.unpack((layout, chosen))
        self._runner.undo_writes(only_if=is_bad)
