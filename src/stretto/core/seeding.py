"""Separate random streams that take turns in the global torch, NumPy and Python generators.

Models, datasets and callbacks all draw from the same global generators. Each is given those generators with its own
contents, so that what one draws never shifts what another sees.
"""

import hashlib
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stretto import cuda
from stretto.events import IN_EVALUATION, ON_OWN_DATA, Event
from stretto.torch_private.tensors import mps_generator

CPU = torch.device("cpu")


GENERATOR_CLASSES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def derive_seed(seed: int, *path: int | str) -> int:
    """A 63-bit seed for the stream called `path`, the same in every process and on every platform."""
    digest = hashlib.blake2b(repr((seed, *path)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def script_seed() -> int:
    """The seed that `torch.manual_seed` was last given. If it was never called, torch has chosen one at random."""
    return torch.initial_seed() % 2**63


def script_is_seeded() -> bool:
    """Whether `torch.manual_seed` was called. A seed of torch's own choosing has 64 random bits, and a person's few."""
    return torch.initial_seed() < 2**32


class GeneratorStates(NamedTuple):
    """What the global generators held at one moment."""

    torch: list[torch.Tensor]
    numpy: dict[str, Any]
    python: tuple[Any, ...]


class GlobalGenerators:
    """The global generators of NumPy, Python, and torch on the CPU and on `device`."""

    def __init__(self, device: torch.device = CPU) -> None:
        self.torch = [torch.default_generator]
        if cuda.is_gpu(device):
            cuda.runtime.init()
            self.torch.append(cuda.runtime.default_generators[device.index])
        elif device.type == "mps":
            self.torch.append(mps_generator())

    def capture(self) -> GeneratorStates:
        states = [generator.get_state() for generator in self.torch]
        return GeneratorStates(states, np.random.get_state(legacy=False), random.getstate())

    def restore(self, states: GeneratorStates) -> None:
        for generator, state in zip(self.torch, states.torch, strict=True):
            generator.set_state(state)
        _set_numpy_state(states.numpy)
        random.setstate(states.python)

    def seed(self, seed: int) -> None:
        for generator in self.torch:
            generator.manual_seed(seed)
        # A list, because NumPy expands a plain int exactly as torch does, and the two would then draw the same bits.
        np.random.seed([seed % 2**32, seed >> 32 & 0xFFFFFFFF, 1])
        random.seed(seed)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Run a block from `seed`, and put back what the generators held before it."""
        outer = self.capture()
        self.seed(seed)
        try:
            yield
        finally:
            self.restore(outer)


def _set_numpy_state(state: dict[str, Any]) -> None:
    if (key := state["state"].get("key")) is not None:  # NumPy takes a list several times faster than an array.
        state = state | {"state": state["state"] | {"key": key.tolist()}}
    np.random.set_state(state)


class RandomStream:
    """A stream that fills the global generators inside `with`, and carries on where it was each time it is entered."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._generators = GlobalGenerators(device)
        self._outer: list[GeneratorStates] = []
        with self._generators.seeded(seed):
            self._inner = self._generators.capture()

    def __enter__(self) -> None:
        self._outer.append(self._generators.capture())
        self._generators.restore(self._inner)

    def __exit__(self, *_: object) -> None:
        self._inner = self._generators.capture()
        self._generators.restore(self._outer.pop())


class SideStream:
    """The stream that callbacks draw from. Its seed follows from the one that torch has when it is first entered.

    It is entered around every event that has a callback, and reading NumPy's state is most of what that costs. So it
    keeps a NumPy bit generator of its own, which is swapped in and never has to be read.
    """

    def __init__(self, device: torch.device = CPU) -> None:
        self._generators = GlobalGenerators(device)
        self._idle: list[tuple[list[torch.Tensor], Any, tuple[Any, ...]]] = []  # One for each depth of nesting.
        self._outer: list[tuple[GeneratorStates, Any]] = []

    def __enter__(self) -> None:
        outer = self._generators.capture()
        self._outer.append((outer, np.random.get_bit_generator()))  # type: ignore[attr-defined]
        if self._idle:
            self._install(*self._idle.pop())
        else:
            np.random.set_bit_generator(np.random.MT19937(0))  # type: ignore[attr-defined]
            self._generators.seed(derive_seed(torch.initial_seed(), "callbacks"))

    def __exit__(self, *_: object) -> None:
        own = [generator.get_state() for generator in self._generators.torch]
        self._idle.append((own, np.random.get_bit_generator(), random.getstate()))  # type: ignore[attr-defined]
        outer, bit_generator = self._outer.pop()
        self._install(outer.torch, bit_generator, outer.python)
        if outer.numpy["has_gauss"]:  # Swapping drops the second normal of a pair, which NumPy keeps for the next draw.
            _set_numpy_state(outer.numpy)

    def _install(self, torch_states: list[torch.Tensor], bit_generator: Any, python_state: tuple[Any, ...]) -> None:
        for generator, state in zip(self._generators.torch, torch_states, strict=True):
            generator.set_state(state)
        np.random.set_bit_generator(bit_generator)  # type: ignore[attr-defined]
        random.setstate(python_state)


class TrainingStream(RandomStream):
    """The stream that models and algorithms draw from. It can be saved and loaded from inside or outside."""

    def __init__(self, device: torch.device, seed: int, rank: int) -> None:
        super().__init__(device, seed)
        self._kind, self._seed, self._rank = device.type, seed, rank
        self.reseed(step=0)

    def reseed(self, step: int) -> None:
        # The first process begins as after torch.manual_seed(seed), so its dropout is that of a hand-written loop.
        seed = derive_seed(self._seed, "training", self._rank, step) if self._rank or step else self._seed
        with self._generators.seeded(seed):
            states = self._generators.capture()
        self._install(states)

    def state_dict(self) -> dict[str, Any]:
        return {"device": self._kind, **self._states()._asdict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """On another kind of device than it was saved on, the device's generator keeps the state that it has."""
        states = state["torch"] if state["device"] == self._kind else state["torch"][:1] + self._states().torch[1:]
        self._install(GeneratorStates(states, state["numpy"], state["python"]))

    def _states(self) -> GeneratorStates:
        return self._generators.capture() if self._outer else self._inner

    def _install(self, states: GeneratorStates) -> None:
        self._inner = states
        if self._outer:
            self._generators.restore(states)


@contextmanager
def repeatable_rnn_dropout(roots: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """Inside it, the dropout of recurrent layers follows from the device's generator, as all other dropout does.

    cuDNN keeps a state of its own for it, which can't be saved. torch seeds that from the generator in the first pass
    after the generator has been set, as an evaluation or a resume does. So here it is set before every pass.
    """
    layers = {layer for root in roots for layer in root.modules() if isinstance(layer, nn.RNNBase)}
    with ExitStack() as held:
        for layer in layers if cuda.is_gpu(device) else ():
            held.enter_context(layer.register_forward_pre_hook(_reseed_cudnn))
        yield


def _reseed_cudnn(layer: nn.RNNBase, _inputs: object) -> None:
    if layer.training and layer.dropout:
        cuda.runtime.set_rng_state(cuda.runtime.get_rng_state())


class Streams:
    """Each plug-in's own generators, which it gets as `state.rng`. It has three, which are called lanes.

    Where a process works on its own share of the data it has its own lane. Elsewhere all processes draw the same
    numbers, so a random change to the weights keeps them equal. Evaluation has a lane apart, so that evaluating more
    often shifts nothing.
    """

    def __init__(self, seed: int, rank: int) -> None:
        self._seed, self._rank = seed, rank
        self._generators: dict[tuple[str, str], torch.Generator] = {}

    def generator(self, owner: str, event: Event) -> torch.Generator:
        lane = "data" if event in ON_OWN_DATA else "eval" if event in IN_EVALUATION else "shared"
        if (owner, lane) not in self._generators:
            self._generators[owner, lane] = torch.Generator().manual_seed(self._seed_of(owner, lane, step=0))
        return self._generators[owner, lane]

    def reseed(self, step: int) -> None:
        for (owner, lane), generator in self._generators.items():
            generator.manual_seed(self._seed_of(owner, lane, step))

    def named(self) -> dict[str, torch.Generator]:
        return {f"{owner}:{lane}": generator for (owner, lane), generator in self._generators.items()}

    def state_dict(self, own: bool) -> dict[str, Tensor]:
        """The states of the lanes that are this process's own, or of those that all processes share."""
        lanes = self._generators.items()
        return {f"{owner}:{lane}": stream.get_state() for (owner, lane), stream in lanes if (lane == "data") == own}

    def load_state_dict(self, states: Mapping[str, Tensor]) -> None:
        for (owner, lane), generator in self._generators.items():
            if (state := states.get(f"{owner}:{lane}")) is not None:
                generator.set_state(state)

    def _seed_of(self, owner: str, lane: str, step: int) -> int:
        return derive_seed(self._seed, owner, lane, self._rank if lane == "data" else 0, step)


def generator_state(generator: Any) -> Any:
    """The state of a torch, NumPy or Python generator, for `set_generator_state`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
