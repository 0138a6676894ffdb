"""Runs a past step again with the ordinary loop, and checks the result against the run's log."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from stretto.checkpoint import Checkpoints
from stretto.checkpoint.manifest import DamagedError
from stretto.checkpoint.reader import open_checkpoint
from stretto.checkpoint.rollbacks import History, RollbackRecords
from stretto.checkpoint.store import CheckpointStore, step_of
from stretto.diagnosis.inspection import Inspection
from stretto.diagnosis.result import Diagnosis
from stretto.errors import CheckpointError, ConfigError, NonFiniteError
from stretto.loop.fit import fit
from stretto.loop.session import require_training_arguments
from stretto.parallel import on_device
from stretto.reporting.history import recorded_lines
from stretto.run.build import build_in_place, under_seed
from stretto.run.in_memory import put_back
from stretto.run.run import Run
from stretto.run.saving import forget_updates, restore, warm_start
from stretto.run.seed import stored_seed
from stretto.state import Callback, Logger, State
from stretto.storage import Place
from stretto.time import Clock, Interval

Line = Mapping[str, Any]

_ROUNDING = 1e-3


def lines_between(folder: Place | None, start: int, step: int) -> dict[int, Line]:
    """By step, the lines after `start`, up to the first that covers `step`."""
    lines: dict[int, Line] = {}
    if folder is not None:
        with folder.explaining(f"The log in '{folder}' can't be read"):
            for line in recorded_lines(folder, without=RollbackRecords(folder).abandoned_lines()):
                if line is not None and line["batch"] > start:
                    lines[line["batch"]] = line
                    if line["batch"] >= step:
                        break
    return lines


class AsRecorded(Interval):
    """Due after `steps`, as far as the log goes. The wall clock or a callback may have chosen them."""

    def __init__(self, usual: Interval, clock: Clock, steps: Collection[int], until: int) -> None:
        super().__init__(usual.period, clock)
        self._steps, self._until = steps, until

    def due(self) -> bool:
        usually, step = super().due(), self._clock.timer.counts.batch
        return step in self._steps if step <= self._until else usually


def compare(
    recorded: Mapping[int, Line], rerun: Mapping[int, Line], step: int, losses: Sequence[str]
) -> tuple[bool | None, str]:
    """Whether the rerun gave what was logged, and that in a sentence."""
    steps, names = sorted(recorded.keys() & rerun.keys()), ("sample", "token", "discarded_steps", *losses)
    pairs = [(at, name, recorded[at].get(name), rerun[at].get(name)) for at in steps for name in names]
    if unequal := [(at, name, was, now) for at, name, was, now in pairs if was != now]:
        serious = [pair for pair in unequal if not _is_rounding(*pair[2:])]
        at, name, was, now = (serious or unequal)[0]
        where = f"at step {at}, {name} was {was} and is now {now}"
        if not serious:
            return False, f"The rerun is within {_ROUNDING:.1%} of the log, but not exact: {where}."
        return False, (
            f"The rerun DIFFERS from the log: {where}. So this may not be what happened. Check that the code, data, "
            "device and number of processes are the run's; if they are, suspect a kernel that varies, or the hardware."
        )
    if not steps or steps[-1] < step:
        so_far = f"The rerun matches the log up to step {steps[-1]}, but there" if steps else "There"
        return None, f"{so_far} is no logged loss to check this step against."
    return True, f"The rerun matches the log exactly, up to step {steps[-1]}."


def _is_rounding(was: object, now: object) -> bool:
    return isinstance(was, float) and isinstance(now, float) and math.isclose(was, now, rel_tol=_ROUNDING)


def diagnose(run: Run, step: int, folder: Place | None, policy: Checkpoints, keep: bool = True) -> Diagnosis:
    """Look into `step` of the run in `folder`. Without `keep`, `run` is not put back, and must not be used again."""
    require_training_arguments(run.saved, "diagnose")
    if run.current.thread is not None:
        raise ConfigError("diagnose() was called while this Trainer is at work. Call it after fit() has returned.")
    follower = _Follower(step)
    with _borrowed(run, follower, folder, keep) as twin:
        history = twin.parallel.channel.on_first(lambda: _history(folder))
        can_stay = not run.step.source.holds_batch
        notes = _go_before(twin, step, folder, history.checkpoints, policy.allow_changes, can_stay)
        start = twin.saved.clock.timer.counts.batch
        recorded = twin.parallel.channel.on_first(lambda: lines_between(folder, start, step))
        twin.step.source.skips = history.skips or run.step.source.skips  # A branch may have no folder yet.
        inspection = Inspection(twin, step)
        twin.step = replace(twin.step, backpropagate=inspection)
        follower.follow(twin, recorded)
        try:
            fit(twin, None)
        except NonFiniteError as error:
            if follower.applied is None:
                raise
            notes.append(f"The run then ends with NonFiniteError: {error}")
        if follower.applied is None:
            raise ConfigError(
                f"The run ends after step {twin.saved.clock.timer.counts.batch}, so it has no step {step} to diagnose."
            )
    losses = [f"train/{phase.name}/loss" for phase in run.settings.phases] or ["train/loss"]
    matches, verdict = compare(recorded, follower.lines, step, losses)
    if matches is False and run.settings.compile:
        verdict += " This step ran uncompiled, which rounds otherwise and draws other dropout masks."
    finding = inspection.finding
    where = "Its loss and gradients are finite."
    if finding is not None:
        where = f"First non-finite: {finding.module!r}, {finding.how}."
    elif not inspection.gradient_norms:
        where = "Nothing was trained: the loader gave no batch, or no phase was due."
    return Diagnosis(
        step=step,
        loss=inspection.loss,
        applied=follower.applied,
        samples=inspection.samples,
        first_non_finite=None if finding is None else finding.module,
        gradient_norms=inspection.gradient_norms,
        matches_log=matches,
        notes=[where, *notes, verdict, *inspection.notes],
    )


class _Follower(Callback):
    """Has the rerun evaluate and log where the run did, and stops it at the line that covers the step.

    Attributes:
        applied: Whether the step made an update. None until it has been taken.
    """

    name = "diagnose"

    def __init__(self, step: int) -> None:
        self._step = step
        self.applied: bool | None = None
        self.lines: dict[int, Line] = {}

    def follow(self, run: Run, recorded: Mapping[int, Line]) -> None:
        self._run, self._recorded, self._logged_until = run, recorded, max(recorded, default=0)

    def fit_start(self, state: State, logger: Logger) -> None:
        run, clock, until = self._run, self._run.saved.clock, self._logged_until
        assert run.intervals is not None
        evaluated = [at for at, line in self._recorded.items() if any(key.startswith("eval/") for key in line)]
        run.intervals = run.intervals._replace(
            evaluation=AsRecorded(run.intervals.evaluation, clock, evaluated, until),
            logging=AsRecorded(run.intervals.logging, clock, self._recorded, until),
        )

    def batch_end(self, state: State, logger: Logger) -> None:
        if state.step == self._step:
            self.applied = bool(state.step_applied)
        if state.step >= max(self._step, self._logged_until):
            state.request_stop()

    def metrics_line(self, state: State, line: Mapping[str, Any]) -> None:
        self.lines[line["batch"]] = dict(line)


@contextmanager
def _borrowed(run: Run, follower: Callback, folder: Place | None, keep: bool) -> Iterator[Run]:
    """The run's model, optimizers and data, without its callbacks, files or display."""
    with ExitStack() as held:
        held.enter_context(run.parallel.reporting_failures())
        held.enter_context(on_device(run.parallel.device))
        held.enter_context(run.snapshots.owned())  # No other thread may take the rerun's weights for the run's.
        held.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Discarded step")
        held.callback(setattr, run.saved, "callbacks", run.saved.callbacks)
        run.saved.callbacks = {}
        twin = build_in_place(run, follower)
        if keep:
            held.enter_context(put_back(run, twin))
        if folder is not None and not run.settings.seed_is_given:  # The Trainer may have been built without the folder.
            seed = run.parallel.channel.on_first(lambda: stored_seed(folder))
            if seed is not None and seed != run.settings.seed:
                twin = build_in_place(held.enter_context(under_seed(run, seed)), follower)
        yield twin


