"""Keeps the saved state of parameter groups that a script adds between two fits, until the script adds them again."""

from collections.abc import Collection, Mapping
from typing import Any

from torch.optim import Optimizer

from stretto.checkpoint.optimizer_state import Portable, capture_optimizer, restore_optimizer


class AwaitedGroups:
    """The part of one optimizer's saved entry that belongs to parameters which no optimizer holds yet.

    Attributes:
        names: Those parameters.
    """

    def __init__(self, optimizer: Optimizer, saved: Mapping[str, Any], unheld: Collection[str]) -> None:
        self._optimizer, first = optimizer, len(optimizer.param_groups)
        self.names = [name for members in saved["members"] for name in members if name in unheld]
        self._groups = list(zip(saved["members"][first:], saved["groups"][first:], strict=True))
        self._state = {name: saved["state"][name] for name in self.names if name in saved["state"]}
        self._strides = saved["strides"]

    def restore_arrivals(self, portable: Portable) -> None:
        """Give the parameters that the optimizer now holds their state, and their groups the saved options."""
        entry = capture_optimizer(self._optimizer, portable)
        arrived = {name for members in entry["members"] for name in members}.intersection(self.names)
        if not arrived:
            return
        options = {frozenset(members): group for members, group in self._groups if arrived.intersection(members)}
        present = zip(entry["members"], entry["groups"], strict=True)
        entry["groups"] = [options.get(frozenset(members), group) for members, group in present]
        entry["state"] |= {name: self._state.pop(name) for name in arrived & self._state.keys()}
        entry["strides"] |= {name: self._strides.get(name) for name in arrived}
        restore_optimizer(self._optimizer, entry, portable, None)
        self.names = [name for name in self.names if name not in arrived]
        self._groups = [(members, group) for members, group in self._groups if arrived.isdisjoint(members)]

    def add_to(self, entry: dict[str, Any]) -> None:
        """Put what is still awaited into a new entry, so that a save in the meantime loses nothing."""
        entry["members"] += [members for members, _ in self._groups]
        entry["groups"] += [group for _, group in self._groups]
        entry["state"] |= self._state
        entry["strides"] |= {name: self._strides[name] for name in self.names if name in self._strides}
