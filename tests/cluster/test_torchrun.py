"""One unchanged script under real torchrun, on one host and on two network namespaces."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.hosts import two_hosts
from tests.support.kit import ROOT, Noisy, assert_close, is_gone, seeded, sync, train, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.sealed]
LINK_TIMEOUT = 3
SCRIPT = """
import os, pathlib, sys
from tests.cluster.jobs import DiesOnce
from tests.support.kit import *

def hold(self):
    if self.global_step == 5 and sys.argv[1] == "hold":
        pathlib.Path("holding").touch()
        wait_until(pathlib.Path("go").exists, 60)

tf.logger.set_logger_dir("log")
trainer = tf.SyncMultiGPUTrainer(4)
if sys.argv[1] == "die":
    trainer = trainer if pathlib.Path("died").exists() else tf.SyncMultiGPUTrainerSharded(4)
    trainer.add_hook(DiesOnce(3, step=5))
callbacks = tf.ModelSaver(), on(trigger_step=hold)
flow = tf.MultiProcessRunner(line_flow(), 4, 2)
train(*callbacks, model=seeded(Noisy), trainer=trainer, dataflow=flow, kind=tf.AutoResumeTrainConfig, max_epoch=4)
torch.save(trainer.model.state_dict(), "trained.pt")
print("After the launch")
"""


class Node:
    """One torchrun, in a working folder of its own."""

    def __init__(self, folder, flags, mode, prefix=()):
        self.folder = Path(folder).absolute()
        self.folder.mkdir(exist_ok=True)
        (self.folder / "train.py").write_text(SCRIPT)
        command = [*prefix, sys.executable, "-m", "torch.distributed.run", *flags.split(), "train.py", mode]
        path = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
        environment = {**os.environ, "PYTHONPATH": path, "TOWERFLOW_LINK_TIMEOUT": str(LINK_TIMEOUT)}
        with open(self.folder / "output", "w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.process = psutil.Popen(command, cwd=self.folder, env=environment, **streams)

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def wait_for_hold(self):
        wait_until(lambda: (self.folder / "holding").exists() or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.output

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (self.process, *self.process.children(recursive=True)):
                process.send_signal(signal.SIGKILL)
        self.process.wait()

    def assert_finishes_like_a_local_run(self):
        assert self.process.wait(120) == 0, self.output
        expected = train(model=seeded(Noisy), trainer=sync(4), max_epoch=4).model
        assert_close(torch.load(self.folder / "trained.pt"), expected, 1e-4)
        assert self.output.count("After the launch") == 1


@pytest.fixture
def start():
    nodes = []
    yield lambda *arguments: nodes.append(Node(*arguments)) or nodes[-1]
    for node in nodes:
        node.kill()


def start_two(start, hosts, mode, processes=1):
    flags = f"--nnodes 2 --nproc-per-node {processes} --master-addr {hosts[0].address} --node-rank"
    return [start(host.name, f"{flags} {rank}", mode, host.prefix) for rank, host in enumerate(hosts)]


def test_four_towers_on_two_processes_give_the_local_weights_though_torchrun_restarts_them(start):
    node = start("node", "--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port 29411", "die")
    node.assert_finishes_like_a_local_run()
    assert (node.folder / "died").exists() and node.output.count("Epoch 1 of 4") == 1
    assert (node.folder / "log/model-2.pt").is_dir()  # the first attempt was sharded


def test_a_killed_host_ends_the_other_and_the_run_finishes_on_one(start):
    with two_hosts() as hosts:
        alpha, beta = start_two(start, hosts, "hold")
        alpha.wait_for_hold()
        for node in (alpha, beta):  # data processes are divided only among the devices of one machine
            assert [len(rank.children()) for rank in node.process.children()] == [2]
        beta.kill()
        wait_until(lambda: "Device 1 (cpu on beta, towers 2 to 3) was lost" in alpha.output)
        (alpha.folder / "go").touch()
        assert alpha.process.wait(30) == 1
        start(
            "alpha", "--master-addr 127.0.0.1 --master-port 29411", "finish", hosts[0].prefix
        ).assert_finishes_like_a_local_run()
    assert "Epoch 1 of 4" not in alpha.output


def test_a_cut_link_ends_both_hosts_and_the_run_finishes_when_it_is_back(start):
    with two_hosts() as hosts:
        alpha, beta = start_two(start, hosts, "hold")
        alpha.wait_for_hold()
        workers = [*alpha.process.children(), *beta.process.children()]
        hosts[1].ip("link set cable down")
        (alpha.folder / "go").touch()
        wait_until(lambda: all(map(is_gone, workers)), LINK_TIMEOUT + 10)
        assert f"towers 2 to 3) was lost: it has not answered for {LINK_TIMEOUT} seconds" in alpha.output
        assert f"the chief was lost: it has not answered for {LINK_TIMEOUT} seconds" in beta.output
        assert [node.process.wait(30) for node in (alpha, beta)] == [1, 1]
        hosts[1].ip("link set cable up")
        alpha, beta = start_two(start, hosts, "finish", processes=2)  # with four, workers also connect to each other
        alpha.assert_finishes_like_a_local_run()
        assert beta.process.wait(30) == 0, beta.output
    assert "Epoch 1 of 4" not in alpha.output
    assert sorted(path.name for path in beta.folder.iterdir()) == ["output", "train.py"]


def test_the_manuals_slurm_script_gives_torchrun_all_of_a_nodes_cores():
    script = re.search(r"```sh\n(#!/bin/bash\n.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)[1]
    stand_ins = 'srun() { echo "$@"; }; scontrol() { echo first; }; SLURM_CPUS_ON_NODE=96\n'
    command = subprocess.run(["bash", "-c", stand_ins + script], capture_output=True, text=True, check=True).stdout
    assert re.search("^#SBATCH .*--exclusive", script, re.MULTILINE)
    assert command.startswith("--cpus-per-task 96 torchrun ")
