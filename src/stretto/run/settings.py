"""The Trainer's arguments, checked and put in one form."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any, Literal, TypeVar, get_args

import numpy as np
import torch
from torch import nn

from stretto.checkpoint import Checkpoints
from stretto.core.json_values import as_json
from stretto.core.modules import entry_points
from stretto.data import BatchSpec
from stretto.data.graphs import loads_graphs
from stretto.direction import Mode, declared_modes
from stretto.errors import ConfigError
from stretto.integrations.transformers import Tokenizer
from stretto.objective.objective import LossOver
from stretto.optim import LossScaleOptions
from stretto.parallel import DDP, FSDP, Mesh, Precision
from stretto.phase import Phase, takes_three
from stretto.plugins.listing import PluginList
from stretto.schedules import ComposableScheduler
from stretto.storage import Place
from stretto.time import Time, TimeUnit, parse_time

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: nn.Module
    tokenizer: Tokenizer | None
    init: Callable[[nn.Module], object] | None
    loss: Callable[..., Any] | None
    loss_over: LossOver
    objective: Callable[..., Any] | None
    phases: tuple[Phase, ...]
    companions: dict[str, nn.Module]
    optimizers: Any
    schedulers: tuple[ComposableScheduler, ...]
    train_dataloader: Any
    eval_dataloader: Any
    max_duration: Time | None
    eval_interval: Time
    eval_limit: Time | None
    metrics: dict[str, Any]
    train_metrics: dict[str, Any]
    evaluators: dict[str, Callable[..., Any]]
    eval_loss: bool
    grad_accum: int | Literal["auto"]
    batch_spec: BatchSpec
    precision: Precision | None
    scaler: LossScaleOptions
    plugins: PluginList
    audit: str
    run_dir: Place | None
    checkpoints: Checkpoints
    config: dict[str, Any]
    seed: int
    seed_is_given: bool
    seed_from_script: bool
    device: torch.device
    parallel: DDP | FSDP | Mesh
    compile: bool | Literal["blocks"]
    replay: bool
    speedups: bool
    iteration_length: Time | None
    log_interval: Time
    progress: bool
    stall: Time | None

    def __post_init__(self) -> None:
        if self.objectives:
            _check_objectives_stand_alone(self)

    @property
    def objectives(self) -> list[Callable[..., Any]]:
        """The functions that call the model themselves, one for each phase. There are none beside a `loss`."""
        return [phase.objective for phase in self.phases] or ([] if self.objective is None else [self.objective])

    @cached_property
    def modes(self) -> dict[str, Mode]:
        """Whether lower or higher is better, by the name of the result, for the metrics and evaluators that say."""
        loaders = self.eval_dataloader
        prefixes = [f"eval/{name}" for name in loaders] if isinstance(loaders, Mapping) else ["eval"]
        scorers = {f"{prefix}/{name}": metric for prefix in prefixes for name, metric in self.metrics.items()}
        scorers |= {f"eval/{name}": evaluator for name, evaluator in self.evaluators.items()}
        return dict(entry for name, scorer in scorers.items() for entry in declared_modes(name, scorer))

    @cached_property
    def evaluates(self) -> bool:
        return bool(self.evaluators) or (self.eval_dataloader is not None and self.eval_dataloader != {})


def _check_objectives_stand_alone(settings: Settings) -> None:
    way = "phases" if settings.phases else "objective"
    for name in ("loss", *(("objective", "optimizers") if settings.phases else ())):
        if getattr(settings, name) is not None:
            fix = "Each Phase has its own objective and optimizers" if settings.phases else "Take the loss inside it"
            raise ConfigError(f"{way} takes the place of {name}, but both were given. {fix}, and leave {name} out.")
    if settings.train_metrics:
        raise ConfigError(
            f"train_metrics score the model's outputs, but with {way} your own code calls the model and keeps them. "
            'Return the metric among the loss\'s parts instead: {"loss": loss, "accuracy": Mean(value, weight=0)}.'
        )
    if settings.metrics and settings.model not in entry_points(settings.model):
        raise ConfigError(
            f"metrics score the model's outputs, but a {type(settings.model).__name__} has no forward. Return "
            "Mean(value, weight=0) among the objective's parts, or pass evaluators."
        )


def checked_phases(phases: Any) -> tuple[Phase, ...]:
    listed = () if phases is None else tuple(phases) if isinstance(phases, Iterable) else (phases,)
    names = [instance_of(Phase, phase, "phases").name for phase in listed]
    for name in {name for name in names if names.count(name) > 1}:
        raise ConfigError(f"Two phases are called {name!r}, and would be logged as one. Give each a name of its own.")
    return listed


def checked_companions(companions: Any) -> dict[str, nn.Module]:
    named = _by_name(companions, "companions", '{"teacher": teacher}')
    return {name: checked_model(module, f"companions[{name!r}]") for name, module in named.items()}


def checked_evaluators(evaluators: Any) -> dict[str, Callable[..., Any]]:
    named = _by_name(evaluators, "evaluators", '{"exact_match": function}')
    for name, evaluator in named.items():
        if not takes_three(evaluator):
            raise ConfigError(
                f"The evaluator {name!r} must be a function of (model, state, logger), but is {evaluator!r}."
            )
    return named


def _by_name(given: Any, argument: str, example: str) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, (Mapping, nn.ModuleDict)) or not all(isinstance(key, str) and key for key in given):
        raise ConfigError(f"{argument} must be a dict with names for keys. Write {argument}={example}.")
    return dict(given.items())


def instance_of(kind: type[T], value: Any, argument: str) -> T:
    if not isinstance(value, kind):
        is_class = isinstance(value, type) and issubclass(value, kind)
        fix = f"Call it: {value.__name__}(...)." if is_class else f"Pass an instance of {kind.__name__}."
        raise ConfigError(f"{argument} got {value!r}, which is no {kind.__name__} instance. {fix}")
    return value


def checked_loss_over(value: Any) -> LossOver:
    if value not in get_args(LossOver):
        raise ConfigError(f'loss_over={value!r} is unknown. Use "auto", "terms", "batch" or "microbatch".')
    return value  # type: ignore[no-any-return]


def checked_config(config: Any) -> dict[str, Any]:
    """A copy that JSON holds exactly, so that any change shows on a resume."""
    if not isinstance(config, Mapping | None):
        raise ConfigError(f"config must be a dict, but got a {type(config).__name__}. Pass vars(...) or asdict(...).")
    return dict(as_json(config or {}, _config_value, "config"))


def _config_value(value: Any, path: str) -> Any:
    if isinstance(value, Enum | np.generic):
        return _config_value(value.value if isinstance(value, Enum) else value.item(), path)
    if isinstance(value, os.PathLike):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        if not all(isinstance(key, str | int) for key in value) or len(set(map(str, value))) < len(value):
            raise ConfigError(f"{path} has the keys {list(value)!r}. Use distinct strings.")
        return value
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    raise ConfigError(f"{path} is a {type(value).__name__}, which is no JSON. Give text, a number, a list or a dict.")


def checked_stall(stall: Any) -> Time | None:
    if stall is None:
        return None
    with suppress(ConfigError):
        if (time := parse_time(stall, "stall")).unit is TimeUnit.SECOND:
            return time
    raise ConfigError(f'stall must be a clock time of whole seconds, but got {stall!r}. Write stall="10min", or None.')


def checked_eval_limit(limit: Any) -> Time | None:
    time = None if limit is None else parse_time(limit, "eval_limit")
    if time is not None and time.unit not in (TimeUnit.BATCH, TimeUnit.SAMPLE, TimeUnit.TOKEN):
        raise ConfigError(
            f'eval_limit counts batches, samples or tokens, but got {limit!r}. Write "50ba", "1000sp" or "1e6tok".'
        )
    return time


def checked_seed(seed: Any) -> int:
    if isinstance(seed, bool) or not hasattr(seed, "__index__") or not 0 <= seed < 2**63:
        raise ConfigError(f"seed must be a whole number from 0 to 2**63 - 1, but got {seed!r}.")
    return int(seed)


def checked_batch_spec(spec: Any, train_dataloader: Any, grad_accum: Any) -> BatchSpec:
    """A batch of graphs has no rows to slice, so its microbatches are made from the graphs."""
    checked = instance_of(BatchSpec, spec or BatchSpec(), "batch_spec")
    splits_graphs = checked.split is None and grad_accum != 1 and loads_graphs(train_dataloader)
    return replace(checked, split="samples") if splits_graphs else checked


def checked_checkpoints(checkpoints: Any, run_dir: Any) -> Checkpoints:
    if checkpoints is None:
        return Checkpoints()
    policy = instance_of(Checkpoints, checkpoints, "checkpoints")
    if run_dir is None and policy.start_from is None and policy.weights_from is None:
        raise ConfigError('checkpoints was given, but without a run_dir nothing is saved. Pass run_dir="runs/name".')
    if run_dir is None and policy.rollback is not None:
        raise ConfigError('A Rollback needs checkpoints of its own to go back to. Pass run_dir="runs/name".')
    return policy


def checked_model(model: Any, argument: str = "model") -> nn.Module:
    """The user's module. The Trainer spreads it over processes itself, so a wrapper that would too is taken off."""
    module = instance_of(nn.Module, model, argument)
    return module.module if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)) else module


def checked_tokenizer(tokenizer: Any) -> Tokenizer | None:
    can_save = callable(getattr(tokenizer, "save_pretrained", None)) and not isinstance(tokenizer, type | nn.Module)
    if tokenizer is not None and not can_save:
        raise ConfigError(
            f"tokenizer must be a tokenizer or a processor, which has save_pretrained, but got {tokenizer!r:.60}. Pass "
            "AutoTokenizer.from_pretrained(name), or wrap one of the tokenizers library in PreTrainedTokenizerFast."
        )
    return tokenizer  # type: ignore[no-any-return]


def checked_init(init: Any) -> Callable[[nn.Module], object] | None:
    if init is not None and not callable(init):
        raise ConfigError(f"init must be a function of a module, as for model.apply, but got {init!r}.")
    return init  # type: ignore[no-any-return]


def checked_compile(value: Any) -> bool | Literal["blocks"]:
    if not isinstance(value, bool) and value != "blocks":
        raise ConfigError(f'compile must be True or False, or "blocks", but got {value!r}.')
    return value if isinstance(value, bool) else "blocks"
