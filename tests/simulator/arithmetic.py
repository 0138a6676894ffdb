"""The CPU's kernels, with the device's own generator and the few differences from CUDA's that Stretto relies on."""

from functools import cache

import torch

aten = torch.ops.aten
generator = torch.Generator()


def compute(operation, args, kwargs):
    """Run an operation on host tensors."""
    packet = operation.overloadpacket
    if packet in (aten._fused_adam_, aten._fused_adamw_):  # CUDA's kernels round the rate to float32.
        return packet.tensor_lr(*args, **kwargs | {"lr": torch.as_tensor(kwargs["lr"], dtype=torch.float32)})
    if packet is aten._fused_adagrad_:
        return _fused_adagrad(*args, **kwargs)
    if any(isinstance(args[place], int | float) for place in _tensor_places(operation) if place < len(args)):
        operation = packet  # A number that torch has wrapped in a tensor reaches Python as a number again.
    elif draws(operation):
        return _with_own_generator(operation, args, kwargs)
    return operation(*args, **kwargs)


@cache
def _tensor_places(operation):
    return [place for place, argument in enumerate(operation._schema.arguments) if str(argument.type) == "Tensor"]


@cache
def draws(operation):
    return torch.Tag.nondeterministic_seeded in operation.tags


def _with_own_generator(operation, args, kwargs):
    hosts_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return operation(*args, **kwargs)
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts_state)


def _fused_adagrad(
    parameters, gradients, sums, steps, *, lr, lr_decay, weight_decay, eps, maximize, grad_scale=None, found_inf=None
):
    """CUDA's kernel keeps the rate as a double, so a float32 tensor gives other bits than a Python number."""
    if found_inf is not None and found_inf == 1:
        return
    for parameter, gradient, total, step in zip(parameters, gradients, sums, steps, strict=True):
        if grad_scale is not None:
            gradient.div_(grad_scale)
        direction = (-gradient if maximize else gradient).float().add(parameter, alpha=weight_decay)
        rate = float(lr) / (1 + (float(step) - 1) * lr_decay)
        total.addcmul_(direction, direction)
        parameter.copy_(parameter.double() - rate * direction.double() / (total.sqrt().double() + eps))


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    """torch has fused recurrent cells only for devices. The last result of each is a workspace that nothing reads."""
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (hidden - new), input_gates


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def _biased(gates, bias):
    return gates if bias is None else gates + bias
