"""The search for the speed options that suit a job."""

import gc
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch

from stretto import Access, Algorithm, ConfigError, Event, NonFiniteError, State, arguments
from stretto.run.trial import listed_plugins
from stretto.state import Logger
from stretto.tuning.speed_options import OPTIONS, Option, as_arguments, as_python, as_run_file, worth_trying
from stretto.tuning.timing import FEWEST_ROUNDS, Comparison, compare, timed_run

_ROUNDING = 0.02
"""How far rounding alone may move the first losses, as a share of their size. It leaves room for bf16."""

_Options = tuple[Option, ...]


@dataclass(frozen=True)
class Fastest:
    """The result of `find_fastest`.

    Attributes:
        arguments: The Trainer arguments to change, as in `Trainer(**given | found.arguments)`. It is empty if no option
            was clearly faster.
        ratio: The time of a step with those arguments, divided by its time without them.
        report: The text that was printed.
    """

    arguments: dict[str, Any]
    ratio: float
    report: str = field(repr=False)


def find_fastest(*, rounds: int = 15, skip: str | Iterable[str] = (), **trainer_arguments: Any) -> Fastest:
    """Times the options that could speed up a job, and prints a table and the arguments to add.

    Each option is timed in alternation with the unchanged job, and then on top of the best options so far. It is
    recommended only if its gain is larger than the noise in the timing, and its first losses agree with the job's.

    It trains copies, so your model, optimizers and data are left as they were. It needs memory for two copies, and runs
    in a single process.

    Args:
        rounds: How many times each side of a comparison is timed, for about a quarter of a second each. More rounds can
            detect smaller gains.
        skip: Options not to try: `"replay"`, `"compile"`, `"blocks"`, `"tf32"`, `"bf16"`, `"ChannelsLast"`,
            `"OneDNNLinear"` or `"ChunkedLoss"`.
        **trainer_arguments: The Trainer's arguments for the real run. Its schedules, duration, callbacks, evaluation
            and `run_dir` are ignored.
    """
    if arguments.count(rounds, "find_fastest's rounds") < FEWEST_ROUNDS:
        raise ConfigError(f"It takes at least {FEWEST_ROUNDS} rounds to tell a gain from noise, but got {rounds}.")
    skipped = [skip] if isinstance(skip, str) else list(skip)
    if unknown := [name for name in skipped if name not in OPTIONS]:
        raise ConfigError(f"There is no option {unknown[0]!r} to skip. They are: {', '.join(OPTIONS)}.")
    search = _Search(trainer_arguments, rounds)
    best, ratio = search.best_of([OPTIONS[name] for name in search.suitable if name not in skipped])
    if best:
        has_algorithms = bool(listed_plugins(trainer_arguments, "algorithms"))
        search.say(f"\nThe fastest takes {ratio:.2f} of the job's step time. In Python:")
        search.say(*(f"    {line}" for line in as_python(best, has_algorithms)), "In a run file:")
        search.say(*(f"    {line}" for line in as_run_file(best, has_algorithms)))
    else:
        search.say("\nNothing was faster beyond the noise, so there is nothing to add.")
    return Fastest(as_arguments(best, trainer_arguments), ratio, "\n".join(search.lines))


