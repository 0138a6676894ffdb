"""Compares what an algorithm declares with what it does."""

from collections.abc import Iterator, Mapping

from stretto.access import MODEL_KEYS, Access, covered
from stretto.errors import StateAccessError
from stretto.events import Event
from stretto.plugins.listing import declaration_of
from stretto.plugins.views import UndeclaredAccessError
from stretto.testing.probe import Probe, ProbeWithEvalWeights
from stretto.testing.workload import Workload
from stretto.trainer import Trainer

_PASSES = ("compute_loss", "compute_sample_losses", "recompute_gradients")
_WHOLE_BATCH = {"batch", "batch_pair", "batch_dict"}
_OTHER_WAYS_TO_READ = {
    "batch": {*_WHOLE_BATCH, "inputs", "targets", "recompute_gradients"},
    "inputs": _WHOLE_BATCH,
    "targets": _WHOLE_BATCH,
    "gradients": {"gradient_norm"},
    "max_duration": {"max_epochs", "elapsed", "clock"},
    "precision": {"precision_context", *_PASSES},
}
_OR_EXERCISE_IT = "or pass check_algorithm the Trainer arguments of a run that needs it."


def declaration_problems(workload: Workload) -> Iterator[str]:
    """A run ends at the first undeclared access, so each is granted in turn and the run is made again."""
    granted: dict[Event, Access] = {}
    while True:
        try:
            with workload.trial() as (algorithm, arguments):
                declaration = declaration_of(algorithm)
                declaration.check()
                access = {event: _joined(own, granted.get(event, Access())) for event, own in algorithm.access.items()}
                probe = (ProbeWithEvalWeights if declaration.has_eval_weights else Probe)(algorithm, access)
                arguments["algorithms"].append(probe)
                Trainer(**arguments).fit()
        except StateAccessError as error:
            yield str(error)
            remedy = error.remedy if isinstance(error, UndeclaredAccessError) else None
            name, event, missing = remedy or (None, Event.INIT, Access())
            if name == probe.name and event in access and _joined(access[event], missing) != access[event]:
                granted[event] = _joined(missing, granted.get(event, Access()))
                continue
        else:  # Only a whole run shows what is never used.
            yield from _unused(probe, declaration.access)
        yield from _global_draws(probe)
        return


def _joined(access: Access, extra: Access) -> Access:
    return Access(
        access.reads | extra.reads, access.writes | extra.writes, access.requires, access.establishes, access.preserves
    )


def _unused(probe: Probe, declared: Mapping[Event, Access]) -> Iterator[str]:
    for event, access in declared.items():
        usage, at = probe.usage(event), f"at {event.name}"
        if not usage.applied:
            yield (
                f"{probe.name} declares Event.{event.name}, but was never applied there.\n"
                f"Remove the event from its access, {_OR_EXERCISE_IT}"
            )
            continue
        for key in sorted(access.reads - access.writes):
            if not _was_read(probe, event, key):
                yield (
                    f"{probe.name} declares that it reads {key!r} {at}, but never read it.\n"
                    f"Remove {key!r} from reads, {_OR_EXERCISE_IT}"
                )
        for key in sorted(access.writes):
            if usage.changed.isdisjoint(covered({key}, writing=True)):
                yield (
                    f"{probe.name} declares that it writes {key!r} {at}, but never changed it.\n"
                    f"Move {key!r} to reads or remove it, {_OR_EXERCISE_IT}"
                )


def _was_read(probe: Probe, event: Event, key: str) -> bool:
    if not probe.usage(event).attributes.isdisjoint({key, *_OTHER_WAYS_TO_READ.get(key, ())}):
        return True
    # The model and the optimizers outlast an event, so an algorithm may have kept them from an earlier one.
    ever = {attribute for each in Event for attribute in probe.usage(each).attributes}
    if key in MODEL_KEYS:
        return not ever.isdisjoint({"model", "optimizers", *_PASSES})
    return key.startswith("optimizer.") and not ever.isdisjoint({"optimizers", "schedulers"})


def _global_draws(probe: Probe) -> Iterator[str]:
    for event, access in probe.access.items():
        # torch's layers initialise themselves from the global generator, and take no other.
        excused = "architecture" in access.writes
        excused |= "recompute_gradients" in probe.usage(event).attributes  # It rewinds the generators.
        if probe.usage(event).drew_globally and not excused:
            yield (
                f"{probe.name} used a global generator (torch's, NumPy's or Python's) at {event.name}, which shifts "
                "what dropout and other algorithms draw.\nDraw from state.rng: torch.rand(shape, generator=state.rng)"
            )
