"""Passes through the model that leave no trace: to learn about the loss, to count, to check, or to look ahead."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stretto.access import BATCH_KEYS
from stretto.data.batch import own_copy
from stretto.events import Event, between
from stretto.models import Models
from stretto.modules import attributes_restored
from stretto.objective.objective import ForwardAndLoss, Objective
from stretto.objective.watching import Watch, watching
from stretto.optim.buffers import buffers_untouched
from stretto.parallel import Precision, Strategy
from stretto.plugins.dispatch import Dispatcher
from stretto.seeding import GlobalGenerators
from stretto.state import Current, Logger, Plugin, RunState
from stretto.step.batches import Filler
from stretto.step.inputs import show_outputs

T = TypeVar("T")

_UP_TO_THE_LOSS = between(Event.BEFORE_FORWARD, Event.BEFORE_LOSS)


def plugin_mark(plugins: Sequence[Plugin], saved: RunState, logger: Logger) -> Callable[[], None]:
    """Returns what puts back these plug-ins' state and random streams, and forgets what is logged from now on."""
    states = copy.deepcopy([plugin.state_dict() for plugin in plugins])
    streams = saved.streams.state_dict(own=True) | saved.streams.state_dict(own=False)
    rewind_log = logger._mark()

    def rewind() -> None:
        saved.streams.load_state_dict(streams)
        for plugin, state in zip(plugins, states, strict=True):
            plugin.load_state_dict(copy.deepcopy(state))
        rewind_log()

    return rewind


@contextmanager
def leaving_no_trace(models: Models, parallel: Strategy, seed: int | None = None) -> Iterator[None]:
    """Afterwards buffers, modules' attributes and modes, and every generator are as they were.

    Without a `seed` the passes inside draw what the next real ones will.
    """
    generators = GlobalGenerators(parallel.device)
    with ExitStack() as held:
        held.callback(generators.restore, generators.capture())
        if seed is not None:
            generators.seed(seed)
        held.enter_context(attributes_restored(models.values()))
        held.enter_context(buffers_untouched(models))
        held.callback(parallel.release)
        held.callback((own := _OwnGenerators()).rewind)
        held.enter_context(own)
        yield


class Needs(NamedTuple):
    """A model may take gradients of its own, as for a penalty or a PDE, and its loss may rely on algorithms' writes."""

    gradients: bool = False
    algorithms: bool = False


class Trials:
    """Runs the model without gradients. Of the plug-ins, only those that just shape data or outputs can join."""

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
    def traceless(self, seed: int | None = None, shaped: bool = True) -> Iterator[None]:
        """As `leaving_no_trace`, and the State and the algorithms that took part are put back too."""
        saved, current = self._saved, self._current
        with ExitStack() as held:
            for name in ("batch", "outputs", "loss"):
                held.callback(setattr, current, name, getattr(current, name))
            shapers = self._shapers if shaped else []
            held.callback(plugin_mark([saved.algorithms[name] for name in shapers], saved, self._logger))
            held.enter_context(self._plugins.without_callbacks(only=shapers))
            held.enter_context(leaving_no_trace(saved.models, self.parallel, seed))
            held.enter_context(torch.set_grad_enabled(self.needs.gradients))
            yield

    def run(
        self, objective: Objective, batch: Any, halves: ForwardAndLoss, precision: Precision | None = None
    ) -> tuple[Any, Any, Any]:
        """The outputs, the loss, and the batch as the algorithms have left it."""
        current, on = self._current, self._plugins.on
        current.batch, current.outputs, current.loss = batch, None, None
        on.before_forward()
        between = partial(show_outputs, current, on)
        return *objective(current.batch, precision or self._saved.precision, halves, between), current.batch

    def loss(self, objective: Objective, batch: Any, precision: Precision | None = None) -> tuple[Any, Watch]:
        """The loss of a copy of `batch`, and what was seen as it was taken."""
        with watching(watch := Watch(batch := own_copy(batch))):
            return self.run(objective, batch, objective, precision)[1], watch

    def on_each(self, batches: Sequence[Any], work: Callable[[Any], T], idle: Callable[[Any], object]) -> list[T]:
        """`work` on each batch. Where passes hold collectives, a process with fewer makes that up with `idle`."""
        fillers = 0
        if self.parallel.lockstep:
            counts, lacking = self.parallel.channel.exchange([len(batches), self._filler.batch is None])
            if any(counts):
                self._filler.borrow(batches[0] if batches else None, counts, lacking)
            fillers = int(max(counts)) - len(batches)
        results = list(map(work, batches))
        for _ in range(fillers):
            idle(batches[-1] if batches else self._filler.batch)
        return results


class _OwnGenerators(TorchFunctionMode):
    """Notes the state of each generator that a function is handed, before its first draw."""

    def __init__(self) -> None:
        super().__init__()
        self._states: dict[torch.Generator, Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if kwargs and (generator := kwargs.get("generator")) is not None and generator not in self._states:
            self._states[generator] = generator.get_state()
        return func(*args, **kwargs or {})

    def rewind(self) -> None:
        for generator, state in self._states.items():
            generator.set_state(state)
