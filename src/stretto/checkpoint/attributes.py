"""The state that optimizers and schedulers keep in attributes, and leave out of their `state_dict`.

It is found by watching: whatever is no longer as it was when the run was built is saved. The rest is the script's.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stretto.checkpoint.codec import encode
from stretto.checkpoint.optimizer_state import Portable
from stretto.core.holdings import DEEPEST, Route, is_helper
from stretto.core.seeding import GENERATOR_CLASSES, generator_state, set_generator_state
from stretto.errors import CheckpointError, listed
from stretto.torch_private.optimizers import is_torchs_attribute


def is_optimizer(value: object) -> bool:
    """Whether this object has an optimizer's methods, whatever it derives from."""
    needed = ("param_groups", "state", "step", "state_dict", "load_state_dict")
    return not isinstance(value, type) and all(hasattr(value, name) for name in needed)


class Attributes:
    """Saves and restores the attributes of one object, and of the helper objects inside it.

    Args:
        others: Objects that are saved in their own right.
    """

    def __init__(self, root: object, others: Sequence[object], portable: Portable) -> None:
        self._root, self._others = root, [other for other in others if other is not root]
        found = dict(self._walk())
        self._routes = set(found)
        self._as_built = {route: _fingerprint(value, portable) for route, value in found.items() if _is_data(value)}
        self._choices = {route: value for route, value in found.items() if isinstance(value, Enum)}
        self.inner_optimizers = [value for route, value in found.items() if route and is_optimizer(value)]

    def capture(self, portable: Portable) -> dict[Route, Any]:
        moved = {}
        for route, value in self._walk():
            if isinstance(value, Enum) and isinstance(self._choices.get(route), type(value)):
                if value is not self._choices[route]:
                    moved[route] = value.name
            elif _is_data(value):
                mark = _fingerprint(value, portable)
                if mark is None or mark != self._as_built.get(route):
                    moved[route] = portable.packed(value)
            elif isinstance(value, GENERATOR_CLASSES) and route in self._routes:
                moved[route] = generator_state(value)
            elif self._is_lost(route, value):
                raise CheckpointError(
                    f"{type(self._root).__name__} made a {type(value).__name__} at {'/'.join(map(str, route))} during "
                    "the run, which can't be stored: nothing is ever pickled. Make it in __init__, or keep plain "
                    "values and tensors there."
                )
        return moved

    def plain_values(self, portable: Portable) -> dict[Route, Any]:
        """Copy the attributes that `capture` leaves out while they are unchanged, so that `reset` can put them back."""
        kept = {route: value for route, value in self._walk() if self._as_built.get(route) is not None}
        names = {route: choice.name for route, choice in self._choices.items()}
        return {route: deepcopy(portable.packed(value)) for route, value in kept.items()} | names

    def reset(self, values: Mapping[Route, Any], portable: Portable) -> None:
        """Put back `plain_values`, and drop the data that has been added since it was built."""
        found = dict(self._walk())
        for route, value in found.items():
            is_added = route not in self._routes and route[:-1] in self._routes and _is_data(value)
            if is_added and isinstance(holder := _children(found[route[:-1]]), dict):
                del holder[route[-1]]
        self.restore(deepcopy(values), portable, may_drop=True)

    def _is_lost(self, route: Route, value: object) -> bool:
        """Whether it is an object that neither the script nor its owner's `load_state_dict` would make again."""
        if route in self._routes or not (is_helper(value) or isinstance(value, GENERATOR_CLASSES)):
            return False
        loads = getattr(self._root, "load_state_dict", None)
        may_be_remade = loads is not None and not loads.__module__.startswith("torch.") and len(route) == 1
        return isinstance(value, GENERATOR_CLASSES) or not may_be_remade

    def restore(self, saved: Mapping[Route, Any], portable: Portable, may_drop: bool) -> None:
        holders = {route: _children(value) for route, value in self._walk() if not _is_data(value)}
        lost = ["/".join(map(str, route)) for route in saved if holders.get(route[:-1]) is None]
        if lost and not may_drop:
            raise CheckpointError(
                f"The saved {listed(lost)} of {type(self._root).__name__} has no place, because neither its __init__ "
                "nor its load_state_dict makes the object that held it. Make that object in __init__. To go on "
                "without that state, pass checkpoints=Checkpoints(allow_changes=True)."
            )
        for route, packed in saved.items():
            if (holder := holders.get(route[:-1])) is None:
                continue
            value = portable.unpacked(packed)
            live = holder.get(route[-1]) if isinstance(holder, dict) else dict(enumerate(holder)).get(route[-1])
            if isinstance(live, Enum) and isinstance(value, str):
                value = type(live)[value]
            if isinstance(live, GENERATOR_CLASSES):
                set_generator_state(live, value)
            elif isinstance(live, dict) and isinstance(value, dict):  # It may be a defaultdict or a Counter.
                live.clear()
                dict.update(live, value)
            elif not isinstance(holder, tuple):
                holder[route[-1]] = value

    def _walk(self) -> Iterator[tuple[Route, Any]]:
        seen, waiting = set(map(id, self._others)), deque[tuple[Route, Any]]([((), self._root)])
        while waiting:
            route, value = waiting.popleft()
            if _is_data(value):
                yield route, value
            elif id(value) not in seen:
                seen.add(id(value))
                yield route, value
                if len(route) < DEEPEST and (children := _children(value)) is not None:
                    items = children.items() if isinstance(children, dict) else enumerate(children)
                    optimizer = is_optimizer(value)
                    waiting.extend(
                        ((*route, key), item)
                        for key, item in items
                        if isinstance(key, (str, int)) and not (optimizer and is_torchs_attribute(key))
                    )


def _children(value: Any) -> Any:
    if isinstance(value, (dict, list, tuple)):
        return value
    return vars(value) if is_helper(value) else None


def _is_data(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(_is_data(key) and _is_data(item) for key, item in value.items())
    if type(value) in (list, tuple, set, deque):
        return all(map(_is_data, value))  # type: ignore[call-overload]
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biufc"
    return value is None or isinstance(value, (int, float, str, bytes, Tensor, torch.Size, torch.dtype))


def _fingerprint(value: Any, portable: Portable) -> str | None:
    """None if it holds a tensor or an array, which is saved without being read to see whether it has changed."""
    tensors: list[Tensor] = []

    def put(path: object, tensor: Tensor) -> str:
        tensors.append(tensor)
        return ""

    with suppress(CheckpointError):  # The save names it, with its path.
        tree = encode(portable.packed(value), put)
        return None if tensors else repr(tree)
    return None
