"""Sending a script's own writes to the stand-ins, where it names a file in the log folder by a literal path."""

import builtins
import contextlib
import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from towerflow import launches
from towerflow.replay.scratch import Scratch
from towerflow.utils.patching import patched

# Python's audit events that change a file, with the number of their first arguments that are such files.
_CHANGES = {"os.remove": 1, "os.rmdir": 1, "os.truncate": 1, "os.rename": 2, "shutil.rmtree": 1, "open": 1}
Function = Callable[..., Any]


class Redirects:
    """Wraps the usual functions that write files. A change that comes by any other way through Python is refused."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._is_active = scratch, False
        self._written: dict[str, Path] = {}  # by the absolute path that the script has used

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Redirect within the block."""
        wrappers: list[tuple[Any, str, Function]] = [
            *((owner, "open", self._open) for owner in (builtins, io)),
            *((os, name, self._read) for name in ("stat", "listdir", "scandir")),
            *((os, name, self._change) for name in ("chmod", "utime", "remove", "unlink")),
            *((os, name, self._rename) for name in ("rename", "replace")),
            *((owner, "save", self._save) for owner in (torch, torch.jit)),
            (safetensors.torch, "serialize_file", self._save),
            (os, "mkdir", self._mkdir),
        ]
        sys.addaudithook(self._refuse_changes)
        with contextlib.ExitStack() as stack:
            for owner, name, wrapper in wrappers:
                stack.enter_context(patched(owner, name, functools.partial(wrapper, getattr(owner, name))))
            stack.enter_context(patched(self, "_is_active", True))
            yield

    def _for_writing(self, path: Any) -> Any:
        if (folder := self._scratch.log_folder_of(path)) is None:
            return path
        self._scratch.folder_for(folder)
        (own := self._scratch.folder_for(os.fsdecode(path))).parent.mkdir(parents=True, exist_ok=True)
        self._written[os.path.abspath(os.fsdecode(path))] = own
        return str(own)

    def _for_reading(self, path: Any) -> Any:
        is_named = self._written and isinstance(path, (str, bytes, os.PathLike))
        return self._written.get(os.path.abspath(os.fsdecode(path)), path) if is_named else path

    def _open(self, plain: Function, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return plain(
            self._for_writing(file) if set(mode) & set("wax+") else self._for_reading(file), mode, *args, **kwargs
        )

    def _read(self, plain: Function, /, path: Any = ".", **kwargs: Any) -> Any:
        return plain(self._for_reading(path), **kwargs)

    def _change(self, plain: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        own = path if kwargs.get("dir_fd") is not None else self._for_writing(path)
        was_not_copied = own is not path and not os.access(own, os.F_OK) and os.access(path, os.F_OK)
        if not was_not_copied:
            plain(own, *args, **kwargs)

    def _rename(self, plain: Function, /, src: Any, dst: Any, **kwargs: Any) -> None:
        """A file that would leave the log folder is not redirected, and so is refused."""
        own = self._for_writing(dst)
        plain(src if own is dst else self._for_writing(src), own, **kwargs)

    def _save(self, plain: Function, /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        plain(obj, self._for_writing(f), *args, **kwargs)

    def _mkdir(self, plain: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        if os.access(path, os.F_OK) or (own := self._for_writing(path)) is path:
            plain(path, *args, **kwargs)
        else:
            Path(own).mkdir(exist_ok=True)

    def folder_for(self, name: str | os.PathLike[str]) -> Path:
        """Return the stand-in for a folder that the run names. If it does not exist, the script finds that instead."""
        folder = self._scratch.folder_for(name)
        if not os.access(name, os.F_OK):
            self._written[os.path.abspath(name)] = folder
        return folder

    def _refuse_changes(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event not in _CHANGES or not self._is_active or is_read:
            return
        for path in (Path(os.fsdecode(each)) for each in arguments[: _CHANGES[event]] if not isinstance(each, int)):
            is_tree = event in ("shutil.rmtree", "os.rename") and not path.resolve().is_relative_to(self._scratch.root)
            if self._scratch.log_folder_of(path) or (is_tree and any(path.glob(f"**/{launches.FILENAME}"))):
                raise PermissionError(
                    f"A replay changes nothing in a log folder, so it refuses the script's {event} of {path}. Build "
                    "the path from logger.get_logger_dir(), which in a replay is a temporary copy."
                )
