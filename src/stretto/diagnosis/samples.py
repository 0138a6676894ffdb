"""Scores each sample of a step's batch by itself, and finds its place in the dataset."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

from stretto.data.batch import move
from stretto.data.samples import Collated
from stretto.data.targets import with_plain_targets
from stretto.diagnosis.layers import LayerWatch
from stretto.modules import batch_norms
from stretto.objective.objective import Objective
from stretto.objective.splitting import Splitter
from stretto.run.run import Run


class Scores(NamedTuple):
    """
    Attributes:
        losses: By this process's row and dataset index.
        masks: The modules that gave infinities for a sample whose loss was finite.
    """

    losses: dict[tuple[int, Any], float | None]
    masks: set[str]
    notes: list[str]


def score_samples(run: Run, objective: Objective, batch: Any) -> Scores:
    """It leaves no trace. Every process must call it."""
    trials, models, scores = run.step.prepare.trials, run.saved.models, Scores({}, set(), [])
    singles = {} if batch is None else _singles(run, objective, batch, scores.notes)
    if objective.over_batch:
        scores.notes.append('Under loss_over="batch" a sample has no loss of its own.')
        return scores._replace(losses=dict.fromkeys(singles))

    def score(single: Any) -> float | None:
        watch.infinite.clear()
        try:
            loss = float(objective.total(trials.loss(objective, single)[0], run.saved.clock).detach())
        except Exception as error:
            scores.notes[:] = [f"A sample could not be scored alone ({type(error).__name__}: {error})."]
            return None
        if math.isfinite(loss):
            scores.masks.update(watch.infinite)
            return loss
        return loss if objective.count_terms(with_plain_targets(single), 1) else 0.0  # A mean of no terms is NaN.

    with (watch := LayerWatch()).on(models), trials.traceless(seed=0):
        for root in models.values():
            for _, norm in batch_norms(root):  # A sample that is normalised by its own statistics looks like any other.
                norm.training = False
        losses = trials.on_each(list(singles.values()), score, score)
    return scores._replace(losses=dict(zip(singles, losses, strict=True)))


def _singles(run: Run, objective: Objective, batch: Any, notes: list[str]) -> dict[tuple[int, Any], Any]:
    """Batches of one sample. A row gets an index only where it is known to hold that sample."""
    feed, device, whole = run.step.source.feed, run.parallel.device, run.step.source.portion(batch, objective)
    indices, rows = feed.drawn_indices, []
    with suppress(Exception):  # The step itself may never have needed to split it.
        rows = [each.batch for each in Splitter(objective, feed.collate, device)(whole, whole.samples)]
    if indices is not None and feed.collates_in_order and len(rows) == len(indices):
        return dict(zip(enumerate(map(_plain, indices)), rows, strict=True))
    if indices is not None:  # A collate_fn may sort, drop or join samples, and an algorithm may drop them.
        try:
            alone = [each.batch if type(each) is Collated else each for each in feed.drawn_singly()]
        except Exception as error:
            notes.append(f"There are no indices: reading the samples singly raised {type(error).__name__}: {error}.")
        else:
            if run.step.source.is_rewritten:
                notes.append("The samples were scored as loaded, before algorithms changed the batch.")
            pairs = zip(enumerate(map(_plain, indices)), alone, strict=True)
            return {place: move(each, device) for place, each in pairs if each is not None}
    if len(rows) != whole.samples:
        notes.append("The batch can't be cut into samples. Pass batch_spec=BatchSpec(split=...).")
        return {}
    return {(row, None): each for row, each in enumerate(rows)}


def _plain(index: Any) -> Any:
    return int(index) if hasattr(index, "__index__") else tuple(index) if isinstance(index, list) else index
