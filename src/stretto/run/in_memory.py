"""Copies of a run in host memory, with which `diagnose` goes back to its start and puts the Trainer back afterwards."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from functools import cache
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from stretto.checkpoint import codec
from stretto.checkpoint.manifest import Manifest
from stretto.checkpoint.reader import Checkpoint
from stretto.checkpoint.staging import OWN_PART
from stretto.core.rewind import Rewind
from stretto.errors import ConfigError
from stretto.models import all_weights
from stretto.parallel import shards
from stretto.run.run import Run
from stretto.run.saving import check_storable, mark, restore, state_dict
from stretto.storage import Place

_MOST_BYTES_AS_BUILT = 2**30


def copy_as_built(run: Run) -> Checkpoint | None:
    """The run before anything is loaded into it, unless that is too large to keep or could not be gone back to."""
    saved = run.saved
    if not saved.optimizers or saved.feed is None or run.meta.tensors:
        return None
    weights = {id(value): value for value in all_weights(saved.models).values() if isinstance(value, Tensor)}.values()
    can_copy = saved.feed.can_rewind and not saved.feed.has_stateful_source
    can_copy = can_copy and not any(map(is_lazy, weights))
    size = sum(shards.local(weight).numel() * weight.element_size() for weight in weights) if can_copy else 0
    if all(run.parallel.channel.gather(can_copy and size <= _MOST_BYTES_AS_BUILT)):
        with suppress(Exception):  # The first `fit` makes the same check, and reports what it finds.
            check_storable(run)
            return _InMemory(run, is_reused=True)
    return None


@contextmanager
def put_back(run: Run, twin: Run) -> Iterator[None]:
    """Let `twin` train inside the block, and then restore all that it shares with `run` from a copy in memory."""
    saved, feed = run.saved, run.step.source.feed
    if not feed.can_rewind or any(map(is_lazy, all_weights(saved.models).values())):
        cause = (
            "train_dataloader is a one-shot iterator" if not feed.can_rewind else "the model's lazy modules are empty"
        )
        raise ConfigError(f"The Trainer could not be put back as it is, because {cause}. Use stretto diagnose.")
    check_storable(run)
    with ExitStack() as held:
        for holder in (run.current, run.context.requests):
            held.callback(_assign, holder, copy.copy(holder))
        held.callback(setattr, feed, "keep_state", feed.keep_state)
        held.callback(feed.mark_source())
        held.callback(feed.close)
        held.callback(restore, twin, _InMemory(run), True)
        held.callback(mark(run))  # A checkpoint leaves out what is still as it was built.
        held.enter_context(Rewind(saved.models.values()).undoing())  # And what no checkpoint holds.
        feed.keep_state = True
        _assign(run.context.requests, type(run.context.requests)())
        yield


def _assign(target: Any, source: Any) -> None:
    for field in fields(source):
        setattr(target, field.name, getattr(source, field.name))


class _InMemory(Checkpoint):
    """This process's part of the run as it is now. Its weights need not be finite.

    If it `is_reused`, each read gives tensors of its own, since training may write to them.
    """

    def __init__(self, run: Run, is_reused: bool = False) -> None:
        self.place, self._is_reused = Place("this Trainer"), is_reused
        self.manifest = Manifest(run.saved.clock.timer.counts.batch, run.parallel.topology.size, {}, {})
        self._tensors: dict[str, tuple[Tensor, Tensor | None]] = {}
        self._originals: list[Tensor] = []  # While they are held, no other tensor has their id.
        self._trees = {name: codec.encode(part, self._put) for name, part in state_dict(run).items()}
        self._trees["pretrained"] = {}  # Only an export needs that description, and none is made from this copy.
        self._originals = []

    def read(self, part: str, parameters: Mapping[str, Tensor] | None = None, into: Iterable[Tensor] = ()) -> Any:
        fetch = cache(self._get)  # What was one tensor comes back as one.
        return codec.decode(self._trees[part], lambda _, key: fetch(key))

    def read_own(self, rank: int) -> Any:
        return self.read(OWN_PART)

    def _put(self, path: codec.KeyPath, tensor: Tensor) -> str:
        if (key := str(id(tensor))) not in self._tensors:
            self._originals.append(tensor)
            own = shards.local(tensor).detach().to("cpu", copy=True).contiguous()
            self._tensors[key] = own, tensor if shards.is_sharded(tensor) else None
        return key

    def _get(self, key: str) -> Tensor:
        own, like = self._tensors[key]
        own = own.to("cpu" if like is None else like.device, copy=self._is_reused)
        return own if like is None else shards.from_local(own, like)
