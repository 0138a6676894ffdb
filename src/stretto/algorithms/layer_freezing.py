"""Freezing a model's layers one after another."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from stretto import Access, Algorithm, ConfigError, Event, State, arguments
from stretto.errors import warn
from stretto.state import Logger
from stretto.time import TimeLike, parse_time
from stretto.torch_private.modules import plain_name


class LayerFreezing(Algorithm):
    """Freezes more and more of the first layers as training goes on, which shortens the backward pass.

    A layer is a module with trainable parameters of its own. Layers are frozen in the order in which the model lists
    them. The number of frozen layers is logged as `frozen_layers`.

    From Brock, Lim, Ritchie and Weston, "FreezeOut: Accelerate Training by Progressively Freezing Layers", 2017.

    Args:
        share: The fraction of the layers that is frozen from `end` on, rounded down. The last layer is never frozen.
        start: When the fraction begins to rise linearly from 0.
        end: When it reaches `share`.
    """

    access = {
        Event.INIT: Access(),
        Event.FIT_START: Access(reads={"trainable"}),
        Event.BATCH_START: Access(writes={"trainable"}),
    }

    def __init__(self, share: float = 0.5, *, start: TimeLike = "0.5dur", end: TimeLike = "0.9dur") -> None:
        self.share = arguments.share(share, "LayerFreezing's share")
        self.start = parse_time(start, "start", allow_zero=True)
        self.end = parse_time(end, "end")
        if self.start.unit is self.end.unit and self.start > self.end:
            raise ConfigError(f'LayerFreezing\'s start="{self.start}" is after its end="{self.end}". Swap them.')
        self._reset()

    def _reset(self) -> None:
        self._layers: list[list[str]] = []
        self._frozen = 0

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.BATCH_START:
            self._freeze(state.model, self._count(state.clock.fraction(self.start, self.end)))
            logger.log_metrics({"frozen_layers": self._frozen})
        elif event is Event.FIT_START:
            self._prepare(state)
        else:
            self._reset()

    def state_dict(self) -> dict[str, Any]:
        return {"layers": [list(names) for names in self._layers], "frozen": self._frozen}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._layers, self._frozen = [list(names) for names in state["layers"]], state["frozen"]

    def _prepare(self, state: State) -> None:
        state.clock.check_span(self.start, self.end, "LayerFreezing's end")
        if self._layers:  # Found before any was frozen.
            return
        layers: dict[str, list[str]] = {}
        for name, parameter in _parameters(state.model).items():
            if parameter.requires_grad:
                layers.setdefault(name.rpartition(".")[0], []).append(name)
        self._layers = list(layers.values())
        if not self._count(1):
            warn(
                f"LayerFreezing will freeze nothing: share={self.share} of {len(layers)} layer(s) is less than one.",
                stacklevel=2,
            )

    def _count(self, fraction: float) -> int:
        layers = len(self._layers)
        return min(math.floor(round(self.share * fraction * layers, 9)), max(layers - 1, 0))

    def _freeze(self, model: nn.Module, count: int) -> None:
        """The count falls, and layers thaw, if a resume has made the run longer."""
        if count == self._frozen:
            return
        parameters = _parameters(model)
        for names in self._layers[min(count, self._frozen) : max(count, self._frozen)]:
            for name in names:
                parameters[name].requires_grad_(count < self._frozen)
        self._frozen = count


def _parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {plain_name(name): parameter for name, parameter in model.named_parameters()}
