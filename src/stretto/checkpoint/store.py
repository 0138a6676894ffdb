"""The `checkpoints/` folder of a run: what it holds, and the order of operations that keeps it safe.

A folder holds the marker file from before its first file is written until after its manifest is, and again from the
moment its deletion begins. So a kill at any point leaves either a whole checkpoint or a marked leftover, and a folder
that is neither has been damaged. A file of frozen parameters lies beside the folders while a manifest lists it.

Only files that a save writes are ever deleted, and never through a link.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stretto.checkpoint.manifest import MANIFEST, MILESTONE, DamagedError, Manifest, is_frozen, read_settings
from stretto.checkpoint.policy import Checkpoints, best_mode
from stretto.checkpoint.rollbacks import History, RollbackRecords
from stretto.errors import CheckpointError, warn
from stretto.storage import ROLLBACKS, SET_ASIDE, Place

_MARKER = "UNFINISHED"
_NAME = re.compile(r"ba[0-9]{12}(-[0-9]{3,})?")
_WRITTEN = re.compile(r"(manifest|state|milestone)\.json|[a-z_]+-[0-9]{5,}\.(json|safetensors)")


@dataclass(frozen=True)
class _Summary:
    """What pruning needs of a manifest."""

    metrics: Mapping[str, float]
    frozen: frozenset[str]
    is_milestone: bool

    @classmethod
    def of(cls, manifest: Manifest) -> "_Summary":
        return cls(manifest.metrics, frozenset(filter(is_frozen, manifest.files)), MILESTONE in manifest.files)


class CheckpointStore:
    """A run's checkpoints. After `clear_leftovers` their list is cached, so that a save needn't read it again."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self.damaged = folder.parent / "damaged"
        self._held: dict[str, _Summary | None] = {}

    @property
    def run_dir(self) -> Place | None:
        """The run's folder, or None if these checkpoints were copied out of it."""
        return self.folder.parent if self.folder.name == "checkpoints" else None

    def history(self) -> History:
        """Which checkpoints are current, and which data rollbacks skipped. Every reader of a run goes by this."""
        finished = self._finished()
        return History(finished) if self.run_dir is None else RollbackRecords(self.run_dir).history(finished)

    def names(self) -> list[str]:
        """The current checkpoints, oldest first, whether or not they verify."""
        return self.history().checkpoints

    def _finished(self) -> list[str]:
        listed = self._all_names()
        while True:
            finished = [name for name in listed if not self.is_leftover(name)]
            # A live run may have pruned the newest in favour of one that the listing was too early for.
            if finished[-1:] == listed[-1:] or listed == (listed := self._all_names()):
                return finished

    def is_leftover(self, name: str) -> bool:
        """Whether this checkpoint is unfinished, is being deleted, or is gone."""
        folder = self.folder / name
        if folder.is_link():  # No save makes a link, or a file under a checkpoint's name.
            return False
        files = folder.names()
        return _MARKER in files if files else not folder.is_file()

    def begin(self, batch: int) -> str:
        """Make a marked folder under a name that is not in use."""
        name = stem = name_of(batch)
        last = max((other for other in self._held if other.startswith(stem)), default="")
        while name <= last or (self.folder / name).exists():
            name = f"{stem}-{int(max(name, last).partition('-')[2] or 0) + 1:03d}"
        self._mark(name)
        return name

    def commit(self, name: str, manifest: Manifest) -> None:
        folder = self.folder / name
        if any(map(is_frozen, manifest.files)):
            self.folder.sync()
        (folder / MANIFEST).create([manifest.to_bytes()])
        folder.sync()
        (folder / _MARKER).remove()
        folder.sync()
        self._held[name] = _Summary.of(manifest)

    def discard(self, name: str) -> None:
        folder = self.folder / name
        self._held.pop(name, None)
        if folder.is_link():
            _warn(f"The link '{folder}' is no longer needed. It was moved to '{self._put_away(folder)}'.")
            return
        if not (folder / _MARKER).exists():
            self._mark(name)
        for file in (folder / entry for entry in folder.names() if entry != _MARKER):
            if _WRITTEN.fullmatch(file.name):
                file.remove()
            else:
                _warn(f"'{file}' is no part of its checkpoint. It was moved to '{self._put_away(file, name)}'.")
        folder.remove()

    def clear_leftovers(self) -> None:
        self._held = {}
        for name in self._all_names():
            if self.is_leftover(name):
                self.discard(name)
            else:
                self._held[name] = None
        self._clear_unlisted()

    def set_aside(self, name: str) -> Place:
        """Move a damaged checkpoint, or frozen file, to the run's `damaged/` folder."""
        self._held.pop(name, None)
        return (self.folder / name).move_into(self.damaged)

    def frozen_files(self) -> list[Place]:
        return [self.folder / name for name in self.folder.names() if is_frozen(name)]

    def milestones(self) -> list[int]:
        """The steps of the checkpoints that `keep_every` saved."""
        return sorted({step_of(name) for name in self.names() if (self.folder / name / MILESTONE).is_file()})

    def newest_settings(self) -> dict[str, Any]:
        """The run's settings, from the newest checkpoint whose record of them can be read."""
        for name in reversed(self.names()):
            with suppress(DamagedError, FileNotFoundError):
                return read_settings(self.folder / name)
        return {}

    def scores(self, metric: str) -> dict[str, float]:
        """The checkpoints that were evaluated, oldest first, with their results."""
        return self._scores(self.names(), metric)

    def prune(self, policy: Checkpoints, newest: str, keep_from: int | None = None) -> None:
        """Delete all but the newest, the best and the milestones. Call it only once `newest` is whole.

        With `keep_from`, the last one up to that step stays too, and all that follow it. A rollback may abandon those,
        so the best up to there stays even if one of them is better.
        """
        if policy.keep is None:
            return
        names = sorted(name for name in self._held if name <= newest)
        needed = newest if keep_from is None else last_up_to(names, keep_from) or names[0]
        lasting = [name for name in names if name <= needed]
        best = {} if policy.best is None else kept_as_best(self._scores(lasting, policy.best), policy)
        released: set[str] = set()
        for name in names[: -policy.keep]:
            if name < needed and name not in best and not self._is_milestone(name):
                released |= self._retire(name)
        if released - self._summary(newest).frozen:
            self._clear_unlisted()

    def _is_milestone(self, name: str) -> bool:
        with suppress(DamagedError, FileNotFoundError):
            return self._summary(name).is_milestone
        return False

    def _retire(self, name: str) -> frozenset[str]:
        """Delete a checkpoint if its manifest shows it to be one. Returns the frozen files that it listed."""
        folder = self.folder / name
        try:
            summary = _Summary.of(Manifest.read(folder))
        except DamagedError as error:
            if folder.exists():  # It may have been the best.
                _warn(f"The checkpoint {name} is damaged: {error}. It was moved to '{self.set_aside(name)}'.")
            self._held.pop(name, None)
            return frozenset()
        if summary.is_milestone:  # Its manifest was being mended when it was first read.
            return frozenset()
        self.discard(name)
        return summary.frozen

    def _summary(self, name: str) -> _Summary:
        summary = self._held.get(name) or _Summary.of(Manifest.read(self.folder / name))
        if name in self._held:
            self._held[name] = summary
        return summary

    def _scores(self, names: list[str], metric: str) -> dict[str, float]:
        scores = {}
        for name in names:
            with suppress(DamagedError, FileNotFoundError):
                if (score := self._summary(name).metrics.get(metric)) is not None:
                    scores[name] = score
        return scores

    def _clear_unlisted(self) -> None:
        """Delete the frozen files that no checkpoint lists, whether it is here or was set aside."""
        unlisted = {file.name for file in self.frozen_files()}
        if not unlisted:
            return
        for name in reversed(self._finished()):
            try:
                unlisted -= self._summary(name).frozen
            except CheckpointError:  # It may list any of them, and may yet be mended.
                return
            if not unlisted:
                return
        rollbacks = self.folder.parent / ROLLBACKS
        for aside in (self.damaged, self.folder.parent / SET_ASIDE, *(rollbacks / name for name in rollbacks.names())):
            for name in aside.names():
                try:
                    unlisted -= Manifest.read(aside / name).files.keys()
                except DamagedError:  # Most are no checkpoints at all.
                    continue
                except CheckpointError:  # It has a newer format, and may list any of them.
                    return
        for name in sorted(unlisted):
            (self.folder / name).remove()

    def _put_away(self, place: Place, within: str = "") -> Place:
        aside = self.folder.parent / SET_ASIDE
        return place.move_into(aside / within if within else aside)

    def _all_names(self) -> list[str]:
        return [name for name in self.folder.names() if _NAME.fullmatch(name)]

    def _mark(self, name: str) -> None:
        folder = self.folder / name
        folder.make_folder()
        (folder / _MARKER).create([])
        folder.sync()