def _go_before(
    run: Run, step: int, folder: Place | None, names: list[str], allow_changes: bool, can_stay: bool
) -> list[str]:
    """Restore the nearest whole checkpoint before `step`. With none, stay if `step` is ahead, or else restart."""
    channel, present, notes = run.parallel.channel, run.saved.clock.timer.counts.batch, []
    for name in (name for name in reversed(names) if step_of(name) < step):
        assert folder is not None
        with ExitStack() as held:
            try:
                checkpoint = held.enter_context(open_checkpoint(folder / "checkpoints" / name, channel))
            except DamagedError as error:  # Or a live run has just pruned it.
                notes.append(f"The checkpoint {name} was passed over: {error}.")
                continue
            forget_updates(run)
            restore(run, checkpoint, allow_changes)
            if checkpoint.manifest.processes != channel.size:
                notes.append(f"The run had {checkpoint.manifest.processes} process(es), and the rerun {channel.size}.")
        return [f"It was run again from the checkpoint of step {step_of(name)}.", *notes]
    if not (present < step and can_stay) and run.as_built is not None:
        forget_updates(run)
        restore(run, run.as_built, allow_changes=True)
        warm_start(run, run.settings.checkpoints)
        present, can_stay = run.saved.clock.timer.counts.batch, True
        if present >= step:
            raise CheckpointError(f"This run started from another after step {present}. Diagnose step {step} there.")
    if present < step and can_stay:
        return [f"It was run from step {present}, as no checkpoint comes before it.", *notes]
    kept = f" The oldest is of step {step_of(names[0])}." if names else ""
    raise CheckpointError(
        f"No whole checkpoint comes before step {step}, and this Trainer has gone past it and has no copy of its start."
        f"{kept} To run from the start, use stretto diagnose, or build a new Trainer with no run_dir and call "
        f"diagnose({step}, run_dir=...)."
    )


def _history(folder: Place | None) -> History:
    if folder is None:
        return History([])
    with folder.explaining(f"The checkpoints in '{folder}' can't be listed"):
        if not folder.exists():
            raise CheckpointError(f"There is no run in '{folder}'. Check run_dir, or train first.")
        return CheckpointStore(folder / "checkpoints").history()
