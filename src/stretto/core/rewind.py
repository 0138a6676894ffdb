"""Marks everything that a pass through a model can change, restores it, and says what has changed.

    rewind = Rewind(modules, buffers="swap", device=device)

    with rewind.undoing():       # An extra pass that leaves no trace.
        model(batch)

    mark = rewind.mark()
    model(batch)
    mark.changed()               # What that pass has changed.
    with mark.revisited():       # The same pass again, with the same draws. Its changes are made only once.
        model(batch)
    mark.restore()               # As if neither pass had run.

The values of parameters and their gradients are left alone. `copies.py` has one class for each kind of state.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from stretto.core.copies import (
    GENERATORS,
    PLAIN,
    Buffers,
    BuffersInPlace,
    Change,
    Copy,
    Generators,
    Modes,
    ModuleAttributes,
    SwappedBuffers,
    TensorValues,
    same,
)
from stretto.core.seeding import GlobalGenerators
from stretto.torch_private.modules import own_buffers, own_parameters


class Rewind:
    """Knows the modes, buffers, attributes and generators of some modules, and whatever else it is told about.

    A lazy module can't be made lazy again, so only its mode is restored.

    Args:
        modules: These are covered with all of their submodules.
        buffers: With "swap", extra passes work on clones, and no tensor is ever written. A backward pass that is still
            to come needs that. With "in place", values are copied back into the same tensors, which a CUDA graph
            needs, and which takes fewer kernels. With "keep", changes to buffers last.
        attributes: Whether to restore the modules' other attributes. Tensors among them are treated as buffers.
        device: With it, the global generators of Python, NumPy, and torch on the CPU and that device are covered too.
        others: Makes copies of any further state, such as that of plug-ins, for each mark.
    """

    def __init__(
        self,
        modules: Iterable[nn.Module] = (),
        *,
        buffers: Literal["swap", "in place", "keep"] = "swap",
        attributes: bool = True,
        device: torch.device | None = None,
        others: Callable[[], Iterable[Copy]] = tuple,
    ) -> None:
        self._roots, self._policy, self._with_attributes, self._others = list(modules), buffers, attributes, others
        self._globals = None if device is None else GlobalGenerators(device)
        self.forget()

    @property
    def roots(self) -> Sequence[nn.Module]:
        return self._roots

    def forget(self) -> None:
        """Free the memory that is kept between marks, and search the modules again at the next one."""
        self._marks = 0
        self._attributes: ModuleAttributes | None = None
        self._spare: tuple[Callable[[], object], TensorValues] | None = None

    def mark(self) -> "Mark":
        """Copy the state as it is now. Marks may nest, and each may be restored any number of times."""
        return self._mark(with_values=True)

    @contextmanager
    def undoing(self, seed: int | None = None, *, any_generator: bool = False) -> Iterator["Mark"]:
        """Undo whatever the block changes. Inside the block, the mark that this gives can say what has changed.

        Args:
            seed: For the global generators inside the block. Without it, the block draws what the next pass will.
            any_generator: Whether also to restore each generator that is passed to a torch function, wherever it is
                kept. This slows every torch call in the block.
        """
        swaps = self._policy == "swap"
        mark = self._mark(with_values=not swaps)
        with ExitStack() as held:
            held.callback(mark.restore)
            if swaps and mark.buffers is not None:
                mark.buffers.swap_in_clones()
            if seed is not None:
                assert self._globals is not None
                self._globals.seed(seed)
            if any_generator:
                held.enter_context(_NotingGenerators(mark.generators))
            yield mark

    def _mark(self, with_values: bool) -> "Mark":
        self._marks += 1
        if self._with_attributes:
            if self._attributes is None or not self._attributes.are_untouched():
                self._search()
        elif not self._marks & (self._marks - 1):  # At growing intervals, since a pass may add a buffer or a layer.
            self._search()
        others = list(self._others())
        if self._globals is not None:
            others.append(_GlobalDraws(self._globals))
        buffers = self._copy_buffers(with_values) if self._owners else None
        return Mark(self, Modes(self._modules), self._attributes, buffers, Generators(self._generators), others)

    def _copy_buffers(self, with_values: bool) -> Buffers:
        if self._policy == "swap":
            return SwappedBuffers(self._owners) if with_values else Buffers(self._owners)
        is_free = self._spare is not None and self._spare[0]() is None
        buffers = BuffersInPlace(self._owners, self._spare[1] if self._spare and is_free else None)
        self._spare = weakref.ref(buffers), buffers.values
        return buffers

    def _search(self) -> None:
        self._modules = list(dict.fromkeys(module for root in self._roots for module in root.modules()))
        self._generators: list[tuple[nn.Module, str, Any]] = []
        self._owners: list[tuple[nn.Module, list[str]]] = []
        made = [module for module in self._modules if not _is_lazy(module)]
        searched: set[int] = set()
        for module in made:
            tensors = []
            for name, value in vars(module).items():
                if type(value) is Tensor:
                    tensors += [name] if self._with_attributes and not value.requires_grad else []
                elif not isinstance(value, PLAIN) and id(value) not in searched:
                    searched.add(id(value))  # All the layers of a model may hold one config.
                    self._generators += [(module, name, generator) for generator in _generators_in(value)]
            if self._policy != "keep" and (tensors or own_buffers(module).keys()):
                self._owners.append((module, tensors))
        self._attributes = ModuleAttributes(made) if self._with_attributes else None


class Mark:
    """The state that a `Rewind` covers, as it was at one moment."""

    def __init__(
        self,
        rewind: Rewind,
        modes: Modes,
        attributes: ModuleAttributes | None,
        buffers: Buffers | None,
        generators: Generators,
        others: Sequence[Copy],
    ) -> None:
        self._rewind, self.attributes, self.buffers, self.generators = rewind, attributes, buffers, generators
        self.modes = modes
        # Modes come first: a module's own train() may look at its attributes to learn what it has to undo.
        copies: list[Copy | None] = [modes, attributes, buffers, generators, *others]
        self._copies = [copy for copy in copies if copy is not None]

    def restore(self) -> None:
        for copy in self._copies:
            copy.restore()

    def changed(self) -> list[Change]:
        """All that differs from the mark. Comparing buffers waits for the device."""
        changes = (change for copy in self._copies for change in copy.changed())
        return list({(id(change.owner), change.name): change for change in changes}.values())

    def changed_in_modules(self) -> list[Change]:
        """Only the buffers and attributes among all that has changed, which is quicker to find."""
        return [change for copy in (self.attributes, self.buffers) if copy is not None for change in copy.changed()]

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Run the block on the state of the mark, and then come back to the present state."""
        with self._rewind.undoing():
            self.restore()
            yield

    @contextmanager
    def accepting_attributes(self) -> Iterator[None]:
        """What the block does to the modules' attributes is meant to last, so `restore` will not undo it."""
        with ExitStack() as held:
            if self.attributes is not None:
                held.enter_context(self.attributes.accepting())
                self._rewind.forget()
            if isinstance(self.buffers, BuffersInPlace):
                held.enter_context(self.buffers.accepting())
            yield


