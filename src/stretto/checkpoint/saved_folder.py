"""Replaces the files that Stretto saved in a folder earlier, and leaves the user's files there alone.

A folder of several files has a record, which gives the SHA-256 of each small one. A file that has changed since is the
user's. A folder with no record is known by the names that the libraries give their files.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from stretto.errors import CheckpointError, warn
from stretto.integrations.adapter import files_in, write_files
from stretto.integrations.peft import is_blank_card
from stretto.storage import SET_ASIDE, Place

RECORD = ".stretto-files.json"

_Record = dict[str, str | None]
_CARD = "README.md"
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_WEIGHTS = re.compile(
    r"(model|adapter_model|diffusion_pytorch_model|pytorch_lora_weights)(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)
_CONFIG_MARKS = {
    "config.json": (b'"transformers_version"', b'"_diffusers_version"'),
    "generation_config.json": (b'"transformers_version"',),
    "adapter_config.json": (b'"peft_type"',),
}


@contextmanager
def replacing(folder: Place) -> Iterator[Path]:
    """An empty local folder. If the block ends well, its files take the place of the earlier export in `folder`."""
    with folder.drafted() as draft:
        yield draft
        recorded, recognised = _read_record(folder), _recognised(folder)
        earlier = recognised
        if recorded is not None:
            earlier = {name for name in recorded if _is_as_saved(folder, recorded, name)}
        for name in sorted({*files_in(draft), *recognised} - earlier):
            _make_way(folder, name, draft / name)
        record = {name: _digest_if_small(draft / name) for name in files_in(draft)}
        # Weights alone are known by their name.
        needs_record = record.keys() != {"model.safetensors"}
        if needs_record or earlier - record.keys():  # An export that is cut short leaves no file unaccounted for.
            _write_record(folder, dict.fromkeys([*earlier, *record]))
    _remove(folder, earlier - record.keys())
    if needs_record:
        _write_record(folder, record)
    else:
        (folder / RECORD).remove()


def store_files(folder: Place, files: Mapping[str, bytes]) -> None:
    """Make these the files that `stored_files` gives. Nothing is written if they already are."""
    record: _Record = {name: _digest(data) for name, data in files.items()}
    earlier = _read_record(folder) or {}
    if record == earlier and all(_is_as_saved(folder, earlier, name) for name in record):
        return
    with folder.drafted() as draft:
        write_files(files, draft)
        for name in sorted(files.keys() - earlier.keys()):
            _make_way(folder, name, draft / name)
    _write_record(folder, record)
    _remove(folder, earlier.keys() - record.keys())


def stored_files(folder: Place) -> dict[str, bytes]:
    """What `store_files` was last given for this folder. Nothing, if it never was called."""
    files = {}
    for name, digest in (_read_record(folder) or {}).items():
        if (data := _read(folder / name)) is None or _digest(data) != digest:
            raise CheckpointError(
                f"'{folder / name}' is missing, or is not as the run stored it. Restore it, or call fit() in your "
                "script again, which stores it anew."
            )
        files[name] = data
    return files


def _make_way(folder: Place, name: str, new: Path) -> None:
    """Deal with a file of the user's that has the name of a `new` one, or that a loader would take for the model."""
    if not (folder / name).is_file():
        return
    is_small = new.is_file() and new.suffix != ".safetensors"
    if new.is_file() and (name == _CARD or (is_small and _read(folder / name) == new.read_bytes())):
        new.unlink()
    elif name != _CARD:
        aside = (folder / name).move_into(folder / SET_ASIDE)
        message = f"'{folder / name}' was in the way, and Stretto had not written it. It was moved to '{aside}'."
        warn(message, RuntimeWarning)


def _recognised(folder: Place) -> set[str]:
    """The files of a model that was saved there with no record."""
    names = set(folder.names())
    found = set(filter(_WEIGHTS.fullmatch, names))
    for name in names & _CONFIG_MARKS.keys() if found else ():
        if any(mark in (_read(folder / name) or b"") for mark in _CONFIG_MARKS[name]):
            found.add(name)
    card = _read(folder / _CARD) or b""
    if b"library_name: peft" in card and RECORD not in names:
        # PEFT puts each further adapter in a folder. One with more files than these is an export of its own.
        adapters = [name for name in names - found if tuple((folder / name).names()) == _ADAPTER]
        found |= {f"{name}/{file}" for name in adapters for file in _ADAPTER}
        if found and is_blank_card(card.decode(errors="replace")):
            found.add(_CARD)
    return found


def _is_as_saved(folder: Place, record: _Record, name: str) -> bool:
    return record[name] is None or ((data := _read(folder / name)) is not None and _digest(data) == record[name])


def _remove(folder: Place, names: Iterable[str]) -> None:
    for name in sorted(names):
        if (folder / name).is_file():
            (folder / name).remove()
        for parent in PurePosixPath(name).parents[:-1]:
            if not (folder / str(parent)).names():
                (folder / str(parent)).remove()


def _read_record(folder: Place) -> _Record | None:
    if (data := _read(folder / RECORD)) is None:
        return None
    with suppress(KeyError, TypeError, ValueError):
        record = dict(json.loads(data)["files"])
        if all({"", ".", ".."}.isdisjoint(re.split(r"[/\\]", name)) for name in record):
            return record
    raise CheckpointError(f"'{folder / RECORD}' is damaged, so the files that Stretto wrote are unknown. Delete it.")


def _write_record(folder: Place, record: _Record) -> None:
    (folder / RECORD).replace(json.dumps({"files": record}, indent=2, sort_keys=True).encode())


def _read(file: Place) -> bytes | None:
    return file.read() if file.is_file() else None


def _digest_if_small(file: Path) -> str | None:
    return None if file.suffix == ".safetensors" else _digest(file.read_bytes())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
