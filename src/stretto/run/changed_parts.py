"""The saved parts of a run that no `state_dict` gives: what modules and plug-ins keep, and the augmentation."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from stretto.checkpoint.changes import Changes, Entry, Owner
from stretto.core.holdings import Holdings, Route, digest, function_name, is_helper, submodules
from stretto.errors import CheckpointError
from stretto.events import AFTER_INIT, Event
from stretto.optim.gate import held_by
from stretto.parallel import Channel
from stretto.run.run import Resume, Run, StateDict, Stateful
from stretto.state import Algorithm, Callback


def own_share(entries: Mapping[Any, Any], channel: Channel) -> dict[str, Any]:
    """How this process's `entries` differ from the first's, which the shared part holds. All processes must call it."""
    digests = {key: digest(value) for key, value in entries.items()}
    first = channel.broadcast(digests, 0)
    differing = {key: value for key, value in entries.items() if digests[key] != first.get(key)}
    return {"differing": differing, "absent": [key for key in first if key not in entries]}


def with_own_share(shared: Mapping[Any, Any], own: Mapping[str, Any] | None) -> dict[Any, Any]:
    """The inverse of `own_share`. On another number of processes there is no share, and each takes the first's."""
    if own is None:
        return dict(shared)
    return {key: value for key, value in shared.items() if key not in own["absent"]} | dict(own["differing"])


class ChangedAttributes(Stateful):
    """What the run has changed in the attributes, non-persistent buffers and generators of modules and plug-ins."""

    only_for_training = False

    def __init__(self, run: Run) -> None:
        self._captured: dict[Route, Entry] = {}
        self.changes: Changes | None = None
        if run.settings.run_dir is not None or run.settings.checkpoints.start_from is not None:
            keeps_all = run.settings.checkpoints.rollback is not None
            self.changes = Changes(partial(_survey, run), run.parallel.device, keeps_all)

    def check(self, run: Run) -> None:
        if self.changes is not None:
            self.changes.check()

    def state_dict(self, run: Run) -> StateDict:
        def capture() -> None:
            self._captured = {} if self.changes is None else self.changes.capture()

        run.parallel.channel.on_each(capture)
        return {"changed_attributes": self._captured}

    def process_state_dict(self, run: Run) -> StateDict:
        captured, self._captured, channel = self._captured, {}, run.parallel.channel
        return {"changed_attributes": own_share(captured, channel) if channel.size > 1 else None}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        own = resume.process_state and resume.process_state["changed_attributes"]
        if entries := with_own_share(state["changed_attributes"], own):
            changes = self.changes or Changes(partial(_survey, run), run.parallel.device)  # To diagnose another run.
            changes.load(entries, same_streams=resume.process_state is not None and "seed" not in resume.changes)

    def begin_steps(self, run: Run) -> None:
        if self.changes is not None:
            self.changes.begin_steps()

    def mark(self, run: Run) -> Callable[[], None]:
        if self.changes is not None and run.settings.checkpoints.rollback is not None:
            return self.changes.reset
        marked = Changes(partial(_survey, run), run.parallel.device, keeps_all=True)
        return marked.reset

    def forget(self, run: Run) -> None:
        if self.changes is not None:
            self.changes.reset()


