"""A run's settings as plain values: for `run.json`, and to compare on a resume and between processes."""

import dataclasses
import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stretto.core.json_values import as_json
from stretto.redaction import redact
from stretto.schedules import ComposableScheduler, Schedule
from stretto.schedules.torch_schedulers import arguments_of
from stretto.state import Algorithm
from stretto.time import Time

# They choose a kernel or keep a record; they are not choices about the result.
_NOT_SETTINGS = {"params", "param_names", "initial_lr", "foreach", "fused", "capturable", "differentiable"}


def plain(value: Any) -> Any:
    """`value` as strict JSON can hold it, and the same in every process: an object is known by its class.

    Secrets are left out.
    """
    return redact(as_json(value, _described))


def _described(value: Any, path: str) -> Any:
    """What stands for a value that JSON can't hold."""
    if isinstance(value, str | Time):
        return str(value)
    if value is None or isinstance(value, int | float | Mapping | list | tuple):
        return value
    if isinstance(value, Tensor) and value.numel() > 16:
        return f"tensor{tuple(value.shape)}"
    if hasattr(value, "tolist") and not isinstance(value, type):
        return _described(value.tolist(), path)
    if isinstance(value, set | frozenset):
        return sorted(as_json(list(value), _described), key=str)
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, **value.keywords}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        return {"class": type(value).__name__, **fields}
    if isinstance(value, Schedule):
        return {"class": type(value).__name__, **{key: item for key, item in vars(value).items() if key[0] != "_"}}
    if inspect.isroutine(value) or isinstance(value, type):
        return value.__name__
    return str(value) if type(value).__module__ in ("datetime", "pathlib", "torch") else type(value).__name__


def describe_algorithm(algorithm: Algorithm) -> dict[str, Any]:
    """Its class, and each constructor argument that it keeps in an attribute of that name."""
    arguments: dict[str, Any] = {}
    for kind in type(algorithm).__mro__:
        for name in list(inspect.signature(vars(kind)["__init__"]).parameters)[1:] if "__init__" in vars(kind) else ():
            for attribute in (name, f"_{name}"):
                if attribute in vars(algorithm):
                    arguments.setdefault(name, plain(vars(algorithm)[attribute]))
    return {"class": type(algorithm).__name__, **redact(arguments)}


def describe_scheduler(wrapper: ComposableScheduler) -> dict[str, Any]:
    return {"scheduler": repr(wrapper), **plain(arguments_of(wrapper.scheduler))}


def describe_optimizer(optimizer: Optimizer, scheduled: list[str]) -> dict[str, Any]:
    """Its hyperparameters as they were before any schedule moved them."""
    groups = []
    for group in optimizer.param_groups:
        left_out = _NOT_SETTINGS | {key.removeprefix("optimizer.") for key in scheduled} - {"lr"}
        groups.append(plain({key: value for key, value in group.items() if key not in left_out}))
        if (scheduled or "lr_scale" in group) and "initial_lr" in group:
            groups[-1]["lr"] = plain(group["initial_lr"])
    return {"class": type(optimizer).__name__, "groups": groups}
