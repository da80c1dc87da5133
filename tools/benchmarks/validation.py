"""The endless loops of the row `validation`, in which the timer's step is one pass over the data."""

import itertools

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import towerflow as tf
from benchmarks.engines import init_process_group, launch, to_channels_last
from benchmarks.timers import StepTimer
from benchmarks.workloads import Workload, loss_of

TRAINING_STEPS = 8  # before the first pass, so that each engine has the model as training leaves it


def train_briefly(work: Workload) -> None:
    model, optimizer = DistributedDataParallel(work.net), work.optimizer(work.net.parameters())
    for x, y in itertools.islice(work, TRAINING_STEPS):
        optimizer.zero_grad()
        loss_of(model, x, y).backward()
        optimizer.step()
    for buffer in work.net.buffers():  # each rank has added its own last batch to BatchNorm's statistics
        dist.broadcast(buffer, 0)


def by_hand(work: Workload, timer: StepTimer, *, tuned: bool) -> None:
    """Give each rank its share of the batches, as views of the data, and all-reduce the sums once in a pass."""
    init_process_group(work)
    if tuned:
        to_channels_last(work)
    train_briefly(work)
    work.net.eval()
    batches = list(zip(work.x.split(work.spec.batch), work.y.split(work.spec.batch), strict=True))
    with torch.no_grad():
        while True:
            total, rows = 0.0, 0
            for x, y in batches[work.rank :: work.spec.devices]:
                total += loss_of(work.net, x, y).item() * len(x)
                rows += len(x)
            dist.all_reduce(sums := torch.tensor([total, rows], dtype=torch.float64))
            timer.loss = float(sums[0] / sums[1])
            timer.tick()


def with_towerflow(work: Workload, timer: StepTimer) -> None:
    """Train for one short epoch, and then repeat the validation that follows it."""

    class Repeated(tf.DataParallelInferenceRunner):
        """Validates without end, and tells the timer of each pass."""

        def _trigger(self) -> None:
            while True:
                super()._trigger()
                timer.loss = self.trainer.monitors.get_latest("validation_loss")
                timer.tick()

    flow = tf.BatchData(tf.DataFromArrays(work.x, work.y, shuffle=False), work.spec.batch, remainder=True)
    launch(work, [Repeated(flow, tf.ScalarStats("loss"))], steps_per_epoch=TRAINING_STEPS)


def run(name: str, work: Workload, timer: StepTimer) -> None:
    """Run one rank of the named engine."""
    if name == "towerflow":
        with_towerflow(work, timer)
    else:
        by_hand(work, timer, tuned=name == "by-hand-tuned")
