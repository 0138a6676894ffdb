"""`Chats` and `Preferences`: datasets of token ids and labels, made from rows of text."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from stretto.arguments import count, share
from stretto.data.batch import IGNORE_INDEX
from stretto.errors import ConfigError, DataError, warn
from stretto.terminal import printable_lines
from stretto.text.sources import read_rows
from stretto.text.tokenizing import tokenize_rows

_Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Padding:
    """Stacks samples, padded on the right to the longest."""

    pad_token_id: int

    def __call__(self, samples: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        if len({sample["input_ids"].ndim for sample in samples}) > 1:
            raise DataError("A batch can't hold both chats and preference pairs. Give each kind its own Loader.")
        width = max(sample["input_ids"].shape[-1] for sample in samples)
        shape = (len(samples), *samples[0]["input_ids"].shape[:-1], width)
        fills = {"input_ids": self.pad_token_id, "attention_mask": 0, "labels": IGNORE_INDEX}
        batch = {name: torch.full(shape, fill) for name, fill in fills.items()}
        for row, sample in enumerate(samples):
            for name, padded in batch.items():
                values = sample.get(name, 1) if name == "attention_mask" else sample[name]
                padded[row, ..., : sample["input_ids"].shape[-1]] = values
        return batch


class _TokenizedRows(Dataset[dict[str, Tensor]]):
    _pairs: ClassVar[bool]

    def __init__(
        self,
        source: Any,
        tokenizer: Any,
        *,
        train_on: str = "assistant",
        max_length: int | None = None,
        too_long: str = "error",
        columns: Mapping[str, str] | None = None,
        held_out: int | float | None = None,
    ) -> None:
        if train_on not in ("assistant", "last", "all"):
            raise ConfigError(f'train_on must be "assistant", "last" or "all", but got {train_on!r}.')
        if too_long not in ("error", "drop", "truncate"):
            raise ConfigError(f'too_long must be "error", "drop" or "truncate", but got {too_long!r}.')
        if held_out is not None:
            held_out = (
                count(held_out, "held_out", least=0) if isinstance(held_out, int) else share(held_out, "held_out")
            )
        self.max_length = None if max_length is None else count(max_length, "max_length", least=2)
        rows = read_rows(source, columns)
        self._tokens = tokenize_rows(rows, tokenizer, train_on=train_on, pairs=self._pairs)
        self._tokenizer = tokenizer
        self.collate = Padding(
            next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)
        )
        lengths, least_lengths = self._column("length"), self._column("least_length")
        limit = self.max_length or np.inf
        if too_long == "error" and len(long := np.flatnonzero(lengths > limit)):
            raise DataError(
                f"{rows.where(int(long[0]))}: The row has {lengths[long[0]]} tokens, but max_length is {limit}. "
                f"{len(long)} of {len(lengths)} rows are too long, and the longest has {lengths.max()} tokens. "
                'Raise max_length, or pass too_long="drop" or too_long="truncate".'
            )
        kept = (least_lengths > 0) & ((least_lengths if too_long == "truncate" else lengths) <= limit)
        if not kept.any():
            fix = f"Raise max_length, which is {limit}." if least_lengths.any() else "Every text is blank."
            raise DataError(f"None of the {len(kept)} rows has a token to train on. {fix}")
        if not kept.all():
            warn(
                f"{type(self).__name__} leaves out {(~kept).sum()} of {len(kept)} rows, which are blank or do not fit "
                f"in max_length. The first is {rows.where(int(kept.argmin()))}.",
                stacklevel=2,
            )
        self._kept = np.flatnonzero(kept)
        self._held_out: Any = None
        if held_out:
            is_held = _held(self._column("prompt")[kept], held_out)
            part = copy.copy(self)
            part._kept, self._kept, self._held_out = self._kept[is_held], self._kept[~is_held], part

    @property
    def held_out(self) -> Self:
        """The rows that the argument `held_out` set aside, as a dataset of the same kind."""
        if self._held_out is None:
            raise ConfigError(f"No rows were held out. Pass held_out=0.05 to {type(self).__name__}.")
        return cast(Self, self._held_out)

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        for start in range(0, len(self), 256):
            yield from self.__getitems__(range(len(self))[start : start + 256])

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self._samples([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Tensor]]:
        if type(self).__getitem__ is not _TokenizedRows.__getitem__:  # A subclass's own must not be bypassed.
            return [self[index] for index in indices]
        return self._samples(indices)

    def show(self, index: int = 0) -> str:
        """Returns the text of sample number `index`, with the tokens that are trained on between ⟦ and ⟧."""
        texts = [self._shown(sequence) for sequence in self._sequences([index])[0]]
        return printable_lines("Chosen:\n{}\n\nRejected:\n{}".format(*texts) if self._pairs else texts[0])

    def _shown(self, sequence: Mapping[str, Tensor]) -> str:
        ids, is_trained = sequence["input_ids"].tolist(), (sequence["labels"] != IGNORE_INDEX).tolist()
        edges = np.flatnonzero(np.diff([False, *is_trained, False]))
        # Each cut is found by decoding all that comes before it, because a piece alone may lose its leading space.
        cuts = [self._tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False) for end in (*edges, len(ids))]
        text = str(cuts.pop())
        for number, cut in reversed(list(enumerate(cuts))):
            text = text[: len(cut)] + "⟦⟧"[number % 2] + text[len(cut) :]
        return text

    def _samples(self, indices: Sequence[int]) -> list[dict[str, Tensor]]:
        return [self.collate(sequences) if self._pairs else sequences[0] for sequences in self._sequences(indices)]

    def _sequences(self, indices: Sequence[int]) -> list[list[dict[str, Tensor]]]:
        rows = self._tokens[[int(self._kept[index]) for index in indices]]
        return [list(map(self._sequence, ids, spans)) for ids, spans in zip(rows["ids"], rows["spans"], strict=True)]

    def _sequence(self, tokens: list[int], spans: list[list[int]]) -> dict[str, Tensor]:
        ids = np.array(tokens[: self.max_length], np.int64)
        labels = np.full_like(ids, IGNORE_INDEX)
        for start, end in spans:
            labels[start:end] = ids[start:end]
        return {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}

    def _column(self, name: str) -> _Array:
        return np.asarray(self._tokens.data.column(name))


class Chats(_TokenizedRows):
    """A dataset of conversations or texts, tokenized for supervised fine-tuning.

    Each sample is a dict of `input_ids` and `labels`. The labels are not shifted, and are -100 where a token is not
    trained on. A `Loader` pads the samples on the right and adds an `attention_mask`, so you need no collator. The rows
    are tokenized once, and kept in the cache of the datasets library.

    Args:
        source: One or more files (JSONL, JSON, Parquet or CSV), a `datasets.Dataset`, or a list of dicts. Each row
            holds one of these: `messages`, optionally with `tools`; `prompt` and `completion`; ShareGPT's
            `conversations`; Alpaca's `instruction`, `input` and `output`; or `text`.
        tokenizer: A fast tokenizer from transformers. Its chat template formats the conversations.
        train_on: Which tokens are trained on. `"assistant"` means every answer or completion, including the token that
            ends it. `"last"` means only the last answer, and `"all"` means every token.
        max_length: The largest number of tokens in a sample. By default there is no limit.
        too_long: What to do with a row that is longer than `max_length`: `"error"`, `"drop"` or `"truncate"`.
        columns: Tells which of your columns to use for each expected name. `{"prompt": "question"}` reads the column
            `question` as `prompt`.
        held_out: A fraction or a number of the rows to set aside for evaluation. They become a second dataset, in the
            attribute `held_out`. The choice depends only on the prompts, and rows with the same prompt are never
            separated.
    """

    _pairs = False


class Preferences(_TokenizedRows):
    """A dataset of pairs of a chosen and a rejected answer, tokenized for `DPO` and `RewardLoss`.

    A pair is one sample. Its `input_ids`, `attention_mask` and `labels` each have the shape (2, tokens), with the
    chosen answer first. A `Loader` pads the samples, so you need no collator.

    Args:
        source: One or more files (JSONL, JSON, Parquet or CSV), a `datasets.Dataset`, or a list of dicts. Each row
            holds `prompt`, `chosen` and `rejected`, as texts or as lists of messages. If there is no `prompt`, the
            common beginning of the two answers is the prompt.
        tokenizer: A fast tokenizer from transformers. Its chat template formats the conversations.
        train_on: Which tokens are labelled. `"assistant"` means the answers, including the token that ends each.
            `"last"` means only the last answer, and `"all"` means every token.
        max_length: The largest number of tokens in a prompt and one of its answers. By default there is no limit.
        too_long: What to do with a pair that is longer than `max_length`: `"error"`, `"drop"` or `"truncate"`.
        columns: Tells which of your columns to use for each expected name. `{"prompt": "question"}` reads the column
            `question` as `prompt`.
        held_out: A fraction or a number of the rows to set aside for evaluation. They become a second dataset, in the
            attribute `held_out`. The choice depends only on the prompts, and rows with the same prompt are never
            separated.
    """

    _pairs = True


def _held(prompts: _Array, held_out: float) -> _Array:
    """Which rows to hold out: all those of the prompts with the lowest hashes, until there are enough."""
    wanted = held_out if held_out >= 1 else max(round(held_out * len(prompts)), 1)
    _, groups, sizes = np.unique(prompts, return_inverse=True, return_counts=True)
    sizes[sizes > max(wanted, sizes.min())] = 0  # A very common prompt would be all that is evaluated.
    is_held = ((sizes > 0) & (sizes.cumsum() - sizes < wanted))[groups]
    if is_held.all():
        raise DataError(
            f"held_out={held_out} leaves nothing to train on: the {len(prompts)} rows have {len(sizes)} distinct "
            "prompt(s). Hold out fewer rows, or add data."
        )
    return np.asarray(is_held)
