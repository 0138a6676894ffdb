"""Tokenizes rows once, into a memory-mapped file in the datasets library's cache."""

import hashlib
import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from stretto.errors import ConfigError, DataError
from stretto.text import row_forms, templates
from stretto.text.row_forms import Document, chat_of, pair_of, template_options
from stretto.text.sources import Rows, cached
from stretto.text.templates import ChatTemplate, Span

_CODE = [Path(str(file)).read_bytes() for file in (__file__, row_forms.__file__, templates.__file__)]
"""Read as it is imported, so that the cache's key is that of the code which runs."""
_ROWS_AT_ONCE = 256


class _Rendered(NamedTuple):
    document: Document
    text: str
    spans: list[Span] | None


def tokenize_rows(rows: Rows, tokenizer: Any, *, train_on: str, pairs: bool) -> Any:
    """A `datasets.Dataset` with a row for each of `rows`, and these columns.

    - `ids`: the tokens of each of the row's sequences. A chat has one sequence, and a preference pair has two.
    - `spans`: for each sequence, the ranges of the tokens that are trained on.
    - `length`: the length of the longest sequence.
    - `least_length`: how many tokens it takes to reach a trained one in every sequence, or 0 if one has none.
    - `prompt`: a hash of the prompt.
    """
    import datasets

    encoder = _Encoder(rows, tokenizer, train_on, pairs)
    integer, sequence = datasets.Value("int32"), datasets.List
    features = {
        "ids": sequence(sequence(integer)),
        "spans": sequence(sequence(sequence(integer))),
        "length": integer,
        "least_length": integer,
        "prompt": datasets.Value("int64"),
    }
    return cached(encoder.fingerprint(), datasets.Features(features), encoder.encode)


class _Encoder:
    def __init__(self, rows: Rows, tokenizer: Any, train_on: str, pairs: bool) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise ConfigError(
                f"The tokenizer must be a fast one from transformers, which knows where its tokens lie in the text, "
                f"but got a {type(tokenizer).__name__}. Pass AutoTokenizer.from_pretrained(name)."
            )
        self._rows, self._tokenizer, self._train_on, self._pairs = rows, tokenizer, train_on, pairs
        self._template = ChatTemplate(tokenizer)
        # This call also clears the padding and truncation that an earlier one left in the tokenizer's description.
        probe = tokenizer("a", return_special_tokens_mask=True)
        self._start_ids = probe["input_ids"][: [*probe["special_tokens_mask"], 0].index(0)]

    def fingerprint(self) -> str:
        """Differs if anything does that decides the tokens, including the code that makes them."""
        import transformers

        tokenizer = self._tokenizer
        parts = [
            self._rows.fingerprint,
            [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map],
            [tokenizer.split_special_tokens, getattr(tokenizer, "sanitize_control_tokens", False)],
            [self._train_on, self._pairs, transformers.__version__],
            _CODE,
        ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def encode(self) -> Iterator[dict[str, Any]]:
        from datasets.utils import tqdm

        with tqdm(self._rows, desc="Tokenizing", unit=" rows") as progress:
            numbered = enumerate(progress)
            while batch := [self._render_row(index, row) for index, row in islice(numbered, _ROWS_AT_ONCE)]:
                texts = [sequence.text for sequences in batch for sequence in sequences]
                encodings = iter(self._tokenizer(texts, add_special_tokens=False, verbose=False).encodings)
                yield from (self._stored_row(sequences, encodings) for sequences in batch)

    def _stored_row(self, sequences: list[_Rendered], encodings: Iterator[Any]) -> dict[str, Any]:
        ids, spans = zip(*(self._labelled(sequence, next(encodings)) for sequence in sequences), strict=True)
        if self._pairs and all(spans):  # If a token spans the prompt's end in one answer, both start with it.
            first = min(side[0][0] for side in spans)
            if ids[0][:first] == ids[1][:first]:
                spans[0][0][0] = spans[1][0][0] = first
        # No token comes before the first, so it is never predicted.
        reach = [next((max(start, 1) + 1 for start, end in side if end > 1), 0) for side in spans]
        return {
            "ids": list(ids),
            "spans": list(spans),
            "length": max(map(len, ids)),
            "least_length": max(reach) if all(reach) else 0,
            "prompt": _prompt_hash(sequences[0].document),
        }

    def _render_row(self, index: int, row: Mapping[str, Any]) -> list[_Rendered]:
        row = {name: value for name, value in row.items() if value is not None}
        try:
            documents = pair_of(row) if self._pairs else [chat_of(row)]
            return [_Rendered(document, *self._render(document, row)) for document in documents]
        except DataError as error:
            raise DataError(f"{self._rows.where(index)}: {error}") from None

    def _render(self, document: Document, row: Mapping[str, Any]) -> tuple[str, list[Span] | None]:
        """The text, and the ranges of its characters that are trained on. None stands for all the tokens."""
        content, end_token = document.content, self._tokenizer.eos_token
        if isinstance(content, str):
            if end_token is None:
                raise ConfigError("The tokenizer has no token to end a text with. Set tokenizer.eos_token.")
            if not content.strip():
                return "", []
            text = content.removesuffix(end_token) + end_token
            is_whole = self._train_on == "all" or not document.prompt_length
            return text, None if is_whole else [(document.prompt_length, len(text))]
        if not self._tokenizer.chat_template:
            raise ConfigError(
                "The rows are conversations, but the tokenizer has no chat template. Use the tokenizer of the model's "
                "instruction-tuned version, set tokenizer.chat_template, or give prompt and completion as plain text."
            )
        if self._train_on == "all":
            return self._template.render(content, (), template_options(row))[0], None
        answers = [
            index
            for index, message in enumerate(content)
            if index >= document.prompt_length and message["role"] == "assistant" and message.get("weight") != 0
        ]
        if not answers:
            raise DataError("The conversation has no assistant message to train on. Add one, or remove the row.")
        text, spans = self._template.render(
            content, answers[-1:] if self._train_on == "last" else answers, template_options(row)
        )
        if not any(start < end for start, end in spans):
            raise DataError("The chat template marks no text as the assistant's. Check its {% generation %} marks.")
        return text, spans

    def _labelled(self, rendered: _Rendered, encoding: Any) -> tuple[list[int], list[list[int]]]:
        """The ids, and the ranges of the tokens that overlap the trained characters."""
        (document, _, spans), ids, offsets = rendered, encoding.ids, encoding.offsets
        needs_start = isinstance(document.content, str) and ids[: len(self._start_ids)] != self._start_ids
        added = self._start_ids if needs_start else []
        if spans is None:
            return added + ids, [[0, len(added) + len(ids)]]
        ranges = [
            (bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0)))
            for start, end in spans
        ]
        return added + ids, [[len(added) + first, len(added) + last] for first, last in ranges if first < last]


def _prompt_hash(document: Document) -> int:
    content, length = document.content, document.prompt_length
    if isinstance(content, str):
        prompt: object = (content[:length] or content).strip()
    else:
        roles = [message["role"] for message in content]
        asked = roles.index("user") if "user" in roles else 0
        length = length or [*roles, "assistant"].index("assistant", asked)
        prompt = [(message["role"], message["content"]) for message in content[:length]]
    return int.from_bytes(hashlib.sha256(json.dumps(prompt, sort_keys=True).encode()).digest()[:7])
