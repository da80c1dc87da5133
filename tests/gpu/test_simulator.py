"""The simulated GPU refuses what a real one refuses. Otherwise the other tests would prove nothing on it."""

import datetime
import os
import threading

import pytest
import torch
import torch.distributed as dist

from tests.gpu.kit import only_simulated
from tests.support.simulated_gpu import nccl, order, stream

pytestmark = [pytest.mark.gpu, only_simulated]


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


def test_a_download_that_does_not_block_is_there_only_after_a_wait():
    early = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    assert early.isnan().all()
    torch.cuda.synchronize()
    assert early.tolist() == [1, 1]


def test_memory_must_not_change_during_its_upload():
    source = torch.ones(2).pin_memory()
    source.to("cuda", non_blocking=True)
    source.zero_()
    with pytest.raises(RuntimeError, match="while it was being uploaded"):
        torch.cuda.synchronize()


@pytest.mark.parametrize("wait", [float, torch.Tensor.cpu, lambda x: torch.ones(1).to("cuda", non_blocking=True)])
def test_waits_are_noticed(wait, monkeypatch):
    monkeypatch.setattr(stream.queue, "forbids_waiting", True)
    with pytest.raises(RuntimeError, match="synchronizing"):
        wait(torch.ones(1, device="cuda"))


def test_freed_memory_cannot_be_used_and_comes_back_without_its_values():
    view, held = torch.ones(4, device="cuda")[2:], torch.cuda.memory_allocated()
    view.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == held - 16
    with pytest.raises(RuntimeError, match="was freed"):
        view.sum()
    view.untyped_storage().resize_(16)
    assert view.isnan().all()


def test_a_stream_must_wait_for_another_whose_memory_it_reads_or_reuses():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        ones = torch.ones(2, device="cuda")
    with pytest.raises(order.Race, match="sum reads"):
        ones.sum()
    torch.cuda.current_stream().wait_stream(side)
    assert ones.sum().is_cuda
    del ones
    with torch.cuda.stream(side), pytest.raises(order.Race, match="reuse freed memory"):
        torch.ones(2, device="cuda")


def test_foreach_over_mixed_types_launches_a_kernel_for_each_tensor():
    floats, whole = [torch.ones(2, device="cuda") for _ in range(3)], torch.ones(2, dtype=torch.int64, device="cuda")
    for tensors, launches in ((floats, 1), ([*floats, whole], 4)):
        stream.queue.launches.clear()
        torch._foreach_copy_(tensors, tensors)
        assert stream.queue.launches.total() == launches


def test_the_process_group_takes_only_its_cards_tensors_and_is_destroyed_together(monkeypatch):
    def join(rank):
        torch.cuda.set_device(rank)
        groups[rank] = nccl.Group(store, rank, 2, datetime.timedelta(seconds=30))

    monkeypatch.setitem(os.environ, "TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    store, groups = dist.HashStore(), {}
    (peer := threading.Thread(target=join, args=[1])).start()
    join(0)
    peer.join()
    for device in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="takes tensors on cuda:0"):
            groups[0].allreduce([torch.ones(2, device=device)], dist.AllreduceOptions())
    (peer := threading.Thread(target=groups[1].shutdown)).start()
    peer.join(0.3)
    assert peer.is_alive()
    groups[0].shutdown()
    peer.join()
    assert [groups[rank].ending for rank in (0, 1)] == ["destroyed"] * 2
