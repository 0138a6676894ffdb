"""The saved parts of a run that make its updates: optimizers, schedulers, and tensors trained outside any module."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor

from stretto.checkpoint.attributes import Attributes
from stretto.checkpoint.awaited_groups import AwaitedGroups
from stretto.checkpoint.optimizer_state import Portable, add_groups, capture_optimizer, restore_optimizer, sharing_kept
from stretto.errors import CheckpointError, listed
from stretto.events import Event
from stretto.optim.gate import held_by, parameter_names
from stretto.run.half_weights import retype_state
from stretto.run.run import Resume, Run, StateDict, Stateful
from stretto.schedules.rates import scheduled_hyperparameters
from stretto.torch_private.modules import plain_name

_SET_BY_SCHEDULES = {"lr", "initial_lr", "momentum", "betas", "max_lr", "min_lr", "max_momentum", "base_momentum"}


class Optimizers(Stateful):
    """Each optimizer's state, groups and attributes, with those of any optimizers that it wraps."""

    def __init__(self, run: Run) -> None:
        optimizers, portable = run.saved.optimizers, _portable(run)
        self._attributes = [Attributes(optimizer, optimizers, portable) for optimizer in optimizers]
        self._awaited: dict[int, AwaitedGroups] = {}  # By the id of the optimizer.

    def with_inner(self, run: Run) -> list[Any]:
        """The run's optimizers, and then those that they wrap."""
        wrapped = (inner for attributes in self._attributes for inner in attributes.inner_optimizers)
        return [*run.saved.optimizers, *wrapped]

    def state_dict(self, run: Run) -> StateDict:
        portable = _portable(run)

        def capture(optimizer: Any) -> dict[str, Any]:
            entry = capture_optimizer(optimizer, portable)
            if id(optimizer) in self._awaited:
                self._awaited[id(optimizer)].add_to(entry)
            return entry

        entries = [
            capture(optimizer)
            | {"inner": [capture(inner) for inner in attributes.inner_optimizers]}
            | {"attributes": attributes.capture(portable)}
            for optimizer, attributes in zip(run.saved.optimizers, self._attributes, strict=True)
        ]
        return {"optimizers": entries}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        self._awaited = {}
        if "optimizer" in resume.reset:
            return
        portable, rescheduled = _portable(run), is_rescheduled(run, state, resume)
        described = zip(state["settings"]["optimizers"], run.context.description["optimizers"], strict=False)
        entries = zip(run.saved.optimizers, self._attributes, state["optimizers"], described, strict=False)
        for optimizer, attributes, entry, (before, now) in entries:
            if _may_add_groups(run):
                add_groups(optimizer, entry, len(before["groups"]), _unheld(run))
            kept = _kept_hyperparameters(run, entry, before, now, rescheduled) if resume.changes else None
            family = [optimizer, *attributes.inner_optimizers]
            for member, member_entry in zip(family, [entry, *entry["inner"]], strict=False):
                if "optimizers" not in resume.changes:
                    member_entry = self._set_aside_awaited(run, member, member_entry)
                with sharing_kept(family):
                    restore_optimizer(member, member_entry, portable, kept)
            if entry["class"] == type(optimizer).__name__:
                attributes.restore(entry["attributes"], portable, run.settings.checkpoints.allow_changes)
        retype_state(self.with_inner(run), resume.earlier_types)
        run.step.gate.optimizer_state_changed()

    def _set_aside_awaited(self, run: Run, optimizer: Any, entry: StateDict) -> StateDict:
        """Keep what belongs to groups that the script has yet to add, and return the entry without those groups."""
        if not (awaited := AwaitedGroups(optimizer, entry, _unheld(run))).names:
            return entry
        self._awaited[id(optimizer)] = awaited
        return {**entry, "groups": entry["groups"][: len(optimizer.param_groups)]}

    def begin_fit(self, run: Run) -> None:
        """Restore the groups that the script has added since the resume."""
        if self._awaited:
            for awaited in self._awaited.values():
                with sharing_kept(self.with_inner(run)):
                    awaited.restore_arrivals(_portable(run))
            self._awaited = {key: awaited for key, awaited in self._awaited.items() if awaited.names}
            run.step.gate.optimizer_state_changed()

    def begin_steps(self, run: Run) -> None:
        """Refuse to train without the parameters that the saved run was training."""
        names = list(dict.fromkeys(name for awaited in self._awaited.values() for name in awaited.names))
        if names and not run.settings.checkpoints.allow_changes:
            raise CheckpointError(
                f"The saved run was training {listed(names)}, which no optimizer holds now. Add their parameter group "
                "before this call of fit(). To go on without them, pass checkpoints=Checkpoints(allow_changes=True)."
            )
        self._awaited = {}

    def mark(self, run: Run) -> Callable[[], None]:
        optimizers, reset_attributes = self.with_inner(run), _mark_attributes(run, self._attributes)
        marked = [[deepcopy(group | {"params": None}) for group in optimizer.param_groups] for optimizer in optimizers]

        def go_back() -> None:
            self.forget(run)
            for optimizer, groups in zip(optimizers, deepcopy(marked), strict=True):
                for group, options in zip(optimizer.param_groups, groups, strict=False):
                    options["params"] = group["params"]
                    group.clear()
                    group.update(options)
            reset_attributes()

        return go_back

    def forget(self, run: Run) -> None:
        """Drop the optimizers' state, and the groups that algorithms have added. Groups of the script's stay."""
        for optimizer in self.with_inner(run):
            optimizer.state.clear()
        if _may_add_groups(run):
            for optimizer, built in zip(run.saved.optimizers, run.context.description["optimizers"], strict=True):
                del optimizer.param_groups[len(built["groups"]) :]


