"""Records some work, and finds the Python in it that a replay would skip."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch

from stretto.callers import call_users, is_users, line_of
from stretto.core.copies import Generators, same
from stretto.seeding import GlobalGenerators
from stretto.step.replay.attributes import Dependencies
from stretto.step.replay.capturing import GeneratorStuckError
from stretto.step.replay.graphs import Graph
from stretto.step.replay.operations import Obstacle, Operations, Trace
from stretto.time.timer import Counts
from stretto.torch_private.compiler import is_compiler_loaded
from stretto.varying import HostNumbers, Room, depend_on


@dataclass(frozen=True)
class Recorder:
    """Nothing runs on the device while it is recorded, and what happens on the host is taken back."""

    work: Callable[[], Any]
    new_graph: Callable[[], Graph]
    dependencies: Dependencies
    room: Room
    counts: Counts
    earlier_numbers: Sequence[Any] = ()

    def inspect(self) -> Trace:
        """Watch the work being recorded. That graph is not kept: under a watch, a few of torch's formulas differ."""
        operations = Operations(self.room.device)
        self._record(operations)
        if operations.obstacle is not None:
            raise operations.obstacle
        return operations.trace()

    def record(self) -> tuple[Graph, HostNumbers, Any]:
        return self._record(nullcontext())

    def _record(self, watch: Any) -> tuple[Graph, HostNumbers, Any]:
        graph, host = self.new_graph(), GlobalGenerators()
        states, own = host.capture(), Generators(self.dependencies.generators)

        def has_drawn() -> bool:
            """From Python or NumPy. A draw from torch's generator on the host is an operation, and is seen as one."""
            now = host.capture()
            return now.python != states.python or not same(now.numpy, states.numpy) or any(own.changed())

        def restore() -> None:
            self.dependencies.restore()
            host.restore(states)
            own.restore()

        numbers = HostNumbers(self.room, self.earlier_numbers)
        try:
            result = graph.record(partial(self._run, numbers, watch))
        except Exception as error:
            restore()
            if isinstance(error, GeneratorStuckError):  # An eager step would fail too.
                raise
            failure = f"recording failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise Obstacle(str(error) if isinstance(error, Obstacle) else failure + _raised_at(error)) from None
        name, drew = self.dependencies.changed(), has_drawn()
        if name is None and not drew:
            return graph, numbers, result
        restore()
        line = self._line_where(has_drawn if drew else self.dependencies.changed)
        restore()
        raise Obstacle(("it draws from the host's generator" if drew else f"it changes {name}") + line)

    def _run(self, numbers: HostNumbers, watch: Any) -> Any:
        with ExitStack() as held:
            if is_compiler_loaded():  # The compiler reads the device.
                held.enter_context(torch.compiler.set_stance("fail_on_recompile"))
            held.enter_context(numbers.in_force())
            held.enter_context(_time_noted(self.counts))
            held.enter_context(watch)
            return call_users(self.work)

    def _line_where(self, happened: Callable[[], object]) -> str:
        """Record once more, looking after each line of the user's."""
        found, latest = list[str](), [""]

        def follow(frame: FrameType, event: str, _: object) -> Any:
            if found or not is_users(frame.f_code.co_filename):
                return None
            if happened():
                found.append(latest[0])
            latest[0] = line_of(frame.f_back if event == "return" else frame)
            return follow

        @contextmanager
        def following() -> Iterator[None]:
            earlier = sys.gettrace()
            sys.settrace(follow)
            try:
                yield
            finally:
                sys.settrace(earlier)

        with suppress(RuntimeError):  # If this capture fails, the warning only lacks its line number.
            self.new_graph().record(partial(self._run, HostNumbers(self.room), following()))
        return found[0] if found else ""


class _NotedCounts(Counts):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        read = partial(object.__getattribute__, self, name)
        return depend_on(read, "it reads the time") if name in Counts.__slots__ else read()


@contextmanager
def _time_noted(counts: Counts) -> Iterator[None]:
    counts.__class__ = _NotedCounts
    try:
        yield
    finally:
        counts.__class__ = Counts


def _raised_at(error: Exception) -> str:
    line, traceback = "", error.__traceback__
    while traceback is not None:
        if is_users(file := traceback.tb_frame.f_code.co_filename):
            line = f", at {file}:{traceback.tb_lineno}"
        traceback = traceback.tb_next
    return line
