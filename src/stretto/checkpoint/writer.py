"""Writes staged checkpoints in the background, one at a time, and writes damaged frozen files again."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from stretto.checkpoint.frozen import FrozenFile, untouched
from stretto.checkpoint.lock import MovedError
from stretto.checkpoint.manifest import DamagedError, Manifest, folder_of, is_frozen
from stretto.checkpoint.owner import FolderOwner
from stretto.checkpoint.policy import Checkpoints
from stretto.checkpoint.staging import HostMemory, Staged
from stretto.checkpoint.store import CheckpointStore
from stretto.errors import CheckpointError, warn
from stretto.parallel import Channel
from stretto.storage import Place, SizedChunks, is_full
from stretto.waiting import waits_for


class Records(Protocol):
    """The run's log and facts, on the process that keeps them."""

    def flush(self) -> None: ...

    def note_saved(self) -> None: ...


class Save(NamedTuple):
    """The state after `batch` steps, and the results of an evaluation there."""

    staged: Staged
    batch: int
    metrics: Mapping[str, float]


class Writer:
    """Writes one save at a time on a background thread, and then deletes the checkpoints that it supersedes.

    Attributes:
        newest: The name of the run's newest whole checkpoint, as far as this process knows.
        frozen: The frozen files that it lists, by name.
        failed: The save that could not be written. Training has moved on, so this is the only copy of its state.
    """

    def __init__(
        self,
        store: CheckpointStore,
        policy: Checkpoints,
        channel: Channel,
        owner: FolderOwner,
        records: Records | None,
        advance: Callable[[], None],
    ) -> None:
        self._store, self._policy, self._channel = store, policy, channel
        self._owner, self._records, self._advance = owner, records, advance
        self.folder = store.folder
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()
        self._error: CheckpointError | None = None
        self._abandoned = False
        self.newest: str | None = None
        self.frozen: dict[str, FrozenFile] = {}
        self.failed: Save | None = None

    def start(self, staged: Staged, batch: int, metrics: Mapping[str, float]) -> None:
        """Begin a save. Call `wait` before staging it, so that there is never more than one copy in memory."""
        assert self._thread is None
        self._abandoned = False
        arguments = (staged, batch, metrics)
        self._ended.clear()
        thread = threading.Thread(target=self._save, args=arguments, name="stretto-checkpoint")
        thread.start()
        self._thread = thread

    def retry(self) -> None:
        """Write the save that failed, if one did, and wait for it. If it fails again, it is still kept."""
        if (save := self.failed) is None:
            return
        reused = save.staged.reused
        with self.folder.explaining(f"The checkpoints in '{self.folder}' can't be listed"):
            is_complete = self._channel.on_first(lambda: untouched(reused, self.folder).keys() == reused.keys())
        if not is_complete:
            self.failed = None
            raise CheckpointError(
                f"The checkpoint of step {save.batch} can no longer be written, because a file of frozen parameters "
                f"that it needs was deleted from '{self.folder}'. Call fit() again to carry on without it."
            )
        self.start(*save)
        self.wait()

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._error is not None:
            self.wait()

    @waits_for("a save to '{0.folder}'")
    def wait(self, abandon: bool = False) -> None:
        """Wait for the save that is under way. With `abandon`, it gives up unless it has reached its manifest."""
        self._abandoned = abandon
        if self._thread is not None:
            self._ended.wait()  # Before Python 3.13, Ctrl-C during join() marks a live thread as ended.
            self._thread.join()
            self._thread = None
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _save(self, staged: Staged, batch: int, metrics: Mapping[str, float]) -> None:
        store, channel, name = self._store, self._channel, ""

        def begin() -> str:
            self._owner.confirm()
            return store.begin(batch)

        def tidy() -> None:
            if self._records is not None:
                self._records.note_saved()
            store.prune(self._policy, name, staged.keep_from)

        def commit() -> None:
            self._owner.confirm()
            if self._records is not None:
                self._records.flush()
            store.commit(name, Manifest(batch, channel.size, metrics, files))

        try:
            name = channel.on_first(begin)
            written = channel.on_each(lambda: self._write_files(staged, store.folder / name))
            frozen = staged.reused | {file: listed for _, share in written for file, listed in share.items()}
            files = {file: entry for share, _ in written for file, entry in share.items()}
            files |= {file: dict(listed.entry) for file, listed in frozen.items()}
            channel.on_first(commit)
            self.newest, self.frozen, self.failed = name, frozen, None
            channel.on_first(tidy)
        except Exception as error:
            if self.newest != name:
                self.failed = Save(staged, batch, metrics)
            if channel.rank == 0:
                error = self._clear_up_after(error)
            self._error = self._explained(error, batch, saved=self.newest == name)
        finally:
            self._ended.set()

    def _clear_up_after(self, error: Exception) -> Exception:
        """Returns the error to report."""
        try:
            self._owner.confirm()
            self._store.clear_leftovers()
        except MovedError as cause:
            return cause
        except Exception as failure:  # The save's own error is the one to raise, so this one is only noted on it.
            error.add_note(f"Its files could not be cleared away ({type(failure).__name__}). The next fit does that.")
        return error

    def _write_files(self, staged: Staged, folder: Place) -> tuple[dict[str, dict[str, Any]], dict[str, FrozenFile]]:
        """The manifest's entries for this process's files in `folder`, and the frozen file that it wrote beside it."""
        entries, frozen = {}, {}
        for name, chunks in staged.files():
            entry: dict[str, Any] = {"bytes": 0}
            file = folder_of(name, folder) / name
            file.create(SizedChunks(self._measured(chunks, entry), chunks.size))
            if is_frozen(name):
                frozen[name] = FrozenFile(entry, staged.frozen_keys, file.stamp())
            else:
                entries[name] = entry
        return entries, frozen

    def _measured(self, chunks: Iterable[bytes | memoryview], entry: dict[str, Any]) -> Iterator[bytes | memoryview]:
        digest = hashlib.sha256()
        for chunk in chunks:
            if self._abandoned:
                raise CheckpointError("the save was interrupted")
            self._advance()
            digest.update(chunk)
            entry["bytes"] += len(chunk)
            yield chunk
        entry["sha256"] = digest.hexdigest()

    def _explained(self, error: Exception, batch: int, saved: bool) -> CheckpointError:
        if isinstance(error, MovedError):
            return error
        folder = self._store.folder
        if saved:
            what = f"The checkpoint of step {batch} is whole, but older ones in '{folder}' could not be deleted"
        else:
            what = f"The checkpoint of step {batch} could not be written to '{folder}'"
        fix = "The disk is full: free some space, or lower Checkpoints(keep=...)," if is_full(error) else "Mend that,"
        explained = CheckpointError(f"{what}: {error}. Earlier checkpoints are whole. {fix} and run again to resume.")
        explained.__cause__ = error
        return explained


def mend_frozen(store: CheckpointStore, name: str, share: Callable[[Staged], None], channel: Channel) -> bool:
    """Whether any process could mend a frozen file of the checkpoint `name`. `share` stages one as a save does."""

    def contents() -> Iterable[bytes | memoryview]:
        return next(chunks for file, chunks in staged.files() if is_frozen(file))

    def mend() -> bool:
        digest = hashlib.sha256()
        for chunk in contents() if staged.frozen_keys else ():
            digest.update(chunk)
        for file in (file for file in frozen if manifest.files[file]["sha256"] == digest.hexdigest()):
            try:
                with store.folder.fetched([file]) as local:
                    manifest.verify(local, [file])
            except DamagedError as error:
                place = store.folder / file
                kept = f" The damaged file is '{store.set_aside(file)}'." if place.exists() or place.is_link() else ""
                place.create(contents())
                warn(
                    f"{error}. It was written again from the script's base, which matches its checksum.{kept}",
                    RuntimeWarning,
                )
                return True
        return False

    with store.folder.explaining(f"The frozen parameters in '{store.folder}' can't be mended"):
        manifest = channel.on_first(lambda: Manifest.read(store.folder / name))
        if not (frozen := list(filter(is_frozen, manifest.files))):
            return False
        staged = Staged(channel.rank, HostMemory())
        share(staged)
        return any(channel.on_each(mend))
