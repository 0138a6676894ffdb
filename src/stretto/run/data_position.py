"""Finds each process's place in the training data on a resume, even if the number of processes has changed."""

import hashlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stretto.checkpoint.codec import KeyPath, encode
from stretto.checkpoint.reader import Checkpoint
from stretto.core.checksums import raw_bytes
from stretto.data.indexed import IndexedFeed
from stretto.errors import CheckpointError
from stretto.run.run import Run

Position = Mapping[str, Any]


def saved_peers(stored: Mapping[str, Any]) -> int:
    """How many processes read each share of the data when the checkpoint was saved."""
    return int((stored["settings"]["mesh"] or {}).get("tensor", 1))


def saved_in_mid_epoch(stored: Mapping[str, Any]) -> bool:
    """Whether the data was in mid-epoch. A rollback can leave it there at the end of the clock's epoch."""
    return bool(stored["in_epoch"] or stored["data_lead"]["carried"])


def find_position(run: Run, checkpoint: Checkpoint, stored: Mapping[str, Any]) -> Position | None:
    """The position for this process's feed, or None if it is to begin a new epoch as the script built it.

    When the number of shares has changed, a state that all the iterables held between two epochs goes to all the new
    ones. In mid-epoch, equal states may be places in different shards, so only the user can say that they still apply.
    """
    topology, peers = run.parallel.topology, saved_peers(stored)
    shares, mid_epoch = checkpoint.manifest.processes // peers, saved_in_mid_epoch(stored)
    if stored["data"]:
        shared: Position = stored["data"]
        feed = run.step.source.feed
        if shares == topology.data_size or feed.shared or not isinstance(feed, IndexedFeed):
            return shared
        if mid_epoch and not run.settings.checkpoints.allow_changes:  # The script now divides the data itself.
            raise _refusal(checkpoint, topology.size, mid_epoch, is_common=False)
        return None

    def read(share: int) -> Position:
        position: Position = checkpoint.read_own(share * peers)["data"]
        return position

    if shares == topology.data_size:
        return read(topology.data_rank)
    if shares > 1 and (first := read(0)).get("turn") == [0, shares]:  # All read the same batches, so any number can.
        if _has_source_state(first) and not run.settings.checkpoints.allow_changes:
            raise CheckpointError(
                f"'{checkpoint.place}' was saved by {checkpoint.manifest.processes} processes, which took "
                f"{shares} batches of train_dataloader in each step. Each step would now take {topology.data_size}, "
                "and the loader keeps a state of its own, which may count on the old number. Resume with the same "
                "processes and mesh. Or, to carry on from that state, pass checkpoints=Checkpoints(allow_changes=True)."
            )
        return {**first, "turn": [topology.data_rank, topology.data_size]}

    def compare() -> tuple[bool, bool]:
        """Whether any iterable had a state, and whether all had the same one."""
        has_state, states = False, []
        for position in map(read, range(shares)):
            has_state |= _has_source_state(position)
            states.append(encode(_source_state(position, mid_epoch), _digest))
        return has_state, states[0] is not None and all(state == states[0] for state in states)

    has_state, is_common = run.parallel.channel.on_first(compare)
    if (mid_epoch or (has_state and not is_common)) and not run.settings.checkpoints.allow_changes:
        raise _refusal(checkpoint, topology.size, mid_epoch, is_common)
    if not is_common:
        return None
    position = dict(read(topology.data_rank % shares))
    position["turn"] = position["seeding"] = None  # The new processes compare their data for themselves.
    if position["kind"] == "iterable" and not mid_epoch:
        position["source"] = None  # It is the place of the last batch in the old share.
    if position["kind"] == "stream" and topology.data_rank >= shares:
        position["waiting"] = []  # Another process trains on these.
    return position


def _has_source_state(position: Position) -> bool:
    return position.get("source") is not None or position.get("source_at_end") is not None


def _source_state(position: Position, mid_epoch: bool) -> Any:
    return position.get("source_at_end" if position["kind"] == "iterable" and not mid_epoch else "source")


def _digest(path: KeyPath, tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)} {hashlib.sha256(raw_bytes(tensor)).hexdigest()}"


def _refusal(checkpoint: Checkpoint, processes: int, mid_epoch: bool, is_common: bool) -> CheckpointError:
    when, what = ("in mid-epoch", "positions") if mid_epoch else ("between two epochs", "states")
    otherwise = (
        f"All had the same state. If that state means the same on {processes} process(es), give it to each"
        if is_common
        else "Or, to drop them and begin a new epoch of the data as the script builds it"
    )
    return CheckpointError(
        f"'{checkpoint.place}' was saved {when} by {checkpoint.manifest.processes} process(es), and their {what} in "
        f"train_dataloader can't be shared out among {processes}. To carry on exactly, "
        f"resume with the same processes and mesh. {otherwise}: pass checkpoints=Checkpoints(allow_changes=True)."
    )
