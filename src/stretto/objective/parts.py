"""The parts of what a loss returned: their names, which of them are trained, and with what weight."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from stretto.core.trees import children
from stretto.core.varying import varying
from stretto.data import batch as batches
from stretto.errors import ConfigError
from stretto.mean import Mean
from stretto.time import Clock
from stretto.torch_private.autograd import is_scalar

WHOLE = ""
"""The key of a loss that has no parts."""
TOTAL = "loss"
"""The key of a dict's total, beside which the other parts are only logged."""

_JOINS = ("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "Mean", "Sum", "Alias", "View", "ToCopy")


def parts_of(loss: Any) -> dict[str, Tensor]:
    """Each part as a 0-dim tensor, which may be a `Mean`."""
    if type(loss) is Tensor and not loss.ndim:
        return {WHOLE: loss}
    return {key: _scalar(part, described(key).replace("the", "The", 1)) for key, part in items_of(loss).items()}


def items_of(loss: Any) -> dict[str, Any]:
    """Each part as the very object that was returned."""
    items = None if isinstance(loss, Tensor) else children(loss)
    return {str(key): part for key, part in items.items()} if items else {WHOLE: loss}


def described(key: str) -> str:
    return "the loss" if key == WHOLE else f"the loss's part {key!r}"


def is_metric(part: Tensor) -> bool:
    """Whether a part has the weight 0, so that it is logged under its own name and never trained."""
    return isinstance(part, Mean) and not callable(part.weight) and not part.weight


def trained_parts(parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if TOTAL in parts:
        return {TOTAL: parts[TOTAL]}
    return {key: part for key, part in parts.items() if not is_metric(part)}


def weight_of(part: Tensor, clock: Clock) -> float:
    if not isinstance(part, Mean):
        return 1
    return varying(partial(part.weight, clock)) if callable(part.weight) else part.weight


def value_of(part: Tensor) -> Tensor:
    return part.value if isinstance(part, Mean) else part


def name_of(key: str, part: Tensor) -> str:
    """What a part is logged as, after `train/` or `eval/`."""
    return "loss" if key == WHOLE else key if is_metric(part) else f"loss/{key}"


def check_total(parts: Mapping[str, Tensor]) -> None:
    """Refuse a part called "loss" that was computed from none of the other parts that have a gradient."""
    if TOTAL not in parts or not parts[TOTAL].requires_grad:
        return
    others = {key: value_of(part).grad_fn for key, part in parts.items() if key != TOTAL and not is_metric(part)}
    others = {key: node for key, node in others.items() if node is not None}
    inside = autograd_nodes([parts[TOTAL]]) if others else set()
    if others and not any(_is_made_from(node, inside) for node in others.values()):
        raise ConfigError(
            f'The loss returned a part called "loss" beside {", ".join(map(repr, others))}, from which it was not '
            'computed, so it is unclear what should be trained. To train the sum of all the parts, give "loss" another '
            'name. To train "loss" alone and only log the others, detach them.'
        )


def _is_made_from(node: Any, inside: set[Any]) -> bool:
    if node in inside:
        return True
    sources = [source for source, _ in node.next_functions if source is not None]
    is_plain = node.name().partition("Backward")[0] in _JOINS and is_scalar(node)
    return is_plain and bool(sources) and all(_is_made_from(source, inside) for source in sources)


def autograd_nodes(parts: Iterable[Tensor]) -> set[Node]:
    """The nodes that a backward pass from these parts of a loss would run."""
    nodes: set[Node] = set()
    waiting = [value_of(part).grad_fn for part in parts]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [source for source, _ in node.next_functions]
    return nodes


def _scalar(loss: Any, what: str) -> Tensor:
    if isinstance(loss, float | int):
        return torch.tensor(float(loss))
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ConfigError(
            f"{what} is {batches.describe(loss)}, not a scalar. "
            "Return a mean, such as losses.mean(), or a tuple or dict of means."
        )
    return loss.reshape(()) if loss.ndim else loss
