"""Tokenizes rows once, into a memory-mapped file in the datasets library's cache."""

import hashlib
import json
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from stretto.errors import ConfigError, DataError
from stretto.text import row_forms, templates
from stretto.text.row_forms import Document, chat_of, pair_of, template_options, without_absent
from stretto.text.sources import Rows
from stretto.text.templates import ChatTemplate, Span

_ROWS_AT_ONCE = 256


def tokenize_rows(rows: Rows, tokenizer: Any, *, train_on: str, pairs: bool) -> Any:
    """A `datasets.Dataset` with a row for each of `rows`, and these columns.

    - `ids`: the tokens of each of the row's sequences. A chat has one sequence, and a preference pair has two.
    - `spans`: for each sequence, the ranges of the tokens that are trained on.
    - `length`: the length of the longest sequence.
    - `least_length`: how many tokens it takes to reach a trained one in every sequence, or 0 if one has none.
    - `prompt`: a hash of the prompt.
    """
    import datasets
    from filelock import FileLock

    encoder = _Encoder(rows, tokenizer, train_on, pairs)
    key = encoder.fingerprint()
    path = Path(datasets.config.HF_DATASETS_CACHE, "stretto", f"tokens-{key}.arrow")
    path.parent.mkdir(parents=True, exist_ok=True)
    integer, sequence = datasets.Value("int32"), datasets.List
    features = {
        "ids": sequence(sequence(integer)),
        "spans": sequence(sequence(sequence(integer))),
        "length": integer,
        "least_length": integer,
        "prompt": datasets.Value("int64"),
    }
    with FileLock(path.with_suffix(".lock")):  # One process tokenizes, and the others then find its file.
        return rows.dataset.map(
            encoder,
            batched=True,
            batch_size=_ROWS_AT_ONCE,
            with_indices=True,
            remove_columns=rows.dataset.column_names,
            features=datasets.Features(features),
            cache_file_name=str(path),
            new_fingerprint=key,
            desc="Tokenizing",
        ).with_format(None)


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
            self._rows.dataset._fingerprint,
            [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map],
            [tokenizer.split_special_tokens, getattr(tokenizer, "sanitize_control_tokens", False)],
            [self._train_on, self._pairs, transformers.__version__],
            [Path(str(file)).read_bytes() for file in (__file__, row_forms.__file__, templates.__file__)],
        ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def __call__(self, batch: Mapping[str, list[Any]], indices: list[int]) -> dict[str, list[Any]]:
        columns, features = dict(batch), self._rows.dataset.features
        rendered, prompts = [], []
        for place, index in enumerate(indices):
            row = without_absent({name: values[place] for name, values in columns.items()}, features)
            try:
                documents = pair_of(row) if self._pairs else [chat_of(row)]
                rendered += [(document, *self._render(document, row)) for document in documents]
            except DataError as error:
                raise DataError(f"{self._rows.where(index)}: {error}") from error.__cause__
            prompts.append(_prompt_hash(documents[0]))
        encoded = self._tokenizer([text for _, text, _ in rendered], add_special_tokens=False, verbose=False).encodings
        sequences = (self._labelled(*parts, encoding) for parts, encoding in zip(rendered, encoded, strict=True))
        result: dict[str, list[Any]] = {"ids": [], "spans": [], "length": [], "least_length": [], "prompt": prompts}
        for _ in indices:
            ids, spans = zip(*islice(sequences, 2 if self._pairs else 1), strict=True)
            if self._pairs and all(spans):  # If a token spans the prompt's end in one answer, both start with it.
                start = min(side[0][0] for side in spans)
                if ids[0][:start] == ids[1][:start]:
                    spans[0][0][0] = spans[1][0][0] = start
            # No token comes before the first, so it is never predicted.
            firsts = [next((max(start, 1) + 1 for start, end in side if end > 1), 0) for side in spans]
            result["ids"].append(list(ids))
            result["spans"].append(list(spans))
            result["length"].append(max(map(len, ids)))
            result["least_length"].append(max(firsts) if all(firsts) else 0)
        return result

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

    def _labelled(
        self, document: Document, _: str, spans: list[Span] | None, encoding: Any
    ) -> tuple[list[int], list[list[int]]]:
        """The ids, and the ranges of the tokens that overlap `spans`."""
        ids, offsets = encoding.ids, encoding.offsets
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
