"""The State as one plug-in sees it at one event.

A view is a subclass in which each forbidden attribute is replaced by one that raises, so an allowed one costs exactly
what it costs on the State itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from stretto.access import MODEL_KEYS, Access, covered, events_of
from stretto.errors import ConflictError, StateAccessError
from stretto.events import REACHED_UNEQUALLY, Event
from stretto.parallel import Strategy
from stretto.state import State

# For each attribute, the key to name when it is refused. Time and settings can always be read.
_READ_KEYS = {
    **dict.fromkeys(("batch", "batch_pair", "batch_dict"), "batch"),
    **{key: key for key in ("inputs", "targets", "outputs", "loss", "augmentation", "companions")},
    **dict.fromkeys(("model", "compute_loss", "compute_sample_losses"), "parameters"),
    **dict.fromkeys(("optimizers", "schedulers"), "optimizer.lr"),
    **dict.fromkeys(("gradient_norm", "raw_gradient_norm"), "gradients"),
}
_ASSIGNED_KEYS = {
    **{key: key for key in ("batch", "inputs", "targets", "outputs", "loss", "augmentation", "precision")},
    **{key: key for key in ("train_batch_size", "eval_batch_size", "grad_accum", "max_duration")},
    "max_epochs": "max_duration",
}
_WRITING_METHODS = {"scale_gradients": "gradients", "recompute_gradients": "gradients", "discard_step": "step"}
_PASSES = ("compute_loss", "compute_sample_losses")


class UndeclaredAccessError(StateAccessError):
    """A plug-in touched what it had not declared.

    Attributes:
        remedy: The plug-in's name, the event and the access to add there, if adding it is all that is needed.
    """

    remedy: tuple[str, Event, Access] | None = None


def make_view(
    state: State, parallel: Strategy, name: str, event: Event, access: Access | None, stream: str | None
) -> State:
    """The view for an algorithm with `access`, or for a callback (None), which reads everything and writes nothing."""
    rng = None if stream is None else state._saved.streams.generator(stream, event)
    writable = covered(access.writes, writing=True) if access else frozenset()
    members: dict[str, Any] = {} if rng is None else {"rng": property(lambda _: rng)}

    def refusal(attribute: str, key: str, writing: bool) -> Callable[..., NoReturn]:
        def refuse(*_: object) -> NoReturn:
            deed = f"{'changed' if writing else 'read'} state.{attribute}"
            raise undeclared(name, event, deed, key, writing, is_callback=access is None)

        return refuse

    for attribute in _PASSES if event in REACHED_UNEQUALLY else ():
        members[attribute] = _unless_in_lockstep(getattr(State, attribute), parallel, name, event)
    for attribute, key in _WRITING_METHODS.items():
        if key not in writable:
            members[attribute] = refusal(attribute, key, writing=True)
    if access is not None and "gradients" in writable and not can_recompute_gradients(access):
        members["recompute_gradients"] = refusal("batch, through recompute_gradients,", "batch", writing=False)
    if access is None and stream is not None:
        members["outputs"] = property(partial(_whole_outputs, name))
    if access is not None:
        readable = _readable(covered(access.reads) | writable)
        for attribute, key in _READ_KEYS.items():
            if key not in readable:
                members[attribute] = property(refusal(attribute, key, writing=False))
    for attribute, key in _ASSIGNED_KEYS.items():
        if key not in writable:
            getter = members.get(attribute, getattr(State, attribute)).fget
            members[attribute] = property(getter, refusal(attribute, key, writing=True))
    return extended(state, members)


def read_only_view(state: State, parallel: Strategy, reader: str) -> State:
    """For an objective or an evaluator. Their draws are the run's, so they have no random stream of their own."""
    watcher = make_view(state, parallel, reader, Event.BEFORE_FORWARD, None, None)

    def refuse(*_: object) -> NoReturn:
        raise StateAccessError(f"{reader}'s state is read-only. Make the change in an Algorithm.")

    return extended(watcher, {"__setattr__": refuse})


def extended(state: State, members: dict[str, Any]) -> State:
    """The same run, through a subclass that has these `members`."""
    kind = type("StateView", (type(state),), {"__slots__": (), **members})
    view: State = kind(state._saved, state._current, state._context)
    return view


def _whole_outputs(name: str, state: State) -> Any:
    """A callback whose code names `outputs` turns the speed-ups off. This one got at them in some other way."""
    if state._current.are_outputs_partial and state._current.outputs is not None:
        raise StateAccessError(
            f"{name} read state.outputs, of which speed-ups had left out what the loss doesn't need.\n"
            "Pass speedups=False to the Trainer."
        )
    return State.outputs.fget(state)  # type: ignore[attr-defined]


def _unless_in_lockstep(method: Callable[..., Any], parallel: Strategy, name: str, event: Event) -> Callable[..., Any]:
    def guarded(state: State, batch: Any) -> Any:
        if parallel.sharded if event is Event.EVAL_BATCH_END else parallel.lockstep:
            raise ConflictError(
                f"{name} ran the model at {event.name}, which processes reach unequally often, but FSDP and "
                "SyncBatchNorm need all of them in every pass.\nMove the pass to Event.BATCH_END, on every process."
            )
        return method(state, batch)

    return guarded


def can_recompute_gradients(access: Access) -> bool:
    """Only for such an algorithm does the loop keep what it takes to run a batch again."""
    return "gradients" in access.writes and "batch" in access.reads


def undeclared(name: str, event: Event, deed: str, key: str, writing: bool, is_callback: bool) -> StateAccessError:
    """The error for a plug-in that did `deed` without declaring `key`."""
    events, found = events_of(key, writing), f"{name} {deed} at {event.name}"
    if not events:
        return UndeclaredAccessError(f"{found}, which no plug-in may do.")
    at = event if event in events else events[0]
    line = f'Event.{at.name}: Access({"writes" if writing else "reads"}={{"{key}"}})'
    if is_callback:
        return UndeclaredAccessError(
            f"{found}, but a Callback only watches.\nMake it an Algorithm with access = {{{line}}}"
        )
    if at is not event:
        return UndeclaredAccessError(f"{found}, where that can't be done.\nMove it to {line}")
    error = UndeclaredAccessError(f"{found} without declaring it.\nAdd to its access: {line}")
    error.remedy = name, event, Access(writes={key}) if writing else Access(reads={key})
    return error


def _readable(keys: frozenset[str]) -> frozenset[str]:
    """Any key about the model opens the model, and any about the optimizers opens those."""
    if keys & MODEL_KEYS - {"companions"}:
        keys |= {"parameters"}
    if any(key.startswith("optimizer.") for key in keys):
        keys |= {"optimizer.lr"}
    return keys
