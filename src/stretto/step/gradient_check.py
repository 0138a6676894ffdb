"""Tests on the running job that the step's weighted microbatches give the gradient of their samples taken together."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from stretto.core.copies import Change, same
from stretto.core.rewind import Mark
from stretto.core.trees import tensors_in
from stretto.data.batch import own_copy
from stretto.data.rows import join_rows
from stretto.objective.noise import held_still
from stretto.objective.objective import ForwardAndLoss, Halves, Objective
from stretto.objective.row_mixing import Trace, how_rows_mix
from stretto.objective.splitting import Portion
from stretto.objective.weighting import LossSums, Microbatch
from stretto.optim import Gate
from stretto.parallel import Precision, Strategy, shards
from stretto.state import RunState
from stretto.step.compiled import Calls
from stretto.step.phases import StepInputs, StepPhase
from stretto.step.probes import Probe, Probes
from stretto.step.trials import Trials, attempt
from stretto.torch_private.tensors import hooks_after_gradient

T = TypeVar("T")

Sketch = dict[str, Tensor]
"""For each parameter, its gradient projected on a few fixed directions. That keeps sums, and distances roughly."""
States = dict[Change, list[Any]]
"""The floating-point numbers that a pass has left in each buffer or attribute that it changed."""

_DIRECTIONS = 4
_LEAST_GAP = 3e-5
_MOST_ROUNDING = 0.25
"""If rounding alone could move the gradient by more than this share of its norm, the check shows nothing."""


class Verdict(NamedTuple):
    """What a check has found.

    Attributes:
        kind: "unclear" if the gradient was zero, not finite or lost in rounding. "crashed" if the loss could not be
            taken of the probe's samples together, which the whole-batch method would have to do too.
        reason: A clause that says more.
    """

    kind: Literal["passed", "failed", "unclear", "crashed"]
    reason: str = ""


class LocalPasses(Protocol):
    """The step's own `Passes`, set up to talk to no other process."""

    def accumulate(self, phase: StepPhase, microbatch: Microbatch, losses: LossSums) -> None: ...

    def finish(self, losses: LossSums) -> None: ...


class _Way(NamedTuple):
    precision: Precision
    is_still: bool = True


class _Crash(Exception):
    """A pass has raised on some process."""


@dataclass(frozen=True)
class GradientCheck:
    """All processes run it alike, on the same samples. It leaves no trace, but frees the last step's gradients."""

    saved: RunState
    gate: Gate
    trials: Trials
    passes: LocalPasses

    def __call__(
        self, phase: StepPhase, probes: Probes, weigh: Callable[[list[Portion]], StepInputs], is_first: bool
    ) -> Verdict:
        """`weigh` counts the terms of some microbatches as the step does, for a batch that is made of only those."""
        with warnings.catch_warnings(action="ignore"), _without_hooks(self.gate.parameters.values()):
            check = _Check(phase, self.saved, self.gate, self.trials, self.passes, weigh)
            verdict = check.verdict(probes, is_first)
            if verdict.kind == "failed" and probes.may_be_stacked and check.passes_on_stacked_pairs(probes):
                return Verdict("passed")
            return verdict


