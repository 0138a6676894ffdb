"""Makes a sharded model whole for a while, so that each process can call it as often as it likes."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

_gathered: WeakSet[nn.Module] = WeakSet()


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
                module.unshard()
                state = module._get_fsdp_state()
                for kind in ("_forward_pre_hooks", "_forward_hooks"):
                    hooks = getattr(module, kind).items()
                    kept = [(key, hook) for key, hook in hooks if getattr(hook, "__self__", None) is not state]
                    _set_for_now(held, module, kind, OrderedDict(kept))
        yield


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
