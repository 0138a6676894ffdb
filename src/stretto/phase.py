"""`Phase`: one of the updates that a run makes on each batch."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from stretto.errors import ConfigError
from stretto.time import TimeLike, parse_time

Optimizers = Optimizer | Sequence[Optimizer]


class Phase:
    """One of several updates that are made on each batch, such as the critic's update in a GAN.

    A phase has its own forward pass, backward pass and optimizer step. Only the parameters of its optimizers get
    gradients, so nothing needs to be detached.

    Args:
        name: The phase's name. It is `state.phase` while the phase runs, and the loss is logged as `train/<name>/loss`.
        objective: A function `objective(model, batch, state)` that calls the model and returns the loss.
        optimizers: An optimizer, a list of them, or a function that makes them from the model. Several phases may use
            the same optimizer.
        every: How often the phase runs. `"5ba"` runs it in steps 5, 10 and so on. In any other unit, it runs in the
            first step after each multiple.
        start: How much time must pass before the phase first runs. By default it runs from the start.
    """

    def __init__(
        self,
        name: str,
        objective: Callable[..., Any],
        optimizers: Optimizers | Callable[[nn.Module], Optimizers],
        every: TimeLike = "1ba",
        start: TimeLike | None = None,
    ) -> None:
        if not isinstance(name, str) or not name or "/" in name or name == "loss":
            raise ConfigError(f'A Phase can\'t be called {name!r}. Use a word such as "critic", with no "/" in it.')
        if optimizers is None or (isinstance(optimizers, Sequence) and not optimizers):
            raise ConfigError(f"The phase {name!r} has no optimizer, so it would train nothing. Give it one.")
        self.name, self.optimizers = name, optimizers
        self.objective = checked_objective(objective, f"The objective of the phase {name!r}")
        self.every = parse_time(every, "every")
        self.start = None if start is None else parse_time(start, "start", allow_zero=True)

    def __repr__(self) -> str:
        return f"Phase({self.name!r}, every={str(self.every)!r}, start={self.start and str(self.start)!r})"


def takes_three(function: Any) -> bool:
    try:
        inspect.signature(function.forward if isinstance(function, nn.Module) else function).bind(*range(3))
    except TypeError:
        return False
    return not isinstance(function, type)


def checked_objective(objective: Any, argument: str) -> Callable[..., Any]:
    if not takes_three(objective):
        raise ConfigError(
            f"{argument} must be a function of (model, batch, state), but is {objective!r}. "
            "A function of (outputs, targets) is passed as loss=."
        )
    if isinstance(objective, nn.Module) and objective.state_dict():
        raise ConfigError(
            f"{argument} is a module with weights, which would be neither placed nor saved. "
            "Put it in the model if it trains, or else in companions."
        )
    return objective  # type: ignore[no-any-return]
