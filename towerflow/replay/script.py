"""Running the user's script in this process, with its launches turned into a replay."""

import contextlib
import functools
import importlib.util
import os
import runpy
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch

from towerflow.errors import ReplayError
from towerflow.folders import files, remote, transfers
from towerflow.placement import DEVICES_VARIABLE
from towerflow.replay.redirects import Redirects
from towerflow.replay.scratch import Scratch
from towerflow.replay.session import Replay, ReplayOver, ReplaySession, Wishes
from towerflow.train.base import TowerTrainer
from towerflow.utils import logger
from towerflow.utils.patching import patched

_ENVIRONMENT = {DEVICES_VARIABLE: "1", "WANDB_MODE": "disabled"}  # the latter for a script that calls wandb itself


def replay(script: str, arguments: Sequence[str], wishes: Wishes, has_own_mounts: bool = False) -> None:
    """Run `script` with `arguments` as far as the step that `wishes` names, and print what happens in that step.

    If the process `has_own_mounts`, the kernel keeps even native code and child processes out of the log folder.
    """
    if misplaced := {"--pdb", "-o"}.intersection(arguments):
        logger.warning("%s goes to the script. For the replay, put it before the script's name.", misplaced.pop())
    if wishes.logdir and not files.is_url(wishes.logdir) and not Path(wishes.logdir).is_dir():
        raise ReplayError(f"There is no folder {wishes.logdir}. Give --logdir the log folder of the run.")
    output = wishes.output and (wishes.output if files.is_url(wishes.output) else files.local_path(wishes.output))
    if isinstance(output, Path) and (output.is_dir() or not output.parent.is_dir()):
        raise ReplayError(f"{output} cannot be written. Give -o the name of a file in a folder that exists.")
    with tempfile.TemporaryDirectory(prefix="towerflow-replay-", ignore_cleanup_errors=True) as root:
        mounts = contextlib.ExitStack()
        state = Replay(wishes, Scratch(Path(root).resolve(), mounts if has_own_mounts else None))
        redirects = Redirects(state.scratch)
        logger.info("This is a replay. Its log folder is a copy in %s, which is deleted afterwards.", root)
        try:
            with (
                mounts,
                redirects.active(),
                patched(remote, "stand_in", redirects.folder_for),
                mock.patch.dict(os.environ, _ENVIRONMENT),
                patched(TowerTrainer, "session_class", functools.partial(ReplaySession, state)),
                contextlib.suppress(ReplayOver),
            ):
                _run(script, arguments)
        finally:
            if state.probe and state.probe.updates and output:
                with transfers.delivering(output) as path, files.replacing(path) as file:
                    torch.save(state.probe.as_saved(), file)
                print(f"The step's inputs are saved in {files.redact(str(output))}.")
    if state.probe is None:
        raise ReplayError(state.why_not_reached())


def _run(script: str, arguments: Sequence[str]) -> None:
    """Do as `python SCRIPT` does or, if there is no such file, as `python -m SCRIPT`."""
    is_file = os.path.exists(script)
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent if is_file else Path.cwd()))
    if not is_file and (script.endswith(".py") or not importlib.util.find_spec(script.partition(".")[0] or "?")):
        raise ReplayError(f"There is no script {script}. Run the command in the folder where the run was started.")
    try:
        if is_file:
            runpy.run_path(os.path.abspath(script), run_name="__main__")
        else:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
    except SystemExit as end:
        if end.code:
            raise
