"""One rank of one engine. The arguments are the pipe to the driver, and the driver's process id."""

import pkgutil
import sys
from multiprocessing.connection import Connection

from peers.engines.clock import Clock
from peers.work import Work
from towerflow.utils.linux import die_with_parent


def main() -> None:
    fd, driver = map(int, sys.argv[1:])
    die_with_parent(driver)
    pipe = Connection(fd)
    function, case, rank = pipe.recv()
    train = pkgutil.resolve_name(f"peers.engines.{function}")
    work = Work(case, rank)
    train(work, Clock(work, pipe))


if __name__ == "__main__":
    main()
