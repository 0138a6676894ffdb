"""The host's work before a step: it splits the batch, settles the method, and counts the loss terms with the others."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from stretto.core.copies import Modes
from stretto.core.modules import training_batch_norms
from stretto.data.batch import own_copy
from stretto.data.spec import Count
from stretto.data.targets import weighted_targets, with_plain_targets
from stretto.errors import DataError
from stretto.integrations.packing import positions_of
from stretto.objective.counting import Counting, UncountedError
from stretto.objective.objective import Objective
from stretto.objective.parts import TOTAL, parts_of
from stretto.objective.splitting import Portion, Splitter
from stretto.objective.weighting import Microbatch, Totals
from stretto.parallel import Precision, Strategy
from stretto.state import RunState
from stretto.step.batches import BatchSource
from stretto.step.gradient_check import GradientCheck, Verdict
from stretto.step.method import MethodChoice
from stretto.step.phases import StepInputs, StepPhase
from stretto.step.probes import Probes
from stretto.step.rehearsals import Rehearsals
from stretto.step.trials import Needs, Trials, attempt


@dataclass(frozen=True)
class Preparer:
    """Turns this process's share of a batch into the `StepInputs` of one phase.

    Attributes:
        is_checking: Whether this is the copy that counts the gradient check's probes, on one process alone.
    """

    saved: RunState
    source: BatchSource
    trials: Trials
    rehearsals: Rehearsals
    choice: MethodChoice
    check: GradientCheck
    parallel: Strategy
    algorithms_write_loss: bool
    is_checking: bool = False

    def __call__(self, phase: StepPhase, batch: Any, earlier: StepInputs | None = None) -> StepInputs:
        """To split a batch again, pass the `earlier` inputs, and the processes need not trade their counts anew."""
        objective, counting = phase.objective, phase.objective.counting
        source, parts = self.source, self.saved.grad_accum
        if earlier is None:
            phase.calls.begin(batch)
        whole = None if batch is None else source.portion(batch, objective)
        if whole is not None and parts == 1 and self.parallel.channel.size == 1:
            if not counting.settled and not phase.calls.watch_next(batch):
                self._learn(objective, [whole])
            terms = None if phase.calls.is_watching else counting.count(whole.host, whole.samples)
            return StepInputs(
                batch,
                parts,
                [Microbatch(batch, whole.samples, terms, positions_of(whole.host))],
                None,
                0,
                source.filler,
            )

        # Where the other processes may not be here, nothing can be chosen anew.
        earlier = None if self.parallel.channel.size == 1 else earlier
        split = Splitter(objective, source.feed.collate, self.parallel.device)
        if earlier is None and objective.method == "terms" and not counting.settled:
            self._check_rows(split, whole)
        portions = [] if whole is None else [whole]
        if whole is not None and not objective.over_batch:
            portions = split(whole, parts_for(whole.samples, self.saved, self.parallel))
        if earlier is None:
            self._choose(phase, split, whole, portions)
        try:
            if not objective.over_batch:
                return self._counted(objective, portions, earlier)._replace(batch=batch)
        except UncountedError as error:
            self.choice.give_up_counting(objective, error.why)
        return self._unsplit(whole, earlier)

    def may_misfit(self, objective: Objective) -> bool:
        """Whether the passes look into the loss's parts, and so may meet one that has no count."""
        looks_into = self.algorithms_write_loss or objective.counting.has_pieces or objective.may_grow
        return objective.method == "terms" and looks_into

    def explain(self, phase: StepPhase) -> list[str]:
        """How the gradient of a split batch is found, if batches are split."""
        is_split = self.saved.grad_accum > 1 or self.parallel.topology.data_size > 1
        if not is_split:
            return []
        line = self.choice.explain(phase.objective, phase.name)
        if self.saved.grad_accum > 1 and list(training_batch_norms(self.saved.models.main)):
            return [line, "BatchNorm normalises over each microbatch."]
        return [line]

    def arithmetic(self) -> str:
        """How a batch is divided. Other trainers multiply by grad_accum, so this is always spelt out."""
        feed, parts, shares = self.saved.feed, self.saved.grad_accum, self.parallel.topology.data_size
        size = None if feed is None else feed.batch_size
        parts = parts if size is None else min(parts, -(-size // shares))
        division = f"{shares} process{'es' * (shares > 1)} x {parts} microbatch{'es' * (parts > 1)}"
        if size is None:
            return f"Each loader batch is one step: {division}"
        rows, rest = divmod(size, shares * parts)
        return f"Batch size {size} = {division} x {rows}" + (f" or {rows + 1}" if rest else "")

    def _unsplit(self, share: Portion | None, earlier: StepInputs | None) -> StepInputs:
        """For the whole-batch method, which needs no counts and cuts the share by itself."""
        own = [] if share is None else [Microbatch(share.batch, share.samples, None)]
        batch, samples = (None, 0) if share is None else (share.batch, share.samples)
        if self.parallel.channel.size > 1 and earlier is not None:
            return earlier._replace(batch=batch, microbatches=own)
        if self.parallel.channel.size > 1:
            samples = self.source.agree(samples, [], [microbatch.batch for microbatch in own])[0]
        return StepInputs(batch, self.saved.grad_accum, own, Totals(samples, {}), 0, self.source.filler)

    def _check_rows(self, split: Splitter, whole: Portion | None) -> None:
        """A collator may have made more rows than samples in some fields and not in others, which no slice can cut."""
        if split.objective.loss_over == "auto":
            has_other_rows = whole is not None and split.cuts_other_rows(whole, self.source.drawn_samples)
            cut = attempt(partial(split, whole, self.saved.grad_accum)) if whole and has_other_rows else None
            if any(self.parallel.channel.exchange([isinstance(cut, DataError)])[0]):
                self.choice.give_up_counting(split.objective, "the batch's rows are not its samples")

    def _choose(self, phase: StepPhase, split: Splitter, whole: Portion | None, portions: list[Portion]) -> None:
        objective, choice, rehearsals = phase.objective, self.choice, self.rehearsals

        def first_microbatch() -> list[Any]:
            parts = portions
            if whole is not None and objective.over_batch:
                with suppress(DataError):
                    parts = split(whole, parts_for(whole.samples, self.saved, self.parallel))
            return [portion.batch for portion in parts[:1]]

        rehearsals.run_sharded(objective, first_microbatch)
        if not (objective.counting.settled or objective.over_batch):
            choice.learn(objective, partial(self._learn, objective, portions))
        rehearsals.check_mesh(objective, [portion.batch for portion in portions])
        if whole is not None and not objective.over_batch:
            rehearsals.warn_of_one_row(whole, len(portions), self.source.drawn_samples)
        if len(portions) > 1 or self.parallel.topology.data_size > 1:
            choice.choose(objective, partial(self._checked, phase, split, whole, portions))

    def _checked(
        self, phase: StepPhase, split: Splitter, whole: Portion | None, portions: list[Portion], is_first: bool
    ) -> Verdict:
        objective, probes = phase.objective, Probes.of(split, self.parallel, whole, portions)
        if not objective.counting.settled and self.parallel.channel.size > 1:
            self._learn(objective, probes.own_or_borrowed())  # A process that has had no data must count alike too.
        feed = self.source.feed
        if self.choice.leaves_shares_whole and not feed.collates_in_order and feed.collator is None:
            probes = replace(probes, may_be_stacked=True)
        alone = replace(self, parallel=Strategy(self.parallel.device), is_checking=True)
        return self.check(phase, probes, partial(alone._counted, objective, earlier=None), is_first)

    def _counted(self, objective: Objective, portions: list[Portion], earlier: StepInputs | None) -> StepInputs:
        """The microbatches with their terms, and the totals of those over the global batch."""
        counting, source, channel = objective.counting, self.source, self.parallel.channel
        terms = [counting.count(portion.host, portion.samples) for portion in portions]
        keys, measured, late, is_counted = counting.keys, counting.stated, None, objective.method == "terms"
        unknown = [key for key in counting.trained if key in counting.means | counting.unseen and key not in measured]
        # Dividing late saves the pass, but until then the gradients are too large for fp16.
        if len(unknown) == len(counting.trained) == 1 and (unknown[0] in counting.means or counting.always_watched):
            late = unknown[0] if is_counted and not self.saved.scaler.scaling else None
        if unknown and late is None and is_counted:
            terms, keys = self._measure(objective, portions, terms)
            measured = frozenset(keys)
        inputs = earlier
        if inputs is None:
            sums: list[Count] = [sum(own[key] for own in terms if key in own) for key in keys]
            samples, fillers = sum(portion.samples for portion in portions), 0
            if channel.size > 1:
                samples, sums, fillers = source.agree(samples, sums, [portion.batch for portion in portions])
            grows, by_samples = objective.may_grow and not self.is_checking, objective.method == "microbatch"
            agrees = channel.size > 1 and self.may_misfit(objective)
            totals = Totals(samples, dict(zip(keys, sums, strict=True)), measured, late, agrees, by_samples, grows)
            inputs = StepInputs(None, self.saved.grad_accum, [], totals, fillers, source.filler)
        microbatches = [
            Microbatch(
                portion.batch,
                portion.samples,
                own,
                positions_of(portion.host),
                is_counted and _needs_watch(counting, own, inputs.totals),
            )
            for portion, own in zip(portions, terms, strict=True)
        ]
        return inputs._replace(microbatches=microbatches)

    def _measure(
        self, objective: Objective, portions: list[Portion], told: list[dict[str, Count]]
    ) -> tuple[list[dict[str, Count]], list[str]]:
        """Add the terms that only taking the loss can tell, from trials that draw as the real passes will.

        Returns each microbatch's terms, and the keys of all processes' pieces.
        """
        counting, trials, waiting, misfits = objective.counting, self.trials, zip(portions, told, strict=True), []

        def measure(batch: Any) -> dict[str, Count]:
            (portion, terms), (loss, watch) = next(waiting), trials.loss(objective, batch)
            try:
                pieces = counting.pieces(loss, portion.host, portion.samples, watch, terms)
            except UncountedError as error:  # The other processes must hear of it too.
                misfits.append(error.why)
                return terms
            absent: dict[str, Count] = dict.fromkeys(counting.means | counting.unseen, 0)
            return terms | absent | {key: piece.terms for key, piece in pieces.items()}

        with trials.traceless(sped_up=True):
            terms = trials.on_each(
                [portion.batch for portion in portions], measure, lambda batch: trials.loss(objective, batch)
            )
        keys, reasons = zip(*self.parallel.channel.gather((set(counting.keys).union(*terms), misfits)), strict=True)
        if why := next((why for share in reasons for why in share), None):
            raise UncountedError(why)
        return terms, sorted(set().union(*keys))

    def _learn(self, objective: Objective, portions: list[Portion]) -> None:
        """Watch the loss of one microbatch, and of the next ones for as long as it takes a short cut."""
        counting, trials, channel = objective.counting, self.trials, self.parallel.channel
        waiting = [
            portion._replace(batch=with_plain_targets(portion.batch), host=with_plain_targets(portion.host))
            for portion in portions
        ]
        chosen, waiting = waiting[:1], waiting[1:]
        if chosen:
            initialise_lazy_modules(objective, chosen[0].batch)

        def watch_loss(batch: Any) -> Any:
            loss, watch = trials.loss(objective, batch)
            return parts_of(loss), loss, watch

        def look(batch: Any) -> Any:
            seen = attempt(partial(watch_loss, batch))
            # The next try gives the loss more to work with. A real fault comes up in the step, with its notes.
            return None if isinstance(seen, Exception) else seen

        def look_with(needs: Needs) -> tuple[Any, bool]:
            trials.needs = needs
            with trials.traceless(seed=0, shaped=needs.algorithms):
                seen = next(iter(trials.on_each([portion.batch for portion in chosen], look, look)), None)
                if seen is not None:  # In here, the buffers are those that were seen.
                    counting.learn(seen[2], seen[1], chosen[0].host, chosen[0].samples)
            return seen, any(channel.exchange([bool(chosen) and seen is None])[0])

        for needs in (Needs(), Needs(gradients=True), Needs(algorithms=True), Needs(True, True)):
            seen, failed = look_with(needs)
            if not failed:
                break
        if failed and any(channel.exchange([any(weighted_targets(portion.batch) for portion in portions)])[0]):
            chosen, waiting, needs = portions[:1], [], Needs()  # The loss may take only probabilities.
            seen, failed = look_with(needs)
        while not failed and any(channel.exchange([bool(waiting) and not counting.settled])[0]):
            if waiting and not counting.settled:
                chosen = [waiting.pop(0)]
            seen, failed = look_with(needs)
        # Only a graph tells whether a part called "loss" is the total of the others.
        if any(channel.exchange([seen is not None and TOTAL in seen[0]])[0]):
            look_with(needs._replace(gradients=True))
        trials.needs = Needs() if failed else needs
        counting.agree(channel)


def _needs_watch(counting: Counting, terms: Mapping[str, Count], totals: Totals | None) -> bool:
    """A sum of means need not be taken apart if the microbatch has the same share of each."""
    if counting.always_watched or not counting.is_expanded or totals is None:
        return counting.always_watched
    pairs = [(terms[key], totals.terms[key]) for key in counting.trained]
    if any(isinstance(count, torch.Tensor) for pair in pairs for count in pair):
        return True
    return len({count / total if total else None for count, total in pairs}) > 1


def parts_for(samples: int, saved: RunState, parallel: Strategy) -> int:
    """`grad_accum`, or fewer where that saves a short batch from showing BatchNorm a single sample."""
    parts = saved.grad_accum
    size = None if parts == 1 or saved.feed is None else saved.feed.rows
    usual = 1 if size is None else -(-size // (parallel.topology.data_size * parts))
    if usual > 1 and samples < 2 * parts and list(training_batch_norms(saved.models.main)):
        return max(samples // 2, -(-samples // usual), 1)
    return parts


def initialise_lazy_modules(objective: Objective, batch: Any) -> None:
    """This must last, so it can't be left to a trial. In eval mode no statistics change, and dropout is idle."""
    model = objective.model
    if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        modes = Modes(list(model.modules()))
        model.eval()
        with torch.no_grad():  # The layers are made even if the loss that follows them can't be taken like this.
            attempt(partial(objective.outputs, own_copy(batch), Precision.FP32))
        modes.restore()
