"""`Feed`, which is how the loop reads any source of batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from stretto.data.comparing import Sharers
from stretto.errors import CheckpointError, ConfigError, DataError
from stretto.time import Clock
from stretto.waiting import waits_for

Transform = Callable[[Any], Any]

reads_data = waits_for("data from {0.name}")
"""Decorates each method of a feed that runs the user's code, so that a stall there is blamed on the data."""


class Feed(ABC):
    """One process's stream of batches. Nothing that a feed does disturbs the caller's global generators.

    A new feed is exhausted until `start_epoch` or `load_state_dict` gives it a position.
    """

    exhausted = True
    """Whether the epoch's last batch has been drawn. Only a call that reads or moves the position changes it."""
    shared = False
    """Whether `state_dict()` is the same on every process, rather than this process's own."""
    one_shot = False
    """Whether the source is an iterator, which has no second epoch."""
    can_rewind = True
    """Whether it can go back to a position that it has passed."""
    has_stateful_source = False
    """Whether `state_dict()` holds the source's own state only after the first read. Asking sooner may start it."""
    endless = False
    """Whether it is known that its first epoch never ends."""
    keep_state = False
    """Set before the first epoch if `state_dict()` will be called. Without it a stateful source resumes by replay."""
    drawn_samples: int | None = None
    """How many samples were collated into the latest batch, if that is known."""
    drawn_indices: Any = None
    """The indices of those samples in the dataset, if they have any."""
    collate: Callable[[list[Any]], Any] | None = None
    """If the batches are `Collated`, the function that collates some of their samples again."""
    follows_model = False
    """Whether its batches may come from the model, so that it needs `read_on` after each update."""
    length_slack = math.inf
    """If the epoch's length is only what the source claims, by how many steps a true claim may miss."""
    has_workers = False
    """Whether `examples` has to start a worker process."""
    logger: Any = None
    """The run's `Logger`, for a source that has something to log."""
    can_resize = False
    can_transform = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.rereading: Callable[[], AbstractContextManager[object]] = nullcontext  # Around reads that are repeated.
        self.autocast: Callable[[], AbstractContextManager[object]] = nullcontext  # Around reads that call the model.

    @abstractmethod
    def start_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`."""

    @abstractmethod
    def draw(self) -> Any:
        """This process's share of the next global batch, or None if it is empty or dropped, or the epoch is over."""

    @property
    @abstractmethod
    def steps_per_epoch(self) -> int | None:
        """The batches drawn in this epoch plus those that remain at the present batch size, if that is known."""

    @abstractmethod
    def why_empty(self) -> str:
        """The cause of an epoch with no batches, and the fix."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The position in the data. It leaves out the batch size and the transform, which are settings."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position."""

    @property
    def batch_size(self) -> int | None:
        """The global batch size, if it is known. A new value takes effect from the next batch."""
        return None

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        raise self._cannot_resize()

    @property
    def rows(self) -> int | None:
        """Into how many pieces a full global batch can be cut, if that is known."""
        return self.batch_size

    @property
    def transform(self) -> Transform | None:
        """The function that is applied to each sample. A new one takes effect from the next batch."""
        return None

    @transform.setter
    def transform(self, transform: Transform | None) -> None:
        raise self._cannot_transform()

    @property
    def collates_in_order(self) -> bool:
        """Whether a batch is known to have one row for each of `drawn_indices`, in that order."""
        return False

    @property
    def collator(self) -> Callable[[list[Any]], Any] | None:
        """The function that made the latest batch of its samples, if those can be had again."""
        return self.collate

    def drawn_again(self) -> list[Any]:
        """The samples at `drawn_indices` again, with the same random draws."""
        return []

    def drawn_singly(self) -> list[Any]:
        """The samples of `drawn_again`, each collated by itself."""
        return []

    def compare(self, sharers: Sharers) -> None:  # noqa: B027
        """Share the data only with the processes that hold the same. All must then start each epoch together."""

    def examples(self, times: int) -> list[Any]:
        """A few small batches from all over the data, that many times over. The position stays as it is.

        They depend on no seed, batch size or position. A source that can only be read in order gives none.
        """
        return []

    def mark_source(self) -> Callable[[], None]:
        """Returns a function that restores any state of the source itself that `state_dict` leaves out."""
        return lambda: None

    @property
    def is_repeatable(self) -> bool:
        """Whether it is certain that reading some batches changes nothing in those of any later pass."""
        return False

    @contextmanager
    def read_in_part(self) -> Iterator[None]:
        """Surrounds a pass that may stop before the epoch's end, so that the next pass begins where this one did."""
        yield

    def pass_over(self, batches: int) -> int:
        """Skip that many batches, or the rest of the epoch if it is shorter. Returns how many were skipped."""
        for passed in range(batches):
            if self.exhausted:
                return passed
            self.draw()
            self.read_on()
        return batches

    def read_on(self) -> None:  # noqa: B027
        """Read the batches that had to wait for the model's update, which has just been made."""

    def follow(self, clock: Clock) -> None:  # noqa: B027
        """Take the run's clock, if the batches depend on it, and check that it can tell the times that they need."""

    def metrics(self) -> dict[str, float]:
        """The metrics about the position in the data that go into each line of the log."""
        return {}

    def refresh(self) -> None:  # noqa: B027
        """Call this after changing the transform in place, so that the change takes effect from the next batch."""

    def close(self) -> None:  # noqa: B027
        """End any worker processes. The position is kept, and a later `draw` carries on from it."""

    def all_dropped(self) -> DataError:
        return DataError(
            f"{self.name} gave None in place of every batch. Check that its collate_fn returns the batch, and that "
            "its samples can be read."
        )

    def _cannot_resize(self) -> ConfigError:
        return ConfigError(
            f"The batch size can't be changed, because {self.name} makes its own batches. "
            f"Pass {self.name}=Loader(dataset, batch_size=...)."
        )

    def _cannot_transform(self) -> ConfigError:
        return ConfigError(
            f"The augmentation can't be changed, because {self.name} is not a stretto.Loader. "
            f"Pass {self.name}=Loader(dataset, batch_size=..., transform=...)."
        )

    def _check_saved(self, what: str, saved: object, now: object) -> None:
        if saved != now:
            raise CheckpointError(
                f"The saved position in {self.name} no longer applies: its {what} was {saved} and is now {now}. "
                "Pass the data as it was, or start a new run_dir with Checkpoints(weights_from=...)."
            )


def length_of(source: Any) -> int | None:
    """`len(source)`, or None. Wrappers such as DataLoader have `__len__` even when what they wrap does not."""
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None


def call_set_epoch(target: object, epoch: int) -> bool:
    """Call `target.set_epoch(epoch)` if there is such a method, and say whether there was."""
    set_epoch = getattr(target, "set_epoch", None)
    if callable(set_epoch):
        set_epoch(epoch)
    return callable(set_epoch)
