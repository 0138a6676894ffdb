"""`read_rows`: the rows of files, of a `datasets.Dataset` or of a list, exactly as they were written."""

import datetime
import decimal
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stretto.arguments import require
from stretto.errors import ConfigError, DataError, StrettoError, listed
from stretto.text import row_files

if TYPE_CHECKING:
    import datasets

_CACHE_VERSION = 1  # Raise it when the same file would give other rows.


@dataclass(frozen=True)
class Rows:
    """A source's rows. `rows[index]` and iteration give each as a dict, with only the keys that it was written with.

    Attributes:
        dataset: The stored rows, mapped from the cache. Each is one JSON text, because Arrow's columns would give every
            message and every tool call the keys of all the others. So read the rows from this class, and not from here.
        fingerprint: A hash of the rows and the renaming, under which anything that is made from them can be `cached`.
    """

    dataset: "datasets.Dataset"
    fingerprint: str
    _paths: Sequence[Path]
    _columns: Mapping[str, str]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._renamed(json.loads(self.dataset[index]["json"]))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._renamed, _decoded(self.dataset))

    def where(self, index: int) -> str:
        """The row's place for a message, such as "chats.jsonl, line 7", or "row 6" in a list or a dataset."""
        stored = self.dataset[index]
        return _where(self._paths, stored["file"], stored["number"])

    def _renamed(self, row: dict[str, Any]) -> dict[str, Any]:
        renamed = {new: row[old] for new, old in self._columns.items() if old in row}
        return {key: value for key, value in row.items() if key not in self._columns.values()} | renamed


def read_rows(source: Any, columns: Mapping[str, str] | None = None) -> Rows:
    """Read `source` once, into the datasets library's cache. A file is known there by its contents.

    Args:
        source: A path, a pattern or a list of them; a `datasets.Dataset`; or a list of dicts.
        columns: New names for columns. `{"prompt": "question"}` reads the column `question` as `prompt`.
    """
    require("datasets", "text", "Reading rows of text")
    columns = {} if columns is None else columns
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in chain(*columns.items())):
        raise ConfigError(f'columns must give names for names, such as {{"prompt": "question"}}, not {columns!r}.')
    dataset, contents, paths = _store([source] if isinstance(source, str | os.PathLike) else source)
    for new, old in columns.items():
        if not any(old in row for row in _decoded(dataset)):
            raise DataError(
                f"columns= reads {new!r} from the column {old!r}, which no row has. The first row has "
                f"{listed([repr(key) for key in next(_decoded(dataset))], 12)}. Write columns={{new name: its name}}."
            )
    return Rows(dataset, _hash(contents, sorted(columns.items())), paths, dict(columns))


def cached(
    fingerprint: str, features: "datasets.Features", generate: Callable[[], Iterable[dict[str, Any]]]
) -> "datasets.Dataset":
    """What `generate` yields, mapped from the cache. It runs once for each fingerprint, even with several processes."""
    import datasets

    try:
        return datasets.Dataset.from_generator(generate, features, fingerprint=fingerprint)
    except datasets.exceptions.DatasetGenerationError as error:
        if isinstance(error.__cause__, StrettoError):
            raise error.__cause__.with_traceback(None) from None  # The fault is the row's, not the library's.
        raise


def _store(source: Any) -> tuple["datasets.Dataset", str, list[Path]]:
    """The stored rows, a hash of them, and the files that they came from."""
    import datasets

    if not isinstance(source, list | tuple | datasets.Dataset):
        fix = f"Choose a split, such as [{next(iter(source))!r}]." if isinstance(source, datasets.DatasetDict) else ""
        raise ConfigError(
            "The rows must be given as a file, a list of files, a datasets.Dataset or a list of dicts, and not as "
            f"{type(source).__name__}. {fix}".strip()
        )
    if not len(source):
        raise DataError(f"The {type(source).__name__} of rows is empty.")
    features = datasets.Features(
        {"json": datasets.Value("large_string"), "file": datasets.Value("int32"), "number": datasets.Value("int64")}
    )
    if isinstance(source, datasets.Dataset):
        contents = _hash(source._fingerprint)
        return cached(contents, features, lambda: _stored(enumerate(_dataset_rows(source)))), contents, []
    if not all(isinstance(item, str | os.PathLike) for item in source):
        stored = list(_stored(enumerate(source)))
        return datasets.Dataset.from_list(stored, features), _hash(stored), []
    paths = row_files.find_files(source)
    contents = _hash_files(paths)
    return cached(contents, features, lambda: _stored_files(paths, contents)), contents, paths


def _dataset_rows(dataset: "datasets.Dataset") -> Iterable[dict[str, Any]]:
    if dataset.format["type"] == "custom":  # Its rows are what its transform returns.
        return dataset  # type: ignore[no-any-return]
    return chain.from_iterable(map(row_files.arrow_rows, dataset.with_format("arrow").iter(batch_size=256)))


def _stored_files(paths: Sequence[Path], contents: str) -> Iterator[dict[str, Any]]:
    for file, path in enumerate(paths):
        yield from _stored(row_files.read_file(path), paths, file)
    if _hash_files(paths) != contents:  # Or these rows would be cached as those of the earlier contents.
        raise DataError(f"The data changed while it was being read. Finish writing {listed(paths)}, and run again.")


def _stored(rows: row_files.NumberedRows, paths: Sequence[Path] = (), file: int = 0) -> Iterator[dict[str, Any]]:
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain).encode
    for number, row in rows:
        try:
            if not isinstance(row, Mapping):
                raise TypeError(f"A row must be a dict, such as {{'messages': [...]}}, not a {type(row).__name__}.")
            text = encode(dict(row))
        except TypeError as error:
            raise DataError(f"{_where(paths, file, number)}: {error}") from None
        if problem := row_files.half_character(text):
            raise DataError(f"{_where(paths, file, number)}: {problem}")
        yield {"json": text, "file": file, "number": number}


def _plain(value: Any) -> Any:
    """What JSON keeps of a value of another type."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID | bytes):
        return str(value)
    raise TypeError(f"A row may hold text, numbers, lists and dicts, but not a {type(value).__name__}.")


def _decoded(dataset: "datasets.Dataset") -> Iterator[dict[str, Any]]:
    for batch in dataset.iter(batch_size=256):
        yield from map(json.loads, batch["json"])


def _where(paths: Sequence[Path], file: int, number: int) -> str:
    return row_files.where(paths[file], number) if paths else f"row {number}"


def _hash_files(paths: Sequence[Path]) -> str:
    """Of the contents, since an edit may keep a file's size and its time."""
    digests = []
    for path in paths:
        with row_files.open_bytes(path) as file:
            digests.append((row_files.file_format(path), hashlib.file_digest(file, "sha256").hexdigest()))
    return _hash(digests)


def _hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([_CACHE_VERSION, *parts]).encode()).hexdigest()[:32]
