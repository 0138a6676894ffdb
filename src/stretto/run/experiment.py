"""The loss, the order of the data and the model's make-up. A resume carries on when these change, but says so."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from torch import nn
from torch.utils.data import RandomSampler, SequentialSampler

from stretto.data import Mixture
from stretto.errors import warn
from stretto.integrations import adapter_for
from stretto.integrations.adapter import defining_settings
from stretto.redaction import redact
from stretto.reporting.describe import plain
from stretto.run.description import ABSENT, differences, spelt
from stretto.run.settings import Settings
from stretto.terminal import printable
from stretto.torch_private.modules import own_buffers, plain_name, uncompiled

_MOST_LISTED = 12
_SCALARS = (bool, int, float, str)
# Lazy layers fill in their sizes, and the shapes of the weights are checked anyway.
_NOT_OF_A_LAYER = {"inplace", "training", "device", "dtype", "in_features", "in_channels", "num_features"}


def describe_experiment(settings: Settings) -> dict[str, Any]:
    return {
        "loss": [_loss(objective) for objective in settings.objectives] or _loss(settings.loss),
        "loss_over": settings.loss_over,
        "train_dataloader": _order(settings.train_dataloader),
        "model": _layers(settings.model),
        "config": _configs(settings.model),
        "companions": {name: _layers(companion) for name, companion in settings.companions.items()},
    }


def warn_of_changes(stored: Mapping[str, Any], present: Mapping[str, Any], source: object) -> None:
    lines = [
        printable(f"{spelt(tuple(step for step in path if step != ''))}: was {before}, is now {now}")
        for path, before, now in differences(redact(dict(stored)), redact(dict(present)))
        # An option that only one side knows came with a new release of a library. A layer is no option.
        if ABSENT not in (before, now) or (path[0] == "model" and len(path) == 2)
    ]
    if lines:
        more = [f"and {len(lines) - _MOST_LISTED} more"] * (len(lines) > _MOST_LISTED)
        warn(
            f"The run carries on from '{source}', which was saved with other settings:\n  "
            + "\n  ".join(lines[:_MOST_LISTED] + more)
            + "\nIf this is a new experiment, choose a new run_dir.",
            RuntimeWarning,
        )


def _loss(loss: Any) -> Any:
    if isinstance(loss, nn.Module):
        weights = {
            name: plain(buffer) for name, buffer in own_buffers(loss).items() if name in ("weight", "pos_weight")
        }
        return _layers(loss) | weights
    return plain(loss)


def _order(loader: Any) -> dict[str, Any]:
    sampler = getattr(loader, "sampler", None)
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", sampler)
    shuffle = getattr(loader, "shuffle", getattr(sampler, "shuffle", None))
    if type(sampler) in (RandomSampler, SequentialSampler):
        shuffle = type(sampler) is RandomSampler
    elif not isinstance(shuffle, bool):
        shuffle = sampler is not None and type(sampler).__name__
    if isinstance(mixture := getattr(loader, "dataset", None), Mixture):
        return {"weights": {name: repr(weight) for name, weight in mixture.weights.items()}}
    return {"shuffle": shuffle}


def _layers(model: nn.Module) -> dict[str, Any]:
    """Each module's class, and the plain constructor arguments that it keeps under their names."""
    found = {}
    for name, module in model.named_modules():
        if uncompiled(module) is module:
            kind = getattr(module, "cls_to_become", None) or type(module)
            kind = next(base for base in kind.__mro__ if "FSDP" not in base.__name__)
            kept = {key: vars(module)[key] for key in _arguments(kind) if key in vars(module)}
            options = plain({key: value for key, value in kept.items() if _is_option(value)})
            found[plain_name(name)] = {"class": kind.__name__, **options}
    return found


def _is_option(value: object) -> bool:
    if inspect.isroutine(value):
        return True
    return all(map(_is_option, value)) if isinstance(value, tuple) else value is None or isinstance(value, _SCALARS)


@cache
def _arguments(kind: type) -> list[str]:
    names: list[str] = []
    for base in kind.__mro__:
        with suppress(KeyError, TypeError, ValueError):  # It has no constructor, or none that Python can read.
            names += inspect.signature(vars(base)["__init__"]).parameters
    return sorted(set(names) - _NOT_OF_A_LAYER)


def _configs(model: nn.Module) -> dict[str, Any]:
    """Those of Hugging Face models and PEFT adapters, under the first module that holds each."""
    found: dict[int, tuple[str, Any]] = {}
    for name, module in model.named_modules():
        for key, config in adapter_for(module).configs(module).items():
            if id(config) not in found:
                found[id(config)] = f"{plain_name(name)}.{key}".strip("."), defining_settings(plain(config.to_dict()))
    return dict(found.values())
