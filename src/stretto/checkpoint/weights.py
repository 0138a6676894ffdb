"""A model's weights under plain names, whatever it was compiled with, and back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto.checkpoint.codec import encode
from stretto.checkpoint.extra_entries import fixed_entries, load_entries
from stretto.checksums import checksum
from stretto.errors import CheckpointError
from stretto.modules import plain_weights
from stretto.parallel import shards
from stretto.torch_private.modules import own_buffers, plain_name

_MOST_LISTED = 12


def check_weights(model: nn.Module, saved: Mapping[str, Any], source: object) -> dict[str, Any]:
    """`saved`, with every name of each tied weight. If it doesn't fit, a CheckpointError lists the differences."""
    present, saved = plain_weights(model), dict(saved)
    present |= {name: saved[name] for name in _filled_since(model, saved)}
    ties: dict[object, list[str]] = {}
    for name, tensor in present.items():
        if isinstance(tensor, Tensor) and not is_lazy(tensor):
            ties.setdefault(shards.identity(tensor), []).append(name)
    problems = []
    for names in (names for names in ties.values() if len(names) > 1):
        found = [name for name in names if name in saved]
        for name in names if found else ():
            # Hugging Face exports leave out all but one name of a tied weight.
            if not _same(saved.setdefault(name, saved[found[0]]), saved[found[0]]):
                problems.append(f"{name}: tied to {found[0]} in the model, but saved with other values")
    problems += [f"{name}: in the model, but not saved" for name in present if name not in saved]
    problems += [f"{name}: saved, but not in the model" for name in saved if name not in present]
    for name, tensor in present.items():
        stored = saved.get(name)
        sized = isinstance(tensor, Tensor) and isinstance(stored, Tensor) and not is_lazy(tensor)
        if sized and tensor.shape != saved[name].shape:
            problems.append(f"{name}: saved with shape {tuple(saved[name].shape)}, but {tuple(tensor.shape)} here")
    for name in () if problems else map(plain_name, fixed_entries(model)):
        if _contents(present[name]) != _contents(saved[name]):
            problems.append(f"{name}: saved with another value, which the model's load_state_dict() doesn't take")
    if problems:
        more = [f"and {len(problems) - _MOST_LISTED} more"] if len(problems) > _MOST_LISTED else []
        raise CheckpointError(
            f"'{source}' is from another model:\n  "
            + "\n  ".join(problems[:_MOST_LISTED] + more)
            + "\nBuild the model that it was saved from, or choose a new run_dir."
        )
    return saved


def load_weights(model: nn.Module, saved: Mapping[str, Any]) -> None:
    device = next((parameter.device for parameter in model.parameters()), None)
    for name, (module, attribute) in _filled_since(model, saved).items():
        setattr(module, attribute, torch.empty_like(saved[name], device=device))
    load_entries(model, saved)


@contextmanager
def weights_replaced(model: nn.Module, saved: Mapping[str, Any]) -> Iterator[None]:
    """Give the model the `saved` weights inside the block. Its own are kept on the host and restored exactly."""
    own = {name: _set_aside(weight) for name, weight in plain_weights(model).items()}
    try:
        load_weights(model, saved)
        del saved
        yield
    finally:
        for name, weight in plain_weights(model).items():
            if shards.is_sharded(weight):  # One at a time, so that the device never holds a second copy.
                shards.local(weight).detach().copy_(own[name])
                own[name] = weight
        load_weights(model, own)


def _set_aside(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if is_lazy(value) else shards.local(value).detach().to("cpu", copy=True)
    return deepcopy(value)


def _filled_since(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, tuple[nn.Module, str]]:
    """The buffers that hold a placeholder until the first batch sizes them, as a quantization observer's do."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, buffer in own_buffers(module).items():
            stored = saved.get(name := plain_name(f"{path}.{attribute}".lstrip(".")))
            if not isinstance(stored, Tensor) or (buffer is not None and is_lazy(buffer)):
                continue
            if buffer is None or (buffer.numel() <= 1 and buffer.shape != stored.shape):
                found[name] = module, attribute
    return found


def _same(first: Tensor, second: Tensor) -> bool:
    return first is second or torch.equal(shards.local(first), shards.local(second))


def _contents(value: Any) -> Any:
    """What a checkpoint keeps of a value, in a form that can be compared."""
    return encode(value, lambda _, tensor: repr(checksum(tensor.cpu().flatten())), strides=False)