class LooseTensors(Stateful):
    """The tensors that an optimizer trains and no module holds. They are known only by their place in the optimizer."""

    def state_dict(self, run: Run) -> StateDict:
        return {"loose_tensors": self._by_name(run)}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        values = state["loose_tensors"]
        for name, tensor in self._by_name(run).items():
            if name in values and values[name].shape == tensor.shape:
                tensor.detach().copy_(values[name])
            elif (name in values or "optimizers" not in resume.changes) and not run.settings.checkpoints.allow_changes:
                raise CheckpointError(
                    f"'{resume.source}' holds no tensor of the shape of {name}, which is trained outside the model. To "
                    "start it from the script's value, pass checkpoints=Checkpoints(allow_changes=True)."
                )

    @staticmethod
    def _by_name(run: Run) -> dict[str, Tensor]:
        in_modules = run.saved.models.parameter_names()
        return {name: tensor for tensor, name in tensor_names(run).items() if tensor not in in_modules}


class Schedulers(Stateful):
    """The state and attributes of torch's schedulers. New ones are stepped up to where the run is."""

    def __init__(self, run: Run, optimizers: Optimizers) -> None:
        others, portable = optimizers.with_inner(run), _portable(run)
        stepped = [wrapper.scheduler for wrapper in run.saved.schedulers if wrapper.interval is not None]
        self._attributes = [Attributes(scheduler, others, portable) for scheduler in stepped]

    def state_dict(self, run: Run) -> StateDict:
        portable = _portable(run)
        return {
            "schedulers": run.step.rates.state_dict(),
            "scheduler_attributes": [attributes.capture(portable) for attributes in self._attributes],
        }

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        rates, counts = run.step.rates, run.saved.clock.timer.counts
        if "schedule" in resume.reset:
            rates.count_from(state["timer"])
            return
        rates.load_origin(state["schedulers"])
        if "optimizer" in resume.reset or is_rescheduled(run, state, resume):
            rates.catch_up(counts.batch, counts.epoch)
            if not _has_new_rates(run, state):
                rates.keep_plateaus(state["schedulers"])
        else:
            rates.load_state_dict(state["schedulers"])
            portable = _portable(run)
            for attributes, entry in zip(self._attributes, state["scheduler_attributes"], strict=False):
                attributes.restore(entry, portable, run.settings.checkpoints.allow_changes)
            rates.follow_functions()

    def mark(self, run: Run) -> Callable[[], None]:
        reset_attributes, marked = _mark_attributes(run, self._attributes), deepcopy(run.step.rates.state_dict())

        def go_back() -> None:
            reset_attributes()
            run.step.rates.load_state_dict(deepcopy(marked))

        return go_back


def tensor_names(run: Run) -> dict[Tensor, str]:
    """The name under which each parameter, and each other tensor that is trained, is stored."""
    names = parameter_names(run.saved.models, run.saved.optimizers)
    return {tensor: plain_name(name) for tensor, name in names.items()}


def is_rescheduled(run: Run, state: StateDict, resume: Resume) -> bool:
    """Whether the script has other schedulers, optimizers or learning rates than those that were saved."""
    classes = [entry["class"] for entry in state["optimizers"]]
    replaced = classes != [type(optimizer).__name__ for optimizer in run.saved.optimizers]
    return "schedulers" in resume.changes or replaced or _has_new_rates(run, state)


def _has_new_rates(run: Run, state: StateDict) -> bool:
    before, now = (
        [[group.get("lr") for group in optimizer["groups"]] for optimizer in settings["optimizers"]]
        for settings in (state["settings"], run.context.description)
    )
    return before != now


def _kept_hyperparameters(
    run: Run, entry: Mapping[str, Any], before: Mapping[str, Any], now: Mapping[str, Any], rescheduled: bool
) -> list[str]:
    """The hyperparameters that keep their saved values when the script has changed.

    One that the script now gives another value does not, and neither does one that only an old schedule had set.
    """
    scheduled = scheduled_hyperparameters(run.saved.schedulers)
    kept = [
        key
        for key in entry["groups"][0]
        if (
            key not in _SET_BY_SCHEDULES
            or (f"optimizer.{key}" in scheduled and not rescheduled)
            or run.plugins.plan.writers(Event, f"optimizer.{key}")
        )
        and [group.get(key) for group in before["groups"]] == [group.get(key) for group in now["groups"]]
    ]
    # Without the rate that it was a multiple of, a scheduled rate would be scheduled a second time.
    return [*kept, "initial_lr"] if "lr" in kept else kept


def _mark_attributes(run: Run, watched: Iterable[Attributes]) -> Callable[[], None]:
    portable = _portable(run)
    marked = [(attributes, attributes.plain_values(portable)) for attributes in watched]

    def go_back() -> None:
        for attributes, values in marked:
            attributes.reset(values, _portable(run))

    return go_back


def _may_add_groups(run: Run) -> bool:
    """Whether an algorithm may give the optimizers more parameter groups, which loading then adds too."""
    return bool(run.plugins.plan.writers(Event, "trainable", "optimizer.state"))


def _unheld(run: Run) -> dict[str, Tensor]:
    """The parameters that no optimizer holds, by name."""
    held = set(held_by(*run.saved.optimizers))
    return {name: parameter for parameter, name in tensor_names(run).items() if parameter not in held}


def _portable(run: Run) -> Portable:
    return Portable(tensor_names(run), run.parallel.device)
