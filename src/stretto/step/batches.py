"""Draws batches from the loader and brings them to the device, in agreement with the other processes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto.core.rewind import Rewind
from stretto.core.trees import CombinedBatch, map_tensors
from stretto.data import Feed
from stretto.data.batch import Upload, describe, host_copy, move
from stretto.data.comparing import batch_hash
from stretto.data.samples import Collated
from stretto.data.spec import Count
from stretto.data.vocabulary import VocabularyWatch
from stretto.errors import DataError
from stretto.events import Event
from stretto.objective.objective import Objective
from stretto.objective.splitting import Portion
from stretto.objective.weighting import zero_weight
from stretto.parallel import Strategy
from stretto.plugins.assumptions import check_loaded_facts
from stretto.plugins.plan import Plan
from stretto.state import Current
from stretto.time import Clock


class LoadedBatch(NamedTuple):
    """A batch as the loader gave it, or None, and what it adds to the run's time."""

    batch: Any
    samples: int
    tokens: int
    ends_epoch: bool
    seconds: float | None = None
    collated: Collated | None = None


@dataclass(slots=True)
class DataLead:
    """How far the data is ahead of the clock.

    Attributes:
        epochs: The number of the data's epoch, less that of the clock's.
        batches: How many have been passed over.
        carried: If skipping ran past the end of the epoch, how many batches of the next one it used up. The next
            step trains on the last of those, and ends the clock's present epoch.
    """

    epochs: int = 0
    batches: int = 0
    carried: int = 0


class Filler:
    """A spare batch for a process that has no data, but must join the collectives in the other processes' passes.

    Attributes:
        batch: One that the model has taken before, on the device.
    """

    def __init__(self, parallel: Strategy) -> None:
        self._parallel = parallel
        self.batch: Any = None

    def borrow(self, loaded: Any, has_data: Sequence[float], lacks_filler: Sequence[float]) -> None:
        """Lend a batch to the processes that have never had one. All must call it, with the same two lists."""
        channel = self._parallel.channel
        if any(has_data) and any(lacks and not has for has, lacks in zip(has_data, lacks_filler, strict=True)):
            lender = list(map(bool, has_data)).index(True)
            lent = channel.gather(host_copy(loaded) if channel.rank == lender else None)[lender]
            self.batch = move(lent, self._parallel.device) if self.batch is None else self.batch


