"""Finds what would notice a speed-up: hooks on the model's layers, and plug-ins that read the model's outputs."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn

from stretto.core.callers import is_users, names_in
from stretto.core.intercepting import Intercepted
from stretto.integrations.twin import own_class
from stretto.speedups.stacks import Stack
from stretto.torch_private.modules import global_hook_tables, hook_tables

_BLIND_HOOKS = (
    *("torch.distributed.", "torch.nn.utils.", "transformers.", "peft."),
    *("stretto.diagnosis.", "stretto.integrations.", "stretto.parallel.", "stretto.run.", "stretto.step."),
    "stretto.torch_private.",
)
"""The packages whose hooks move, cast, shard, screen or collect tensors, and don't mind how the tokens are laid out."""
_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "stretto")


class Hooks:
    """The hooks on some modules, as they are at each moment. Pre-hooks on the `callers` see only the batch."""

    def __init__(self, modules: Iterable[nn.Module], callers: Iterable[nn.Module]) -> None:
        before = {id(hook_tables(module)[0]) for module in callers}
        own = [table for module in modules for table in hook_tables(module) if id(table) not in before]
        self._tables = [*own, *global_hook_tables()]

    def onlooker(self) -> str | None:
        """The name of a hook that may look at activations, if there is one."""
        for table in filter(None, self._tables):
            for hook in table.values():
                if not _package_of(hook).startswith(_BLIND_HOOKS):
                    return str(getattr(_underlying(hook), "__qualname__", type(hook).__name__))
        return None


def _package_of(function: Any) -> str:
    return getattr(_underlying(function), "__module__", None) or ""


def _underlying(hook: Any) -> Any:
    hook = inspect.unwrap(hook)
    return _underlying(hook.func) if isinstance(hook, partial) else hook


def replaced_forward(modules: Iterable[nn.Module]) -> nn.Module | None:
    """A module whose `forward` has been replaced by code that may treat each row in its own way."""
    for module in modules:
        forward = vars(module).get("forward")
        while isinstance(forward, Intercepted) or getattr(forward, "treats_tokens_alone", False):
            forward = forward.inner  # type: ignore[union-attr]
        # transformers gives each subclass of a block a new `forward`, and FSDP makes a subclass.
        own = type(module).forward, own_class(module).forward
        is_own = forward is None or getattr(forward, "__func__", None) in own
        # transformers swaps in kernels from the Hub for the layers that name one. They compute the same.
        is_own |= hasattr(type(module), "kernel_layer_name") and inspect.ismethod(forward)
        if not is_own and not _package_of(forward).startswith("stretto.torch_private."):  # That is FSDP's.
            return module
    return None


def embeds_rows_alike(stack: Stack) -> bool:
    """Whether equal prefixes are sure to be embedded alike. A layer of the user's may add something to each row."""
    known = {*_LIBRARIES, _library_of(stack.base)}
    return all(_library_of(layer) in known for layer in stack.outer_layers) and not replaced_forward(stack.outer_layers)


def _library_of(module: nn.Module) -> str:
    return str(own_class(module).__module__).partition(".")[0]


def mentions_outputs(callback: object, methods: Iterable[str]) -> bool:
    """Whether the name `outputs` is in these methods, or in code of the user's that they name.

    A callback declares no reads, and by the time that it reads the outputs it is too late to compute more of them.
    """
    waiting: list[tuple[Any, object]] = [(inspect.getattr_static(callback, name, None), callback) for name in methods]
    seen = set[int]()
    while waiting:
        value, owner = waiting.pop()
        if id(value) in seen or isinstance(value, nn.Module | type):
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            if is_users(value.__code__.co_filename):
                if "outputs" in (names := set(names_in(value.__code__))):
                    return True
                waiting += [(named, owner) for named in _named_by(value, names, owner)]
        elif inspect.ismethod(value):
            waiting.append((value.__func__, value.__self__))
        elif isinstance(value, partial | staticmethod | classmethod):
            waiting.append((value.func if isinstance(value, partial) else value.__func__, owner))
        elif callable(value):
            waiting.append((type(value).__call__, value))
    return False


def _named_by(function: FunctionType, names: set[str], owner: object) -> Iterator[Any]:
    """The globals, the variables of its closure and the attributes of its owner that a function may call."""
    for name in names:
        yield function.__globals__.get(name)
        yield from (vars(holder).get(name) for holder in (owner, *type(owner).__mro__) if hasattr(holder, "__dict__"))
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is still empty.
            yield cell.cell_contents
