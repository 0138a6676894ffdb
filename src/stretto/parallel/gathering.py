"""Makes a sharded model whole for a while, so that each process can call it as often as it likes."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from stretto.parallel.shards import is_sharded, whole
from stretto.torch_private.fsdp import MANAGED_MARK, is_own_hook, use_own_types
from stretto.torch_private.modules import FORWARD_HOOKS, own_parameters

_gathered: WeakSet[nn.Module] = WeakSet()
_splitting_hooks: WeakKeyDictionary[nn.Module, set[int]] = WeakKeyDictionary()


@contextmanager
def splitting(model: nn.Module) -> Iterator[None]:
    """Records the hooks that tensor parallelism adds inside it, so that `gathered` can turn them off."""
    before = {module: _hook_ids(module) for module in model.modules()}
    yield
    _splitting_hooks.update({module: new for module, old in before.items() if (new := _hook_ids(module) - old)})


def _hook_ids(module: nn.Module) -> set[int]:
    return {key for kind in FORWARD_HOOKS for key in getattr(module, kind)}


def is_gathered(module: nn.Module) -> bool:
    return module in _gathered


@contextmanager
def gathered(roots: Iterable[nn.Module]) -> Iterator[None]:
    """Inside it the parameters are whole and FSDP's hooks are off. All ranks must enter it. It can be nested."""
    modules = [module for root in roots for module in root.modules() if not is_gathered(module)]
    with ExitStack() as held:
        held.enter_context(torch.no_grad())  # Nothing would reduce the gradients.
        held.callback(_gathered.difference_update, modules)
        _gathered.update(modules)
        for module in modules:
            # With this mark, transformers keeps the processes in step as it generates.
            if getattr(module, MANAGED_MARK, False):
                _set_for_now(held, module, MANAGED_MARK, False)
            if isinstance(module, FSDPModule):
                held.callback(module.reshard)
                use_own_types(module)
                module.unshard()
                for kind in FORWARD_HOOKS:
                    hooks = getattr(module, kind).items()
                    kept = [(key, hook) for key, hook in hooks if not is_own_hook(module, hook)]
                    _set_for_now(held, module, kind, OrderedDict(kept))
            if module in _splitting_hooks:
                _join(held, module)
        yield


def _join(held: ExitStack, module: nn.Module) -> None:
    """Undo tensor parallelism for one module, until `held` is closed."""
    for kind in FORWARD_HOOKS:
        kept = [(key, hook) for key, hook in getattr(module, kind).items() if key not in _splitting_hooks[module]]
        _set_for_now(held, module, kind, OrderedDict(kept))
    for name, parameter in own_parameters(module).items():
        if is_sharded(parameter):
            held.callback(own_parameters(module).__setitem__, name, parameter)
            own_parameters(module)[name] = nn.Parameter(whole(parameter).clone(), requires_grad=False)


def _set_for_now(held: ExitStack, module: nn.Module, name: str, value: Any) -> None:
    held.callback(setattr, module, name, getattr(module, name))
    setattr(module, name, value)


class GatheringMethod:
    """Stands for a method, such as `generate`, that uses a module's parameters without calling the module."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self._module, self.__wrapped__ = module, getattr(module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with gathered([self._module]):
            return self.__wrapped__(*args, **kwargs)
