"""`Packed`: whole documents, laid end to end in rows of one length."""

import copy
from array import array
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from stretto.arguments import count
from stretto.data.batch import IGNORE_INDEX
from stretto.errors import ConfigError, DataError, warn

_LOSS_MASKS = ("completion_mask", "assistant_masks")
_BESIDE_IDS = ("labels", "attention_mask", *_LOSS_MASKS)
_Array = np.ndarray[Any, Any]
_TYPES = [np.iinfo(name) for name in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "int64")]
_MOST_PENDING_TOKENS, _MOST_PENDING_PIECES = 2**14, 2**8


class Packed(Dataset[dict[str, Tensor]]):
    """A dataset that packs tokenized documents into rows of one length, for a causal language model of transformers.

    Each row is a dict of `input_ids`, `position_ids` and `labels`. The positions restart with each document. The labels
    are -100 at each document's first token and in the padding. So a model that separates documents by their positions
    gets the same loss as it would from one padded row for each document.

    The rows are filled by best fit, starting with the longest document. All tokens are held in memory, in the smallest
    integer type that fits them.

    Args:
        documents: An iterable of documents, such as a `Chats`. A document is a sequence of token ids, or a dict with
            `input_ids` and optionally `labels` and an `attention_mask`. A token is not trained on if the dict has a
            `completion_mask` or `assistant_masks` that is 0 there.
        length: The number of tokens in a row. A longer document is cut into pieces, and each counts as a document. A
            piece that is cut off from its masked prompt is not trained on.

    Examples:
        >>> {name: row.tolist() for name, row in Packed([[7, 8], [4, 5, 6]], length=6)[0].items()}
        {'input_ids': [4, 5, 6, 7, 8, 0], 'position_ids': [0, 1, 2, 0, 1, 0], 'labels': [-100, 5, 6, -100, 8, -100]}
    """

    def __init__(self, documents: Iterable[Any], length: int) -> None:
        self.length = length = count(length, "Packed's length", least=2)
        if isinstance(documents, str | bytes | Mapping) or not isinstance(documents, Iterable):
            raise ConfigError(
                f"Packed takes a list of tokenized documents, not a {type(documents).__name__}. "
                'Pass, for example, tokenizer(texts)["input_ids"].'
            )
        # Arrays, unlike lists, take no object for each document, and stay shared with the workers that are forked.
        self._tokens = _TokenStore()
        self._starts: dict[int, array[int]] = {}  # For each size, where the pieces of that size start in the tokens.
        cut_off, has_labels, has_masks = 0, False, False
        for number, document in enumerate(documents):
            fields = _fields(document, number)
            has_masks |= len(fields) > 1
            follows_prompt = loses_labels = False
            for place, (ids, labels) in enumerate(_pieces(fields, length)):
                if follows_prompt:  # The piece stays, since stored runs resume by row number.
                    loses_labels |= bool((labels != IGNORE_INDEX).any())
                    labels = np.full_like(labels, IGNORE_INDEX)
                has_labels = has_labels or bool((labels[1:] != IGNORE_INDEX).any())
                if len(ids) == length:  # The first label of a document is never trained on, so it marks no prompt.
                    follows_prompt |= bool((labels[0 if place else 1 :] == IGNORE_INDEX).any())
                self._add(ids, labels)
            cut_off += loses_labels
        self._tokens.flush()
        if not self._starts:
            raise DataError("Packed was given no tokens. Check the documents' path, split and filters.")
        if has_masks and not has_labels:
            raise DataError(
                f"Packed has no token to train on: every label in the first {length} tokens of each document is "
                "ignored. Raise the length if the prompts are longer. If assistant_masks is all 0, use a chat template "
                "that marks the answers with {% generation %}."
            )
        if cut_off:
            warn(
                f"{cut_off} document(s) of Packed are longer than {length} tokens and have a masked prompt. What is "
                "cut off from its prompt is not trained on. Raise the length to train on all of it.",
                stacklevel=2,
            )
        groups = _best_fit({size: len(starts) for size, starts in self._starts.items()}, length)
        self._groups = groups[np.argsort(groups[:, 0], kind="stable"), 1:]
        self._first_groups = np.concatenate([[0], np.bincount(groups[:, 0]).cumsum()])

    def __len__(self) -> int:
        return len(self._first_groups) - 1

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        row = range(len(self))[index]
        starts, sizes = list[int](), list[int]()
        for size, first, pieces in self._groups[self._first_groups[row] : self._first_groups[row + 1]].tolist():
            starts += self._starts[size][first : first + pieces]
            sizes += [size] * pieces
        used, begins = sum(sizes), np.cumsum([0, *sizes])
        positions = np.arange(self.length) - begins.repeat([*sizes, self.length - used])  # The padding comes last.
        ids, labels = np.zeros(self.length, np.int64), np.full(self.length, IGNORE_INDEX, np.int64)
        ids[:used], labels[:used] = self._tokens.read(np.array(starts).repeat(sizes) + positions[:used])
        labels[begins[:-1]] = IGNORE_INDEX
        columns = {"input_ids": ids, "position_ids": positions, "labels": labels}
        return {name: torch.from_numpy(column) for name, column in columns.items()}

    def _add(self, ids: _Array, labels: _Array) -> None:
        size, start = len(ids), self._tokens.size
        if size not in self._starts:
            self._starts[size] = array("I")
        if start >= 2**32 and self._starts[size].typecode == "I":
            self._starts[size] = array("Q", self._starts[size])
        self._starts[size].append(start)
        self._tokens.append(ids, labels)


