"""Takes gradients in trial passes that leave no trace, and tells whether two of them differ by more than rounding."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from stretto.core.rewind import Mark
from stretto.data.batch import own_copy
from stretto.objective.noise import held_still
from stretto.objective.objective import ForwardAndLoss, Objective
from stretto.objective.splitting import Portion
from stretto.optim import Gate
from stretto.parallel import Precision, Strategy, shards
from stretto.speedups.trial import TrialError
from stretto.state import RunState
from stretto.step.probes import Probes
from stretto.step.trials import Trials, attempt
from stretto.torch_private.tensors import hooks_after_gradient

T = TypeVar("T")

Sketch = dict[str, Tensor]
"""For each parameter, its gradient projected on a few fixed directions. That keeps sums, and distances roughly."""
Within = Callable[[], AbstractContextManager[Callable[[Any, Any], bool]]]
"""Surrounds a pass. What it gives is shown the outputs and the loss, and says whether to run the backward pass."""

_DIRECTIONS = 4
_LEAST_GAP = 3e-5
_MOST_ROUNDING = 0.25
"""If rounding alone could move the gradient by more than this share of its norm, the check shows nothing."""


class Way(NamedTuple):
    """The precision of a pass, and whether its noise is held still."""

    precision: Precision
    is_still: bool = True


@dataclass(frozen=True)
class GradientPasses:
    """The passes of the gradient check and of the speed-ups' trial.

    All processes must use it alike, on the same samples. It frees the last step's gradients.
    """

    saved: RunState
    gate: Gate
    trials: Trials

    @property
    def parallel(self) -> Strategy:
        return self.trials.parallel

    @contextmanager
    def quietly(self) -> Iterator[None]:
        with warnings.catch_warnings(action="ignore"), _without_hooks(self.gate.parameters.values()):
            yield

    def made(self, make: Callable[[], list[T]], may_collate: bool = True) -> list[T]:
        """The probes that `make` gives, or none if it fails. A collator that is called again may draw."""
        with self.trials.traceless(shaped=False) if may_collate else nullcontext():
            try:
                return self.agreed(make)
            except TrialError:
                return []

    def few_samples(self, probes: Probes, parts: int) -> Iterator[Portion]:
        """Two samples and then, in case those show nothing, a microbatch."""
        may_collate = bool(probes.split.objective.spec.split)
        if probes.size >= 2 * parts:  # Two must not need more memory than a microbatch does.
            yield from self.made(probes.shortest_and_longest, may_collate)
        yield from self.made(partial(probes.one_microbatch, parts), may_collate)

    def first_way(self, take: Callable[[Way], T]) -> tuple[Way, T]:
        """In the run's precision. In place of fp16, whose first gradients overflow, fp32 is tried first."""
        if self.saved.precision is Precision.FP16:
            with suppress(TrialError):
                return Way(Precision.FP32), self.agreed(partial(take, Way(Precision.FP32)))
        return Way(self.saved.precision), self.agreed(partial(take, Way(self.saved.precision)))

    def together(
        self,
        objective: Objective,
        whole: Portion,
        way: Way,
        halves: ForwardAndLoss | None = None,
        jitter: float = 0,
        within: Within = lambda: nullcontext(lambda outputs, loss: True),
    ) -> Sketch:
        """The gradient as plain torch takes it."""
        saved = self.saved
        with self.gradients() as sketch, self.one_pass(way), _jittered(saved.models.values(), jitter), within() as show:
            outputs, loss, _ = self.trials.run(objective, own_copy(whole.batch), halves or objective)
            total = objective.total(loss, saved.clock)
            if show(outputs, loss) and total.requires_grad:
                del outputs
                (total * saved.scaler.factor[0] if saved.scaler.scaling else total).backward()
        return sketch

    def judge(
        self, whole: Sketch, other: Sketch, way: Way, together: Callable[[float], Sketch]
    ) -> tuple[Literal["passed", "failed", "unclear"], str]:
        """Whether `other` is `whole`, and some words on that. `together` takes `whole` again, with a given jitter."""
        scale, gap = self._distances(whole, {}, other)
        if not math.isfinite(scale) or not (scale or gap):
            return "unclear", "the gradient was zero or not finite"
        if gap <= _LEAST_GAP * scale:
            return "passed", ""
        unit = rounding_unit(self.saved, way.precision, self.parallel.device)
        if gap <= 2 * unit * scale:
            return "passed", ""
        # Rounding can flip a ReLU or a router's choice. So measure what errors of its size do to this very gradient.
        (rounding,) = self._distances(whole, self.agreed(partial(together, unit)))
        if gap <= 2 * rounding:
            return "passed" if gap < _MOST_ROUNDING * scale else "unclear", "rounding swamped the gradient"
        return "failed", f"is {gap / scale:.2%} off" if scale and math.isfinite(gap) else "is nothing like"

    @contextmanager
    def one_pass(self, way: Way, note: Callable[[Mark], None] | None = None) -> Iterator[None]:
        """For a forward and a backward pass in training mode. `note` is given the mark from before them."""
        if self.parallel.sharded:
            self.parallel.before_microbatch(last=True)
        try:
            with self.trials.traceless(shaped=self.trials.needs.algorithms) as mark:
                with self.in_way(way), torch.enable_grad():
                    yield
                if note is not None:
                    note(mark)
        finally:
            if self.parallel.sharded:
                self.parallel.close()  # It forgets which parameters were used.

    @contextmanager
    def in_way(self, way: Way) -> Iterator[None]:
        saved = self.saved
        own, saved.precision = saved.precision, way.precision
        try:
            with held_still(saved.models.values()) if way.is_still else torch.compiler.set_stance("force_eager"):
                yield
        finally:
            saved.precision = own

    @contextmanager
    def gradients(self) -> Iterator[Sketch]:
        """Fills in the sketch of what the block has left in `.grad`. The last step's gradients make room for it."""
        gate, sketch = self.gate, Sketch()
        gate.gradients.clear()
        try:
            yield sketch
            sketch |= {name: _projected(one.grad) for name, one in gate.parameters.items() if one.grad is not None}
        finally:
            gate.gradients.clear()

    def _distances(self, origin: Sketch, *others: Sketch) -> list[float]:
        """How far each of the `others` is from `origin`, over the shards of all processes."""
        squares = []
        for other in others:
            gaps = [(origin.get(name, 0) - other.get(name, 0)).flatten() for name in origin | other]  # type: ignore[union-attr]
            squares.append(float(torch.cat(gaps).cpu().double().square().sum()) if gaps else 0.0)
        return [math.sqrt(sum(per_rank)) for per_rank in self.parallel.channel.exchange(squares)]

    def agreed(self, work: Callable[[], T]) -> T:
        """What `work` returns. If it raises on any process, this raises a `TrialError` on all."""
        result, channel = attempt(work), self.parallel.channel
        error = f"{type(result).__name__}: {result}".splitlines()[0] if isinstance(result, Exception) else ""
        if any(channel.exchange([bool(error)])[0]):
            raise TrialError(next(filter(None, channel.gather(error))))
        assert not isinstance(result, Exception)
        return result


