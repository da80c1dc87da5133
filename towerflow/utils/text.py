"""Reading text files that people have typed or exported."""

import math
import os
import re
from collections.abc import Iterator

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_MOST_BYTES = 2**31
_LONGEST_LINE = 2**18
_BLANK = " \t\u00a0\u200b\ufeff\x1a"
_PADDING = "\0\x1a"
_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
# In Windows-1252, an accented letter before a closing quote, a dash or an ellipsis happens to be valid UTF-8,
# and one that ends the file looks like a character that was cut.
_END_OF_A_WORD = re.compile(
    rb"[\xc6-\xe1\xe3-\xee\xf0-\xf4][\x85\x91-\x94\x96\x97\x99\xa0\xab\xae\xbb]+|(?:[A-Z\xc7]\xc3|[\xc4-\xe1\xe3-\xf4])\Z"
)
_NOT_WESTERN = re.compile(rb"[\xc0-\xff][\xa1-\xff]{4}|\A\xff\xfe|\A\xfe\xff")  # another script, or UTF-16's mark


def _is_garbled(match: charset_normalizer.CharsetMatch) -> bool:
    """Return whether a decoding looks wrong. Nearly any bytes decode as Windows-1252 or UTF-16, even if damaged."""
    text = str(match).rstrip(_PADDING)
    if "\0" in text:
        return True
    if match.encoding == "cp1252":
        completed = _END_OF_A_WORD.sub(b" ", match.raw) + b"\x80\x80"  # so that a cut character counts too
        return not completed.decode("utf-8", "ignore").isascii() or bool(_NOT_WESTERN.search(match.raw))
    return match.encoding in ("utf_16_le", "utf_16_be") and 3 * sum(map(str.isascii, text[:999])) < len(text[:999])


def read_text(path: str | os.PathLike[str]) -> str:
    """Return the text of the UTF-8, UTF-16 or Windows-1252 file `path`. A damaged file raises a ValueError."""
    if (size := os.path.getsize(path)) > _MOST_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, too many to read as text. Check the path, or split the file.")
    # No threshold, or code and tables would be turned down for not looking like prose.
    matches = charset_normalizer.from_path(
        path, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # The library ranks by looks, and folds some readings into others. Valid UTF-8 is hardly ever anything else.
    readings = (reading for match in matches for reading in (match, *match.submatch))
    for match in sorted(readings, key=lambda reading: reading.encoding != "utf_8"):
        if not _is_garbled(match):
            return str(match).rstrip(_PADDING).removeprefix("\ufeff")
    raise ValueError(
        f"{path} is damaged, or is not plain text in one of UTF-8, UTF-16 and Windows-1252. "
        "Restore or unpack it, or save it as a .txt file in UTF-8."
    )


def numbered_lines(path: str | os.PathLike[str], keep_tabs: bool = False) -> Iterator[tuple[int, str]]:
    """Yield the number and the stripped text of each line that is not blank. `keep_tabs` keeps tabs at its ends."""
    with open(path, "rb") as file:
        while len(block := file.read(_LONGEST_LINE)) == _LONGEST_LINE and file.tell() < _MOST_BYTES:
            if b"\n" not in block and b"\r" not in block:
                raise ValueError(
                    f"{path} has a line of over {_LONGEST_LINE:,} bytes, as JSON or an archive would. "
                    "Give a text file with one entry to a line."
                )
    blank = _BLANK.replace("\t", "") if keep_tabs else _BLANK
    for number, match in enumerate(_LINE.finditer(read_text(path)), 1):
        if (line := match[1].strip(blank)).strip(_BLANK):
            yield number, line
