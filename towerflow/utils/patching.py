"""Replacing a member of another library's class for as long as a run lasts."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def patched(owner: type, name: str, member: Any) -> Iterator[None]:
    """Give the class `owner` this `member` within the block. It may have inherited the one that is hidden."""
    before = vars(owner).get(name)
    setattr(owner, name, member)
    try:
        yield
    finally:
        if before is None:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
