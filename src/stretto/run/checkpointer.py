"""Looks after a run's folder: resumes from it, holds it during `fit`, and saves to it."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from stretto.checkpoint import Checkpoints
from stretto.checkpoint.frozen import untouched
from stretto.checkpoint.manifest import DamagedError
from stretto.checkpoint.owner import FolderOwner
from stretto.checkpoint.policy import best_mode, no_best, unknown_best
from stretto.checkpoint.reader import ATTEMPTS, Checkpoint, open_checkpoint
from stretto.checkpoint.rollbacks import RollbackRecords
from stretto.checkpoint.staging import HostMemory
from stretto.checkpoint.store import (
    CheckpointStore,
    best_of,
    kept_as_best,
    last_up_to,
    name_of,
    refuse_foreign_checkpoints,
    step_of,
)
from stretto.checkpoint.writer import Writer, mend_frozen
from stretto.errors import CheckpointError, NonFiniteError, StrettoError, warn
from stretto.reporting.history import FACTS, recorded_facts
from stretto.run.description import GUARDED, guarded_changes
from stretto.run.rollback import NON_FINITE
from stretto.run.run import Run
from stretto.run.saving import check_storable, mark, restore, share_frozen, stage, warm_start
from stretto.storage import Place
from stretto.time import parse_time

T = TypeVar("T")

_SECONDS_BETWEEN_LOOKS = 1


class Checkpointer:
    """Resumes, saves and rolls back one run. Every process has one, and all make the same calls.

    Attributes:
        resumed_from: The checkpoint that the run was last restored from, until a `fit` has reported it.
        rollbacks: The record of each so far, while the folder is held.
        is_rolling_back: Whether one has been recorded, and the run has yet to be restored.
    """

    def __init__(self, run: Run, owner: FolderOwner, policy: Checkpoints) -> None:
        folder = owner.folder
        self._run, self.folder, self._policy, self._channel = run, folder, policy, run.parallel.channel
        self._store = CheckpointStore(folder / "checkpoints")
        self._owner, self._next_look = owner, 0.0
        self._writer = Writer(self._store, policy, run.parallel.background, owner, run.files, run.stall.advance)
        self._memory = HostMemory()
        self._best: dict[str, float] = {}
        self._kept_by: tuple[str | None, str] = None, "min"  # By the run that was resumed, until this one saves.
        self.every = parse_time(policy.every, "Checkpoints.every")
        self.keep_every = None if policy.keep_every is None else parse_time(policy.keep_every, "Checkpoints.keep_every")
        self.resumed_from: Place | None = None
        self._records = RollbackRecords(folder)
        self._back_to_start = None if policy.rollback is None else mark(run)
        self.rollbacks: list[dict[str, Any]] = []
        self.is_rolling_back = False
        if run.saved.feed is not None:
            run.saved.feed.keep_state = True

    def resume(self) -> None:
        """Restore the newest checkpoint that verifies or, if the run has none yet, start as the script says."""
        if self._in_store(self._store.names):
            with self._owner.locked():
                self._restore_newest()
            return
        if FACTS not in self._in_store(self.folder.names):
            self._in_store(lambda: refuse_foreign_checkpoints(self.folder))
        if self._run.saved.optimizers:
            self._owner.check_settings(self._refuse_another_experiment)
        elif self._policy.start_from is None and self._policy.weights_from is None:
            raise CheckpointError(
                f"There is no checkpoint in '{self.folder}' to load, and a Trainer with no optimizers can't train one. "
                "Check run_dir, or leave it out to use the model as it is."
            )
        self.resumed_from = warm_start(self._run, self._policy)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Own the folder for one `fit`, and leave no save unfinished."""
        check_storable(self._run)
        with self._owner.locked():
            if self.is_rolling_back:
                self._owner.keep()
            elif self.folder.remote is not None and self._run.finished and self._in_store(self._is_left_finished):
                yield  # There is nothing to write, so the right to read is enough.
                return
            else:
                self._owner.take(self._guarded_settings(), self._refuse_another_experiment)
            self._finish_rollback()
            names = self._in_store(self._store.names)
            if self._run.intervals is not None and self._run.trouble.found is not None:
                # The write of a rollback's record may have failed after the record had reached the disk.
                self.is_rolling_back |= len(self._in_store(self._records.read)) > len(self.rollbacks)
            # Another Trainer may have moved the run on since.
            if names and (self.is_rolling_back or names[-1] != self._writer.newest):
                if self._back_to_start is not None:
                    self._back_to_start()
                self._restore_newest()
                self._run.step.gate.refresh()
            if self.is_rolling_back:
                self.is_rolling_back, self.resumed_from = False, None
            if not names and not self._run.finished and self._run.intervals is None:  # Else the records are its own.
                self._in_store(self._set_aside_earlier_attempt)
            if not names and self._run.intervals is None:
                self._in_store(lambda: self._records.inherit(self._run.step.source.skips))
            self._in_store(self._store.clear_leftovers)
            history = self._in_store(self._store.history)
            self.rollbacks, self._run.step.source.skips = history.rollbacks, history.skips
            if self._run.finished:
                self._in_store(self._finish_pruning)
            try:
                yield
            except BaseException as error:
                self.settle(abandon=isinstance(error, KeyboardInterrupt))
                raise
            finally:
                self._memory.release()

    def catch_up(self) -> None:
        """Write the checkpoint that the last `fit` could not, and find the scores to beat. The log must be open."""
        self._writer.retry()
        if (metric := self._policy.best) is not None:
            self._best = self._in_store(lambda: self._store.scores(metric))

    def settle(self, abandon: bool) -> None:
        """After a failure, let the save that is under way end, or give it up. The first error is the one to report."""
        with suppress(CheckpointError):
            self._writer.wait(abandon)

    def check_best_metric(self, results: Mapping[str, float] | None, milestone: bool) -> None:
        """Raise if the evaluation gave no metric of the name in `best`. It saves first, so that no steps are lost."""
        if (metric := self._policy.best) is not None and results is not None and metric not in results:
            if self._run.trouble.found is None:
                self.save(None, milestone)
                self._writer.wait()
            raise unknown_best(metric, sorted(results))

    def is_new_best(self, results: Mapping[str, float] | None) -> bool:
        """Whether a checkpoint with these results would be among the best that the run keeps."""
        return not self._best_with(results).keys() <= self._best.keys()

    def _best_with(self, results: Mapping[str, float] | None) -> dict[str, float]:
        metric = self._policy.best
        if metric is None or results is None or not math.isfinite(results[metric]):
            return self._best
        return kept_as_best(self._best | {f"{name_of(self._run.state.step)}-new": results[metric]}, self._policy)

    def save(self, results: Mapping[str, float] | None, milestone: bool = False) -> None:
        """Copy the state now and write it in the background. `results` are those of an evaluation at this step."""
        run = self._run
        run.verify_replays()
        self._writer.wait()
        self._best = self._best_with(results)
        metrics = {name: value for name, value in (results or {}).items() if math.isfinite(value)}
        frozen = self._writer.frozen and self._in_store(lambda: untouched(self._writer.frozen, self._store.folder))
        staged = stage(run, self._memory, frozen)
        staged.is_milestone, staged.keep_from = milestone, self._rollback_target() if run.trouble.is_on else None
        self._kept_by = None, "min"
        self._writer.start(staged, run.saved.clock.timer.counts.batch, metrics)

    def roll_back(self) -> None:
        """Record a rollback for the trouble that was found. It is carried out when the folder is next `held`."""
        run, policy, trouble = self._run, self._policy.rollback, self._run.trouble.found
        assert policy is not None and trouble is not None
        self._writer.wait()
        began, target = trouble.began, self._rollback_target()
        what = f"Trouble began at step {began.step + 1} ({trouble.reason})"
        kind = NonFiniteError if trouble.reason == NON_FINITE else StrettoError
        if len(self.rollbacks) >= policy.limit:
            raise kind(
                f"{what}, after {len(self.rollbacks)} rollback(s), and Rollback(limit={policy.limit}) allows no "
                "more. Check the data and the learning rate, or raise skip or limit, and run again to resume."
            )
        if (name := last_up_to(self._in_store(self._store.names), target)) is None:
            raise kind(f"{what}, and there is no checkpoint up to step {target} to roll back to.")
        record = {
            "reason": trouble.reason,
            "began": began.step + 1,
            "batch": run.state.step,
            "to": target,
            "skip_until": began.data + began.skip,
            "checkpoint": name,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        self._in_store(lambda: self._records.add(record, b"" if run.files is None else run.files.lines_after(target)))
        self.is_rolling_back, run.context.requests.rollback = True, False  # A late request is for the same trouble.
        self._finish_rollback()
        if run.files is not None:
            run.files.note_rollback(record)
        run.progress.note(f"{what}. Rolling back to step {target}, and on to batch {record['skip_until']} of the data.")

    def _rollback_target(self) -> int:
        """The step to go back to. It is never before an earlier rollback's, as older checkpoints may be gone."""
        return max([self._run.trouble.target(), *(record["to"] for record in self.rollbacks)])

    def _finish_rollback(self) -> None:
        self._in_store(lambda: self._records.finish(self._store.history().abandoned))

    def _finish_pruning(self) -> None:
        """Delete the checkpoints that the last save superseded, if the run was killed before it could."""
        facts, newest = recorded_facts(self.folder), self._writer.newest
        if newest is None or facts.get("status") not in ("running", "failed"):
            return
        if isinstance(settings := facts.get("settings"), dict) and (
            settings.get("checkpoints") == self._run.context.description["checkpoints"]
        ):
            self._store.prune(self._policy, newest, self._rollback_target() if self._run.trouble.is_on else None)

    def _is_left_finished(self) -> bool:
        is_newest = self._store.names()[-1:] == [self._writer.newest]
        return is_newest and recorded_facts(self.folder).get("status") == "finished"

    def _guarded_settings(self) -> dict[str, Any]:
        """The settings that define the experiment, as they would be read back from JSON."""
        keys = (*GUARDED, "seed_from_script")
        return dict(json.loads(json.dumps({key: self._run.context.description[key] for key in keys})))

    def _refuse_another_experiment(self, earlier: Mapping[str, Any]) -> None:
        changes = guarded_changes(earlier, self._guarded_settings())
        if changes and not self._policy.allow_changes:
            listed = "".join(f"\n  {line}" for lines in changes.values() for line in lines)
            raise CheckpointError(
                f"The settings differ from those of the run that owns '{self.folder}', which may still be training:"
                f"{listed}\nFor a new experiment, choose a new run_dir. To take the folder over with the script's "
                "values, pass checkpoints=Checkpoints(allow_changes=True)."
            )

    def best(self) -> Place:
        """The folder of the best checkpoint."""
        metric, mode = self._kept_by
        if self._policy.best is not None and (self._policy.mode is not None or self._policy.best != metric):
            metric, mode = self._policy.best, best_mode(self._policy)
        if metric is None:
            raise no_best()
        self._writer.wait()
        scores = self._in_store(lambda: self._store.scores(metric))
        failed = self._writer.failed
        if failed and metric in failed.metrics and best_of(scores | {"": failed.metrics[metric]}, mode) == "":
            raise CheckpointError(
                f"The best checkpoint, of step {failed.batch}, could not be written. Call fit() again to write it."
            )
        if (name := best_of(scores, mode)) is None:
            raise CheckpointError(f"No checkpoint in '{self.folder}' has a score for {metric}. Call fit() first.")
        return self._store.folder / name

    def check(self) -> None:
        """Raise if the save in the background has failed, or the folder is no longer this run's."""
        self._writer.check()
        if (now := time.monotonic()) > self._next_look:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            with self._reaching():
                self._owner.confirm_cheaply()

    def confirm_folder(self) -> None:
        """Raise if the folder was moved, deleted or taken over since the fit began."""
        with self._reaching():
            self._owner.confirm()

    @property
    def saved_step(self) -> int | None:
        """The step of the newest whole checkpoint. A save that is under way does not count."""
        return None if self._writer.newest is None else step_of(self._writer.newest)

    def wait(self) -> None:
        self._writer.wait()

    def _in_store(self, work: Callable[[], T]) -> T:
        """Run `work` on the first process, and give its result or its storage error to all."""
        with self.folder.explaining(f"The checkpoints in '{self._store.folder}' can't be listed or tidied"):
            return self._channel.on_first(work)

    def _reaching(self) -> AbstractContextManager[None]:
        return self.folder.explaining(f"run_dir '{self.folder}' can't be reached")

    def _restore_newest(self, attempts: int = ATTEMPTS) -> None:
        damaged: dict[str, DamagedError] = {}
        for name in reversed(self._in_store(self._store.names)):
            try:
                with self._opened(name) as checkpoint:
                    # A rollback may go back past a change that an earlier resume allowed.
                    restore(self._run, checkpoint, self._policy.allow_changes or self.is_rolling_back)
                    self._kept_by = checkpoint.best_policy
                    self._writer.frozen = self._channel.on_first(checkpoint.frozen_files)
            except DamagedError as error:
                if attempts > 1 and self._in_store(partial(self._store.is_leftover, name)):
                    self._restore_newest(attempts - 1)  # The live owner of a remote folder has saved a newer one.
                    return
                damaged[name] = error
                continue
            self._writer.newest, self._writer.failed, self.resumed_from = name, None, checkpoint.place
            self._in_store(lambda: self._set_aside(damaged))
            return
        # They stay where they are: with them moved away, the next attempt would silently start afresh.
        raise CheckpointError(
            f"No checkpoint in '{self._store.folder}' verifies:"
            + "".join(f"\n  {name}: {error}" for name, error in damaged.items())
            + "\nRestore one from a backup or, to start afresh, choose a new run_dir."
        )

    @contextmanager
    def _opened(self, name: str) -> Iterator[Checkpoint]:
        place = self._store.folder / name
        with ExitStack() as held:
            try:
                checkpoint = held.enter_context(open_checkpoint(place, self._channel))
            except DamagedError:
                if not mend_frozen(self._store, name, lambda staged: share_frozen(staged, self._run), self._channel):
                    raise
                checkpoint = held.enter_context(open_checkpoint(place, self._channel))
            yield checkpoint

    def _set_aside_earlier_attempt(self) -> None:
        """Move the folder's old records away, because a run with no checkpoint begins again and would replace them."""
        files = self._run.files
        if files is None or files.length:
            return
        lost = files.had_checkpoint()
        if (aside := files.set_aside()) is None:
            return
        outcome = f"so it starts from step {self._run.state.step}. Its earlier records were moved to '{aside}'."
        if not lost:
            self._run.progress.note(f"The run ended before its first checkpoint, {outcome}")
            return
        for file in self._store.frozen_files():  # The checkpoints need them, if they turn up again.
            file.move_into(aside)
        warn(f"The checkpoints of the run in '{self.folder}' are gone, {outcome}", RuntimeWarning)

    def _set_aside(self, damaged: Mapping[str, DamagedError]) -> None:
        for name, error in damaged.items():
            moved = f"It was moved to '{self._store.set_aside(name)}', and the" if self._owner.may_write else "The"
            warn(
                f"The checkpoint {name} is damaged: {error}. {moved} run resumes from {self._writer.newest}.",
                RuntimeWarning,
            )
