"""Checks a model's stored weights and loads them, whatever the model was compiled with.

A `state_dict` may have extra entries that are neither parameters nor buffers, such as a quantized layer's scales. Such
a tensor is restored in place. If the module makes it anew for each `state_dict`, it can't be restored, and so must not
change.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto.checkpoint.codec import encode
from stretto.checkpoint.optimizer_state import is_wrapper_subclass
from stretto.core.checksums import checksum
from stretto.core.modules import plain_weights
from stretto.errors import CheckpointError, listed, listed_lines
from stretto.parallel import shards
from stretto.torch_private.modules import EXTRA_STATE, copy_versions, own_buffers, plain_name
from stretto.torch_private.tensors import sparse_values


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
        raise CheckpointError(
            f"'{source}' is from another model:{listed_lines(problems)}\n"
            "Build the model that it was saved from, or choose a new run_dir."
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


def load_entries(model: nn.Module, values: Mapping[str, Any]) -> None:
    """A strict `load_state_dict`, from plain names, which also restores the tensors that the model doesn't take."""
    present = model.state_dict(keep_vars=True)
    state = {name: values[plain_name(name)] for name in present}
    left_over, missing = _offer(model, present, state)
    if unknown := [*missing, *(name for name in left_over if name not in present)]:
        raise CheckpointError(
            f"The model's state_dict() and load_state_dict() disagree about {listed(unknown)}, so its weights can't "
            "be restored. Make model.load_state_dict(model.state_dict()) work."
        )
    for name in left_over:
        if isinstance(present[name], Tensor):
            present[name].detach().copy_(state[name])


def fixed_entries(model: nn.Module) -> list[str]:
    """The names of the entries that nothing can restore. They are found by giving the model its own state."""
    present = model.state_dict(keep_vars=True)
    extras = _extras(model, present)
    if not extras or any(map(is_lazy, present.values())):
        return []
    copies = {
        name: value.detach().clone() if isinstance(value, Tensor) else deepcopy(value) for name, value in extras.items()
    }
    state = {name: value for name, value in present.items() if not _is_extra_state(model, name)} | copies
    left_over, _ = _offer(model, present, state)
    held = _held(model)
    return [name for name in left_over if name in extras and name not in held]


def check_restorable(model: nn.Module) -> None:
    """Refuse an entry that can't be restored and that training may change. One that describes frozen weights passes."""
    for name in fixed_entries(model):
        if all(parameter.requires_grad for parameter in _owner(model, name).parameters(recurse=False)):
            raise CheckpointError(
                f"The model's state_dict() has {plain_name(name)}, which its load_state_dict() doesn't take back, so "
                "the run could not resume. Keep that value in a buffer, or give its module get_extra_state() and "
                "set_extra_state(). Without a run_dir nothing is saved, and it can stay."
            )


def _offer(model: nn.Module, present: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Load `state`. Returns the names that the model didn't take, and those that it missed."""

    def load(withheld: set[str]) -> tuple[list[str], list[str]]:
        offered = OrderedDict((name, value) for name, value in state.items() if name not in withheld)
        copy_versions(present, offered)
        missing, unexpected = model.load_state_dict(offered, strict=False) or ((), ())
        return [*unexpected, *withheld], [name for name in missing if name not in withheld]

    try:
        return load(set())
    except RuntimeError:
        # A module may reject its own entry outright, as an 8-bit layer does once a forward pass has moved its scales.
        if not (held := _held(model)):
            raise
        return load(held)


def _extras(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    registered = set(map(id, (*model.parameters(), *model.buffers())))
    return {
        name: value for name, value in state.items() if id(value) not in registered and not _is_extra_state(model, name)
    }


def _held(model: nn.Module) -> set[str]:
    """The extra entries that are the model's own memory, which two calls of `state_dict` both refer to."""
    first, second = _extras(model, model.state_dict(keep_vars=True)), model.state_dict(keep_vars=True)
    return {
        name
        for name, value in first.items()
        if isinstance(value, Tensor) and shards.identity(value) == shards.identity(second[name])
    }


def _is_extra_state(model: nn.Module, name: str) -> bool:
    """Whether torch itself gives this entry back to its module."""
    if name.rpartition(".")[2] != EXTRA_STATE:
        return False
    return type(_owner(model, name)).set_extra_state is not nn.Module.set_extra_state


def _owner(module: nn.Module, name: str) -> nn.Module:
    """The innermost module on the way to an entry."""
    for step in name.split(".")[:-1]:
        if not isinstance(child := getattr(module, step, None), nn.Module):
            break
        module = child
    return module


_CHUNK = 2**22


def inexact_values(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """This process's shard of each floating-point tensor. A complex tensor is viewed as real."""
    found = {}
    for name, tensor in weights.items():
        if not isinstance(tensor, Tensor) or is_lazy(tensor) or tensor.is_meta:
            continue
        own = shards.local(tensor)
        if is_wrapper_subclass(own):  # Such as a quantized weight.
            continue
        own = sparse_values(own.detach()) if own.is_sparse else own.detach()
        own = torch.view_as_real(own.resolve_conj()) if own.is_complex() else own
        if own.is_floating_point() and own.layout is torch.strided and not own.is_nested:
            found[name] = own
    return found


def count_non_finite(values: Tensor) -> tuple[Tensor, Tensor]:
    """The NaNs and the infinities, counted on the device, in pieces so as to need little memory."""
    counts = []
    for chunk in values.reshape(-1).split(_CHUNK):
        chunk = chunk.bfloat16() if chunk.element_size() == 1 else chunk  # float8 has few operations.
        counts.append(torch.stack([chunk.isnan().count_nonzero(), chunk.isinf().count_nonzero()]))
    nans, infinities = torch.stack(counts).sum(0)
    return nans, infinities
