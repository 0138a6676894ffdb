"""Finds the parts of a model: a submodule by name, its batch norms and what can be called."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from stretto.errors import ConfigError
from stretto.torch_private.modules import BatchNormBase, plain_name, uncompiled

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def submodule(model: nn.Module, name: str | None) -> nn.Module:
    """The part that `module=name` means, or with None the whole."""
    if name is None:
        return model
    try:
        return model.get_submodule(name)
    except (AttributeError, TypeError):
        parts = ", ".join(part for part, _ in uncompiled(model).named_children()) or "none"
        raise ConfigError(f"module={name!r:.60} names no part of the model. Its submodules are: {parts}.") from None


def batch_norms(model: nn.Module) -> Iterator[tuple[str, BatchNormBase]]:
    """The layers that can normalise over the batch, by name: lazy ones and those of other libraries too."""
    return ((name, module) for name, module in model.named_modules() if is_batch_norm(module))


def training_batch_norms(model: nn.Module) -> Iterator[str]:
    return (name for name, module in batch_norms(model) if module.training)


def entry_points(model: nn.Module) -> Iterator[nn.Module]:
    """What an objective can call: the model or, if it has no `forward`, as a ModuleDict hasn't, its parts."""
    if type(model).forward is not nn.Module.forward or "forward" in vars(model):
        yield model
    else:
        for child in model.children():
            yield from entry_points(child)


def dropout_rates(module: nn.Module) -> dict[str, float]:
    """By attribute, those of the module itself. Attention layers and some blocks keep a bare rate."""
    if isinstance(module, nn.Dropout):
        return {"p": module.p}
    return {name: value for name, value in vars(module).items() if "drop" in name and isinstance(value, float)}


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, BatchNormBase)


def keeps_statistics(module: nn.Module) -> bool:
    """Whether it is a normalisation layer that can have running statistics, as BatchNorm and InstanceNorm can."""
    return hasattr(module, "track_running_stats")


def plain_weights(model: nn.Module) -> dict[str, Any]:
    """The model's `state_dict` under plain names. The tensors are the model's own, so tied ones are one object."""
    return {plain_name(name): value for name, value in model.state_dict(keep_vars=True).items()}
