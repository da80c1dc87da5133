"""Which work is known to precede which. Kernels compute at once, so a race between streams is found by its causes.

Each stream counts its operations, and knows how far every other has certainly got: a vector clock.
"""

import threading


class Race(BaseException):
    """A real device might have run these operations in either order."""


class Clock:
    """One stream's knowledge. `reached` has the last operation of each stream that precedes its next one."""

    def __init__(self):
        self.reached = {}
        self.freed = []  # other streams' last uses of the memory that has gone back to this stream's pool

    def stamp(self):
        self.reached[self] = self.reached.get(self, 0) + 1
        return self.reached[self]

    def follow(self, reached):
        for clock, count in list(reached.items()):
            self.reached[clock] = max(self.reached.get(clock, 0), count)

    def is_after(self, uses):
        return all(count <= max(self.reached.get(c, 0), host.reached.get(c, 0)) for c, count in list(uses.items()))


host, default = Clock(), Clock()  # the host's has what it has waited for, which precedes all later work
_local = threading.local()
latest = {}  # every stream's last operation


def current():
    return getattr(_local, "clock", default)


def switch(clock):
    """Make it this thread's stream, and return the one before."""
    previous, _local.clock = current(), clock
    return previous


class Block:
    """The uses of one allocation. As in the caching allocator, the stream that made it may reuse it once freed."""

    def __init__(self):
        self._owner, self._writes, self._uses, self.recorded = current(), {}, {}, set()
        while self._owner.freed:
            if not self._owner.is_after(self._owner.freed.pop()):
                raise Race("A stream may reuse freed memory that another is still using.")

    def use(self, name, is_write):
        clock = current()
        if not clock.is_after(self._uses if is_write else self._writes):
            raise Race(f"{name} {'writes' if is_write else 'reads'} memory without waiting for another stream's use.")
        self._uses[clock] = latest[clock] = clock.stamp()
        if is_write:
            self._writes = {clock: self._uses[clock]}

    def free(self):
        if others := {c: count for c, count in self._uses.items() if c is not self._owner and c not in self.recorded}:
            self._owner.freed.append(others)
