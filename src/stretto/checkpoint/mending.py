"""Writes a damaged file of frozen parameters again, where the script's own base gives the very same bytes."""

import hashlib
from collections.abc import Callable, Iterable

from stretto.checkpoint.host_memory import HostMemory
from stretto.checkpoint.manifest import DamagedError, Manifest, is_frozen
from stretto.checkpoint.staging import Staged
from stretto.checkpoint.store import CheckpointStore
from stretto.errors import warn
from stretto.parallel import Channel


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