def _warn(text: str) -> None:
    warn(text, RuntimeWarning, stacklevel=2)


def name_of(step: int) -> str:
    """The name of the first checkpoint that is saved after this step."""
    return f"ba{step:012d}"


def step_of(name: str) -> int:
    """The step that a checkpoint of this name was saved after."""
    return int(name.removeprefix("ba").partition("-")[0])


def last_up_to(names: Iterable[str], step: int) -> str | None:
    """The last of these checkpoints that is no later than `step`."""
    return max((name for name in names if step_of(name) <= step), default=None)


def best_of(scores: Mapping[str, float], mode: str) -> str | None:
    """The name with the best score. In a tie, the first one wins."""
    return (min if mode == "min" else max)(scores, key=scores.__getitem__, default=None)


def ranked(scores: Mapping[str, float], mode: str) -> list[str]:
    """These checkpoints, best first. In a tie the first one wins, and a step that was saved twice is listed once."""
    by_step: dict[int, str] = {}
    for name in sorted(scores, key=scores.__getitem__, reverse=mode == "max"):
        by_step.setdefault(step_of(name), name)
    return list(by_step.values())


def kept_as_best(scores: Mapping[str, float], policy: Checkpoints) -> dict[str, float]:
    """The scores of those among these checkpoints that `policy` keeps as its best."""
    return {name: scores[name] for name in ranked(scores, best_mode(policy))[: policy.keep_best or 1]}


