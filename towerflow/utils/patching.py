"""Replacing a member of a class, a module or an object for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def patched(owner: Any, name: str, member: Any) -> Iterator[None]:
    """Give `owner` this `member` within the block. It may have inherited the one that is hidden."""
    had_own, before = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, member)
    try:
        yield
    finally:
        if had_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)
