"""Finding residual branches: the F of `x + F(x)`, or of `W x + F(x)` where the shortcut is a projection."""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.fx import Node
from torch.nn import functional as F

from stretto.functional.submodules import inside
from stretto.functional.tracing import trace
from stretto.functional.wrapping import runs
from stretto.modules import BATCH_NORMS, CONVOLUTIONS
from stretto.torch_private.modules import own_children, own_parameters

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
    blocks = [each for each in inside(scope) if own_children(each) and not runs(each, nn.Sequential)]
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
        sources = [each for each in node.all_input_nodes if each in body]
        if _module(node) is not None and type(_module(node)) not in _SCALING_MODULES:
            return node
        if len(sources) != 1:
            break
        if _is_first_item(node) and _module(sources[0]) is not None:  # As of attention's (output, weights).
            others = [user for user in sources[0].users if user is not node]
            return sources[0] if all(e.target is operator.getitem and e.args[1] in (1, 2) for e in others) else None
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
    """`node` and all whose values reach it."""
    found, waiting = set(), [node]
    while waiting:
        if (each := waiting.pop()) not in found:
            found.add(each)
            waiting += () if _is_shape_only(each) else each.all_input_nodes
    return found


def _depth(node: Node) -> int:
    """The layers of weights in a call. A table, such as of positions, is none: it isn't a function of the stream."""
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
