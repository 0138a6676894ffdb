"""Saves what a run has changed in its modules and plug-ins, outside their `state_dict`. The rest is the script's.

Each entry is a route with a tagged value: see "Changed attributes" in docs/reference/checkpoint-format.md.
"""

import inspect
import random
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stretto.checkpoint.optimizer_state import Portable
from stretto.core.copies import GENERATORS
from stretto.core.holdings import Holdings, Route, can_overwrite, digest, function_name, is_iterator, tensor_bytes
from stretto.core.seeding import generator_state, set_generator_state
from stretto.errors import CheckpointError
from stretto.redaction import redact
from stretto.torch_private.modules import FORWARD_HOOKS, own_buffers, own_parameters

Entry = tuple[Any, ...]

REMOVED: Entry = ("removed",)
_CLOCKS = (time.time, time.monotonic, time.perf_counter)
_MOST_BYTES_KEPT = 2**16
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class Owner(NamedTuple):
    """A module or a plug-in whose attributes are watched.

    Attributes:
        role: An observer can't change the result, so nothing of it is refused. One that has said in a `state_dict`
            what it needs is watched only for its generators.
    """

    value: Any
    role: Literal["trains", "observes", "has state_dict"] = "trains"


class _Built(NamedTuple):
    """A value as the script built it. `digest` is None for one that can't be stored, and `entry` for a large one."""

    kind: type
    digest: str | None
    entry: Entry | None
    reference: Callable[[], Any]
    entered: bool
    length: int | None
    function: str | None