def _fields(document: Any, number: int) -> dict[str, _Array]:
    """A document's token ids, with any labels and masks that it has, and without its padding."""
    given = document if isinstance(document, Mapping) else {"input_ids": document}
    ids = np.asarray(given.get("input_ids"))
    fields = {"input_ids": ids} | {name: np.asarray(given[name]) for name in _BESIDE_IDS if given.get(name) is not None}
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise DataError(
            f"Document {number} of Packed is {document!r:.60}, not a flat sequence of token ids or a dict with "
            "input_ids. Tokenize the texts first."
        )
    for name, values in fields.items():
        if values.shape != ids.shape:
            raise DataError(
                f"Document {number} of Packed has {len(ids)} input_ids, but another shape of {name}. "
                "Give one for each token, unshifted, or leave them out."
            )
        if values.dtype == np.uint64 and values.max(initial=0) >= 2**63:
            raise DataError(
                f"Document {number} of Packed has {values.max()} in its {name}, which is more than int64 holds. "
                "Check the type that the tokens were read with."
            )
    if (mask := fields.pop("attention_mask", None)) is not None and not mask.all():
        return {name: values[mask != 0] for name, values in fields.items()}
    return fields


def _pieces(fields: dict[str, _Array], length: int) -> Iterator[tuple[_Array, _Array]]:
    """The ids and labels of a document, as int64, in pieces of at most `length` tokens."""
    for start in range(0, len(fields["input_ids"]), length):
        piece = slice(start, start + length)
        ids = fields["input_ids"][piece].astype(np.int64)
        labels = fields["labels"][piece].astype(np.int64) if "labels" in fields else ids
        for name in _LOSS_MASKS:
            if name in fields:
                labels = np.where(fields[name][piece], labels, IGNORE_INDEX)
        yield ids, labels


def _best_fit(counts: Mapping[int, int], length: int) -> _Array:
    """Puts each piece, longest first, into the fullest row that has room. `counts` has how many have each size.

    That row stays the fullest with room until no more pieces of the size fit, so they go in as a group. Returns a line
    for each group: its row, its pieces' size, the number of its first piece among those of that size, and how many.
    Stored runs resume by row number, so the result must never change, even in how ties are broken.
    """
    groups, rows = array("I"), 0
    by_room: dict[int, array[int]] = {}
    rooms: list[int] = []  # The keys of `by_room`, sorted.
    for size, total in sorted(counts.items(), reverse=True):
        placed = 0
        while placed < total:
            place = bisect_left(rooms, size)
            if place == len(rooms):
                room, row, rows = length, rows, rows + 1
            else:
                room = rooms[place]
                row = by_room[room].pop()
                if not by_room[room]:
                    del by_room[room], rooms[place]
            pieces = min(room // size, total - placed)
            groups.extend((row, size, placed, pieces))
            placed += pieces
            if (left := room - pieces * size) not in by_room:
                insort(rooms, left)
                by_room[left] = array("I")
            by_room[left].append(row)
    return np.asarray(groups).reshape(-1, 4)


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


class _TokenStore:
    """Holds tokens and their labels end to end, in little more memory than the tokens' narrowest type needs.

    A label is nearly always either its token or ignored, so it takes one bit. The labels themselves are stored only
    if one of them is something else.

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
        """Both arrays must be int64, and the caller must not change them afterwards."""
        self._pending.append((ids, labels))
        self.size += len(ids)
        if self.size - self._stored >= _MOST_PENDING_TOKENS or len(self._pending) >= _MOST_PENDING_PIECES:
            self.flush()

    def flush(self) -> None:
        """Make all that was appended ready to be read."""
        if not self._pending:
            return
        ids, labels = map(np.concatenate, zip(*self._pending, strict=True))
        is_trained = labels != IGNORE_INDEX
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
        return ids, np.where(is_trained, labels, IGNORE_INDEX)