class _Search:
    """Making one runs the job as it is, so that its own faults are raised and not blamed on an option."""

    def __init__(self, given: Mapping[str, Any], rounds: int) -> None:
        self._given, self._rounds = given, rounds
        self.lines: list[str] = []
        with timed_run(given) as plain:
            if plain.state.world_size > 1:
                raise ConfigError("find_fastest times one process. Run it without torchrun, on one process's batches.")
            if not any(map(math.isfinite, plain.losses)):
                raise NonFiniteError("No loss of the job's first steps is finite. Check the data, model and loss.")
            self.suitable, self._losses = worth_trying(plain.state, given), plain.losses
            seconds, device = plain.step_seconds(4), plain.state.device
        del plain
        gc.collect()
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            with timed_run({**given, "algorithms": [*listed_plugins(given, "algorithms"), _OtherDraws()]}) as redrawn:
                self._allowed = _ROUNDING + 3 * _drift(redrawn.losses, self._losses)
        self._own_warnings = {str(warning.message) for warning in heard}
        self.say(
            f"On {device}, a step of the job as it is takes about {seconds * 1e3:,.2f} ms. "
            f"An option may move its losses by {self._allowed:.1%}.",
            f"\n{'':<20}{'ms a step':>10}  {'ratio (95% range)':<23}{'start, s':>8}{'losses':>8}",
        )

    def best_of(self, options: Sequence[Option]) -> tuple[_Options, float]:
        self.say("Over the job as it is")
        alone = {option: found for option in options if (found := self._try(option, ())) is not None}
        ranked = sorted(alone, key=lambda option: alone[option].ratio)
        if (first := next((option for option in ranked if alone[option].is_faster), None)) is None:
            return (), 1.0
        best: _Options = (first,)
        ratio, shown = alone[first].ratio, _Options()
        # One that gained nothing alone may gain now, as bf16 does once a replay has taken the host out of the way.
        for option in ranked:
            if option == first or alone[option].is_hopeless or len(option.on_top_of(best)) == 1:
                continue
            if shown != best:
                self.say(f"On top of {', '.join(map(str, shown := best))}")
            if (found := self._try(option, best)) is not None and found.is_faster:
                best, ratio = option.on_top_of(best), ratio * found.ratio
        return best, ratio

    def say(self, *lines: str) -> None:
        self.lines += lines
        print(*lines, sep="\n", flush=True)

    def _try(self, option: Option, held: _Options) -> Comparison | None:
        """Print a row. Returns None for an option that can't be used."""
        gc.collect()  # A Trainer has cycles, and the last ones may hold most of the device's memory.
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            try:
                found, row = self._measure(option.on_top_of(held), held)
            except Exception as error:
                found, row = None, f"failed: {type(error).__name__}: {_first_line(error)}"
        self.say(f"  {option!s:<18}{row}")
        news = (str(warning.message) for warning in heard if issubclass(warning.category, UserWarning | RuntimeWarning))
        if warning := next((message for message in news if message not in self._own_warnings), None):
            self.say(f"    It warned: {_first_line(warning)}")
        return found

    def _measure(self, options: _Options, held: _Options) -> tuple[Comparison | None, str]:
        # The challenger is first, so that it gets the job's first batches even from a stream that can't be copied.
        with timed_run(self._with(options)) as challenger:
            if (drift := _drift(challenger.losses, self._losses)) > self._allowed:
                amount = f"by {drift:.1%}" if math.isfinite(drift) else "to NaN or infinity"
                return None, f"refused: it moves the losses {amount}"
            with timed_run(self._with(held)) as holder:
                found = compare(challenger, holder, self._rounds)
        ratio = f"{found.ratio:.2f} ({found.low:.2f} to {found.high:.2f})"
        verdict = "faster" if found.is_faster else "slower" if found.is_slower else "no clear gain"
        start = challenger.start_seconds(found.step_seconds)
        return found, f"{found.step_seconds * 1e3:>10,.2f}  {ratio:<23}{start:>8.1f}{drift:>8.2%}  {verdict}"

    def _with(self, options: _Options) -> dict[str, Any]:
        return {**self._given, **as_arguments(options, self._given)}


class _OtherDraws(Algorithm):
    """Gives dropout other masks, as compiling or another layout does, to show how far that alone moves the losses."""

    name = "find_fastest's other draws"
    access = {Event.FIT_START: Access()}

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        torch.rand(1001, device=state.device)


def _drift(losses: Sequence[float], reference: Sequence[float]) -> float:
    """The mean distance from the reference's finite losses, as a share of their size."""
    pairs = [(own, other) for own, other in zip(losses, reference, strict=True) if math.isfinite(other)]
    distance, size = fmean(abs(own - other) for own, other in pairs), fmean(abs(other) for _, other in pairs)
    return distance / (size or 1) if math.isfinite(distance) else math.inf


def _first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0][:300]