class _GlobalDraws:
    """The states of the global generators."""

    def __init__(self, generators: GlobalGenerators) -> None:
        self._generators, self._states = generators, generators.capture()

    def changed(self) -> Iterator[Change]:
        for name, now, saved in zip(self._states._fields, self._generators.capture(), self._states, strict=True):
            if not same(now, saved):
                yield Change("generator", self._generators, name)

    def restore(self) -> None:
        self._generators.restore(self._states)


class _NotingGenerators(TorchFunctionMode):
    """Adds each generator that a torch function is handed to `generators`, before its first draw."""

    def __init__(self, generators: Generators) -> None:
        super().__init__()
        self._generators = generators

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if kwargs and (generator := kwargs.get("generator")) is not None:
            self._generators.add(func, "generator", generator)
        return func(*args, **kwargs or {})


def _is_lazy(module: nn.Module) -> bool:
    tensors: list[Any] = [*own_parameters(module).values(), *own_buffers(module).values()]
    return any(map(is_lazy, tensors))


def _generators_in(value: Any) -> list[Any]:
    """The value itself if it is a generator, or those among its items or its own attributes."""
    if type(value) in GENERATORS:
        return [value]
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple):
        value = getattr(value, "__dict__", {}).values()
    return [member for member in value if type(member) in GENERATORS] if value else []
