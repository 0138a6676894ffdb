"""Reads the prompts out of a loader's batches, for `Generate`."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from stretto.data.batch import IGNORE_INDEX, describe, host_copy
from stretto.data.samples import Collated, collator_of, keeping_samples, without_samples
from stretto.errors import DataError
from stretto.integrations.generation import decode, encode_prompts, input_names, is_chat, text_tokenizer, with_prompt

Sample = dict[str, Any]


def prompt_loader(loader: Any) -> Any:
    """A copy of `loader` that hands on its samples. By default it collates only their tensors, as chats are ragged."""
    if collator_of(loader) is default_collate:
        loader = copy.copy(loader)
        loader.collate_fn = _collate_tensors
    return keeping_samples(loader)


def _collate_tensors(samples: list[Any]) -> dict[str, Any]:
    fields = samples[0].items() if isinstance(samples[0], Mapping) else ()
    names = [name for name, value in fields if isinstance(value, Tensor | np.ndarray)]
    return {name: default_collate([sample[name] for sample in samples]) for name in names}


def read_prompts(drawn: Any, model: Any, tokenizer: Any) -> tuple[dict[str, Any], list[Sample]]:
    """The model's inputs, with no answer in them, and for each row a dict of its prompt and its other fields."""
    batch = without_samples(drawn)
    fields, names = batch if isinstance(batch, Mapping) else {}, input_names(model, tokenizer)
    inputs = {name: value for name, value in fields.items() if name in names}
    raw, continues, decoder = _samples(drawn), not model.config.is_encoder_decoder, text_tokenizer(tokenizer)
    with_prompts = [sample for sample in map(with_prompt, raw) if sample is not None]
    # A model that captions images or transcribes audio needs no text.
    needs_text = not inputs or (with_prompts and (continues or model.main_input_name not in inputs))
    if "input_ids" not in inputs and needs_text:
        if len(with_prompts) < len(raw) or any("input_ids" in sample for sample in with_prompts):
            raise _no_prompts(raw)
        raw = with_prompts
        inputs |= encode_prompts(tokenizer, raw, "left" if continues else "right")
    elif not all(isinstance(sample, Mapping) for sample in raw):
        raw = [with_prompt(sample) or {} for sample in raw]
    samples = [host_copy({name: value for name, value in sample.items() if name not in names}) for sample in raw]
    ids, labels = inputs.get("input_ids"), fields.get("labels")
    if ids is not None and not (isinstance(ids, Tensor) and ids.shape[:-1] == (len(samples),)):
        raise _no_prompts(batch)
    if continues and ids is not None:
        has_mask = "attention_mask" in inputs
        if _labels_mark_tokens(labels, ids):
            inputs, answers = _cut_before_answers(inputs, labels, decoder.pad_token_id)
            texts = decode(tokenizer, answers)
            samples = [{"completion": text} | sample for text, sample in zip(texts, samples, strict=True)]
        _check_padding(inputs, has_mask, decoder.pad_token_id)
    elif not continues:
        inputs = _without_decoder_answers(inputs, labels)
    if ids is None:
        return inputs, samples
    prompts = decoder.batch_decode(inputs["input_ids"], skip_special_tokens=True)
    return inputs, [{"prompt": prompt} | sample for prompt, sample in zip(prompts, samples, strict=True)]


def _samples(drawn: Any) -> list[Any]:
    """A batch's samples, as the dataset gave them if possible, because collation transposes a list of answers."""
    batch = without_samples(drawn)
    samples = drawn.samples if type(drawn) is Collated else batch
    if isinstance(samples, list | tuple) and all(isinstance(item, Mapping | str) or is_chat(item) for item in samples):
        return list(samples)
    if not isinstance(batch, Mapping):
        raise _no_prompts(samples)
    columns = {name: column for name, column in batch.items() if isinstance(column, list | tuple | Tensor)}
    if not columns:
        raise _no_prompts(samples)
    # A vision model's patches need not have a row for each sample.
    rows = len(columns.get("input_ids", columns.get("prompt", next(iter(columns.values())))))
    return [{name: column[row] for name, column in columns.items() if len(column) == rows} for row in range(rows)]


def _no_prompts(batch: Any) -> DataError:
    return DataError(
        f"Generate can't find the prompts in {describe(batch)}. Give it samples such as "
        '{"prompt": "2 + 2 =", "answer": "4"}, lists of messages, or batches with a row of input_ids for each sample.'
    )


def _labels_mark_tokens(labels: Any, ids: Tensor) -> bool:
    """Whether these are training rows, whose labels are the tokens of their answers."""
    if not isinstance(labels, Tensor) or labels.shape != ids.shape:
        return False
    return bool((labels != IGNORE_INDEX).any() and ((labels == ids) | (labels == IGNORE_INDEX)).all())


def _cut_before_answers(inputs: Mapping[str, Any], labels: Any, pad: int) -> tuple[dict[str, Any], list[list[int]]]:
    """Each row up to its first label, padded on the left, and the tokens of the answer that begins there."""
    ids = inputs["input_ids"]
    is_token = inputs.get("attention_mask", torch.ones_like(ids)).bool()
    is_label = (labels != IGNORE_INDEX) & is_token
    has_begun = is_label.cumsum(1) > 0
    in_prompt, in_answer = is_token & ~has_begun, is_label & ((has_begun & ~is_label).cumsum(1) == 0)
    if not in_prompt.any(1).all():
        raise DataError(
            "A row has labels from its first token on, so Generate can't tell its prompt from its answer. Set the "
            "prompt's labels to -100, or leave the labels out if the whole row is the prompt."
        )
    cut = {name: value for name, value in inputs.items() if name != "position_ids"} | {
        "attention_mask": is_token.long()
    }
    for name, value in cut.items():
        if isinstance(value, Tensor) and value.shape == ids.shape:
            rows = [row[kept] for row, kept in zip(value, in_prompt, strict=True)]
            cut[name] = pad_sequence(rows, True, pad if name == "input_ids" else 0, "left")
    return cut, [row[kept].tolist() for row, kept in zip(ids, in_answer, strict=True)]


def _without_decoder_answers(inputs: dict[str, Any], labels: Any) -> dict[str, Any]:
    """A collator for training makes `decoder_input_ids` of the labels. Only what comes before those is a prompt."""
    given = inputs.get("decoder_input_ids")
    if given is None:
        return {name: value for name, value in inputs.items() if name != "decoder_attention_mask"}
    if not isinstance(labels, Tensor) or labels.shape != given.shape:
        return inputs
    is_label = labels != IGNORE_INDEX
    if not ((given[:, 1:] == labels[:, :-1]) | ~is_label[:, :-1]).all():
        return inputs
    lengths = set(is_label.int().argmax(1).add(1).tolist())
    if len(lengths) > 1:
        raise DataError("The decoder's prompts differ in length within a batch. Give Generate one row in each batch.")
    length = lengths.pop()
    return {name: value[:, :length] if name.startswith("decoder_") else value for name, value in inputs.items()}


def _check_padding(inputs: Mapping[str, Tensor], has_mask: bool, pad: int) -> None:
    ids = inputs["input_ids"]
    mask = inputs.get("attention_mask", torch.ones_like(ids)).bool()
    if not has_mask and (ids[mask] == pad).any():
        raise DataError("Generate's prompts hold the pad token, but have no attention_mask. Put one in the batch.")
    if not mask.numel() or not mask[:, -1].all():
        raise DataError(
            "A prompt is empty or padded on the right, so a decoder-only model would carry on from the padding. Pad "
            'with padding_side="left", or give Generate the prompts as text.'
        )
