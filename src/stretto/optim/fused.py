"""Runs a stock optimizer on its fused kernel, over state that the optimizer itself still owns."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from stretto.core.copies import identical
from stretto.parallel.shards import WholeNumbers, is_sharded, local
from stretto.torch_private import optimizers as kernels
from stretto.torch_private.optimizers import Arguments, Group, Kernel


@dataclass(slots=True, eq=False)
class Bucket:
    """The parameters of one group that have gradients.

    Attributes:
        calls: For each dtype, the places of its parameters and the kernel's arguments. None if it cannot take them.
    """

    parameters: list[Tensor]
    slots: tuple[str, ...]
    calls: list[tuple[list[int], Arguments]] | None = None
    counter: Tensor | None = None
    sharded: bool = False


class FusedStep:
    """One optimizer's update with no host read, for as long as the kernel can do exactly what `step()` would."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self.optimizer = optimizer
        self._device = device
        self._kernel = kernels.kernel_for(optimizer, device)
        self.buckets: dict[int, Bucket] = {}
        self._state = optimizer.state

    @property
    def has_kernel(self) -> bool:
        return self._kernel is not None

    def forget(self) -> None:
        """Drop the cached tensors, after something else may have replaced the optimizer's state."""
        self.buckets.clear()
        self._state = self.optimizer.state

    def try_step(self, finite: Tensor, found_inf: Tensor) -> bool:
        """Update every group unless `found_inf` is 1. Returns False, with nothing updated, if the kernel can't."""
        if (kernel := self._usable_kernel()) is None:
            return False
        calls = []
        for index, group in enumerate(self.optimizer.param_groups):
            parameters = group["params"]
            gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
            if not gradients:
                continue
            if len(gradients) < len(parameters):
                parameters = [parameter for parameter in parameters if parameter.grad is not None]
            bucket = self._cached_bucket(kernel, index, group, parameters)
            if bucket.calls is None:
                return False
            if bucket.sharded:
                gradients = list(map(local, gradients))
            calls.append((group, bucket.calls, bucket.counter, gradients))
        for group, by_dtype, counter, gradients in calls:
            if counter is not None:
                counter.add_(finite)
            for places, arguments in by_dtype:
                own = gradients if len(by_dtype) == 1 else [gradients[place] for place in places]
                kernel.call(group, arguments, own, found_inf)
        return True

    def _usable_kernel(self) -> Kernel | None:
        """The kernel, unless the optimizer is not a stock one, is watched by hooks, or was told how to step."""
        optimizer = self.optimizer
        if self._kernel is None or kernels.is_observed(optimizer):
            return None
        if optimizer.state is not self._state:  # As after `load_state_dict`.
            self.forget()
        return None if any(map(kernels.wants_own_step, optimizer.param_groups)) else self._kernel

    def own_step(self) -> None:
        """Call `optimizer.step()`, without `fused=True` in the groups where torch's kernel is wrong or refuses."""
        unsafe = [group for group in self.optimizer.param_groups if kernels.cannot_fuse(self.optimizer, group)]
        for group in unsafe:
            group["fused"] = False
        sharded = any(is_sharded(weight) for group in self.optimizer.param_groups for weight in group["params"])
        try:
            with WholeNumbers() if sharded else nullcontext():
                self.optimizer.step()
        finally:
            for group in unsafe:
                group["fused"] = True

    def _cached_bucket(self, kernel: Kernel, index: int, group: Group, parameters: list[Tensor]) -> Bucket:
        bucket, slots = self.buckets.get(index), kernel.slots(group)
        if bucket is None or bucket.slots != slots or not identical(bucket.parameters, parameters):
            bucket = self.buckets[index] = self._bucket(group, list(parameters), slots, kernel.counts_steps)
        return bucket

    def _bucket(self, group: Group, parameters: list[Tensor], slots: tuple[str, ...], counts_steps: bool) -> Bucket:
        if not all(self._fits(local(parameter)) for parameter in parameters):
            return Bucket(parameters, slots)
        states = [self.optimizer.state[parameter] for parameter in parameters] if slots else []
        absent = {slot for slot in slots for state in states if state.get(slot) is None}
        if any(kernels.needs_own_first_step(group, slot) for slot in absent):
            return Bucket([], slots)  # It matches nothing, so the next step looks again.
        counter = None
        if counts_steps:
            # Each state's "step" becomes a view of one tensor, so that a single operation advances them all.
            zero = torch.zeros((), dtype=torch.float32, device=self._device)
            counts = [state.get("step", zero) for state in states]
            counter = torch.stack([torch.as_tensor(count, dtype=zero.dtype, device=zero.device) for count in counts])
            for state, step in zip(states, counter.unbind(), strict=True):
                state["step"] = step
        for slot in slots:
            for parameter, state in zip(parameters, states, strict=True):
                if state.get(slot) is None:
                    state[slot] = torch.full_like(parameter, kernels.initial_value(self.optimizer, slot))
                state[slot] = laid_out_like(parameter, state[slot])
        calls = []
        for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
            places = [place for place, parameter in enumerate(parameters) if parameter.dtype is dtype]
            steps = [states[place]["step"] for place in places] if counts_steps else []
            tensors = [[local(states[place][slot]) for place in places] for slot in slots]
            calls.append((places, Arguments([local(parameters[place]) for place in places], tensors, steps)))
        return Bucket(parameters, slots, calls, counter, any(map(is_sharded, parameters)))

    def _fits(self, parameter: Tensor) -> bool:
        return (
            type(parameter) in (torch.nn.Parameter, Tensor)
            and parameter.dtype in kernels.dtypes_on(self._device)
            and parameter.device == self._device
            and parameter.layout is torch.strided
            and torch.empty_like(parameter, device="meta").stride() == parameter.stride()
        )


def laid_out_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """`tensor` with the strides of `parameter`. The kernels walk their arguments' memory in step, unchecked."""
    if tensor.stride() == parameter.stride() and tensor.dtype is parameter.dtype and tensor.device == parameter.device:
        return tensor
    return torch.empty_like(parameter, requires_grad=False).copy_(tensor)
