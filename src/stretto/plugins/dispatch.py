"""Calls the plug-ins of each event, from a table that is built once."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import MappingProxyType, NoneType
from typing import Any

from stretto.access import Access, covered
from stretto.data import Feed
from stretto.errors import ConfigError, raised_by
from stretto.events import REACHED_UNEQUALLY, Event
from stretto.parallel import Strategy
from stretto.plugins.audit import changed, fingerprints
from stretto.plugins.eval_weights import EvalWeights
from stretto.plugins.isolation import Isolation
from stretto.plugins.listing import PluginList
from stretto.plugins.plan import Plan
from stretto.plugins.views import make_view, undeclared
from stretto.state import Algorithm, Callback, Current, Logger, Plugin, State
from stretto.waiting import waits_for

_AUDITED_CALLS = {"first": 3, "strict": math.inf, "off": 0}


class _Handler:
    """One method of one plug-in at one event. `call` is audited at first, and then is plain."""

    __slots__ = ("_access", "_event", "_method", "_state", "audits_left", "call", "plugin")

    def __init__(
        self,
        plugin: Plugin,
        method: Callable[[], Any],
        state: State,
        event: Event,
        access: Access | None,
        audits: float,
    ) -> None:
        self.plugin, self._method, self._state, self._event = plugin, method, state, event
        self._access, self.audits_left = access, audits
        self.call = self._audited if audits else self._plain

    @waits_for("the plug-in {0.plugin.name}, in {0._event.name}")
    def _plain(self) -> Any:
        return self._method()

    def _audited(self) -> Any:
        state, event, access = self._state, self._event, self._access
        allowed = covered(access.writes, writing=True) if access else ()
        before = fingerprints(state, event, allowed)
        result = self._plain()
        for key in changed(before, fingerprints(state, event, allowed)):
            what = "requires_grad or a module's train mode ('trainable')" if key == "trainable" else repr(key)
            raise undeclared(self.plugin.name, event, f"changed {what} in place", key, True, is_callback=access is None)
        self.audits_left -= 1
        if not self.audits_left:
            self.call = self._plain
        return result


class StepEvents:
    """A function that fires each event of a step. For an event that no plug-in handles, no Python runs."""

    def __init__(self, fire: Callable[[Event], None], handled: Container[Event]) -> None:
        def trigger(event: Event) -> Callable[[], object]:
            return partial(fire, event) if event in handled else NoneType

        self.batch_start, self.batch_end = trigger(Event.BATCH_START), trigger(Event.BATCH_END)
        self.after_dataloader = trigger(Event.AFTER_DATALOADER)
        self.before_forward, self.after_forward = trigger(Event.BEFORE_FORWARD), trigger(Event.AFTER_FORWARD)
        self.before_loss, self.after_loss = trigger(Event.BEFORE_LOSS), trigger(Event.AFTER_LOSS)
        self.before_backward, self.after_backward = trigger(Event.BEFORE_BACKWARD), trigger(Event.AFTER_BACKWARD)
        self.before_step, self.after_step = trigger(Event.BEFORE_STEP), trigger(Event.AFTER_STEP)


class Dispatcher:
    """Runs each event's algorithms in the planned order, and then its callbacks.

    Attributes:
        on: Fires the events of a step, as `fire` does.
        last_buffer_writer: On several processes, the last algorithm to write buffers after an update, if any does.
        failed: The plug-in that last raised an exception.
        watching: A new object for each stay in an event's callbacks, during which the weights don't change; else None.
    """

    def __init__(
        self, listed: PluginList, plan: Plan, state: State, parallel: Strategy, logger: Logger, audit: str
    ) -> None:
        if audit not in _AUDITED_CALLS:
            raise ConfigError(f'audit={audit!r} is unknown. Use "first", "strict" or "off".')
        self._state, self._parallel, self._logger, self._audits = state, parallel, logger, _AUDITED_CALLS[audit]
        self._isolation = Isolation(state._saved.models, state.device)
        self.plan = plan
        self.failed: Plugin | None = None
        self.watching: object = None
        self._repeating_at: Event | None = None
        self._watchers = {
            event: [key for key in sorted(listed.callbacks) if hasattr(listed.callbacks[key], event.value)]
            for event in Event
        }
        self._unlisted = {key for key, callback in listed.callbacks.items() if callback._is_part_of_a_command}
        self._table = {
            event: (
                [self._algorithm_entry(listed.algorithms[name], event) for name in plan.order(event)],
                [self._callback_entry(key, listed.callbacks[key], event) for key in self._watchers[event]],
            )
            for event in Event
            if plan.order(event) or self._watchers[event]
        }
        buffer_writers = [
            handler
            for event in (Event.AFTER_STEP, Event.BATCH_END)
            if parallel.channel.size > 1 and (writers := plan.writers(event, "buffers"))
            for _, handler, _ in self._table[event][0]
            if handler.plugin.name in writers
        ]
        self.last_buffer_writer = buffer_writers[-1] if buffer_writers else None
        self.on = StepEvents(self.fire, self._table)
        swappers = sorted(declaration.name for declaration in listed.declarations if declaration.has_eval_weights)
        self._eval_weights = [EvalWeights(listed.algorithms[name], state, parallel, self._audits) for name in swappers]
        callbacks = sorted(listed.callbacks.items())
        self._callbacks = [callback for _, callback in callbacks]
        self._line_readers = [
            (callback, self._callback_view(key, callback, Event.BATCH_END))
            for key, callback in callbacks
            if type(callback).metrics_line is not Callback.metrics_line
        ]

    def fire(self, event: Event) -> None:
        if event not in self._table:
            return
        algorithms, callbacks = self._table[event]
        handler = algorithms[0][1] if algorithms else callbacks[0]
        outer, self._logger._event = self._logger._event, event
        try:
            self.watching = None  # A callback may have called evaluate().
            for match, handler, follow_ups in algorithms:
                if match is None or match.call():
                    handler.call()
                    for follow_up in follow_ups:
                        follow_up()
                if handler is self.last_buffer_writer and (gate := self._state._current.gate) is not None:
                    gate.share_buffers()  # At once, so that a weight average after it is the same on all processes.
            if callbacks:
                with self._isolation.of(self._watchers[event]):
                    self.watching = object()
                    for handler in callbacks:
                        handler.call()
        except BaseException as error:  # Ctrl-C too can leave an algorithm's work half done.
            self.failed = handler.plugin
            error.add_note(f"Raised by {handler.plugin.name} at {event.name}.")
            raise
        finally:
            self.watching, self._logger._event = None, outer

    @contextmanager
    def without_callbacks(self, only: Container[str] | None = None) -> Iterator[None]:
        """For a pass that is repeated, which algorithms, or `only` those named, must shape again."""
        table = self._table
        self._table = {
            event: (kept, [])
            for event, (algorithms, _) in table.items()
            if (kept := [entry for entry in algorithms if only is None or entry[1].plugin.name in only])
        }
        try:
            yield
        finally:
            self._table = table

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """For the run's own passes, when the plug-in that is running has asked for them again."""
        outer, self._repeating_at = self._repeating_at, self._logger._event
        try:
            with self.without_callbacks():
                yield
        finally:
            self._repeating_at = outer

    def share_line(self, line: Mapping[str, Any]) -> None:
        for callback, view in self._line_readers:
            with self._isolation.of([callback.name]), raised_by(callback.name, "metrics_line"):
                callback.metrics_line(view, MappingProxyType(line))

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Close the callbacks however the block ends. If both fail, the first error is the one to report."""
        self._isolation.rewind.forget()
        try:
            yield
        except BaseException as error:
            try:
                self._close_all()
            except Exception as later:
                error.add_note(f"Then came {type(later).__name__}: {later}. {' '.join(later.__notes__)}")
            raise
        self._close_all()

    def _close_all(self) -> None:
        """Let every callback release what it holds, even if one of them fails."""
        with ExitStack() as closing:
            closing.callback(self._isolation.rewind.forget)
            closing.enter_context(self._isolation.randomness)
            for callback in self._callbacks:
                closing.callback(_close, callback)

    @property
    def has_eval_weights(self) -> bool:
        return bool(self._eval_weights)

    def eval_weights(self) -> AbstractContextManager[None]:
        """Inside it, the model holds the weights that are to be evaluated and exported."""
        return self._swapped_in([swapper for swapper in self._eval_weights if not swapper.is_outdated()])

    def leave_weights(self) -> None:
        """From now until `training`, the script may put other weights into the model."""
        for swapper in self._eval_weights:
            swapper.leave()

    @contextmanager
    def training(self) -> Iterator[None]:
        for swapper in self._eval_weights:
            swapper.take_back()
        try:
            yield
        finally:
            self.leave_weights()

    @contextmanager
    def _swapped_in(self, swappers: Sequence[EvalWeights]) -> Iterator[None]:
        with ExitStack() as held:
            for swapper in swappers:
                self.watching = None
                held.enter_context(swapper.swapped_in())
            yield

    def at(self, events: Iterable[Event]) -> list[Plugin]:
        """The plug-ins that are called at any of `events`."""
        tables = [self._table[event] for event in events if event in self._table]
        handlers = [
            handler for algorithms, callbacks in tables for handler in (*(a[1] for a in algorithms), *callbacks)
        ]
        return list({id(handler.plugin): handler.plugin for handler in handlers}.values())

    def is_idle(self) -> bool:
        """Whether no plug-in is running, except one that waits for the passes to be repeated."""
        return self._logger._event is self._repeating_at

    def audits_left(self, events: Iterable[Event]) -> float:
        """For how many more calls the audit will check some algorithm at one of `events`."""
        handlers = [entry[1] for event in events if event in self._table for entry in self._table[event][0]]
        return max((handler.audits_left for handler in handlers), default=0)

    def explain(self) -> str:
        shown = {event: [key for key in keys if key not in self._unlisted] for event, keys in self._watchers.items()}
        return self.plan.explain(shown)

    def _algorithm_entry(
        self, algorithm: Algorithm, event: Event
    ) -> tuple[_Handler | None, _Handler, list[Callable[[], None]]]:
        state, access = self._state, self.plan.handlers[event][algorithm.name]
        view = make_view(state, self._parallel, algorithm.name, event, access, algorithm.name)
        apply = self._then_released(partial(algorithm.apply, event, view, self._logger), event)
        match = None
        if getattr(algorithm.match, "__func__", None) is not Algorithm.match:
            match = _Handler(algorithm, partial(algorithm.match, event, view), state, event, access, self._audits)
        return (
            match,
            _Handler(algorithm, apply, state, event, access, self._audits),
            _follow_ups(state._current, state._saved.feed, access),
        )

    def _callback_entry(self, key: str, callback: Plugin, event: Event) -> _Handler:
        method = partial(getattr(callback, event.value), self._callback_view(key, callback, event), self._logger)
        return _Handler(callback, self._then_released(method, event), self._state, event, None, self._audits)

    def _then_released(self, method: Callable[[], Any], event: Event) -> Callable[[], Any]:
        """Under FSDP, a model that a plug-in has called is left gathered."""
        if not self._parallel.sharded or event in REACHED_UNEQUALLY:
            return method

        def call() -> None:
            method()
            self._parallel.release()

        return call

    def _callback_view(self, key: str, callback: Plugin, event: Event) -> State:
        return make_view(self._state, self._parallel, callback.name, event, None, f"callback {key}")


def _close(callback: Callback) -> None:
    with raised_by(callback.name, "close"):
        callback.close()


def _follow_ups(current: Current, feed: Feed | None, access: Access) -> list[Callable[[], None]]:
    """What brings the trainer's caches up to date after these writes."""
    steps: dict[str, Callable[[], None]] = {
        "gradients": lambda: None if current.gate is None else current.gate.gradients_changed(),
        "optimizer.state": lambda: None if current.gate is None else current.gate.optimizer_state_changed(),
        "augmentation": lambda: None if feed is None else feed.refresh(),
    }
    return [step for key, step in steps.items() if key in access.writes]
