"""Tries the speed-ups on the first batch of an evaluation or a prediction, and applies them to all its batches."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from stretto.core.copies import Fields
from stretto.data import Feed
from stretto.data.batch import own_copy
from stretto.objective.noise import held_still
from stretto.objective.splitting import Portion, Splitter
from stretto.run.run import Run
from stretto.speedups.choice import Choice, Record
from stretto.speedups.passes import Scope, Speedups, suspended
from stretto.speedups.trial import Result, try_speedups
from stretto.step.gradient_passes import rounding_unit
from stretto.step.probes import Probes
from stretto.step.speedups import any_reader
from stretto.step.trials import attempt, leaving_no_trace

Work = Callable[[Any], tuple[Any, Any]]
"""Does to a batch what the evaluation will. Returns the outputs that others get to read, and the losses."""


class SpedUp(Iterator[Portion | None]):
    """The same portions. The speed-ups are applied from the first one until `close`, and again from the next one."""

    def __init__(
        self, run: Run, feed: Feed, portions: Iterator[Portion | None], work: Work, reader: str | None
    ) -> None:
        self._run, self._feed, self._portions, self._work, self._reader = run, feed, portions, work, reader
        self._choice: Choice | None = None
        self._held: ExitStack | None = None

    def __next__(self) -> Portion | None:
        with suspended():
            portion = next(self._portions)
        if self._held is None:
            self._held = ExitStack()
            self._apply(portion, self._held)
        return portion

    def close(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            held.close()

    def _apply(self, portion: Portion | None, held: ExitStack) -> None:
        run = self._run
        speedups = Speedups(run.saved.models, run.parallel.device) if run.settings.speedups else None
        if not speedups or speedups.obstacle():
            return
        if self._choice is None:
            reader = any_reader(self._reader, run.parallel.channel)
            self._choice = _tried(run, self._feed, speedups, portion, self._work, reader).seen_by(reader)
        held.callback(Fields(run.current, "are_outputs_partial").restore)
        run.current.are_outputs_partial = self._choice.changes_outputs
        scope = Scope(self._choice, Record(), lambda: run.current.batch, run.plugins.is_idle)
        held.enter_context(speedups.applied(scope))


def _tried(run: Run, feed: Feed, speedups: Speedups, share: Portion | None, work: Work, reader: str | None) -> Choice:
    parallel = run.parallel
    if share is not None and share.collated is None:
        samples = attempt(partial(run.objective.count_samples, share.host))
        share = None if isinstance(samples, Exception) else share._replace(samples=samples)
    probes = Probes.of(
        Splitter(run.objective, feed.collate, parallel.device), parallel, share, [share] if share else []
    )
    choice = Choice()
    for few in run.step.prepare.check.passes.few_samples(probes, 1):
        with warnings.catch_warnings(action="ignore"):
            choice = try_speedups(speedups, _Evaluation(run, few, work), parallel.channel, reader)
        if choice.has_run:
            break
    return choice


@dataclass(frozen=True)
class _Evaluation:
    """The trial's job."""

    owner: Run
    samples: Portion
    work: Work

    def run(self, applied: Callable[[Callable[[], Any]], Any], with_gradient: bool = True) -> Result:
        run, batch = self.owner, own_copy(self.samples.batch)

        def take() -> Result:
            with (
                leaving_no_trace(run.saved.models, run.parallel, others=lambda: [run.logger._copy()]),
                held_still(run.saved.models.values()),
                applied(lambda: batch),
            ):
                return Result.of(*self.work(batch))

        return run.step.prepare.check.passes.agreed(take)

    def difference(self, plain: Result, fast: Result) -> str | None:
        run = self.owner
        tolerance = max(8 * rounding_unit(run.saved, run.saved.precision, run.parallel.device), 1e-4)
        first, second = ([*result.outputs, *result.losses] for result in (plain, fast))
        is_close = len(first) == len(second) and all(
            _is_close(*pair, tolerance) for pair in zip(first, second, strict=True)
        )
        return (
            None if all(run.parallel.channel.exchange([is_close])[0]) else "the trial's results were not the plain ones"
        )


def _is_close(plain: Tensor, fast: Tensor, tolerance: float) -> bool:
    if plain.shape != fast.shape:
        return False
    plain, fast = (tensor.float().nan_to_num(0, 0, 0) for tensor in (plain, fast))
    return bool((plain - fast).norm() <= tolerance * plain.norm())
