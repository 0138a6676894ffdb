"""The manifest: a checkpoint's format version, its files and their checksums. It is read as untrusted input."""

import hashlib
import json
import math
import re
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from stretto.errors import CheckpointError
from stretto.storage import Place

FORMAT = 2
MANIFEST = "manifest.json"
STATE = "state.json"
MILESTONE = "milestone.json"
"""A checkpoint that lists this file is never pruned."""

_LARGEST = 8 * 2**20  # Room for about 60,000 files.
_FILE_NAME = re.compile(r"[a-z_]{1,64}(-[0-9]{1,12})?\.(json|safetensors)")
_FROZEN_NAME = re.compile(r"frozen-[0-9a-f]{32}\.safetensors")
_SHA256 = re.compile(r"[0-9a-f]{64}")


class DamagedError(CheckpointError):
    """The checkpoint is not what was written, as opposed to being out of reach just now."""


def new_frozen_name() -> str:
    """A random name for a file of frozen parameters, so that no earlier checkpoint can list the same name."""
    return f"frozen-{uuid.uuid4().hex}.safetensors"


def is_frozen(name: str) -> bool:
    """Whether this is a file of frozen parameters, which checkpoints share."""
    return _FROZEN_NAME.fullmatch(name) is not None


def folder_of(name: str, checkpoint: Place) -> Place:
    """The folder that holds one of a checkpoint's files."""
    return checkpoint.parent if is_frozen(name) else checkpoint


@dataclass(frozen=True)
class Manifest:
    """The contents of a checkpoint's `manifest.json`, which is written last.

    Attributes:
        batch: The steps completed.
        processes: How many processes wrote the checkpoint.
        metrics: The finite results of an evaluation of these very weights, if there was one.
        files: By name, each file's `bytes` and `sha256`.
    """

    batch: int
    processes: int
    metrics: Mapping[str, float]
    files: Mapping[str, Mapping[str, Any]]

    def to_bytes(self) -> bytes:
        content = {"format": FORMAT, **asdict(self)}
        return json.dumps(content | {"checksum": _checksum(content)}, indent=1, allow_nan=False).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, source: object) -> Self:
        try:
            content = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise DamagedError(f"its manifest is not JSON ({error})") from None
        if not isinstance(content, dict) or type(content.get("format")) is not int or content["format"] < 1:
            raise DamagedError("its manifest has no format version")
        claimed = content.pop("checksum", None)
        if content["format"] > FORMAT and not _has_flipped_version(content, claimed):
            raise CheckpointError(
                f"'{source}' has checkpoint format {content['format']}, and this Stretto reads formats up to {FORMAT}. "
                "Upgrade Stretto to a newer release."
            )
        if problem := _malformed(content):
            raise DamagedError(f"its manifest {problem}")
        if claimed != _checksum(content):
            raise DamagedError("its manifest fails its own checksum")
        return cls(content["batch"], content["processes"], content["metrics"], content["files"])

    @classmethod
    def read(cls, folder: Place) -> Self:
        file = folder / MANIFEST
        if not file.is_file():
            raise DamagedError(f"it has no {MANIFEST}")
        if (size := file.size()) > _LARGEST:
            raise DamagedError(f"its manifest has {size:,} bytes, and the limit is {_LARGEST:,}")
        return cls.from_bytes(file.read(), folder)

    def verify(self, local: Path, names: Iterable[str]) -> None:
        """Check these files, in a local copy of the folder that holds them."""
        for name in names:
            path, expected = local / name, self.files[name]
            if Place(str(path)).is_link() and not path.resolve().is_relative_to(local.resolve()):
                raise DamagedError(f"{name} is a link that points outside its folder")
            if not Place(str(path)).is_file():
                where = " from beside its folder, where it holds the frozen parameters" * is_frozen(name)
                raise DamagedError(f"{name} is missing{where}")
            if (size := path.stat().st_size) != expected["bytes"]:
                raise DamagedError(f"{name} has {size:,} bytes instead of {expected['bytes']:,}")
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != expected["sha256"]:
                    raise DamagedError(f"{name} fails its checksum")


def read_settings(checkpoint: Place) -> dict[str, Any]:
    """The settings that a checkpoint was saved with. One process can call it, and it fetches no tensors."""
    manifest = Manifest.read(checkpoint)
    with checkpoint.fetched([STATE]) as local:
        manifest.verify(local, [STATE])
        try:
            return dict(json.loads((local / STATE).read_bytes())["training"]["settings"])
        except (LookupError, RecursionError, TypeError, ValueError):
            raise DamagedError(f"{STATE} holds no settings") from None


def _checksum(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _has_flipped_version(content: Mapping[str, Any], claimed: object) -> bool:
    """Whether this is a manifest of a known format, which one flipped bit has made look newer."""
    near = [known for known in range(1, FORMAT + 1) if (known ^ content["format"]).bit_count() == 1]
    return not _malformed(content) and any(claimed == _checksum({**content, "format": known}) for known in near)


def _malformed(content: Mapping[str, Any]) -> str | None:
    if content.keys() != {"format", "batch", "processes", "metrics", "files"}:
        return "lacks a field, or has an unknown one"
    if not (_is_count(content["batch"]) and _is_count(content["processes"])):
        return "has a count that is no whole number"
    metrics, files = content["metrics"], content["files"]
    if not isinstance(metrics, dict) or not all(map(_is_number, metrics.values())):
        return "has a metric that is no number"
    if not isinstance(files, dict) or STATE not in files:
        return f"lists no {STATE}"
    for name, entry in files.items():
        if not (_FILE_NAME.fullmatch(name) or is_frozen(name)):
            return f"lists {name[:80]!r}, which points outside its folder or is no checkpoint file"
        if not isinstance(entry, dict) or entry.keys() != {"bytes", "sha256"}:
            return f"has no size and checksum for {name}"
        if not (_is_count(entry["bytes"]) and isinstance(entry["sha256"], str) and _SHA256.fullmatch(entry["sha256"])):
            return f"has a malformed size or checksum for {name}"
    if not content["processes"] or any(f"process-{rank:05d}.json" not in files for rank in range(content["processes"])):
        return "doesn't list a file for each process"
    return None


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0
