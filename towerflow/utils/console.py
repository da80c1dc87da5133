"""Standard output and error, which may be closed at any moment without harm to the run."""

import contextlib
import errno
import os
import sys

_GONE_FOR_GOOD = (errno.EPIPE, errno.EIO, errno.EBADF, errno.ECONNRESET)


def plug_closed_descriptors() -> None:
    """Open the null device on each closed standard stream, or the next file to be opened would take its place."""
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:
            _discard(descriptor)


def _discard(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null == descriptor:
        os.set_inheritable(null, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)


def discard_output() -> None:
    """Send output to the null device once nobody reads it, as after `| head`, so that later writes don't fail."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # it is no real file
        output = sys.stdout.fileno()
        with contextlib.suppress(OSError):
            if os.path.sameopenfile(output, 2):
                _discard(2)
        _discard(output)


def show(line: str) -> bool:
    """Print `line` above any progress bar, and return whether that succeeded."""
    from tqdm import tqdm

    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        with tqdm.external_write_mode(nolock=True):
            print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) in _GONE_FOR_GOOD:
            discard_output()
        return False
    return True


def can_draw_bar() -> bool:
    """Return whether standard error is a terminal or a notebook, and both streams, which tqdm flushes, are open."""
    try:
        for stream in (sys.stdout, sys.stderr):
            getattr(stream, "flush", bool)()
        return getattr(sys.stderr, "isatty", bool)() or "ipykernel" in type(sys.stderr).__module__
    except (OSError, ValueError):
        return False
