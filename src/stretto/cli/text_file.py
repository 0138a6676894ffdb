"""Reads a user's text file, whichever system wrote it, and never guesses at a legacy encoding."""

import json
import re
from pathlib import Path

from stretto.errors import DataError

_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # Not white space, and not the escape of coloured logs.


def read_text(path: Path, most_bytes: int | None = None) -> str:
    """The file's text, with no byte-order mark and with "\\n" for every line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(-1 if most_bytes is None else most_bytes + 1)
    except OSError as error:
        raise DataError(f"Cannot read '{path}': {error.strerror}. Give the path of a text file.") from error
    if most_bytes is not None and len(data) > most_bytes:
        raise DataError(f"'{path}' is larger than the limit of {most_bytes:,} bytes. Check that it is the right file.")
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a byte-order mark.
    except UnicodeDecodeError as error:
        raise DataError(
            f"Cannot tell the encoding of '{path}', which may be binary data: it stops being valid "
            f"{error.encoding.upper()} at byte {error.start:,}. Save it as UTF-8, for example with "
            "`iconv -f ITS_ENCODING -t UTF-8`."
        ) from error
    if "\x00" in text or len(_CONTROLS.findall(text)) > len(text) / 50:
        raise DataError(f"'{path}' looks like binary data, not text. Give a plain text file, saved as UTF-8.")
    if not text.strip():
        raise DataError(f"'{path}' is empty. Give a file with text in it.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
