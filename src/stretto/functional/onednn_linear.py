"""fp32 Linear layers on oneDNN, torch's other library of CPU kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from stretto.functional.submodules import Selection, inside, report, select
from stretto.functional.wrapping import Level, Wrapper, runs, wrap
from stretto.torch_private.tensors import onednn_linear

_SMALLEST = 2**20
"""The multiplications below which setting a kernel up costs more than it saves."""


def apply_onednn_linear(model: nn.Module, modules: Selection | None = None) -> list[str]:
    """Send the fp32 matrix products of Linear layers on the CPU to oneDNN instead of the BLAS library.

    The precision is the same, and only the rounding differs. Which is faster depends on the processor.

    Args:
        model: It is changed in place.
        modules: The classes or name patterns of the modules to look in. By default, the whole model.

    Returns:
        The names of the layers.
    """
    available = torch.backends.mkldnn.is_available()
    layers = [each for each in inside(select(model, modules)) if available and runs(each, nn.Linear)]
    for layer in layers:
        wrap(layer, _OnOneDNN())
    return report(
        model, layers, "OneDNNLinear found nothing to change. It needs an nn.Linear, and a torch with oneDNN."
    )


class _OnOneDNN(Wrapper):
    level = Level.LAYER

    def __call__(self, input: Tensor) -> Any:
        if torch.compiler.is_compiling():  # Inductor takes oneDNN's operator only with constant weights.
            return self.inner(input)
        weight = self.module.weight
        if not _suits(input) or not _suits(weight) or torch.is_autocast_enabled("cpu"):
            return self.inner(input)
        if input.numel() * len(weight) < _SMALLEST or input.shape[-1] != weight.shape[1]:
            return self.inner(input)
        rows = input.reshape(-1, input.shape[-1])
        rows = _Linear.apply(rows, weight, self.module.bias)  # type: ignore[no-untyped-call]
        return rows.view(*input.shape[:-1], len(weight))


def _suits(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.device.type == "cpu" and tensor.dtype is torch.float32


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        return onednn_linear(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = context.saved_tensors
        for_rows, for_weight, for_bias = context.needs_input_grad
        product = nn.functional.linear if torch.is_grad_enabled() else onednn_linear  # oneDNN's has no derivative.
        return (
            product(gradient, weight.T) if for_rows else None,
            product(gradient.T, rows.T) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )
