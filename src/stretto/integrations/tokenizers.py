"""Tokenizers and processors: anything with `save_pretrained` that is no model."""

import tempfile
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, Protocol


class Tokenizer(Protocol):
    """A Hugging Face tokenizer or processor."""

    def save_pretrained(self, save_directory: str, /) -> object: ...


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    return saved_files(lambda folder: without_call_state(tokenizer).save_pretrained(str(folder)))


def without_call_state(tokenizer: Any) -> Any:
    """A fast tokenizer keeps the padding and truncation of its last call, and would save them. This copy has none."""
    backend = _backend(tokenizer)
    if backend is None or (backend.padding is None and backend.truncation is None):
        return tokenizer
    backend = _backend(tokenizer := deepcopy(tokenizer))
    backend.no_padding()
    backend.no_truncation()
    return tokenizer


def _backend(tokenizer: Any) -> Any:
    return getattr(getattr(tokenizer, "tokenizer", tokenizer), "backend_tokenizer", None)


def saved_files(save: Callable[[Path], object]) -> dict[str, bytes]:
    """What `save` writes into an empty folder, by path within it."""
    with tempfile.TemporaryDirectory(prefix="stretto-") as folder:
        save(Path(folder))
        return {name: Path(folder, name).read_bytes() for name in files_in(Path(folder))}


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
