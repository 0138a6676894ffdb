"""Trial passes through the model, which leave no trace. They observe the loss, count its terms and check it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from stretto.access import BATCH_KEYS
from stretto.core.copies import Copy, Fields, Generators, StateDict
from stretto.core.rewind import Mark, Rewind
from stretto.data.batch import own_copy
from stretto.events import Event, between
from stretto.models import Models
from stretto.objective.objective import ForwardAndLoss, Objective
from stretto.objective.watching import Watch, watching
from stretto.parallel import Precision, Strategy
from stretto.plugins.dispatch import Dispatcher
from stretto.speedups.passes import on_all_tokens
from stretto.state import Current, Logger, Plugin, RunState
from stretto.step.batches import Filler
from stretto.step.phases import show_outputs

T = TypeVar("T")

_UP_TO_THE_LOSS = between(Event.BEFORE_FORWARD, Event.BEFORE_LOSS)


def attempt(work: Callable[[], T]) -> T | Exception:
    """What `work` returns, or else the error that it raises, for a caller that has another way to go on."""
    try:
        return work()
    except Exception as error:
        return error.with_traceback(None)  # That would hold on to the activations.


def plugin_copies(plugins: Sequence[Plugin], saved: RunState, logger: Logger) -> list[Copy]:
    """For a `Rewind`: the state of these plug-ins, the random streams of all, and what has been logged so far."""
    streams = Generators((saved.streams, name, stream) for name, stream in saved.streams.named().items())
    return [*map(StateDict, plugins), streams, logger._copy()]


@contextmanager
def leaving_no_trace(
    models: Models,
    parallel: Strategy,
    seed: int | None = None,
    others: Callable[[], list[Copy]] = list,
    sped_up: bool = False,
) -> Iterator[Mark]:
    """Undoes all that the passes inside change.

    Args:
        seed: For the global generators. Without it, the passes start from the draws that the next real ones will.
        others: Copies any further state that is to be put back.
        sped_up: Whether they may run on distinct tokens, as real ones do. Only then is their dropout the same.
    """
    rewind = Rewind(models.values(), device=parallel.device, others=others)
    with rewind.undoing(seed, any_generator=True) as mark, nullcontext() if sped_up else on_all_tokens():
        try:
            yield mark
        finally:
            parallel.release()


class Needs(NamedTuple):
    """What a trial pass must have for the loss to run.

    Attributes:
        gradients: The model takes gradients of its own, as for a penalty or a PDE.
        algorithms: The loss relies on what algorithms write into the batch or the outputs.
    """

    gradients: bool = False
    algorithms: bool = False


class Trials:
    """Runs trial passes, without gradients unless the loss needs them.

    No callback is called. Of the algorithms, only the *shapers* can take part: those that write nothing but the batch
    and the outputs.
    """

    def __init__(
        self, saved: RunState, current: Current, plugins: Dispatcher, logger: Logger, filler: Filler, parallel: Strategy
    ) -> None:
        self._saved, self._current, self._plugins, self._logger = saved, current, plugins, logger
        self._filler, self.parallel = filler, parallel
        declared = [pair for event in _UP_TO_THE_LOSS for pair in plugins.plan.handlers[event].items()]
        reach_further = {name for name, access in declared if not access.writes <= {*BATCH_KEYS, "outputs"}}
        self._shapers = sorted({name for name, access in declared if access.writes} - reach_further)
        self._needs: dict[str | None, Needs] = {}

    @property
    def needs(self) -> Needs:
        """What the loss of the phase in hand has proved unable to do without."""
        return self._needs.get(self._current.phase, Needs())

    @needs.setter
    def needs(self, needs: Needs) -> None:
        self._needs[self._current.phase] = needs

    @contextmanager
    def traceless(self, seed: int | None = None, shaped: bool = True, sped_up: bool = False) -> Iterator[Mark]:
        """As `leaving_no_trace`, and the State is put back too. With `shaped`, the shapers run and are put back."""
        saved, current = self._saved, self._current
        shapers = self._shapers if shaped else []

        def others() -> list[Copy]:
            plugins = plugin_copies([saved.algorithms[name] for name in shapers], saved, self._logger)
            return [Fields(current, "batch", "outputs", "loss", "samples"), *plugins]

        with (
            self._plugins.without_callbacks(only=shapers),
            leaving_no_trace(saved.models, self.parallel, seed, others, sped_up) as mark,
            torch.set_grad_enabled(self.needs.gradients),
        ):
            yield mark

    def run(
        self, objective: Objective, batch: Any, halves: ForwardAndLoss, precision: Precision | None = None
    ) -> tuple[Any, Any, Any]:
        """The outputs, the loss, and the batch as the algorithms have left it."""
        current, on = self._current, self._plugins.on
        current.batch, current.outputs, current.loss = batch, None, None
        on.before_forward()
        between = partial(show_outputs, current, on)
        return *objective(current.batch, precision or self._saved.precision, halves, between), current.batch

    def loss(self, objective: Objective, batch: Any) -> tuple[Any, Watch]:
        """The loss of a copy of `batch`, and what was seen as it was taken."""
        with watching(watch := Watch(batch := own_copy(batch))):
            return self.run(objective, batch, objective)[1], watch

    def on_each(self, batches: Sequence[Any], work: Callable[[Any], T], idle: Callable[[Any], object]) -> list[T]:
        """`work` on each batch. Where passes hold collectives, a process with fewer makes that up with `idle`."""
        fillers = self.fillers(batches)
        results = list(map(work, batches))
        for batch in fillers:
            idle(batch)
        return results

    def fillers(self, batches: Sequence[Any]) -> list[Any]:
        """The batches to run after these, so that all processes make equally many passes where they must."""
        if not self.parallel.lockstep:
            return []
        counts, lacking = self.parallel.channel.exchange([len(batches), self._filler.batch is None])
        if any(counts):
            self._filler.borrow(batches[0] if batches else None, counts, lacking)
        return [batches[-1] if batches else self._filler.batch] * (int(max(counts)) - len(batches))
