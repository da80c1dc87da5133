"""The `towerflow` command. Each subcommand imports what it needs, as torch takes seconds."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from towerflow import __version__
from towerflow.errors import CheckpointError, ReplayError
from towerflow.folders import remote, transfers
from towerflow.utils import console, linux, logger


def _inspect(options: argparse.Namespace) -> None:
    from towerflow.weight_files import WeightFile

    file = WeightFile(options.checkpoint)
    print(remote.with_urls(file.describe()), flush=True)
    if file.skipped_newer:
        raise CheckpointError(f"The newest checkpoint is not whole. A resumed run would continue from {file.path}.")


def _export(options: argparse.Namespace) -> None:
    from towerflow.weight_files import WeightFile

    file = WeightFile(options.checkpoint)
    print(remote.with_urls(f"Wrote the weights of {file.path} to {file.export(options.file)}."))


def _report(options: argparse.Namespace) -> None:
    from towerflow.report import write_report

    print(f"Wrote {write_report(options.logdir, options.output)}.")


def _pack(options: argparse.Namespace) -> None:
    from towerflow.dataflow.dataset.packs import pack_all

    if options.quality is not None and options.resize is None:
        parsers()["pack"].error("--quality needs --resize, as files are otherwise stored as they are")
    on_error, quality = "skip" if options.skip_bad else "raise", 90 if options.quality is None else options.quality
    try:
        with transfers.delivering(options.target) as target:
            source = transfers.fetched(options.source, whole=True)
            pack_all(source, target, on_error, options.resize, quality, options.processes)
    except (ValueError, RuntimeError) as error:  # an error from a data process starts with its traceback
        raise ValueError(str(error).strip().splitlines()[-1].replace('on_error="skip"', "--skip-bad")) from None


def _replay(options: argparse.Namespace) -> None:
    if options.step < 1 or options.launch < 1:
        parsers()["replay"].error("steps and launches are counted from 1")
    has_own_mounts = linux.take_own_mounts()  # before an import starts a thread
    from towerflow.replay import Wishes, replay

    wishes = Wishes(options.step, options.launch, options.logdir, options.output, options.pdb)
    replay(options.script, options.args, wishes, has_own_mounts)


def _env(options: argparse.Namespace) -> None:
    from towerflow.utils.environment import describe

    for name, value in describe().items():
        print(f"{name}: {value}")


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line."""

    def error(self, message: str) -> NoReturn:
        """Print `message` with a pointer to --help, and exit with status 2."""
        self.exit(2, f"towerflow: {message}. See {self.prog} --help.\n")


def parsers() -> dict[str, argparse.ArgumentParser]:
    """Return the parser of `towerflow` and that of each subcommand, by name."""
    parser = _Parser(
        prog="towerflow", description="Look at runs and checkpoints, replay a step, and pack images. Paths may be URLs."
    )
    parser.add_argument("--version", action="version", version=f"towerflow {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    inspect = commands.add_parser("inspect", help="say what a checkpoint holds, and whether it is whole")
    export = commands.add_parser("export", help="write a checkpoint's plain weights")
    report = commands.add_parser("report", help="write one HTML page about one or more runs")
    pack = commands.add_parser("pack", help="pack images into LMDB, for dataset.ImagePack and the recipes' --data")
    replay = commands.add_parser("replay", help="run one step of a script again on one device, and show what happens")
    replay.description = (
        "Runs SCRIPT with ARGS on one device, from the newest checkpoint before STEP up to that step. The log folder "
        "is only read. Whatever the script and its callbacks write elsewhere on the way is written again."
    )
    env = commands.add_parser("env", help="list versions and devices, for a bug report")
    for command, run in {
        inspect: _inspect,
        export: _export,
        report: _report,
        pack: _pack,
        replay: _replay,
        env: _env,
    }.items():
        command.set_defaults(run=run)

    for command in (inspect, export):
        command.add_argument("checkpoint", metavar="CHECKPOINT", help="a checkpoint, weights, or a log folder")
    export.add_argument(
        "file", metavar="FILE", help="a .safetensors, .pt, .pth or .bin file, or a folder for from_pretrained"
    )
    report.add_argument("logdir", metavar="LOGDIR", nargs="+", help="the log folder of a finished or running job")
    report.add_argument("-o", "--output", metavar="FILE", help="where to write the page")
    pack.add_argument("source", help="holds train/<class>/ and val/<class>/, or <class>/; or lists images")
    pack.add_argument("target", help="a folder for train.lmdb and val.lmdb, or else one new file")
    pack.add_argument("--resize", type=int, metavar="SIDE", help="shrink larger images to this short side")
    pack.add_argument("--quality", type=int, help="of the JPEGs that --resize writes (default: 90)")
    pack.add_argument("--skip-bad", action="store_true", help="leave unreadable images out instead of stopping")
    pack.add_argument("--processes", type=int, help="default: one for each core")
    replay.add_argument("step", metavar="STEP", type=int, help="the step's number, counted from 1 as in the log")
    replay.add_argument("script", metavar="SCRIPT", help="the training script, or the name of a module")
    script_args = replay.add_argument("args", metavar="ARGS", nargs=argparse.REMAINDER, help="go to the script")
    script_args.required = False
    replay.add_argument("-o", "--output", metavar="FILE", help="save the step's inputs there, for torch.load")
    replay.add_argument("--pdb", action="store_true", help="stop in the debugger where each tower enters forward")
    replay.add_argument("--logdir", help="the run's log folder, if the script would now choose another")
    replay.add_argument("--launch", type=int, default=1, metavar="N", help="which of the script's launches to replay")
    return {"towerflow": parser, **commands.choices}


def _complain(message: object) -> None:
    print("towerflow:", *remote.with_urls(str(message)).split(), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, by default those of the process, and return its exit status."""
    options = parsers()["towerflow"].parse_args(arguments)
    is_script = options.run is _replay  # whose log and errors stay as they are
    expected = (ReplayError,) if is_script else (CheckpointError, ImportError, OSError, ValueError)
    try:
        with contextlib.nullcontext() if is_script else logger.redirected(lambda level, text: _complain(text)):
            options.run(options)
        print(end="", flush=True)
    except BrokenPipeError:
        console.discard_output()
        return 141
    except KeyboardInterrupt:
        return 130
    except expected as error:
        _complain(error)
        return 1
    return 0
