"""Downloads, verifies and opens a checkpoint on every process, and reads its parts."""

import json
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from safetensors import SafetensorError, safe_open
from torch import Tensor

from stretto.checkpoint import codec
from stretto.checkpoint.frozen import FrozenFile
from stretto.checkpoint.manifest import MANIFEST, STATE, DamagedError, Manifest, folder_of, is_frozen
from stretto.checkpoint.migrate import migrate, migrate_process
from stretto.checkpoint.staging import OWN_PART, own_json
from stretto.checkpoint.store import CheckpointStore
from stretto.checkpoint.tensor_file import StoredTensors
from stretto.errors import CheckpointError
from stretto.parallel import Channel
from stretto.storage import Place

T = TypeVar("T")


class LocalFiles(NamedTuple):
    """Where a process can read a checkpoint's files, once they have been downloaded.

    Attributes:
        folder: A local folder with all the files, except those that don't exist.
        share: The names that this process should verify, so that each copy of a file is verified once.
    """

    folder: Path
    share: Sequence[str]


@contextmanager
def fetched_together(source: Place, names: Sequence[str], channel: Channel) -> Iterator[LocalFiles]:
    """`Place.fetched`, called by all processes together. If a download fails on one, all raise a CheckpointError.

    The processes of a host each download a share of the files. Then each links all of them into a temporary folder of
    its own, so that it can remove its folder without waiting for the others.
    """
    if source.remote is None or not names:
        yield LocalFiles(Path(source.path), names[channel.rank :: channel.size])
        return

    def on_each(work: Callable[[], T]) -> list[T]:
        def explained() -> T:
            fix = "Mend that, and run again. Downloads go to the temporary folder, which TMPDIR sets."
            with source.explaining(f"'{source}' can't be read", fix):
                return work()

        return channel.on_each(explained)

    with ExitStack() as held:
        folders = on_each(lambda: held.enter_context(tempfile.TemporaryDirectory(prefix="stretto-")))
        own, neighbours = Path(folders[channel.rank]), _neighbours(folders, channel)
        share = names[neighbours.index(channel.rank) :: len(neighbours)]
        with ExitStack() as downloading:
            downloads = on_each(lambda: downloading.enter_context(source.fetched(share)))
            on_each(lambda: _link([downloads[rank] for rank in neighbours], own))
        yield LocalFiles(own, share)


def _neighbours(folders: Sequence[str], channel: Channel) -> list[int]:
    """The ranks that can read each other's temporary `folders`. Containers may share a host name and not a disk."""
    hosts = channel.gather(socket.gethostname())
    visible = {
        rank for rank, folder in enumerate(folders) if hosts[rank] == hosts[channel.rank] and os.access(folder, os.R_OK)
    }
    return [rank for rank, seen in enumerate(channel.gather(visible)) if seen == visible]


def _link(downloads: Sequence[Path], target: Path) -> None:
    for file in (file for folder in downloads for file in folder.iterdir()):
        try:
            os.link(file, target / file.name)
        except OSError:  # The file system has no hard links, or the processes' temporary folders are on different ones.
            shutil.copyfile(file, target / file.name)


ATTEMPTS = 5
"""How often a reader turns to a newer checkpoint of a live run, because the last was pruned under it."""

_MAPPED_BYTES_PER_TENSOR = 2**14  # Reading these takes several times as long as parsing one entry of a header.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, SafetensorError, TypeError, ValueError)


class PrunedError(DamagedError):
    """A live run deleted the checkpoint while it was being opened."""


@contextmanager
def open_tensors(paths: list[Path], into: Iterable[Tensor] = ()) -> Iterator[StoredTensors]:
    with ExitStack() as held:
        yield StoredTensors([_BrieflyMapped(path, held.enter_context(ExitStack())) for path in paths], into)


class _BrieflyMapped:
    """A file that is mapped anew now and then. Pages that were read count as the process's until it is unmapped.

    Each mapping parses the whole header, so a file with more tensors reads more bytes from one mapping.
    """

    def __init__(self, path: Path, held: ExitStack) -> None:
        self._path, self._held, self._file = path, held, _mapped(path, held)
        self._bytes_read, self._limit = 0, len(self._file.keys()) * _MAPPED_BYTES_PER_TENSOR

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def get_tensor(self, key: str) -> Any:
        tensor = self._file.get_tensor(key)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > self._limit:
            self._held.close()  # The tensor keeps the old mapping for as long as it lives.
            self._file, self._bytes_read = _mapped(self._path, self._held), 0
        return tensor


