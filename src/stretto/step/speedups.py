"""Tries the speed-ups in each phase's first step, and applies them to its steps."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stretto.events import AFTER_INIT, IN_EVALUATION, Event
from stretto.objective.splitting import Portion, Splitter
from stretto.parallel import Channel
from stretto.plugins.dispatch import Dispatcher
from stretto.speedups.choice import Choice, Record
from stretto.speedups.layout import refuse_read
from stretto.speedups.onlookers import mentions_outputs
from stretto.speedups.passes import Scope, Speedups, padded_sides_of
from stretto.speedups.trial import READS_PADDING, UNCLEAR, Result, try_speedups
from stretto.state import Callback, Current, RunState
from stretto.step.batches import BatchSource
from stretto.step.gradient_passes import GradientPasses, Way
from stretto.step.phases import StepPhase
from stretto.step.probes import Probes

_PLAIN = nullcontext()
_WATCHED_STEPS = 3
"""These first steps are taken again if they read padding, as when a term's weight rises from 0. Later steps don't pay
for a mark and a wait for the device, so such a read stops the run."""


class StepSpeedups:
    """All processes must call `of` alike.

    Args:
        why_off: Why the run has no speed-ups whatever its model is, as a clause.
        has_metrics: Whether training metrics read the model's outputs.

    Attributes:
        watches_padding: Whether `has_read_padding` must be asked after the passes of the step in hand. Otherwise a loss
            that reads padding stops the run.
    """

    def __init__(
        self,
        saved: RunState,
        current: Current,
        source: BatchSource,
        plugins: Dispatcher,
        passes: GradientPasses,
        why_off: str | None,
        has_metrics: bool,
    ) -> None:
        self._saved, self._current, self._source, self._plugins = saved, current, source, plugins
        self._passes, self._why_off = passes, why_off
        events = [event for event in AFTER_INIT if event not in IN_EVALUATION]
        self._find_reader: Callable[[], str | None] = (
            (lambda: "a training metric") if has_metrics else partial(reader_of_outputs, plugins, events)
        )
        self._choices: dict[str, Choice] = {}
        self._records: dict[str, Record] = {}
        self._modules: set[nn.Module] = set()
        self._reads: list[Tensor] = []
        self.refresh()

    def refresh(self) -> None:
        """Look at the models anew, since the script may change them between two fits."""
        self._speedups = Speedups(self._saved.models, self._passes.parallel.device)
        if self._speedups and self._speedups.modules != self._modules:
            self._choices, self._modules = {}, self._speedups.modules
        self._is_on = bool(self._speedups) and not (self._why_off or self._speedups.obstacle())
        self._reader: str | None = None
        self._knows_reader = self.watches_padding = False

    def imitate(self, other: "StepSpeedups") -> None:
        """Leave out just what `other` does, for a rerun that lacks its callbacks, training metrics or replay."""
        self._why_off, self._find_reader, self._choices = other._why_off, other._find_reader, dict(other._choices)
        self.refresh()

    def of(self, phase: StepPhase, batch: Any) -> AbstractContextManager[None]:
        """To be entered round all that the phase does with this batch."""
        return self._applied(phase, batch) if self._is_on else _PLAIN

    @contextmanager
    def _applied(self, phase: StepPhase, batch: Any) -> Iterator[None]:
        name, current, step = phase.name or "", self._current, self._saved.clock.timer.counts.batch + 1
        if not self._knows_reader:
            self._reader, self._knows_reader = any_reader(self._find_reader(), self._passes.parallel.channel), True
        choice = self._choices.get(name)
        if choice is None or (choice.next_trial is not None and step >= choice.next_trial):
            choice = self._choices[name] = self._tried(phase, batch, choice, step)
        choice = choice.seen_by(self._reader)
        current.are_outputs_partial = choice.changes_outputs
        record = self._records.setdefault(name, Record())
        self.watches_padding = step <= _WATCHED_STEPS and bool(choice.stacks and choice.skipped_sides)
        self._reads.clear()
        on_read = self._reads.append if self.watches_padding else refuse_read
        with self._speedups.applied(Scope(choice, record, lambda: current.batch, self._plugins.is_idle, None, on_read)):
            yield

    def has_read_padding(self, phase: StepPhase) -> bool:
        """Whether the latest passes of any process have. If so, the phase runs on all the tokens from now on."""
        is_read, name = bool(self._reads and torch.stack(self._reads).any()), phase.name or ""
        self._reads.clear()
        if not any(self._passes.parallel.channel.exchange([is_read])[0]):
            return False
        self._choices[name] = replace(self._choices[name], stacks={}, why_all_tokens=READS_PADDING, next_trial=None)
        return True

    def _tried(self, phase: StepPhase, batch: Any, earlier: Choice | None, step: int) -> Choice:
        """What a trial can't settle is tried again in step 2, 4, 8 and so on, if the batch then could settle it."""
        parallel = self._passes.parallel
        share = None if batch is None else self._source.portion(batch, phase.objective)
        sides = set() if share is None else padded_sides_of(share.host)
        has_new_side = earlier is not None and not sides.issubset(earlier.skipped_sides)
        has_hook, has_new_side = map(any, parallel.channel.exchange([bool(self._speedups.hook()), has_new_side]))
        is_clear = earlier is not None and earlier.has_run and not _is_unclear(earlier)
        if earlier is not None and is_clear and (has_hook or (earlier.stacks and not has_new_side)):
            return replace(earlier, next_trial=2 * step)
        split = Splitter(phase.objective, self._source.feed.collate, parallel.device)
        probes = Probes.of(split, parallel, share, [] if share is None else [share])
        choice = Choice.plain("no batch has come yet", next_trial=step + 1)
        for samples in self._passes.few_samples(probes, self._saved.grad_accum):
            with self._passes.quietly():
                choice = try_speedups(
                    self._speedups, _Training(self._passes, phase, samples), parallel.channel, self._reader
                )
            if choice.has_run and not _is_unclear(choice):
                break
        if earlier is not None and choice.stacks and choice.stacks == earlier.stacks:
            skipped = tuple(sorted({*earlier.skipped_sides, *choice.skipped_sides}))
            choice = replace(choice, skipped_sides=skipped, padding_shows=earlier.padding_shows or choice.padding_shows)
        is_open = has_hook or _is_unclear(choice) or (choice.stacks and len(choice.skipped_sides) < 2)
        return replace(choice, next_trial=2 * step) if is_open else choice

    def explain(self, phase: StepPhase) -> list[str]:
        if not self._speedups:
            return []
        title = "Speed-ups" if phase.name is None else f"Speed-ups in the phase {phase.name!r}"
        if not self._is_on:
            return [f"{title}: off, because {self._why_off or self._speedups.obstacle()}."]
        if (choice := self._choices.get(phase.name or "")) is None:
            return [f"{title}: they are tried in the first step."]
        return [f"{title}:", *choice.seen_by(self._reader).explain(self._records.get(phase.name or "", Record()))]

    def state_dict(self) -> dict[str, Any]:
        return {name: asdict(choice) for name, choice in self._choices.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._choices = {name: Choice(**fields) for name, fields in state.items()}


def _is_unclear(choice: Choice) -> bool:
    return UNCLEAR in (choice.why_all_tokens, choice.why_all_logits)


def reader_of_outputs(plugins: Dispatcher, events: list[Event]) -> str | None:
    """The name of a plug-in that may read `state.outputs` at one of these events."""
    for event in events:
        for name, access in plugins.plan.handlers[event].items():
            if "outputs" in access.reads | access.writes:
                return name
    callbacks = [plugin for plugin in plugins.at(events) if isinstance(plugin, Callback)]
    methods = [event.value for event in events]
    return next((callback.name for callback in callbacks if mentions_outputs(callback, methods)), None)


def any_reader(own: str | None, channel: Channel) -> str | None:
    """The processes may have different callbacks, but must make the same passes."""
    return next(filter(None, channel.gather(own)), None)


@dataclass
class _Training:
    """The trial's job."""

    passes: GradientPasses
    phase: StepPhase
    samples: Portion
    way: Way | None = None

    def run(self, applied: Callable[[Callable[[], Any]], Any], with_gradient: bool = True) -> Result:
        def take(way: Way) -> Result:
            seen: list[Result] = []

            @contextmanager
            def within() -> Iterator[Callable[[Any, Any], bool]]:
                with applied(lambda: self.samples.batch):
                    yield lambda outputs, loss: seen.append(Result.of(outputs, loss)) or with_gradient  # type: ignore[func-returns-value]

            gradient = self.passes.together(self.phase.objective, self.samples, way, within=within)
            return seen[0]._replace(gradient=gradient)

        if self.way is None:
            self.way, result = self.passes.first_way(take)
            return result
        return self.passes.agreed(partial(take, self.way))

    def difference(self, plain: Result, fast: Result) -> str | None:
        assert self.way is not None
        jittered = partial(self.passes.together, self.phase.objective, self.samples, self.way)
        kind, size = self.passes.judge(plain.gradient, fast.gradient, self.way, lambda unit: jittered(jitter=unit))
        return {"passed": None, "unclear": UNCLEAR, "failed": f"the trial's gradient {size} the plain one"}[kind]
