"""What an algorithm can declare: `Access`, the keys that name the State's parts, and when each exists."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

from stretto.errors import ConfigError
from stretto.events import IN_MICROBATCH, Event, between


@dataclass(frozen=True, init=False, repr=False)
class Access:
    """Declares what an algorithm reads and writes at one event.

    The Trainer lets the algorithm use only what it declares, and works out the order of the algorithms from their
    declarations.

    A key names a part of the `State`, such as `"inputs"`, `"gradients"` or `"parameters"`. A fact is a statement about
    a key, written `"key:word"`, such as `"parameters:sparse"`.

    Args:
        reads: The keys that the algorithm reads.
        writes: The keys that it changes. It may read these too.
        requires: The facts that must be true when it is called.
        establishes: The facts that it makes true.
        preserves: The facts that stay true through its writes. Any other fact about a key that it writes is taken to be
            no longer true.
    """

    reads: frozenset[str]
    writes: frozenset[str]
    requires: frozenset[str]
    establishes: frozenset[str]
    preserves: frozenset[str]

    def __init__(
        self,
        reads: Iterable[str] = (),
        writes: Iterable[str] = (),
        requires: Iterable[str] = (),
        establishes: Iterable[str] = (),
        preserves: Iterable[str] = (),
    ) -> None:
        for field, given in zip(fields(self), (reads, writes, requires, establishes, preserves), strict=True):
            if isinstance(given, str):
                raise ConfigError(f'Access takes sets, not a bare string. Write {field.name}={{"{given}"}}.')
            names = frozenset(given)
            if not all(isinstance(name, str) for name in names):
                raise ConfigError(f'Access({field.name}=...) takes strings such as "parameters", but got {given!r}.')
            object.__setattr__(self, field.name, names)

    def __repr__(self) -> str:
        parts = ((field.name, sorted(getattr(self, field.name))) for field in fields(self))
        return "Access({})".format(", ".join(f"{name}={{{str(items)[1:-1]}}}" for name, items in parts if items))


BATCH_KEYS = frozenset({"batch", "inputs", "targets"})
MODEL_KEYS = frozenset({"parameters", "buffers", "gradients", "trainable", "architecture", "companions"})

_ALWAYS = tuple(Event)
_OUTSIDE_PASSES = tuple(event for event in Event if event not in (*IN_MICROBATCH, Event.BEFORE_STEP))


def _from(first: Event, last_write: Event) -> tuple[tuple[Event, ...], tuple[Event, ...]]:
    return (*between(first, Event.BATCH_END), Event.EVAL_BATCH_END), between(first, last_write)


_EVENTS: dict[str, tuple[tuple[Event, ...], tuple[Event, ...]]] = {
    **dict.fromkeys(sorted(BATCH_KEYS), _from(Event.AFTER_DATALOADER, Event.AFTER_BACKWARD)),
    "outputs": _from(Event.AFTER_FORWARD, Event.AFTER_BACKWARD),
    "loss": _from(Event.AFTER_LOSS, Event.BEFORE_BACKWARD),
    "gradients": ((Event.BEFORE_STEP,), (Event.BEFORE_STEP,)),
    "step": ((Event.BEFORE_STEP,), (Event.BEFORE_STEP,)),
    "architecture": ((Event.INIT,), (Event.INIT,)),
    **dict.fromkeys(("parameters", "buffers", "trainable", "optimizer.state", "companions"), (_ALWAYS, _ALWAYS)),
    **dict.fromkeys(("augmentation", "train_batch_size", "eval_batch_size", "max_duration"), (_ALWAYS, _ALWAYS)),
    **dict.fromkeys(("grad_accum", "precision"), (_ALWAYS, _OUTSIDE_PASSES)),
}
KEYS = tuple(_EVENTS)


def is_hyperparameter(key: str) -> bool:
    return key.startswith("optimizer.") and key != "optimizer.state" and key.removeprefix("optimizer.").isidentifier()


def events_of(key: str, writing: bool) -> tuple[Event, ...]:
    """When `key` can be read, or written. Empty for an unknown key."""
    return _ALWAYS if is_hyperparameter(key) else _EVENTS.get(key, ((), ()))[writing]


def covered(keys: Iterable[str], writing: bool = False) -> frozenset[str]:
    """`keys` with what they include: a batch holds inputs and targets, and new layers bring new tensors."""
    keys = frozenset(keys)
    if "batch" in keys:
        keys |= BATCH_KEYS
    if writing and "architecture" in keys:
        keys |= {"parameters", "buffers", "trainable", "optimizer.state"}
    return keys


def key_of(fact: str) -> str:
    return fact.partition(":")[0]


def touches(writes: Iterable[str], fact: str) -> bool:
    """Whether writing these keys can make `fact` false."""
    return not covered(writes, writing=True).isdisjoint(covered({key_of(fact)}))