def _projected(gradient: Tensor) -> Tensor:
    gradient = shards.local(gradient).detach().to_dense()
    gradient = (torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient).float()
    if gradient.ndim < 2 or not gradient.numel():
        return gradient
    rows = gradient.flatten(1)
    return torch.mm(rows, _directions(rows.shape[1]).to(rows.device))


@cache
def _directions(size: int) -> Tensor:
    generator = torch.Generator().manual_seed(size)
    directions = torch.empty(size, _DIRECTIONS, dtype=torch.float32, device="cpu")
    return directions.normal_(std=_DIRECTIONS**-0.5, generator=generator)


def rounding_unit(saved: RunState, precision: Precision, device: torch.device) -> float:
    """A little more than the relative error in a layer's output."""
    return {"half": 2**-7, "tf32": 2**-10, "fp32": 2**-19}[coarsest_format(saved, precision, device)]


def coarsest_format(saved: RunState, precision: Precision, device: torch.device) -> Literal["half", "tf32", "fp32"]:
    """The least exact number format that a pass may round to."""
    weights = [weight for root in saved.models.values() for weight in root.parameters()]
    if precision in (Precision.BF16, Precision.FP16) or any(weight.itemsize < 4 for weight in weights):
        return "half"
    # A GPU's convolutions round to TensorFloat-32 by default, and so may any matrix product that is asked to.
    return "fp32" if device.type == "cpu" and torch.get_float32_matmul_precision() == "highest" else "tf32"


def _jittered(roots: Iterable[nn.Module], size: float) -> AbstractContextManager[None]:
    """Inside it, each output of each layer that has weights is off by up to that share of itself."""

    def jitter(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point() or output.is_nested:
            return None
        if shards.is_sharded(output):
            return None
        noise = torch.arange(output.numel(), device=output.device).float().sin().view(output.shape)
        return (output * (1 + size * noise)).to(output.dtype)

    modules = {module for root in roots for module in root.modules()} if size else ()
    return hooked([module for module in modules if list(module.parameters(recurse=False))], jitter)


@contextmanager
def hooked(modules: Iterable[nn.Module], hook: Callable[[nn.Module, Any, Any], Any]) -> Iterator[None]:
    with ExitStack() as held:
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):  # Those take no hooks.
                held.enter_context(module.register_forward_hook(hook))
        yield


@contextmanager
def _without_hooks(parameters: Iterable[Tensor]) -> Iterator[None]:
    """A hook that runs when a gradient is ready may apply it, or send it to other processes."""
    tables = [(table, dict(table)) for parameter in parameters if (table := hooks_after_gradient(parameter))]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)
