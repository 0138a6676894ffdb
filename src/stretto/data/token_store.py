"""Tokens and their labels in memory, end to end, in little more room than the tokens' narrowest type needs."""

import copy
from typing import Any

import numpy as np

IGNORED = -100
_Array = np.ndarray[Any, Any]
_TYPES = [np.iinfo(name) for name in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "int64")]
_MOST_PENDING_TOKENS, _MOST_PENDING_PIECES = 2**14, 2**8


class _Integers:
    """A growing array, in the narrowest type that holds all its values."""

    def __init__(self) -> None:
        self._bytes = bytearray()  # It grows in place, where joining arrays would hold everything twice.
        self._dtype: np.dtype[Any] = np.dtype("uint8")
        self._lowest = self._highest = 0

    @property
    def values(self) -> _Array:
        return np.frombuffer(self._bytes, self._dtype)

    def extend(self, values: _Array) -> None:
        self._lowest, self._highest = int(values.min(initial=self._lowest)), int(values.max(initial=self._highest))
        dtype = next(kind.dtype for kind in _TYPES if kind.min <= self._lowest and self._highest <= kind.max)
        if dtype != self._dtype:
            widened = bytearray(len(self.values) * dtype.itemsize)
            np.frombuffer(widened, dtype)[:] = self.values
            self._bytes, self._dtype = widened, dtype
        self._bytes += values.astype(dtype).tobytes()


class TokenStore:
    """A label is nearly always its token or ignored, so it takes one bit. Labels are stored only if one is neither.

    Attributes:
        size: How many tokens have been appended.
    """

    def __init__(self) -> None:
        self.size = self._stored = 0
        self._ids = _Integers()
        self._labels: _Integers | None = None
        self._is_trained = bytearray()
        self._pending: list[tuple[_Array, _Array]] = []

    def append(self, ids: _Array, labels: _Array) -> None:
        """Both are int64, and are not changed afterwards."""
        self._pending.append((ids, labels))
        self.size += len(ids)
        if self.size - self._stored >= _MOST_PENDING_TOKENS or len(self._pending) >= _MOST_PENDING_PIECES:
            self.flush()

    def flush(self) -> None:
        """Make all that was appended ready to be read."""
        if not self._pending:
            return
        ids, labels = map(np.concatenate, zip(*self._pending, strict=True))
        is_trained = labels != IGNORED
        if self._labels is None and (is_trained & (labels != ids)).any():
            self._labels = copy.deepcopy(self._ids)
        if self._labels is not None:
            self._labels.extend(np.where(is_trained, labels, 0))
        self._ids.extend(ids)
        if used := self._stored % 8:  # The last byte has room for more bits.
            is_trained = np.concatenate([np.unpackbits(np.array(self._is_trained.pop(), np.uint8))[:used], is_trained])
        self._is_trained += np.packbits(is_trained).tobytes()
        self._stored, self._pending = self.size, []

    def read(self, places: _Array) -> tuple[_Array, _Array]:
        """The ids and the labels at these places, as int64."""
        ids = self._ids.values[places].astype(np.int64)
        labels = ids if self._labels is None else self._labels.values[places].astype(np.int64)
        is_trained = np.frombuffer(self._is_trained, np.uint8)[places >> 3] & (128 >> (places & 7))
        return ids, np.where(is_trained, labels, IGNORED)
