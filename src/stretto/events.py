"""The moments of a run at which plug-ins are called."""

from enum import StrEnum, auto


class Event(StrEnum):
    """The points in a run at which plug-ins are called, in the order in which they happen.

    `INIT` fires while the Trainer is being built. The events from `BEFORE_FORWARD` to `AFTER_BACKWARD` fire for each
    microbatch. A `Callback` handles an event with the method of the same name in lower case, such as `batch_end`.
    """

    INIT = auto()
    FIT_START = auto()
    ITERATION_START = auto()
    EPOCH_START = auto()
    BATCH_START = auto()
    AFTER_DATALOADER = auto()
    BEFORE_FORWARD = auto()
    AFTER_FORWARD = auto()
    BEFORE_LOSS = auto()
    AFTER_LOSS = auto()
    BEFORE_BACKWARD = auto()
    AFTER_BACKWARD = auto()
    BEFORE_STEP = auto()
    AFTER_STEP = auto()
    BATCH_END = auto()
    EPOCH_END = auto()
    ITERATION_END = auto()
    EVAL_START = auto()
    EVAL_BATCH_END = auto()
    EVAL_END = auto()
    FIT_END = auto()


def between(first: Event, last: Event) -> tuple[Event, ...]:
    """The events from `first` to `last`, both included."""
    events = tuple(Event)
    return events[events.index(first) : events.index(last) + 1]


AFTER_INIT = between(Event.FIT_START, Event.FIT_END)
IN_MICROBATCH = between(Event.BEFORE_FORWARD, Event.AFTER_BACKWARD)
BETWEEN_FORWARD_AND_LOSS = between(Event.AFTER_FORWARD, Event.BEFORE_LOSS)
IN_EVALUATION = between(Event.EVAL_START, Event.EVAL_END)

ON_OWN_DATA = between(Event.AFTER_DATALOADER, Event.AFTER_BACKWARD)
"""Where a process works on its own share of a training batch."""

REACHED_UNEQUALLY = (*ON_OWN_DATA, Event.EVAL_BATCH_END)
"""Where a process with less data comes less often, so that nothing there may wait for the others."""
