"""Calls the one algorithm that evaluates other weights than are trained."""

from collections.abc import Iterator
from contextlib import contextmanager

from stretto.access import Access
from stretto.checksums import checksum
from stretto.errors import StateAccessError
from stretto.events import Event
from stretto.parallel import Strategy
from stretto.plugins.audit import changed
from stretto.plugins.views import make_view
from stretto.state import Algorithm, State


class EvalWeights:
    """Its first `audits` swaps are checked: weights that the algorithm failed to put back would be trained on."""

    def __init__(self, algorithm: Algorithm, state: State, parallel: Strategy, audits: float) -> None:
        self._algorithm, self._audits_left = algorithm, audits
        access = Access(writes={"parameters", "buffers"})
        self._view = make_view(state, parallel, algorithm.name, Event.EVAL_START, access, algorithm.name)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        algorithm = self._algorithm
        before = self._checksums() if self._audits_left else {}
        passing = None  # What the evaluation itself raises goes through the algorithm, but is not its fault.
        try:
            with algorithm.eval_weights(self._view):
                try:
                    yield
                except Exception as error:
                    passing = error
                    raise
        except Exception as error:
            if error is not passing:
                error.add_note(f"Raised by {algorithm.name} in eval_weights.")
            raise
        if self._audits_left:
            for name in changed(before, self._checksums()):
                raise StateAccessError(
                    f"{algorithm.name}.eval_weights left {name!r} changed, so evaluating would change the training.\n"
                    "Put every parameter back, exactly, when the context ends: keep a copy and use copy_()."
                )
            self._audits_left -= 1

    def _checksums(self) -> dict[str, object]:
        return {f"model.{name}": checksum(tensor) for name, tensor in self._view.model.named_parameters()}
