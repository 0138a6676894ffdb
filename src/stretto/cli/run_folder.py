"""Reads a run's folder without torch and without changing it. The run may be live, damaged or remote."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import typer

from stretto.checkpoint.manifest import Manifest, folder_of
from stretto.checkpoint.rollbacks import RollbackRecords
from stretto.checkpoint.store import CheckpointStore
from stretto.errors import CheckpointError
from stretto.reporting.history import FACTS, METRICS, as_object, current_facts, recorded_text
from stretto.storage import Place

_RECENT_LINES = 100

RunDir = Annotated[str, typer.Argument(metavar="RUN_DIR", help="A run's folder: a path or an fsspec URL.")]


class Goal(NamedTuple):
    """The metric that decides which checkpoint or run is best, and whether its `"min"` or its `"max"` is best."""

    metric: str
    mode: str


DEFAULT_GOAL = Goal("eval/loss", "min")


@dataclass(frozen=True)
class CheckedCheckpoint:
    """A checkpoint whose files have been checked. `problem` says why it doesn't verify, and is None if it does."""

    name: str
    manifest: Manifest | None
    problem: str | None


class RunFolder:
    def __init__(self, location: str) -> None:
        self.place = Place.of(location, "RUN_DIR")
        self.store = CheckpointStore(self.place / "checkpoints")
        self._verified_files: set[tuple[str, int, str]] = set()
        with self.reading():
            if not {FACTS, METRICS, "checkpoints"} & set(self.place.names()):
                raise CheckpointError(f"There is no run at '{self.place}'. Name the folder that was its run_dir.")

    def reading(self) -> AbstractContextManager[None]:
        return self.place.explaining(f"'{self.place}' can't be read")

    def facts(self) -> dict[str, Any]:
        return run_facts(self.place)

    def goal(self) -> Goal | None:
        """What the run chooses its best checkpoint by."""
        return goal_of(self.policy())

    def policy(self) -> Any:
        """The recorded arguments of `Checkpoints`. If `run.json` is lost, the newest checkpoint has them."""
        return dig(self.facts(), "settings", "checkpoints") or self.store.newest_settings().get("checkpoints")

    def lines(self) -> Iterator[dict[str, Any]]:
        """The metrics lines with an evaluation or a discarded step, and the latest lines. The rest are not parsed."""
        recent: deque[bytes] = deque(maxlen=_RECENT_LINES)
        for line in filter(None, recorded_text(self.place, RollbackRecords(self.place).abandoned_lines())):
            recent.append(line)
            if b'"eval/' in line or b'"discarded"' in line:
                yield as_object(line)
        yield from filter(None, map(as_object, recent))  # The very last may be half written.

    def checkpoints(self) -> list[CheckedCheckpoint]:
        """Verifies the checksums of every checkpoint, and returns them from the oldest to the newest."""
        found = [self._verified(name) for name in self.store.names()]
        remaining = self.store.names()  # A live run saves meanwhile, and what it prunes is gone, not damaged.
        kept = {checkpoint.name: checkpoint for checkpoint in found}
        found = [kept.get(name) or self._verified(name) for name in remaining]
        return [saved for saved in found if saved.problem is None or not self.store.is_leftover(saved.name)]

    def set_aside(self) -> list[str]:
        return self.store.damaged.names()

    def _verified(self, name: str) -> CheckedCheckpoint:
        folder, manifest = self.store.folder / name, None
        try:
            manifest = Manifest.read(folder)
            for file in manifest.files:  # One at a time, so that a remote one needs little local space.
                self._verify(manifest, folder_of(file, folder), file)
        except (CheckpointError, FileNotFoundError) as error:  # A request that fails says nothing of the checkpoint.
            return CheckedCheckpoint(name, manifest, str(error))
        return CheckedCheckpoint(name, manifest, None)

    def _verify(self, manifest: Manifest, folder: Place, file: str) -> None:
        """A file that checkpoints share is read only once."""
        claim = ((folder / file).path, manifest.files[file]["bytes"], manifest.files[file]["sha256"])
        if claim not in self._verified_files:
            with folder.fetched([file]) as local:
                manifest.verify(local, [file])
            self._verified_files.add(claim)


def run_facts(run_dir: Place) -> dict[str, Any]:
    """`run.json`, brought up to date: the run may have been killed, even before it noted its latest rollback there."""
    facts, rollbacks = current_facts(run_dir), CheckpointStore(run_dir / "checkpoints").history().rollbacks
    return facts | {"rollbacks": rollbacks} if rollbacks else facts


def goal_of(policy: Any) -> Goal | None:
    """Reads the goal from the recorded arguments of `Checkpoints`."""
    metric = dig(policy, "best")
    return Goal(metric, "max" if dig(policy, "mode") == "max" else "min") if isinstance(metric, str) else None


def dig(tree: Any, *keys: str) -> Any:
    """The value at these keys, or None if the file doesn't have the shape that it should."""
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree
