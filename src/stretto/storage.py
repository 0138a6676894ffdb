"""Files and folders, on a local disk or at any fsspec URL."""

import errno
import math
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from stretto.errors import CheckpointError, ConfigError, StrettoError
from stretto.redaction import redact_cause, redact_text, redact_urls
from stretto.waiting import waiting_for, waits_for

SET_ASIDE = "set-aside"
"""The folder of a run for what was in its way, and was not its to delete."""
ROLLBACKS = "rollbacks"
"""The folder of a run for the records of its rollbacks, and what they abandoned."""
_MOST_PARTS = 10_000  # In one multipart upload.
_MEBIBYTE = 2**20
_STORAGE = "the storage of '{}'"
_URL = re.compile(r"(?s)(.*?://)(.*?)((?:::.*)?)")
_HTTP_URL = re.compile(r"(?s)((?:\w+::)*https?://)(.*?)((?:(?:\?|::).*)?)")


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_read_only(error: OSError) -> bool:
    return isinstance(error, PermissionError) or error.errno == errno.EROFS


@dataclass(frozen=True)
class SizedChunks:
    """A file's contents and their length in bytes, by which an upload chooses the size of its parts."""

    chunks: Iterable[bytes | memoryview]
    size: int

    def __iter__(self) -> Iterator[bytes | memoryview]:
        return iter(self.chunks)


