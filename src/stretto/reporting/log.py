"""Gathers what the steps report into metrics lines, with one device read for each line."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from stretto.core.device_queue import DeviceQueue
from stretto.data.spec import Count
from stretto.errors import DataError, NonFiniteError, listed, warn
from stretto.optim import Gate
from stretto.parallel import Strategy
from stretto.reporting.history import MEDIA_KEY
from stretto.reporting.media import MediaFiles
from stretto.state import Logger, RunState
from stretto.state.logger import Logged, MeanSums, averaged, merged

MOST_DISCARDED_IN_A_ROW = 50
_FEW_OVERFLOWS = 3
"""An fp16 run this short only tries the script out, and may well end before it has found its loss scale."""
_FEW_EMPTY_STEPS, _MOST_EMPTY_STEPS = 3, 100
"""How many steps with no terms a run may begin with: if they are all of its data, and if more is still to come."""
_SAVED = ("sums", "latest", "discarded", "culprits", "total_discarded", "in_a_row", "most_in_a_row", "empty_steps")

_Label = tuple[str, bool]
"""The fields of a `Logged` that never wait on the device."""


class _Step(NamedTuple):
    """A step's result, as one process has read it. It is `discarded` if it was not finite, or else for `reasons`."""

    number: int
    phase: str
    discarded: bool
    loss: float
    terms: float
    means: list[Logged]
    non_finite: bool
    reasons: list[str]


