"""Chooses how each objective's gradient is found when a batch is split, and keeps checking that choice.

The counted method ("terms") takes one pass, so it is used for as long as the loss is a sum of means and passes the
gradient check. Any other loss gets the whole-batch method ("batch"), and the run then stays on that.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from stretto.errors import ConfigError
from stretto.objective.collectives import OwnCollectives
from stretto.objective.objective import Objective
from stretto.state import RunState
from stretto.step.gradient_check import Verdict
from stretto.step.trials import Trials

_GROWTH = 32
"""One of torch's own losses is checked in steps 1, 32, 1024 and so on. More would cost a tiny model over 1%."""
_GROWTH_OF_OWN_LOSS = 4
"""The user's is checked in steps 1, 2, 8, 32 and so on, since a weight that starts at zero hides its term."""
_NAMES = {
    "terms": "each microbatch is weighted by its loss terms",
    "batch": "the loss runs on the whole batch",
    "microbatch": "each microbatch's loss is weighted by its samples",
}


@dataclass(slots=True)
class _Checks:
    """When one objective is checked.

    Attributes:
        next_step: The first step in which a check is due.
        split: How batches were divided at the last check.
        unpassed_step: The step of a check that crashed. If that step fails too and is taken again, so is the check.
    """

    next_step: int = 0
    split: list[int] | None = None
    unpassed_step: int | None = None


class MethodChoice:
    """Sets each objective's `method`. All processes must call it alike, and they all come to the same choice.

    Args:
        splits_as_needed: Whether `grad_accum` is "auto", so that each process may raise it by itself.
    """

    def __init__(self, saved: RunState, trials: Trials, splits_as_needed: bool) -> None:
        self._saved, self._trials, self._splits_as_needed = saved, trials, splits_as_needed
        self._checks: defaultdict[Objective, _Checks] = defaultdict(_Checks)
        self._earlier_reasons: dict[Objective, str] = {}

    @property
    def leaves_shares_whole(self) -> bool:
        """Whether each process takes its share of a batch in one pass."""
        return self._split[1] == 1

    @property
    def _is_alone(self) -> bool:
        return self._trials.parallel.channel.size == 1

    @property
    def _split(self) -> list[int]:
        """The numbers of processes and microbatches, with 0 for "auto". A change calls for a check."""
        return [self._trials.parallel.topology.data_size, 0 if self._splits_as_needed else self._saved.grad_accum]

    def learn(self, objective: Objective, learn: Callable[[], None]) -> None:
        """Run the trial passes in `learn`, and find out from them whether the loss calls collectives itself."""
        parallel = self._trials.parallel
        if not self._is_alone and not objective.calls_collectives:
            with OwnCollectives() as collectives:  # type: ignore[no-untyped-call]
                learn()
            if not any(parallel.channel.exchange([collectives.happened])[0]):
                return
            objective.calls_collectives = parallel.lockstep = True
            if objective.loss_over == "auto":
                objective.method, objective.reason = "microbatch", "the loss calls collectives itself"
        learn()

    def choose(self, objective: Objective, check: Callable[[bool], Verdict]) -> None:
        """Settle the method for a step that is split. `check` is told whether this is the first check."""
        if objective.method != "terms":
            return
        why = objective.counting.why_uncounted if objective.counting.uncounted else None
        if (why := why or self._earlier_reasons.get(objective)) and objective.loss_over == "auto":
            self.give_up_counting(objective, why)
            return
        checks, step = self._checks[objective], self._saved.clock.timer.counts.batch + 1
        is_first = checks.split != self._split
        if not is_first and step < checks.next_step and step != checks.unpassed_step:
            return
        verdict = check(is_first)
        if verdict.kind == "failed":
            self.give_up_counting(objective, verdict.reason)
            return
        checks.split = self._split
        checks.next_step, growth = (2, _GROWTH_OF_OWN_LOSS) if objective.may_grow else (_GROWTH, _GROWTH)
        while checks.next_step <= step:
            checks.next_step *= growth
        if verdict.kind == "passed":
            checks.unpassed_step = None
            objective.reason = f"the loss is a sum of means, and passed the gradient check in step {step}"
        else:
            checks.unpassed_step = step if verdict.kind == "crashed" else None
            checks.next_step = min(checks.next_step, 2 * step) if verdict.kind == "unclear" else checks.next_step
            objective.reason = f"the loss is seen to be a sum of means. It is not checked: {verdict.reason}"

    def give_up_counting(self, objective: Objective, why: str) -> None:
        """Use the whole-batch method from this step on, unless the user has forbidden that."""
        if objective.loss_over != "auto":
            raise ConfigError(
                f'With loss_over="{objective.loss_over}" the gradient would depend on how the batch is split, because '
                f"{why}. Leave loss_over out, and the loss is run on the whole batch. If it is a mean of independent "
                "terms, return a stretto.Mean that has its count."
            )
        objective.method, objective.reason = "batch", why

    def explain(self, objective: Objective, phase: str | None) -> str:
        title = "Split batches" if phase is None else f"Split batches in the phase {phase!r}"
        if objective.loss_over != "auto":
            return f'{title}: {_NAMES[objective.method]}, because loss_over="{objective.loss_over}".'
        if objective.reason is None:
            return f"{title}: the method is chosen in the first step that is split."
        return f"{title}: {_NAMES[objective.method]}, because {objective.reason}."

    def state_dict(self, objective: Objective) -> dict[str, Any]:
        chosen = {"loss_over": objective.loss_over, "method": objective.method, "reason": objective.reason}
        reductions = {key: dict(kinds) for key, kinds in objective.counting.reductions.items()}
        return chosen | {
            "checks": asdict(self._checks[objective]),
            "was_alone": self._is_alone,
            "reductions": reductions,
        }

    def load_state_dict(self, objective: Objective, state: Mapping[str, Any]) -> None:
        """Whether a loss calls collectives depends on the processes, so each run finds that out for itself."""
        if state["loss_over"] != objective.loss_over or "microbatch" in (state["method"], objective.method):
            return
        if state["was_alone"] and not self._is_alone and objective.loss_over == "auto":
            if state["method"] == "batch":  # That holds only if no collective shows up, now that there are others.
                self._earlier_reasons[objective] = state["reason"]
        else:
            objective.method, objective.reason = state["method"], state["reason"]
            self._checks[objective] = _Checks(**state["checks"])
            objective.counting.reductions = {key: Counter(kinds) for key, kinds in state["reductions"].items()}
