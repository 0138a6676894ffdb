"""Gives the model's outputs for each batch of a loader, and leaves the model to the caller between two of them."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from torch.nn.parameter import is_lazy

from stretto.core.rewind import Mark, Rewind
from stretto.core.seeding import GeneratorStates, GlobalGenerators
from stretto.core.trees import size_in_bytes
from stretto.data import BatchSpec, Feed
from stretto.data.batch import host_copy
from stretto.data.rows import RowsError, join_rows
from stretto.integrations.transformers import is_cache
from stretto.loop.eval_speedups import SpedUp
from stretto.loop.inference import own_batches
from stretto.loop.session import noting_step
from stretto.run.evaluation_mode import Weights, evaluation_mode
from stretto.run.feeds import open_eval_feed
from stretto.run.run import Run

_MOST_BATCHES_AHEAD = 64
_LEAST_ROOM = 2**24


def predictions(run: Run, loader: Any, weights: Weights, seed: int, all_at_once: bool) -> Iterator[Any]:
    """Each batch's outputs in dataset order, on every process, and on the host so that they don't fill the device.

    The run is out of evaluation mode whenever the caller has control. Entering that mode may copy or load all the
    weights, so several batches are run each time, until their outputs are as large as the weights. A caller that
    keeps every item anyway passes `all_at_once`.
    """
    feed = open_eval_feed(loader, "dataloader", seed, BatchSpec(), run.parallel)
    return _in_chunks(run, feed, _Evaluating(run, weights, seed), all_at_once)


def _in_chunks(run: Run, feed: Feed, evaluating: "_Evaluating", all_at_once: bool) -> Iterator[Any]:
    outputs_of = partial(run.objective.outputs, precision=run.saved.precision)
    weight_bytes = size_in_bytes([weight for weight in run.saved.models.main.parameters() if not is_lazy(weight)])
    most, room = (math.inf, math.inf) if all_at_once else (1, max(weight_bytes, _LEAST_ROOM))
    ready: deque[Any] = deque()

    def fill(portions: SpedUp) -> bool:
        """Returns whether any batches may be left. All processes hold the same outputs, so they stop together."""
        size = 0
        for portion in portions:
            own = [] if portion is None else [_on_host(outputs_of(portion.batch))]
            ready.extend(items := _gathered(run, own, feed.shared))
            size += size_in_bytes(items)
            if len(ready) >= most or size >= room:
                return True
        return False

    with (
        noting_step("predict" if all_at_once else "predictions", run.saved.clock),
        run.step.source.vocabulary.explaining(),
        closing(feed),
        own_batches(run, feed, True, outputs_of, lambda batch: (outputs_of(batch), None), "predict") as portions,
    ):
        has_more = True
        while has_more:
            try:
                with evaluating.entered():
                    with closing(portions):
                        has_more = fill(portions)
                    if has_more:
                        evaluating.remember()
            except Exception:
                yield from ready  # The batches before the one that failed.
                raise
            most = min(2 * most, _MOST_BATCHES_AHEAD)  # It starts low, for a caller that wants only the first few.
            while ready:
                yield ready.popleft()


class _Evaluating:
    """Evaluation mode, which carries on with the random numbers and the model's state from where it was left."""

    def __init__(self, run: Run, weights: Weights, seed: int) -> None:
        self._run, self._weights, self._seed = run, weights, seed
        self._generators = GlobalGenerators(run.parallel.device)
        self._draws: GeneratorStates | None = None
        self._start: Mark | None = None
        self._left: Mark | None = None
        self._step = 0

    @contextmanager
    def entered(self) -> Iterator[None]:
        run = self._run
        with ExitStack() as held:
            held.enter_context(run.stall.watching())
            held.enter_context(evaluation_mode(run, self._weights, self._seed))
            self._start = held.enter_context(self._rewind().undoing())
            if self._draws is not None:
                self._generators.restore(self._draws)
            if self._left is not None and self._step == run.saved.clock.timer.counts.batch:  # Training outdates it.
                self._left.restore()
            yield

    def remember(self) -> None:
        """Call it last inside `entered`. A model may have a generator of its own, or pass a state between batches."""
        assert self._start is not None
        self._run.parallel.release()
        self._draws, self._step = self._generators.capture(), self._run.saved.clock.timer.counts.batch
        self._left = self._rewind().mark() if self._start.changed() else None

    def _rewind(self) -> Rewind:
        return Rewind(self._run.saved.models.values(), buffers="in place")


def _gathered(run: Run, own: list[Any], are_slices: bool) -> list[Any]:
    """The outputs of all the processes, as one item if they are slices of one batch and can be joined."""
    shares = [outputs for share in run.parallel.gather_shares(own) for outputs in share]
    try:
        return [join_rows(shares)] if are_slices and len(shares) > 1 else shares
    except RowsError:
        return shares


def _on_host(outputs: Any) -> Any:
    """Without a key-value cache, which would keep every layer's activations for each batch on the device."""
    if isinstance(outputs, Mapping) and any(map(is_cache, outputs.values())):
        outputs = type(outputs)(**{key: value for key, value in outputs.items() if not is_cache(value)})
    return host_copy(outputs)
