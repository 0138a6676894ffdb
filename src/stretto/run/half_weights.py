"""Keeps the trained weights of a half-precision model in fp32, and chooses the precision of its passes.

bfloat16 holds 8 significant bits, so most updates at a usual learning rate round away. In float16, Adam divides by 0.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stretto import cuda
from stretto.checkpoint.optimizer_state import is_wrapper_subclass
from stretto.core.trees import HALF_TYPES
from stretto.errors import ConfigError
from stretto.events import AFTER_INIT
from stretto.models import Models
from stretto.optim.gate import held_by, parameter_names
from stretto.parallel import Precision, resolve_precision, shards
from stretto.plugins.plan import Plan
from stretto.run.settings import Settings
from stretto.state import RunState
from stretto.torch_private.modules import BatchNormBase

_NORMS = (nn.LayerNorm, nn.GroupNorm, BatchNormBase)
_WIDENED = "_stretto_widened"
"""An attribute of the model, because a later Trainer must also bridge its fp32 and half-precision parts."""


def settle_half_weights(settings: Settings, saved: RunState, plan: Plan) -> None:
    """Widen what will be trained, and set the run's precision. Call it before the model is sharded."""
    models, widened = saved.models, set[torch.dtype]()
    if settings.precision is Precision.BF16_TRUE:
        if torch.bfloat16 not in _half_types(models):
            raise ConfigError(
                'precision="bf16-true" trains bfloat16 weights, but the model has none. Call model.bfloat16() before '
                'making the optimizer, or pass precision="bf16" for fp32 weights under autocast.'
            )
        return
    if (settings.optimizers is not None or settings.phases) and (trained := _to_train(saved, plan)):
        widened = {weight.dtype for weight in trained}
        _widen(models, trained, saved.optimizers)
    if saved.precision not in (Precision.FP32, Precision.TF32):
        if not widened and not cuda.is_gpu(settings.device):  # On a GPU, autocast joins the two half types.
            _cast_for_norms(models, torch.bfloat16 if saved.precision is Precision.FP16 else torch.float16)
        return
    frozen = _half_types(models)
    if frozen and (_is_widened(models) or settings.precision is Precision.AMP):
        # Layers of two types can only be joined by autocast, however fast it is.
        saved.precision = Precision.BF16 if torch.bfloat16 in frozen | widened else Precision.FP16
    elif widened and settings.precision is None:
        fast = resolve_precision(Precision.AMP, settings.device)
        if fast is not Precision.FP16 or torch.bfloat16 not in widened:  # A bf16 model may overflow float16.
            saved.precision = fast


def takes_widened_batches(models: Models) -> bool:
    """Whether the models have become fp32 throughout, while the script may still load half-precision inputs."""
    return _is_widened(models) and not _half_types(models)


def refuse_trained_half_weights(settings: Settings, saved: RunState) -> None:
    """Raise if a weight is about to be trained in half precision, unless the script has asked for that."""
    allowed = torch.bfloat16 if settings.precision is Precision.BF16_TRUE else None
    for weight in held_by(*saved.optimizers):
        if weight.requires_grad and _is_half(weight) and weight.dtype is not allowed:
            name = parameter_names(saved.models, saved.optimizers)[weight]
            cause = (
                'precision="bf16-true" leaves the weights as they are'
                if allowed
                else "it was frozen or already sharded when the Trainer was built"
            )
            raise ConfigError(
                f"{name} is {str(weight.dtype).removeprefix('torch.')}, in which most updates are lost, because "
                f"{cause}. Call model.float() before building the Trainer or, for an optimizer that is made for "
                'bfloat16 weights, call model.bfloat16() and pass precision="bf16-true".'
            )


def retype_state(optimizers: Iterable[Optimizer], earlier_types: Mapping[Tensor, torch.dtype]) -> None:
    """Where a weight has changed its type, the optimizer state that had the earlier type follows it."""
    for optimizer in optimizers:
        for weight, state in optimizer.state.items():
            if weight in earlier_types and isinstance(state, dict):
                for key, value in state.items():
                    if (
                        isinstance(value, Tensor)
                        and value.dtype is earlier_types[weight]
                        and not is_wrapper_subclass(value)
                    ):
                        state[key] = value.to(weight.dtype) if value.shape == weight.shape else value


def _to_train(saved: RunState, plan: Plan) -> set[Tensor]:
    """The half-precision tensors that an optimizer or an algorithm may update."""
    models = saved.models
    found: set[Tensor] = {weight for weight in parameter_names(models, saved.optimizers) if weight.requires_grad}
    if plan.writers(AFTER_INIT, "trainable"):
        found.update(models.main.parameters())
    if plan.writers(AFTER_INIT, "companions"):
        found.update(weight for companion in models.companions.values() for weight in companion.parameters())
    for module in models.modules():  # A norm's kernel takes its weight and its bias in one type.
        if isinstance(module, _NORMS) and not found.isdisjoint(module.parameters(recurse=False)):
            found.update(module.parameters(recurse=False))
    return {weight for weight in found if _is_half(weight) and not shards.is_sharded(weight)}


def _widen(models: Models, weights: set[Tensor], optimizers: Iterable[Optimizer]) -> None:
    """Each tensor stays the same Python object, so tied weights and optimizers still refer to it."""
    earlier_types, tensors = {weight: weight.dtype for weight in weights}, set(weights)
    frozen = {weight for weight in models.parameter_names() if weight.dtype in HALF_TYPES} - weights
    for module in models.modules():
        own = set(module.parameters(recurse=False))
        if not frozen or own & weights:
            tensors.update(filter(_is_half, module.buffers(recurse=False)))
    ties: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        ties.setdefault(id(tensor) if tensor.is_meta else shards.identity(tensor), []).append(tensor)
    for tied in ties.values():
        values = tied[0].data.float()
        for tensor in tied:
            tensor.grad, tensor.data = None, values
    retype_state(optimizers, earlier_types)
    _cast_for_norms(models, *HALF_TYPES)
    setattr(models.main, _WIDENED, True)


def _cast_for_norms(models: Models, *types: torch.dtype) -> None:
    """A half-precision norm can't take an input of another type, and autocast doesn't always cast it."""
    for module in models.modules():
        if isinstance(module, _NORMS) and module.weight is not None and module.weight.dtype in types:
            module.register_forward_pre_hook(_cast_to_weight)


def _cast_to_weight(norm: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(tensor.to(norm.weight.dtype) for tensor in inputs)


def _is_half(tensor: Tensor) -> bool:
    """A quantized weight only presents itself as one of these types."""
    return tensor.dtype in HALF_TYPES and not is_wrapper_subclass(tensor)


def _half_types(models: Models) -> set[torch.dtype]:
    return {weight.dtype for weight in models.parameter_names() if weight.dtype in HALF_TYPES}


def _is_widened(models: Models) -> bool:
    return getattr(models.main, _WIDENED, False)
