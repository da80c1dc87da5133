"""Reading text files that people have typed or exported."""

import codecs
import os
from collections.abc import Iterator

_BLANK = " \t\r\n\u00a0\u200b\ufeff\x1a\0"


def _encoding(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        start = file.read(64)
        if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if start.count(0) > len(start) // 4:
            return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
        file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(lambda: file.read(1 << 20), b""), "utf-8"):
                pass
        except UnicodeDecodeError:
            return "cp1252"
    return "utf-8"


def numbered_lines(path: str | os.PathLike[str], keep_tabs: bool = False) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, stripped, with its number. The file is never all in memory."""
    with open(path, encoding=_encoding(path), errors="replace") as file:
        for number, line in enumerate(file, 1):
            if stripped := line.strip(_BLANK):
                yield number, line.strip(_BLANK.replace("\t", "")) if keep_tabs else stripped
