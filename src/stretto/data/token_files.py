"""`TokenFiles`: files of token ids, read as rows of one length."""

import glob
import os
import warnings
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from stretto.arguments import count, flag
from stretto.errors import ConfigError, DataError

_MOST_OPEN = 128  # Each map holds a file descriptor.
_SAMPLED = 512


class _File(NamedTuple):
    path: Path
    dtype: np.dtype[Any]
    offset: int
    tokens: int
    size: int


class TokenFiles(Dataset[Any]):
    """Memory-mapped files of token ids, as rows of `length` tokens. Rows don't cross files, whose ends are left out.

    Args:
        paths: One path or several, in order. A pattern such as `"shards/*.bin"` gives its matches, sorted. A `.npy`
            file holds a flat array of integers, and any other holds only the tokens, as `array.tofile` writes them.
        length: Tokens in a row.
        dtype: The integer type of the tokens. A `.npy` file gives its own.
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
        self._files = [_measured(path, _integer_type(dtype)) for path in _found(paths)]
        if wider := next(filter(_looks_wider, self._files), None):
            warnings.warn(
                f"Read as {wider.dtype}, every second token of '{wider.path}' is zero or nearly so, as when the file "
                'was written with a wider type. Pass that type, as in TokenFiles(..., dtype="uint32").',
                RuntimeWarning,
                stacklevel=2,
            )
        rows = (max(file.tokens - pairs, 0) // self.length for file in self._files)
        self._firsts = [0, *accumulate(rows)]
        self._open: dict[int, np.ndarray[Any, Any]] = {}
        if not len(self):
            raise DataError(
                f"TokenFiles needs {self.length + pairs} tokens for a row, but its longest file has "
                f"{max(file.tokens for file in self._files)}. Use a smaller length, or join the files."
            )

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Any:
        return self._read([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not TokenFiles.__getitem__:  # A subclass's own must not be bypassed.
            return [self[index] for index in indices]
        return self._read(indices)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": {}}  # A map would be pickled as its contents.

    def _read(self, indices: Sequence[int]) -> list[Any]:
        width, rows, firsts = self.length + self.pairs, range(len(self)), self._firsts
        tokens = np.empty((len(indices), width), np.int64)
        for place, index in enumerate(indices):
            row = rows[index]
            file = bisect_right(firsts, row) - 1
            start = (row - firsts[file]) * self.length
            tokens[place] = self._tokens_of(file)[start : start + width]
        # The copy lets a transform change the inputs in place, and not the targets.
        inputs, targets = torch.from_numpy(tokens[:, : self.length]), torch.from_numpy(tokens[:, -self.length :].copy())
        both = zip(inputs.unbind(), targets.unbind(), strict=True)
        return list(both) if self.pairs else [{"input_ids": ids, "labels": labels} for ids, labels in both]

    def _tokens_of(self, index: int) -> np.ndarray[Any, Any]:
        if (tokens := self._open.get(index)) is None:
            file = self._files[index]
            if (size := file.path.stat().st_size) != file.size:
                raise DataError(
                    f"'{file.path}' had {file.size} bytes when TokenFiles was made, and now has {size}. "
                    "Finish writing the files before training on them."
                )
            if len(self._open) >= _MOST_OPEN:
                del self._open[next(iter(self._open))]
            # A plain array slices several times faster than a memmap.
            tokens = self._open[index] = np.asarray(np.memmap(file.path, file.dtype, "r", file.offset, (file.tokens,)))
        return tokens


def _found(paths: Any) -> list[Path]:
    given = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise ConfigError(f"TokenFiles takes a path, a pattern or a list of them, but got {given!r:.80}.")
    found = []
    # A set or a folder's listing may come in another order in another process.
    for each in map(os.path.expanduser, given if isinstance(paths, Sequence) else sorted(given, key=str)):
        matches = [each] if Path(each).exists() else sorted(glob.glob(each, recursive=True))
        if not matches or not all(Path(match).is_file() for match in matches):
            problem = "names a folder" if matches else "matches no local file"
            raise ConfigError(f"TokenFiles' path '{each}' {problem}. Give files, or a pattern such as 'shards/*.bin'.")
        found += [Path(match).absolute() for match in matches]
    return found


def _integer_type(dtype: Any) -> np.dtype[Any]:
    try:
        found: np.dtype[Any] = np.dtype(str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype)
    except TypeError:
        found = np.dtype(object)
    if found.kind not in "iu":
        raise ConfigError(f'TokenFiles\' dtype must be an integer type, such as "uint16" or "uint32", not {dtype!r}.')
    return found


def _measured(path: Path, dtype: np.dtype[Any]) -> _File:
    size = path.stat().st_size
    if path.suffix != ".npy":
        if size % dtype.itemsize:
            raise DataError(
                f"'{path}' has {size} bytes, which is no whole number of {dtype} tokens. Pass the dtype that it was "
                "written with, or write it again if it was cut short."
            )
        return _File(path, dtype, 0, size // dtype.itemsize, size)
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise DataError(f"'{path}' can't be mapped as a NumPy array ({error}). Write it with np.save.") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise DataError(f"'{path}' holds {array.dtype} of shape {array.shape}. Save a flat array of integer token ids.")
    return _File(path, array.dtype, array.offset, len(array), size)


def _looks_wider(file: _File) -> bool:
    """A bare file doesn't record its type, but the upper halves of wider tokens give themselves away."""
    if file.offset or file.tokens < 2 * _SAMPLED:
        return False
    middle = file.tokens // 4 * 2 * file.dtype.itemsize
    tokens = np.fromfile(file.path, file.dtype, _SAMPLED, offset=middle)
    return 8 * int(tokens[1::2].max()) < int(tokens[::2].max())
