"""Applies a `Choice` to the model's calls for the length of a step or an evaluation, and leaves the model as it was."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from stretto.core.intercepting import intercepting
from stretto.core.rewind import Mark, Rewind
from stretto.data.batch import Upload
from stretto.data.host_copies import on_host
from stretto.models import Models
from stretto.speedups.choice import Choice, Record
from stretto.speedups.deferred_logits import deferred
from stretto.speedups.distinct_tokens import (
    PlainCallError,
    attention_on_layouts,
    run_block,
    token_arguments,
    tree_of,
    whole_masks,
)
from stretto.speedups.examination import Examination
from stretto.speedups.head import Head
from stretto.speedups.layout import TokenLayout, refuse_read
from stretto.speedups.missing_cache import makes_cache, with_missing_cache
from stretto.speedups.onlookers import Hooks, replaced_forward
from stretto.speedups.prefix_tree import padded_sides
from stretto.speedups.stacks import LAYOUT, Stack, argument_names, find_heads, find_stacks
from stretto.speedups.trial_layout import Trial, TrialLayout
from stretto.torch_private.dispatch import is_in_transform
from stretto.torch_private.modules import is_compiled
from stretto.torch_private.tensors import assert_on_device

_MOST_NODES = 0.92
"""If more than this share of the places are distinct tokens, moving them about costs more than it saves."""
_IGNORED = -100
_TOO_FEW_LABELS = "The loss has begun to read more logits than the batch has labels. Pass speedups=False."


@dataclass(frozen=True)
class Scope:
    """How the calls of the model are to run.

    Attributes:
        batch: Gives the batch in hand, for its labels.
        is_objective: Whether it is the run that calls the model just now, and not a plug-in.
        trial: Which of a trial's passes this is, if it is one.
        on_read: Is told whether the loss has read a padded place that was left out.
    """

    choice: Choice
    record: Record
    batch: Callable[[], Any]
    is_objective: Callable[[], bool] = lambda: True
    trial: Trial | None = None
    on_read: Callable[[Tensor], None] = refuse_read


_scopes: list[tuple["Speedups", Scope] | None] = [None]  # Not for each thread: a GPU's backward pass runs in another.


@contextmanager
def on_all_tokens() -> Iterator[None]:
    """Inside it, the blocks get the usual rows, for a check that cuts or traces those. Logits may still be deferred."""
    active = _scopes[-1]
    _scopes.append(active and (active[0], replace(active[1], choice=replace(active[1].choice, stacks={}))))
    try:
        yield
    finally:
        _scopes.pop()


@contextmanager
def suspended() -> Iterator[None]:
    """Inside it, the model's calls are plain. It is for code that no trial has run, such as a loader's."""
    _scopes.append(None)
    try:
        yield
    finally:
        _scopes.pop()


class Speedups:
    """The parts of a run's models that can be sped up. Make a new one when the models may have changed."""

    def __init__(self, models: Models, device: torch.device) -> None:
        self.models, self._upload = models, Upload(device)
        self.stacks, self.heads = find_stacks(models), find_heads(models)

    def __bool__(self) -> bool:
        return bool(self.stacks or self.heads)

    @cached_property
    def modules(self) -> set[nn.Module]:
        return {module for root in self.models.values() for module in root.modules()}

    @cached_property
    def _hooks(self) -> Hooks:
        return Hooks(self.modules, [*self.models.values(), *(stack.base for stack in self.stacks)])

    @cached_property
    def _head_hooks(self) -> Hooks:
        """Those of the heads, and those that see the outputs of whatever holds one."""
        holders = [module for module in self.modules if not set(self.heads).isdisjoint(module.modules())]
        return Hooks({*holders, *(inner for head in self.heads for inner in head.modules())}, holders)

    def hook(self, on_heads: bool = False) -> str | None:
        """Why a hook on a layer, or one that would see the logits, stands in the way just now, as a clause."""
        name = (self._head_hooks if on_heads else self._hooks).onlooker()
        return name and f"the hook {name} would see other activations"

    def obstacle(self) -> str | None:
        """Why nothing can be sped up, as a clause."""
        return "the model is compiled" if any(map(is_compiled, self.modules)) else None

    @contextmanager
    def applied(self, scope: Scope) -> Iterator[None]:
        """Run the backward pass inside it too, since that may run blocks again."""
        stacks = [stack for stack in self.stacks if scope.trial == "examining" or stack.name in scope.choice.stacks]
        forwards: list[tuple[nn.Module, Callable[..., Any]]] = [
            *((stack.base, partial(_run_stack, stack.name)) for stack in stacks),
            *((block, partial(run_block, block)) for stack in stacks for block in stack.blocks),
            *((head, partial(_run_head, head)) for head in self.heads if scope.choice.defers_logits),
        ]
        with ExitStack() as held:
            if stacks:
                held.enter_context(attention_on_layouts())
            held.enter_context(intercepting("forward", forwards))
            _scopes.append((self, scope))
            held.callback(_scopes.pop)
            yield

    def keywords(self, stack: Stack, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """What to call a stack with."""
        given, record = dict(zip(argument_names(stack.base), args, strict=False)) | kwargs, scope.record
        try:
            tokens = token_arguments(stack.base, given)
            places = tokens["input_ids"].numel()
            record.places, record.nodes = record.places + places, record.nodes + places
            is_both_ways = given.get("is_causal", getattr(stack.base.config, "is_causal", None)) is False
            layout = self._layout(stack, scope, tokens, is_both_ways)
        except PlainCallError as reason:
            record.why_plain = str(reason)
            return kwargs
        if isinstance(layout, TokenLayout):
            record.nodes -= places - layout.nodes
            if "use_cache" in argument_names(stack.base)[len(args) :]:  # It would hold the flat row.
                kwargs = kwargs | {"use_cache": False}
        return kwargs if layout is None else kwargs | {LAYOUT: layout}

    def _layout(
        self, stack: Stack, scope: Scope, tokens: Mapping[str, Tensor], is_both_ways: bool
    ) -> TokenLayout | Examination | None:
        """`is_both_ways` tells that this call uses a causal model as an encoder."""
        if why := self.hook():
            raise PlainCallError(why)
        if scope.trial == "examining":
            if module := replaced_forward(module for block in stack.blocks for module in block.modules()):
                raise PlainCallError(f"the forward of a {type(module).__name__} has been replaced")
            if stack.name in scope.record.examinations:
                return None
            return scope.record.examinations.setdefault(stack.name, Examination(stack, tokens["input_ids"].shape))
        is_causal = scope.choice.stacks[stack.name] and not is_both_ways
        tree = tree_of(stack, tokens, is_causal, may_wait=scope.trial is not None)
        sides = tree.padded_sides
        if scope.trial is not None:
            scope.record.padded_sides |= sides
            scope.record.had_full_mask |= "attention_mask" in tokens and not sides
            return TrialLayout(tree, is_causal, self._upload, scope.trial, scope.record)
        if len(tree.place_of_node) > _MOST_NODES * len(tree.node_of_place):
            return None
        if untried := sides.difference(scope.choice.skipped_sides):
            raise PlainCallError(f"no trial had yet shown that the loss ignores padding on the {min(untried)}")
        if sides and _scores_padding(scope.batch(), is_causal):
            raise PlainCallError("there are labels on padded places")
        return TokenLayout(tree, is_causal, self._upload, scope.on_read)

    def defers(self, module: nn.Module, scope: Scope) -> bool:
        is_on = scope.choice.defers_logits and scope.is_objective() and module in self.heads
        return is_on and not self.hook(on_heads=True)

    def logits(self, module: nn.Module, scope: Scope, forward: Any, hidden: Tensor) -> Any:
        """What a head returns. One that ChunkedLoss has named keeps its number of chunks."""
        chunks = getattr(forward, "logit_chunks", None)
        forward = forward if chunks is None else forward.inner
        if any(True for _ in module.children()):  # An adapter may be switched on or off before the logits are used.
            forward = partial(_as_marked, Rewind([module], buffers="keep").mark(), forward)
        on_whole = partial(setattr, scope.record, "whole_logits")
        chunks = chunks or (2 if scope.trial else None)
        head = Head(module, forward, on_whole, chunks, partial(_most_needed, scope))
        if scope.trial is not None:
            scope.record.heads.add(head)
        return deferred(head, hidden)


def _as_marked(mark: Mark, forward: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    with mark.revisited() if mark.changed() else nullcontext():
        return forward(rows)


def _run_stack(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a stack's `forward`."""
    if (active := _scopes[-1]) is not None and LAYOUT not in kwargs and not is_in_transform():
        speedups, scope = active
        stack = next((stack for stack in speedups.stacks if stack.name == name), None)
        if stack is not None and scope.is_objective() and (name in scope.choice.stacks or scope.trial == "examining"):
            keywords = speedups.keywords(stack, scope, args, kwargs)
            if not isinstance(keywords.get(LAYOUT), TokenLayout):
                return forward(*args, **keywords)
            with whole_masks():
                outputs = forward(*args, **keywords)
            is_expected = scope.choice.stacks[name] and makes_cache(stack.base, kwargs)
            return with_missing_cache(outputs) if is_expected else outputs
    return forward(*args, **kwargs)


def _run_head(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a head's `forward`."""
    active = _scopes[-1]
    if active is None or kwargs or len(args) != 1 or is_in_transform():
        return forward(*args, **kwargs)
    speedups, scope = active
    return speedups.logits(module, scope, forward, *args) if speedups.defers(module, scope) else forward(*args)


def is_deferred(head: nn.Module) -> bool:
    """Whether the speed-ups make this head return `DeferredLogits` just now."""
    active = _scopes[-1]
    return active is not None and active[0].defers(head, active[1])


def _most_needed(scope: Scope, is_needed: Tensor) -> int | None:
    """On a device, the host goes by the number of the batch's labels, and the device checks that they are enough."""
    if is_needed.is_cpu:
        return int(is_needed.sum())
    labels = _field(scope.batch(), "labels", may_wait=scope.trial is not None)
    most = None if labels is None else int((labels != _IGNORED).sum())
    if scope.trial is not None:
        scope.record.fits_labels &= most is not None and int(is_needed.sum()) <= most
        return int(is_needed.sum())
    if most is None or not scope.choice.counts_labels:
        return None
    assert_on_device(is_needed.sum() <= most, _TOO_FEW_LABELS)
    return most


def _field(batch: Any, name: str, may_wait: bool = False) -> Tensor | None:
    """A tensor of the batch, in host memory."""
    value = batch.get(name) if isinstance(batch, Mapping) else None
    return None if not isinstance(value, Tensor) else value.cpu() if may_wait else on_host(value)


def padded_sides_of(batch: Any) -> set[str]:
    names = [name for name in batch if str(name).endswith("attention_mask")] if isinstance(batch, Mapping) else []
    masks = (_field(batch, name) for name in names)
    return {side for mask in masks if mask is not None and mask.numel() for side in padded_sides(mask)}


def _scores_padding(batch: Any, is_causal: bool) -> bool:
    """Whether a label of the batch is at a padded place, or is predicted from one."""
    labels, mask = _field(batch, "labels"), _field(batch, "attention_mask")
    if labels is None or mask is None or labels.ndim < 2 or labels.shape != mask.shape:
        return False
    is_label, is_padding = labels != _IGNORED, mask == 0
    return bool((is_label & is_padding).any() or (is_causal and (is_label[..., 1:] & is_padding[..., :-1]).any()))
