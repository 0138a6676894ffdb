"""Keeps what callbacks do out of training, at every call. The audit sees only their first few."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import nn

from stretto.errors import warn
from stretto.optim.traces import Mark, Traces
from stretto.seeding import RandomStream


class Isolation:
    """Inside `with isolation.of(names)`, draws come from a stream apart, and the model is put back afterwards."""

    def __init__(self, models: Mapping[str, nn.Module], device: torch.device) -> None:
        self.randomness, self.traces = RandomStream(device), Traces(models)
        self._stays: list[tuple[Mark, Sequence[str]]] = []  # A callback may call evaluate(), which calls others.
        self._warned = False

    def of(self, names: Sequence[str]) -> Self:
        self._stays.append((self.traces.mark(), names))
        return self

    def __enter__(self) -> None:
        self.randomness.__enter__()

    def __exit__(self, failure: object, *_: object) -> None:
        self.randomness.__exit__()
        mark, names = self._stays.pop()
        what = None if failure or self._warned else mark.changed()
        self.traces.restore(mark)
        if what is not None:  # It may have been meant, and then undoing it must not be silent.
            self._warned = True
            warn(
                f"{' or '.join(names)} changed {what}, which was undone, because a Callback only watches. If the "
                'change is meant, make it an Algorithm that writes "trainable" or "buffers".',
            )