class Changes:
    """Compares what some owners hold with what they held when this object was made.

    Args:
        survey: Gives the owners by name, and the means to walk them, as they are at the time of the call.
        keeps_all: Whether to copy even large tensors, so that `reset` can put them back.
    """

    def __init__(
        self, survey: Callable[[], tuple[Mapping[str, Owner], Holdings]], device: torch.device, keeps_all: bool = False
    ) -> None:
        self._survey, self._portable, self._keeps_all = survey, Portable({}, device), keeps_all
        self._began = [clock() for clock in _CLOCKS]
        self._built: dict[Route, _Built] = {}
        self._objects: dict[Route, tuple[Callable[[], Any], str | None]] = {}  # Each with a digest of its contents.
        self._replaced_often: set[Route] = set()  # Objects that are made anew again and again, such as outputs.
        self._of_steps: set[Route] = set()  # Objects that a step made, and that can't be stored.
        self._made_at_start: dict[Route, _Built | None] = {}  # With what was there before.
        self._loaded: set[Route] = set()
        self._flags_of_start: set[Route] = set()  # Booleans that were set along with `_made_at_start`.
        self._has_begun = False
        self._waiting: dict[Route, Entry] = {}  # Loaded entries whose holder has yet to be made.
        self._look()
        for route, value, entered in self._holdings.walk(self._roots):
            self._note(route, value, entered)

    def begin_steps(self) -> None:
        """Watch the objects that the script or FIT_START has made since, as it will again, and load their state."""
        self._look()
        made: set[Route] = set()
        for route, value, entered in self._holdings.walk(self._roots, lambda route, _: route not in self._of_steps):
            built = self._built.get(route)
            is_new = built is None or built.kind is not type(value) or built.function != function_name(value)
            is_made = is_new and route not in self._of_steps and not self._is_storable(route, value)
            if (is_made and not self._holdings.is_elsewhere(value)) or route[:-1] in made:
                made.add(route)
                self._made_at_start.setdefault(route, built)
                if self._owners[route[0]].role != "observes":
                    self._note(route, value, entered)
        if made and not self._has_begun:
            makers = {route[0] for route in made}
            flags = {route for route, entry in self._changed().items() if isinstance(entry[-1], bool)}
            self._flags_of_start |= {route for route in flags - self._loaded if route[0] in makers}
        waiting, self._waiting, self._has_begun = self._waiting, {}, True
        self.load(waiting)
        self._waiting = {}

    def check(self) -> set[str]:
        """Raise if a resume would lose some state. Returns the owners that have set up something that isn't stored."""
        found = [(route, value) for route, value, entered in self._walk() if not entered]
        made = [
            route for route, value in found if not self._is_storable(route, value) and self._is_set_up(route, value)
        ]
        return self._setting_up(made)

    def _setting_up(self, made: Iterable[Route]) -> set[str]:
        """The owners that made these objects, and the observers that made any at the start, such as a file."""
        observing = (route for route in self._made_at_start if self._owners[route[0]].role == "observes")
        return {route[0] for route in (*made, *observing)}

    def capture(self) -> dict[Route, Entry]:
        """An entry for each value that has changed, unless it describes this process and not the run."""
        set_up, entries = self.check(), self._changed()
        kept = {route: entry for route, entry in entries.items() if not self._is_of_process(route, entry, set_up)}
        return self._waiting | kept

    def _changed(self) -> dict[Route, Entry]:
        found = list(self._walk())
        holders = {route: value for route, value, entered in found if entered}
        present = {route for route, _, _ in found}
        entries = {
            route: REMOVED
            for route, built in self._built.items()
            if built.digest is not None and route not in present and route[:-1] in holders
        }
        for route, value, entered in found:
            if entered or not self._is_watched(route, value) or not self._is_storable(route, value):
                continue
            if route not in self._built or self._built[route].digest != digest(value):
                entries[route] = self._entry(route, value, holders[route[:-1]])
        return entries

    def load(self, entries: Mapping[Route, Entry], same_streams: bool = True) -> None:
        """Put the entries in place. Without `same_streams`, a generator is loaded only if it was built the same."""
        if not entries:
            return
        self._loaded.update(entries)
        holders = {route: value for route, value, entered in self._walk() if entered}
        for route, entry in entries.items():
            built = self._built.get(route)
            if route[:-1] not in holders:
                self._waiting[route] = _copied(entry)
            elif same_streams or entry[0] != "generator" or entry[1] == (built and built.digest):
                self._put(holders[route[:-1]], route, _copied(entry))

    def reset(self) -> None:
        """Go back to the values that the script built, as a new process would have them before it loads."""
        self._waiting, entries, changed = {}, {}, self._changed()
        set_up = self._setting_up(self._of_steps - self._replaced_often)
        for route, entry in changed.items():
            original = self._built[route].entry if route in self._built else REMOVED
            if original is not None and not self._is_of_process(route, entry, set_up):
                entries[route] = original
        self.load(entries)
        for route, built in self._made_at_start.items():
            self._built.pop(route, None)
            self._built |= {} if built is None else {route: built}
        self._objects, self._made_at_start, self._has_begun = {}, {}, False

    def route_to(self, wanted: object) -> Route | None:
        """Where an owner has held this object since it was built."""
        return next((route for route, built in self._built.items() if built.reference() is wanted), None)

    def built_at(self, route: Route) -> Any:
        return self._built[route].reference() if route in self._built else None

    def _look(self) -> None:
        self._owners, self._holdings = self._survey()
        self._roots = [(name, owner.value) for name, owner in self._owners.items()]

    def _walk(self) -> Iterator[tuple[Route, Any, bool]]:
        """Walk the owners' attributes, entering only the objects that a new process would have too."""

        def enters(route: Route, value: Any) -> bool:
            built = self._built.get(route)
            is_same_kind = built is not None and (len(route) == 1 or built.kind is type(value))
            return built is not None and is_same_kind and built.entered and built.length == _length(value)

        self._look()
        return (found for found in self._holdings.walk(self._roots, enters) if found[2] or len(found[0]) > 1)

    def _note(self, route: Route, value: Any, entered: bool) -> None:
        built = _Built(type(value), None, None, _reference(value), entered, _length(value), function_name(value))
        self._built[route] = built
        if not entered and self._is_watched(route, value) and self._is_storable(route, value):
            self._built[route] = built = built._replace(digest=digest(value))
            if self._keeps_all or tensor_bytes(value) <= _MOST_BYTES_KEPT:
                self._built[route] = built._replace(entry=_copied(self._entry(route, value, None)))

    def _is_storable(self, route: Route, value: Any) -> bool:
        if type(value) in GENERATORS or self._holdings.is_data(value):
            return True
        if (built := self._built.get(route)) is None or built.kind is not type(value):
            return False
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return self._holdings.is_data(tuple(value))
        return isinstance(value, Enum) or (isinstance(value, Optimizer) and not self._holdings.is_elsewhere(value))

    def _entry(self, route: Route, value: Any, holder: Any) -> Entry:
        built = self._built.get(route)
        if type(value) in GENERATORS:
            return "generator", built and built.digest, _generator_kind(value), generator_state(value)
        if isinstance(value, Enum):
            return "choice", value.name
        if isinstance(value, Optimizer):
            return "optimizer", value.state_dict()
        is_named = isinstance(value, tuple) and hasattr(value, "_make")
        packed = self._portable.packed(tuple(value) if is_named else value)
        if is_named:
            return "fields", packed
        if built is not None and built.reference() is value:
            return "contents", packed
        return "buffer" if isinstance(holder, nn.Module) and route[-1] in own_buffers(holder) else "value", packed

    def _put(self, holder: Any, route: Route, entry: Entry) -> None:
        tag, key, value = entry[0], route[-1], entry[-1]
        live: Any = (holder if isinstance(holder, dict) else self._holdings.items(holder)).get(key)
        is_module = isinstance(holder, nn.Module)
        if tag == "optimizer":
            if isinstance(live, Optimizer):
                live.load_state_dict(value)
            return
        if tag == "generator":
            value = _generator_at(value, live, entry[2])
        elif tag == "choice":
            value = type(live)[value] if isinstance(live, Enum) else live
        elif tag == "fields":
            value = live._make(self._portable.unpacked(value)) if hasattr(live, "_make") else live
        elif tag != "removed":
            value = self._portable.unpacked(value)
            is_original = tag == "contents" and self.built_at(route) is live
            if (is_original or (is_module and key in own_parameters(holder))) and _refilled(live, value):
                return
        if is_module and tag == "buffer" and key not in own_buffers(holder):
            vars(holder).pop(key, None)
            holder.register_buffer(key, value, persistent=False)
        elif not isinstance(holder, tuple):
            is_buffer = is_module and key in own_buffers(holder)
            table = holder if isinstance(holder, dict | list) else own_buffers(holder) if is_buffer else vars(holder)
            if tag != "removed":
                table[key] = value
            elif isinstance(table, dict):
                table.pop(key, None)

    def _is_watched(self, route: Route, value: Any) -> bool:
        return self._owners[route[0]].role != "has state_dict" or type(value) in GENERATORS

    def _is_set_up(self, route: Route, value: Any) -> bool:
        """Whether a step has made this object, which can't be stored, to last. It raises if the object carries state.

        One that is made anew by every pass is a record of that pass, such as its outputs.
        """
        built, owner = self._built.get(route), self._owners[route[0]]
        is_new = built is None or built.reference() is not value
        if isinstance(value, list):  # One of handles, or of records.
            return built is not None and built.digest is not None
        if self._holdings.is_elsewhere(value) or not (is_new or is_iterator(value) or isinstance(value, Tensor)):
            return False
        refuses = self._has_begun and owner.role == "trains" and not _has_extra_state(owner.value)
        if self._has_begun and is_new:
            self._of_steps.add(route)
        progress = self._holdings.progress(value) if refuses else None
        reference, before = self._objects.get(route, (None, None))
        self._objects[route] = _reference(value), progress
        if reference is not None and reference() is not value:
            self._replaced_often.add(route)
        elif refuses and before not in (None, progress):
            raise _lost(route, owner, f"changes the {type(value).__name__}")
        if refuses and built and built.function and function_name(value) not in (built.function, None):
            raise _lost(route, owner, "has replaced the function")
        return is_new and route not in self._replaced_often

    def _is_of_process(self, route: Route, entry: Entry, set_up: set[str]) -> bool:
        """Whether it is a secret, a reading of a clock, or a flag for what a new process has to set up again."""
        owner, value = self._owners[route[0]], entry[-1]
        if isinstance(value, bool):
            has_set_up = route in self._flags_of_start or route[0] in set_up or _has_own_hooks(owner.value)
            return len(route) == 2 and has_set_up
        if type(value) is float and owner.role == "observes":
            return any(began <= value <= clock() for began, clock in zip(self._began, _CLOCKS, strict=True))
        return len(entry) == 2 and _has_secret(value, route[-1])


