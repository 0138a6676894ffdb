"""What is tried once on an objective's first microbatches, apart from its loss: the sharding and the split itself."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from stretto.errors import warn
from stretto.objective.objective import Objective
from stretto.objective.splitting import Portion
from stretto.state import RunState
from stretto.step.trials import Trials, attempt


class Rehearsals:
    """Runs each of its trials once for an objective. All processes must call `run_sharded` and `check_mesh` alike.

    Args:
        audits: Whether to run the checks that no gradient depends on.
    """

    def __init__(self, saved: RunState, trials: Trials, audits: bool) -> None:
        self._saved, self._trials, self._audits = saved, trials, audits
        self._run_sharded: set[Objective] = set()
        self._with_checked_mesh: set[Objective] = set()
        self._has_seen_batch = self._has_warned = False

    def run_sharded(self, objective: Objective, batches: Callable[[], list[Any]]) -> None:
        """Run a sharded model eagerly before its first step.

        That shows which weights FSDP may gather in autocast's type, and whether packed documents are kept apart.
        """
        trials = self._trials
        if trials.parallel.sharded and objective not in self._run_sharded:
            self._run_sharded.add(objective)
            with (
                trials.traceless(seed=0, shaped=trials.needs.algorithms),
                torch.compiler.set_stance("force_eager"),
                warnings.catch_warnings(action="ignore"),  # A loss of the whole batch may object to so few rows.
            ):
                self._try_loss(objective, batches())

    def check_mesh(self, objective: Objective, batches: list[Any]) -> None:
        """Try the layers that a mesh has split on the first of these microbatches, in eval mode."""
        trials = self._trials

        def run_pass() -> None:
            with trials.traceless(seed=0, shaped=trials.needs.algorithms):
                for module in self._saved.models.main.modules():
                    module.training = False
                self._try_loss(objective, batches[:1])

        if self._audits and objective not in self._with_checked_mesh:
            self._with_checked_mesh.add(objective)
            trials.parallel.check_plan(run_pass)

    def warn_of_one_row(self, share: Portion, parts: int, drawn: int | None) -> None:
        """Warn if `grad_accum` can't split a share, because it has one row.

        Args:
            parts: How many microbatches it was cut into.
            drawn: How many samples the loader made it from, if that is known.
        """
        wanted, is_first, self._has_seen_batch = self._saved.grad_accum, not self._has_seen_batch, True
        is_whole = wanted > parts == 1 and (share.samples == 1 < drawn if drawn is not None else is_first)
        if is_whole and self._audits and not self._has_warned:
            self._has_warned = True
            warn(
                f"grad_accum={wanted} can't split this batch, which has one row, so it saves no memory. If a "
                'collator has put several samples into that row, pass batch_spec=BatchSpec(split="samples").',
                stacklevel=2,
            )

    def _try_loss(self, objective: Objective, batches: list[Any]) -> None:
        """The layers have run even if the loss then fails, and a real fault comes up again in the step."""

        def try_loss(batch: Any) -> None:
            attempt(partial(self._trials.loss, objective, batch))

        self._trials.on_each(batches, try_loss, try_loss)
