"""Watches batches for token ids that are outside the model's vocabulary, to explain the error that they cause."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset

from stretto.data.batch import find, is_strided
from stretto.data.feed import Feed
from stretto.data.indexed import IndexedFeed
from stretto.data.mixture import Mixture
from stretto.data.spec import is_integer, numpy_view
from stretto.data.token_files import TokenFiles, locate_token
from stretto.errors import DataError, safe_message

# After an assertion on the device, whichever CUDA library is called next reports an error of its own.
_BAD_INDEX = re.compile(r"index out of range in self|out of bounds|device-side assert|(CUDA|HIP|cuDNN) error")


class _Sighting(NamedTuple):
    token: int
    loader: str
    dataset: Any
    keys: Any


class VocabularyWatch:
    """Names a token id that is outside the model's vocabulary, and its origin, once the model has failed on it.

    Nothing is refused in advance, because a model may map its ids before it embeds them. On a GPU the failure is an
    assertion that surfaces some steps later, when the batch is gone and the device can't be read. So the highest and
    the lowest id are noted on the host as batches are loaded. If any id was out of range, then one of those two is.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._is_on = any(isinstance(module, nn.Embedding) for module in model.modules())
        self._highest: _Sighting | None = None
        self._lowest: _Sighting | None = None

    def see(self, batch: Any, feed: Feed) -> None:
        """Note the token ids of the batch that `feed` has just given."""
        if not self._is_on or (inputs := _ids_on_host(find(batch, "inputs"))) is None:
            return
        lowest, highest = int(inputs.min()), int(inputs.max())
        # A row's last token is only among the targets. Their negative values are labels to ignore.
        if (targets := _ids_on_host(find(batch, "targets"))) is not None and targets.ndim == inputs.ndim > 1:
            highest = max(highest, int(targets.max()))
        if self._highest is None or highest > self._highest.token:
            self._highest = _sighting(highest, feed)
        if self._lowest is None or lowest < self._lowest.token:
            self._lowest = _sighting(lowest, feed)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """If an id was out of range, add a note to any error inside this block that a bad index may have caused."""
        try:
            yield
        except (IndexError, RuntimeError) as error:
            if _BAD_INDEX.search(str(error)) and (note := self._explanation()):
                error.add_note(safe_message(note))
                self._highest = self._lowest = None  # The data may be mended before the next call.
            raise

    def _explanation(self) -> str | None:
        if (found := _token_embedding(self._model)) is None:
            return None
        name, size = found
        for seen in (self._highest, self._lowest):
            if seen is not None and not 0 <= seen.token < size:
                return (
                    f"{seen.loader} gave the token id {seen.token}, but the vocabulary of {name} has only the ids 0 to "
                    f"{size - 1}.{_origin(seen)} Check that the data was made with this model's tokenizer and is "
                    "read with the right dtype. If tokens were added to the tokenizer, resize the embedding."
                )
        return None


def _ids_on_host(value: Any) -> np.ndarray[Any, Any] | None:
    are_ids = type(value) is Tensor and is_integer(value) and is_strided(value) and value.numel() > 0
    return numpy_view(value) if are_ids else None


def _sighting(token: int, feed: Feed) -> _Sighting:
    if isinstance(feed, IndexedFeed) and feed.drawn_indices is not None:
        return _Sighting(token, feed.name, feed.dataset, list(feed.drawn_indices))
    return _Sighting(token, feed.name, None, [])


def _token_embedding(model: nn.Module) -> tuple[str, int] | None:
    """The name and size of the embedding that the model says takes its inputs, or else of its first."""
    names = {module: name for name, module in model.named_modules() if isinstance(module, nn.Embedding)}
    declared = []
    for module in model.modules():
        with suppress(AttributeError, NotImplementedError):
            declared += module.get_input_embeddings().modules()  # type: ignore[operator]
    embedding = next((module for module in (*declared, *names) if module in names), None)
    if embedding is None:
        return None
    return f"the embedding '{names[embedding]}'" if names[embedding] else "the model", embedding.num_embeddings


def _origin(seen: _Sighting) -> str:
    for key in seen.keys:
        dataset, row = _source_of(seen.dataset, key)
        if isinstance(dataset, TokenFiles):
            # The model's error is the one to report, even if the file has gone or a subclass has keys of its own.
            with suppress(DataError, OSError, IndexError, TypeError):
                if place := locate_token(dataset, row, seen.token):
                    return f" It is {place}."
    return ""


def _source_of(dataset: Any, key: Any) -> tuple[Any, Any]:
    """The innermost dataset that `key` reads from, and its key there."""
    if type(dataset) is Subset:
        return _source_of(dataset.dataset, dataset.indices[key])
    if type(dataset) is ConcatDataset:
        index = range(len(dataset))[key]
        part = bisect_right(dataset.cumulative_sizes, index)
        return _source_of(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    if isinstance(dataset, Mixture):
        return _source_of(dataset.sources[key[0]], key[1])
    return dataset, key
