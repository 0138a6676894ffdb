"""Stands in for the key-value cache that a call on distinct tokens can't fill.

Most language models return a cache unless they are told not to, and training hardly ever reads it. With None in its
place, an objective that passed it on to a second call would silently lose the context.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NoReturn

import torch

from stretto.errors import ConfigError

_FIELDS = ("cache", "past_key_values")
_NOT_FILLED = (
    "This key-value cache was not filled, because Stretto's speed-ups leave out a cache that is not asked for. Pass "
    "use_cache=True to the call of the model that returned it."
)


class MissingCache:
    """Raises when it is used."""

    def get_seq_length(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError(_NOT_FILLED)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NOT_FILLED)


def makes_cache(base: Any, given: Mapping[str, Any]) -> bool:
    """Whether a plain call with these arguments would return a cache that it was not asked for."""
    is_checkpointing = getattr(base, "gradient_checkpointing", False) and base.training and torch.is_grad_enabled()
    return given.get("use_cache") is None and getattr(base.config, "use_cache", False) and not is_checkpointing


def with_missing_cache(outputs: Any) -> Any:
    names = [field.name for field in fields(outputs) if field.name in _FIELDS] if is_dataclass(outputs) else []
    return type(outputs)(**{**outputs, names[0]: MissingCache()}) if names else outputs
