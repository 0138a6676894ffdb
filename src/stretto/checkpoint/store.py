"""The `checkpoints/` folder of a run: what it holds, and the order of operations that keeps it safe.

A folder holds the marker file from before its first file is written until after its manifest is, and again from the
moment its deletion begins. So a kill at any point leaves either a whole checkpoint or a marked leftover, and a folder
that is neither has been damaged. A file of frozen parameters lies beside the folders while a manifest lists it.
"""

import re
from collections.abc import Mapping
from contextlib import suppress

from stretto.checkpoint.manifest import MANIFEST, DamagedError, Manifest, is_frozen
from stretto.checkpoint.policy import Checkpoints
from stretto.errors import CheckpointError
from stretto.storage import Place

_MARKER = "UNFINISHED"
_NAME = re.compile(r"ba[0-9]{12}(-[0-9]{3,})?")


class CheckpointStore:
    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self._aside = folder.parent / "damaged"

    def names(self) -> list[str]:
        """The finished checkpoints, oldest first, whether or not they verify."""
        return [name for name in self._all_names() if not self._is_leftover(name)]

    def begin(self, batch: int) -> str:
        """Make a marked folder under a name that is not in use."""
        taken = [name for name in self._all_names() if name.startswith(f"ba{batch:012d}")]
        name = f"ba{batch:012d}" + (f"-{int(taken[-1].partition('-')[2] or 0) + 1:03d}" if taken else "")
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

    def discard(self, name: str) -> None:
        folder = self.folder / name
        if not (folder / _MARKER).exists():
            self._mark(name)
        for file in folder.names():
            if file != _MARKER:
                (folder / file).remove()
        folder.remove()

    def clear_leftovers(self) -> None:
        for name in self._all_names():
            if self._is_leftover(name):
                self.discard(name)
        self._clear_unlisted()

    def set_aside(self, name: str) -> Place:
        """Move a damaged checkpoint to the run's `damaged/` folder."""
        aside = self._aside
        aside.make_folder()
        earlier = sum(other.startswith(name) for other in aside.names())
        target = aside / (f"{name}.{earlier}" if earlier else name)
        (self.folder / name).move_to(target)
        return target

    def scores(self, metric: str) -> dict[str, float]:
        """The checkpoints that were evaluated, oldest first, with their results."""
        scores = {}
        for name in self.names():
            with suppress(DamagedError):
                if (score := Manifest.read(self.folder / name).metrics.get(metric)) is not None:
                    scores[name] = score
        return scores

    def prune(self, policy: Checkpoints) -> None:
        """Delete all but the newest and the best. Call it only once the newest is whole."""
        if policy.keep is not None:
            best = None if policy.best is None else best_of(self.scores(policy.best), policy.mode)
            for name in self.names()[: -policy.keep]:
                if name != best:
                    self.discard(name)
            self._clear_unlisted()

    def _clear_unlisted(self) -> None:
        """Delete the frozen files that no checkpoint lists, whether it is here or was set aside."""
        unlisted = set(filter(is_frozen, self.folder.names()))
        if not unlisted:
            return
        for name in reversed(self.names()):
            try:
                unlisted -= Manifest.read(self.folder / name).files.keys()
            except CheckpointError:  # It may list any of them, and may yet be mended.
                return
            if not unlisted:
                return
        for name in self._aside.names():
            with suppress(CheckpointError):
                unlisted -= Manifest.read(self._aside / name).files.keys()
        for name in sorted(unlisted):
            (self.folder / name).remove()

    def _all_names(self) -> list[str]:
        return [name for name in self.folder.names() if _NAME.fullmatch(name)]

    def _is_leftover(self, name: str) -> bool:
        files = (self.folder / name).names()
        return not files or _MARKER in files

    def _mark(self, name: str) -> None:
        folder = self.folder / name
        folder.make_folder()
        (folder / _MARKER).create([])
        folder.sync()


def best_of(scores: Mapping[str, float], mode: str) -> str | None:
    """The name with the best score. Of equals, the first."""
    return (min if mode == "min" else max)(scores, key=scores.__getitem__, default=None)
