"""Keeps what callbacks do out of training, at every call. The audit sees only their first few."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import nn

from stretto.core.modules import keeps_statistics
from stretto.core.rewind import Mark, Rewind
from stretto.core.seeding import SideStream
from stretto.errors import StateAccessError, warn
from stretto.torch_private.modules import DropoutBase


class Isolation:
    """Inside `with isolation.of(names)`, draws come from a stream apart, and the model is put back afterwards.

    The modules' plain attributes are left alone, because a callback may set one, or register a hook, on purpose.
    """

    def __init__(self, models: Mapping[str, nn.Module], device: torch.device) -> None:
        self._models = models
        self.randomness = SideStream(device)
        self.rewind = Rewind(models.values(), buffers="in place", attributes=False)
        self._stays: list[tuple[Mark, Sequence[str]]] = []  # A callback may call evaluate(), which calls others.
        self._warned = False

    def of(self, names: Sequence[str]) -> Self:
        self._stays.append((self.rewind.mark(), names))
        return self

    def __enter__(self) -> None:
        self.randomness.__enter__()

    def __exit__(self, failure: object, *_: object) -> None:
        self.randomness.__exit__()
        mark, names = self._stays.pop()
        changes = () if failure or self._warned else mark.changed()
        what = next((change for change in changes if change.kind != "generator"), None)
        frozen = None if failure else _frozen_layer(mark, self._models)
        mark.restore()
        if frozen is not None:
            raise StateAccessError(
                f"{' or '.join(names)} put a {type(frozen).__name__} in eval mode and left the layers around it "
                "training, but a Callback only watches, so training would go on without that change.\nMake it an "
                'Algorithm that writes "trainable".'
            )
        if what is not None:  # It may have been meant, and then undoing it must not be silent.
            self._warned = True
            warn(
                f"{' or '.join(names)} changed {what}, which was undone, because a Callback only watches. If the "
                'change is meant, make it an Algorithm that writes "trainable" or "buffers".',
            )


def _frozen_layer(mark: Mark, models: Mapping[str, nn.Module]) -> nn.Module | None:
    """A norm or a dropout that was put in eval mode by itself. To sample, a callback would switch all that it calls."""
    if switched := {change.owner for change in mark.modes.changed() if not change.owner.training}:
        for parent in (module for root in models.values() for module in root.modules() if module.training):
            for layer in parent.children():
                if layer in switched and (keeps_statistics(layer) or isinstance(layer, DropoutBase)):
                    return layer
    return None
