"""Looks into the passes of one step: its samples before them, its layers during them and its gradients after."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stretto.diagnosis.layers import LOSS, Finding, LayerWatch
from stretto.diagnosis.result import Sample
from stretto.diagnosis.samples import score_samples
from stretto.objective.weighting import LossSums
from stretto.parallel import shards
from stretto.run.run import Run
from stretto.step.phases import StepInputs, StepPhase
from stretto.torch_private.modules import plain_name


class Inspection:
    """Stands in for the run's `backpropagate`. What it finds is the same on every process."""

    def __init__(self, run: Run, step: int) -> None:
        self._run, self._step, self._passes = run, step, run.step.backpropagate
        self._samples: dict[tuple[int, int, Any], float | None] = {}
        self._norms: dict[str, float] = {}
        self.loss = 0.0
        self.finding: Finding | None = None
        self.notes: list[str] = []

    def __call__(self, phase: StepPhase, inputs: StepInputs) -> LossSums:
        run, passes = self._run, self._passes
        if run.saved.clock.timer.counts.batch + 1 != self._step:
            return passes(phase, inputs)
        gather = run.parallel.channel.gather
        with torch.compiler.set_stance("force_eager"):  # Compiled code runs no hooks.
            scores = gather(score_samples(run, phase.objective, inputs.batch))
            with (watch := LayerWatch(set().union(*(each.masks for each in scores)))).on(run.saved.models):
                losses = passes(phase, inputs)
        for rank, own in run.parallel.topology.per_share(list(enumerate(scores))):
            self.notes += [note for note in own.notes if note not in self.notes]
            for (row, index), score in own.losses.items():
                earlier = self._samples.get((rank, row, index), 0.0)
                self._samples[rank, row, index] = None if score is None or earlier is None else earlier + score
        loss = sum(gather(0.0 if losses.loss is None else float(losses.loss))) / run.parallel.topology.peers
        norms = _gradient_norms(run)
        self.loss, self._norms = self.loss + loss, self._norms | norms
        if self.finding is None:
            found = [each for pair in gather((watch.forward, watch.backward)) for each in pair if each is not None]
            self.finding = _first(found, loss, norms)
            if self.finding is not None and phase.name:
                self.finding = self.finding._replace(how=f"{self.finding.how}, in the phase {phase.name!r}")
        return losses

    @property
    def samples(self) -> list[Sample]:
        samples = [Sample(index, loss, rank, row) for (rank, row, index), loss in self._samples.items()]
        return sorted(samples, key=lambda each: _worst_first(each.loss))

    @property
    def gradient_norms(self) -> dict[str, float]:
        return dict(sorted(self._norms.items(), key=lambda each: _worst_first(each[1])))


def _first(found: list[Finding], loss: float, norms: Mapping[str, float]) -> Finding | None:
    """An infinity that did no harm, such as a mask's, is no finding."""
    spoilt = [name for name, norm in norms.items() if not math.isfinite(norm)]
    if not math.isfinite(loss):
        return min((each for each in found if not each.backward), default=Finding(False, 0, LOSS, "in its value"))
    if spoilt:  # With no finding, it reached a parameter directly, as from a penalty.
        return min(found, default=Finding(True, 0, LOSS, f"in the gradient of {spoilt[0]}"))
    return None


def _gradient_norms(run: Run) -> dict[str, float]:
    """Unscaled. Each process adds the squares of what it is the first to hold."""
    scaler, parallel = run.saved.scaler, run.parallel
    scale = float(scaler.factor[0]) if scaler.scaling else 1.0
    own = {
        plain_name(name): _square(each)
        for name, parameter in run.step.gate.parameters.items()
        if (each := parameter.grad) is not None
        and (shards.is_first_replica(each) if shards.is_sharded(each) else parallel.topology.rank == 0)
    }
    shares = parallel.channel.gather(own)
    names = dict.fromkeys(name for share in shares for name in share)
    return {name: math.sqrt(sum(share.get(name, 0.0) for share in shares)) / scale for name in names}


def _square(gradient: Tensor) -> float:
    """In float64, where the square of a huge gradient is still finite."""
    own = shards.local(gradient.detach())
    return float((own.coalesce().values() if own.is_sparse else own).cpu().abs().double().square().sum())


def _worst_first(value: float | None) -> float:
    return math.inf if value is None else -value if math.isfinite(value) else -math.inf
