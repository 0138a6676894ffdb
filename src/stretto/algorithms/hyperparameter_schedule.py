"""Schedules for momentum, weight decay and the optimizer's other settings."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from stretto import Access, Algorithm, ConfigError, Event, State, arguments
from stretto.errors import warn
from stretto.schedules import Cosine, Schedule
from stretto.state import Logger


class HyperparameterSchedule(Algorithm):
    """Applies a schedule to an optimizer setting such as weight decay or momentum.

    As with the learning rate, the schedule multiplies each parameter group's own value. The first group's value is
    logged under the setting's name.

    Args:
        hyperparameter: A key of the optimizers' parameter groups. Optimizers that don't have it are left alone.
        schedule: A schedule from `stretto.schedules`. By default it is `Cosine()`. If the setting is a tuple, such as
            `betas`, a single schedule applies to its first item. To schedule other items, give a list with a schedule
            or None for each.
    """

    def __init__(
        self, hyperparameter: str = "weight_decay", schedule: Schedule | Sequence[Schedule | None] | None = None
    ) -> None:
        if not isinstance(hyperparameter, str) or not hyperparameter.isidentifier() or hyperparameter == "state":
            raise ConfigError(
                f'HyperparameterSchedule needs a hyperparameter\'s name, such as "momentum", not {hyperparameter!r}.'
            )
        schedule = Cosine() if schedule is None else schedule
        items = tuple(schedule) if isinstance(schedule, Sequence) else (schedule,)
        self._schedules = {index: item for index, item in enumerate(items) if item is not None}
        if not self._schedules or not all(isinstance(item, Schedule) for item in self._schedules.values()):
            raise ConfigError(
                f"HyperparameterSchedule needs a schedule from stretto.schedules, such as Linear(1, 0.5), "
                f"not {schedule!r}."
            )
        self.hyperparameter = hyperparameter
        self.schedule = items if isinstance(schedule, Sequence) else schedule
        self.name = f"{type(self).__name__}({hyperparameter})"
        key = {f"optimizer.{hyperparameter}"}
        self.access = {Event.INIT: Access(), Event.FIT_START: Access(reads=key), Event.BATCH_START: Access(writes=key)}
        self._initial: list[list[float]] = []

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.BATCH_START:
            self._set_values(state, logger)
        elif event is Event.FIT_START:
            for schedule in self._schedules.values():
                schedule.check(state.clock)
            if not any(initial[index] for _, initial in self._groups(state) for index in self._schedules):
                warn(
                    f"{self.name} has no effect: it multiplies the optimizer's own {self.hyperparameter}, which is 0. "
                    "Give the optimizer the value at which the schedule is 1.",
                    stacklevel=2,
                )
        else:
            self._initial = []

    def state_dict(self) -> dict[str, Any]:
        return {"initial": [list(values) for values in self._initial]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._initial = [list(values) for values in state["initial"]]

    def _set_values(self, state: State, logger: Logger) -> None:
        key = self.hyperparameter
        factors = {index: schedule(state.clock) for index, schedule in self._schedules.items()}
        for position, (group, initial) in enumerate(self._groups(state)):
            values = [value * factors.get(index, 1) for index, value in enumerate(initial)]
            if key == "betas" and max(values) >= 1:
                raise ConfigError(
                    f"{self.name} took betas to {values}, but they must stay below 1. Lower the schedule."
                )
            if isinstance(group[key], tuple | list):
                group[key] = tuple(map(_assigned, group[key], values))
                logged = {f"{key}/{index}": values[index] for index in factors}
            else:
                group[key] = _assigned(group[key], values[0])
                logged = {key: values[0]}
            if position == 0 and key != "lr":  # The trainer logs that one.
                logger.log_metrics(logged)

    def _groups(self, state: State) -> list[tuple[dict[str, Any], list[float]]]:
        """Each group that has the hyperparameter, with the value that it had when it was first seen."""
        groups = [
            group for optimizer in state.optimizers for group in optimizer.param_groups if self.hyperparameter in group
        ]
        self._initial += [self._numbers(group[self.hyperparameter]) for group in groups[len(self._initial) :]]
        return list(zip(groups, self._initial, strict=True))

    def _numbers(self, value: Any) -> list[float]:
        items = value if isinstance(value, tuple | list) else [value]
        if not all(arguments.is_number(item) or isinstance(item, Tensor) for item in items):
            raise ConfigError(f"{self.name} multiplies numbers, but the optimizer's value is {value!r}.")
        if isinstance(self.schedule, tuple) and len(self.schedule) != len(items):
            raise ConfigError(
                f"{self.name} has {len(self.schedule)} schedules, but the optimizer's value is {value!r}. "
                "Give one schedule, or a schedule or None for each item."
            )
        return [float(item) for item in items]


def _assigned(old: float | Tensor, value: float) -> float | Tensor:
    """A tensor is written in place, so that a compiled optimizer goes on reading it."""
    return old.fill_(value) if isinstance(old, Tensor) else value
