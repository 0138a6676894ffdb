"""Describes the script as plain values, before a checkpoint or an algorithm changes it, and compares descriptions.

A resume refuses a change to one of the `GUARDED` settings. `experiment.py` compares the description of the experiment,
which is the loss, the order of the data and the model's layers.
"""

import hashlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import zip_longest
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import RandomSampler, SequentialSampler

from stretto.data import Combined, Feed, Mixture
from stretto.integrations import adapter_for
from stretto.integrations.adapter import defining_settings
from stretto.parallel import Strategy
from stretto.redaction import REDACTED, redact
from stretto.reporting.describe import describe_algorithm, describe_optimizer, describe_scheduler, plain
from stretto.run.settings import Settings
from stretto.schedules import ComposableScheduler
from stretto.schedules.rates import scheduled_hyperparameters
from stretto.state import RunState
from stretto.torch_private.modules import own_buffers, plain_name, uncompiled

GUARDED = ("seed", "optimizers", "schedulers", "algorithms", "chains", "phases", "config")
"""Changing one of these makes it another experiment. Durations, intervals, sizes and callbacks may change freely."""

ABSENT = "(none)"

KeyPath = tuple[str | int, ...]
"""The keys and indices that lead to a value in a description."""


def describe_arguments(
    settings: Settings, saved: RunState, eval_feeds: Mapping[str, Feed], parallel: Strategy
) -> dict[str, Any]:
    listed, processes = settings.plugins, parallel.topology.size
    return {
        "model": type(uncompiled(settings.model)).__name__,
        "config": redact(settings.config),
        "seed": settings.seed,
        "seed_from_script": settings.seed_from_script,
        "schedulers": sorted(map(describe_scheduler, settings.schedulers), key=lambda entry: entry["scheduler"]),
        "algorithms": {name: describe_algorithm(listed.algorithms[name]) for name in sorted(listed.algorithms)},
        "chains": sorted(listed.chains),
        "callbacks": sorted(listed.callbacks),
        "metrics": sorted(settings.metrics),
        "train_metrics": sorted(settings.train_metrics),
        "evaluators": sorted(settings.evaluators),
        "modes": settings.modes,
        "companions": sorted(settings.companions),
        **writable_settings(saved, eval_feeds),
        "grad_accum": settings.grad_accum,
        "iteration_length": plain(settings.iteration_length),
        "eval_interval": plain(settings.eval_interval),
        "eval_limit": plain(settings.eval_limit),
        "log_interval": plain(settings.log_interval),
        "checkpoints": plain(settings.checkpoints),
        "loss_over": settings.loss_over,
        "compile": settings.compile,
        "replay": settings.replay,
        "speedups": settings.speedups,
        "device": settings.device.type,
        "parallel": None if processes == 1 else "fsdp" if parallel.sharded else "ddp",
        "world_size": processes,
        "mesh": parallel.mesh_shape,
    }


def writable_settings(saved: RunState, eval_feeds: Mapping[str, Feed]) -> dict[str, Any]:
    """The settings that an algorithm may change, as they are now, by access key."""
    return {
        "max_duration": plain(saved.clock.max_duration),
        "train_batch_size": None if saved.feed is None else saved.feed.batch_size,
        "eval_batch_size": next((feed.batch_size for feed in eval_feeds.values()), None),
        "grad_accum": saved.grad_accum,
        "precision": str(saved.precision),
    }


def describe_optimizers(
    optimizers: Sequence[Optimizer], schedulers: Sequence[ComposableScheduler], model: nn.Module
) -> list[dict[str, Any]]:
    scheduled = scheduled_hyperparameters(schedulers)
    names = {parameter: plain_name(name) for name, parameter in model.named_parameters()}
    descriptions = [describe_optimizer(optimizer, scheduled) for optimizer in optimizers]
    for optimizer, description in zip(optimizers, descriptions, strict=True):
        for group, described in zip(optimizer.param_groups, description["groups"], strict=True):
            described["parameters"] = _summary(
                sorted(names.get(parameter, "(not the model's)") for parameter in group["params"])
            )
    return descriptions


def _summary(names: list[str], most: int = 3) -> str:
    """Short enough to read, and different for any other names."""
    digest = hashlib.sha256(" ".join(names).encode()).hexdigest()[:8]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more ({digest})" if names[most:] else "")


def differences(first: Any, second: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any, Any]]:
    """Each place where two nestings of plain values differ, with what each has there, or `ABSENT`."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in sorted(first.keys() | second.keys()):
            yield from differences(first.get(key, ABSENT), second.get(key, ABSENT), (*path, key))
    elif isinstance(first, list) and isinstance(second, list):
        for index, (one, other) in enumerate(zip_longest(first, second, fillvalue=ABSENT)):
            yield from differences(one, other, (*path, index))
    elif isinstance(second, dict) and second.get("class", ABSENT) == first != ABSENT:
        return  # An object that was recorded only by the name of its class matches any object of that class.
    elif REDACTED in (first, second) and all(side in (REDACTED, ABSENT, None, "") for side in (first, second)):
        return  # A secret that is given only on one side is no more a change than one that was replaced.
    elif first != second:
        yield path, first, second


def spelt(path: KeyPath) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]


def guarded_changes(stored: Mapping[str, Any], present: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each guarded setting that has changed since a run was saved, a line for each change."""
    found: dict[str, list[str]] = {}
    stored, present = redact(dict(stored)), redact(dict(present))  # A changed secret is not a changed setting.
    for key in GUARDED:
        for path, before, now in differences(stored.get(key, present[key]), present[key], (key,)):
            # An option that only one side knows came with a new release of torch or of the algorithm.
            is_option = isinstance(path[-1], str) and key != "config" and (key != "algorithms" or len(path) == 3)
            if not (is_option and ABSENT in (before, now)):
                found.setdefault(key, []).append(f"{spelt(path)}: was {before}, is now {now}")
    return found


_SCALARS = (bool, int, float, str)
# Lazy layers fill in their sizes, and the shapes of the weights are checked anyway.
_NOT_OF_A_LAYER = {"inplace", "training", "device", "dtype", "in_features", "in_channels", "num_features"}


def describe_experiment(settings: Settings) -> dict[str, Any]:
    return {
        "loss": [_loss(objective) for objective in settings.objectives] or _loss(settings.loss),
        # Every other method gives the whole batch's gradient, so a change between those is no other experiment.
        "loss_of": "each microbatch" if settings.loss_over == "microbatch" else "the whole batch",
        "train_dataloader": _order(settings.train_dataloader),
        "model": _layers(settings.model),
        "config": _configs(settings.model),
        "companions": {name: _layers(companion) for name, companion in settings.companions.items()},
    }


def _loss(loss: Any) -> Any:
    if isinstance(loss, nn.Module):
        weights = {
            name: plain(buffer) for name, buffer in own_buffers(loss).items() if name in ("weight", "pos_weight")
        }
        return _layers(loss) | weights
    return plain(loss)


def _order(loader: Any) -> dict[str, Any]:
    if isinstance(loader, Combined):
        return {"loaders": {name: _order(part) for name, part in loader.loaders.items()}}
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
