"""Streams the rows of JSON, JSONL, CSV and Parquet files, each with the number of its line.

The datasets library's own readers give every row the keys of all the others, turn the text "NA" or "007" into something
else, and can't say where a row came from. So these files are parsed here, and datasets only stores the rows.
"""

import csv
import glob
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from stretto.errors import ConfigError, DataError

NumberedRows = Iterator[tuple[int, Any]]

_CHUNK = 2**20  # The characters of a JSON file that are read at a time.
_LONGEST_LITERAL = 16  # A JSON error this near the end of a chunk may only be a literal or an escape that was cut.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # Files that were joined with `cat` have a byte-order mark at each join.
_ARCHIVE = re.compile(rb"PK\x03\x04|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|\x1f\x8b|PAR1\x15")  # zip, zstd, xz, and others.


def find_files(patterns: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """The local files that these paths and patterns name, in order. A pattern's matches are sorted."""
    found = []
    for pattern in map(os.path.expanduser, patterns):
        matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not (files := [Path(match) for match in matches if os.path.isfile(match)]):
            problem = "is a folder or a pipe" if matches else "matches no local file"
            raise ConfigError(f"'{pattern}' {problem}. Give files, or a pattern such as 'data/*.jsonl'.")
        found += files
    return found


def file_format(path: Path) -> str:
    """The suffix, such as ".jsonl", apart from any ".gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def holds_rows(path: Path) -> bool:
    return file_format(path) in _READERS


def where(path: Path, number: int) -> str:
    return f"{path}, {'row' if file_format(path) == '.parquet' else 'line'} {number}"


def read_file(path: Path) -> NumberedRows:
    """Each row as it was written, after the number of the line on which it starts."""
    if not holds_rows(path):
        raise DataError(f"Cannot tell the format of '{path}'. Give a file whose name ends in {', '.join(_READERS)}.")
    number = None
    for number, row in _READERS[file_format(path)](path):
        if not isinstance(row, dict):
            raise DataError(
                f'{where(path, number)}: A row must be a JSON object, such as {{"text": "..."}} or '
                f'{{"messages": [...]}}, but this is {json.dumps(row, ensure_ascii=False)[:60]}.'
            )
        yield number, row
    if number is None:
        raise DataError(f"'{path}' has no rows. Leave it out, or write it again.")


def half_character(text: str) -> str | None:
    """What is wrong, if `text` has half of a surrogate pair. JSON allows that, and no tokenizer does."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = text[error.start]
        return f"The text has half of a character ({half!a}), as when an emoji is cut in two. Remove that half."
    return None


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    try:
        with _opener(path)(path, "rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"'{path}' is not a whole gzip file: {error}. Write or download it again.") from None
    except OSError as error:
        raise DataError(f"Cannot read '{path}': {error.strerror or error}.") from error


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with no byte-order mark and with "\\n" for every line ending."""
    with open_bytes(path) as file:
        head = file.read(4096)
        encoding = json.detect_encoding(head)
        if _ARCHIVE.match(head) or "\x00" in head.decode(encoding, "ignore")[:64]:
            raise DataError(
                f"'{path}' is binary data, such as a workbook or an archive. Unpack it, or save it as text."
            )
        try:
            with _opener(path)(path, "rt", encoding=encoding) as text:
                yield text
        except UnicodeDecodeError as error:
            raise DataError(
                f"{where(path, _first_undecodable_line(path, encoding))}: This is not valid {error.encoding.upper()}, "
                'so the file is damaged or has a legacy encoding. Save it as UTF-8: in Excel, choose "CSV UTF-8", or '
                "run `iconv -f WINDOWS-1252 -t UTF-8` with its real encoding."
            ) from None


def _opener(path: Path) -> Callable[..., Any]:
    return gzip.open if path.suffix.lower() == ".gz" else open


def _first_undecodable_line(path: Path, encoding: str) -> int:
    reopen = partial(_opener(path), path, "rt", encoding=encoding)
    with reopen(errors="replace") as replaced, reopen(errors="ignore") as ignored:
        return next(number for number, line in enumerate(replaced, 1) if line != ignored.readline())


class _JsonText:
    """A place in a JSON file, of which only a chunk is held."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._text, self._at, self.line = file, "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """Move to the next value or bracket, and return its first character. It is empty at the end of the file."""
        while True:
            between = _BETWEEN_ROWS.match(self._text, self._at)
            assert between is not None
            self._move_to(between.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, bracket: str) -> bool:
        if found := self.peek() == bracket:
            self._at += 1
        return found

    def value(self, path: Path) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_LITERAL
                if is_cut and self._read_more():
                    continue
                before = self._text[max(self._at, error.pos - 30) : error.pos]
                raise DataError(
                    f"{where(path, self.line)}: The row that starts here is not valid JSON "
                    f"({error.msg.removesuffix(' at')}, at {before + self._text[error.pos : error.pos + 10]!r}). "
                    "Correct or remove it."
                ) from None
            self._move_to(end)
            return value

    def _move_to(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        # A long row doubles what is held, so that it is parsed only a few times.
        if more := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _json_rows(path: Path) -> NumberedRows:
    """One list of rows, or one row after another. People give either kind of file either suffix."""
    with open_text(path) as file:
        text = _JsonText(file)
        is_list, is_first = text.skip("["), True
        while text.peek() not in ("", "]"):
            line, row = text.line, text.value(path)
            if is_first and not is_list and not text.peek():
                _refuse_table(path, row)
            yield line, row
            is_first = False
        if is_list and not text.skip("]"):
            raise DataError(
                f"'{path}' ends before its list is closed, so it was cut short. Write or download it again."
            )
        if text.peek():
            raise DataError(
                f"{where(path, text.line)}: The file goes on after the end of a list. It must hold one list of rows, "
                'or one object on each line, such as {"messages": [...]}.'
            )


def _refuse_table(path: Path, value: Any) -> None:
    """A file's only object may be a whole table, which would otherwise be read as one row."""
    if isinstance(value, dict) and value:
        by_column = all(isinstance(column, dict) and "".join(column).isdigit() for column in value.values())
        if by_column or isinstance(value.get("data"), list):
            raise DataError(
                f"'{path}' holds its whole table in one object, with the keys {list(value)[:6]}. Save only the list of "
                'rows. In pandas, that is to_json(path, orient="records").'
            )


def _csv_rows(path: Path) -> NumberedRows:
    """Every cell stays text. The delimiter is the one that the header uses most."""
    csv.field_size_limit(2**31 - 1)  # The default refuses a document of more than 128 KiB.
    with open_text(path) as file:
        lines = enumerate(file, 1)
        # Excel may name the delimiter in a line before the header.
        first, header = next((line for line in lines if not re.fullmatch(r"\s*|sep=.\s*", line[1])), (1, ""))
        unquoted = re.sub(r'"[^"]*"', "_", header)
        delimiter = max("\t,;|" if file_format(path) == ".tsv" else ",;\t|", key=unquoted.count)
        spaced = 0 < unquoted.count(delimiter) == unquoted.count(f"{delimiter} ")
        reader = csv.reader(chain([header], file), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        line, names = first, None
        try:
            for cells in reader:
                if not any(map(str.strip, cells)):
                    pass
                elif names is None:
                    names = _column_names(cells, where(path, line))
                elif len(cells) < len(names) or any(cells[len(names) :]):
                    raise csv.Error(f"it has {len(cells)} cells, and the header has {len(names)}")
                else:  # A column with no name is the index that pandas writes.
                    yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
                line = first + reader.line_num
        except csv.Error as error:
            raise DataError(
                f"{where(path, line)}: The row that starts here is not valid CSV ({error}). A cell with {delimiter!r}, "
                'a quote or a line break must be inside quotes, with each of its own quotes written as "".'
            ) from None


def _column_names(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise DataError(f"{place}: The header has two columns named {repeated[0]!r}. Rename one.")
    return names


def _parquet_rows(path: Path) -> NumberedRows:
    import pyarrow.parquet

    with open_bytes(path) as file:
        try:
            batches = pyarrow.parquet.ParquetFile(file, buffer_size=_CHUNK).iter_batches(batch_size=256)
            yield from enumerate(chain.from_iterable(map(arrow_rows, batches)), 1)
        except pyarrow.ArrowException as error:
            raise DataError(f"'{path}' is not a whole Parquet file ({error}). Write or download it again.") from None


def arrow_rows(table: Any) -> list[dict[str, Any]]:
    """An Arrow table's rows, without the nulls that Arrow fills in for the keys that only other rows have.

    A chat template would render them. A null that was really written can't be told apart, except inside a JSON column.
    """
    import pyarrow

    def restorer(arrow_type: Any) -> Callable[[Any], Any]:
        if isinstance(arrow_type, pyarrow.StructType):
            fields = {field.name: restorer(field.type) for field in arrow_type}
            return lambda struct: {key: fields[key](value) for key, value in struct.items() if value is not None}
        if isinstance(arrow_type, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
            restore = restorer(arrow_type.value_type)
            return lambda items: [None if item is None else restore(item) for item in items]
        if isinstance(arrow_type, pyarrow.MapType):
            return dict
        return json.loads if isinstance(arrow_type, pyarrow.JsonType) else lambda value: value

    return list(map(restorer(pyarrow.struct(table.schema)), table.to_pylist()))


_READERS: dict[str, Callable[[Path], NumberedRows]] = {
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".json": _json_rows,
    ".parquet": _parquet_rows,
    ".csv": _csv_rows,
    ".tsv": _csv_rows,
}