@dataclass(frozen=True)
class _Check:
    """One check of one phase's loss."""

    phase: StepPhase
    saved: RunState
    gate: Gate
    trials: Trials
    passes: LocalPasses
    weigh: Callable[[list[Portion]], StepInputs]

    def verdict(self, probes: Probes, is_first: bool) -> Verdict:
        """Try small probes. If those show nothing, try the step's own microbatches."""
        found = [self._on(probe, probes) for probe in self._made(partial(probes.small, 3 if is_first else 1))]
        verdicts = {verdict.kind: verdict for verdict in found}
        if "failed" in verdicts:
            return verdicts["failed"]
        if "passed" in verdicts and "crashed" not in verdicts:
            return verdicts["passed"]
        verdict = next(iter(found), Verdict("crashed", "the batch can't be cut or joined in any other way"))
        for is_entire in (False, True):
            for probe in self._made(partial(probes.large, is_entire)):
                if (verdict := self._on(probe, probes, is_last_resort=True)).kind != "crashed":
                    return verdict
        return verdict

    def passes_on_stacked_pairs(self, probes: Probes) -> bool:
        return any(self._on(probe, probes).kind == "passed" for probe in self._made(probes.of_stacked_pairs))

    @property
    def _objective(self) -> Objective:
        return self.phase.objective

    @property
    def _parallel(self) -> Strategy:
        return self.trials.parallel

    def _made(self, make: Callable[[], list[Probe]]) -> list[Probe]:
        # Only a collator that is called again can draw from a generator.
        with self.trials.traceless(shaped=False) if self._objective.spec.split else nullcontext():
            try:
                return self._agreed(make)
            except _Crash:
                return []

    def _on(self, probe: Probe, probes: Probes, is_last_resort: bool = False) -> Verdict:
        """In fp32 if the model allows it, since that does away with most of the rounding."""
        own, objective = self.saved.precision, self._objective
        ways = dict.fromkeys([_Way(Precision.FP32), _Way(own), *[_Way(own, is_still=False)] * is_last_resort])
        tries: list[tuple[_Way, ForwardAndLoss]] = [(way, objective) for way in ways]
        if is_last_resort and not objective.in_forward:  # A model may take only one batch size, and its loss any.
            tries += [(way, Halves(partial(_forward_in_parts, objective, probe), objective.loss)) for way in ways]
        is_large = probe.whole.samples > probes.size and self._parallel.device.type != "cpu"
        verdict = Verdict("crashed")
        for way, halves in tries:
            together = partial(self._together, probe.whole, way, halves)
            try:
                with torch.autograd.graph.save_on_cpu() if is_large else nullcontext():
                    whole = self._agreed(together)
                    # The samples can be taken together, so the whole-batch method serves if their parts crash.
                    verdict = Verdict("failed" if is_last_resort else "crashed")
                    verdict = self._compare(probe, way, whole, together)
                    if verdict.kind != "failed" and objective.may_grow and halves is objective:
                        mixing = self._agreed(partial(self._row_mixing, probe, way, probes.may_be_stacked))
                        verdict = verdict if mixing is None else Verdict("failed", mixing)
                    return verdict
            except _Crash as crash:
                verdict = verdict._replace(reason=f"the gradient check raised {crash}")
        return verdict

    def _compare(self, probe: Probe, way: _Way, whole: Sketch, together: Callable[[float], Sketch]) -> Verdict:
        parts, states = self._agreed(partial(self._apart, probe.parts, way))
        if any(self._parallel.channel.exchange([any(states)])[0]):
            found = self._agreed(partial(self._state_of_loss, probe.whole, way, states))
            if change := next(filter(None, self._parallel.channel.gather(found)), None):
                return Verdict("failed", f"the loss changes {change}, which must happen once in a step")
        scale, gap = self._distances(whole, {}, parts)
        if not math.isfinite(scale) or not (scale or gap):
            return Verdict("unclear", "the gradient was zero or not finite")
        if gap <= _LEAST_GAP * scale:
            return Verdict("passed")
        unit = _rounding_unit(self.saved, way.precision, self._parallel.device)
        if gap <= 2 * unit * scale:
            return Verdict("passed")
        # Rounding can flip a ReLU or a router's choice. So measure what errors of its size do to this very gradient.
        (rounding,) = self._distances(whole, self._agreed(partial(together, unit)))
        if gap <= 2 * rounding:
            return Verdict("passed" if gap < _MOST_ROUNDING * scale else "unclear", "rounding swamped the gradient")
        size = f"is {gap / scale:.2%} off" if scale and math.isfinite(gap) else "is nothing like"
        sizes = " and ".join(str(part.samples) for part in probe.parts)
        return Verdict("failed", f"the weighted gradient of {sizes} samples {size} that of all {probe.whole.samples}")

    def _row_mixing(self, probe: Probe, way: _Way, may_group: bool) -> str | None:
        def traced(portion: Portion) -> Trace:
            def total() -> Tensor:
                return self._objective.total(self.trials.run(self._objective, batch, self._objective)[1], clock)

            batch, clock = own_copy(portion.batch), self.saved.clock
            with self.trials.traceless(shaped=self.trials.needs.algorithms), self._in(way), torch.enable_grad():
                trace = Trace(self.saved.models.values(), total)
                self._parallel.release()
            return trace

        whole, part = probe.whole, probe.parts[-1]
        return how_rows_mix(traced(whole), whole.samples, traced(part), part.samples, may_group)

    def _together(self, whole: Portion, way: _Way, halves: ForwardAndLoss, jitter: float = 0) -> Sketch:
        """The gradient as plain torch takes it."""
        saved = self.saved
        with self._gradients() as sketch, self._one_pass(way), _jittered(saved.models.values(), jitter):
            loss = self.trials.run(self._objective, own_copy(whole.batch), halves)[1]
            total = self._objective.total(loss, saved.clock)
            if total.requires_grad:
                (total * saved.scaler.factor[0] if saved.scaler.scaling else total).backward()
        return sketch

    def _apart(self, parts: list[Portion], way: _Way) -> tuple[Sketch, list[States]]:
        """The gradient as the step takes it, except that each part starts from the same state."""
        objective, passes, states = self._objective, self.passes, list[States]()
        phase = replace(self.phase, calls=Calls(objective))
        with self._in(way) if objective.counting.has_pieces or objective.counting.unseen else nullcontext():
            inputs = self.weigh([part._replace(batch=own_copy(part.batch)) for part in parts])
        losses = LossSums(objective.counting, inputs.totals, self.saved.clock)
        with self._gradients() as sketch:
            for microbatch in inputs.microbatches:
                with self._one_pass(way, states.append):
                    passes.accumulate(phase, microbatch, losses)
            passes.finish(losses)
        return sketch, states

    def _state_of_loss(self, whole: Portion, way: _Way, states: Sequence[States]) -> str | None:
        """What the loss code has changed, if anything.

        Layers keep statistics, caches and counters too. Their state counts only if it is made from the data and a
        later pass reads it, as with a centre or a codebook.
        """
        objective, changes = self._objective, list(dict.fromkeys(change for state in states for change in state))
        of_loss = set(objective.function.modules()) if isinstance(objective.function, nn.Module) else set()
        for change in changes:
            if change.owner in of_loss:
                return str(change)
        if objective.function is None and not objective.in_forward:
            of_loss.add(objective.model)

        def note_loss(module: nn.Module, _: Any, outputs: Any) -> None:
            if any(output.requires_grad and not output.ndim for output in tensors_in(outputs)):
                of_loss.add(module)

        def loss() -> float:
            with self._in(way), _hooked({change.owner for change in changes}, note_loss):
                taken = self.trials.run(objective, own_copy(whole.batch), objective)[1]
            self._parallel.release()
            return float(objective.total(taken, self.saved.clock).detach())

        with self.trials.traceless(shaped=self.trials.needs.algorithms) as mark, torch.enable_grad():
            first = loss()
            mark.generators.restore()
            if math.isclose(first, loss(), rel_tol=1e-6) or math.isnan(first):
                return None
        for change in changes:
            first_part, *others = (state.get(change) for state in states)
            if change.owner in of_loss or not all(same(first_part, other) for other in others):
                return str(change)
        return None

    @contextmanager
    def _one_pass(self, way: _Way, note: Callable[[States], None] | None = None) -> Iterator[None]:
        """For a forward and a backward pass in training mode. Gives `note` what they have changed."""
        if self._parallel.sharded:
            self._parallel.before_microbatch(last=True)
        try:
            with self.trials.traceless(shaped=self.trials.needs.algorithms) as mark:
                with self._in(way), torch.enable_grad():
                    yield
                if note is not None:
                    note(_states(mark))
        finally:
            if self._parallel.sharded:
                self._parallel.close()  # It forgets which parameters were used.

    @contextmanager
    def _in(self, way: _Way) -> Iterator[None]:
        saved = self.saved
        own, saved.precision = saved.precision, way.precision
        try:
            with held_still(saved.models.values()) if way.is_still else torch.compiler.set_stance("force_eager"):
                yield
        finally:
            saved.precision = own

    @contextmanager
    def _gradients(self) -> Iterator[Sketch]:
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
        return [math.sqrt(sum(per_rank)) for per_rank in self._parallel.channel.exchange(squares)]

    def _agreed(self, work: Callable[[], T]) -> T:
        """What `work` returns. If it raises on any process, this raises a `_Crash` on all."""
        result, channel = attempt(work), self._parallel.channel
        error = f"{type(result).__name__}: {result}".splitlines()[0] if isinstance(result, Exception) else ""
        if any(channel.exchange([bool(error)])[0]):
            raise _Crash(next(filter(None, channel.gather(error))))
        assert not isinstance(result, Exception)
        return result


