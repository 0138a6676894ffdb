"""Tests on the running job that the step's weighted microbatches give the gradient of their samples taken together."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from stretto.core.copies import Change, same
from stretto.core.rewind import Mark
from stretto.core.trees import tensors_in
from stretto.data.batch import own_copy
from stretto.data.rows import join_rows
from stretto.objective.objective import ForwardAndLoss, Halves, Objective
from stretto.objective.row_mixing import ShapeTrace, how_rows_mix
from stretto.objective.splitting import Portion
from stretto.objective.weighting import LossSums, Microbatch
from stretto.parallel import Precision, Strategy
from stretto.speedups.trial import TrialError
from stretto.step.calls import Calls
from stretto.step.gradient_passes import GradientPasses, Sketch, Way, hooked
from stretto.step.phases import StepInputs, StepPhase
from stretto.step.probes import Probe, Probes

States = dict[Change, list[Any]]
"""The floating-point numbers that a pass has left in each buffer or attribute that it changed."""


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


@dataclass(frozen=True)
class GradientCheck:
    """Compares the gradient of a few samples together with their weighted gradient in parts.

    All processes run it alike, on the same samples. It leaves no trace, but frees the last step's gradients.
    """

    passes: GradientPasses
    own_passes: LocalPasses

    def __call__(
        self, phase: StepPhase, probes: Probes, weigh: Callable[[list[Portion]], StepInputs], is_first: bool
    ) -> Verdict:
        """`weigh` counts the terms of some microbatches as the step does, for a batch that is made of only those."""
        with self.passes.quietly():
            check = _Check(phase, self.passes, self.own_passes, weigh)
            verdict = check.verdict(probes, is_first)
            if verdict.kind == "failed" and probes.may_be_stacked and check.passes_on_stacked_pairs(probes):
                return Verdict("passed")
            return verdict


@dataclass(frozen=True)
class _Check:
    """One check of one phase's loss."""

    phase: StepPhase
    passes: GradientPasses
    own_passes: LocalPasses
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
        return self.passes.trials.parallel

    def _made(self, make: Callable[[], list[Probe]]) -> list[Probe]:
        return self.passes.made(make, may_collate=bool(self._objective.spec.split))

    def _on(self, probe: Probe, probes: Probes, is_last_resort: bool = False) -> Verdict:
        """In fp32 if the model allows it, since that does away with most of the rounding."""
        own, objective = self.passes.saved.precision, self._objective
        ways = dict.fromkeys([Way(Precision.FP32), Way(own), *[Way(own, is_still=False)] * is_last_resort])
        tries: list[tuple[Way, ForwardAndLoss]] = [(way, objective) for way in ways]
        if is_last_resort and not objective.in_forward:  # A model may take only one batch size, and its loss any.
            tries += [(way, Halves(partial(_forward_in_parts, objective, probe), objective.loss)) for way in ways]
        is_large = probe.whole.samples > probes.size and self._parallel.device.type != "cpu"
        verdict = Verdict("crashed")
        for way, halves in tries:
            together = partial(self.passes.together, objective, probe.whole, way, halves)
            try:
                with torch.autograd.graph.save_on_cpu() if is_large else nullcontext():
                    whole = self.passes.agreed(together)
                    # The samples can be taken together, so the whole-batch method serves if their parts crash.
                    verdict = Verdict("failed" if is_last_resort else "crashed")
                    verdict = self._compare(probe, way, whole, together)
                    if verdict.kind != "failed" and objective.may_grow and halves is objective:
                        mixing = self.passes.agreed(partial(self._row_mixing, probe, way, probes.may_be_stacked))
                        verdict = verdict if mixing is None else Verdict("failed", mixing)
                    return verdict
            except TrialError as crash:
                verdict = verdict._replace(reason=f"the gradient check raised {crash}")
        return verdict

    def _compare(self, probe: Probe, way: Way, whole: Sketch, together: Callable[[float], Sketch]) -> Verdict:
        parts, states = self.passes.agreed(partial(self._apart, probe.parts, way))
        if any(self._parallel.channel.exchange([any(states)])[0]):
            found = self.passes.agreed(partial(self._state_of_loss, probe.whole, way, states))
            if change := next(filter(None, self._parallel.channel.gather(found)), None):
                return Verdict("failed", f"the loss changes {change}, which must happen once in a step")
        kind, size = self.passes.judge(whole, parts, way, together)
        if kind != "failed":
            return Verdict(kind, size)
        sizes = " and ".join(str(part.samples) for part in probe.parts)
        return Verdict("failed", f"the weighted gradient of {sizes} samples {size} that of all {probe.whole.samples}")

    def _row_mixing(self, probe: Probe, way: Way, may_group: bool) -> str | None:
        def traced(portion: Portion) -> ShapeTrace:
            def total() -> Tensor:
                return self._objective.total(self.passes.trials.run(self._objective, batch, self._objective)[1], clock)

            batch, clock = own_copy(portion.batch), self.passes.saved.clock
            with (
                self.passes.trials.traceless(shaped=self.passes.trials.needs.algorithms),
                self.passes.in_way(way),
                torch.enable_grad(),
            ):
                trace = ShapeTrace(self.passes.saved.models.values(), total)
                self._parallel.release()
            return trace

        whole, part = probe.whole, probe.parts[-1]
        return how_rows_mix(traced(whole), whole.samples, traced(part), part.samples, may_group)

    def _apart(self, parts: list[Portion], way: Way) -> tuple[Sketch, list[States]]:
        """The gradient as the step takes it, except that each part starts from the same state."""
        objective, passes, states = self._objective, self.own_passes, list[States]()
        phase = replace(self.phase, calls=Calls(objective))
        with self.passes.in_way(way) if objective.counting.has_pieces or objective.counting.unseen else nullcontext():
            inputs = self.weigh([part._replace(batch=own_copy(part.batch)) for part in parts])
        losses = LossSums(objective.counting, inputs.totals, self.passes.saved.clock)
        with self.passes.gradients() as sketch:
            for microbatch in inputs.microbatches:
                with self.passes.one_pass(way, lambda mark: states.append(_states(mark))):
                    passes.accumulate(phase, microbatch, losses)
            passes.finish(losses)
        return sketch, states

    def _state_of_loss(self, whole: Portion, way: Way, states: Sequence[States]) -> str | None:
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
            with self.passes.in_way(way), hooked({change.owner for change in changes}, note_loss):
                taken = self.passes.trials.run(objective, own_copy(whole.batch), objective)[1]
            self._parallel.release()
            return float(objective.total(taken, self.passes.saved.clock).detach())

        with self.passes.trials.traceless(shaped=self.passes.trials.needs.algorithms) as mark, torch.enable_grad():
            first = loss()
            mark.generators.restore()
            if math.isclose(first, loss(), rel_tol=1e-6) or math.isnan(first):
                return None
        for change in changes:
            first_part, *others = (state.get(change) for state in states)
            if change.owner in of_loss or not all(same(first_part, other) for other in others):
                return str(change)
        return None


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
