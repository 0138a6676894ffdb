"""Calls the algorithms that evaluate other weights than are trained: one, or an average for each of several modules."""

from collections.abc import Iterator
from contextlib import contextmanager

from stretto.access import Access
from stretto.core.checksums import checksums
from stretto.core.modules import submodule
from stretto.errors import StateAccessError, warn
from stretto.events import Event
from stretto.parallel import Strategy
from stretto.plugins.audit import changed
from stretto.plugins.views import make_view
from stretto.state import Algorithm, State
from stretto.torch_private.modules import plain_name


class AverageOfWeights(Algorithm):
    """The base of EMA and SWA. Their average is dropped if the script loads other weights into the model."""

    module: str | None

    def _is_empty(self) -> bool:
        raise NotImplementedError

    def _reset(self) -> None:
        raise NotImplementedError


class EvalWeights:
    """Swaps one algorithm's evaluation weights into the model, and out again.

    The first `audits` swaps are checked, because weights that the algorithm failed to put back would be trained on.
    """

    def __init__(self, algorithm: Algorithm, state: State, parallel: Strategy, audits: float) -> None:
        self._algorithm, self._audits_left, self._channel = algorithm, audits, parallel.channel
        access = Access(writes={"parameters", "buffers"})
        self._view = make_view(state, parallel, algorithm.name, Event.EVAL_START, access, algorithm.name)
        self._as_left: dict[str, tuple[object, object]] = {}

    def leave(self) -> None:
        """Take note of the weights as training, or a resume, hands them to the script."""
        self._as_left = {}
        if isinstance(self._algorithm, AverageOfWeights) and not self._algorithm._is_empty():
            self._as_left = self._averaged()

    def take_back(self) -> None:
        """Before training goes on. If the script has put in other weights, their average begins anew."""
        if isinstance(self._algorithm, AverageOfWeights) and self.is_outdated():
            self._algorithm._reset()
        self._as_left = {}

    def is_outdated(self) -> bool:
        """Whether the script has changed the weights that were averaged. Every process must ask."""
        if not self._as_left:
            return False
        now = self._averaged()
        own = {name for name, (form, bits) in self._as_left.items() if name in now and _differ(now[name], form, bits)}
        moved = set().union(*self._channel.gather(own))
        if moved and moved != self._as_left.keys():
            warn(
                f"{min(moved)} has changed since training, so {self._algorithm.name}'s average no longer applies, and "
                "the weights are used as they are. To change the average, load an export first.",
                RuntimeWarning,
            )
        return bool(moved)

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
        parameters = dict(self._view.model.named_parameters("model"))
        return dict(zip(parameters, checksums(parameters.values()), strict=True))

    def _averaged(self) -> dict[str, tuple[object, object]]:
        """The form and the bits of each parameter that trains."""
        module = getattr(self._algorithm, "module", None)
        trained = {
            plain_name(name): parameter
            for name, parameter in submodule(self._view.model, module).named_parameters(module or "")
            if parameter.requires_grad or plain_name(name) in self._as_left
        }
        return {
            name: ((type(parameter), parameter.dtype, parameter.device, parameter.stride()), bits)
            for (name, parameter), bits in zip(trained.items(), checksums(trained.values()), strict=True)
        }


def _differ(now: tuple[object, object], form: object, bits: object) -> bool:
    """A cast, or a move to another device or layout, gives other bits and is still the same model."""
    return now[0] == form and now[1] != bits