def _forward_in_parts(objective: Objective, probe: Probe, _: Any) -> Any:
    outputs = [objective.forward(own_copy(part.batch)) for part in probe.parts]
    return join_rows(outputs, [part.samples for part in probe.parts])


def _states(mark: Mark) -> States:
    found = {}
    for change in mark.changed_in_modules():
        value = getattr(change.owner, change.name, None)
        found[change] = (
            [value] if type(value) is float else [one for one in tensors_in(value) if one.is_floating_point()]
        )
    return found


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


def _rounding_unit(saved: RunState, precision: Precision, device: torch.device) -> float:
    """A little more than the relative error in a layer's output."""
    weights = [weight for root in saved.models.values() for weight in root.parameters()]
    if precision in (Precision.BF16, Precision.FP16) or any(weight.itemsize < 4 for weight in weights):
        return 2**-7
    # A GPU's convolutions round to TensorFloat-32 by default, and so may any matrix product that is asked to.
    return 2**-19 if device.type == "cpu" and torch.get_float32_matmul_precision() == "highest" else 2**-10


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
    return _hooked([module for module in modules if list(module.parameters(recurse=False))], jitter)


@contextmanager
def _hooked(modules: Iterable[nn.Module], hook: Callable[[nn.Module, Any, Any], Any]) -> Iterator[None]:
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
