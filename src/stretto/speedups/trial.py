"""Tries the speed-ups on a few samples of the running job, and keeps those that give the plain result."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from stretto.core.rewind import Rewind
from stretto.core.trees import flatten, tensors_in
from stretto.objective.joining import stands_for_tensor
from stretto.parallel import Channel
from stretto.speedups.choice import Choice, Record
from stretto.speedups.passes import Scope, Speedups
from stretto.speedups.trial_layout import Trial

UNCLEAR = "the trial's gradient was zero, not finite or lost in rounding"
READS_PADDING = "the loss reads the outputs at padded places"


class TrialError(Exception):
    """A pass has raised on some process. Every process raises this."""


class Result(NamedTuple):
    """What one pass has given. Its tensors hold no graph.

    Attributes:
        kept: What it has left in the models' buffers and attributes, such as a running mean.
    """

    outputs: list[Tensor]
    losses: list[Tensor]
    gradient: Any = None
    kept: Sequence[Tensor] = ()

    @classmethod
    def of(cls, outputs: Any, loss: Any) -> "Result":
        return cls(_detached(outputs), _detached(loss))


class Job(Protocol):
    """Training or evaluation, on the same few samples on every process."""

    def run(self, applied: Callable[[Callable[[], Any]], Any], with_gradient: bool = True) -> Result:
        """One pass, inside `applied(batch)`. It leaves no trace, and may raise a `TrialError`."""

    def difference(self, plain: Result, fast: Result) -> str | None:
        """How `fast` is off by more than rounding, as a clause."""


def try_speedups(speedups: Speedups, job: Job, channel: Channel, reader: str | None) -> Choice:
    """All processes must call it, and all get the same answer. `reader` names whatever reads the model's outputs."""
    try:
        plain, record = _run(speedups, job, Choice(), "examining")
    except TrialError as error:
        return Choice.plain(f"their trial raised {error}")
    stacks, why_all_tokens = channel.broadcast(_fit_stacks(record), 0)
    why_all_logits = speedups.hook(on_heads=True) if speedups.heads else "the model has no language-model head"
    why_all_logits = channel.broadcast(why_all_logits, 0)
    defers = why_all_logits is None and reader is None
    tried = partial(_tried, speedups, job, channel, plain)

    # Usually both pass together. If not, the one that is at fault has to be found.
    found = tried(Choice(stacks, defers_logits=defers))
    if isinstance(found, str) and stacks and defers:
        why_all_logits, found = found, tried(Choice(stacks))
        if isinstance(found, str):
            why_all_tokens, why_all_logits, stacks = found, None, {}
            found = tried(Choice(defers_logits=True))
    if isinstance(found, str):
        return Choice(why_all_tokens=found if stacks else why_all_tokens, why_all_logits=why_all_logits or found)
    return replace(found, why_all_tokens=why_all_tokens, why_all_logits=why_all_logits)


def _run(speedups: Speedups, job: Job, choice: Choice, trial: Trial) -> tuple[Result, Record]:
    record, kept = Record(), list[Tensor]()

    @contextmanager
    def applied(batch: Callable[[], Any]) -> Iterator[None]:
        with speedups.applied(Scope(choice, record, batch, trial=trial)):
            mark = Rewind(speedups.models.values()).mark()
            yield
            values = [getattr(change.owner, change.name, None) for change in mark.changed_in_modules()]
        kept[:] = _detached(values)
        if any(map(stands_for_tensor, flatten(values, stands_for_tensor)[0])):
            record.keeps_logits = True

    result = job.run(applied, "garbled" not in trial)
    if record.heads:
        gc.collect()
        record.keeps_logits |= bool(record.heads)
    return result._replace(kept=kept), record


def _detached(tree: Any) -> list[Tensor]:
    return [tensor.detach() for tensor in tensors_in(tree)]


def _fit_stacks(record: Record) -> tuple[dict[str, bool], str | None]:
    """Those that have passed their examination, and whether each is causal. If there are none, why not."""
    examinations = record.examinations
    if stacks := {name: found.is_causal for name, found in examinations.items() if found.verdict is None}:
        return stacks, None
    why = next((found.verdict for found in examinations.values()), record.why_plain)
    return {}, why or "no transformers model is given token ids"


def _tried(speedups: Speedups, job: Job, channel: Channel, plain: Result, choice: Choice) -> Choice | str:
    """The choice with what the trial has learnt, or else why it has failed.

    A tolerance could miss a loss that reads padding faintly. So its gradient there must be exactly zero, and it must
    stay the same when the padded places hold other values. That tells nothing unless a padded row counts in it, and
    every call has one. In training the gradient must also come from that row, because only the backward pass can
    notice a loss that begins to read padding later.
    """
    if not (choice.stacks or choice.defers_logits):
        return choice
    try:
        fast, record = _run(speedups, job, choice, "as usual")
        sides, had_full_mask, is_telling = channel.broadcast(
            (tuple(sorted(record.padded_sides)), record.had_full_mask, record.read_padded_row), 0
        )
        garbled = _run(speedups, job, choice, "garbled padding")[0] if sides else None
        if sides and not is_telling and fast.gradient is None:
            is_telling = not fast.losses or not _same(
                fast.losses, _run(speedups, job, choice, "garbled padded rows")[0].losses
            )
    except TrialError as error:
        return f"their trial raised {error}"
    reads_padding = record.read_padding or (
        garbled is not None and not _same([*fast.losses, *fast.kept], [*garbled.losses, *garbled.kept])
    )
    shows = garbled is not None and not _same(fast.outputs, garbled.outputs)
    found = reads_padding, is_telling, shows, record.whole_logits, record.keeps_logits, record.fits_labels
    reads_padding, is_telling, shows, use_of_all, keeps_logits, fits_labels = channel.broadcast(found, 0)
    if reads_padding:
        return READS_PADDING
    if keeps_logits:
        return "they are kept for later, when the weights may have changed"
    if use_of_all:
        return f"the loss needs them all, for `{use_of_all}`"
    why = job.difference(plain, fast._replace(outputs=plain.outputs) if shows or choice.defers_logits else fast)
    sides = sides if is_telling and not had_full_mask else ()
    return why or replace(choice, skipped_sides=sides, padding_shows=shows, counts_labels=fits_labels)


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        one.shape == other.shape and torch.allclose(one, other, rtol=1e-6, atol=0, equal_nan=True)
        for one, other in zip(first, second, strict=True)
    )