class Augmentation(Stateful):
    """The transform that an algorithm has put in place of the script's, unless one puts it there at each FIT_START.

    No code is stored. So it is None, or something that an algorithm holds, or else an algorithm has to make it again.
    """

    def __init__(self, run: Run, attributes: ChangedAttributes) -> None:
        self._built, self._changes = run.state.augmentation, attributes.changes
        self._is_watched = _may_augment(run) and not run.plugins.plan.writers(Event.FIT_START, "augmentation")
        self._loaded: StateDict | None = None
        self._step = 0

    def check(self, run: Run) -> None:
        if self._loaded is None or run.state.step == self._step:
            return
        if run.state.augmentation is self._built and not run.settings.checkpoints.allow_changes:
            raise CheckpointError(
                f"An algorithm had replaced the augmentation with {self._loaded['name']}, which can't be stored, and "
                "has not done so again since the resume. Have it make that transform in __init__ and keep it in an "
                "attribute, or set it at FIT_START too. To go on with the script's transform, pass "
                "checkpoints=Checkpoints(allow_changes=True)."
            )
        self._loaded = None

    def state_dict(self, run: Run) -> StateDict:
        self.check(run)
        transform = run.state.augmentation
        if not self._is_watched or transform is self._built:
            return {"augmentation": self._loaded}
        name = None if transform is None else function_name(transform) or type(transform).__name__
        route = self._changes.route_to(transform) if self._changes and name else None
        return {"augmentation": {"name": name, "route": route}}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        self._loaded, self._step = state["augmentation"] if self._is_watched else None, run.state.step

    def begin_steps(self, run: Run) -> None:
        if (loaded := self._loaded) is not None:
            transform = self._changes.built_at(loaded["route"]) if self._changes else None
            if transform is not None or loaded["name"] is None:
                self._install(run, transform)

    def mark(self, run: Run) -> Callable[[], None]:
        return partial(self._install, run, run.state.augmentation) if self._is_watched else lambda: None

    def forget(self, run: Run) -> None:
        if self._is_watched:
            self._install(run, self._built)

    def _install(self, run: Run, transform: Any) -> None:
        run.state.augmentation, self._loaded = transform, None
        run.step.source.feed.refresh()


def mark_contents(run: Run) -> Callable[[], None]:
    """Return a function that undoes what a pass changes inside helper objects and arrays, where no `Mark` looks."""
    owners, holdings = _survey(run)
    in_passes = {name: owner for name, owner in owners.items() if not name.startswith(("<algorithm ", "<callback "))}
    return Changes(lambda: (in_passes, holdings), run.parallel.device, keeps_all=True).reset


def _may_augment(run: Run) -> bool:
    return bool(run.plugins.plan.writers(AFTER_INIT, "augmentation"))


def _survey(run: Run) -> tuple[dict[str, Owner], Holdings]:
    saved, settings = run.saved, run.settings
    modules = [found for prefix, root in saved.models.items() for found in submodules(root, prefix or "model")]
    owners = {name: Owner(module) for name, module in modules}
    elsewhere: list[Any] = list(saved.models.modules())
    functions = {"<loss>": settings.loss} | {f"<objective {i}>": given for i, given in enumerate(settings.objectives)}
    for name, function in functions.items():
        function = getattr(function, "func", function)
        holder = getattr(function, "__self__", function)
        if (is_helper(holder) or isinstance(holder, nn.Module)) and all(holder is not other for other in elsewhere):
            owners[name] = Owner(holder)
    for name, plugin in (*saved.algorithms.items(), *saved.callbacks.items()):
        kind = "algorithm" if isinstance(plugin, Algorithm) else "callback"
        if (owner := _as_owner(plugin)) is not None:
            owners[f"<{kind} {name}>"] = owner
        elsewhere.append(plugin)
    if _may_augment(run) and is_helper(transform := getattr(settings.train_dataloader, "transform", None)):
        owners["<augmentation>"] = Owner(transform, "observes")
    elsewhere += [*saved.optimizers, *(wrapper.scheduler for wrapper in saved.schedulers)]
    elsewhere += [group for optimizer in saved.optimizers for group in optimizer.param_groups]
    elsewhere += [settings.train_dataloader, settings.eval_dataloader]
    weights: list[Tensor] = list(held_by(*saved.optimizers))
    for root in saved.models.values():
        weights += root.parameters()
    return owners, Holdings([item for item in (*elsewhere, *weights) if item is not None], weights)


def _as_owner(plugin: Algorithm | Callback) -> Owner | None:
    """Stretto's own plug-ins have all that they need in their `state_dict`."""
    bases = (Algorithm, Callback, *Callback.__bases__)
    if type(plugin).__module__.startswith("stretto."):
        return None
    is_derived = any(kind.__module__.startswith("stretto.") and kind not in bases for kind in type(plugin).__mro__)
    if is_derived or type(plugin).state_dict is not Callback.state_dict:
        return Owner(plugin, "has state_dict")
    return Owner(plugin, "trains" if isinstance(plugin, Algorithm) else "observes")
