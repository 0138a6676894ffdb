"""`Checkpoints`: when a run saves, what it keeps and where it starts."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

from stretto.arguments import count
from stretto.direction import Mode, check_mode, required_mode
from stretto.errors import ConfigError
from stretto.time import Time, TimeLike, TimeUnit, parse_time

Resettable = Literal["data", "optimizer", "schedule"]


@dataclass(frozen=True)
class Rollback:
    """Makes a run that diverges go back to an earlier checkpoint, and skip the data that caused the trouble.

    Pass it as `Checkpoints(rollback=Rollback())`. The run rolls back when its loss stays far above its recent range,
    when it would otherwise raise a `NonFiniteError`, and after `state.request_rollback()`. The times may be in any unit
    except wall-clock time.

    Args:
        back: How far to go back, at least, counted from the step at which the trouble began.
        skip: How much data to skip after the step at which the trouble began. The data between the checkpoint and that
            step is skipped too.
        patience: How long the loss may stay high before the run rolls back.
        limit: How many times the run may roll back. Further trouble is an error.
    """

    back: TimeLike = "100ba"
    skip: TimeLike = "200ba"
    patience: TimeLike = "50ba"
    limit: int = 3

    def __post_init__(self) -> None:
        count(self.limit, "Rollback.limit")
        for name, time in self._times().items():
            if time.unit is TimeUnit.SECOND:
                raise ConfigError(
                    f'Rollback({name}="{time}") is a clock time, so a resumed run would roll back elsewhere than an '
                    f'unbroken one. Count in steps, samples, tokens or epochs: {name}="100ba", say.'
                )

    def _times(self) -> dict[str, Time]:
        return {name: parse_time(getattr(self, name), f"Rollback.{name}") for name in ("back", "skip", "patience")}


@dataclass(frozen=True)
class Checkpoints:
    """Says when a run saves, which checkpoints it keeps, and where it starts from.

    A Trainer with a `run_dir` also saves when `fit` finishes or is stopped, and resumes from its newest checkpoint by
    itself.

    Args:
        every: How often to save, in any unit of time.
        keep: How many of the newest checkpoints to keep. None keeps them all.
        best: The name of an evaluation result, such as `"eval/accuracy"`. A checkpoint is saved whenever that result
            reaches a new best, and is kept in addition to the newest ones.
        mode: `"min"` if a lower value of `best` is better, and `"max"` if a higher one is. You can leave it out for a
            loss, and for a metric that has a `higher_is_better` attribute.
        allow_changes: Whether to resume even if the script differs from the saved run, in its data, loss, layers, seed,
            config, optimizers, schedules or algorithms. The script's settings are then used. By default such a
            difference is a `CheckpointError`.
        start_from: Another run's folder, or one of its checkpoints, to continue from as a resume would. It is used only
            while this run has no checkpoint of its own.
        weights_from: Where to take the initial weights from. Time starts at zero, and nothing else is restored. It may
            be a run's folder, a checkpoint, an export, a Hugging Face model's folder, a PEFT adapter, a Hugging Face
            Trainer's checkpoint, or a file from Lightning or `torch.save`. It is used only while this run has no
            checkpoint of its own.
        keep_every: An interval at which to save extra checkpoints that are never deleted, such as `"1e9tok"`.
        reset: Which parts to start afresh from the script, in place of restoring them from `start_from`. It is a set of
            `"data"`, `"optimizer"` and `"schedule"`.
        rollback: A `Rollback`, to make the run go back to an earlier checkpoint when training diverges.
        keep_best: How many of the best checkpoints to keep. By default it is one if `best` is given. If you give
            `keep_best` without `best`, the best are those with the lowest `eval/loss`.
    """

    every: TimeLike = "10min"
    keep: int | None = 3
    best: str | None = None
    mode: Mode | None = None
    allow_changes: bool = False
    start_from: str | os.PathLike[str] | None = None
    weights_from: str | os.PathLike[str] | None = None
    keep_every: TimeLike | None = None
    reset: Collection[Resettable] = frozenset()
    rollback: Rollback | None = None
    keep_best: int | None = None

    def __post_init__(self) -> None:
        parse_time(self.every, "Checkpoints.every")
        if self.keep is not None and (
            isinstance(self.keep, bool) or not isinstance(self.keep, Integral) or self.keep < 1
        ):
            raise ConfigError(f"Checkpoints(keep={self.keep!r}) leaves nothing to resume from. Use 1 or more, or None.")
        if self.best is not None and not isinstance(self.best, str):
            raise ConfigError(f'Checkpoints(best={self.best!r}) names no result. Write, say, best="eval/loss".')
        check_mode(self.mode, "Checkpoints")
        if self.keep_best is not None:
            count(self.keep_best, "Checkpoints.keep_best")
            if self.best is None and self.mode == "max":
                raise ConfigError('Checkpoints(mode="max") names no result. Add, say, best="eval/accuracy".')
            object.__setattr__(self, "best", self.best or "eval/loss")
        if self.start_from is not None and self.weights_from is not None:
            raise ConfigError(
                "Checkpoints got both start_from and weights_from. Keep start_from to continue that run, or "
                "weights_from to begin a new one from its weights."
            )
        if self.keep_every is not None:
            parse_time(self.keep_every, "Checkpoints.keep_every")
        if not isinstance(self.rollback, Rollback | None):
            raise ConfigError(f"Checkpoints(rollback={self.rollback!r}) is unknown. Write rollback=Rollback().")
        self._check_reset()

    def _check_reset(self) -> None:
        reset = [self.reset] if isinstance(self.reset, str) else self.reset
        if not isinstance(reset, Collection) or any(item not in get_args(Resettable) for item in reset):
            raise ConfigError(
                f'Checkpoints(reset={self.reset!r}) is unknown. Give a set of "data", "optimizer" and "schedule".'
            )
        if reset and self.start_from is None:
            raise ConfigError(
                "Checkpoints(reset=...) says what not to take from another run. Name that run with start_from, and "
                "give this one a new run_dir."
            )
        object.__setattr__(self, "reset", frozenset(reset))


def best_mode(policy: Checkpoints) -> Mode:
    """The mode of a run's policy, which has been filled in where it is known."""
    return required_mode(policy.mode, str(policy.best), "Checkpoints")


def unknown_best(metric: str, known: list[str]) -> ConfigError:
    gives = f"gives {', '.join(known)}. Name one of those" if known else "never runs. Pass an eval_dataloader"
    return ConfigError(f"Checkpoints(best={metric!r}) is no result of evaluation, which {gives}.")


def no_best() -> ConfigError:
    return ConfigError(
        'This run keeps no best checkpoint. Give the Trainer a run_dir and checkpoints=Checkpoints(best="eval/loss").'
    )
