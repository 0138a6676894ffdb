"""The Trainer's arguments for a trial: a run that trains like the real one, and leaves no trace.

A trial is built like any other run. Only its arguments differ.
"""

import copy
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from stretto.checkpoint import Checkpoints
from stretto.core.seeding import GlobalGenerators, script_seed
from stretto.data import Combined, Loader, Stream
from stretto.data.iterable import has_state
from stretto.errors import ConfigError
from stretto.parallel import choose_device
from stretto.torch_private.data_loading import persistent_iterator

_CHANGED_BY_TRAINING = (
    *("model", "init", "loss", "objective", "phases", "companions", "optimizers", "schedulers"),
    *("algorithms", "callbacks", "metrics", "train_metrics", "evaluators"),
)
_CANNOT_COPY = (TypeError, ValueError, RuntimeError, NotImplementedError, copy.Error, pickle.PicklingError)

_Memo = dict[int, Any]
"""`copy.deepcopy`'s record of what stands for each object, by the object's id."""


def without_run_dir(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a run that starts where the real one first did, and neither locks its folder nor writes there.

    This is all that a trial needs if nobody else uses its model and data, as with a run file.
    """
    policy = arguments.get("checkpoints")
    if arguments.get("run_dir") is not None and isinstance(policy, Checkpoints):
        starts_afresh = policy.start_from is None and policy.weights_from is None
        policy = None if starts_afresh else replace(policy, rollback=None)
    return {**arguments, "run_dir": None, "checkpoints": policy}


@contextmanager
def trial_arguments(
    given: Mapping[str, Any],
    *,
    copy_batches: bool = False,
    fix: str = "Give the object at fault a __deepcopy__ method.",
) -> Iterator[dict[str, Any]]:
    """Arguments with no `run_dir`, and with copies of all that training changes. Build and run the trial in the block.

    The global generators start from the script's seed for every trial, and are put back afterwards.

    Args:
        given: The arguments of the real run.
        copy_batches: Whether to copy a list of batches too, in case an algorithm changes them without saying so.
        fix: What to tell the user if something can't be copied.
    """
    arguments, memo = without_run_dir(given), _Memo()
    with ExitStack() as held:
        held.enter_context(GlobalGenerators(choose_device(given.get("device", "auto"))).seeded(script_seed()))
        for name in ("train_dataloader", "eval_dataloader"):
            if given.get(name) is not None:
                arguments[name] = _copy_data(given[name], name, copy_batches, memo, held)
        arguments |= _copy_together({name: given[name] for name in _CHANGED_BY_TRAINING if name in given}, memo, fix)
        if isinstance(given.get("model"), nn.Module):
            held.enter_context(_refusing_gradients(given["model"]))
        yield arguments


def listed_plugins(arguments: Mapping[str, Any], name: str) -> list[Any]:
    """The argument `algorithms` or `callbacks` as a new list, to which a trial can add its own."""
    given = arguments.get(name) or []
    return list(given) if isinstance(given, Iterable) else [given]


def _copy_together(originals: dict[str, Any], memo: _Memo, fix: str) -> dict[str, Any]:
    """One deep copy of them all, so that the new optimizers hold the new model's parameters."""
    if isinstance(originals.get("algorithms"), Iterator):
        raise ConfigError("algorithms is an iterator, which a trial run would use up. Pass a list.")
    companions = originals["companions"].values() if isinstance(originals.get("companions"), Mapping) else ()
    for root in (value for value in (*originals.values(), *companions) if isinstance(value, nn.Module)):
        for module in root.modules():
            for value in (*vars(module).values(), *module.buffers(recurse=False)):
                # deepcopy refuses a tensor that was computed from parameters, such as the weight of `weight_norm`.
                if isinstance(value, Tensor) and not value.is_leaf:
                    memo[id(value)] = value.detach().clone()
    try:
        for group in (originals.get("optimizers"), *(phase.optimizers for phase in originals.get("phases") or ())):
            for optimizer in group if isinstance(group, list | tuple) else [group]:
                if isinstance(optimizer, Optimizer) and id(optimizer) not in memo:
                    _copy_optimizer(optimizer, memo)
        return copy.deepcopy(originals, memo)
    except _CANNOT_COPY as error:
        raise ConfigError(
            f"A trial run trains copies of the model, the loss, the optimizers and the algorithms, but copy.deepcopy "
            f"failed: {error}\n{fix}"
        ) from error


def _copy_optimizer(optimizer: Optimizer, memo: _Memo) -> None:
    """torch's own copy drops a subclass's attributes. The `step` that a scheduler adds would step the original."""
    twin = memo[id(optimizer)] = object.__new__(type(optimizer))
    vars(twin).update({key: copy.deepcopy(value, memo) for key, value in vars(optimizer).items() if key != "step"})


def _copy_data(source: Any, name: str, copy_batches: bool, memo: _Memo, held: ExitStack) -> Any:
    """A source of the same batches, which leaves the position of `source` as it is by the time that `held` closes."""
    if isinstance(source, dict):
        return {key: _copy_data(loader, name, copy_batches, memo, held) for key, loader in source.items()}
    if isinstance(source, Combined):
        return Combined(_copy_data(source.loaders, name, copy_batches, memo, held), source.until)
    if type(source) in (list, tuple) and not copy_batches:
        return source
    dataset = getattr(source, "dataset", None) if isinstance(source, Loader | DataLoader) else None
    by_index = dataset is not None and not isinstance(dataset, IterableDataset)
    shared: _Memo = {id(dataset): dataset} if by_index else {}  # It has no position, and may be large.
    memo |= shared
    if isinstance(source, Stream):  # Its copy must draw from the same copy of the model that the trial trains.
        with suppress(*_CANNOT_COPY):
            copied = copy.deepcopy(source, together := dict(memo))
            memo |= together
            held.callback(together.clear)  # Until then, no other object can get its id, which is a key in the memo.
            return copied
    if isinstance(source, DataLoader):
        shared[id(persistent_iterator(source))] = None  # Persistent workers.
    try:
        copied = copy.deepcopy(source, shared)
    except _CANNOT_COPY as error:
        copied = source
        holders: list[Any] = [holder for holder in (source, dataset) if has_state(holder)]
        if holders:
            held.callback(holders[0].load_state_dict, copy.deepcopy(holders[0].state_dict()))
        elif not by_index:  # Otherwise its order depends on the seed and the epoch alone.
            raise ConfigError(
                f"A trial run would use up batches of {name}, a {type(source).__name__} that can't be copied "
                f"({error}) and has no state_dict and load_state_dict. Give the trial a list of batches, or an "
                "iterator of its own in an object whose __iter__ makes it."
            ) from error
    memo.setdefault(id(source), copied)  # For a plug-in that holds the loader.
    return copied


@contextmanager
def _refusing_gradients(model: nn.Module) -> Iterator[None]:
    """A function is not copied, so a loss that names the model in its body would send gradients to the original."""

    def refuse(_: object) -> None:
        raise ConfigError(
            "A trial run trains a copy of the model, but the loss uses the original's parameters. Make the loss a "
            "method of the model, or a module that holds the model, so that it is copied too."
        )

    with ExitStack() as hooks:
        for parameter in model.parameters():
            if not nn.parameter.is_lazy(parameter) and parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(refuse))
        yield
