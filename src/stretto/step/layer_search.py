"""Finds the layers that the whole-batch method may run in slices, and keeps them for a resumed run."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stretto.core.trees import tensors_in
from stretto.data.batch import own_copy
from stretto.data.rows import RowsError, split_rows
from stretto.errors import DataError
from stretto.objective.cuts import Call, Cut
from stretto.objective.joining import REMEDIES
from stretto.objective.layers import RowWise
from stretto.objective.noise import held_still
from stretto.objective.objective import Objective
from stretto.objective.parts import parts_of, trained_parts, value_of
from stretto.objective.probing import find_row_wise
from stretto.parallel import Precision
from stretto.state import RunState
from stretto.step.phases import StepPhase
from stretto.step.trials import Trials, attempt


class _Found(NamedTuple):
    layers: RowWise
    next_search: int


class _Trial(NamedTuple):
    """A small batch, and a way to take its loss that has been seen to work."""

    batch: Any
    samples: int
    precision: Precision
    gradients: bool


class LayerSearch:
    """Searches in a phase's first two steps and then at growing intervals, since a weight of zero can hide a layer.

    What is found depends on the weights and the batch of that step, and decides the rounding and the dropout of the
    steps after it. So it is saved.
    """

    def __init__(self, saved: RunState, trials: Trials) -> None:
        self._saved, self._trials = saved, trials
        self._found: dict[str, _Found] = {}

    def layers(self, phase: StepPhase, batch: Callable[[], Any], checks_order: bool) -> RowWise:
        """The row-wise layers of a phase. All processes must call it.

        Args:
            batch: Gives the same batch on every process. It is called only when a search is due.
            checks_order: Whether the processes' rows are joined without knowing that each row is a sample.
        """
        step, found = self._saved.clock.timer.counts.batch + 1, self._found.get(phase.name or "")
        if found is None or step >= found.next_search:
            layers, is_sure = self._search(phase.objective, batch(), checks_order)
            next_search = 32 * step if is_sure and found is not None else step + 1
            found = self._found[phase.name or ""] = _Found(layers, next_search)
        return found.layers

    def state_dict(self) -> dict[str, Any]:
        names = {module: name for name, module in self._modules().items()}
        return {
            phase: {
                "cuts": {
                    names[module]: {form: list(map(list, cut)) for form, cut in cuts.items()}
                    for module, cuts in layers.cuts.items()
                },
                "cached": [names[module] for module in layers.cached],
                "covered": layers.covered,
                "next_search": next_search,
            }
            for phase, (layers, next_search) in self._found.items()
            if {*layers.cuts, *layers.cached} <= names.keys()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        modules, self._found = self._modules(), {}
        for phase, found in state.items():
            if {*found["cuts"], *found["cached"]} <= modules.keys():
                cuts = {
                    modules[name]: {form: Cut(*map(tuple, cut)) for form, cut in forms.items()}
                    for name, forms in found["cuts"].items()
                }
                layers = RowWise(cuts, [modules[name] for name in found["cached"]], found["covered"])
                self._found[phase] = _Found(layers, found["next_search"])

    def _modules(self) -> dict[str, nn.Module]:
        roots = self._saved.models.items()
        return {name: module for prefix, root in roots for name, module in root.named_modules(prefix=prefix)}

    def _search(self, objective: Objective, whole: Any, checks_order: bool) -> tuple[RowWise, bool]:
        """The layers, and whether they may be kept for later steps.

        With no trial that works, no layer is split. The step then raises the loss's own error, if it has one.
        """
        trials, models = self._trials, self._saved.models.values()
        with trials.traceless(seed=0, shaped=trials.needs.algorithms):
            trial, is_finite = self._choose_trial(objective, whole)
            if trial is None:
                return RowWise(), True
            if checks_order:
                self._check_order(objective, trial)
            layers = find_row_wise(models, partial(self._loss, objective, trial), trial.samples, trials.parallel)
            return layers, is_finite

    def _choose_trial(self, objective: Objective, whole: Any) -> tuple[_Trial | None, bool]:
        """The cheapest trial whose loss is finite, since one NaN looks like any other, and whether there was one.

        If even the whole batch's loss is not finite, the step will be discarded, and any trial that works will do.
        """
        first = None
        for trial in self._candidates(objective, whole):
            if (values := self._values(objective, trial, _trained_values)) is not None:
                if all(self._trials.parallel.channel.gather(all(map(math.isfinite, values)))):
                    return trial, True
                first = first or trial
                if trial.batch is whole:
                    break
        return first, False

    def _candidates(self, objective: Objective, whole: Any) -> Iterator[_Trial]:
        """The cheapest come first. A loss may need pairs, groups or a certain number of rows."""
        samples, sizes = objective.count_samples(whole), {size for t in tensors_in(whole) for size in t.shape[1:]}
        odd = next((count for count in (3, 5, 7) if count not in sizes), 11)
        precisions = dict.fromkeys((Precision.FP32, self._saved.precision))
        for count in (odd, 2 * odd, 16, 64):
            if count < samples and (batch := _first_rows(whole, count, samples)) is not None:
                yield from (_Trial(batch, count, precision, gradients=True) for precision in precisions)
        for gradients in (False, True) if samples > odd else (True,):
            yield from (_Trial(whole, samples, precision, gradients) for precision in precisions)

    def _loss(self, objective: Objective, trial: _Trial) -> Any:
        with torch.set_grad_enabled(trial.gradients):
            return self._trials.run(objective, own_copy(trial.batch), objective, trial.precision)[1]

    def _values(
        self, objective: Objective, trial: _Trial, parts: Callable[[Any], Iterable[Tensor]] = tensors_in
    ) -> list[float] | None:
        """These parts of the loss with the noise held still, or None if it can't be taken on some process."""
        trials = self._trials
        with trials.traceless(shaped=trials.needs.algorithms), held_still(self._saved.models.values()):
            found = attempt(lambda: [part.item() for part in parts(self._loss(objective, trial))])
        values = None if isinstance(found, Exception) else found
        return values if all(trials.parallel.channel.gather(values is not None)) else None

    def _check_order(self, objective: Objective, trial: _Trial) -> None:
        """Shares can be laid end to end if the loss doesn't depend on their order, as [chosen; rejected] does."""
        same, reverse = torch.arange(trial.samples), torch.arange(trial.samples).flip(0)
        orders = [torch.cat(shares) for shares in ((same, reverse, same), (same, same, reverse))]
        with suppress(RowsError):
            first, second = (
                self._values(objective, trial._replace(batch=batch))
                for batch in split_rows(trial.batch, orders, trial.samples)
            )
            tolerance = 2e-3 if trial.precision is Precision.FP32 else 3e-2
            is_alike = first is not None and second is not None
            is_alike = is_alike and torch.allclose(torch.tensor(first), torch.tensor(second), tolerance, 1e-6, True)
            if all(self._trials.parallel.channel.gather(is_alike)):
                return
        raise DataError(
            "The loss must see the whole global batch, and it depends on the order of the rows, as with [chosen; "
            "rejected]. Each process has rows of its own, and there is no telling how they would lie in one batch. Let "
            "the Trainer collate all the samples at once: load them with a Loader, and with no algorithm that changes "
            'the batch. Or, if ready-made batches are simply to be laid end to end, pass loss_over="batch". '
            f"{REMEDIES}"
        )


def _trained_values(loss: Any) -> Iterable[Tensor]:
    return map(value_of, trained_parts(parts_of(loss)).values())


def _first_rows(batch: Any, count: int, samples: int) -> Any:
    """The first `count` rows, or None. Fields with several rows for each sample are cut in proportion."""
    with suppress(RowsError):
        return split_rows(batch, [slice(0, count)], samples)[0]
    call = Call([batch], {})
    dims = tuple(0 if shape and shape[0] > 1 else None for shape in call.shapes)
    return call.arguments(call.sliced(dims, slice(0, count)))[0][0] if count < call.rows(dims) else None
