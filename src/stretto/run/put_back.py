"""Lets a run go to another step and come back, through a checkpoint that is held in host memory."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from stretto.checkpoint import codec
from stretto.checkpoint.manifest import Manifest
from stretto.checkpoint.reader import Checkpoint
from stretto.checkpoint.staging import OWN_PART
from stretto.errors import ConfigError
from stretto.models import all_weights
from stretto.modules import attributes_restored
from stretto.optim.buffers import buffers_untouched
from stretto.parallel import shards
from stretto.run.beginning import Beginning
from stretto.run.capture import check_storable, training_parts
from stretto.run.restore import restore
from stretto.run.run import Run
from stretto.storage import Place


@contextmanager
def put_back(run: Run, twin: Run) -> Iterator[None]:
    """Afterwards, all that `run` shares with its `twin` is as it was."""
    saved, feed = run.saved, run.step.source.feed
    if not feed.can_rewind or any(map(is_lazy, all_weights(saved.models).values())):
        cause = (
            "train_dataloader is a one-shot iterator" if not feed.can_rewind else "the model's lazy modules are empty"
        )
        raise ConfigError(f"The Trainer could not be put back as it is, because {cause}. Use stretto diagnose.")
    check_storable(run)
    with ExitStack() as held:
        for each in (run.current, run.around.requests):
            held.callback(_assign, each, copy.copy(each))
        held.callback(setattr, feed, "keep_state", feed.keep_state)
        held.callback(feed.mark_source())
        held.callback(feed.close)
        held.callback(restore, twin, _InMemory(run), False)
        held.callback(Beginning(run).return_to)  # A checkpoint leaves out what is still as it was built.
        held.enter_context(attributes_restored(saved.models.values()))  # And what no checkpoint holds.
        held.enter_context(buffers_untouched(saved.models))
        feed.keep_state = True
        _assign(run.around.requests, type(run.around.requests)())
        yield


def _assign(target: Any, source: Any) -> None:
    for field in fields(source):
        setattr(target, field.name, getattr(source, field.name))


class _InMemory(Checkpoint):
    """This process's part of the run as it is now. Its weights need not be finite."""

    def __init__(self, run: Run) -> None:
        self.place = Place("this Trainer")
        self.manifest = Manifest(run.saved.clock.timer.counts.batch, run.parallel.topology.size, {}, {})
        self._tensors: dict[str, tuple[Tensor, Tensor | None]] = {}
        self._originals: list[Tensor] = []  # While they are held, no other tensor has their id.
        self._trees = {name: codec.encode(part, self._put) for name, part in training_parts(run).items()}
        self._originals = []

    def read(self, part: str, parameters: Mapping[str, Tensor] | None = None, into: Iterable[Tensor] = ()) -> Any:
        return codec.decode(self._trees[part], self._get)

    def read_own(self, rank: int) -> Any:
        return self.read(OWN_PART)

    def _put(self, path: codec.Path, tensor: Tensor) -> str:
        if (key := str(id(tensor))) not in self._tensors:
            self._originals.append(tensor)
            own = shards.local(tensor).detach().to("cpu", copy=True).contiguous()
            self._tensors[key] = own, tensor if shards.is_sharded(tensor) else None
        return key

    def _get(self, path: codec.Path, key: str) -> Tensor:
        own, like = self._tensors[key]
        if like is not None:
            self._tensors[key] = shards.from_local(own.to(like.device), like), None
        return self._tensors[key][0]
