"""Gives a run's folder one owner at a time.

A local folder is locked, and a second run is refused while the first lives. An object store has no locks, and can't
tell a live run from a dead one. There the newest run takes the folder over: it creates the next numbered claim in
`owner/`, and every run checks that its own claim is still the latest before it changes any file.
"""

import json
import re
import socket
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from stretto.checkpoint.lock import FolderLock, MovedError
from stretto.errors import ConfigError
from stretto.parallel import Channel
from stretto.storage import Place

_CLAIM = re.compile(r"[0-9]{9}\.json")

SettingsCheck = Callable[[Mapping[str, Any]], None]
"""Given the settings of the folder's latest owner, it raises if this run may not follow that one."""


@dataclass(frozen=True)
class _Claim:
    """A file in `owner/`. A folder that is deleted and begun again reuses the names, so the stamp is compared too."""

    name: str
    stamp: object


class FolderOwner:
    """This run's hold on its folder: a lock on a local one, or the latest claim on a remote one.

    Attributes:
        folder: The run's folder. A remote one refuses every change once another run has taken it over.
    """

    def __init__(self, folder: Place, channel: Channel) -> None:
        self.folder = folder if folder.remote is None else replace(folder, guard=self.confirm)
        self._channel, self._lock, self._claims = channel, FolderLock(folder), folder / "owner"
        self._claim: _Claim | None = None
        self._is_held = False
        self._why_lost: str | None = None

    @property
    def may_write(self) -> bool:
        """Inside `locked`, whether the folder is this run's to change. A remote one must be taken first."""
        return self.folder.remote is None or (self._is_held and self._claim is not None)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out of a local folder."""
        with ExitStack() as held:

            def lock() -> None:
                try:
                    self.folder.make_folder()
                    held.enter_context(self._lock.held())
                except OSError as error:
                    raise ConfigError(f"run_dir '{self.folder}' can't be written: {error}. Choose another.") from error

            self._channel.on_first(lock)
            try:
                yield
            finally:
                self._is_held = False

    def check_settings(self, check: SettingsCheck) -> None:
        """Compare this run with the latest owner of a remote folder, and change nothing."""
        if self.folder.remote is not None:
            with self._reaching():
                self._channel.on_first(lambda: self._check(self._latest(), check))

    def latest_settings(self) -> Mapping[str, Any]:
        """Those of the latest owner of a remote folder. They are empty if there has been none."""
        if self.folder.remote is None:
            return {}
        with self._reaching():
            return self._settings(self._latest())

    def take(self, settings: Mapping[str, Any], check: SettingsCheck) -> None:
        """Take a remote folder over, until `locked` ends. Every process calls it."""
        if self.folder.remote is not None:
            with self._reaching():
                self._claim = self._channel.on_first(lambda: self._new_claim(settings, check))
            self._is_held, self._why_lost = True, None

    def keep(self) -> None:
        """Go on under the last claim, as after a rollback. A new one would take the folder back from a successor."""
        self._is_held = True
        with self._reaching():
            self._channel.on_first(self.confirm)

    def confirm(self) -> None:
        """Raise unless the folder is still this run's. Any thread may call it."""
        if self._is_held and self._claim is not None and (latest := self._latest()) != self._claim:
            what = "was moved or deleted" if latest is None else "was taken over by another run"
            self._why_lost = (
                f"run_dir '{self.folder}' {what} while this one was training, so this one stops and writes nothing "
                "more. That is expected of a job that was requeued. Otherwise give each run a run_dir of its own."
            )
        self.confirm_cheaply()

    def confirm_cheaply(self) -> None:
        """Like `confirm`, but with no request to a remote store. It goes by the answer to the last request."""
        if self._is_held and self._why_lost is not None:
            raise MovedError(self._why_lost)
        self._lock.confirm()

    def _new_claim(self, settings: Mapping[str, Any], check: SettingsCheck) -> _Claim:
        started = datetime.now(UTC).isoformat(timespec="seconds")
        record = {"id": uuid.uuid4().hex, "host": socket.gethostname(), "time": started, "settings": settings}
        self._claims.make_folder()
        while True:  # Each further round means that another run has just made a claim.
            latest = self._latest()
            self._check(latest, check)
            name = f"{1 if latest is None else int(latest.name.removesuffix('.json')) + 1:09d}.json"
            if (self._claims / name).create_exclusively(json.dumps(record, indent=2).encode() + b"\n"):
                break
        stamps = self._stamps()
        for earlier in stamps:
            if earlier < name:
                (self._claims / earlier).remove()
        return _Claim(name, stamps.get(name))

    def _check(self, claim: _Claim | None, check: SettingsCheck) -> None:
        if settings := self._settings(claim):
            check(settings)

    def _settings(self, claim: _Claim | None) -> Mapping[str, Any]:
        if claim is None:
            return {}
        try:
            record = json.loads((self._claims / claim.name).read())
        except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError):  # Superseded just now, or damaged.
            return {}
        return record["settings"] if isinstance(record, dict) and isinstance(record.get("settings"), dict) else {}

    def _latest(self) -> _Claim | None:
        stamps = self._stamps()
        return _Claim(name := max(stamps), stamps[name]) if stamps else None

    def _stamps(self) -> dict[str, object]:
        return {name: stamp for name, stamp in self._claims.stamps().items() if _CLAIM.fullmatch(name)}

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        with self.folder.explaining(f"The owner of run_dir '{self.folder}' can't be read or recorded"):
            yield
