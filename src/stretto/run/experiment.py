"""Refuses to resume a checkpoint of another experiment: one with other data, another loss or other layers."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from stretto.data.fingerprint import Examples, is_same_data, lengths_of, read_examples, selection_of
from stretto.errors import CheckpointError, listed_lines
from stretto.redaction import redact
from stretto.run.description import ABSENT, KeyPath, differences, spelt
from stretto.run.example_loss import ExampleLoss
from stretto.run.run import Resume, Run, StateDict, Stateful
from stretto.storage import Place
from stretto.terminal import printable

_READS_BEFORE_REFUSING = 6


class Experiment(Stateful):
    """What the script asked for, and a fingerprint of what it does. It is never loaded, only compared.

    The data is read as the script built it and again at each save, because training may change a dataset in place. A
    new process then has the first, and a second Trainer in the same process has the last.
    """

    only_for_training = False

    def __init__(self, run: Run, described: Mapping[str, Any]) -> None:
        self._described, self._loss = described, None
        settings, feed = run.settings, run.saved.feed
        has_checkpoints = settings.run_dir is not None or settings.checkpoints.start_from is not None
        if feed is None or not run.saved.optimizers or not has_checkpoints:
            return
        examples = read_examples(feed, times=2)
        shares = run.parallel.channel.gather(_of(examples))
        self._data, self._selection = shares[0], selection_of(settings.train_dataloader)
        self._lengths = None if examples is None else lengths_of(settings.train_dataloader)
        # Where each process has its own data, another number of processes gives the first one other data.
        self._is_common = all(share and shares[0] and is_same_data(share, shares[0]) for share in shares)
        self._loss = ExampleLoss(run, examples and examples.batch)

    def state_dict(self, run: Run) -> StateDict:
        return {"settings": run.context.description, "experiment": self._described}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        """There is nothing to load. `restore` calls the two checks."""

    def fingerprint(self, run: Run) -> dict[str, Any] | None:
        """The fingerprint of the data and the loss, for a checkpoint that is being saved. Every process calls it."""
        if self._loss is None or self._data is None:
            return None
        feed = run.step.source.feed
        now = None if feed.has_workers or run.parallel.channel.rank else _of(read_examples(feed, times=1))
        own: dict[str, Any] = {
            "data": self._data,
            "changed_data": None if now is None or is_same_data(now, self._data) else now,
            "lengths": self._lengths,
            "selection": self._selection,
            "is_common": self._is_common,
        }
        return run.parallel.channel.broadcast(own, 0) | {"loss": self._loss.record(run)}

    def check_data(self, run: Run, state: StateDict, source: Place, reset: Collection[str]) -> None:
        """Refuse a checkpoint of other data. Call it before anything is loaded."""
        if self._is_comparable(run, state, reset):
            _refuse(run.parallel.channel.on_first(lambda: self._data_changes(run, state["fingerprint"])), source)

    def check_loss(self, run: Run, state: StateDict, resume: Resume) -> None:
        """Refuse a checkpoint of another loss or other layers. Call it once the weights are loaded."""
        stored, losses = state["fingerprint"], None
        if not run.saved.optimizers:
            return
        if stored and self._is_comparable(run, state, resume.reset) and not resume.changes:
            assert self._loss is not None and self._data is not None
            if stored["data"][0] == self._data[0]:  # Samples that are rounded differently have another loss.
                losses = self._loss.compare(run, stored["loss"])
        lines = run.parallel.channel.on_first(
            lambda: list(self._described_changes(run, state, resume.reset, has_same_loss=losses == {}))
        )
        for name, (before, now) in (losses or {}).items():
            whose = f"the loss of the phase {name!r}" if name else "the loss"
            lines.append(f"{whose}, on the same samples and weights: was {before:.6g}, is now {now:.6g}")
        _refuse(lines, resume.source, " Build the model and the optimizer again, as they now hold that run's state.")

    def _is_comparable(self, run: Run, state: StateDict, reset: Collection[str]) -> bool:
        stored = state["fingerprint"]
        if not stored or self._loss is None or self._data is None or "data" in reset:
            return False
        was, now = state["settings"], run.context.description
        is_common = stored["is_common"] and self._is_common
        return bool(is_common) or (was["world_size"], was["mesh"]) == (now["world_size"], now["mesh"])

    def _data_changes(self, run: Run, stored: Mapping[str, Any]) -> list[str]:
        if stored["lengths"] != self._lengths:
            return []  # The saved position refuses that, and allow_changes would not help.
        if any(stored["selection"].get(key, rows) != rows for key, rows in self._selection.items()):
            return ["train_dataloader: it selects other rows of its dataset"]

        def is_known(present: Any) -> bool:
            known = (stored["data"], stored["changed_data"])
            return present is None or any(data is not None and is_same_data(data, present) for data in known)

        # More reads show up a rare augmentation that draws from a generator which can't be seeded.
        if is_known(self._data) or is_known(_of(read_examples(run.step.source.feed, _READS_BEFORE_REFUSING))):
            return []
        return ["train_dataloader: it has other samples. If the script draws or splits them at random, seed that."]

    def _described_changes(
        self, run: Run, state: StateDict, reset: Collection[str], has_same_loss: bool
    ) -> Iterator[str]:
        was, now = state["settings"], run.context.description
        free = list(zip(_free_settings(was), _free_settings(now), strict=True))
        for path, before, after in differences(redact(dict(state["experiment"])), redact(dict(self._described))):
            if path[0] == "train_dataloader":
                # A script may take another sampler when it has several processes.
                counts = "data" not in reset and ABSENT not in (before, after)
                counts &= was["world_size"] == now["world_size"] or path[-1] != "shuffle"
            else:
                counts = (before, after) not in free and _changes_training(path, before, after, has_same_loss)
            if counts:
                yield printable(f"{spelt(tuple(step for step in path if step != ''))}: was {before}, is now {after}")


def _of(examples: Examples | None) -> Any:
    return examples and examples.fingerprint


def _free_settings(settings: Mapping[str, Any]) -> list[Any]:
    """The values that may change on a resume, and that a layer or a loss may keep as an option of its own."""
    size, processes, parts = settings["train_batch_size"] or 0, settings["world_size"], settings["grad_accum"]
    microbatch = size // processes // (parts if isinstance(parts, int) else 1)
    return [size, size // processes, microbatch, processes, processes > 1, parts, settings["precision"]]


def _changes_training(path: KeyPath, before: Any, after: Any, has_same_loss: bool) -> bool:
    """Whether a difference in the description of the loss or of a module makes it another experiment."""
    if ABSENT in (before, after):
        # An option that only one side knows came with a new release of a library. A layer is no option.
        return path[0] == "model" and len(path) == 2
    if path[-1] == "class" and "SyncBatchNorm" in (before, after):
        return False
    if not has_same_loss or path[0] == "loss_of":
        return True
    # A new name, or a switch for speed, changes nothing. But a loss in eval mode doesn't show dropout, and two samples
    # don't show every option of a loss.
    if path[-1] == "class":
        return path[0] != "loss" and (hasattr(nn, before) or hasattr(nn, after))
    return any(isinstance(side, float) or (path[0] == "loss" and type(side) is int) for side in (before, after))


def _refuse(lines: list[str], source: Place, advice: str = "") -> None:
    if lines:
        raise CheckpointError(
            f"'{source}' was saved by another experiment:{listed_lines(lines)}\nFor a new experiment, choose a new "
            f"run_dir.{advice} To carry on from the checkpoint with this script, pass "
            "checkpoints=Checkpoints(allow_changes=True)."
        )
