"""Autocast, with the commoner operations of CUDA's lists. Casts of weights are not cached."""

from functools import partial

import torch
from torch import Tensor

from tests.simulator import DEVICE_TYPE, memory

_IN_HALF = """addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d convolution einsum linear matmul mm mv prelu scaled_dot_product_attention gru_cell lstm_cell
    rnn_relu_cell rnn_tanh_cell _thnn_fused_gru_cell _thnn_fused_lstm_cell"""
_IN_FLOAT = """acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity cumprod
    cumsum dist erfinv exp expm1 group_norm huber_loss kl_div l1_loss layer_norm linalg_vector_norm log log10 log1p log2
    log_softmax logsumexp margin_ranking_loss mse_loss native_layer_norm nll_loss nll_loss2d pdist pow prod reciprocal
    rsqrt sinh smooth_l1_loss softmax softplus sum tan triplet_margin_loss"""
_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def register(library, fallbacks):
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    chosen = partial(torch.get_autocast_dtype, DEVICE_TYPE)
    known = set(torch._C._dispatch_get_all_op_names())
    for names, get_dtype in ((_IN_HALF, chosen), (_IN_FLOAT, lambda: torch.float32)):
        for packet in (getattr(torch.ops.aten, name) for name in names.split()):
            for operation in (getattr(packet, overload) for overload in packet.overloads()):
                if operation.name() in known and not operation._schema.is_mutable:
                    library.impl(operation, partial(_run_in, get_dtype, operation), "AutocastPrivateUse1")


def _run_in(get_dtype, operation, /, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS), torch._C.DisableTorchFunction():
        return operation(*_cast(args, get_dtype()), **kwargs)


def _cast(value, dtype):
    if isinstance(value, list | tuple):
        return [_cast(item, dtype) for item in value]
    is_eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype is not torch.float64
    return value.to(dtype) if is_eligible and memory.is_on_device(value) else value
