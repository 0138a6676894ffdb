"""Finds where a file's tokens start and what type they have, and refuses a file that plainly holds something else.

A format is recognised by the file's contents and not by its name: OLMo calls its bare arrays `.npy`.
"""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stretto.errors import DataError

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


def is_megatron_index(path: Path) -> bool:
    return path.suffix == ".idx" and path.is_file() and _bytes_at(path, 0, len(_MEGATRON_MAGIC)) == _MEGATRON_MAGIC


def inspect_file(path: Path, dtype: np.dtype[Any]) -> TokenFile:
    """`dtype` is used only if the file does not give its own type."""
    size, head = path.stat().st_size, _bytes_at(path, 0, _LLM_C_HEADER)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _numpy_file(path, size)
    if int.from_bytes(head[:4], "little") in _LLM_C_TYPES:
        return _llm_c_file(path, size, head)
    if path.suffix == ".bin" and is_megatron_index(index := path.with_suffix(".idx")):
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
    """Stretches of the file that start at a token's first byte, whatever its type."""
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
