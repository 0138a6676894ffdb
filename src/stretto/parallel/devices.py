"""The device of a run: choosing it, giving a model memory on it, and the precision of the passes that run there."""

import operator
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import StrEnum
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from stretto import cuda
from stretto.errors import ConfigError
from stretto.parallel.shards import is_sharded
from stretto.torch_private.modules import replace_tensors

_CHOICES = 'Use "auto", "cpu", "cuda", "cuda:N" or "mps".'


def choose_device(wanted: str | torch.device) -> torch.device:
    """The device that `wanted` names, with its index, so that it compares equal to a tensor's."""
    if wanted == "auto":
        wanted = cuda.DEVICE_TYPE if cuda.runtime.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError):
        raise ConfigError(f"device={wanted!r} is not a device. {_CHOICES}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type not in (cuda.DEVICE_TYPE, "mps"):
        raise ConfigError(f"device={wanted!r} is not supported. {_CHOICES}")
    if cuda.is_gpu(device) and device.index is None and "LOCAL_RANK" in os.environ and cuda.runtime.device_count() > 1:
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))  # With one, the launcher has made the choice.
    present = torch.get_device_module(device).device_count()
    if (device.index or 0) >= present:
        raise ConfigError(
            f'device="{device}" is not there: torch sees {present} {device.type} device(s). '
            'Use device="auto", or check the driver and the build of torch.'
        )
    if device.index is not None:
        return device
    return torch.device(device.type, cuda.runtime.current_device() if cuda.is_gpu(device) else 0)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` the current one, for user code that says only "cuda"."""
    return cuda.runtime.device(device) if cuda.is_gpu(device) else nullcontext()


class Precision(StrEnum):
    """The precision of the forward pass and the loss. The Trainer also takes these values as strings.

    Attributes:
        FP32: `"fp32"`: float32, without autocast.
        TF32: `"tf32"`: float32, with TensorFloat-32 matrix products on CUDA. On other devices it is `"fp32"`.
        BF16: `"bf16"`: autocast to bfloat16.
        BF16_TRUE: `"bf16-true"`: trains a model's bfloat16 weights as they are, without autocast. Use it with an
            optimizer that is made for such weights.
        FP16: `"fp16"`: autocast to float16, with dynamic loss scaling.
        AMP: `"amp"`: `"bf16"` if the device supports it. Otherwise it is `"fp16"` on a GPU and `"fp32"` on a CPU.
    """

    FP32 = "fp32"
    TF32 = "tf32"
    BF16 = "bf16"
    BF16_TRUE = "bf16-true"
    FP16 = "fp16"
    AMP = "amp"


_DTYPES = {Precision.BF16: torch.bfloat16, Precision.FP16: torch.float16}
_UNCHANGED = nullcontext()


def as_precision(wanted: Precision | str) -> Precision:
    try:
        return Precision(wanted.lower())
    except (ValueError, AttributeError):
        raise ConfigError(
            f'precision={wanted!r} is unknown. Use "fp32", "tf32", "bf16", "bf16-true", "fp16" or "amp".'
        ) from None


def resolve_precision(wanted: Precision | str, device: torch.device) -> Precision:
    """The precision that `wanted` comes to on `device`: never `AMP`."""
    precision = as_precision(wanted)
    if precision is Precision.TF32 and not cuda.is_gpu(device):
        return Precision.FP32
    if precision is not Precision.AMP:
        return precision
    if _has_bf16(device):
        return Precision.BF16
    return Precision.FP32 if device.type == "cpu" else Precision.FP16


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    """The context for a forward pass in a resolved precision."""
    dtype = _DTYPES.get(precision)
    return matrix_products(precision) if dtype is None else torch.autocast(device.type, dtype)


@cache
def caller_in(precision: Precision, device: torch.device) -> Callable[..., Any]:
    """A function `call(function, *arguments)` that makes the call under `autocast`. In fp32 it costs nothing."""

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        with autocast(precision, device):
            return function(*arguments)

    return operator.call if precision in (Precision.FP32, Precision.BF16_TRUE) else call


def matrix_products(precision: Precision) -> AbstractContextManager[None]:
    """The context for a backward pass. It follows autocast's types by itself, but not torch's switch for TF32."""
    return _tensor_float_32() if precision is Precision.TF32 else _UNCHANGED


@contextmanager
def _tensor_float_32() -> Iterator[None]:
    # torch has an older switch and a newer one, and raises where they disagree. The older sets both.
    matmul = torch.backends.cuda.matmul
    if (before := matmul.fp32_precision) == "tf32":
        yield
        return
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = before


def _has_bf16(device: torch.device) -> bool:
    if cuda.is_gpu(device):
        with cuda.runtime.device(device):
            return bool(cuda.runtime.is_bf16_supported(including_emulation=False))
    if device.type == "cpu":
        return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
    return bool(torch.backends.mps.is_macos_or_newer(14, 0))


def allocate(model: nn.Module, device: torch.device, chosen: Callable[[Tensor], bool] = lambda _: True) -> None:
    """Give memory, but no values, to the tensors on the meta device. A sharded tensor gets this rank's shard."""
    move_empty(model, device, lambda tensor: tensor.is_meta and chosen(tensor))


def move_empty(model: nn.Module, device: torch.device, chosen: Callable[[Tensor], bool]) -> None:
    """Move the chosen tensors to `device` without their values.

    Unlike after `to_empty`, each tensor stays the same Python object, so tied weights and optimizers still refer to it.
    """

    def moved(tensor: Tensor) -> Tensor:
        if tensor.device == device or not chosen(tensor):
            return tensor
        empty = torch.empty_like(tensor, device=device)
        if is_sharded(tensor):  # torch swaps these itself, and FSDP then pads them again.
            return empty
        if isinstance(tensor, nn.Parameter):
            empty = nn.Parameter(empty, tensor.requires_grad)
            empty.__class__ = type(tensor)
        vars(empty).update(vars(tensor))
        torch.utils.swap_tensors(tensor, empty)
        return tensor

    if any(map(chosen, (*model.parameters(), *model.buffers()))):
        replace_tensors(model, moved)
