#!/usr/bin/env python
"""Kill a training run with SIGKILL at random moments, resume it each time, and compare it with an unbroken run.

The victim is the chief or a worker; the moment is in a step, a save or a validation; each launch has 1 or 2 devices.
"""

import argparse
import collections
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch

JOB = Path(__file__).with_name("soak_job.py")
KILLS_PER_RUN = 5


def start(folder: Path, devices: int, streamed: int, saver_at: int) -> psutil.Popen:
    options = ["--devices", str(devices), "--streamed", str(streamed), "--saver-at", str(saver_at)]
    command = [sys.executable, str(JOB), str(folder), *options]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(job: psutil.Popen) -> None:
    output = job.communicate(timeout=300)[0]
    if job.returncode:
        raise SystemExit(f"A run that was left alone failed:\n{output}")


def await_moment(job: psutil.Popen, folder: Path, phase: str, rng: random.Random) -> bool:
    """False if the run ends first."""
    wanted, skip = ("validation", 0) if phase == "validation" else ("step", rng.randrange(9))
    sightings = (line for line in job.stdout if line == f"PHASE {wanted}\n")
    if any(next(sightings, None) is None for _ in range(skip + 1)):
        return False
    while phase == "save" and not any(folder.glob(".*.pt.partial")):
        if job.poll() is not None:
            return False
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 0.005 if phase == "save" else 0.025))
    return job.poll() is None


def kill(job: psutil.Popen, aim_at_worker: bool) -> str | None:
    """Returns who was killed, or None if the run was already past harm."""
    try:
        workers = job.children()
        victim = workers[0] if aim_at_worker and workers else job
        victim.kill()
    except psutil.NoSuchProcess:
        finish(job)
        return None
    # The pipe ends only once the chief and all of its children are gone.
    output = job.communicate(timeout=10)[0]
    if job.returncode == 0:
        return None
    if victim is not job and "was killed by SIGKILL" not in output + Path(job.args[2], "log.log").read_text():
        raise SystemExit(f"The chief did not report its worker's death:\n{output}")
    return "chief" if victim is job else "worker"


def outcome(folder: Path) -> dict[str, Any]:
    last = torch.load(folder / (folder / "checkpoint").read_text().strip(), weights_only=True)
    best = torch.load(folder / "min-error.pt", weights_only=True)

    def bits(tensors: dict[str, torch.Tensor]) -> dict[str, bytes]:
        return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}

    return {
        "steps": (last["global_step"], best["global_step"]),
        "weights": bits(last["model"]),
        "best weights": bits(best["model"]),
        "optimizer state": {index: bits(state) for index, state in last["optimizer"]["state"].items()},
        "parameter groups": last["optimizer"]["param_groups"],
        "stats": json.loads((folder / "stats.json").read_text()),
        "files": sorted(path.name for path in folder.iterdir() if path.suffix in (".pt", ".partial")),
    }


def soak(kills: int, seed: int, scratch: Path) -> collections.Counter[tuple[str, str]]:
    rng = random.Random(seed)
    done: collections.Counter[tuple[str, str]] = collections.Counter()
    unbroken = {}
    run = 0
    while done.total() < kills:
        run += 1
        folder, streamed, saver_at = scratch / f"run-{run}", (run + seed) % 2, rng.randrange(5)
        if streamed not in unbroken:
            finish(start(scratch / f"unbroken-{streamed}", 1, streamed, 0))
            unbroken[streamed] = outcome(scratch / f"unbroken-{streamed}")
        for _ in range(min(KILLS_PER_RUN, kills - done.total())):
            phase, aim_at_worker = ("step", "save", "validation")[done.total() % 3], rng.random() < 0.4
            job = start(folder, 2 if aim_at_worker else rng.choice((1, 2)), streamed, saver_at)
            if not await_moment(job, folder, phase, rng):
                finish(job)
                break
            if victim := kill(job, aim_at_worker):
                done[victim, phase] += 1
        finish(start(folder, rng.choice((1, 2)), streamed, saver_at))
        if differing := [what for what, value in outcome(folder).items() if value != unbroken[streamed][what]]:
            raise SystemExit(f"Run {run} differs from the unbroken run in: {', '.join(differing)}. See {folder}.")
        print(f"Run {run} equals the unbroken run; {done.total()} kills so far.", flush=True)
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs in this new folder")
    args = parser.parse_args()
    if args.keep:
        args.keep.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        done = soak(args.kills, args.seed, args.keep or Path(scratch))
    for (victim, phase), count in sorted(done.items()):
        print(f"{count:4} kills of the {victim} in a {phase}")
    print(f"All runs ended with the same bits and stats, after {done.total()} kills.")


if __name__ == "__main__":
    main()
