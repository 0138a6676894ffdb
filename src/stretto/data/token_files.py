"""`TokenFiles`: files of token ids, read as rows of one length.

A format is recognised by the file's contents and not by its name, because OLMo calls its bare arrays `.npy`. The files
are read and not mapped into memory, because touching the map of a file that has shrunk kills the process.
"""

import glob
import os
import re
import struct
import sys
import threading
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, finalize

import numpy as np
import torch
from torch.utils.data import Dataset

from stretto.arguments import count, flag
from stretto.errors import ConfigError, DataError
from stretto.redaction import redact_text

UNFINISHED = "SHARDS-UNFINISHED"
"""`stretto tokenize` keeps a file of this name beside its shards until they are all in place."""

_LLM_C_HEADER = 1024  # 256 int32s, which begin with a magic number, a version and the number of tokens.
_LLM_C_TYPES = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # For GPT-2 and Llama 3.

_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # The magic, version, type code, and numbers of sequences and documents.
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive, as np.savez and torch.save write",
    rb"\x1f\x8b\x08[\x00-\x1f]": "compressed with gzip",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"\xfd7zXZ\x00": "compressed with xz",
    rb"BZh[1-9]1AY&SY": "compressed with bzip2",
    rb"\x04\x22\x4d\x18": "compressed with lz4",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive",
    rb".{257}ustar": "a tar archive",
    rb"PAR1\x15": "a Parquet file",
    rb"ARROW1|\xff{4}..\x00\x00\x10\x00{5}\x0a\x00": "an Arrow file",
    rb"\x89HDF\r\n": "an HDF5 file",
    rb'.{4}\x00{4}\{".*"dtype"': "a safetensors file",
    rb"\x80[\x04\x05]\x95.{3}\x00{5}": "a pickle",
    rb"LITPKDS": "a LitGPT packed dataset",
    re.escape(struct.pack("<ii", 20240522, 1)): "an llm.c file of multiple-choice questions",
}

_WINDOW = 2048  # The bytes that are sampled at each of a bare file's start, middle and end.
_EVIDENCE = 32  # So many unlikely ids are no accident.
_BEYOND_ANY_VOCABULARY = 2**24
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_IF_TOKENS = "If it does hold {} tokens, write it with np.save, which records the type."


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class TokenFile:
    """A file of `size` bytes, in which `tokens` ids of one type start at the byte `offset`."""

    path: Path
    dtype: np.dtype[Any]
    offset: int
    tokens: int
    size: int


_MOST_OPEN = 128

if sys.platform == "win32":  # It has no pread, but no forks to share a file's position with either.
    _OPEN_FLAGS, _seeking = os.O_RDONLY | os.O_BINARY, threading.Lock()

    def _pread(descriptor: int, size: int, start: int) -> bytes:
        with _seeking:
            os.lseek(descriptor, start, os.SEEK_SET)
            return os.read(descriptor, size)
else:
    _OPEN_FLAGS, _pread = os.O_RDONLY, os.pread


