"""Kinds of layer, and what torch keeps private about modules: torch.compile's wrapper and the base of batch norms."""

from collections.abc import Iterator

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

_WRAPPED = "_orig_mod"


def plain_name(name: str) -> str:
    """The name that a tensor or a submodule has whether or not a module above it is compiled."""
    return ".".join(part for part in name.split(".") if part != _WRAPPED)


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, _WRAPPED, model)


def batch_norms(model: nn.Module) -> Iterator[tuple[str, _BatchNorm]]:
    """The layers that can normalise over the batch, by name: lazy ones and those of other libraries too."""
    return ((name, module) for name, module in model.named_modules() if isinstance(module, _BatchNorm))


def training_batch_norms(model: nn.Module) -> Iterator[str]:
    return (name for name, module in batch_norms(model) if module.training)


def is_compiled(module: nn.Module) -> bool:
    return hasattr(module, _WRAPPED) or getattr(module, "_compiled_call_impl", None) is not None
