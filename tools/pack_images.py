#!/usr/bin/env python
"""Forward to `towerflow pack`."""

from towerflow import cli
from towerflow.utils.linux import usable_cores


def main(argv: list[str] | None = None) -> None:
    parser = cli.parsers()["pack"]
    parser.set_defaults(processes=usable_cores())  # the release's record of the flags has this number
    options = parser.parse_args(argv)
    try:
        options.run(options)
    except (OSError, ValueError, ImportError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
