"""Tokenizes documents into shards for `TokenFiles`, a batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from stretto.errors import ConfigError, DataError, listed
from stretto.text import row_files

_PIECE = 2**15  # A longer document is tokenized in pieces of about this many characters.
_CONTEXT = 256  # The characters on each side of a cut that are taken to decide the tokens there.
_BATCH = 2**19  # The characters that the tokenizer gets at a time.


class _Piece(NamedTuple):
    """A part of a document. `context` is the text just before it, and is empty at the document's start."""

    context: str
    text: str
    is_last: bool


def tokenize_files(paths: Sequence[Path], tokenizer: Any, column: str) -> Iterator[np.ndarray[Any, Any]]:
    """The documents' ids, in order, as arrays of the narrowest type that holds the vocabulary."""
    if (end := tokenizer.eos_token_id) is None:
        raise ConfigError("The tokenizer has no end token to put after each document. Give one that has an eos_token.")
    if len(vocabulary := tokenizer.get_vocab()) <= len(tokenizer.get_added_vocab()):  # transformers loads it anyway.
        raise ConfigError("The tokenizer has no vocabulary. Give a folder with its files, such as tokenizer.json.")
    dtype = np.uint16 if max(vocabulary.values()) < 2**16 else np.uint32
    start = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    documents = chain.from_iterable(_documents(path, column) for path in paths)
    for batch in _batches(chain.from_iterable(_pieces(document, encode) for document in documents)):
        texts, tokens = [piece.context + piece.text for piece in batch], []
        encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        for piece, ids in zip(batch, encoded["input_ids"], strict=True):
            if piece.context:
                ids = ids[len(encode(piece.context)) :]
            elif ids[:1] != start:
                tokens += start
            tokens += ids
            if piece.is_last and ids[-1:] != [end]:
                tokens.append(end)
        yield np.array(tokens, dtype)


def _documents(path: Path, column: str) -> Iterator[Iterable[str]]:
    """Each document, in chunks. A plain text file is one document."""
    if not row_files.holds_rows(path):
        yield _plain_text(path)
        return
    for number, row in row_files.read_file(path):
        if column not in row:
            keys = listed([repr(key) for key in row], 12) or "nothing"
            problem: str | None = f"The row has no {column!r}, but has {keys}. Choose the column with --column."
        elif not isinstance(text := row[column], str):
            problem = f"{column!r} must be text, but is {repr(text)[:60]}. Correct or remove the row."
        else:
            problem = row_files.half_character(text)
        if problem:
            raise DataError(f"{row_files.where(path, number)}: {problem}")
        yield [text[at : at + _PIECE] for at in range(0, len(text), _PIECE)]


def _plain_text(path: Path) -> Iterator[str]:
    with row_files.open_text(path) as file:
        yield from iter(partial(file.read, _PIECE), "")


def _pieces(chunks: Iterable[str], encode: Any) -> Iterator[_Piece]:
    """Cuts only between two tokens, so that the pieces have the ids of the whole. A blank document has no piece."""
    context, held = "", ""
    for chunk in chunks:
        held += chunk
        if len(held) > _PIECE and (cut := _token_boundary(held, encode)):
            yield _Piece(context, held[:cut], is_last=False)
            context, held = held[cut - _CONTEXT : cut], held[cut:]
    if context or held.strip():
        yield _Piece(context, held, is_last=True)


def _token_boundary(text: str, encode: Any) -> int | None:
    """A place near the end of `text` at which the tokens before it don't depend on the text after it."""
    for cut in range(len(text) - _CONTEXT, len(text) - 2 * _CONTEXT, -1):
        before = encode(text[cut - _CONTEXT : cut])
        if encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
            return cut
    return None


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        if (characters := characters + len(piece.text)) >= _BATCH:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def write_shards(arrays: Iterator[np.ndarray[Any, Any]], folder: Path, shard_tokens: int) -> list[int]:
    """Write the arrays' tokens as NumPy files of `shard_tokens` each, but for the last. Returns their lengths."""
    lengths, held = [], next(arrays, None)
    for number in count():
        if held is None:
            break
        with (folder / f"shard-{number:06d}.npy").open("wb") as file:
            dtype, length = held.dtype, 0
            _write_header(file, dtype, length)
            while held is not None and length < shard_tokens:
                written, rest = np.split(held, [shard_tokens - length])
                file.write(written.tobytes())
                length += len(written)
                held = rest if len(rest) else next(arrays, None)
            _write_header(file, dtype, length)
        lengths.append(length)
    return lengths


def _write_header(file: IO[bytes], dtype: np.dtype[Any], length: int) -> None:
    """NumPy pads a header so that its size doesn't depend on the length."""
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": (length,)})