class BatchSource:
    """Holds a step's batch until its last update is made, so that a step which fails can be run again.

    Attributes:
        vocabulary: Sees every batch that the run loads, in evaluation and prediction too.
        skips: The data that rollbacks skip. It maps a step to the batch of the data that follows that step.
        finished: The batch of the latest update, with the counts of all processes.
        is_dropped: Whether no process has data for this step, because the loader gave None.
        partly_trained: Whether some phases have made their update on the batch in hand, and others have yet to.
    """

    def __init__(
        self, feed: Feed | None, clock: Clock, current: Current, objective: Objective, plan: Plan, parallel: Strategy
    ) -> None:
        self._feed, self._clock, self._current, self._objective = feed, clock, current, objective
        self._parallel, self._channel = parallel, parallel.channel
        self._moves = parallel.device.type != "cpu"
        self._upload = Upload(parallel.device)
        self._unchecked: Plan | None = plan
        self._written = bool(plan.writers(Event, "batch", "inputs", "targets"))
        self._changes_targets = bool(plan.writers(Event.AFTER_DATALOADER, "batch", "targets"))
        self._changes_inputs = bool(plan.writers(Event.AFTER_DATALOADER, "inputs"))
        self._last_tick = 0.0
        self._uncounted: Any = None  # Kept in case the user's counting fails, since the feed has moved on.
        self._unfinished: LoadedBatch | None = None  # After an exception, the next `fit` begins with it.
        self._agreed: LoadedBatch | None = None
        self.filler = Filler(parallel)
        self.vocabulary = VocabularyWatch(objective.model)
        self.lead = DataLead()
        self.skips: Mapping[int, int] = {}
        self.finished: LoadedBatch | None = None
        self.is_dropped = False
        self.partly_trained = False
        self._claimed_steps: int | None = None  # The length that the epoch was to have when it began.
        if feed is not None:
            clock.endless = feed.endless
            feed.rereading = Rewind(objective.models.values(), buffers="in place").undoing

    @property
    def feed(self) -> Feed:
        assert self._feed is not None
        return self._feed

    def start_clock(self) -> None:
        self._last_tick = perf_counter()

    def lap(self, drawn: LoadedBatch) -> float:
        """The seconds since the last step, evaluation, logging and saving included."""
        if drawn.seconds is not None:
            return drawn.seconds
        earlier, self._last_tick = self._last_tick, perf_counter()
        return self._last_tick - earlier

    def measure_epoch(self) -> None:
        (lengths,) = self._channel.exchange([_as_number(self.feed.steps_per_epoch)])
        self._clock.steps_per_epoch = self._claimed_steps = _longest(lengths)

    def start_epoch(self) -> None:
        clock, counts, lead = self._clock, self._clock.timer.counts, self.lead
        if lead.carried and not self._is_exhausted():
            clock.extra_steps = -lead.carried
        else:
            lead.epochs += bool(lead.carried)
            self._open_epoch(counts.epoch + lead.epochs)
            clock.extra_steps = counts.batch_in_epoch
        lead.carried = 0

    def pass_over(self, until: int) -> None:
        """Move the data on to that batch of the whole run. The clock stays, and its epoch is that much shorter."""
        clock, counts, lead = self._clock, self._clock.timer.counts, self.lead
        while (left := until - counts.batch - lead.batches) > 0:
            passed = int(max(self._channel.exchange([self.feed.pass_over(left)])[0]))
            lead.batches += passed
            lead.carried += passed if lead.carried else 0
            clock.extra_steps -= passed
            if self._is_exhausted():
                lead.epochs += bool(lead.carried)
                lead.carried = 1
                self._open_epoch(counts.epoch + lead.epochs + 1)
        if lead.carried:
            clock.extra_steps = counts.batch_in_epoch + 1 - (clock.steps_per_epoch or 0)
        self._parallel.release()

    def _is_exhausted(self) -> bool:
        return all(self._channel.exchange([self.feed.exhausted])[0])

    def _open_epoch(self, epoch: int) -> None:
        feed = self.feed
        feed.start_epoch(epoch)
        exhausted, lengths = self._channel.exchange([feed.exhausted, _as_number(feed.steps_per_epoch)])
        if all(exhausted):
            raise DataError(feed.why_empty())
        self._clock.steps_per_epoch = self._claimed_steps = _longest(lengths)

    def read_on(self) -> bool:
        """After an update, let a feed that follows the model read. Returns whether it then finds the epoch over."""
        if not self.feed.follows_model:
            return False
        started = perf_counter()
        self.feed.read_on()
        self._parallel.release()
        self._current.data_wait_seconds += perf_counter() - started
        exhausted, lengths = self._channel.exchange([self.feed.exhausted, _as_number(self.feed.steps_per_epoch)])
        self._revise_length(_longest(lengths))
        return all(exhausted)

    def _revise_length(self, steps: int | None) -> None:
        """Tell the clock the epoch's length, or refuse if the run has gone by a `len()` that has proved wrong."""
        claimed, slack, users = self._claimed_steps, self.feed.length_slack, self._clock.uses_epoch_length
        if users and steps is not None and claimed is not None and abs(steps - claimed) > slack + claimed // 100:
            raise DataError(
                f"By len({self.feed.name}) an epoch has {claimed} steps, but it has "
                f"{steps if steps < claimed else 'more'}, and {users[0]} goes by that length. Have __len__ count the "
                'batches that this process\'s iterable gives, or count in steps: max_duration="1000ba", say.'
            )
        self._clock.steps_per_epoch = steps

    def draw(self) -> Any:
        """This process's next batch on the device, or None. If algorithms write to it, it is no view of the data."""
        if self._unfinished is None:
            self._unfinished, self._uncounted = self._load(), None
        self._current.source = self
        batch, self._current.last_batch_size = self._unfinished.batch, self._unfinished.samples
        if self._channel.size == 1:
            self.is_dropped = batch is None
        else:
            check_peers_drew_alike(batch, self._parallel)
        self.vocabulary.see(batch, self.feed)
        if self._unchecked is not None and batch is not None:
            check_loaded_facts(self._unchecked, batch)
            self._unchecked = None
        if self._written:
            device = self._parallel.device
            batch = map_tensors(lambda tensor: tensor.clone() if tensor.device == device else tensor, batch)
        return self._upload(batch) if self._moves else batch

    def portion(self, batch: Any, objective: Objective) -> Portion:
        """The step's batch, as algorithms have left it."""
        drawn = self._unfinished
        assert drawn is not None
        if self._changes_targets or (self._changes_inputs and objective.counting.reads_inputs(batch)):
            return Portion(batch, batch, objective.count_samples(batch))
        rows = objective.count_samples(drawn.batch) if type(drawn.batch) is CombinedBatch else drawn.samples
        return Portion(batch, drawn.batch if self._moves else batch, rows, drawn.collated)

    @property
    def loaded(self) -> Any:
        """The step's batch as the loader gave it, or None."""
        assert self._unfinished is not None
        return self._unfinished.batch

    @property
    def holds_batch(self) -> bool:
        """Whether a step failed after its batch was drawn."""
        return self._unfinished is not None or self._uncounted is not None

    @property
    def is_rewritten(self) -> bool:
        """Whether algorithms change the whole batch once it is loaded."""
        return self._changes_targets or self._changes_inputs

    @property
    def drawn_samples(self) -> int | None:
        """How many samples the loader collated into the step's batch, if that is known and still holds."""
        return None if self._changes_targets else self.feed.drawn_samples

    def agree(self, samples: int, terms: Sequence[Count], microbatches: Sequence[Any]) -> tuple[int, list[Count], int]:
        """Trade this step's counts in one exchange. Returns the global samples and terms, and the fillers to run."""
        parallel, own, parts = self._parallel, self._unfinished, len(microbatches)
        assert own is not None
        seconds = self.lap(own) if self._agreed is None else self._agreed.seconds or 0.0
        numbers = [
            *(own.samples, own.tokens, own.ends_epoch, seconds, _as_number(self.feed.steps_per_epoch)),
            *(parts, self.filler.batch is None, samples, any(isinstance(count, Tensor) for count in terms)),
            *(0 if isinstance(count, Tensor) else count for count in terms),
        ]
        answers = self._channel.exchange(numbers)
        loaded, tokens, ended, clocks, lengths, all_parts, lacking, all_samples, on_device, *counts = answers
        loaded, tokens, all_samples, *counts = map(parallel.topology.per_share, (loaded, tokens, all_samples, *counts))
        self._agreed = LoadedBatch(own.batch, int(sum(loaded)), int(sum(tokens)), all(ended), clocks[0])
        self._revise_length(_longest(lengths))
        self.is_dropped = not any(all_parts)
        parallel.leader = next((rank for rank, count in enumerate(all_parts) if count), 0)
        fillers = 0
        if parallel.lockstep:
            self.filler.borrow(microbatches[0] if parts else None, all_parts, lacking)
            fillers = int(max(all_parts)) - parts
        totals: list[Count] = [sum(per_rank) for per_rank in counts]
        if any(on_device):
            totals = list(parallel.total(torch.stack([zero_weight(parallel.device) + count for count in terms])))
        return int(sum(all_samples)), totals, fillers

    def finish(self) -> None:
        if self._agreed is None and self._channel.size > 1:  # No phase was due.
            assert self._unfinished is not None
            self.agree(0, [], [] if self._unfinished.batch is None else [self._unfinished.batch])
        self.partly_trained = False
        self.finished, self._unfinished, self._agreed = self._agreed or self._unfinished, None, None

    def forget_batch(self) -> None:
        """Drop the batch of a step that failed, because the feed has been put somewhere else."""
        self._unfinished = self._uncounted = self._agreed = None
        self.partly_trained = False

    def _load(self) -> LoadedBatch:
        clock, objective, feed = self._clock, self._objective, self.feed
        started = perf_counter()
        batch = self._uncounted = feed.draw() if self._uncounted is None else self._uncounted
        self._current.data_wait_seconds += perf_counter() - started
        if self._channel.size == 1:
            self._revise_length(feed.steps_per_epoch)
        if batch is None:
            return LoadedBatch(None, 0, 0, feed.exhausted)
        batch = objective.scorable(batch)
        collated, batch = (batch, batch.batch) if type(batch) is Collated else (None, batch)
        tokens = objective.count_tokens(batch)
        if tokens is None and clock.uses_tokens:
            raise DataError(
                f"{clock.uses_tokens[0]} counts tokens, but the batch, {describe(batch)}, has no "
                "attention_mask, input_ids or integer inputs. Use another unit, or pass "
                "batch_spec=BatchSpec(count_tokens=lambda batch: ...)."
            )
        samples = objective.loaded_samples(batch) if collated is None else len(collated.samples)
        return LoadedBatch(batch, samples, tokens or 0, feed.exhausted, None, collated)


def check_peers_drew_alike(batch: Any, parallel: Strategy) -> None:
    """Processes that split layers add up their results, which would pass for right whatever each was given."""
    if (peers := parallel.topology.peers) == 1:
        return
    (digests,) = parallel.channel.exchange([batch_hash(batch)])
    for rank, digest in enumerate(digests):
        if digest != digests[first := rank - rank % peers]:
            raise DataError(
                f"Processes {first} and {rank} split layers between them under Mesh(tensor={peers}), but drew "
                f"different batches. Use a Loader, or give each process's iterable share rank // {peers} of "
                f"{parallel.topology.data_size}."
            )


def _as_number(length: int | None) -> int:
    return -1 if length is None else length


def _longest(lengths: Sequence[float]) -> int | None:
    """An epoch lasts until the longest share ends. Its length is known only if every share's is."""
    return None if min(lengths) < 0 else int(max(lengths))
