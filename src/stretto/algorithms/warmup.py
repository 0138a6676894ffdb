"""Batches that grow as the run goes on, in their number of samples or in their sequence length."""

from collections.abc import Mapping
from typing import Any

from stretto import Access, Algorithm, ConfigError, Event, State, arguments
from stretto.functional import truncate_sequences
from stretto.state import Logger
from stretto.time import TimeLike, parse_time


class BatchSizeRamp(Algorithm):
    """Changes the global batch size from `initial` to `final`, in equal jumps at equal intervals.

    The current size is logged as `train_batch_size`.

    From Smith et al., "Don't Decay the Learning Rate, Increase the Batch Size", 2018.

    Args:
        initial: The first batch size. By default it is a quarter of `final`.
        final: The last batch size. By default it is the loader's own.
        until: When `final` is reached.
        jumps: How many times the size changes. Each change discards the batches that the loader's workers had read
            ahead.
    """

    access = {
        Event.INIT: Access(writes={"train_batch_size"}),
        Event.FIT_START: Access(),
        Event.BATCH_START: Access(writes={"train_batch_size"}),
    }

    def __init__(
        self, initial: int | None = None, final: int | None = None, *, until: TimeLike = "0.5dur", jumps: int = 3
    ) -> None:
        self.initial = None if initial is None else arguments.count(initial, "BatchSizeRamp's initial")
        self.final = None if final is None else arguments.count(final, "BatchSizeRamp's final")
        self.until = parse_time(until, "until")
        self.jumps = arguments.count(jumps, "BatchSizeRamp's jumps")
        self._jumped = 0

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.BATCH_START:
            # Never back: a new size changes the length of the epoch, and with it the fraction that is done.
            self._jumped = max(self._jumped, int(state.clock.fraction(None, self.until) * self.jumps + 1e-9))
            size = self._first + (self._last - self._first) * self._jumped // self.jumps
            if size != state.train_batch_size:
                state.train_batch_size = size
            logger.log_metrics({"train_batch_size": size})
        elif event is Event.FIT_START:
            state.clock.check_span(None, self.until, "BatchSizeRamp's until")
        elif state.train_batch_size is not None:  # A Trainer that only evaluates has none.
            self._jumped = 0
            self._last: int = self.final or state.train_batch_size
            self._first: int = self.initial or max(self._last // 4, 1)
            state.train_batch_size = self._first

    def state_dict(self) -> dict[str, Any]:
        return {"jumped": self._jumped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._jumped = min(state["jumped"], self.jumps)


class SequenceLengthWarmup(Algorithm):
    """Truncates sequences early in training, to a length that grows linearly. From `until` on they are left whole.

    The current length is logged as `sequence_length`. The run's token count includes the tokens that were cut off.

    From Li, Zhang and He, "The Stability-Efficiency Dilemma: Investigating Sequence Length Warmup for Training GPT
    Models", 2022.

    Args:
        initial: The length at the start.
        final: The length that is reached at `until`. By default it is each batch's own length.
        until: When the warm-up ends.
        multiple: Lengths above `initial` are rounded down to a multiple of this.
        cut_targets: Whether to truncate the targets too. Pass False for targets that don't line up with the input
            tokens, such as translations.
    """

    access = {
        Event.FIT_START: Access(),
        Event.AFTER_DATALOADER: Access(
            writes={"batch"},
            requires={"inputs:tokens"},
            preserves={"inputs:floats", "inputs:images", "inputs:tokens", "targets:classes", "targets:indices"},
        ),
    }
    role = "augment"

    def __init__(
        self,
        initial: int = 8,
        final: int | None = None,
        *,
        until: TimeLike = "0.3dur",
        multiple: int = 8,
        cut_targets: bool = True,
    ) -> None:
        self.initial = arguments.count(initial, "SequenceLengthWarmup's initial")
        self.final = None if final is None else arguments.count(final, "SequenceLengthWarmup's final")
        if self.final is not None and self.final < self.initial:
            raise ConfigError(f"SequenceLengthWarmup's final={final} is below initial={initial}. Lower initial.")
        self.until = parse_time(until, "until")
        self.multiple = arguments.count(multiple, "SequenceLengthWarmup's multiple")
        self.cut_targets = arguments.flag(cut_targets, "SequenceLengthWarmup's cut_targets")

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.FIT_START:
            state.clock.check_span(None, self.until, "SequenceLengthWarmup's until")
            return
        if (done := state.clock.fraction(None, self.until)) < 1:
            length = int(self.initial + ((self.final or state.inputs.shape[1]) - self.initial) * done + 1e-9)
            length = max(length - length % self.multiple, self.initial)
            state.batch = truncate_sequences(state.batch, length, cut_targets=self.cut_targets)
        logger.log_metrics({"sequence_length": state.inputs.shape[1]})
