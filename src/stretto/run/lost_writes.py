"""Finds the parameters of a model on the meta device that a constructor wrote over their layers' own values.

A meta tensor keeps no values, but it counts the writes to it. The few kinds of write that it doesn't count show only in
the constructor's code.
"""

import dis
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto.integrations import adapter_for
from stretto.torch_private.modules import RESET_METHODS, own_buffers, own_parameters
from stretto.torch_private.tensors import version

_SKIPPED_ON_META = {"trunc_normal_", "orthogonal_", "dirac_", "sparse_"}

_overwritten: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
"""Filling a tensor changes its count, and a model may be given to a second Trainer after the first has refused it."""


class Writes(NamedTuple):
    """What constructors wrote, outside the models whose library initialises them.

    Attributes:
        counted: The parameters that were written more often than torch's layers write them, as modules and keys.
        uncounted: The modules whose constructors may have written any parameter inside them.
    """

    counted: set[tuple[nn.Module, str]]
    uncounted: list[nn.Module]


def constructor_writes(roots: Iterable[nn.Module]) -> Writes:
    modules = list(nn.ModuleList(roots).modules())
    of_library = {inner for module in modules if adapter_for(module).initialiser(module) for inner in module.modules()}
    modules = [module for module in modules if module not in of_library and _has_meta_parameters(module)]
    expected = _writes_by_torch(modules)
    for module in modules:
        counts = {key: (version(tensor), expected[tensor]) for key, tensor in module.named_parameters(recurse=False)}
        _overwritten.setdefault(module, {key for key, (found, usual) in counts.items() if found > usual})
    kinds = {kind for kind in set(map(type, modules)) if _writes_uncounted(kind)}
    return Writes(
        {(module, key) for module in modules for key in _overwritten[module]},
        [module for module in modules if type(module) in kinds],
    )


def reset_method(module: nn.Module) -> Callable[[], object] | None:
    return next((getattr(module, name) for name in RESET_METHODS if hasattr(type(module), name)), None)


def is_of_torch(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch.")


def _has_meta_parameters(module: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in module.parameters()) and not any(map(is_lazy, module.parameters()))


@torch.no_grad()
def _writes_by_torch(modules: list[nn.Module]) -> dict[Tensor, int]:
    """How often the initialisers of torch's layers write each tensor. They are run on stand-ins."""
    pairs: list[tuple[Tensor, Tensor]] = []
    with ExitStack() as held:
        for module in nn.ModuleList(modules).modules():
            tables: list[dict[str, Any]] = [own_parameters(module), own_buffers(module)]
            for table in tables:
                for key, tensor in list(table.items()):
                    if tensor is not None and not is_lazy(tensor):
                        held.callback(table.__setitem__, key, tensor)
                        table[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                        pairs.append((tensor, table[key]))
        for reset in map(reset_method, modules):
            if reset is not None and is_of_torch(reset):
                reset()
    counts: dict[Tensor, int] = {}
    for tensor, stand_in in pairs:  # Only one of the layers that share a tied weight has made it.
        counts[tensor] = max(counts.get(tensor, 0), version(stand_in))
    return counts


def _writes_uncounted(kind: type) -> bool:
    """Whether a constructor writes through `.data`, or with a function of `nn.init` that skips meta tensors."""
    waiting, seen = [vars(base).get("__init__") for base in kind.__mro__], set()
    while waiting:
        function = waiting.pop()
        if not inspect.isfunction(function) or is_of_torch(function) or function in seen:
            continue
        seen.add(function)
        waiting.append(getattr(function, "__wrapped__", None))
        names = list(_names_in(function.__code__))
        if _SKIPPED_ON_META.intersection(names) or any(map(_is_write_to_data, pairwise(names))):
            return True
        for name in set(names).difference(RESET_METHODS):  # Those run again when the model is filled.
            waiting += [getattr(kind, name, None), function.__globals__.get(name)]
    return False


def _names_in(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _names_in(instruction.argval)
        elif instruction.opcode in dis.hasname:
            yield instruction.argval


def _is_write_to_data(names: tuple[str, str]) -> bool:
    first, second = names
    is_in_place = first == "data" and second.endswith("_") and second != "requires_grad_" and hasattr(Tensor, second)
    return is_in_place or (first in ("weight", "bias") and second == "data")
