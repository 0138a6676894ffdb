"""Downloads files that every process needs, once for each host."""

import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from stretto.parallel import Channel
from stretto.storage import Place

T = TypeVar("T")


class LocalFiles(NamedTuple):
    """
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
