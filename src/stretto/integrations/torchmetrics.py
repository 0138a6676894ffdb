"""Feeds a torchmetrics object and computes it over all processes. Only this module knows its private attributes.

Its own synchronisation sends each state as a tensor. That hangs or crashes when a process has had no batch, or holds a
list of another length, and it is skipped under `sync_on_compute=False`.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from stretto.core.trees import map_tensors


def is_torchmetric(metric: Any) -> bool:
    return any(kind.__module__.startswith("torchmetrics.") for kind in type(metric).__mro__)


def has_plain_state(metric: Any) -> bool:
    """Whether it is a single `Metric`, which keeps all that it has seen in its declared states."""
    is_single = is_torchmetric(metric) and hasattr(metric, "_reductions")
    return is_single and not any(map(is_torchmetric, list(nn.Module.modules(metric))[1:]))


def state_of(metric: Any) -> dict[str, Any]:
    """A copy on the host of such a metric's states. Its `state_dict` leaves them out."""
    states = {name: getattr(metric, name) for name in (*metric._reductions, "_update_count")}
    return dict(_copied_to(torch.device("cpu"), states))


def load_state(metric: Any, states: Mapping[str, Any]) -> None:
    metric.reset()
    for name, value in _copied_to(metric.device, dict(states)).items():
        setattr(metric, name, value)


def compute_together(metric: Any, gather: Callable[[Any], list[Any]], has_data: bool) -> Any:
    """`metric.compute()` on the merged states of the processes that had data. Each then gets its own state back.

    `gather` takes a value from this process, and returns the values of all the processes that read different data.
    """
    members: list[Any] = [module for module in nn.Module.modules(metric) if hasattr(module, "_reductions")]
    sent = list(map(state_of, members)) if has_data else None
    shares = [share for share in gather(sent) if share is not None]
    with ExitStack() as held:
        for member, states in zip(members, zip(*shares, strict=True), strict=True):
            merged = {name: _merged([state[name] for state in states], how) for name, how in member._reductions.items()}
            merged |= {"_update_count": sum(state["_update_count"] for state in states), "_to_sync": False}
            for name, value in _copied_to(member.device, merged).items():
                held.callback(setattr, member, name, getattr(member, name))
                setattr(member, name, value)
        return metric.compute()


def _merged(states: list[Any], reduction: Callable[[Any], Any] | None) -> Any:
    if not isinstance(states[0], Tensor):
        items = [item for state in states for item in state]
        return reduction(items) if reduction is not None and items else items
    if len(states) == 1:
        return states[0]
    if getattr(reduction, "__name__", "") == "dim_zero_cat":  # Their lengths may differ.
        return torch.cat([torch.atleast_1d(state) for state in states])
    return torch.stack(states) if reduction is None else reduction(torch.stack(states))


def update_arguments(metric: Any, outputs: Any, targets: Any, is_shifted: bool) -> tuple[Any, Any]:
    """torchmetrics' own classes take the logits, lined up with the labels that the loss scores them against."""
    if not type(metric).__module__.startswith("torchmetrics."):
        return outputs, targets
    scores = outputs["logits"] if isinstance(outputs, Mapping) and "logits" in outputs else outputs
    if is_shifted and isinstance(scores, Tensor) and scores.shape[:-1] == getattr(targets, "shape", None):
        return scores[..., :-1, :].contiguous(), targets[..., 1:].contiguous()
    return scores, targets


def _copied_to(device: torch.device, states: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().to(device, copy=True), states)
