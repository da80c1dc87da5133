"""`counted://` is the local disk as a remote file system, which counts what any process reads."""

import os
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem


class Counted(LocalFileSystem):
    protocol = "counted"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(os.fspath(path).removeprefix("counted://"))

    def unstrip_protocol(self, name):
        return f"counted://{name}"

    def cat_file(self, path, start=None, end=None, **keywords):
        content = super().cat_file(path, start, end, **keywords)
        with open(".bytes-read", "a") as file:
            print(len(content), file=file)
        return content


fsspec.register_implementation("counted", Counted, clobber=True)


def bytes_read():
    """Since the last call."""
    (path := Path(".bytes-read")).touch()
    total = sum(map(int, path.read_text().split()))
    path.unlink()
    return total
