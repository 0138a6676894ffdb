"""Reading one module's forward pass as a graph, with no data and no effect on the module."""

import copy
import inspect
import warnings
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from stretto.functional.wrapping import runs
from stretto.torch_private.modules import BUFFERS, CHILDREN, PARAMETERS, drop_hooks, own_children


def trace(module: nn.Module) -> fx.Graph | None:
    """The training pass with default arguments, or None if its course depends on the data.

    Each call of a submodule is one node, with the module in `meta["module"]`; only Sequentials are opened.
    `fx.symbolic_trace` won't do: it runs the module itself, which would keep any attribute that the pass assigns.
    """
    if not runs(module, type(module)):
        return None
    tracer = _Tracer(fx.Graph())
    try:
        required = [
            tracer.create_proxy("placeholder", name, (), {})
            for index, (name, each) in enumerate(list(inspect.signature(type(module).forward).parameters.items())[1:])
            if index == 0 or (each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD)
        ]
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            outputs = type(module).forward(_stand_in(module, tracer), *required)
        tracer.graph.output(tracer.create_arg(outputs))
    except Exception:  # The pass is the user's code, and may raise anything when it meets a symbol.
        return None
    return tracer.graph


class _Tracer(fx.proxy.GraphAppendingTracer):
    def create_arg(self, a: Any) -> Any:
        try:
            return super().create_arg(a)
        except NotImplementedError:  # A tensor or another object that doesn't depend on the inputs.
            return None

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if runs(module, nn.Identity):
            return args[0]
        proxy = self.create_proxy("call_function", nn.Module.__call__, args, kwargs, name="module")
        proxy.node.meta["module"] = module
        return proxy


def _stand_in(module: nn.Module, tracer: _Tracer) -> nn.Module:
    """A shallow copy with no hooks, whose tensors are symbols and whose calls are only recorded."""
    double = object.__new__(type(module))
    fields = vars(double)
    for name, value in vars(module).items():
        fields[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    fields["training"] = True
    drop_hooks(double)
    for table in (PARAMETERS, BUFFERS):
        fields[table] = {
            name: None if tensor is None else tracer.create_proxy("placeholder", "constant", (), {})
            for name, tensor in fields[table].items()
        }
    fields[CHILDREN] = {
        name: None if child is None else _stand_in(child, tracer) for name, child in own_children(module).items()
    }
    opened = runs(module, nn.Sequential)
    fields["forward"] = partial(type(module).forward, double) if opened else partial(tracer.call, module)
    return double