def _mapped(path: Path, held: ExitStack) -> Any:
    try:
        return held.enter_context(safe_open(path, framework="pt"))
    except SafetensorError as error:
        raise CheckpointError(f"'{path.parent}' holds a damaged safetensors file: {error}") from error


class Checkpoint:
    """A verified checkpoint. `file` gives a JSON file's bytes, or an open safetensors file, by name."""

    def __init__(self, place: Place, manifest: Manifest, file: Callable[[str], Any]) -> None:
        self.place, self.manifest, self._file = place, manifest, file
        with self._parsing():
            self._trees = migrate(dict(json.loads(file(STATE))))

    @property
    def evaluation_part(self) -> str:
        """The part that holds the weights to evaluate and export."""
        return "eval_weights" if "eval_weights" in self._trees else "weights"

    @property
    def companions(self) -> list[str]:
        with self._parsing():
            return list(self._trees["training"]["settings"].get("companions", ()))

    def pretrained(self, companion: str | None = None) -> dict[str, Any] | None:
        """By module name, what `describe_pretrained` recorded of the model or a companion. None if it never ran."""
        with self._parsing():
            texts = self._trees["pretrained"] if companion is None else self._trees["companions"].get(companion)
            if texts is None:
                return None
            return {name: {"trained": (), **json.loads(text)} for name, text in texts.items()}

    @property
    def best_policy(self) -> tuple[str | None, str]:
        """The metric and the mode that its run kept a best checkpoint by."""
        with self._parsing():
            policy = self._trees.get("training", {}).get("settings", {}).get("checkpoints") or {}
            return policy.get("best"), policy.get("mode", "min")

    @property
    def non_finite(self) -> dict[str, tuple[int, int]] | None:
        """The NaNs and infinities that each tensor was allowed. None if the weights were saved without a check."""
        if "non_finite" not in self._trees:
            return None
        with self._parsing():
            return {name: (int(nans), int(others)) for name, (nans, others) in self._trees["non_finite"].items()}

    def frozen_files(self) -> dict[str, FrozenFile]:
        """The files of frozen parameters that this checkpoint lists. The next checkpoint can reuse them."""
        found = {}
        for name in filter(is_frozen, self.manifest.files):
            with self._parsing(), _reading(self.place):
                stored = StoredTensors([self._file(name)])
                stamp = (folder_of(name, self.place) / name).stamp()
                found[name] = FrozenFile(self.manifest.files[name], frozenset(stored.shapes), stamp)
        return found

    def read(self, part: str, parameters: Mapping[str, Tensor] | None = None, into: Iterable[Tensor] = ()) -> Any:
        """Read a part that all processes share. A tensor stored under a sharded parameter's name gets its sharding.

        The parameters among `into` are overwritten at once, and returned.
        """
        names = [name for name in self.manifest.files if name.startswith(f"{part}-") or is_frozen(name)]
        with self._parsing():
            return self._decode(self._trees[part], names, parameters or {}, into)

    def read_module(self, name: str, parameters: Mapping[str, Tensor]) -> Any:
        """The weights of a module other than the model, such as the loss, or None if they weren't saved."""
        names = [file for file in self.manifest.files if file.startswith("training-") or is_frozen(file)]
        with self._parsing():
            return self._decode(self._trees["training"]["other_modules"].get(name), names, parameters)

    def read_own(self, rank: int) -> Any:
        """Read the state that the process of this rank saved for itself."""
        names = [name for name in self.manifest.files if name == f"{OWN_PART}-{rank:05d}.safetensors"]
        with self._parsing():
            return self._decode(migrate_process(json.loads(self._file(own_json(rank)))), names, {})

    def _decode(
        self, tree: Any, names: list[str], parameters: Mapping[str, Tensor], into: Iterable[Tensor] = ()
    ) -> Any:
        stored = StoredTensors([self._file(name) for name in names], into)
        fetch = cache(stored.get)  # What was one tensor comes back as one.

        def get(path: codec.KeyPath, key: str) -> Tensor:
            like = codec.filed_under(path, parameters)
            return fetch(key, like if stored.matters(like) else None)

        return codec.decode(tree, get)

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        """Files that match their checksums may still not be ones that Stretto wrote."""
        try:
            yield
        except _MALFORMED as error:
            problem = f"{type(error).__name__}: {error}"[:200]
            raise CheckpointError(f"'{self.place}' is malformed ({problem}). Use another checkpoint.") from error


