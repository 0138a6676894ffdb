"""What a trial has found out about the speed-ups, and what they have done since."""

from dataclasses import dataclass, field, replace
from weakref import WeakSet

from stretto.speedups.examination import Examination
from stretto.speedups.head import Head


@dataclass
class Record:
    """What the speed-ups have done in some passes.

    Attributes:
        places, nodes: The size of the batches that the stacks were given, and the tokens that they computed.
        why_plain: Why the latest call that could not be sped up could not.
        padded_sides: The sides on which a trial's calls have left padding out.
        had_full_mask: Whether one of a trial's calls had a mask with no padding, and so showed nothing about it.
        read_padding: Whether a trial's loss has read padding.
        read_padded_row: Whether a trial's gradient has come from a row that has padding.
        whole_logits: An operation for which the whole logits were computed.
        heads: One for each of a trial's deferred logits, for as long as anything holds those.
        keeps_logits: Whether a trial has left logits behind that are yet to be computed.
        fits_labels: Whether a trial's loss has needed no more rows of logits than the batch has labels.
        examinations: A trial's, by the name of the stack.
    """

    places: int = 0
    nodes: int = 0
    why_plain: str | None = None
    padded_sides: set[str] = field(default_factory=set)
    had_full_mask: bool = False
    read_padding: bool = False
    read_padded_row: bool = False
    whole_logits: str | None = None
    heads: WeakSet[Head] = field(default_factory=WeakSet)
    keeps_logits: bool = False
    fits_labels: bool = True
    examinations: dict[str, Examination] = field(default_factory=dict)


@dataclass(frozen=True)
class Choice:
    """Which speed-ups one objective gets. It depends on no timing, and checkpoints save it.

    Attributes:
        stacks: The names of those that run on distinct tokens, and whether each is causal.
        skipped_sides: The sides, of "left" and "right", on which the loss has been seen to ignore padding. A batch that
            is padded on another side runs plain, since a loss may read the first or the last place of each row.
        padding_shows: Whether the outputs hold values for padded places, which whatever reads them would notice.
        defers_logits: Whether the heads compute only the logits that are needed.
        counts_labels: Whether the batch's labels tell how many rows of logits are needed at most.
        why_all_tokens, why_all_logits: Why each speed-up is off, as a clause.
        has_run: False if the trial could not even take the plain loss of its samples.
        next_trial: The step of the next trial, if this one has left something open.
    """

    stacks: dict[str, bool] = field(default_factory=dict)
    skipped_sides: tuple[str, ...] = ()
    padding_shows: bool = False
    defers_logits: bool = False
    counts_labels: bool = False
    why_all_tokens: str | None = None
    why_all_logits: str | None = None
    has_run: bool = True
    next_trial: int | None = None

    @classmethod
    def plain(cls, why: str, next_trial: int | None = None) -> "Choice":
        return cls(why_all_tokens=why, why_all_logits=why, has_run=False, next_trial=next_trial)

    @property
    def changes_outputs(self) -> bool:
        """Whether a reader of the model's outputs could tell."""
        return self.defers_logits or (bool(self.stacks) and self.padding_shows)

    def seen_by(self, reader: str | None) -> "Choice":
        """What is left if `reader` reads the model's outputs."""
        if reader is None:
            return self
        why = f"{reader} reads the model's outputs"
        choice = replace(self, defers_logits=False, why_all_logits=self.why_all_logits or why)
        return replace(choice, stacks={}, why_all_tokens=why) if self.padding_shows else choice

    def explain(self, record: Record) -> list[str]:
        tokens = f"off, because {self.why_all_tokens}."
        if self.stacks:
            saved = 1 - record.nodes / max(record.places, 1)
            tokens = f"on. {saved:.0%} of the tokens have been left out."
            tokens += f" Some calls ran plain, because {record.why_plain}." if record.why_plain else ""
        logits = "on." if self.defers_logits else f"off, because {self.why_all_logits or 'a plug-in read the outputs'}."
        return [f"  Distinct tokens: {tokens}", f"  Needed logits: {logits}"]
