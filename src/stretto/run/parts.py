"""The parts of a run that a checkpoint saves. Each class has its saving and its loading side by side.

To save one more value, add it to both methods of one part. If older checkpoints lack it, give it a default in
`checkpoint/migrate.py`.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import asdict
from typing import Any

from stretto.checkpoint.weights import check_weights, load_weights
from stretto.core.modules import plain_weights
from stretto.errors import raised_by
from stretto.events import AFTER_INIT, Event
from stretto.run.changed_parts import Augmentation, ChangedAttributes, own_share, with_own_share
from stretto.run.data_position import saved_in_mid_epoch
from stretto.run.description import writable_settings
from stretto.run.experiment import Experiment
from stretto.run.optimizer_parts import LooseTensors, Optimizers, Schedulers, is_rescheduled, tensor_names
from stretto.run.run import PendingWork, Resume, Run, StateDict, Stateful
from stretto.step.batches import DataLead
from stretto.torch_private.modules import plain_name


def make_parts(run: Run, experiment: Mapping[str, Any]) -> dict[str, Stateful]:
    """The parts of a run that has just been built, in the order in which they are saved and loaded."""
    optimizers, attributes = Optimizers(run), ChangedAttributes(run)
    return {
        "other_modules": OtherModules(),
        "progress": Progress(),
        "changed_attributes": attributes,
        "plugins": Plugins(run),
        "augmentation": Augmentation(run, attributes),
        "writable_settings": WritableSettings(),
        "trainable": Trainable(),
        "data": DataPosition(),
        "optimizers": optimizers,
        "loose_tensors": LooseTensors(),
        "schedulers": Schedulers(run, optimizers),
        "scaler": Scaler(),
        "randomness": Randomness(),
        "log": Log(),
        "train_metrics": TrainScores(),
        "postponed": PostponedWork(),
        "compiled_shapes": CompiledShapes(),
        "row_wise_layers": RowWiseLayers(),
        "methods": Methods(),
        "speedups": SpeedupChoices(),
        "experiment": Experiment(run, experiment),
    }


class OtherModules(Stateful):
    """The weights of the modules beside the model, such as the loss and the companions."""

    only_for_training = False

    def state_dict(self, run: Run) -> StateDict:
        return {"other_modules": {name: plain_weights(module) for name, module in run.saved.models.items() if name}}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        models = run.saved.models
        for name, weights in state["other_modules"].items():
            if name in models:
                load_weights(models[name], check_weights(models[name], weights, resume.source))


class Progress(Stateful):
    """How far the run has come: its counters, its latest evaluation and the length of `metrics.jsonl`."""

    only_for_training = False

    def state_dict(self, run: Run) -> StateDict:
        return {
            "timer": run.saved.clock.timer.state_dict(),
            "eval_metrics": run.saved.eval_metrics,
            "metrics_bytes": 0 if run.files is None else run.files.length,
        }

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        run.saved.clock.timer.load_state_dict(state["timer"])
        run.saved.eval_metrics = state["eval_metrics"]
        if run.files is not None:
            run.files.length = state["metrics_bytes"]


class Plugins(Stateful):
    """The state of each algorithm and callback. A plug-in that the checkpoint lacks is as the script built it."""

    only_for_training = False

    def __init__(self, run: Run) -> None:
        # A rollback may go back to a checkpoint from before a plug-in was added.
        self._as_built = deepcopy(self.state_dict(run)) if run.trouble.is_on else None

    def state_dict(self, run: Run) -> StateDict:
        state: dict[str, dict[str, Any]] = {"algorithms": {}, "callbacks": {}}
        for kind, plugins in (("algorithms", run.saved.algorithms), ("callbacks", run.saved.callbacks)):
            for name, plugin in sorted(plugins.items()):
                with raised_by(plugin.name, "state_dict"):
                    state[kind][name] = plugin.state_dict()
        return state

    def process_state_dict(self, run: Run) -> StateDict:
        if (channel := run.parallel.channel).size == 1:
            return {"plugins": None}
        return {"plugins": own_share(self._by_entry(self.state_dict(run)), channel)}

    @staticmethod
    def _by_entry(state: StateDict) -> dict[tuple[Any, ...], Any]:
        """Each entry of each plug-in's state, so that one which differs between processes takes no others with it."""
        entries: dict[tuple[Any, ...], Any] = {}
        for kind in ("algorithms", "callbacks"):
            for name, own in state[kind].items():
                is_split = isinstance(own, Mapping)
                entries |= {(kind, name, key): own[key] for key in own} if is_split else {(kind, name): own}
        return entries

    def _of_this_process(self, state: StateDict, resume: Resume) -> StateDict:
        if resume.process_state is None or resume.process_state["plugins"] is None:
            return state
        own: dict[str, Any] = {kind: {name: {} for name in state[kind]} for kind in ("algorithms", "callbacks")}
        for (kind, name, *key), value in with_own_share(self._by_entry(state), resume.process_state["plugins"]).items():
            own[kind][name] = own[kind].get(name, {}) | {key[0]: value} if key else value
        return {**state, **own}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        state = self._of_this_process(state, resume)
        classes = {name: described["class"] for name, described in state["settings"]["algorithms"].items()}
        for kind, plugins in (("algorithms", run.saved.algorithms), ("callbacks", run.saved.callbacks)):
            for name, plugin in plugins.items():
                with raised_by(name, "load_state_dict"):
                    if name in state[kind] and (kind == "callbacks" or classes[name] == type(plugin).__name__):
                        plugin.load_state_dict(state[kind][name])
                    elif self._as_built is not None:
                        plugin.load_state_dict(deepcopy(self._as_built[kind][name]))


