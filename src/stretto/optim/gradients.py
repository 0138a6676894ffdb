"""The pass over the gradients that the gate, the loss scaler and clipping all share."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from stretto.core.trees import HALF_TYPES
from stretto.optim.fused import laid_out_like
from stretto.parallel import Strategy, shards
from stretto.torch_private.tensors import foreach_mul_, foreach_norm, foreach_zero_


def norm_limit(dtype: torch.dtype) -> float:
    """The norm whose square overflows. A gradient of 1e21 is finite, but ruins Adam's second moment."""
    return math.sqrt(torch.finfo(dtype).max)


class Gradients:
    """The gradients of a fixed set of named parameters.

    Attributes:
        untrained: The parameters that no optimizer holds. Their gradients are screened, but add nothing to the norm.
    """

    def __init__(self, parameters: Mapping[str, Tensor], parallel: Strategy) -> None:
        self._names, self._parameters = tuple(parameters), list(parameters.values())
        self._parallel, self._device = parallel, parallel.device
        self._has_half = any(parameter.dtype in HALF_TYPES for parameter in self._parameters)
        self._largest_norms: dict[tuple[str, ...], Tensor] = {}  # By the parameters that had gradients.
        self.present: list[Tensor] = []
        self._copies: list[int] = []  # Those of `present` that another process holds too, and counts for all.
        is_first = parallel.topology.rank == 0
        self._counted = [
            shards.is_first_replica(parameter) if shards.is_sharded(parameter) else is_first
            for parameter in self._parameters
        ]
        self.sparse = False
        self.untrained: set[Tensor] = set()

    def clear(self) -> None:
        self.present = []
        for parameter in self._parameters:
            parameter.grad = None

    def collect(self) -> None:
        """Find the gradients that the backward pass left."""
        self.present = [gradient for parameter in self._parameters if (gradient := parameter.grad) is not None]
        if self._parallel.sharded:
            counted = [counts for counts, p in zip(self._counted, self._parameters, strict=True) if p.grad is not None]
            self._copies = [index for index, counts in enumerate(counted) if not counts]
            self.present = list(map(shards.local, self.present))
        self.sparse = any([gradient.is_sparse for gradient in self.present])  # noqa: C419 (a list is faster)

    def conform(self) -> None:
        """Give gradients that an algorithm assigned the memory layout that autograd would have given them."""
        for parameter in self._parameters:
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse or self._parallel.sharded:
                continue
            if gradient.requires_grad or gradient.stride() != parameter.stride():
                parameter.grad = laid_out_like(parameter, gradient.detach())

    def multiply(self, factor: Tensor) -> None:
        if self.sparse:
            for gradient in self.present:
                gradient.mul_(factor)
        elif self.present:
            foreach_mul_(self.present, factor)

    def norm(self, counts_if: Tensor | None = None) -> Tensor:
        """The total norm, computed as `clip_grad_norm_` does.

        Each parameter's largest norm is kept, so that `take_non_finite` can name it. This step's norms are not kept if
        the device boolean `counts_if` is false.
        """
        values = self.present
        if not values:
            return torch.zeros((), dtype=torch.float32, device=self._device)
        if self.sparse:
            values = [value.coalesce().values() if value.is_sparse else value for value in values]
        if self._has_half:
            parts = [
                torch.linalg.vector_norm(v, dtype=torch.float32 if v.dtype in HALF_TYPES else None) for v in values
            ]
            norms = torch.stack(parts)
        else:
            norms = torch.stack(foreach_norm(values))
        if self._parallel.sharded:
            if self._copies:
                foreach_zero_([norms[index] for index in self._copies])
            norms = self._parallel.total_over_processes(norms.square()).sqrt()
        self._keep(norms if counts_if is None else norms.where(counts_if, 0))
        if self.untrained and any(parameter.grad is not None for parameter in self.untrained):
            found = (parameter for parameter in self._parameters if parameter.grad is not None)
            left_out = [norms[index] for index, parameter in enumerate(found) if parameter in self.untrained]
            foreach_mul_(left_out, norms.new_zeros(()))  # One that is not finite becomes NaN, and fails the screen.
        return torch.linalg.vector_norm(norms)  # type: ignore[no-any-return]

    def take_non_finite(self) -> list[str]:
        """The parameters whose gradient has been non-finite since the last call. It reads the device."""
        found: set[str] = set()
        for names, largest in self._largest_norms.items():
            limit = norm_limit(largest.dtype)
            norms = zip(names or self._names, largest.tolist(), strict=True)
            found.update(name for name, norm in norms if not norm < limit)
            largest.zero_()
        return [name for name in self._names if name in found]

    def _keep(self, norms: Tensor) -> None:
        names: tuple[str, ...] = ()  # All of them, under a key that is quick to hash.
        if len(self.present) < len(self._names):
            pairs = zip(self._names, self._parameters, strict=True)
            names = tuple(name for name, parameter in pairs if parameter.grad is not None)
        if (largest := self._largest_norms.get(names)) is None:
            self._largest_norms[names] = norms.clone()
        else:
            torch.maximum(largest, norms, out=largest)  # A NaN stays.
