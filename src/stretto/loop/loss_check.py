"""Tests on a few evaluation samples that the means in a loss are of terms that each depend on one sample.

A contrastive loss ends in a cross-entropy, so its form looks like any other's. But its value changes when a batch is
cut in two, and it rises by log 2 when each sample is given twice, however well the model has learnt.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from stretto.data.batch import move, own_copy
from stretto.data.rows import RowsError, join_rows
from stretto.data.samples import Collated
from stretto.errors import DataError
from stretto.objective.counting import Piece
from stretto.objective.noise import held_still
from stretto.objective.splitting import Portion, Splitter
from stretto.objective.weighting import add_up, trained_pieces
from stretto.run.run import Run
from stretto.step.gradient_passes import coarsest_format
from stretto.step.trials import attempt, leaving_no_trace

_MOST_ROWS = 4
_MOST_PASSES = 4
_TOLERANCES = {"half": 3e-2, "tf32": 3e-3, "fp32": 1e-4}
"""The share by which rounding to each format may move a loss."""


class _Comparison(NamedTuple):
    together: Portion
    parts: Sequence[Portion]


def adds_up(
    run: Run, split: Splitter, portion: Portion | None, pieces: Callable[[Portion], dict[str, Piece]], spare: Any
) -> bool | None:
    """Whether the weighted losses of some samples are their loss together. None if the samples had no terms.

    All processes must call it. It leaves no trace.

    Args:
        pieces: Takes the loss.
        spare: A batch for the passes that a process has to run under FSDP, because the others do.
    """
    models, taken = run.saved.models, dict[int, dict[str, Piece] | Exception]()
    comparisons = [] if portion is None else _comparisons(split, portion)
    trials = {id(trial): trial for together, parts in comparisons for trial in (*parts, together)}
    fillers = [Portion(spare, spare, 1)] * (_MOST_PASSES - len(trials)) * run.parallel.sharded
    for trial in (*trials.values(), *fillers):
        with leaving_no_trace(models, run.parallel), held_still(models.values()):
            taken[id(trial)] = attempt(partial(pieces, trial._replace(batch=own_copy(trial.batch))))

    def agrees(comparison: _Comparison) -> bool | None:
        calls = [
            found for trial in (comparison.together, *comparison.parts) if isinstance(found := taken[id(trial)], dict)
        ]
        if len(calls) <= len(comparison.parts):
            return False
        if not any(piece.terms for piece in trained_pieces(calls[0]).values()):
            return None
        together = float(add_up(calls[:1], [1], run.saved.clock))
        apart = float(add_up(calls[1:], [part.samples for part in comparison.parts], run.saved.clock))
        tolerance = _TOLERANCES[coarsest_format(run.saved, run.saved.precision, run.parallel.device)]
        return abs(together - apart) <= tolerance * (abs(together) + 0.1) if math.isfinite(together) else None

    # A batch that can be neither cut nor joined leaves only the loss's form to go by.
    own = [*map(agrees, comparisons)] if comparisons or portion is None else [True]
    verdicts = {verdict for share in run.parallel.channel.gather(own) for verdict in share}
    return False if False in verdicts else True if True in verdicts else None


def _comparisons(split: Splitter, portion: Portion) -> list[_Comparison]:
    comparisons, halves = [], [portion]
    with suppress(DataError):
        few = split(portion, max(-(-portion.samples // _MOST_ROWS), 1))[0]
        if len(halves := split(few, 2)) == 2:
            comparisons.append(_Comparison(few, halves))
    if (doubled := _doubled(split, halves[0])) is not None:
        comparisons.append(_Comparison(doubled, [halves[0]] * 2))
    return comparisons


def _doubled(split: Splitter, portion: Portion) -> Portion | None:
    if portion.collated is not None and split.collate is not None:
        twice = Collated(None, portion.collated.samples * 2, portion.collated.seed)
        host = split.collated(twice).batch
        return Portion(move(host, split.device), host, 2 * portion.samples)
    if split.objective.spec.split is None:
        with suppress(RowsError):
            batch = join_rows([portion.batch] * 2, [portion.samples] * 2)
            if split.objective.count_samples(batch) == 2 * portion.samples:
                return Portion(batch, batch, 2 * portion.samples)
    return None