class TokenFiles(Dataset[Any]):
    """A dataset that reads files of token ids as rows of one length, for pretraining.

    A file may be a flat NumPy array, an llm.c shard, a Megatron `.bin` with its `.idx` beside it, or raw tokens with no
    header, as `array.tofile` and OLMo write them. A file that clearly holds something else is a `DataError`.

    A row never spans two files. The tokens at the end of a file that don't fill a row are left out.

    Args:
        paths: One path, or a list of paths in order. A pattern such as `"shards/*.bin"` stands for its matches, in
            sorted order.
        length: The number of tokens in a row.
        dtype: The integer type of the tokens in files that have no header. The other formats record their own type.
        pairs: Whether a row is a pair `(inputs, targets)`, with the targets shifted by one token. With False it is a
            dict with equal `input_ids` and `labels`, for a Hugging Face model, which shifts them itself.
    """

    def __init__(
        self,
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        length: int,
        dtype: Any = "uint16",
        pairs: bool = True,
    ) -> None:
        self.length, self.pairs = count(length, "TokenFiles' length"), flag(pairs, "TokenFiles' pairs")
        self._files = [_inspect_file(path, _integer_type(dtype)) for path in _without_indexes(_found(paths))]
        rows = (max(file.tokens - pairs, 0) // self.length for file in self._files)
        self._firsts = [0, *accumulate(rows)]
        if not len(self):
            raise DataError(
                f"TokenFiles needs {self.length + pairs} tokens for a row, but its longest file has "
                f"{max(file.tokens for file in self._files)}. Use a smaller length, or join the files."
            )

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Any:
        return self._samples([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not TokenFiles.__getitem__:  # A subclass's own must not be bypassed.
            return [self[index] for index in indices]
        return self._samples(indices)

    def _samples(self, indices: Sequence[int]) -> list[Any]:
        inputs, targets = self._inputs_and_targets(indices)
        both = zip(inputs.unbind(), targets.unbind(), strict=True)
        return list(both) if self.pairs else [{"input_ids": ids, "labels": labels} for ids, labels in both]

    def _inputs_and_targets(self, indices: Sequence[int]) -> list[torch.Tensor]:
        """The two tensors share no memory, so a transform that changes the inputs in place leaves the targets alone."""
        tokens = self._read(self._starts(indices))
        parts = tokens[:, : self.length], tokens[:, -self.length :]
        return [torch.from_numpy(part.astype(np.int64)) for part in parts]

    def _starts(self, indices: Sequence[int]) -> list[tuple[TokenFile, int]]:
        """Each row's file, and the place of its first token there."""
        rows, firsts, starts = range(len(self)), self._firsts, []
        for index in indices:
            number = bisect_right(firsts, row := rows[index]) - 1
            starts.append((self._files[number], (row - firsts[number]) * self.length))
        return starts

    def _read(self, starts: Sequence[tuple[TokenFile, int]]) -> np.ndarray[Any, Any]:
        width = self.length + self.pairs
        rows = [_read_bytes(file, start, width) for file, start in starts]
        dtypes = [file.dtype for file, _ in starts]
        if len(set(dtypes)) == 1:
            return np.frombuffer(b"".join(rows), dtypes[0]).reshape(-1, width)
        return np.array(list(map(np.frombuffer, rows, dtypes)), np.int64).reshape(-1, width)


def read_batch(files: TokenFiles, indices: Sequence[int]) -> Any:
    """What `default_collate` would make of these rows, without taking them apart and stacking them again."""
    inputs, targets = files._inputs_and_targets(indices)
    return [inputs, targets] if files.pairs else {"input_ids": inputs, "labels": targets}


def locate_token(files: TokenFiles, index: int, token: int) -> str | None:
    """The file and the place at which row `index` holds `token`, in words. None if it does not hold it."""
    ((file, start),) = starts = files._starts([index])
    places = np.flatnonzero(files._read(starts) == token)
    return f"token {start + places[0]} of '{file.path}' (read as {file.dtype})" if len(places) else None


class _OpenFile:
    """A descriptor that is closed when the last reference goes, so never while another thread reads from it."""

    def __init__(self, file: TokenFile) -> None:
        try:
            self.descriptor = os.open(file.path, _OPEN_FLAGS)
        except FileNotFoundError:
            raise DataError(f"'{file.path}' was moved or deleted after TokenFiles was made. Put it back.") from None
        finalize(self, os.close, self.descriptor).atexit = False
        if os.fstat(self.descriptor).st_size != file.size:
            raise self.resized(file)

    def resized(self, file: TokenFile) -> DataError:
        return DataError(
            f"'{file.path}' had {file.size} bytes when TokenFiles was made, and now has "
            f"{os.fstat(self.descriptor).st_size}. Finish writing the files before training on them."
        )


_open_files: WeakKeyDictionary[TokenFile, _OpenFile] = WeakKeyDictionary()
"""Shared by all the datasets of a process, because the limit on descriptors is the process's too."""


def _read_bytes(file: TokenFile, start: int, tokens: int) -> bytes:
    if (opened := _open_files.get(file)) is None:
        if len(_open_files) >= _MOST_OPEN:
            _open_files.clear()
        opened = _open_files[file] = _OpenFile(file)
    itemsize = file.dtype.itemsize
    data = _pread(opened.descriptor, tokens * itemsize, file.offset + start * itemsize)
    if len(data) < tokens * itemsize:
        _open_files.pop(file, None)  # A retry then finds the file that has been put in its place.
        raise opened.resized(file)
    return data


def _found(paths: Any) -> list[Path]:
    given = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not given or not all(isinstance(path, str | os.PathLike) for path in given):
        shown = redact_text(repr(given))[:80]  # A URL that had been cut short would not be recognised.
        raise ConfigError(f"TokenFiles takes a path, a pattern or a list of them, but got {shown}.")
    found = []
    # A set or a folder's listing may come in another order in another process.
    for path in map(os.path.expanduser, given if isinstance(paths, Sequence) else sorted(given, key=str)):
        matches = [path] if Path(path).exists() else sorted(glob.glob(path, recursive=True))
        if not matches and _is_megatron_index(Path(f"{path}.idx")):  # Megatron names a dataset by this prefix.
            matches = [f"{path}.idx"]
        if not matches or not all(Path(match).is_file() for match in matches):
            problem = "names a folder" if matches else "matches no local file"
            raise ConfigError(f"TokenFiles' path '{path}' {problem}. Give files, or a pattern such as 'shards/*.bin'.")
        found += [Path(match).absolute() for match in matches]
    for folder in dict.fromkeys(path.parent for path in found):
        if (folder / UNFINISHED).exists():
            raise DataError(
                f"'{folder}' holds only a part of its shards, because `stretto tokenize` is still running or was "
                "stopped. Wait for it to finish, or delete the folder and run it again."
            )
    return found


def _without_indexes(paths: list[Path]) -> list[Path]:
    """A Megatron index stands for its `.bin`, unless that is listed too."""
    listed, kept = set(paths), []
    for path in paths:
        if not _is_megatron_index(path):
            kept.append(path)
        elif not (tokens := path.with_suffix(".bin")).is_file():
            raise DataError(f"'{path}' is a Megatron index, which holds no tokens. Put '{tokens.name}' beside it.")
        elif tokens not in listed:
            kept.append(tokens)
    return kept


def _integer_type(dtype: Any) -> np.dtype[Any]:
    try:
        found: np.dtype[Any] = np.dtype(str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype)
    except TypeError:
        found = np.dtype(object)
    if found.kind not in "iu":
        raise ConfigError(f'TokenFiles\' dtype must be an integer type, such as "uint16" or "uint32", not {dtype!r}.')
    return found


def _is_megatron_index(path: Path) -> bool:
    return path.suffix == ".idx" and path.is_file() and _bytes_at(path, 0, len(_MEGATRON_MAGIC)) == _MEGATRON_MAGIC


def _inspect_file(path: Path, dtype: np.dtype[Any]) -> TokenFile:
    """Find where the file's tokens start and what type they have. `dtype` is for a file that doesn't give its type."""
    size, head = path.stat().st_size, _bytes_at(path, 0, _LLM_C_HEADER)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _numpy_file(path, size)
    if int.from_bytes(head[:4], "little") in _LLM_C_TYPES:
        return _llm_c_file(path, size, head)
    if path.suffix == ".bin" and _is_megatron_index(index := path.with_suffix(".idx")):
        return _megatron_file(path, size, index)
    for signature, description in _OTHER_FORMATS.items():
        if re.match(signature, head, re.DOTALL):
            raise DataError(
                f"'{path}' is {description}, so it can't be read as tokens. Extract the tokens and write them with "
                "np.save, or leave this file out of TokenFiles' paths."
            )
    return _bare_file(path, size, dtype)


def _numpy_file(path: Path, size: int) -> TokenFile:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise DataError(f"'{path}' is a damaged NumPy file ({error}). Write it again with np.save.") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise DataError(f"'{path}' holds {array.dtype} of shape {array.shape}. Save a flat array of integer token ids.")
    return TokenFile(path, array.dtype, array.offset, len(array), size)


def _llm_c_file(path: Path, size: int, head: bytes) -> TokenFile:
    if size < _LLM_C_HEADER:
        raise DataError(f"'{path}' ends inside its llm.c header. Write or download it again.")
    magic, version, tokens = struct.unpack_from("<iii", head)
    known_version, dtype = _LLM_C_TYPES[magic]
    if version != known_version:
        raise DataError(
            f"'{path}' has an llm.c header of version {version}, but TokenFiles reads only version {known_version}. "
            "Write the tokens with np.save."
        )
    return _complete(TokenFile(path, np.dtype(dtype), _LLM_C_HEADER, tokens, size), "its llm.c header")


def _megatron_file(path: Path, size: int, index: Path) -> TokenFile:
    """The header is followed by each sequence's length, as int32, and then by its first byte, as int64."""
    try:
        _, version, code, sequences, _ = _MEGATRON_HEADER.unpack(_bytes_at(index, 0, _MEGATRON_HEADER.size))
        if version != 1 or code not in _MEGATRON_TYPES:
            raise DataError(
                f"'{index}' is a Megatron index of version {version} with the type code {code}, but TokenFiles reads "
                "only version 1 with integer tokens. Write the tokens with np.save."
            )
        last_length = last_start = 0
        if sequences:
            (last_length,) = struct.unpack("<i", _bytes_at(index, _MEGATRON_HEADER.size + 4 * sequences - 4, 4))
            (last_start,) = struct.unpack("<q", _bytes_at(index, _MEGATRON_HEADER.size + 12 * sequences - 8, 8))
    except struct.error:
        raise DataError(f"The Megatron index '{index}' is cut short. Write or download it again.") from None
    dtype = np.dtype(_MEGATRON_TYPES[code])
    return _complete(TokenFile(path, dtype, 0, last_start // dtype.itemsize + last_length, size), f"'{index.name}'")


def _complete(file: TokenFile, record: str) -> TokenFile:
    if (expected := file.offset + file.tokens * file.dtype.itemsize) != file.size:
        raise DataError(
            f"'{file.path}' has {file.size} bytes, but {record} describes {file.tokens} {file.dtype} tokens, which "
            f"would make {expected} bytes. Write or download it again."
        )
    return file


def _bare_file(path: Path, size: int, dtype: np.dtype[Any]) -> TokenFile:
    sample = _sample(path, size)
    if dtype.itemsize > 1 and _is_text(sample):
        raise DataError(
            f"'{path}' holds text, not {dtype} tokens. Tokenize it first, leave it out of TokenFiles' paths, or pass "
            'dtype="uint8" to train on its bytes.'
        )
    if path.suffix == ".idx" and path.with_suffix(".bin").is_file():
        raise DataError(f"'{path}' is an index of a kind that TokenFiles doesn't read. Give only the .bin files.")
    if size % dtype.itemsize:
        raise DataError(
            f"'{path}' has {size} bytes, which is no whole number of {dtype} tokens. Pass the dtype that it was "
            "written with, or write it again if it was cut short."
        )
    if wider := _wider_type(sample, dtype):
        raise DataError(
            f"'{path}' was written with a wider type than {dtype}: read as {dtype}, every second token is zero or "
            f'nearly so. Pass dtype="{wider}" to TokenFiles. {_IF_TOKENS.format(dtype)}'
        )
    ids = np.frombuffer(sample, dtype)
    # A file may mark padding with one or two such values, but not with many.
    if len(unlikely := np.unique(ids[(ids < 0) | (ids >= _BEYOND_ANY_VOCABULARY)])) >= _EVIDENCE:
        raise DataError(
            f"Read as {dtype}, '{path}' has ids that no vocabulary has, such as {unlikely[0]}. Pass the dtype that it "
            f'was written with, such as dtype="uint16". {_IF_TOKENS.format(dtype)}'
        )
    return TokenFile(path, dtype, 0, size // dtype.itemsize, size)


def _sample(path: Path, size: int) -> bytes:
    """Bytes from the file's start, middle and end. Each window starts on a token, whatever the tokens' type."""
    if size <= 3 * _WINDOW:
        return _bytes_at(path, 0, size)
    return b"".join(_bytes_at(path, start // 8 * 8, _WINDOW) for start in (0, size // 2, size - _WINDOW))


def _is_text(sample: bytes) -> bool:
    """A few ids that lie close together can spell text too, but then they share their upper byte."""
    enough = 32 if sample.isascii() else 512
    return len(sample) >= enough and not _CONTROL_BYTE.search(sample) and len(set(sample[1::2])) > 1


def _wider_type(sample: bytes, dtype: np.dtype[Any]) -> str | None:
    """A bare file doesn't record its type, but the upper halves of wider tokens are zero or nearly so."""
    for name, width in {"int64": 8, "uint32": 4, "uint16": 2}.items():
        if width > dtype.itemsize and len(sample) >= width:
            lower, upper = np.frombuffer(sample, f"<u{width // 2}", len(sample) // width * 2).reshape(-1, 2).T
            if (highest := int(upper.max())) < 32 and np.count_nonzero(lower > 8 * highest) >= _EVIDENCE:
                return name
    return None


def _bytes_at(path: Path, start: int, count: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(count)
