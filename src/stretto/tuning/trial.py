"""The arguments of a trial run: copies of whatever training changes."""

import copy
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from stretto import Checkpoints, ConfigError, Loader, State
from stretto.parallel import choose_device
from stretto.seeding import GlobalGenerators
from stretto.torch_private.data_loading import persistent_iterator
from stretto.torch_private.modules import own_buffers

ENDLESS = "1e12ba"
"""So long that an algorithm which follows the run's progress stays at its start."""

_LEFT_OUT = (
    *("schedulers", "max_duration", "callbacks", "run_dir", "checkpoints"),
    *("eval_dataloader", "eval_interval", "metrics", "evaluators", "log_interval", "progress"),
)
_COPIED = ("model", "init", "loss", "objective", "phases", "companions", "optimizers", "algorithms")
_CANNOT_COPY = (TypeError, ValueError, RuntimeError, NotImplementedError, copy.Error, pickle.PicklingError)


@contextmanager
def trial_arguments(given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Trainer arguments that train as `given` would, but write and evaluate nothing, and have no schedule or end."""
    for name in ("model", "phases" if given.get("phases") else "optimizers", "train_dataloader"):
        if given.get(name) is None:
            raise ConfigError(f"A trial run needs {name}. Pass the arguments that you would pass to Trainer(...).")
    arguments = {name: value for name, value in given.items() if name not in _LEFT_OUT} | {"progress": False}
    policy = given.get("checkpoints")
    if isinstance(policy, Checkpoints) and (source := policy.weights_from or policy.start_from):
        arguments["checkpoints"] = Checkpoints(weights_from=source)
    with ExitStack() as held:
        held.enter_context(GlobalGenerators(choose_device(given.get("device", "auto"))).seeded(0))
        arguments |= _copies({name: given[name] for name in _COPIED if name in given})
        arguments["train_dataloader"] = _spare_data(given["train_dataloader"], held)
        if isinstance(given["model"], nn.Module):
            held.enter_context(_out_of_reach(given["model"]))
        yield arguments


def listed_algorithms(arguments: Mapping[str, Any]) -> list[Any]:
    given = arguments.get("algorithms") or []
    return list(given) if isinstance(given, Iterable) else [given]


def step_loss(state: State) -> float:
    """NaN for a step that had none, as when no phase was due."""
    return math.nan if state.loss is None else float(state.loss)


def _copies(originals: dict[str, Any]) -> dict[str, Any]:
    """Copied together, so that the new optimizers hold the new model's parameters."""
    if isinstance(originals.get("algorithms"), Iterator):
        raise ConfigError("algorithms is an iterator, which a trial run would use up. Pass a list.")
    given = [originals.get("optimizers"), *(phase.optimizers for phase in originals.get("phases") or ())]
    memo = dict[int, Any]()
    companions = originals["companions"].values() if isinstance(originals.get("companions"), Mapping) else ()
    for root in (each for each in (*originals.values(), *companions) if isinstance(each, nn.Module)):
        # deepcopy refuses a tensor that was computed from parameters, such as the weight that `weight_norm` keeps.
        held = (value for module in root.modules() for value in (*vars(module).values(), *own_buffers(module).values()))
        memo |= {id(each): each.detach().clone() for each in held if isinstance(each, Tensor) and not each.is_leaf}
    try:
        for optimizer in (one for each in given for one in (each if isinstance(each, list | tuple) else [each])):
            if isinstance(optimizer, Optimizer) and id(optimizer) not in memo:
                _copy_optimizer(optimizer, memo)
        return copy.deepcopy(originals, memo)
    except _CANNOT_COPY as error:
        raise ConfigError(
            f"A trial run trains copies of the model, the loss, the optimizers and the algorithms, but copy.deepcopy "
            f"failed: {error}\nGive the object at fault a __deepcopy__ method."
        ) from error


def _copy_optimizer(optimizer: Optimizer, memo: dict[int, Any]) -> None:
    """torch's own copy drops a subclass's attributes. The `step` that a scheduler adds would step the original."""
    twin = memo[id(optimizer)] = object.__new__(type(optimizer))
    vars(twin).update({key: copy.deepcopy(value, memo) for key, value in vars(optimizer).items() if key != "step"})


def _spare_data(source: Any, held: ExitStack) -> Any:
    """Something that gives the batches of `source`, and leaves its position as it is."""
    if type(source) in (list, tuple):
        return source
    dataset = getattr(source, "dataset", None) if isinstance(source, Loader | DataLoader) else None
    by_index = dataset is not None and not isinstance(dataset, IterableDataset)
    memo = {id(dataset): dataset} if by_index else {}  # It has no position, and may be large.
    if isinstance(source, DataLoader):
        memo[id(persistent_iterator(source))] = None
    try:
        return copy.deepcopy(source, memo)
    except _CANNOT_COPY as error:
        for holder in (source, dataset):
            if holder is not None and hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict"):
                held.callback(holder.load_state_dict, copy.deepcopy(holder.state_dict()))
                return source
        if by_index:  # Its order depends on the seed and the epoch alone.
            return source
        raise ConfigError(
            f"A trial run would use up batches of train_dataloader, a {type(source).__name__} that can't be copied "
            f"({error}) and has no state_dict and load_state_dict. Give the trial a list of batches, or an iterator "
            "of its own in an object whose __iter__ makes it."
        ) from error


@contextmanager
def _out_of_reach(model: nn.Module) -> Iterator[None]:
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
