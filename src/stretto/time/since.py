"""`ClockSince`: a run's time, counted from a later moment than its start."""

from collections.abc import Mapping
from typing import Any

from stretto.time.amount import Time
from stretto.time.clock import Clock
from stretto.time.timer import Timer


class ClockSince(Clock):
    """Tells time as if the run had begun at `origin`, a timer's `state_dict`, and what was left were all of it."""

    def __init__(self, clock: Clock, origin: Mapping[str, Any]) -> None:
        super().__init__(Timer(), None, clock.iteration_length)
        self._whole, self.origin = clock, Timer()
        self.origin.load_state_dict(origin)
        self.uses_tokens = clock.uses_tokens
        self._whole_duration: Time | None = None
        self.follow()

    def follow(self) -> None:
        """Catch up with the run's own clock."""
        whole, own, origin = self._whole, self.timer.counts, self.origin.counts
        now, earlier = whole.timer.counts, own.batch
        for name in ("iteration", "epoch", "batch", "sample", "token", "seconds"):
            setattr(own, name, getattr(now, name) - getattr(origin, name))
        before = 0 if own.epoch else origin.batch_in_epoch
        own.batch_in_epoch = now.batch_in_epoch - before
        own.epoch_in_iteration = min(now.epoch_in_iteration, own.epoch)
        own.token_in_iteration = min(now.token_in_iteration, own.token)
        self.steps_per_epoch, self.extra_steps = whole.steps_per_epoch, whole.extra_steps - before
        if (duration := whole.max_duration) is not self._whole_duration and duration is not None:
            left = duration.value - self.origin.get(duration.unit).value
            self._whole_duration, self.max_duration = duration, Time(max(left, 1), duration.unit)
        if own.batch != earlier:
            self.advance()

    def state_dict(self) -> dict[str, Any]:
        self.follow()
        return super().state_dict() | {"origin": self.origin.state_dict()}