@contextmanager
def open_checkpoint(place: Place, channel: Channel) -> Iterator[Checkpoint]:
    """Verify and open a checkpoint on every process. Each checks a share of the files, and all get one verdict."""
    with ExitStack() as held:
        paths: dict[str, Path] = {}

        @cache
        def file(name: str) -> Any:
            return paths[name].read_bytes() if name.endswith(".json") else _mapped(paths[name], held)

        def fetch(manifest: Manifest) -> Iterator[LocalFiles]:
            for folder in (place, place.parent):
                names = [name for name in sorted(manifest.files) if folder_of(name, place) == folder]
                local = held.enter_context(fetched_together(folder, names, channel))
                paths.update({name: local.folder / name for name in names})
                yield local

        def pin() -> None:
            """Once open, a file outlasts its deletion by a live run."""
            for name in paths:
                if not name.startswith(f"{OWN_PART}-") or name.startswith(f"{OWN_PART}-{channel.rank:05d}."):
                    file(name)

        with _reading(place):
            try:
                manifest = channel.on_first(lambda: Manifest.read(place))
                _verify(manifest, list(fetch(manifest)), channel)
                channel.on_each(pin)
            except Exception as error:
                if channel.on_first(lambda: CheckpointStore(place.parent).is_leftover(place.name)):
                    raise PrunedError("it is unfinished, or was deleted while it was being read") from error
                raise
        yield Checkpoint(place, manifest, file)


def _verify(manifest: Manifest, fetched: list[LocalFiles], channel: Channel) -> None:
    """Damage is raised only once every process could read its share, so that all fall back or none does."""

    def find_damage() -> str | None:
        try:
            for local in fetched:
                manifest.verify(local.folder, local.share)
        except DamagedError as error:
            return str(error)
        return None

    if damage := next(filter(None, channel.on_each(find_damage)), None):
        raise DamagedError(damage)


def locate(place: Place) -> Place | None:
    """The checkpoint at `place`: that folder itself, or the newest of the run or `checkpoints/` folder there."""
    with _reading(place):
        # Nothing is looked for below an exported file, because a signed URL is refused for any other path.
        if place.name.endswith((".safetensors", ".ckpt", ".pt", ".pth", ".bin")) and place.is_file():
            return None
        if (place / MANIFEST).is_file() or (place / STATE).is_file():
            place = place.followed()  # Its frozen files lie beside the folder, not beside a link to it.
            if place.name in (history := CheckpointStore(place.parent).history()).abandoned:
                raise CheckpointError(
                    f"'{place}' was abandoned by a rollback to step {history.rollbacks[-1]['to']}. Name an earlier "
                    "checkpoint, or the run's folder for its newest current one."
                )
            return place
        for folder in (place / "checkpoints", place):
            if names := CheckpointStore(folder).names():
                return folder / names[-1]
    return None


@contextmanager
def open_newest(given: Place, place: Place, channel: Channel) -> Iterator[Checkpoint]:
    """Open `place`, which `locate` found at `given`, or else its successor if a live run prunes it meanwhile."""
    with ExitStack() as held:
        for attempt in range(1, ATTEMPTS + 1):
            try:
                checkpoint = held.enter_context(open_checkpoint(place, channel))
                break
            except PrunedError:
                newer = channel.on_first(lambda: locate(given))
                if newer is None or attempt == ATTEMPTS:
                    raise
                place = newer
        yield checkpoint


def _reading(place: Place) -> AbstractContextManager[None]:
    """Being out of reach is not damage: falling back would throw away a checkpoint that may be whole."""
    return place.explaining(f"'{place}' can't be read")
