"""The 4-bit and 8-bit layers of bitsandbytes: how a `state_dict` holds their weights, and keeping them trainable."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from stretto.errors import ConfigError

_FOUR_BITS = ".weight.quant_state.bitsandbytes__"
_EIGHT_BITS = ".SCB"


def quantized_names(weights: Mapping[str, Tensor]) -> set[str]:
    """The names of the quantized weights, and of the scales that go with them."""
    return {f"{layer}.{entry}" for layer, entries in _layers(weights).items() for entry in entries}


def dequantized(weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """`weights` with the values that each quantized layer computes with, for a `model` of ordinary layers."""
    from bitsandbytes import functional

    quantized = quantized_names(weights)
    plain = {name: tensor for name, tensor in weights.items() if name not in quantized}
    dtype = next(tensor.dtype for tensor in plain.values() if tensor.is_floating_point())
    for layer, entries in _layers(weights).items():
        packed = entries.pop("weight")
        if "SCB" in entries:
            weight = functional.int8_vectorwise_dequant(packed, entries["SCB"])
        else:
            state = functional.QuantState.from_dict(entries, torch.device("cpu"))
            weight = functional.dequantize_4bit(packed, state)
        # GPT-2's Conv1D keeps its weight transposed, and is quantized as a Linear.
        is_linear = isinstance(model.get_submodule(layer), nn.Linear)
        plain[f"{layer}.weight"] = (weight if is_linear else weight.T).to(dtype).contiguous()
    return plain


def _layers(weights: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """By the name of each quantized layer, its entries other than the bias."""
    marked = (name.rpartition(mark)[0] for name in weights for mark in (_FOUR_BITS, _EIGHT_BITS) if mark in name)
    layers: dict[str, dict[str, Tensor]] = {layer: {} for layer in marked}
    for name, tensor in weights.items():
        layer = name.rpartition(".weight")[0] or name.removesuffix(_EIGHT_BITS)
        if layer in layers:
            layers[layer][name.removeprefix(f"{layer}.")] = tensor
    return layers


def keep_quantized_layout(models: Mapping[str, nn.Module]) -> None:
    """Stop bitsandbytes from repacking 4-bit weights for inference, which it does in eval mode on some CPUs.

    Repacking rounds the scales for good, and the repacked layer has no backward pass. An 8-bit layer moves its scales
    out of its weight in its first pass. That is done now, so that a rollback has no half of the move to undo.
    """
    for prefix, root in models.items():
        for name, layer in root.named_modules(prefix=prefix):
            if hasattr(type(layer), "init_8bit_state") and getattr(layer.weight, "CB", None) is not None:
                layer.init_8bit_state()
            if vars(layer).get("support_avx512bf16_for_cpu"):
                if getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False):
                    raise ConfigError(
                        f"bitsandbytes repacked the weights of {name} for inference when the model ran in eval mode, "
                        "so they can't be trained or saved. Load the model again, and build the Trainer before you "
                        "call the model."
                    )
                vars(layer)["support_avx512bf16_for_cpu"] = False
