"""Turns logged images and tables into files under `media/`. The log's lines name them, so they rewind with it."""

import hashlib
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stretto.errors import warn
from stretto.reporting.history import MEDIA, MEDIA_FILE, media_of, recorded_lines
from stretto.state.media import MOST_IMAGES, Media
from stretto.storage import Place

_GAP, _GAP_SHADE = 2, 128
_SUFFIXES = {"images": "png", "table": "json"}


class MediaFiles:
    """Every process makes the same entries for the log, and the one that `writes` makes the files."""

    def __init__(self, run_dir: Place | None, writes: bool) -> None:
        self._run_dir, self._writes = run_dir, writes
        self._unwritten: dict[str, tuple[Place, bytes]] = {}

    def add(self, shares: Sequence[Sequence[Media]]) -> list[dict[str, Any]]:
        """Take what each process has logged, for `flush` to write. Returns the entries for the next line of the log."""
        return [self._entry(media) for media in _joined(shares)]

    def flush(self) -> None:
        """Write the new files. One that can't be written is kept for the next call."""
        for file, (place, data) in list(self._unwritten.items()):
            with place.explaining(f"'{place}' can't be written", "Mend that, and run again to resume."):
                place.parent.make_folder()
                place.replace(data)
            del self._unwritten[file]

    def discard_unwritten(self) -> None:
        self._unwritten.clear()

    def rewind(self, step: int, waiting: Iterable[Mapping[str, Any]], flush_log: Callable[[], None]) -> None:
        """Remove the files from `step` on that neither the log nor the entries `waiting` for its next line name."""
        if self._run_dir is None:
            return
        with self._run_dir.explaining(f"'{self._run_dir / MEDIA}' can't be tidied"):
            late = {file for file, taken_at in media_files(self._run_dir) if taken_at >= step}
            late -= {entry["file"] for entry in waiting}
            if not late:
                return
            flush_log()  # Remote storage still has the lines that were taken back.
            for line in filter(None, recorded_lines(self._run_dir)):
                late -= {entry["file"] for entry in media_of(line)}
            for file in late:
                (self._run_dir / file).remove()

    def _entry(self, media: Media) -> dict[str, Any]:
        name, kind, step, items = media
        if kind == "images" and len(items) > MOST_IMAGES:
            items = items[:MOST_IMAGES]
            if self._writes:
                message = f"Only the first {MOST_IMAGES} images of a step are kept as {name!r}. Log fewer."
                warn(message, RuntimeWarning)
        entry = {"name": name, "kind": kind, "step": step, "count": len(items)}
        data = (_png(_grid(items)) if kind == "images" else _json(items)) if self._writes else None
        if self._run_dir is None:
            return entry | {"data": data}  # For the trackers, which have no file to read.
        folder = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:80]
        file = f"{MEDIA}/{folder}/{step:012}-{_digest(media)[:12]}.{_SUFFIXES[kind]}"
        if data is not None:
            self._unwritten[file] = self._run_dir / file, data
        return entry | {"file": file}


def media_files(run_dir: Place) -> Iterator[tuple[str, int]]:
    """The path from `run_dir` and the step of each file that a run wrote. The user's own are not among them."""
    for folder in (run_dir / MEDIA).names():
        for name in (run_dir / MEDIA / folder).names():
            if match := MEDIA_FILE.fullmatch(f"{MEDIA}/{folder}/{name}"):
                yield match[0], int(match["step"])


def _joined(shares: Sequence[Sequence[Media]]) -> list[Media]:
    """Joins what the processes logged under each name and step. Exact duplicates from other processes are dropped."""
    joined: dict[tuple[int, str], dict[str, Media]] = {}
    for share in shares:
        for media in _concatenated(share):
            joined.setdefault((media.step, media.name), {}).setdefault(_digest(media), media)
    return _concatenated(media for key in sorted(joined) for media in joined[key].values())


def _concatenated(logged: Iterable[Media]) -> list[Media]:
    found: dict[tuple[str, str, int], Media] = {}
    for media in logged:
        found.setdefault(media[:3], media._replace(items=[])).items.extend(media.items)
    return list(found.values())


def _digest(media: Media) -> str:
    digest = hashlib.sha256(ascii(media.name).encode())
    for item in media.items:
        digest.update(repr(item.shape).encode() + item.tobytes() if media.kind == "images" else ascii(item).encode())
    return digest.hexdigest()


def _json(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """A row to a line. Half a surrogate pair, which UTF-8 can't hold, becomes its escape in JSON."""
    lines = ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    return f"[\n{lines}\n]\n".encode(errors="backslashreplace")


def _grid(images: Sequence[np.ndarray]) -> np.ndarray:
    """Tiles the images row by row, in cells as large as the largest image. Up to eight images make a single row."""
    height, width, channels = (max(sizes) for sizes in zip(*(image.shape for image in images), strict=True))
    columns = max(min(len(images), 8), math.ceil(math.sqrt(len(images))))
    rows = math.ceil(len(images) / columns)
    grid = np.full((rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, channels), _GAP_SHADE, np.uint8)
    grid[..., 3:] = 255
    for index, image in enumerate(images):
        top, left = index // columns * (height + _GAP), index % columns * (width + _GAP)
        grid[top : top + image.shape[0], left : left + image.shape[1], : max(image.shape[2], 3)] = image
    return grid


def _png(pixels: np.ndarray) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")
    return file.getvalue()