class WritableSettings(Stateful):
    """The settings that the run itself may change, such as the batch size.

    A setting keeps the value that the run gave it, unless the script's own value has changed.
    """

    def state_dict(self, run: Run) -> StateDict:
        return {"current_settings": writable_settings(run.saved, run.context.eval_feeds)}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        after_init = writable_settings(run.saved, run.context.eval_feeds)
        for key, value in state["current_settings"].items():
            given = state["settings"][key]
            # It may have come back to the script's value, from which INIT has now moved it again.
            moved = value != given or (value != after_init[key] and "algorithms" not in resume.changes)
            if moved and self._may_change(run, key) and given == run.context.description[key]:
                setattr(run.state, key, value)

    def mark(self, run: Run) -> Callable[[], None]:
        marked = writable_settings(run.saved, run.context.eval_feeds)

        def go_back() -> None:
            for key, value in writable_settings(run.saved, run.context.eval_feeds).items():
                if value != marked[key] and self._may_change(run, key):
                    setattr(run.state, key, marked[key])

        return go_back

    @staticmethod
    def _may_change(run: Run, key: str) -> bool:
        return bool(run.plugins.plan.writers(Event, key)) or run.context.description[key] == "auto"


class Trainable(Stateful):
    """Which parameters are frozen and which modules are in eval mode. It is loaded only if an algorithm sets them."""

    def state_dict(self, run: Run) -> StateDict:
        modules = run.saved.models.main.named_modules()
        return {
            "frozen": [name for parameter, name in tensor_names(run).items() if not parameter.requires_grad],
            "in_eval_mode": [plain_name(name) for name, module in modules if not module.training],
        }

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        if run.plugins.plan.writers(AFTER_INIT, "trainable"):
            frozen, in_eval_mode = set(state["frozen"]), set(state["in_eval_mode"])
            for parameter, name in tensor_names(run).items():
                parameter.requires_grad_(name not in frozen)
            for name, module in run.saved.models.main.named_modules():
                module.training = plain_name(name) not in in_eval_mode


class DataPosition(Stateful):
    """The place in the training data, and the clock's place in its epoch and its iteration."""

    def state_dict(self, run: Run) -> StateDict:
        saved, source = run.saved, run.step.source
        return {
            "data": source.feed.state_dict() if source.feed.shared else None,
            "data_lead": asdict(source.lead),
            "clock": saved.clock.state_dict(),
            "in_epoch": saved.in_epoch,
            "in_iteration": saved.in_iteration,
            "phase_periods": saved.phase_periods,
        }

    def process_state_dict(self, run: Run) -> StateDict:
        feed = run.step.source.feed
        return {"data": None if feed.shared else feed.state_dict()}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        saved, source, counts = run.saved, run.step.source, run.saved.clock.timer.counts
        if resume.position is not None:
            source.feed.load_state_dict(resume.position)
        saved.in_epoch, saved.in_iteration = state["in_epoch"], state["in_iteration"]
        saved.phase_periods = dict(state["phase_periods"])
        source.lead = DataLead(**state["data_lead"])
        source.forget_batch()
        source.measure_epoch()
        saved.clock.load_state_dict(state["clock"])
        if "data" in resume.reset:
            source.lead = DataLead(epochs=-counts.epoch)
        elif resume.position is None and saved_in_mid_epoch(state):
            source.lead = DataLead(epochs=source.lead.epochs + 1, batches=source.lead.batches)
        else:
            return
        # The data begins a new epoch, and the clock's epoch goes on until that one ends.
        saved.in_epoch, saved.clock.extra_steps = False, counts.batch_in_epoch


