"""`Run`, which holds everything that `build` makes, and `Stateful`, the base of the parts that a checkpoint saves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from stretto.checkpoint.reader import Checkpoint
from stretto.objective.objective import Objective
from stretto.parallel import Strategy
from stretto.plugins.dispatch import Dispatcher
from stretto.reporting.files import RunFiles
from stretto.reporting.log import TrainingLog
from stretto.reporting.progress import Display
from stretto.run.finite_weights import FiniteWeights
from stretto.run.meta_model import MetaModel
from stretto.run.rollback import TroubleWatch
from stretto.run.settings import Settings
from stretto.run.stall import StallWatch
from stretto.state import Current, Logger, RunContext, RunState, State
from stretto.state.snapshots import Snapshots
from stretto.step.step import Step
from stretto.storage import Place
from stretto.time import Interval

StateDict = Mapping[str, Any]


class Intervals(NamedTuple):
    evaluation: Interval
    logging: Interval
    saving: Interval | None
    milestones: Interval | None


@dataclass(slots=True, eq=False)
class PendingWork:
    """How far the work after one step has come. It outlasts an exception, so that the next `fit` does what was left.

    No event but an evaluation's is fired twice for it.

    Attributes:
        results: Those of this step's evaluation, once it has succeeded.
        unheeded: Those of one at whose end a plug-in raised.
        postponed: Whether a signal has left that evaluation, and all that follows it, to the next `fit`.
        saved: Whether the writer has this step's state. If it fails to write it, it tries again in the next `fit`.
        stop: The reason of a request to stop that a failed write kept from being carried out.
    """

    ends_epoch: bool
    announced: bool = False
    evaluation_due: bool = False
    results: dict[str, float] | None = None
    unheeded: dict[str, float] | None = None
    rates_stepped: bool = False
    line_due: bool = False
    logged: bool = False
    save_due: bool = False
    saved: bool = False
    is_milestone: bool = False
    postponed: bool = False
    stop: str | None = None


@dataclass(slots=True, kw_only=True, eq=False)
class Run:
    """All the parts of one run. The loop and the `Checkpointer` work on it, and the Trainer holds it.

    Attributes:
        state: The public face of `saved`, `current` and `context`.
        objective: Calls the model on a batch's inputs, for metrics and prediction. With a `loss`, it is the step's too.
        files: None without a `run_dir`, and on every process but the first.
        parts: What a checkpoint saves besides the model's weights, by name.
        inherited_tokenizer: The files of the tokenizer of the run at `start_from`, if the script gives none.
        changed_in_base: The parameters that were loaded with other values than the base under the adapters may have.
        as_built: With a `run_dir`, a copy from before any checkpoint was loaded, from which `diagnose` can start.
        counted_in_evaluation: The names of each phase and evaluation loader whose loss has proved to be a sum of means.
        has_tried_evaluation: Whether a `fit` has tried a batch of each evaluation loader.
    """

    settings: Settings
    meta: MetaModel
    saved: RunState
    current: Current
    context: RunContext
    state: State
    parallel: Strategy
    plugins: Dispatcher
    objective: Objective
    step: Step
    snapshots: Snapshots
    logger: Logger
    finite: FiniteWeights
    log: TrainingLog
    trouble: TroubleWatch
    files: RunFiles | None
    progress: Display
    stall: StallWatch
    parts: Mapping[str, "Stateful"] = field(default_factory=dict)
    intervals: Intervals | None = None
    pending: PendingWork | None = None
    inherited_tokenizer: dict[str, bytes] | None = None
    changed_in_base: set[str] = field(default_factory=set)
    as_built: Checkpoint | None = None
    counted_in_evaluation: set[tuple[str | None, str]] = field(default_factory=set)
    has_tried_evaluation: bool = False

    def verify_replays(self) -> None:
        """Raise on every process if one of them may have replayed a step with an old value."""
        if self.settings.replay:
            self.parallel.channel.on_each(self.step.runner.verify)

    @property
    def finished(self) -> bool:
        """Whether the last step has been taken, and also evaluated, logged and saved."""
        return self.saved.clock.finished and self.pending is None


@dataclass(frozen=True, kw_only=True)
class Resume:
    """What the parts need to know about the checkpoint that they are loaded from.

    Attributes:
        source: Where it is, for messages.
        changes: The names of the settings that the script has changed since the save.
        reset: What `Checkpoints(reset=...)` asks to begin afresh.
        position: This process's place in the data, or None if it is to begin a new epoch.
        process_state: The entries of every `process_state_dict`, or None if the processes are not the same as then.
        earlier_types: The type in which each weight was saved, if it has another now.
    """

    source: Place
    changes: Collection[str]
    reset: Collection[str]
    position: StateDict | None
    process_state: StateDict | None
    earlier_types: Mapping[torch.Tensor, torch.dtype]


class Stateful(ABC):
    """One part of what a checkpoint saves. The entries of all the parts are stored together in one dict.

    Attributes:
        only_for_training: Whether a Trainer that has no optimizers or no training data leaves this part unloaded.
    """

    only_for_training = True

    def state_dict(self, run: Run) -> StateDict:
        """The part's entries that are the same on every process."""
        return {}

    def process_state_dict(self, run: Run) -> StateDict:
        """The part's entries that each process saves for itself."""
        return {}

    @abstractmethod
    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        """Load the part from `state`, which has the entries of all the parts."""

    def check(self, run: Run) -> None:  # noqa: B027
        """Raise if a resume would lose some of the part. It is called early in a `fit`, and makes no collective."""

    def begin_fit(self, run: Run) -> None:  # noqa: B027 (most parts have been loaded in full)
        """Load what had no place in the run until the script changed it, between the resume and this `fit`."""

    def begin_steps(self, run: Run) -> None:  # noqa: B027
        """Raise if the `fit` is about to take a step, and something that was saved still has no place."""

    def mark(self, run: Run) -> Callable[[], None]:
        """Note the present values that loading would not overwrite, and return a function that puts them back.

        Loading expects a run as the script built it, and some parts save only what has changed since. A run that goes
        back in time calls the function first, or it would keep what came later.
        """
        return lambda: None

    def forget(self, run: Run) -> None:  # noqa: B027 (most parts have nothing to drop)
        """Drop whatever training has added to the part and loading would leave in place."""
