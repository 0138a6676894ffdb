"""Looks into one step: each sample's own loss before it, its layers during it, and its gradients after it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto.core.modules import batch_norms
from stretto.data.batch import move
from stretto.data.samples import without_samples
from stretto.data.targets import with_plain_targets
from stretto.diagnosis.layers import LOSS, Finding, LayerWatch
from stretto.diagnosis.result import Sample
from stretto.objective.objective import Objective
from stretto.objective.parts import WHOLE
from stretto.objective.splitting import Splitter
from stretto.objective.weighting import LossSums
from stretto.parallel import shards
from stretto.run.run import Run
from stretto.step.phases import StepInputs, StepPhase
from stretto.torch_private.modules import plain_name


class Scores(NamedTuple):
    """The loss of each of this process's samples by itself.

    Attributes:
        losses: By this process's row and dataset index.
        masks: The modules that gave infinities for a sample whose loss was finite.
    """

    losses: dict[tuple[int, Any], float | None]
    masks: set[str]
    notes: list[str]


def score_samples(run: Run, objective: Objective, batch: Any) -> Scores:
    """Take each sample's loss by itself, in passes that leave no trace. Every process must call it."""
    trials, models, scores = run.step.prepare.trials, run.saved.models, Scores({}, set(), [])
    singles = {} if batch is None else _singles(run, objective, batch, scores.notes)
    if objective.over_batch:
        scores.notes.append("The loss is taken on the whole batch, so a sample has no loss of its own.")
        return scores._replace(losses=dict.fromkeys(singles))

    def score(single: Any) -> float | None:
        watch.infinite.clear()
        try:
            parts, seen = trials.loss(objective, single)
            loss = float(objective.total(parts, run.saved.clock).detach())
        except Exception as error:
            scores.notes[:] = [f"A sample could not be scored alone ({type(error).__name__}: {error})."]
            return None
        if math.isfinite(loss):
            scores.masks.update(watch.infinite)
            return loss
        counting, single = objective.counting, with_plain_targets(single)
        if not counting.settled:  # In a run's first step, the loss has not been watched yet.
            (counting := counting.fresh()).learn(seen, parts, single, 1)
        return loss if counting.count(single, 1)[WHOLE] else 0.0  # A mean of no terms is NaN.

    with (watch := LayerWatch()).on(models), trials.traceless(seed=0):
        for root in models.values():
            for _, norm in batch_norms(root):  # A sample that is normalised by its own statistics looks like any other.
                norm.training = False
        losses = trials.on_each(list(singles.values()), score, score)
    return scores._replace(losses=dict(zip(singles, losses, strict=True)))


def _singles(run: Run, objective: Objective, batch: Any, notes: list[str]) -> dict[tuple[int, Any], Any]:
    """Batches of one sample. A row gets an index only where it is known to hold that sample."""
    feed, device, whole = run.step.source.feed, run.parallel.device, run.step.source.portion(batch, objective)
    indices, rows, why_whole = feed.drawn_indices, [], ""
    try:
        rows = [portion.batch for portion in Splitter(objective, feed.collate, device)(whole, whole.samples)]
    except Exception as error:  # The step itself may never have needed to split it.
        why_whole = f" Splitting it raised {type(error).__name__}: {error}"
    if indices is not None and feed.collates_in_order and len(rows) == len(indices):
        return dict(zip(enumerate(map(_plain, indices)), rows, strict=True))
    if indices is not None:  # A collate_fn may sort, drop or join samples, and an algorithm may drop them.
        try:
            alone = [without_samples(single) for single in feed.drawn_singly()]
        except Exception as error:
            notes.append(f"There are no indices: reading the samples singly raised {type(error).__name__}: {error}.")
        else:
            if run.step.source.is_rewritten:
                notes.append("The samples were scored as loaded, before algorithms changed the batch.")
            pairs = zip(enumerate(map(_plain, indices)), alone, strict=True)
            return {place: move(single, device) for place, single in pairs if single is not None}
    if len(rows) != whole.samples:
        notes.append(f"The batch can't be cut into samples. Pass batch_spec=BatchSpec(split=...).{why_whole}")
        return {}
    return {(row, None): single for row, single in enumerate(rows)}


def _plain(index: Any) -> Any:
    return int(index) if hasattr(index, "__index__") else tuple(index) if isinstance(index, list) else index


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
            with (watch := LayerWatch(set().union(*(score.masks for score in scores)))).on(run.saved.models):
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
            found = [part for pair in gather((watch.forward, watch.backward)) for part in pair if part is not None]
            self.finding = _first(found, loss, norms)
            if self.finding is not None and phase.name:
                self.finding = self.finding._replace(how=f"{self.finding.how}, in the phase {phase.name!r}")
        return losses

    @property
    def samples(self) -> list[Sample]:
        samples = [Sample(index, loss, rank, row) for (rank, row, index), loss in self._samples.items()]
        return sorted(samples, key=lambda sample: _worst_first(sample.loss))

    @property
    def gradient_norms(self) -> dict[str, float]:
        return dict(sorted(self._norms.items(), key=lambda item: _worst_first(item[1])))


def _first(found: list[Finding], loss: float, norms: Mapping[str, float]) -> Finding | None:
    """An infinity that did no harm, such as a mask's, is no finding."""
    spoilt = [name for name, norm in norms.items() if not math.isfinite(norm)]
    if not math.isfinite(loss):
        return min(
            (finding for finding in found if not finding.backward), default=Finding(False, 0, LOSS, "in its value")
        )
    if spoilt:  # With no finding, it reached a parameter directly, as from a penalty.
        return min(found, default=Finding(True, 0, LOSS, f"in the gradient of {spoilt[0]}"))
    return None


def _gradient_norms(run: Run) -> dict[str, float]:
    """Unscaled. Each process adds the squares of what it is the first to hold."""
    scaler, parallel = run.saved.scaler, run.parallel
    scale = float(scaler.factor[0]) if scaler.scaling else 1.0
    own = {
        plain_name(name): _square(gradient)
        for name, parameter in run.step.gate.parameters.items()
        if (gradient := parameter.grad) is not None
        and (shards.is_first_replica(gradient) if shards.is_sharded(gradient) else parallel.topology.rank == 0)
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