def _has_secret(value: Any, name: object) -> bool:
    if isinstance(value, dict):
        return any(_has_secret(item, key) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(_has_secret(item, name) for item in value if isinstance(item, str | dict | list | tuple))
    return isinstance(value, str) and redact(value, name) != value


def _has_extra_state(owner: Any) -> bool:
    return isinstance(owner, nn.Module) and type(owner).get_extra_state is not nn.Module.get_extra_state


def _lost(route: Route, owner: Owner, what: str) -> CheckpointError:
    kind = type(owner.value).__name__
    fix = "get_extra_state and set_extra_state" if isinstance(owner.value, nn.Module) else "state_dict"
    return CheckpointError(
        f"The run {what} at {'/'.join(map(str, route))} (in a {kind}), which can't be stored: nothing is ever pickled. "
        f"Keep that state in numbers, tensors or generators, or in an object that __init__ makes, or define {fix}. "
        "Without a run_dir nothing is saved, and it can stay."
    )


def _has_own_hooks(owner: Any) -> bool:
    """Whether the module's own code has hooked it or a module below it."""
    modules = owner.modules() if isinstance(owner, nn.Module) else ()
    hooks = (hook for module in modules for table in FORWARD_HOOKS for hook in vars(module).get(table, {}).values())
    prefix = f"{type(owner).__qualname__}."
    return any(inspect.isroutine(hook) and getattr(hook, "__qualname__", "").startswith(prefix) for hook in hooks)


def _length(value: Any) -> int | None:
    return len(value) if type(value) in (list, tuple) else None


def _reference(value: Any) -> Callable[[], Any]:
    """Weak if it can be, so that watching a tensor doesn't keep its memory."""
    with suppress(TypeError):
        return weakref.ref(value)
    return lambda: value


def _copied(value: Any) -> Any:
    """A copy that shares no memory with `value`, which may be a mapped file's."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else deepcopy(value)


def _refilled(live: Any, value: Any) -> bool:
    """Put `value` into `live`, since others may refer to it. Returns whether that could be done."""
    if can_overwrite(live, value):
        live.detach().copy_(value)
    elif type(live) is not type(value):
        return False
    elif isinstance(live, np.ndarray) and live.shape == value.shape and live.flags.writeable:
        live[...] = value
    elif hasattr(live, "clear"):
        live.clear()
        (live.extend if hasattr(live, "extend") else live.update)(value)
    else:
        return False
    return True


def _generator_kind(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return generator.device.type
    return type(getattr(generator, "bit_generator", generator)).__name__


def _generator_at(state: Any, live: Any, kind: str) -> Any:
    """The `live` generator in this state, or a new one if the run had made it."""
    if type(live) not in GENERATORS:
        if kind in _BIT_GENERATORS:
            live = np.random.Generator(getattr(np.random, kind)())
        elif kind in ("Random", "RandomState"):
            live = random.Random() if kind == "Random" else np.random.RandomState()
        else:
            live = torch.Generator(kind)
    if _generator_kind(live) == kind:  # The state of one kind of device means nothing to another.
        set_generator_state(live, state)
    return live
