"""Finds residual branches, by tracing each block's forward pass with no data.

A branch is the F of `x + F(x)`, or of `W x + F(x)` where the shortcut is a projection.
"""

import copy
import inspect
import operator
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.fx import Node
from torch.nn import functional as F

from stretto.core.modules import BATCH_NORMS, CONVOLUTIONS
from stretto.functional.wrapping import inside, runs
from stretto.torch_private.modules import BUFFERS, CHILDREN, PARAMETERS, drop_hooks, own_children, own_parameters

_SUMS = (operator.add, operator.iadd, torch.add, "add", "add_")
_PRODUCTS = (operator.mul, operator.imul, torch.mul, "mul")
_SHAPE_ONLY = (
    *("size", "dim", "numel", "new_zeros", "new_ones", "new_full", "new_empty"),
    *(torch.zeros_like, torch.ones_like, torch.full_like, torch.empty_like, torch.rand_like, torch.randn_like),
)
# f(c x) = c f(x) for c >= 0, so a factor before one of these is a factor after it.
_SCALING_FUNCTIONS = (F.dropout, F.dropout2d, F.relu, F.leaky_relu, torch.relu, "relu", "contiguous")
_SCALING_MODULES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.ReLU, nn.LeakyReLU)
_IN_SHORTCUTS = (nn.Linear, *BATCH_NORMS, nn.GroupNorm)
_POOLS = (nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)


def branch_ends(model: nn.Module, scope: Iterable[nn.Module]) -> dict[nn.Module, nn.Module]:
    """The last layer of each residual branch in `scope`, with the block that adds it, in the model's order.

    Scaling such a layer's output scales its branch and nothing else. Where that can't be shown, there is no entry.
    """
    places = Counter(child for parent in model.modules() for child in own_children(parent).values())
    blocks = [module for module in inside(scope) if own_children(module) and not runs(module, nn.Sequential)]
    ends = {end: block for block in blocks for end in _ends_in(block) if places[end] == 1}
    return {module: ends[module] for module in model.modules() if module in ends}


def _ends_in(block: Any) -> Iterator[nn.Module]:
    # torch's own layers inspect their inputs, so they can't be traced.
    if runs(block, nn.TransformerEncoderLayer):
        yield from (block.dropout1, block.dropout2)
    elif runs(block, nn.TransformerDecoderLayer):
        yield from (block.dropout1, block.dropout2, block.dropout3)
    elif (graph := trace(block)) is not None:
        calls = Counter(map(_module, graph.nodes))
        for node in graph.nodes:
            if node.target in _SUMS and len(node.args) == 2 and len(node.all_input_nodes) == 2:
                one, other = node.all_input_nodes
                end = _end_of(one, shortcut=other) or _end_of(other, shortcut=one)
                if end is not None and calls[_module(end)] == 1:
                    yield _module(end)


def _end_of(branch: Node, shortcut: Node) -> Node | None:
    """The call that ends `branch`, if it forks from `shortcut` and has more layers of weights."""
    upstream, projections = _upstream(branch), 0
    while shortcut not in upstream:
        if not _is_projection(_module(shortcut)) or not shortcut.all_input_nodes:
            return None
        projections += _depth(shortcut)
        shortcut = shortcut.all_input_nodes[0]
    body = {node for node in upstream if node is not shortcut and shortcut in _upstream(node)}
    return _last_call(branch, body) if projections <= 1 and sum(map(_depth, body)) > projections else None


def _last_call(node: Node, body: set[Node]) -> Node | None:
    """Go back from the sum to a module's call, through operations that pass a factor on and feed nothing else."""
    while node in body and sum(not _is_shape_only(user) for user in node.users) == 1:
        sources = [source for source in node.all_input_nodes if source in body]
        if _module(node) is not None and type(_module(node)) not in _SCALING_MODULES:
            return node
        if len(sources) != 1:
            break
        if _is_first_item(node) and _module(sources[0]) is not None:  # As of attention's (output, weights).
            others = [user for user in sources[0].users if user is not node]
            take_other_items = all(user.target is operator.getitem and user.args[1] in (1, 2) for user in others)
            return sources[0] if take_other_items else None
        if not _passes_factor(node):
            break
        node = sources[0]
    return None


def _passes_factor(node: Node) -> bool:
    """Whether a factor for each sample goes through unchanged."""
    if node.target == "permute":
        order = node.args[1] if len(node.args) > 1 else None
        return bool((order[0] if isinstance(order, tuple | list) else order) == 0)
    if node.target == "transpose":
        return len(node.args) == 3 and 0 not in node.args[1:]
    if node.target in _PRODUCTS:
        return len(node.args) == 2 and node.args[0] is not node.args[1]
    return node.target in _SCALING_FUNCTIONS or type(_module(node)) in _SCALING_MODULES


def _upstream(node: Node) -> set[Node]:
    """`node` and every node whose value it depends on."""
    found, waiting = set(), [node]
    while waiting:
        if (source := waiting.pop()) not in found:
            found.add(source)
            waiting += () if _is_shape_only(source) else source.all_input_nodes
    return found


def _depth(node: Node) -> int:
    """How many weight matrices a call applies. An embedding table doesn't count, since it transforms no input."""
    return 0 if _module(node) is None else sum(map(_has_matrix, _module(node).modules()))


def _has_matrix(layer: nn.Module) -> bool:
    if isinstance(layer, (nn.Linear, *CONVOLUTIONS)):
        return True
    weight = own_parameters(layer).get("weight")
    return weight is not None and weight.ndim > 1 and not isinstance(layer, nn.Embedding | nn.LayerNorm)


def _is_projection(module: Any) -> bool:
    if isinstance(module, CONVOLUTIONS):
        return max(module.kernel_size) == 1
    return isinstance(module, (*_IN_SHORTCUTS, *_POOLS))


def _is_shape_only(node: Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return node.target in _SHAPE_ONLY


def _is_first_item(node: Node) -> bool:
    return node.target is operator.getitem and bool(node.args[1] == 0)


def _module(node: Node) -> Any:
    return node.meta.get("module")


def trace(module: nn.Module) -> fx.Graph | None:
    """The training pass with default arguments, or None if its course depends on the data.

    Each call of a submodule is one node, with the module in `meta["module"]`; only Sequentials are opened.
    `fx.symbolic_trace` won't do: it runs the module itself, which would keep any attribute that the pass assigns.
    """
    if not runs(module, type(module)):
        return None
    tracer = _Tracer(fx.Graph())
    try:
        parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
        required = [
            tracer.create_proxy("placeholder", parameter.name, (), {})
            for index, parameter in enumerate(parameters)
            if index == 0
            or (parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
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
    stand_in = object.__new__(type(module))
    fields = vars(stand_in)
    for name, value in vars(module).items():
        fields[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    fields["training"] = True
    drop_hooks(stand_in)
    for table in (PARAMETERS, BUFFERS):
        fields[table] = {
            name: None if tensor is None else tracer.create_proxy("placeholder", "constant", (), {})
            for name, tensor in fields[table].items()
        }
    fields[CHILDREN] = {
        name: None if child is None else _stand_in(child, tracer) for name, child in own_children(module).items()
    }
    opened = runs(module, nn.Sequential)
    fields["forward"] = partial(type(module).forward, stand_in) if opened else partial(tracer.call, module)
    return stand_in
