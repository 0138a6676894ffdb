"""`Packed`: whole documents, laid end to end in rows of one length."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from stretto.arguments import count
from stretto.errors import ConfigError, DataError

_IGNORED = -100
_LOSS_MASKS = ("completion_mask", "assistant_masks")
_BESIDE_IDS = ("labels", "attention_mask", *_LOSS_MASKS)
_Array = np.ndarray[Any, Any]


class Packed(Dataset[dict[str, Tensor]]):
    """Tokenized documents, packed whole into rows of `length` tokens for a causal Hugging Face model.

    A row has `input_ids`, `position_ids` that restart with each document, and `labels` that are -100 at each document's
    first token and in the padding. A model that keeps documents apart by their positions then has the loss of the
    padded documents. The rows are filled by best fit, longest document first, and are held in memory.

    Args:
        documents: Sequences of token ids, or dicts with `input_ids` and perhaps `labels` and an `attention_mask`.
            Where a `completion_mask` or a chat template's `assistant_masks` is 0, the token is not trained on. One
            that is longer than `length` is cut into pieces, each of which counts as a document.
        length: Tokens in a row.

    Example:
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
        pieces = [
            (ids[start : start + length], labels[start : start + length])
            for ids, labels in (_checked(document, number) for number, document in enumerate(documents))
            for start in range(0, len(ids), length)
        ]
        if not pieces:
            raise DataError("Packed was given no tokens. Check the documents' path, split and filters.")
        rows = _best_fit([len(ids) for ids, _ in pieces], length)
        # Arrays, unlike lists, stay shared with the workers that are forked.
        self._ids, self._positions = np.zeros((2, len(rows), length), np.int32)
        self._labels = np.full_like(self._ids, _IGNORED)
        counting = np.arange(length)
        for row, members in enumerate(rows):
            end = 0
            for ids, labels in map(pieces.__getitem__, members):
                start, end = end, end + len(ids)
                self._ids[row, start:end], self._positions[row, start:end] = ids, counting[: len(ids)]
                self._labels[row, start + 1 : end] = labels[1:]
            self._positions[row, end:] = counting[: length - end]

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        columns = {"input_ids": self._ids, "position_ids": self._positions, "labels": self._labels}
        return {name: torch.from_numpy(column[index].astype(np.int64)) for name, column in columns.items()}


def _checked(document: Any, number: int) -> tuple[_Array, _Array]:
    """A document's ids and labels, without its padding."""
    fields = document if isinstance(document, Mapping) else {"input_ids": document}
    ids = np.asarray(fields.get("input_ids"))
    beside = {name: np.asarray(fields[name]) for name in _BESIDE_IDS if fields.get(name) is not None}
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise DataError(
            f"Document {number} of Packed is {document!r:.60}, not a flat sequence of token ids or a dict with "
            "input_ids. Tokenize the texts first."
        )
    if misfits := [name for name, each in beside.items() if each.shape != ids.shape]:
        raise DataError(
            f"Document {number} of Packed has {len(ids)} input_ids, but another shape of {' and '.join(misfits)}. "
            "Give one for each token, unshifted, or leave them out."
        )
    labels = beside.get("labels", ids)
    for name in beside.keys() & _LOSS_MASKS:
        labels = np.where(beside[name], labels.astype(np.int32), _IGNORED)
    kept = beside["attention_mask"] != 0 if "attention_mask" in beside else slice(None)
    return ids[kept], labels[kept]


def _best_fit(sizes: list[int], length: int) -> list[list[int]]:
    """The pieces in each row. Each, longest first, goes into the fullest row that has room."""
    rows: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []  # The keys of `by_room`, sorted.
    for piece in sorted(range(len(sizes)), key=lambda piece: -sizes[piece]):
        place = bisect_left(rooms, sizes[piece])
        if place == len(rooms):
            rows.append([])
            room, row = length, rows[-1]
        else:
            room = rooms[place]
            row = by_room[room].pop()
            if not by_room[room]:
                del by_room[room], rooms[place]
        row.append(piece)
        if (left := room - sizes[piece]) not in by_room:
            insort(rooms, left)
        by_room.setdefault(left, []).append(row)
    return rows