class TrainingLog:
    """The values since the last metrics line.

    Args:
        observe: Is told each step's number, phase and loss, and whether it was non-finite, once they have been read.
    """

    def __init__(
        self,
        saved: RunState,
        logger: Logger,
        results: DeviceQueue,
        gate: Gate,
        parallel: Strategy,
        media: MediaFiles,
        observe: Callable[[int, str, float | None, bool], None] | None = None,
    ) -> None:
        self._saved, self._logger, self.results, self._gate = saved, logger, results, gate
        self._channel, self._topology, self._observe = parallel.channel, parallel.topology, observe
        self._media_files = media
        self._media: list[dict[str, Any]] = []
        self._has_unsettled_steps = False
        self._steps: list[_Step] = []
        self._sums = MeanSums()
        self._latest: dict[str, float] = {}
        self._discarded: list[int] = []
        self._culprits: list[str] = []
        self._reasons: dict[str, list[int]] = {}
        self._total_discarded = 0
        self._in_a_row: dict[str, int] = {}
        self._most_in_a_row = 0
        self._empty_steps: int | None = 0  # None from the first step that has something to learn from.

    def add_step(
        self,
        phase: str | None,
        loss: Tensor | None,
        terms: Count,
        parts: Sequence[Logged],
        found_inf: Tensor,
        reasons: Mapping[str, Tensor],
    ) -> None:
        """Queue this process's share of a step's loss, the global batch's terms, and the loss's parts."""
        values, labels = [found_inf, terms, 0.0 if loss is None else loss, *reasons.values()], []
        if parts or self._logger.means:
            means = [*(part._replace(name=_prefix(phase) + part.name) for part in parts), *self._logger._take_means()]
            values, labels = values + _numbers(means), _labels(means)
        number = self._saved.clock.timer.counts.batch + 1
        self.results.put(values, partial(self._receive, number, phase or "", labels, [*reasons]))
        self._has_unsettled_steps = True

    def _receive(
        self,
        number: int,
        phase: str,
        labels: list[_Label],
        reasons: list[str],
        values: list[float],
    ) -> None:
        found_inf, terms, loss, *numbers = values
        held = [reason for reason, flag in zip(reasons, numbers, strict=False) if flag] if reasons else []
        dropped, means = "" in held, _read(labels, numbers[len(reasons) :]) if labels else []
        if not dropped:
            self._saved.scaler.observe(bool(found_inf))
        discarded, held = dropped or bool(found_inf), held[1:] if dropped else []
        self._steps.append(_Step(number, phase, discarded, loss, terms, means, bool(found_inf), held))

    @property
    def has_news(self) -> bool:
        logged = self._logger.pending or self._logger.means or self._logger._media
        return bool(self._has_unsettled_steps or self._sums or self._latest or self._media or logged)

    def rewind_media(self, flush_log: Callable[[], None]) -> None:
        """Remove the files of the steps that are about to be trained again."""
        self._media_files.rewind(self._saved.clock.timer.counts.batch, self._media, flush_log)

    def line(
        self, evaluation: Mapping[str, float] | None = None, scores: Mapping[str, float] | None = None
    ) -> dict[str, Any]:
        """The next metrics line. A value that is not finite is None. Call `clear` once it is safely written.

        `scores` are those of the training metrics.
        """
        self._has_unsettled_steps |= evaluation is not None  # A save may have come between it and its step.
        self.settle()
        self._media_files.flush()
        position = {} if self._saved.feed is None else self._saved.feed.metrics()
        training = merged(self._sums.means(), scores or {}, self._latest)
        # An evaluation's results come last in the line, and keep their names.
        line = self.bare_line(position | training | merged(evaluation or {}, training))
        if self._discarded:
            line["discarded"] = {"steps": self._discarded, "non_finite": self._culprits}
            if self._reasons:
                line["discarded"]["reasons"] = self._reasons
        if self._media:
            line[MEDIA_KEY] = self._media
        return line

    def clear(self) -> None:
        """Forget what the last `line` showed."""
        self._sums, self._latest, self._media = MeanSums(), {}, []
        self._discarded, self._culprits, self._reasons = [], [], {}

    def bare_line(self, values: Mapping[str, float]) -> dict[str, Any]:
        """A line of the time and these values alone, for which no other process is needed."""
        counts = self._saved.clock.timer.counts
        line: dict[str, Any] = {
            "batch": counts.batch,
            "epoch": counts.epoch,
            "sample": counts.sample,
            "token": counts.token,
            "seconds": round(counts.seconds, 6),
        }
        for name, value in values.items():
            line[name] = value if math.isfinite(value) else None
        line["discarded_steps"] = self._total_discarded
        return line

    def report_discards(self, line: Mapping[str, Any]) -> str | None:
        """Warn of the steps that `line` says were discarded, or raise if there were too many in a row.

        Some are meant: by an algorithm, or in fp16 to find the scale. Their report is returned, with no warning.
        """
        if "discarded" not in line:
            return None
        reasons, culprits = line["discarded"].get("reasons", {}), line["discarded"]["non_finite"]
        meant = " ".join(f"Discarded {_steps(steps)}: {reason}." for reason, steps in reasons.items())
        explained = {step for steps in reasons.values() for step in steps}
        steps = [step for step in line["discarded"]["steps"] if step not in explained]
        if not steps and not culprits:
            return meant
        steps = steps or line["discarded"]["steps"]  # One phase was not finite, and another discarded.
        cause = f"non-finite values in {listed(culprits)}" if culprits else "an overflow of the gradients' total norm"
        in_a_row, self._most_in_a_row = self._most_in_a_row, 0
        if in_a_row >= MOST_DISCARDED_IN_A_ROW:
            raise NonFiniteError(
                f"{in_a_row} steps in a row were discarded, the last of them step {steps[-1]}, for {cause}. "
                "Their updates were not applied. Check the data for NaN, lower the learning rate, or use "
                'precision="bf16" or "fp32".'
            )
        report = f"Discarded {_steps(steps)} for {cause}."
        if self._saved.scaler.scaling or self._channel.rank:
            return f"{report} {meant}".strip()
        warn(f"{report} No update was made from those gradients.", RuntimeWarning, stacklevel=2)
        return meant

    def check_something_was_learnt(self) -> None:
        """Batches without labels and discarded steps are ordinary, but a run that has had no others is refused."""
        clock = self._saved.clock
        steps, scaling = clock.timer.counts.batch, self._saved.scaler.scaling
        spared = _FEW_OVERFLOWS if scaling else 0
        if clock.finished and self._total_discarded >= steps > spared and all(self._in_a_row.values()):
            scale = ", or start from a lower loss scale with scaler=LossScaleOptions(initial=...)" * scaling
            raise NonFiniteError(
                f"Every step was discarded for non-finite values, {steps} in all, so nothing was learnt. Check the "
                f"data, model and loss{scale}."
            )
        has_seen_all = clock.finished or clock.timer.counts.epoch
        if (self._empty_steps or 0) > (_FEW_EMPTY_STEPS if has_seen_all else _MOST_EMPTY_STEPS):
            raise DataError(
                f"The loss has had no terms in any of the {steps} steps so far, so there is nothing "
                "to learn from. Check that the labels are not all ignored, as when truncation cuts off every answer, "
                "and check any count that you give. If the labelled samples come later, shuffle the data."
            )

    def state_dict(self) -> dict[str, Any]:
        """What has been gathered since the last line. It reads the device, and writes the media that it names."""
        self.settle()
        self._media_files.flush()
        return copy.deepcopy(
            {name: getattr(self, f"_{name}") for name in _SAVED}
            | {"sums": dict(self._sums), "media": self._media, "reasons": self._reasons}
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.results.read()
        self._steps, self._has_unsettled_steps, self._logger.pending = [], False, {}
        for name in _SAVED:
            setattr(self, f"_{name}", copy.deepcopy(state[name]))
        self._sums, self._logger.means = MeanSums(self._sums), []
        self._reasons = copy.deepcopy(state["reasons"])
        self._media, self._logger._media = copy.deepcopy(state["media"]), []
        self._media_files.discard_unwritten()

    def settle(self) -> None:
        """Read everything that waits on the device, and fold it into the sums."""
        latest = (self._optimization() if self._has_unsettled_steps else {}) | self._logger.pending
        means, self._logger.pending, logged = self._logger._take_means(), {}, list[float]()
        self.results.put([*latest.values(), *_numbers(means)], logged.extend)
        self.results.read()
        together = self._has_unsettled_steps
        steps, self._steps, self._has_unsettled_steps = self._steps, [], False
        media, self._logger._media = [item.on_host() for item in self._logger._media], []
        own = steps, dict(zip(latest, logged, strict=False)), _read(_labels(means), logged[len(latest) :]), media
        everyone = self._channel.gather(own) if together else [own]
        shares = self._topology.per_share(everyone)
        peers = self._topology.peers
        for by_rank in zip(*(rank_steps for rank_steps, *_ in everyone), strict=True):
            step = by_rank[0]
            reasons = sorted({reason for result in by_rank for reason in result.reasons}) if step.discarded else []
            self._count(step, reasons)
            total = sum([result.loss for result in by_rank]) / peers  # Any one of them may have met a NaN.
            loss = Logged(f"{_prefix(step.phase)}loss", total, step.terms)
            means = [loss] + [mean for result in by_rank[::peers] for mean in result.means]
            self._add(means, step.discarded)
            if self._empty_steps is not None and not step.discarded:
                parts = (mean for mean in means if mean.name.startswith(loss.name))
                self._empty_steps = None if total or any(part.terms for part in parts) else self._empty_steps + 1
            if self._observe is not None:
                self._observe(step.number, step.phase, float(loss.value) if step.terms else None, step.non_finite)
        self._add([mean for _, _, later, _ in everyone for mean in later], discarded=False)
        self._latest |= averaged(Logged(*item, terms=1) for _, values, *_ in everyone for item in values.items())
        self._media += self._media_files.add([rank_media for *_, rank_media in shares])
        if any(step.non_finite for step in steps):
            own_names = self._gate.take_non_finite()
            found = [name for names in self._channel.gather(own_names) for name in names]
            # In the model's order, not that of discovery, which depends on when a save or a stop made it look.
            names = [*self._gate.parameters, *self._gate.buffers.places]
            order = {name: place for place, name in enumerate(names)}
            self._culprits = sorted({*self._culprits, *found}, key=lambda name: (order.get(name, len(order)), name))

    def _add(self, means: Sequence[Logged], discarded: bool) -> None:
        if numbers := [mean for mean in means if mean.of_step]:
            self._latest |= averaged(numbers)
        for name, value, count, _ in (mean for mean in means if not mean.of_step):
            # A discarded step is reported as such; its NaN would only hide the other steps' losses.
            is_left_out = discarded and not math.isfinite(value)
            self._sums.add(name, float(value), 0 if is_left_out else float(count))

    def _count(self, step: _Step, reasons: Sequence[str]) -> None:
        """A step counts once, however many of its phases were discarded."""
        in_a_row = self._in_a_row.get(step.phase, 0) + step.non_finite if step.discarded else 0
        self._in_a_row[step.phase] = in_a_row
        for reason in reasons:
            if step.number not in (steps := self._reasons.setdefault(reason, []))[-1:]:
                steps.append(step.number)
        self._most_in_a_row = max(self._most_in_a_row, in_a_row)
        if step.discarded and step.number not in self._discarded[-1:]:
            self._total_discarded += 1
            self._discarded.append(step.number)

    def _optimization(self) -> dict[str, float | Tensor]:
        """The first group's rate as `lr`, each group's if there are several, and the loss scale."""
        rates = [
            group["lr"] for optimizer in self._saved.optimizers for group in optimizer.param_groups if "lr" in group
        ]
        rates = [rate for rate in rates if rate is not None]
        rates = [rate.detach().reshape(()) if isinstance(rate, Tensor) else float(rate) for rate in rates]
        values = {"lr": rates[0]} if rates else {}
        if len(rates) > 1:
            values |= {f"lr/{index}": rate for index, rate in enumerate(rates)}
        if (scaler := self._saved.scaler).scaling:
            values["loss_scale"] = scaler.factor[0]
        return values


def _prefix(phase: str | None) -> str:
    return f"train/{phase}/" if phase else "train/"


def _labels(means: Sequence[Logged]) -> list[_Label]:
    return [(mean.name, mean.of_step) for mean in means]


def _numbers(means: Sequence[Logged]) -> list[float | Tensor]:
    return [number for mean in means for number in (mean.value, mean.terms)]


def _read(labels: Sequence[_Label], numbers: Sequence[float]) -> list[Logged]:
    rows = zip(labels, numbers[::2], numbers[1::2], strict=True)
    return [Logged(name, value, terms, of_step) for (name, of_step), value, terms in rows]


def _steps(numbers: list[int]) -> str:
    return f"step{'s' * (len(numbers) > 1)} {listed(numbers)}"
