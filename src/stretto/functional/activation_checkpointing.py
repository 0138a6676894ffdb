"""Recomputing activations rather than keeping them (Chen et al., "Training Deep Nets with Sublinear Memory Cost")."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stretto.core.rewind import Mark, Rewind
from stretto.core.seeding import CPU
from stretto.functional.wrapping import Level, Selection, Wrapper, inside, report, runs, select, wrap
from stretto.integrations.blocks import NEVER_CALLED, find_blocks, holds_layers
from stretto.integrations.transformers import has_history, is_cache


def apply_activation_checkpointing(model: nn.Module, modules: Selection | None = None) -> list[str]:
    """Makes each block store only its inputs during training, and run again in the backward pass.

    The second run sees the same random numbers, buffers, attributes and modes as the first, and changes none of them.

    Args:
        model: The model, which is changed in place.
        modules: Which blocks to recompute. It is a class, a pattern for module names such as `"blocks.*"`, or a list of
            these. By default they are the model's repeated blocks, and a `Sequential` of `n` single layers is cut into
            about `sqrt(n)` segments.

    Returns:
        The names of the blocks, and of the `Sequential` containers that were cut into segments.
    """
    if modules is None:
        chosen = _default_wrappers(model)
    else:
        chosen = {block: _Checkpointed() for named in select(model, modules) for block in _callable_parts(named)}
    for module, wrapper in chosen.items():
        wrap(module, wrapper)
    return report(
        model,
        chosen,
        "ActivationCheckpointing found nothing to change: the model has no repeated blocks and no nn.Sequential. "
        "Name the blocks, as in ActivationCheckpointing(modules=Block).",
    )


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, NEVER_CALLED):
        return [part for child in module.children() for part in _callable_parts(child)]
    return [module]


def _default_wrappers(model: nn.Module) -> dict[nn.Module, Wrapper]:
    """Each block is checkpointed whole. A Sequential of single layers that is in no block is cut into segments."""
    blocks = list(find_blocks(model))
    chosen: dict[nn.Module, Wrapper] = {
        block: _Segmented() if _overwrites_input(block) else _Checkpointed() for block in blocks
    }
    covered = set(inside([*blocks, *(module for module in model.modules() if not holds_layers(module))]))
    for module in model.modules():
        layers = list(module.children())
        is_flat = len(layers) > 1 and not any(map(holds_layers, layers))
        if is_flat and runs(module, nn.Sequential) and module not in covered:
            chosen[module] = _Segmented()
    return {module: how for module, how in chosen.items() if isinstance(how, _Checkpointed) or _has_parameters(module)}


def _overwrites_input(block: nn.Module) -> bool:
    return runs(block, nn.Sequential) and getattr(next(block.children()), "inplace", False)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


class _Checkpointed(Wrapper):
    level = Level.CHECKPOINT
    treats_tokens_alone = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        caches = list(filter(is_cache, values))
        is_training = self.module.training and torch.is_grad_enabled()
        if not is_training or any(has_history(cache, self.module) for cache in caches):
            return self.inner(*args, **kwargs)
        # A second run would append to a cache again, so the block gets none, as under Hugging Face's own switch.
        values = [None if is_cache(value) else value for value in values]
        # All by position: only there does torch check tensors for writes in place, and learn whose generator to replay.
        return _recomputed(partial(self._call, len(args), list(kwargs)), [self.module], *values)

    def _call(self, count: int, names: list[str], *values: Any) -> Any:
        return self.inner(*values[:count], **dict(zip(names, values[count:], strict=True)))


class _Segmented(Wrapper):
    level = Level.SEGMENTS

    def __call__(self, input: Any) -> Any:
        if not (self.module.training and torch.is_grad_enabled()):
            return self.inner(input)
        layers = list(self.module)
        # A segment starts with weights, since an activation may overwrite its input.
        starts = [index for index, layer in enumerate(layers) if _has_parameters(layer)]
        count = min(len(starts), round(math.sqrt(len(layers))))
        cuts = [starts[index * len(starts) // count] for index in range(count)] + [len(layers)]
        input = _in_turn(layers[: cuts[0]], input)
        for start, stop in pairwise(cuts):
            input = _recomputed(partial(_in_turn, layers[start:stop]), layers[start:stop], input)
        return input


def _in_turn(layers: Sequence[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


def _recomputed(function: Callable[..., Any], modules: Sequence[nn.Module], *values: Any) -> Any:
    marks: list[Mark] = []

    def run(*values: Any) -> Any:
        if torch.compiler.is_compiling():  # The compiler takes updates of buffers out of what it recomputes.
            return function(*values)
        if not marks:
            marks.append(Rewind(modules, device=CPU).mark())  # torch itself restores the generator of a GPU.
            return function(*values)
        with marks[0].revisited():
            return function(*values)

    return checkpoint(run, *values, use_reentrant=False)
