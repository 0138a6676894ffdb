"""Makes a sharded model whole for a while, so that each process can call it as often as it likes."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from stretto.parallel.gather_precision import use_own_types
from stretto.parallel.shards import is_sharded, whole

_gathered: WeakSet[nn.Module] = WeakSet()
_splitting_hooks: WeakKeyDictionary[nn.Module, set[int]] = WeakKeyDictionary()
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


@contextmanager
def splitting(model: nn.Module) -> Iterator[None]:
    """The hooks that are added inside it serve tensor parallelism, and rest while the model is gathered."""
    before = {module: _hook_ids(module) for module in model.modules()}
    yield
    _splitting_hooks.update({module: new for module, old in before.items() if (new := _hook_ids(module) - old)})


def _hook_ids(module: nn.Module) -> set[int]:
    return {key for kind in _HOOKS for key in getattr(module, kind)}


def is_gathered(module: nn.Module) -> bool:
    return module in _gathered


@contextmanager
def gathered(roots: Iterable[nn.Module]) -> Iterator[None]:
    """Inside it the parameters are whole and FSDP is idle. All processes must enter it together. It can be nested."""
    modules = [each for root in roots for each in root.modules() if not is_gathered(each)]
    with ExitStack() as held:
        held.enter_context(torch.no_grad())  # Nothing would reduce the gradients.
        held.callback(_gathered.difference_update, modules)
        _gathered.update(modules)
        for module in modules:
            # With this mark, transformers keeps the processes in step as it generates.
            if getattr(module, "_is_fsdp_managed_module", False):
                _set_for_now(held, module, "_is_fsdp_managed_module", False)
            if isinstance(module, FSDPModule):
                held.callback(module.reshard)
                use_own_types(module)
                module.unshard()
                state = module._get_fsdp_state()
                for kind in _HOOKS:
                    hooks = getattr(module, kind).items()
                    kept = [(key, hook) for key, hook in hooks if getattr(hook, "__self__", None) is not state]
                    _set_for_now(held, module, kind, OrderedDict(kept))
            if module in _splitting_hooks:
                _join(held, module)
        yield


def _join(held: ExitStack, module: nn.Module) -> None:
    for kind in _HOOKS:
        kept = [(key, hook) for key, hook in getattr(module, kind).items() if key not in _splitting_hooks[module]]
        _set_for_now(held, module, kind, OrderedDict(kept))
    for name, parameter in module._parameters.items():
        if is_sharded(parameter):
            held.callback(module._parameters.__setitem__, name, parameter)
            module._parameters[name] = nn.Parameter(whole(parameter).clone(), requires_grad=False)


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
