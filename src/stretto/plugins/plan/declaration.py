"""All that the planner knows of an algorithm, and the checks that need no other algorithm."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches

from stretto.access import KEYS, Access, events_of, key_of
from stretto.errors import ConfigError
from stretto.events import Event

ROLES = ("select", "augment", "mix", "smooth")


@dataclass(frozen=True)
class Declaration:
    name: str
    access: Mapping[Event, Access]
    role: str | None = None
    has_eval_weights: bool = False
    averages_a_part: bool = False

    def check(self) -> None:
        """Raise a ConfigError if the declaration is malformed."""
        if self.role is not None and self.role not in ROLES:
            raise ConfigError(f"{self.name} has the unknown role {self.role!r}. Use one of {ROLES}, or None.")
        example = 'access = {Event.AFTER_STEP: Access(writes={"parameters"})}'
        if not isinstance(self.access, Mapping) or not (self.access or self.has_eval_weights):
            raise ConfigError(f"{self.name} declares no events, so it would never be called. Give it, say, {example}.")
        for event, access in self.access.items():
            if not isinstance(event, Event) or not isinstance(access, Access):
                raise ConfigError(f"{self.name}'s access maps {event!r} to {access!r}. Write, for example, {example}.")
            for fact in sorted(access.requires | access.establishes | access.preserves):
                if not fact.partition(":")[2]:
                    raise ConfigError(
                        f"{self.name} declares the fact {fact!r} at {event.name}. "
                        'Write a fact as "key:word", such as "parameters:sparse".'
                    )
                self._check_known(key_of(fact), event)
            for key in sorted(access.reads | {key_of(fact) for fact in access.requires | access.establishes}):
                self._check_exists(key, event, writing=False)
            for key in sorted(access.writes):
                self._check_exists(key, event, writing=True)

    def _check_known(self, key: str, event: Event) -> None:
        if not events_of(key, writing=False):
            known = (*KEYS, "optimizer.lr", "optimizer.momentum", "optimizer.weight_decay")
            raise ConfigError(
                f"{self.name} declares the unknown key {key!r} at {event.name}. {suggestion(key, known)}"
                f"The keys are {', '.join(KEYS)} and optimizer.<hyperparameter>."
            )

    def _check_exists(self, key: str, event: Event, writing: bool) -> None:
        self._check_known(key, event)
        if event not in (events := events_of(key, writing)):
            verb, done = ("writes", "written") if writing else ("reads", "read")
            raise ConfigError(
                f"{self.name} {verb} {key!r} at {event.name}, where it can't be {done}. "
                f"Declare it at {' or '.join(event.name for event in events)}."
            )


def suggestion(word: str, known: Iterable[str]) -> str:
    close = get_close_matches(word, list(known), n=1)
    return f"Did you mean {close[0]!r}? " if close else ""
