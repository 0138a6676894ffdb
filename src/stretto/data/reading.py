"""Reads the batch that some indices name, either sample by sample or straight from tensors in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from stretto.data.batch import move
from stretto.data.feed import Transform
from stretto.data.order import Indices
from stretto.data.own_generators import OwnGenerators
from stretto.data.reachable import summary
from stretto.data.token_files import TokenFiles, read_batch


def read_samples(dataset: Any, keys: list[Any]) -> Any:
    read_many = getattr(dataset, "__getitems__", None)
    return read_many(keys) if read_many else [dataset[key] for key in keys]


@dataclass(frozen=True)
class SampleReader:
    """Reads, transforms and collates samples. With `batched` off, one index gives a whole batch."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    transform: Transform | None = None
    batched: bool = True

    def own_generators(self) -> OwnGenerators:
        return OwnGenerators(self.dataset, self.transform, self.collate_fn)

    def summary(self) -> object:
        return summary(self.dataset, self.transform, self.collate_fn)

    def read(self, indices: Indices) -> Any:
        keys = indices.tolist() if isinstance(indices, np.ndarray) else list(indices)
        if not self.batched:
            return self.collate_fn(self.dataset[keys[0]])
        if self.transform is None and self.collate_fn is default_collate and _reads_like(self.dataset, TokenFiles):
            return read_batch(self.dataset, keys)
        samples = read_samples(self.dataset, keys)
        if self.transform is not None:
            samples = [self.transform(sample) for sample in samples]
        return self.collate_fn(samples)


class TensorReader:
    """Gives what `default_collate` would for a TensorDataset, in one copy for each tensor."""

    def __init__(self, tensors: tuple[torch.Tensor, ...], rows: np.ndarray[Any, Any] | None) -> None:
        self._tensors, self._rows = tensors, rows
        self._length = len(tensors[0])
        self._device = None if tensors[0].is_cpu else tensors[0].device

    @classmethod
    def replacing(cls, reader: SampleReader) -> "TensorReader | None":
        """A reader that gives the same batches as `reader`, if no code of the user's would be bypassed."""
        if not reader.batched or reader.transform is not None or reader.collate_fn is not default_collate:
            return None
        dataset, subsets = reader.dataset, []
        while _reads_like(dataset, Subset):
            subsets.append(dataset)
            dataset = dataset.dataset
        if not _reads_like(dataset, TensorDataset):
            return None
        tensors = tuple(dataset.tensors)
        plain = all(type(tensor) is torch.Tensor and tensor.layout is torch.strided for tensor in tensors)
        if not plain or len({tensor.device for tensor in tensors}) != 1:
            return None
        rows = None
        for subset in reversed(subsets):
            chosen = subset.indices.cpu() if isinstance(subset.indices, torch.Tensor) else subset.indices
            rows = (np.arange(len(tensors[0])) if rows is None else rows)[np.asarray(chosen, dtype=np.int64)]
        return cls(tensors, rows)

    def read(self, indices: Indices) -> list[torch.Tensor]:
        if isinstance(indices, range):
            indices = np.arange(indices.start, indices.stop)
        elif isinstance(indices, list):
            indices = np.array(indices, dtype=np.int64)
            if self._rows is None:  # A sampler may count from the end, which index_select does not.
                indices[indices < 0] += self._length
        index = torch.from_numpy(indices if self._rows is None else self._rows[indices])
        if self._device is not None:
            index = move(index, self._device)
        # Even consecutive rows are copied, so that an algorithm that works in place cannot change the dataset.
        return [tensor.index_select(0, index) for tensor in self._tensors]


def _reads_like(dataset: object, stock: type) -> bool:
    return isinstance(dataset, stock) and all(
        getattr(type(dataset), method, None) is getattr(stock, method, None)
        for method in ("__getitem__", "__getitems__")
    )