class Scaler(Stateful):
    """The loss scale, and whether the last step made an update."""

    def state_dict(self, run: Run) -> StateDict:
        return {"scaler": run.saved.scaler.state_dict(), "step_applied": run.step.gate.finite}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        scaler, gate = run.saved.scaler, run.step.gate
        if (state["current_settings"]["precision"] == "fp16") == scaler.scaling:
            scaler.load_state_dict(state["scaler"])
        else:
            scaler.load_state_dict(scaler.state_dict() | {"skipped_steps": state["scaler"]["skipped_steps"]})
        gate.finite = gate.finite.new_full((), bool(state["step_applied"]))


class Randomness(Stateful):
    """The global generators, and those of the plug-ins.

    After a change of seed or of processes, they start from the seed and the step, so that they don't repeat themselves.
    """

    def state_dict(self, run: Run) -> StateDict:
        return {"plugin_randomness": run.saved.streams.state_dict(own=False)}

    def process_state_dict(self, run: Run) -> StateDict:
        saved = run.saved
        return {"randomness": saved.randomness.state_dict(), "plugin_randomness": saved.streams.state_dict(own=True)}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        saved, step = run.saved, run.saved.clock.timer.counts.batch
        saved.streams.reseed(step)
        saved.randomness.reseed(step)
        if "seed" not in resume.changes:
            saved.streams.load_state_dict(state["plugin_randomness"])
            if resume.process_state is not None:
                saved.streams.load_state_dict(resume.process_state["plugin_randomness"])
                saved.randomness.load_state_dict(resume.process_state["randomness"])


class Log(Stateful):
    """What has been gathered since the last line of the log, and the losses that decide on a rollback."""

    def state_dict(self, run: Run) -> StateDict:
        # The log comes first, because it reads the last losses from the device.
        return {"log": run.log.state_dict(), "trouble": run.trouble.state_dict()}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        run.log.load_state_dict(state["log"])
        run.trouble.load_state_dict(state["trouble"])


class TrainScores(Stateful):
    """What each process's training metrics have gathered since the last line of the log."""

    def process_state_dict(self, run: Run) -> StateDict:
        return {} if run.step.metrics is None else {"train_metrics": run.step.metrics.state_dict()}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        if run.step.metrics is not None:
            own = resume.process_state
            run.step.metrics.load_state_dict(None if own is None else own["train_metrics"])


class PostponedWork(Stateful):
    """An evaluation that a signal has left to the next `fit`."""

    def state_dict(self, run: Run) -> StateDict:
        return {"postponed": {"ends_epoch": run.pending.ends_epoch} if run.pending and run.pending.postponed else None}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        run.intervals = run.pending = None
        if postponed := state["postponed"]:
            caught_up = is_rescheduled(run, state, resume)
            run.pending = PendingWork(
                postponed["ends_epoch"], announced=True, evaluation_due=True, rates_stepped=caught_up, save_due=True
            )


class CompiledShapes(Stateful):
    """The batch shapes that each phase has compiled, or has seen and not yet compiled."""

    def process_state_dict(self, run: Run) -> StateDict:
        return {"shapes_by_phase": {phase.name or "": phase.calls.state_dict() for phase in run.step.phases}}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        if resume.process_state is not None:
            for phase in run.step.phases:
                if shapes := resume.process_state["shapes_by_phase"].get(phase.name or ""):
                    phase.calls.load_state_dict(shapes)


class RowWiseLayers(Stateful):
    """The layers that the whole-batch method runs in slices, for each phase that uses it."""

    def state_dict(self, run: Run) -> StateDict:
        return {"row_wise_layers": run.step.whole_batch.search.state_dict()}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        run.step.whole_batch.search.load_state_dict(state["row_wise_layers"])


class Methods(Stateful):
    """How each phase's gradient is found when a batch is split, and when that is checked next."""

    def state_dict(self, run: Run) -> StateDict:
        choice = run.step.prepare.choice
        return {"methods": {phase.name or "": choice.state_dict(phase.objective) for phase in run.step.phases}}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        for phase in run.step.phases:
            if stored := state["methods"].get(phase.name or ""):
                run.step.prepare.choice.load_state_dict(phase.objective, stored)


class SpeedupChoices(Stateful):
    """What the trial of the speed-ups has found for each phase. A script that has changed is tried anew."""

    def state_dict(self, run: Run) -> StateDict:
        return {"speedups": run.step.speedups.state_dict()}

    def load_state_dict(self, run: Run, state: StateDict, resume: Resume) -> None:
        is_same = not (run.settings.checkpoints.allow_changes or {"precision", "algorithms"} & set(resume.changes))
        run.step.speedups.load_state_dict(state["speedups"] if is_same else {})

    def begin_fit(self, run: Run) -> None:
        run.step.speedups.refresh()
