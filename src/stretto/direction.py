"""Decides whether a result of evaluation is better when it is lower or higher, for everything that watches one."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from stretto.errors import ConfigError

Mode = Literal["min", "max"]

_LOSS = re.compile(r"(^|[\W_])loss$")


def check_mode(mode: object, owner: str) -> None:
    if mode not in (None, "min", "max"):
        raise ConfigError(f'{owner}(mode={mode!r}) is unknown. Use "min" or "max".')


def declared_modes(name: str, metric: Any) -> Iterator[tuple[str, Mode]]:
    """The mode of a metric or an evaluator that has `higher_is_better`, or those of a collection's members."""
    if isinstance(higher := getattr(metric, "higher_is_better", None), bool):
        yield name, "max" if higher else "min"
    elif callable(getattr(metric, "items", None)):
        for key, member in metric.items():
            yield from declared_modes(f"{name}/{key}", member)


def known_mode(result: str, declared: Mapping[str, Mode]) -> Mode | None:
    """The mode of `result`, if its metric has declared one or it is a loss."""
    if result in declared:
        return declared[result]
    if _LOSS.search(result):
        return "min"
    # A metric that computes a dict or a vector has its results under its own name.
    owners = [name for name in declared if result.startswith(f"{name}/")]
    return declared[max(owners, key=len)] if owners else None


def required_mode(mode: Mode | None, result: str, owner: str) -> Mode:
    """Returns `mode`. None means that neither the script nor `known_mode` gave one, which is an error."""
    if mode is None:
        raise ConfigError(
            f"{owner} can't tell whether {result!r} is better when it is higher or lower, because it is no loss and "
            f'its metric has no higher_is_better. Pass mode="max" or mode="min" to {owner}.'
        )
    return mode
