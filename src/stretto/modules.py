"""Kinds of layer, and what torch keeps private about modules: torch.compile's wrapper and some base classes."""

from collections.abc import Iterator

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

_WRAPPED = "_orig_mod"


def plain_name(name: str) -> str:
    """The name that a tensor or a submodule has whether or not a module above it is compiled."""
    return ".".join(part for part in name.split(".") if part != _WRAPPED)


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, _WRAPPED, model)


def training_batch_norms(model: nn.Module) -> Iterator[str]:
    """The names of the layers that normalise over the batch, lazy ones and those of other libraries too."""
    return (name for name, module in model.named_modules() if is_batch_norm(module) and module.training)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm)


def dropouts(module: nn.Module) -> list[float]:
    """The rates above 0 at which the module itself drops in train mode, as a layer or by a setting of its own."""
    if isinstance(module, _DropoutNd):
        return [module.p] if module.p else []
    return [rate for name, rate in vars(module).items() if "drop" in name and isinstance(rate, float) and rate]
