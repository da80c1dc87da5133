"""Sending a script's own writes to the stand-ins, where it names a file in the log folder by a literal path."""

import builtins
import contextlib
import functools
import io
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from towerflow import launches
from towerflow.folders import remote
from towerflow.replay.scratch import Scratch
from towerflow.utils.patching import patched

Function = Callable[..., Any]


class Redirects:
    """Wraps the usual functions that write files. Removing a tree, or moving a file out, is refused."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._written: dict[str, Path] = {}  # by the absolute path that the script has used

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Redirect within the block."""
        wrappers: list[tuple[Any, str, Function]] = [
            *((owner, "open", self._open) for owner in (builtins, io)),
            *((os, name, self._read) for name in ("stat", "listdir", "scandir")),
            *((os, name, self._change) for name in ("chmod", "utime", "truncate", "remove", "unlink", "rmdir")),
            *((os, name, self._rename) for name in ("rename", "replace")),
            *((owner, "save", self._save) for owner in (torch, torch.jit)),
            (safetensors.torch, "serialize_file", self._save),
            (os, "mkdir", self._mkdir),
            (os, "open", self._os_open),
            (shutil, "rmtree", self._remove_tree),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, wrapper in wrappers:
                stack.enter_context(patched(owner, name, functools.partial(wrapper, getattr(owner, name))))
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
        if (own := self._for_writing(dst)) is dst:
            self._refuse_to_take_away(src)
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

    def _os_open(self, plain: Function, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if kwargs.get("dir_fd") is None:
            path = self._for_writing(path) if flags & (os.O_WRONLY | os.O_RDWR) else self._for_reading(path)
        return plain(path, flags, *args, **kwargs)

    def _remove_tree(self, plain: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        self._refuse_to_take_away(path)
        plain(path, *args, **kwargs)

    def _refuse_to_take_away(self, path: Any) -> None:
        """Raise if `path` lies in a log folder, or has one within it."""
        place = Path(os.fsdecode(path)).resolve()
        holds_one = not place.is_relative_to(self._scratch.root) and any(place.glob(f"**/{launches.FILENAME}"))
        if self._scratch.log_folder_of(place) or (holds_one and not remote.mirror_of(place)):
            raise PermissionError(
                f"A replay changes nothing in a log folder, so the script cannot remove or move {path}. Build the "
                "path from logger.get_logger_dir(), which in a replay is a temporary copy."
            )
