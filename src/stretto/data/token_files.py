"""`TokenFiles`: files of token ids, read as rows of one length.

The files are read and not mapped into memory, because touching a map of a file that has shrunk kills the process.
"""

import glob
import os
import sys
import threading
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, finalize

import numpy as np
import torch
from torch.utils.data import Dataset

from stretto.arguments import count, flag
from stretto.data.token_formats import TokenFile, inspect_file, is_megatron_index
from stretto.errors import ConfigError, DataError
from stretto.redaction import redact_text

_MOST_OPEN = 128

if sys.platform == "win32":  # It has no pread, but no forks to share a file's position with either.
    _OPEN_FLAGS, _seeking = os.O_RDONLY | os.O_BINARY, threading.Lock()

    def _pread(descriptor: int, size: int, start: int) -> bytes:
        with _seeking:
            os.lseek(descriptor, start, os.SEEK_SET)
            return os.read(descriptor, size)
else:
    _OPEN_FLAGS, _pread = os.O_RDONLY, os.pread


class TokenFiles(Dataset[Any]):
    """Files of token ids, read as rows of `length` tokens. Rows don't cross files, whose ends are left out.

    A file may be a flat NumPy array, an llm.c shard, a Megatron `.bin` with its `.idx` beside it, or bare tokens as
    `array.tofile` and OLMo write them. A file that plainly holds something else is a `DataError`.

    Args:
        paths: One path or several, in order. A pattern such as `"shards/*.bin"` gives its matches, sorted.
        length: Tokens in a row.
        dtype: The integer type of bare tokens. The other formats give their own type, which is used instead.
        pairs: Whether a row is `(inputs, targets)`, with the targets one token later. Otherwise it is a dict of
            `input_ids` and equal `labels`, for a Hugging Face model, which shifts them itself.
    """

    def __init__(
        self,
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        length: int,
        dtype: Any = "uint16",
        pairs: bool = True,
    ) -> None:
        self.length, self.pairs = count(length, "TokenFiles' length"), flag(pairs, "TokenFiles' pairs")
        self._files = [inspect_file(path, _integer_type(dtype)) for path in _without_indexes(_found(paths))]
        rows = (max(file.tokens - pairs, 0) // self.length for file in self._files)
        self._firsts = [0, *accumulate(rows)]
        if not len(self):
            raise DataError(
                f"TokenFiles needs {self.length + pairs} tokens for a row, but its longest file has "
                f"{max(file.tokens for file in self._files)}. Use a smaller length, or join the files."
            )

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Any:
        return self._samples([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not TokenFiles.__getitem__:  # A subclass's own must not be bypassed.
            return [self[index] for index in indices]
        return self._samples(indices)

    def _samples(self, indices: Sequence[int]) -> list[Any]:
        inputs, targets = self._inputs_and_targets(indices)
        both = zip(inputs.unbind(), targets.unbind(), strict=True)
        return list(both) if self.pairs else [{"input_ids": ids, "labels": labels} for ids, labels in both]

    def _inputs_and_targets(self, indices: Sequence[int]) -> list[torch.Tensor]:
        """They share no memory, so a transform can change the inputs in place, and not the targets."""
        tokens = self._read(self._starts(indices))
        parts = tokens[:, : self.length], tokens[:, -self.length :]
        return [torch.from_numpy(part.astype(np.int64)) for part in parts]

    def _starts(self, indices: Sequence[int]) -> list[tuple[TokenFile, int]]:
        """Each row's file, and the place of its first token there."""
        rows, firsts, starts = range(len(self)), self._firsts, []
        for index in indices:
            number = bisect_right(firsts, row := rows[index]) - 1
            starts.append((self._files[number], (row - firsts[number]) * self.length))
        return starts

    def _read(self, starts: Sequence[tuple[TokenFile, int]]) -> np.ndarray[Any, Any]:
        width = self.length + self.pairs
        rows = [_read_bytes(file, start, width) for file, start in starts]
        dtypes = [file.dtype for file, _ in starts]
        if len(set(dtypes)) == 1:
            return np.frombuffer(b"".join(rows), dtypes[0]).reshape(-1, width)
        return np.array(list(map(np.frombuffer, rows, dtypes)), np.int64).reshape(-1, width)


def read_batch(files: TokenFiles, indices: Sequence[int]) -> Any:
    """What `default_collate` would make of these rows, without taking them apart and stacking them again."""
    inputs, targets = files._inputs_and_targets(indices)
    return [inputs, targets] if files.pairs else {"input_ids": inputs, "labels": targets}


def locate_token(files: TokenFiles, index: int, token: int) -> str | None:
    """The file and the place at which row `index` holds `token`, in words. None if it does not hold it."""
    ((file, start),) = starts = files._starts([index])
    places = np.flatnonzero(files._read(starts) == token)
    return f"token {start + places[0]} of '{file.path}' (read as {file.dtype})" if len(places) else None


class _OpenFile:
    """A descriptor that is closed when the last reference goes, so never while another thread reads from it."""

    def __init__(self, file: TokenFile) -> None:
        try:
            self.descriptor = os.open(file.path, _OPEN_FLAGS)
        except FileNotFoundError:
            raise DataError(f"'{file.path}' was moved or deleted after TokenFiles was made. Put it back.") from None
        finalize(self, os.close, self.descriptor).atexit = False
        if os.fstat(self.descriptor).st_size != file.size:
            raise self.resized(file)

    def resized(self, file: TokenFile) -> DataError:
        return DataError(
            f"'{file.path}' had {file.size} bytes when TokenFiles was made, and now has "
            f"{os.fstat(self.descriptor).st_size}. Finish writing the files before training on them."
        )


_open_files: WeakKeyDictionary[TokenFile, _OpenFile] = WeakKeyDictionary()
"""Shared by all the datasets of a process, because the limit on descriptors is the process's too."""


def _read_bytes(file: TokenFile, start: int, tokens: int) -> bytes:
    if (opened := _open_files.get(file)) is None:
        if len(_open_files) >= _MOST_OPEN:
            _open_files.clear()
        opened = _open_files[file] = _OpenFile(file)
    itemsize = file.dtype.itemsize
    data = _pread(opened.descriptor, tokens * itemsize, file.offset + start * itemsize)
    if len(data) < tokens * itemsize:
        _open_files.pop(file, None)  # A retry then finds the file that has been put in its place.
        raise opened.resized(file)
    return data


def _found(paths: Any) -> list[Path]:
    given = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not given or not all(isinstance(path, str | os.PathLike) for path in given):
        shown = redact_text(repr(given))[:80]  # A URL that had been cut short would not be recognised.
        raise ConfigError(f"TokenFiles takes a path, a pattern or a list of them, but got {shown}.")
    found = []
    # A set or a folder's listing may come in another order in another process.
    for path in map(os.path.expanduser, given if isinstance(paths, Sequence) else sorted(given, key=str)):
        matches = [path] if Path(path).exists() else sorted(glob.glob(path, recursive=True))
        if not matches and is_megatron_index(Path(f"{path}.idx")):  # Megatron names a dataset by this prefix.
            matches = [f"{path}.idx"]
        if not matches or not all(Path(match).is_file() for match in matches):
            problem = "names a folder" if matches else "matches no local file"
            raise ConfigError(f"TokenFiles' path '{path}' {problem}. Give files, or a pattern such as 'shards/*.bin'.")
        found += [Path(match).absolute() for match in matches]
    return found


def _without_indexes(paths: list[Path]) -> list[Path]:
    """A Megatron index stands for its `.bin`, unless that is listed too."""
    listed, kept = set(paths), []
    for path in paths:
        if not is_megatron_index(path):
            kept.append(path)
        elif not (tokens := path.with_suffix(".bin")).is_file():
            raise DataError(f"'{path}' is a Megatron index, which holds no tokens. Put '{tokens.name}' beside it.")
        elif tokens not in listed:
            kept.append(tokens)
    return kept


def _integer_type(dtype: Any) -> np.dtype[Any]:
    try:
        found: np.dtype[Any] = np.dtype(str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype)
    except TypeError:
        found = np.dtype(object)
    if found.kind not in "iu":
        raise ConfigError(f'TokenFiles\' dtype must be an integer type, such as "uint16" or "uint32", not {dtype!r}.')
    return found
