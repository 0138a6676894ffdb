"""Tests on the running job that the weighted losses of some samples' parts add up to their loss together."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto.core.modules import batch_norms
from stretto.models import Models
from stretto.objective.counting import Counting
from stretto.objective.objective import Objective
from stretto.objective.parts import WHOLE
from stretto.objective.splitting import Portion, Splitter
from stretto.objective.weighting import trained_pieces
from stretto.parallel import Precision
from stretto.state import Logger, RunState
from stretto.state.logger import MeanSums
from stretto.step.trials import Trials

_GROWTH = 8
_ROUNDS = 8
"""Noise in the model gives differences of either sign and any size. A fault gives much the same one this often."""

_REMEDIES = (
    "Return a stretto.Mean that has the loss's own count, or pass BatchSpec(count_terms=...). For a loss that compares "
    'samples with each other, pass it as loss=fn, with loss_over="batch". For a batch that slicing breaks, pass '
    'BatchSpec(split="samples").'
)


class _Way(NamedTuple):
    """How to run the passes. Eval mode does away with dropout, and fp32 with most of the rounding."""

    eval_mode: bool
    precision: Precision


class _Gap(NamedTuple):
    key: str
    together: float
    apart: float

    @property
    def size(self) -> float:
        return self.apart - self.together if math.isfinite(self.apart) else math.inf


class Growing:
    """Due the first time that it is asked, and then at each power of `_GROWTH`."""

    def __init__(self) -> None:
        self._next = 0

    def due(self, count: int) -> bool:
        if count < self._next:
            return False
        self._next = _GROWTH ** (int(math.log(count + 0.5, _GROWTH)) + 1)
        return True


class SplitCheck:
    """Each of its warnings is given once. All processes must call `before_step` alike."""

    def __init__(self, saved: RunState, trials: Trials, logger: Logger, enabled: bool) -> None:
        self._saved, self._trials, self._logger, self._enabled = saved, trials, logger, enabled
        self._steps: defaultdict[Objective, Growing] = defaultdict(Growing)
        self._is_first_batch = True
        self._warned: set[str] = set()
        self._with_checked_plan: set[Objective] = set()

    def layers(self, objective: Objective, batches: list[Any]) -> None:
        """Once for each objective, try the layers that a mesh has split on one of these microbatches."""
        trials = self._trials

        def attempt(batch: Any) -> None:
            with suppress(Exception):  # There may be no loss in eval mode, and a real fault comes up again in the step.
                trials.loss(objective, batch)

        def run_pass() -> None:
            with trials.traceless(seed=0, shaped=trials.needs.algorithms):
                for module in self._saved.models.main.modules():
                    module.training = False
                trials.on_each(batches[:1], attempt, attempt)

        if self._enabled and objective not in self._with_checked_plan:
            self._with_checked_plan.add(objective)
            trials.parallel.check_plan(run_pass)

    def before_step(self, split: Splitter, whole: Portion | None, parts: int, drawn: int | None) -> None:
        """Check a batch that was cut into `parts`, and of which the loader made `drawn` samples, if that is known."""
        if not self._enabled:
            return
        wanted, is_first, self._is_first_batch = self._saved.grad_accum, self._is_first_batch, False
        has_other_rows = whole is not None and split.cuts_other_rows(whole, drawn)
        if whole is not None and wanted > 1:
            if has_other_rows:
                self.warn(
                    "weighting",
                    f"The loader drew {drawn} samples, but the batch has {whole.samples} rows, so grad_accum={wanted} "
                    "splits rows that are not samples. If rows belong together, as chosen and rejected ones do, pass "
                    'batch_spec=BatchSpec(split="samples"). If each stands alone, say so with '
                    "BatchSpec(count_samples=...).",
                )
            elif parts == 1 and (whole.samples == 1 < drawn if drawn is not None else is_first):
                self.warn(
                    "unsplit",
                    f"grad_accum={wanted} can't split this batch, which has one row, so it saves no memory. If a "
                    'collator has put several samples into that row, pass batch_spec=BatchSpec(split="samples").',
                )
        step = self._saved.clock.timer.counts.batch + 1
        if (parts > 1 or self._trials.parallel.topology.data_size > 1) and self._steps[split.objective].due(step):
            if not split.objective.over_batch:
                self._compare(
                    split, split.objective.counting, None if has_other_rows else whole, parts, in_training=True
                )

    def warn(self, kind: str, message: str) -> None:
        if self._enabled and kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=2)

    def _compare(
        self, split: Splitter, counting: Counting, whole: Portion | None, parts: int, in_training: bool
    ) -> None:
        parallel, chosen = self._trials.parallel, None
        if whole is not None and "weighting" not in self._warned and not _always_normalises_batches(self._saved.models):
            with suppress(Exception):  # An evaluation's batches need not be such as can be split.
                chosen = _most_telling(split, counting, whole, parts)
        anyone, everyone = self._agreeing(any), self._agreeing(all)
        if not (everyone if parallel.lockstep else anyone)(chosen is not None):
            return

        def gaps(way: _Way, seed: int) -> list[_Gap] | None:
            with suppress(Exception):  # The model may have no loss in eval mode, or take only batches of one size.
                return [] if chosen is None else self._gaps(split, counting, chosen, way, seed, in_training)
            return None

        own = self._saved.precision
        ways = [_Way(True, Precision.FP32), _Way(True, own), _Way(False, own)][: 2 + in_training]
        for way in dict.fromkeys(ways):
            if everyone((found := gaps(way, 0)) is not None):
                break
        else:
            return
        for seed in range(1, _ROUNDS):
            if not anyone(bool(found)):
                return
            again = {gap.key: gap for gap in gaps(way, seed) or ()}
            found = [gap for gap in found or () if gap.key in again and _alike(gap.size, again[gap.key].size)]
        if found and chosen:
            gap, harm = found[0], "the gradient and the logged loss depend" if in_training else "eval/loss depends"
            self.warn(
                "weighting",
                f"The loss{f' {gap.key!r}' * (gap.key != WHOLE)} of {chosen[0].samples} samples is {gap.together:.7g} "
                f"together, but {gap.apart:.7g} from two parts of them, weighted as grad_accum, several processes and "
                f"evaluation weight their parts. So {harm} on how the data is divided.\n{_REMEDIES}",
            )

    def _agreeing(self, how: Callable[[list[float]], bool]) -> Callable[[bool], bool]:
        return lambda flag: how(self._trials.parallel.channel.exchange([flag])[0])

    def _gaps(
        self, split: Splitter, counting: Counting, portions: list[Portion], way: _Way, seed: int, in_training: bool
    ) -> list[_Gap]:
        """The parts of the loss for which the first portion disagrees with the others, which make it up."""
        together, apart, largest, models = MeanSums(), MeanSums(), dict[str, float](), self._saved.models
        for index, portion in enumerate(portions):
            with self._trials.traceless(
                seed=seed * len(portions) + index, shaped=in_training and self._trials.needs.algorithms
            ):
                for root in models.values():
                    for module in root.modules() if way.eval_mode else dict(batch_norms(root)).values():
                        module.training = False
                loss, watch = self._trials.loss(split.objective, portion.batch, way.precision)
            for key, piece in trained_pieces(counting.pieces(loss, portion.host, portion.samples, watch)).items():
                value = float(piece.value.detach())
                (apart if index else together).add(key, value, float(piece.terms))
                largest[key] = max(largest.get(key, 0.0), abs(value) if math.isfinite(value) else 0)
        tolerance, merged = _tolerance(models, way.precision, self._trials.parallel.device), apart.means()
        gaps = [_Gap(key, value, merged[key]) for key, value in together.means().items() if key in merged]
        return [
            gap for gap in gaps if math.isfinite(gap.together) and abs(gap.size) > tolerance * (largest[gap.key] + 0.1)
        ]


def _most_telling(split: Splitter, counting: Counting, whole: Portion, parts: int) -> list[Portion] | None:
    """Two microbatches' worth of samples and then its halves, chosen so that those differ most in their terms."""

    def unevenness(portions: list[Portion]) -> float:
        first, second = (float(counting.count(portion.host, portion.samples)[WHOLE]) for portion in portions[1:])
        return abs(first - second) / (first + second) if first and second else -1

    candidates = [[pair, *split(pair, 2)] for pair in split(whole, -(-parts // 2))]
    return max((candidate for candidate in candidates if len(candidate) == 3), key=unevenness, default=None)


def _alike(first: float, second: float) -> bool:
    return first == second or 0.5 < second / first < 2


def _always_normalises_batches(models: Models) -> bool:
    """Without running statistics, BatchNorm ties the samples together in eval mode too. That has its own warning."""
    return any(module.running_mean is None for root in models.values() for _, module in batch_norms(root))


def _tolerance(models: Mapping[str, torch.nn.Module], precision: Precision, device: torch.device) -> float:
    weights: list[Tensor] = [parameter for root in models.values() for parameter in root.parameters()]
    is_half = any(weight.is_floating_point() and weight.itemsize < 4 for weight in weights)
    if is_half or precision in (Precision.BF16, Precision.FP16):
        return 3e-2
    # A GPU's convolutions round to TensorFloat-32 by default, and so may any matrix product that is asked to.
    return 1e-5 if device.type == "cpu" and torch.get_float32_matmul_precision() == "highest" else 3e-3
