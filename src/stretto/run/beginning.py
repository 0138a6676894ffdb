"""Puts a run back as the script built it.

A restore expects that, and only adds to it. So one that goes back in time would otherwise keep what came later.
"""

from copy import deepcopy

from stretto.checkpoint.portable import Portable
from stretto.run.as_built import plain_names
from stretto.run.description import writable_settings
from stretto.run.restore import may_add_groups, moves_setting
from stretto.run.run import Run


class Beginning:
    """Notes what a checkpoint may leave out, as it is now."""

    def __init__(self, run: Run) -> None:
        self._run, built = run, run.as_built
        inner = (each for attributes in built.optimizers for each in attributes.inner_optimizers)
        self._groups = [
            (optimizer, [deepcopy(group | {"params": None}) for group in optimizer.param_groups])
            for optimizer in (*run.saved.optimizers, *inner)
        ]
        portable = Portable(plain_names(run.saved), run.parallel.device)
        self._attributes = [(each, each.plain_values(portable)) for each in (*built.optimizers, *built.schedulers)]
        self._rates = deepcopy(run.step.rates.state_dict())
        self._settings = writable_settings(run.saved, run.around.eval_feeds)

    def return_to(self) -> None:
        run = self._run
        forget_updates(run)
        for optimizer, groups in self._groups:
            for group, options in zip(optimizer.param_groups, deepcopy(groups), strict=False):
                options["params"] = group["params"]
                group.clear()
                group.update(options)
        portable = Portable(plain_names(run.saved), run.parallel.device)
        for attributes, values in self._attributes:
            attributes.reset(values, portable)
        run.step.rates.load_state_dict(deepcopy(self._rates))
        for key, value in writable_settings(run.saved, run.around.eval_feeds).items():
            if value != self._settings[key] and moves_setting(run, key):
                setattr(run.state, key, self._settings[key])


def forget_updates(run: Run) -> None:
    """Drop the optimizers' state, and the groups that algorithms have added. Groups that the script has added stay."""
    described = run.around.description["optimizers"]
    for optimizer, attributes, built in zip(run.saved.optimizers, run.as_built.optimizers, described, strict=True):
        for member in (optimizer, *attributes.inner_optimizers):
            member.state.clear()
        if may_add_groups(run):
            del optimizer.param_groups[len(built["groups"]) :]
