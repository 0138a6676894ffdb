"""The logger that plug-ins are handed."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor

from stretto.arguments import require
from stretto.core.copies import Fields
from stretto.errors import ConfigError, warn
from stretto.events import ON_OWN_DATA, Event
from stretto.mean import Mean
from stretto.state.media import MOST_IMAGES, Media, as_images, as_rows
from stretto.time.units import COUNTERS

_RESERVED = (*COUNTERS, "discarded", "discarded_steps", "media_files")


class Logged(NamedTuple):
    """A mean on its way to being merged with others of its name.

    Attributes:
        of_step: Whether it was logged as a plain number, which is merged only with the others of its step.
    """

    name: str
    value: float | Tensor
    terms: float | Tensor
    of_step: bool = False


def merged(*sources: Mapping[str, float]) -> dict[str, float]:
    """All the values by name. Of two that differ under one name the first keeps it, and the next gets `name_2`."""
    values: dict[str, float] = {}
    for source in sources:
        for name, value in source.items():
            if name not in values:
                values[name] = value
            elif not _is_same(values[name], value):
                numbered = (f"{name}_{number}" for number in itertools.count(2))
                free = next(other for other in numbered if not any(other in taken for taken in (values, *sources)))
                values[free] = value
                warn(f"Two different values are logged as {name!r}, so the second is kept as {free!r}. Rename it.")
    return values


def _is_same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6) or (math.isnan(first) and math.isnan(second))


def averaged(numbers: Iterable[Logged]) -> dict[str, float]:
    """The weighted average of each name's values, which must be on the host. Equal values stay exactly as they are."""
    sums, values = MeanSums(), defaultdict[str, list[Any]](list)
    for number in numbers:
        sums.add(number.name, float(number.value), float(number.terms))
        values[number.name].append(number.value)
    return {name: values[name][0] if len(set(values[name])) == 1 else mean for name, mean in sums.means().items()}


class MeanSums(dict[str, list[float]]):
    """For each name, the sum of its terms and how many they are."""

    def add(self, name: str, value: float, count: float) -> None:
        sums = self.setdefault(name, [0.0, 0.0])
        if count:  # A mean of no terms may be NaN.
            sums[0] += value * count
            sums[1] += count

    def merge(self, other: Mapping[str, Iterable[float]]) -> None:
        for name, (total, count) in other.items():
            sums = self.setdefault(name, [0.0, 0.0])
            sums[0] += total
            sums[1] += count

    def means(self) -> dict[str, float]:
        """One with no terms is NaN."""
        return {name: total / count if count else math.nan for name, (total, count) in self.items()}


class Logger:
    """Takes the numbers, images and tables that plug-ins and evaluators log. They go into the next log line."""

    def __init__(
        self, samples: Callable[[], int] = lambda: 1, step: Callable[[], int] = lambda: 0, phases: Iterable[str] = ()
    ) -> None:
        self._samples, self._step = samples, step
        self._losses = [f"train/{phase}/loss" for phase in phases] or ["train/loss"]
        self._media: list[Media] = []  # It is replaced as it grows, so an old one serves as a mark.
        self._event: Event | None = None  # The one whose plug-ins are running.
        self._media_kinds: dict[str, str] = {}
        self.pending: dict[str, float | Tensor] = {}
        self.means: list[Logged] = []

    def _copy(self) -> Fields:
        """Restoring it forgets all that is logged from now on."""
        return Fields(self, "pending", "means", "_media")

    def _take_means(self) -> list[Logged]:
        means, self.means = self.means, []
        return means

    def log_metrics(self, metrics: Mapping[str, float | Tensor]) -> None:
        """Logs numbers, without waiting for the device.

        The log line shows the latest value of each, averaged over the processes. A value that is logged from
        `AFTER_DATALOADER` to `AFTER_BACKWARD` is first averaged over its step's microbatches, weighted by their
        samples.

        A `Mean` is averaged over all the microbatches, processes and steps that the line covers. In an evaluation, it
        is averaged over the whole evaluation.

        Args:
            metrics: A dict from each name to a number, a tensor with one element, or a `Mean`.
        """
        for name, value in metrics.items():
            if not isinstance(name, str) or name in _RESERVED:
                raise ConfigError(f"A metric can't be called {name!r}. Use a string other than {', '.join(_RESERVED)}.")
            # Tensors are copied, since their owner may write to them before the line is written.
            if isinstance(value, Mean):
                if name in self._losses:
                    raise ConfigError(f"A Mean called {name!r} would be averaged into the Trainer's own. Rename it.")
                count = self._samples() if value.count is None else value.count
                self.means.append(
                    Logged(name, value.detach().clone(), count.clone() if isinstance(count, Tensor) else count)
                )
            elif self._event in ON_OWN_DATA:
                self.means.append(Logged(name, _number(name, value), self._samples(), of_step=True))
            else:
                self.pending[name] = _number(name, value)

    def log_images(self, name: str, images: Any) -> None:
        """Logs images, as one grid, for the current step. It needs Pillow.

        Args:
            name: The name of the grid.
            images: One image, a batch or a list. An image is a Pillow image, or a tensor or an array with 1, 3 or 4
                channels. Bytes are used as they are. Other values are taken to run from 0 to 1, and that range is
                widened if any lie outside it.
        """
        require("PIL", "images", "log_images")
        media = Media(name, "images", self._step(), as_images(name, images))
        if sum(len(earlier.items) for earlier in self._media if earlier[:3] == media[:3]) <= MOST_IMAGES:
            self._add_media(media)

    def log_table(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Logs a table for the current step.

        Args:
            name: The name of the table.
            rows: A dict for each row, from column names to cells. A cell is text, a number, a tensor, a list or a dict.
        """
        self._add_media(Media(name, "table", self._step(), as_rows(name, rows)))

    def _add_media(self, media: Media) -> None:
        if not isinstance(media.name, str) or not media.name:
            raise ConfigError(f'Images and tables need a name, such as "samples", but got {media.name!r}.')
        if self._media_kinds.setdefault(media.name, media.kind) != media.kind:
            raise ConfigError(f"{media.name!r} is the name of both images and a table. Give each its own.")
        if any(map(len, media.items)):
            self._media = [*self._media, media]


def _number(name: str, value: Any) -> float | Tensor:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().reshape(()).clone()
    if isinstance(value, (int, float)):
        return value
    if isinstance(value, Real):
        return float(value)
    found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
    raise ConfigError(f"The metric {name!r} is {found}. Log a number or a one-element tensor.")