_FOREIGN_NAMES = {
    "the Hugging Face Trainer": r"checkpoint-[0-9]+",
    "Lightning": r".+\.ckpt",
    "Accelerate": r"checkpoint_[0-9]+",
    "DeepSpeed": r"global_step[0-9]+",
    "Composer": r"(ep[0-9]+-ba[0-9]+|latest)-rank[0-9]+\.pt",
    "Megatron-LM": r"latest_checkpointed_iteration\.txt",
    "torchtitan": r"step-[0-9]+",
}
_FOREIGN_FOLDERS = re.compile(r"checkpoints?|lightning_logs|version_[0-9]+")
"""The subfolders in which those trainers keep their checkpoints."""


def refuse_foreign_checkpoints(run_dir: Place) -> None:
    for place, trainer in _foreign_checkpoints(run_dir):
        raise CheckpointError(
            f"run_dir '{run_dir}' holds '{place}', which is named like a checkpoint of {trainer}. Stretto can't resume "
            "from it, and would start from step 0 beside it. Choose a new run_dir. To begin from its weights, load "
            "them into the model, or pass Checkpoints(weights_from=...)."
        )


def _foreign_checkpoints(folder: Place, depth: int = 3) -> Iterator[tuple[Place, str]]:
    for name in folder.names():
        for trainer, pattern in _FOREIGN_NAMES.items():
            if re.fullmatch(pattern, name):
                yield folder / name, trainer
        if depth and _FOREIGN_FOLDERS.fullmatch(name):
            yield from _foreign_checkpoints(folder / name, depth - 1)
