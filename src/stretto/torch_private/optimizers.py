"""What torch keeps private about optimizers: the fused kernels, step hooks, loss scaling and schedulers.

`optimizer.step()` spends longer regrouping its tensors than a small model spends in the kernel, so the kernels are
called directly. Each takes `found_inf` and does nothing where it is 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from stretto import cuda

Group = dict[str, Any]

update_loss_scale_ = torch._amp_update_scale_
"""GradScaler's kernel, which grows or shrinks the scale in place without a host read."""

FUSED_PREFIX, FUSED_ADAGRAD = "_fused_", "_fused_adagrad_"
"""How the kernels are named to `__torch_function__`."""

_TORCHS_ATTRIBUTES = (
    "state",
    "param_groups",
    "defaults",
    "_opt_called",
    "_zero_grad_profile_name",
    "_warned_capturable_if_run_uncaptured",
)


@dataclass(slots=True)
class Arguments:
    """The tensors of one kernel call that stay the same from step to step."""

    parameters: list[Tensor]
    state: list[list[Tensor]]
    steps: list[Tensor]


@dataclass(frozen=True)
class Kernel:
    """One optimizer's kernel. `slots` names the state tensors that a group needs, in the order `call` wants them."""

    call: Callable[[Group, Arguments, list[Tensor], Tensor], None]
    slots: Callable[[Group], tuple[str, ...]]
    counts_steps: bool = True


def _adam(group: Group, arguments: Arguments, gradients: list[Tensor], found_inf: Tensor) -> None:
    first, second, *largest = arguments.state
    beta1, beta2 = group["betas"]
    (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
        arguments.parameters,
        gradients,
        first,
        second,
        largest[0] if largest else [],
        arguments.steps,
        lr=group["lr"],
        beta1=beta1,
        beta2=beta2,
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
        found_inf=found_inf,
    )


def _sgd(group: Group, arguments: Arguments, gradients: list[Tensor], found_inf: Tensor) -> None:
    torch._fused_sgd_(
        arguments.parameters,
        gradients,
        arguments.state[0] if arguments.state else [],
        weight_decay=group["weight_decay"],
        momentum=group["momentum"],
        lr=group["lr"],
        dampening=group["dampening"],
        nesterov=group["nesterov"],
        maximize=group["maximize"],
        # The kernel's own first step leaves the momentum uninitialised if it is gated off. Momentum that starts at
        # zero comes to the same, unless it is dampened: see `needs_own_first_step`.
        is_first_step=False,
        found_inf=found_inf,
    )


def _adagrad(group: Group, arguments: Arguments, gradients: list[Tensor], found_inf: Tensor) -> None:
    torch._fused_adagrad_(
        arguments.parameters,
        gradients,
        arguments.state[0],
        arguments.steps,
        lr=group["lr"],
        lr_decay=group["lr_decay"],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        maximize=group["maximize"],
        found_inf=found_inf,
    )


_MOMENTS = ("exp_avg", "exp_avg_sq")
_ADAM = Kernel(_adam, lambda group: (*_MOMENTS, "max_exp_avg_sq") if group["amsgrad"] else _MOMENTS)
_KERNELS: dict[type[Optimizer], Kernel] = {
    Adam: _ADAM,
    AdamW: _ADAM,
    SGD: Kernel(_sgd, lambda group: ("momentum_buffer",) if group["momentum"] else (), counts_steps=False),
    Adagrad: Kernel(_adagrad, lambda group: ("sum",)),
}


def kernel_for(optimizer: Optimizer, device: torch.device) -> Kernel | None:
    """The kernel of a stock optimizer, if this torch has it on `device` and it takes the arguments known here."""
    kernel = _KERNELS.get(type(optimizer))
    if kernel is None or device.type not in ("cpu", cuda.DEVICE_TYPE):
        return None
    group = optimizer.param_groups[0]
    try:
        scratch = [torch.zeros(1, dtype=torch.float32, device=device) for _ in range(len(kernel.slots(group)) + 2)]
        one = torch.ones((), dtype=torch.float32, device=device)
        kernel.call(group, Arguments(scratch[:1], [[slot] for slot in scratch[2:]], [one]), scratch[1:2], one)
    except (AttributeError, KeyError, TypeError, RuntimeError):
        return None
    return kernel


def dtypes_on(device: torch.device) -> tuple[torch.dtype, ...]:
    """The types of the parameters that the kernels are given.

    On the CPU, fused SGD silently skips most elements of a half-precision one.
    """
    return (torch.float32, torch.bfloat16) if cuda.is_gpu(device) else (torch.float32,)


def wants_own_step(group: Group) -> bool:
    """Whether the user chose an implementation, or an option that the kernels lack."""
    return group["fused"] is False or group["foreach"] is not None or bool(group["differentiable"])


def cannot_fuse(optimizer: Optimizer, group: Group) -> bool:
    """Whether `group` asks for a fused kernel that refuses its sparse gradients, or silently skips most elements."""
    if not group.get("fused") or not isinstance(optimizer, (SGD, Adagrad)):
        return False
    return any(
        parameter.grad.is_sparse or (isinstance(optimizer, SGD) and parameter.is_cpu and parameter.itemsize == 2)
        for parameter in group["params"]
        if parameter.grad is not None
    )


def needs_own_first_step(group: Group, slot: str) -> bool:
    """Whether `slot` must be made by `optimizer.step()`, because its first value follows another rule."""
    return slot == "momentum_buffer" and group["dampening"] != 0


def initial_value(optimizer: Optimizer, slot: str) -> float:
    return float(optimizer.defaults["initial_accumulator_value"]) if slot == "sum" else 0.0


def is_observed(optimizer: Optimizer) -> bool:
    """Whether a hook or a wrapper would miss the update if `optimizer.step()` were not called."""
    wrapper = optimizer.__dict__.get("step")
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or (wrapper is not None and not hasattr(wrapper, "_wrapped_by_lr_sched"))
    )


def is_torchs_attribute(name: object) -> bool:
    """Whether every optimizer has, or may be given by torch, an attribute of this name."""
    return name in _TORCHS_ATTRIBUTES or str(name).startswith("_optimizer_")


def mark_stepped(optimizer: Optimizer) -> None:
    """Fused updates bypass `optimizer.step()`, so torch would warn that the scheduler was stepped first."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def inner_schedulers(scheduler: object) -> list[Any]:
    """The schedulers that a SequentialLR or a ChainedScheduler is made of. Any other scheduler has none."""
    return list(getattr(scheduler, "_schedulers", ()))


def switching_steps(scheduler: object) -> Any:
    """The steps at which a SequentialLR goes on to its next scheduler, or None for any other scheduler."""
    return getattr(scheduler, "_milestones", None)


def last_rates(scheduler: object) -> list[Any]:
    """The learning rates that the scheduler last gave. The list is empty for a subclass that doesn't keep them."""
    return list(getattr(scheduler, "_last_lr", ()))
