"""Gathers what the steps report into metrics lines, with one device read for each line."""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from stretto.device_queue import DeviceQueue
from stretto.errors import NonFiniteError
from stretto.optim import Gate
from stretto.parallel import Channel
from stretto.state import Logger, RunState

_MOST_DISCARDED_IN_A_ROW = 50
_SAVED = ("sums", "latest", "discarded", "culprits", "total_discarded", "in_a_row", "most_in_a_row")


class TrainingLog:
    """The values since the last metrics line."""

    def __init__(
        self, saved: RunState, logger: Logger, results: DeviceQueue, gates: Sequence[Gate], channel: Channel
    ) -> None:
        self._saved, self._logger, self._results, self._gates, self._channel = saved, logger, results, gates, channel
        self._has_unsettled_steps = False
        self._steps: list[tuple[int, bool, float, dict[str, float]]] = []
        self._sums: dict[str, list[float]] = {}
        self._latest: dict[str, float] = {}
        self._discarded: list[int] = []
        self._culprits: list[str] = []
        self._total_discarded = 0
        self._in_a_row = 0
        self._most_in_a_row = 0

    def add_step(self, losses: Mapping[str, Tensor], terms: float | Tensor, found_inf: Tensor) -> None:
        """Queue a step's mean losses by metric name, the number of terms in them, and whether it was discarded."""
        receive = partial(self._receive, self._saved.clock.timer.counts.batch + 1, tuple(losses))
        self._results.put((found_inf, terms, *losses.values()), receive)
        self._has_unsettled_steps = True

    def _receive(self, step: int, names: Sequence[str], values: list[float]) -> None:
        discarded, terms, *losses = values
        self._saved.scaler.observe(bool(discarded))
        self._steps.append((step, bool(discarded), terms, dict(zip(names, losses, strict=True))))

    @property
    def has_news(self) -> bool:
        return bool(self._has_unsettled_steps or self._sums or self._latest or self._logger.pending)

    def line(self, evaluation: Mapping[str, float] | None = None) -> dict[str, Any]:
        """The next metrics line. A value that is not finite is None."""
        self._settle()
        counts = self._saved.clock.timer.counts
        values = {name: total / terms if terms else math.nan for name, (total, terms) in self._sums.items()}
        values |= self._latest
        values |= evaluation or {}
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
        if self._discarded:
            line["discarded"] = {"steps": self._discarded, "non_finite": self._culprits}
        self._sums, self._latest, self._discarded, self._culprits = {}, {}, [], []
        return line

    def report_discards(self, line: Mapping[str, Any]) -> str | None:
        """Warn of the steps that `line` says were discarded, or raise if there were too many in a row.

        In fp16 some are part of finding the scale, so the report is returned, to be shown without a warning.
        """
        if "discarded" not in line:
            return None
        steps, culprits = line["discarded"]["steps"], line["discarded"]["non_finite"]
        cause = f"non-finite values in {_some(culprits)}" if culprits else "an overflow of the gradients' total norm"
        in_a_row, self._most_in_a_row = self._most_in_a_row, 0
        if in_a_row >= _MOST_DISCARDED_IN_A_ROW:
            raise NonFiniteError(
                f"{in_a_row} steps in a row were discarded, the last of them step {steps[-1]}, for {cause}. "
                "Their updates were not applied. Check the data for NaN, lower the learning rate, or use "
                'precision="bf16" or "fp32".'
            )
        report = f"Discarded step{'s' * (len(steps) > 1)} {_some(steps)} for {cause}."
        if self._saved.scaler.scaling or self._channel.rank:
            return report
        warnings.warn(f"{report} No update was made from those gradients.", RuntimeWarning, stacklevel=2)
        return None

    def state_dict(self) -> dict[str, Any]:
        """What has been gathered since the last line. It reads the device."""
        self._settle()
        return copy.deepcopy({name: getattr(self, f"_{name}") for name in _SAVED})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._results.read()
        self._steps, self._has_unsettled_steps, self._logger.pending = [], False, {}
        for name in _SAVED:
            setattr(self, f"_{name}", copy.deepcopy(state[name]))

    def _settle(self) -> None:
        """Read everything that waits on the device, and fold it into the sums."""
        latest = (self._optimization() if self._has_unsettled_steps else {}) | self._logger.pending
        self._logger.pending, logged = {}, list[float]()
        self._results.put(list(latest.values()), logged.extend)
        self._results.read()
        steps, self._steps, self._has_unsettled_steps, known = self._steps, [], False, len(self._discarded)
        own = [losses for *_, losses in steps], dict(zip(latest, logged, strict=True))
        shares = self._channel.gather(own) if steps else [own]
        for index, (step, discarded, terms, _) in enumerate(steps):
            self._count(step, discarded)
            for name in dict.fromkeys(name for losses, _ in shares for name in losses[index]):
                loss = sum(losses[index].get(name, 0.0) for losses, _ in shares)
                sums = self._sums.setdefault(name, [0.0, 0.0])
                # A discarded step is reported as such; its NaN would only hide the other steps' losses.
                if terms and (math.isfinite(loss) or not discarded):
                    sums[0] += loss * terms
                    sums[1] += terms
        for _, values in reversed(shares):  # Where processes log under one name, the first one's value stands.
            self._latest.update(values)
        if len(self._discarded) > known:
            own_names = [name for gate in self._gates for name in gate.take_non_finite()]
            found = [name for names in self._channel.gather(own_names) for name in names]
            # In the model's order, not that of discovery, which depends on when a save or a stop made it look.
            names = [name for gate in self._gates for name in (*gate.parameters, *gate.buffers.places)]
            order = {name: place for place, name in enumerate(names)}
            self._culprits = sorted({*self._culprits, *found}, key=lambda name: (order.get(name, len(order)), name))

    def _count(self, step: int, discarded: bool) -> None:
        self._in_a_row = self._in_a_row + 1 if discarded else 0
        if discarded:
            self._total_discarded += 1
            self._most_in_a_row = max(self._most_in_a_row, self._in_a_row)
            self._discarded.append(step)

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


def _some(items: list[Any], most: int = 6) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"
