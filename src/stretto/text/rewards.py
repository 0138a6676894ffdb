"""Calls reward functions that have TRL's signature, and turns their rewards into advantages."""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from stretto.errors import ConfigError, DataError, noting

RewardFunction = Callable[..., Any]


def named_rewards(rewards: Any) -> dict[str, RewardFunction]:
    """The functions by the names that they are logged under."""
    if not isinstance(rewards, Mapping):
        functions = rewards if isinstance(rewards, list | tuple) else [rewards]
        names = [_name(function) for function in functions]
        names = [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]
        rewards = dict(zip(names, functions, strict=True))
    for function in rewards.values() or [None]:
        if not callable(function) or isinstance(function, nn.Module):
            raise ConfigError(
                f"A reward must be a function such as reward(completions, **kwargs), but one is {function!r:.60}. To "
                "use a reward model, call it in such a function."
            )
    return dict(rewards)


def _name(function: Any) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def score(functions: Mapping[str, RewardFunction], arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each function's reward for each completion. It is NaN where the function returned None."""
    count, scores = len(arguments["completions"]), {}
    for name, function in functions.items():
        with noting(f"Raised by the reward function {name!r}, which is given these by name: {', '.join(arguments)}."):
            rewards = function(**arguments)
            if inspect.iscoroutine(rewards):
                rewards = asyncio.run_coroutine_threadsafe(rewards, _event_loop()).result()
        try:
            numbers = [math.nan if reward is None else float(reward) for reward in rewards]
        except (TypeError, ValueError):
            numbers = []
        if len(numbers) != count or any(map(math.isinf, numbers)):
            raise DataError(
                f"The reward function {name!r} gave {rewards!r:.60} for {count} completions. Return a list with a "
                "finite number for each, or None where the reward doesn't apply."
            )
        scores[name] = torch.tensor(numbers, dtype=torch.float64)
    return scores


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a client stays bound to its first loop. A notebook's own loop is already running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="stretto-rewards", daemon=True).start()
    return loop


def total_reward(scores: Sequence[Tensor]) -> Tensor:
    """The sum over the functions, or NaN for a completion that none of them scored."""
    table = torch.stack(list(scores))
    return table.nansum(0).masked_fill(table.isnan().all(0), math.nan)


def group_advantages(rewards: Tensor, generations: int) -> tuple[Tensor, Tensor]:
    """Each reward's distance from its group's mean in standard deviations, and those deviations. NaNs are left out."""
    groups = rewards.view(-1, generations)
    centred = groups - groups.nanmean(1, keepdim=True)
    scored = (~groups.isnan()).sum(1, keepdim=True)
    deviation = (centred.square().nansum(1, keepdim=True) / (scored - 1).clamp(min=1)).sqrt()
    # Equal rewards teach nothing, even where their mean is off by a rounding error.
    is_constant = groups.nan_to_num(-math.inf).amax(1, keepdim=True) == groups.nan_to_num(math.inf).amin(
        1, keepdim=True
    )
    advantages = (centred / (deviation + 1e-4)).nan_to_num(0.0).masked_fill(is_constant, 0.0)
    return advantages.flatten(), deviation.expand_as(groups).flatten()
