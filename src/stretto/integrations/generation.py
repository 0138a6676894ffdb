"""Turns prompts into a transformers model's inputs, and those into new tokens. It serves Generate and Rollouts."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stretto.integrations.peft import base_of
from stretto.integrations.transformers import is_cache

_TOKENS_PER_CALL = 32
"""How many tokens a finished row is carried along for, at most."""
_SURVIVES_A_PAUSE = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "suppress_tokens"),
    *("max_new_tokens", "num_return_sequences", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"),
}
"""The settings of `generate` that don't depend on where the prompt ends."""


def text_tokenizer(tokenizer: Any) -> Any:
    """A processor's tokenizer, or else the tokenizer itself."""
    return getattr(tokenizer, "tokenizer", tokenizer)


def input_names(model: Any, tokenizer: Any) -> set[str]:
    """The fields of a batch that belong to the prompt."""
    base = base_of(model)
    return {*inspect.signature(base.forward).parameters, *tokenizer.model_input_names, "attention_mask"} - {"labels"}


def is_chat(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and bool(value)
    return is_list and all(isinstance(message, Mapping) and "role" in message for message in value)


def with_prompt(sample: Any) -> dict[str, Any] | None:
    """The sample as a dict whose "prompt" is a text or a chat, or None if it has neither.

    A whole conversation is cut before its last answer, which becomes the "completion".
    """
    if isinstance(sample, str):
        return {"prompt": sample}
    sample = {"messages": sample} if is_chat(sample) else sample
    if not isinstance(sample, Mapping):
        return None
    if isinstance(sample.get("prompt"), str) or is_chat(sample.get("prompt")):
        return dict(sample)
    if not is_chat(messages := sample.get("messages", [])):
        return None
    if messages[-1]["role"] != "assistant":
        return {**sample, "prompt": messages}
    return {"completion": messages[-1].get("content"), **sample, "prompt": messages[:-1]} if messages[1:] else None


def encode_prompts(tokenizer: Any, samples: Sequence[Mapping[str, Any]], side: str) -> dict[str, Any]:
    """The padded inputs for each sample's "prompt". A processor is also given the samples' "image" or "images"."""
    inner, texts = text_tokenizer(tokenizer), [_rendered(tokenizer, sample) for sample in samples]
    # A chat template writes the special tokens itself, so the tokenizer must not add them again.
    adds_special = [
        isinstance(sample["prompt"], str) and not (inner.bos_token and text.startswith(inner.bos_token))
        for sample, text in zip(samples, texts, strict=True)
    ]
    padding = {"padding": True, "padding_side": side}
    if tokenizer is not inner:
        images = [sample.get("images", [sample["image"]] if "image" in sample else []) for sample in samples]
        if any(map(len, images)):
            special = all(adds_special)
            return dict(
                tokenizer(text=texts, images=images, add_special_tokens=special, return_tensors="pt", **padding)
            )
        if all(is_chat(sample["prompt"]) for sample in samples):  # It loads the images and audio in the messages.
            chats, options = [sample["prompt"] for sample in samples], _template_options(samples[0])
            options |= {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": padding}
            return dict(tokenizer.apply_chat_template(chats, **options))
    rows = [inner(text, add_special_tokens=special) for text, special in zip(texts, adds_special, strict=True)]
    rows = [{"attention_mask": [1] * len(row["input_ids"]), **row} for row in rows]
    fill = {"input_ids": inner.pad_token_id or 0}
    return {
        name: pad_sequence([torch.tensor(row[name], dtype=torch.long) for row in rows], True, fill.get(name, 0), side)
        for name in rows[0]
    }


def _rendered(tokenizer: Any, sample: Mapping[str, Any]) -> str:
    if isinstance(prompt := sample["prompt"], str):
        return prompt
    return str(tokenizer.apply_chat_template(prompt, tokenize=False, **_template_options(sample)))


def _template_options(sample: Mapping[str, Any]) -> dict[str, Any]:
    """A prompt that ends with the assistant's words is the start of its answer."""
    ending = "continue_final_message" if sample["prompt"][-1]["role"] == "assistant" else "add_generation_prompt"
    return {ending: True, "tools": sample.get("tools"), **(sample.get("chat_template_kwargs") or {})}


def end_tokens(model: Any, tokenizer: Any, options: Mapping[str, Any]) -> list[int]:
    """Those that the options give, or else the model's and the tokenizer's. Tuning for chat makes those two differ."""
    given = options.get("eos_token_id", getattr(options.get("generation_config"), "eos_token_id", None))
    if given is not None or "eos_token_id" in options:
        return _as_list(given)
    own = _as_list(model.generation_config.eos_token_id)
    return list(dict.fromkeys(own + _as_list(text_tokenizer(tokenizer).eos_token_id)))


def _as_list(tokens: Any) -> list[int]:
    return [] if tokens is None else torch.as_tensor(tokens).reshape(-1).tolist()


def generate(model: Any, tokenizer: Any, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> list[list[int]]:
    """The new tokens of each sequence that `model.generate` returns, up to and including the one that ends it."""
    ends, options = end_tokens(model, tokenizer, options), dict(options)
    if ends and ends != _as_list(model.generation_config.eos_token_id):
        options["eos_token_id"] = ends if ends[1:] else ends[0]
    if getattr(options.get("generation_config"), "pad_token_id", None) is None:
        options.setdefault("pad_token_id", next(iter(_as_list(text_tokenizer(tokenizer).pad_token_id) + ends), None))
    if _can_pause(model, inputs, options) and (rows := _sample_groups(model, inputs, options, ends)) is not None:
        return rows
    tokens = model.generate(**inputs, **options | {"return_dict_in_generate": False})
    if not model.config.is_encoder_decoder:
        length = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
        return [_until_end(row, ends) for row in tokens[:, length:].tolist()]
    start = _as_list(model.generation_config.decoder_start_token_id)[:1]
    given = inputs["decoder_input_ids"].tolist() if "decoder_input_ids" in inputs else [[]]
    return [
        _until_end(_after(row, start, given[index * len(given) // len(tokens)]), ends)
        for index, row in enumerate(tokens.tolist())
    ]


def decode(tokenizer: Any, rows: list[list[int]]) -> list[str]:
    """The texts, without special tokens. The end token is left out even if the tokenizer doesn't list it as special."""
    inner = text_tokenizer(tokenizer)
    return [
        inner.decode(row[:-1] if row[-1:] == [inner.eos_token_id] else row, skip_special_tokens=True) for row in rows
    ]


def _after(row: list[int], start: list[int], given: list[int]) -> list[int]:
    """Most decoders return their start token and their prompt before the new tokens. Whisper returns neither."""
    return next(row[len(prefix) :] for prefix in (start + given, given, []) if row[: len(prefix)] == prefix)


def _until_end(row: list[int], ends: list[int]) -> list[int]:
    return row[: next((index + 1 for index, token in enumerate(row) if token in ends), None)]


def _can_pause(model: Any, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    """Whether this samples groups of plain text, in a way that one call of `generate` can take over from another."""
    if not (options.get("do_sample") and options.get("max_new_tokens") and options.get("num_return_sequences", 1) > 1):
        return False
    settings = model.generation_config.to_diff_dict() | dict(options)
    names = {name for name, value in settings.items() if value is not None and (name, value) != ("use_cache", True)}
    adapter = getattr(model, "active_peft_config", None)
    return (
        names <= _SURVIVES_A_PAUSE
        and inputs.keys() == {"input_ids", "attention_mask"}
        and not model.config.is_encoder_decoder
        and model.config.get_text_config() is model.config
        and not (getattr(adapter, "is_prompt_learning", False) or getattr(adapter, "alora_invocation_tokens", None))
        and bool((inputs["attention_mask"].sum(1) > 1).all())
    )


def _sample_groups(
    model: Any, inputs: Mapping[str, Tensor], options: Mapping[str, Any], ends: list[int]
) -> list[list[int]] | None:
    """Compute each prompt once for its whole group, and drop finished rows between short calls of `generate`.

    Returns None if the model's cache is not plain keys and values, whose rows can be repeated and dropped.
    """
    tokens, mask = inputs["input_ids"], inputs["attention_mask"]
    left, copies = options["max_new_tokens"], options["num_return_sequences"]
    options = {**options, "num_return_sequences": 1, "return_dict_in_generate": True}
    # The last token is held back, because `generate` needs one that is not in the cache to start from.
    first = model.generate(input_ids=tokens[:, :-1], attention_mask=mask[:, :-1], **options | {"max_new_tokens": 1})
    name, cache = next(((name, value) for name, value in first.items() if is_cache(value)), ("", None))
    kinds = {type(layer).__name__ for layer in getattr(cache, "layers", [None])}
    if cache is None or not kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}:
        return None
    kept = [prompt for prompt in range(len(tokens)) for _ in range(copies)]
    rows: list[list[int]] = [[] for _ in kept]
    unfinished = rows
    while left and kept:
        cache.reorder_cache(torch.tensor(kept, device=tokens.device))
        tokens, mask, count = tokens[kept], mask[kept], min(left, _TOKENS_PER_CALL)
        now = options | {"max_new_tokens": count, name: cache}
        outputs = model.generate(input_ids=tokens, attention_mask=mask, **now)
        new, tokens, cache = outputs.sequences[:, tokens.shape[1] :], outputs.sequences, outputs[name]
        mask, left = torch.cat([mask, torch.ones_like(new)], 1), left - count
        for row, more in zip(unfinished, new.tolist(), strict=True):
            row += _until_end(more, ends)
        kept = [index for index, row in enumerate(unfinished) if row[-1] not in ends]
        unfinished = [unfinished[index] for index in kept]
    return rows