@dataclass(frozen=True)
class Place:
    """A file or a folder. Local writes are on the disk, not just in its cache, by the time they return.

    A file is absent only if the storage says so, and any other failure is raised. That rules out `exists`, `isfile`
    and `find` of fsspec and of `os.path`, which answer that there is nothing when a request fails.
    """

    path: str
    remote: Any = None
    """The fsspec file system, or None for the local one."""
    guard: Callable[[], None] | None = field(default=None, compare=False, repr=False)
    """Called before each change to a remote file here or below. It forbids the change by raising."""
    url: str = field(default="", compare=False, repr=False)
    """A remote place as the user would write it. `path` may lack the host, the login and any chained protocols."""

    @classmethod
    def of(cls, location: str | os.PathLike[str], argument: str) -> Self:
        if not isinstance(location, (str, os.PathLike)) or not os.fspath(location):
            raise ConfigError(f"{argument} must be a path or a URL, but got {location!r}.")
        text = os.fspath(location).removeprefix("file://")
        if "\0" in text:
            raise ConfigError(f"{argument}={text!r} holds a NUL character, which no path can. Take it out.")
        if "://" not in text:
            return cls(os.path.abspath(os.path.expanduser(text)))
        from fsspec.core import url_to_fs

        try:
            # A listing that fsspec had cached would hide what other processes have written since.
            remote, path = url_to_fs(text, use_listings_cache=False)
        except Exception as error:  # Some file systems, such as zip's and FTP's, connect as soon as they are made.
            fix = "Run: pip install s3fs" if text.startswith("s3") else "Install the fsspec package for that protocol."
            fix = fix if isinstance(error, ImportError | ValueError) else "Check the URL and its credentials."
            message = redact_text(f"{argument}={text!r} can't be opened ({error}). {fix}", text)
            raise ConfigError(message) from redact_cause(error, text)
        return cls(path, remote, url=text)._with_path(lambda path: path.rstrip("/"))

    def __truediv__(self, name: str) -> Self:
        return self._with_path(lambda path: f"{path}/{name}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.remote, None, self.url)  # The guard belongs to this process.

    def __str__(self) -> str:
        return self.path if self.remote is None else redact_urls(self.location)

    @property
    def location(self) -> str:
        """The path or the URL, with any credentials in it. Messages and records use `str`, which has none."""
        return self.url or self.path

    @property
    def name(self) -> str:
        return os.path.basename(self.path if self.remote is None else _split_url(self.path)[1])

    @property
    def parent(self) -> Self:
        return self._with_path(os.path.dirname)

    def exists(self) -> bool:
        return self._details() is not None

    def is_file(self) -> bool:
        return (details := self._details()) is not None and details["type"] == "file"

    @waits_for(_STORAGE)
    def is_link(self) -> bool:
        with _unless_absent():
            return self.remote is None and stat.S_ISLNK(os.lstat(self.path).st_mode)
        return False

    @waits_for(_STORAGE)
    def size(self) -> int:
        return os.path.getsize(self.path) if self.remote is None else int(self.remote.size(self.path))

    def stamp(self) -> object:
        """A value that changes when the file is written to. None if there is no such file."""
        return None if (details := self._details()) is None else _stamp(details)

    def stamps(self) -> dict[str, object]:
        """The `stamp` of each entry of a remote folder, by name, from one request."""
        return {name: _stamp(details) for name, details in self._entries().items()}

    def followed(self) -> Self:
        """Where this leads, if it is a link."""
        return type(self)(os.path.realpath(self.path)) if self.is_link() else self

    @waits_for(_STORAGE)
    def names(self) -> list[str]:
        """What the folder holds, sorted. Nothing, if there is no such folder."""
        with _unless_absent():
            return sorted(os.listdir(self.path) if self.remote is None else self._entries())
        return []

    @waits_for(_STORAGE)
    def read(self) -> bytes:
        return Path(self.path).read_bytes() if self.remote is None else bytes(self.remote.cat_file(self.path))

    @waits_for(_STORAGE)
    def make_folder(self) -> None:
        if self.remote is not None:
            if "s3" not in self.remote.protocol:  # There it would create a missing bucket, from a mere typo.
                self.remote.makedirs(self.path, exist_ok=True)
        elif not os.path.isdir(self.path):
            self.parent.make_folder()
            os.makedirs(self.path, exist_ok=True)
            self.parent.sync()

    @waits_for(_STORAGE)
    def create(self, chunks: Iterable[bytes | memoryview]) -> None:
        """Stream a new file. After a failure a part of a local file may exist, but no part of a remote one."""
        if self.remote is not None:
            self._ask_guard()
            _upload(self.remote, self.path, chunks, self._ask_guard)
            return
        with open(self.path, "wb") as file:
            for chunk in chunks:
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())

    @waits_for(_STORAGE)
    def replace(self, data: bytes) -> None:
        """Write a file whole or not at all."""
        if self.remote is not None:
            self._ask_guard()
            # Not through open(): an exception there can commit the part that was written.
            self.remote.pipe_file(self.path, data)
            return
        draft = type(self)(f"{self.path}.tmp")
        draft.create([data])
        draft.move_to(self)

    @waits_for(_STORAGE)
    def create_exclusively(self, data: bytes) -> bool:
        """Write a remote file only if there is none. Returns whether it now holds `data`, which must be unique."""
        try:
            self.remote.pipe_file(self.path, data, mode="create")
        except Exception:  # Stores refuse with errors of different types, and may refuse a retry of this very write.
            if not self.is_file():
                raise
            return self.read() == data
        return True

    @waits_for(_STORAGE)
    def sync(self) -> None:
        """Make a local file's contents, or a folder's entries, survive a power cut."""
        if self.remote is not None or os.name != "posix":
            return
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems can't sync a folder.
                raise
        finally:
            os.close(descriptor)

    @waits_for(_STORAGE)
    def remove(self) -> None:
        """Remove a file, or a folder and all in it, if it is there."""
        with suppress(FileNotFoundError):
            if self.remote is not None:
                self._remove_remote()
            elif os.path.isdir(self.path) and not os.path.islink(self.path):
                shutil.rmtree(self.path)
            else:
                os.remove(self.path)

    @waits_for(_STORAGE)
    def move_to(self, target: Self) -> None:
        if self.remote is None:
            try:
                os.replace(self.path, target.path)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                shutil.move(self.path, target.path)
            target.parent.sync()
        else:  # All is copied first, so that after a failure one of the two is whole.
            self._copy_remote(target)
            self.remove()

    def unused(self, keep_suffix: bool = False) -> Self:
        """This place or, if it is taken, the first that is free of `name.1`, `name.2` and so on.

        With `keep_suffix` the number goes before the suffix, as in `results.1.csv`.
        """
        taken = set(self.parent.names())
        stem, suffix = os.path.splitext(self.name) if keep_suffix else (self.name, "")
        names = (f"{stem}.{number}{suffix}" if number else self.name for number in range(len(taken) + 1))
        return self.parent / next(name for name in names if name not in taken)

    def move_into(self, folder: Self) -> Self:
        """Move this into `folder`, over nothing that is there. Returns its new place."""
        folder.make_folder()
        self.move_to(target := (folder / self.name).unused())
        return target

    @contextmanager
    def explaining(self, what: str, fix: str = "Mend that, and run again.") -> Iterator[None]:
        """Turn a failure of this storage into a CheckpointError that begins with `what`."""
        try:
            yield
        except StrettoError:
            raise
        except Exception as error:
            if self.remote is None and not isinstance(error, OSError):  # A remote client has errors of its own.
                raise
            full = "The disk is full. " if is_full(error) else ""
            cause = redact_text(str(error), self.location)
            raise CheckpointError(f"{what}: {cause}. {full}{fix}") from redact_cause(error, self.location)

    @contextmanager
    def fetched(self, names: Iterable[str]) -> Iterator[Path]:
        """A local folder that holds this folder's files of these names, but for those that are missing."""
        if self.remote is None:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory(prefix="stretto-") as folder:
            for name in names:
                try:
                    with waiting_for(_STORAGE, self):
                        self.remote.get_file((self / name).path, f"{folder}/{name}")
                except FileNotFoundError:
                    if name in self.names():  # Some clients report any failed request in this way.
                        raise
                    Path(folder, name).unlink(missing_ok=True)  # It may have been deleted in mid-download.
            yield Path(folder)

    @contextmanager
    def drafted(self) -> Iterator[Path]:
        """An empty local folder. If the block ends well, its files are moved into this one, in sorted order."""
        self.make_folder()
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=self.path if self.remote is None else None) as folder:
            yield Path(folder)
            for file in sorted(path for path in Path(folder).rglob("*") if path.is_file()):
                target = self / file.relative_to(folder).as_posix()
                target.parent.make_folder()
                if self.remote is None:
                    type(self)(str(file)).sync()
                    type(self)(str(file)).move_to(target)
                else:
                    self._ask_guard()
                    with waiting_for(_STORAGE, target):
                        self.remote.put_file(str(file), target.path)

    def _with_path(self, change: Callable[[str], str]) -> Self:
        """Another place on the same storage. A URL keeps its query, which may be what grants access."""
        if self.remote is None:
            return replace(self, path=change(self.path))
        path, url = (f"{start}{change(middle)}{end}" for start, middle, end in map(_split_url, (self.path, self.url)))
        return replace(self, path=path, url=url)

    def _ask_guard(self) -> None:
        if self.guard is not None:
            self.guard()

    @waits_for(_STORAGE)
    def _details(self) -> Mapping[str, Any] | None:
        """What fsspec's `info` gives, or None if nothing is here."""
        with _unless_absent():
            if self.remote is not None:
                return dict(self.remote.info(self.path))
            status = os.stat(self.path)
            kind = "file" if stat.S_ISREG(status.st_mode) else "other"
            return {"type": kind, "size": status.st_size, "mtime": status.st_mtime_ns}
        return None

    @waits_for(_STORAGE)
    def _entries(self) -> dict[str, Mapping[str, Any]]:
        """The details of all that a remote folder holds, by name."""
        with _unless_absent():
            listed = {details["name"].rstrip("/"): details for details in self.remote.ls(self.path, detail=True)}
            return {os.path.basename(path): details for path, details in listed.items() if path != self.path}
        return {}

    def _remove_remote(self) -> None:
        """Not rm(): it takes brackets in a name for a pattern, and on S3 it drops the errors."""
        if self.is_file():
            self._ask_guard()
            self.remote.rm_file(self.path)
            return
        for name in self.names():
            (self / name).remove()
        if self.exists():  # An object store has no folders to remove, but a console may have made an object for one.
            self._ask_guard()
            if "s3" in self.remote.protocol:
                self.remote.rm_file(f"{self.path}/")
            else:
                self.remote.rmdir(self.path)

    def _copy_remote(self, target: Self) -> None:
        """Not copy(), which takes brackets in a name for a pattern."""
        if self.is_file():
            target._ask_guard()
            self.remote.cp_file(self.path, target.path)
            return
        target.make_folder()
        for name in self.names():
            (self / name)._copy_remote(target / name)


