"""Replacing a model's modules without leaving its optimizers behind."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adagrad, Optimizer

from stretto import ConfigError

Resize = Callable[[Tensor, Tensor], Tensor]
_Owners = dict[Tensor, tuple[Optimizer, dict[str, Any]]]


def replace_modules(
    model: nn.Module,
    replacements: Mapping[nn.Module, nn.Module],
    optimizers: Optimizer | Iterable[Optimizer] = (),
    *,
    resize_state: Resize | None = None,
) -> None:
    """Replaces submodules of a model, and updates its optimizers to match.

    A module that the model holds in several places is replaced in all of them. The optimizers keep their parameter
    groups, whose contents change as follows:

    - A parameter that stays in the model, as when the new module wraps the old one, keeps its group and its state.
    - A parameter that leaves the model is removed from its optimizer.
    - A new parameter takes the place of the old module's parameter of the same name. It also takes that parameter's
      state, if their shapes agree.
    - Any other new parameter joins the group of a similar parameter, from the old module if possible. A matrix goes
      with matrices, and a vector with vectors.

    Args:
        model: The model, which is changed in place.
        replacements: A dict from each old module to its replacement. The new module's device and mode are left as they
            are.
        optimizers: The optimizers to update. In an algorithm, pass `state.optimizers`.
        resize_state: A function `resize_state(old_parameter, tensor)` that gives a tensor of optimizer state the shape
            of the new parameter. Without it, a new parameter of another shape starts with no state.
    """
    places = _places(model, replacements)
    optimizers = (optimizers,) if isinstance(optimizers, Optimizer) else tuple(optimizers)
    owners: _Owners = {
        p: (optimizer, group) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
    }
    old_names = _parameter_names(optimizers)
    before = dict.fromkeys(model.parameters())
    named = {old: dict(old.named_parameters()) for old in replacements}
    for parent, name, old in places:
        setattr(parent, name, replacements[old])
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    gone: set[Tensor] = {parameter for parameter in before if parameter not in names}

    for old, new in replacements.items():
        for name, parameter in new.named_parameters():
            if parameter in before or parameter in owners:
                continue
            same_name = named[old].get(name)
            relatives = [same_name] if same_name is not None else list(named[old].values()) or list(before)
            held = [candidate for candidate in relatives if candidate in owners]
            if not held:  # The user keeps this part of the model out of training.
                continue
            relative = next((candidate for candidate in held if (candidate.ndim > 1) == (parameter.ndim > 1)), held[0])
            optimizer, group = owners[parameter] = owners[relative]
            state = None
            if relative is same_name and relative in gone:
                state = _inherited(optimizer.state.get(relative), relative, parameter, resize_state)
                group["params"].insert([id(candidate) for candidate in group["params"]].index(id(relative)), parameter)
            else:
                group["params"].append(parameter)
            if state := state or _first_state(optimizer, parameter):
                optimizer.state[parameter] = state
    for optimizer in optimizers:
        _forget_removed(optimizer, gone, old_names | names)


def _places(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> list[tuple[nn.Module, str, nn.Module]]:
    paths = [(path, module) for path, module in model.named_modules(remove_duplicate=False) if path]
    inside = {module for _, module in paths}
    for old, new in replacements.items():
        if old not in inside:
            raise ConfigError(
                f"replace_modules was asked to replace a {type(old).__name__} that is not a submodule of the model. "
                "Use the model's own submodules as keys, such as {model.head: new_head}."
            )
        if not isinstance(new, nn.Module):
            raise ConfigError(f"replace_modules needs a module to put in place of a {type(old).__name__}, not {new!r}.")
    found = [(*path.rpartition("."), module) for path, module in paths if module in replacements]
    return [(model.get_submodule(parent), name, module) for parent, _, name, module in found]


def _inherited(state: dict[str, Any] | None, old: Tensor, new: Tensor, resize: Resize | None) -> dict[str, Any] | None:
    """The optimizer state of `old`, resized for `new`. It is None if some of it can't be resized."""
    inherited = dict(state or {})
    for key, value in inherited.items():
        if old.shape != new.shape and isinstance(value, Tensor) and value.ndim:
            if resize is None or value.shape != old.shape:
                return None
            inherited[key] = resize(old, value)
    return inherited


def _first_state(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    """Adagrad alone makes its state in its constructor rather than at a parameter's first step."""
    if not isinstance(optimizer, Adagrad):
        return {}
    start = optimizer.defaults["initial_accumulator_value"]
    step = torch.zeros((), device=parameter.device if optimizer.defaults.get("fused") else "cpu")
    return {"step": step, "sum": torch.full_like(parameter, start)}


def _parameter_names(optimizers: Iterable[Optimizer]) -> dict[Tensor, str]:
    """The names that optimizers built from `named_parameters()` keep beside their parameters."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups if "param_names" in group]
    return {p: name for group in groups for p, name in zip(group["params"], group["param_names"], strict=True)}


def _forget_removed(optimizer: Optimizer, gone: set[Tensor], names: Mapping[Tensor, str]) -> None:
    for parameter in gone:
        optimizer.state.pop(parameter, None)
    for group in optimizer.param_groups:
        group["params"][:] = [parameter for parameter in group["params"] if parameter not in gone]
        if "param_names" in group:
            group["param_names"] = [names[parameter] for parameter in group["params"]]
