"""A torch.profiler trace of some steps, with the loop's events labelled."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from stretto import Callback, ConfigError, Event, State, cuda
from stretto.errors import warn
from stretto.state import Logger
from stretto.storage import Place
from stretto.time import TimeLike, parse_time

_WORK_AFTER = {
    Event.BATCH_START: "data",
    Event.BEFORE_FORWARD: "forward",
    Event.BEFORE_LOSS: "loss",
    Event.BEFORE_BACKWARD: "backward",
    Event.BEFORE_STEP: "update",
}
_ROUNDING = 1e-9  # Periods are floats, and 7/3 - 4/3 must pass for 1.


def _labelling(event: Event) -> Callable[["Profiler", State, Logger], None]:
    return lambda profiler, state, logger: profiler._label(event)


class Profiler(Callback):
    """Records a few steps with `torch.profiler`, as a trace that Perfetto or Chrome can open.

    Each process writes `<folder>/step<first>-rank<rank>.json`. If that file exists, a number is added to the name. The
    trace labels each step, and the time from each event to the next.

    Args:
        folder: A local folder for the traces. By default it is `traces` in the `run_dir`, or in the working directory
            if the run has no local `run_dir`.
        start: The trace begins with the first step after this time. The default skips the first steps, in which the
            Trainer checks the plug-ins.
        length: How long to record. The trace also ends if `fit` does.
        **options: Options for `torch.profiler.profile`: `record_shapes`, `profile_memory`, `with_stack` and
            `with_flops`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        start: TimeLike = "5ba",
        length: TimeLike = "3ba",
        **options: bool,
    ) -> None:
        if not isinstance(folder, str | os.PathLike | None) or "://" in str(folder):
            raise ConfigError(f"Profiler's folder must be a local path, but got {folder!r}.")
        known = ("record_shapes", "profile_memory", "with_stack", "with_flops")
        for name in sorted(options.keys() - known):
            raise ConfigError(f"Profiler has no option {name!r}. It takes start, length, {', '.join(known)}.")
        self.folder = folder
        self.start = parse_time(start, "start", allow_zero=True)
        self.length = parse_time(length, "length")
        self.options: dict[str, Any] = options
        self._profile: profile | None = None
        self._step, self._span = ExitStack(), ExitStack()
        self._taken = False

    def init(self, state: State, logger: Logger) -> None:
        self._taken = False

    def fit_start(self, state: State, logger: Logger) -> None:
        state.clock.check(self.start, "Profiler's start", continuous=False)
        state.clock.check(self.length, "Profiler's length", continuous=False)
        home = "" if state.run_dir is None or "://" in state.run_dir else state.run_dir
        self._folder = Path(home, "traces") if self.folder is None else Path(self.folder)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"Profiler's folder '{self._folder}' can't be made: {error}. Choose another.") from error

    def batch_start(self, state: State, logger: Logger) -> None:
        if self._profile is None:
            if not self._taken and state.clock.reached(self.start):
                self._begin(state)
        elif state.clock.periods(self.length) - self._began >= 1 - _ROUNDING:
            self.close()
        if self._profile is not None:
            self._span.close()
            self._step.close()
            self._step.enter_context(record_function(f"step {state.step + 1}"))
            self._label(Event.BATCH_START)

    iteration_start = _labelling(Event.ITERATION_START)
    epoch_start = _labelling(Event.EPOCH_START)
    after_dataloader = _labelling(Event.AFTER_DATALOADER)
    before_forward = _labelling(Event.BEFORE_FORWARD)
    after_forward = _labelling(Event.AFTER_FORWARD)
    before_loss = _labelling(Event.BEFORE_LOSS)
    after_loss = _labelling(Event.AFTER_LOSS)
    before_backward = _labelling(Event.BEFORE_BACKWARD)
    after_backward = _labelling(Event.AFTER_BACKWARD)
    before_step = _labelling(Event.BEFORE_STEP)
    after_step = _labelling(Event.AFTER_STEP)
    batch_end = _labelling(Event.BATCH_END)
    epoch_end = _labelling(Event.EPOCH_END)
    iteration_end = _labelling(Event.ITERATION_END)
    eval_start = _labelling(Event.EVAL_START)
    eval_batch_end = _labelling(Event.EVAL_BATCH_END)
    eval_end = _labelling(Event.EVAL_END)

    def fit_end(self, state: State, logger: Logger) -> None:
        if state.clock.finished and not self._taken and self._profile is None:
            warn(f'The run ended before Profiler\'s start="{self.start}". Start it earlier.', stacklevel=2)

    def close(self) -> None:
        running, self._profile = self._profile, None
        if running is not None:
            self._span.close()
            self._step.close()
            running.stop()
            running.export_chrome_trace(self._path.unused(keep_suffix=True).path)
            self._taken = True

    def state_dict(self) -> dict[str, Any]:
        return {"start": str(self.start), "taken": self._taken or self._profile is not None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._taken = state["taken"] and state["start"] == str(self.start)

    def _begin(self, state: State) -> None:
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * cuda.is_gpu(state.device)]
        self._path = Place(str(self._folder / f"step{state.step + 1}-rank{state.rank}.json"))
        self._began = state.clock.periods(self.length)
        running = profile(activities=activities, acc_events=True, **self.options)
        running.start()
        self._profile = running

    def _label(self, event: Event) -> None:
        if self._profile is not None:
            self._span.close()
            work = _WORK_AFTER.get(event)
            self._span.enter_context(record_function(event.name if work is None else f"{event.name}: {work}"))