def _split_url(text: str) -> tuple[str, str, str]:
    """The protocol, the host and path, and what follows them: an HTTP query, or the URL of an enclosing archive."""
    match = _HTTP_URL.fullmatch(text) or _URL.fullmatch(text)
    return ("", text, "") if match is None else (match[1], match[2], match[3])


def _stamp(details: Mapping[str, Any]) -> object:
    return tuple(str(details.get(key)) for key in ("size", "ETag", "etag", "mtime", "created"))


@contextmanager
def _unless_absent() -> Iterator[None]:
    """Suppress the errors by which a storage says that a path leads to nothing, and no others."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        # fsspec's HTTP client reports a refusal or a lost connection as a FileNotFoundError, with that as its cause.
        cause = error.__cause__
        is_lost = isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError | NotADirectoryError)
        if is_lost or getattr(cause, "status", None) not in (None, 404, 410):
            raise OSError(errno.EIO, str(cause)) from cause
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise


def _upload(remote: Any, path: str, chunks: Iterable[bytes | memoryview], guard: Callable[[], None]) -> None:
    """Upload in parts of one size, but for the last, as Cloudflare R2 and some other stores demand."""
    from fsspec.spec import AbstractBufferedFile

    size = chunks.size if isinstance(chunks, SizedChunks) else 0
    usual = getattr(remote, "default_block_size", remote.blocksize)
    part_size = max(usual, math.ceil(size / _MOST_PARTS / _MEBIBYTE) * _MEBIBYTE)
    file, written = remote.open(path, "wb", block_size=part_size), 0
    try:
        for chunk in chunks:
            rest = memoryview(chunk)
            while rest:  # fsspec sends all that it holds once that reaches the block size, so no write may cross it.
                room = part_size - written % part_size
                piece, rest = rest[:room], rest[room:]
                file.write(piece)
                written += len(piece)
        if written >= part_size:  # Much may have happened during a long upload, and only closing makes it visible.
            guard()
        file.close()
    except BaseException:
        with suppress(Exception):  # The first error is the one to report.
            if isinstance(file, AbstractBufferedFile):
                file.closed = True  # Or collecting it would commit what was written so far.
                file.discard()
            else:
                file.close()
                remote.rm_file(path)
        raise
