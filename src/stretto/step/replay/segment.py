"""A part of the step that has CUDA graphs of its own, and when to run it eagerly, record it, replay it or check it."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from stretto.core.varying import DeviceScalars, HostNumbers
from stretto.errors import StrettoError, warn
from stretto.step.replay.dependencies import Dependencies, StepValues
from stretto.step.replay.graphs import Graph, Graphs
from stretto.step.replay.recorder import Obstacle, Recorder, Trace
from stretto.step.replay.static_inputs import FlatInputs, StaticInputs
from stretto.time import Clock

T = TypeVar("T")

AT_ONCE, WORTH_IT, MOST = 8, 8, 64
"""The first few layouts are recorded when they come again, and a later one when it has proved common."""
_SHORT_LIFE, _MOST_WASTED = 8, 3
_FIRST_CHECK, _LONGEST_GAP = 8, 4096
_ENOUGH_TO_JUDGE = 256


class GraphPool:
    """The memory that some segments share, because no result of one is needed after another has run."""

    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs
        self.release()

    def release(self) -> None:
        self.new_graph = self.graphs.pool()


@dataclass(eq=False)
class Recording(Generic[T]):
    """One CUDA graph, with its inputs, its result and what is needed to check it.

    Attributes:
        checked_at: The last step in which the graph was known to do what the step's Python does.
        replayed_at: The last step that it was replayed in.
    """

    graph: Graph
    static_inputs: StaticInputs
    numbers: HostNumbers
    trace: Trace
    result: T
    step_values: StepValues
    checked_at: int
    replayed_at: int = 0
    replays: int = 0
    next_check: int = _FIRST_CHECK
    misses: int = 0


class Segment(Generic[T]):
    """A part of the step with one recording for each layout of its inputs.

    An eager run and a replay give the same result, so a checkpoint holds nothing about which was chosen.

    Args:
        name: What it is called in `explain()` and in a warning.
        work: The segment, from inputs to a result. It leaves the run's own objects as they were.
        keep: Turns that result into what the recording stores.
        note: Copies the user's Python values that the work depends on.
        note_step: Copies the trainer's own values that it depends on.
        speaks: Whether this process gives the warning when the segment has to run eagerly.
    """

    def __init__(
        self,
        name: str,
        work: Callable[[Any], T],
        keep: Callable[[T, Graph], T],
        note: Callable[[], Dependencies],
        note_step: Callable[[], StepValues],
        pool: GraphPool,
        clock: Clock,
        speaks: bool,
    ) -> None:
        self.name, self._work, self._keep, self._note, self._pool, self._clock = name, work, keep, note, pool, clock
        self._speaks, self._note_step = speaks, note_step
        self._stale: str | None = None
        self._recordings: dict[Hashable, Recording[T]] = {}
        self._sightings = Counter[Hashable]()
        self._dependencies: Dependencies | None = None
        self._calls = self._replays = self._resting_until = self._wasted = 0
        self._why_eager: str | None = None
        self.generation = 0

    def replay(self, key: Hashable, inputs: Any = None) -> Recording[T] | None:
        """Replay the recording for `key` and the layout of `inputs`. None if the caller must run the segment itself."""
        self._calls += 1
        if self._calls <= self._resting_until:
            return None
        try:
            flat = FlatInputs(inputs)
            recording = self._recording((key, flat.layout), flat)
        except Obstacle as obstacle:
            # It may pass, as a warm-up does, so it is tried again when the run is twice as old.
            self.retire()
            self._resting_until, self._wasted = max(self._resting_until, 2 * self._calls + 16), 0
            self.give_up(str(obstacle))
            return None
        if recording is None:
            if self._calls >= _ENOUGH_TO_JUDGE and self._replays < self._calls / 4 and len(self._sightings) > MOST:
                self.give_up("few batches are alike in their shapes and in what they hold beside tensors")
            return None
        recording.graph.replay()
        recording.replayed_at = self._step
        recording.static_inputs.copy_back(flat)
        recording.replays, self._replays, self._why_eager = recording.replays + 1, self._replays + 1, None
        return recording

    def give_up(self, reason: str, expected: bool = False) -> None:
        self._why_eager = reason
        if self._speaks and not expected:
            self._speaks = False
            warn(
                f"replay=True runs {self.name} eagerly, because {reason}. The results are the same, but come slower.",
                stacklevel=1,
            )

    def verify(self) -> None:
        """Raise if a step may have been replayed with an old value. Once it has raised, it always does."""
        if self._stale is not None:
            raise StrettoError(self._stale)
        for recording in self._recordings.values():
            self._verify(recording)

    def retire(self) -> None:
        """Drop the recordings, once the steps that used them have been verified."""
        self.verify()
        self.clear()

    def clear(self) -> None:
        self._recordings.clear()
        self._sightings.clear()
        self._dependencies = None
        self.generation += 1

    def explain(self) -> str | None:
        if self._why_eager is not None:
            return f"{self.name}: eager, because {self._why_eager}"
        return f"{self.name}: replayed in {self._replays} of {self._calls} steps" if self._calls else None

    @property
    def _step(self) -> int:
        return self._clock.timer.counts.batch + 1

    def _recording(self, key: Hashable, flat: FlatInputs) -> Recording[T] | None:
        if self._dependencies is not None and (name := self._dependencies.changed()) is not None:
            replays = sum(recording.replays for recording in self._recordings.values())
            self.retire()
            self._count_loss(replays, f"{name} keeps changing")
        if (recording := self._recordings.get(key)) is not None:
            recording.static_inputs.load(flat)
        elif self._is_worth_recording(key):
            recording = self._recordings[key] = self._record(flat)
        else:
            return None
        if (why := recording.numbers.refresh()) is not None:
            recording.misses += 1
            if recording.misses > 1:  # One step that is unlike the others doesn't outdate it.
                self._verify(recording)
                del self._recordings[key]
                self.generation += 1
                self._count_loss(recording.replays, why)
            return None
        recording.misses = 0
        if recording.replays >= recording.next_check:
            self._compare(recording)
            recording.checked_at = self._step
            recording.next_check = recording.replays + min(3 * recording.replays, _LONGEST_GAP)
        return recording

    def _is_worth_recording(self, key: Hashable) -> bool:
        """It has run eagerly at least once by then, which makes whatever is made lazily."""
        if len(self._sightings) > 64 * MOST:
            self._sightings.clear()
        self._sightings[key] += 1
        recorded = len(self._recordings)
        return recorded < MOST and self._sightings[key] > (1 if recorded < AT_ONCE else WORTH_IT)

    def _record(self, flat: FlatInputs) -> Recording[T]:
        self._dependencies = self._dependencies or self._note()
        static_inputs, step_values = StaticInputs(flat), self._note_step()
        recorder = self._recorder(static_inputs, DeviceScalars(self._pool.graphs.device))
        trace = recorder.inspect()
        graph, numbers, result = recorder.record()
        return Recording(graph, static_inputs, numbers, trace, self._keep(result, graph), step_values, self._step)

    def _verify(self, recording: Recording[T]) -> None:
        """Compare outside the recording's own step. All that is watched is put back, so only the rest can differ."""
        if recording.replayed_at <= recording.checked_at or not recording.step_values.can_be_restored():
            return
        assert self._dependencies is not None
        with recording.step_values.restored(), self._dependencies.revisited() as is_comparable:
            if is_comparable:
                self._compare(recording, recording.numbers.inputs)
                recording.checked_at = recording.replayed_at

    def _compare(self, recording: Recording[T], earlier_numbers: Sequence[Any] = ()) -> None:
        """Record the segment again. Going back can't mend a difference, since the unseen value would not go back."""
        recorder = self._recorder(recording.static_inputs, recording.numbers.scalars, earlier_numbers)
        try:
            difference = recorder.inspect().differs_from(recording.trace)
        except Obstacle as obstacle:
            difference = f"a second recording could not be made, because {obstacle}"
        if difference is None:
            return
        if recording.replayed_at <= recording.checked_at:  # No step has used the old value.
            raise Obstacle(difference)
        self._stale = (
            f"Steps {recording.checked_at + 1} to {recording.replayed_at} may have been replayed with an old value: "
            f"in {self.name}, {difference}. The value comes from Python that a replay skips. No checkpoint holds "
            "those steps, but the model in memory does. Keep the value in a buffer and write it in place, or pass "
            "replay=False. Then run the script again, which resumes from the last checkpoint if there is one."
        )
        raise StrettoError(self._stale)

    def _recorder(
        self, static_inputs: StaticInputs, scalars: DeviceScalars, earlier_numbers: Sequence[Any] = ()
    ) -> Recorder:
        assert self._dependencies is not None
        work = partial(static_inputs.call, self._work)
        return Recorder(
            work, self._pool.new_graph, self._dependencies, scalars, self._clock.timer.counts, earlier_numbers
        )

    def _count_loss(self, replays: int, why: str) -> None:
        """A change now and then only costs a new recording."""
        self._wasted = self._wasted + 1 if replays < _SHORT_LIFE else 0
        if self._wasted >= _MOST_WASTED:
            raise Obstacle(why)
