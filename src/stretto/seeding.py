"""Separate random streams that take turns in the global torch, NumPy and Python generators.

Models, datasets and callbacks all draw from the same global generators. Each is given those generators with its own
contents, so that what one draws never shifts what another sees.
"""

import ctypes
import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from stretto import cuda
from stretto.torch_private.tensors import mps_generator

CPU = torch.device("cpu")
_MT19937_BYTES = 625 * 4


def derive_seed(seed: int, *path: int | str) -> int:
    """A 63-bit seed for the stream called `path`, the same in every process and on every platform."""
    digest = hashlib.blake2b(repr((seed, *path)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _memory(instance: object) -> ctypes.Array[ctypes.c_char]:
    header = object.__basicsize__
    return (ctypes.c_char * (type(instance).__basicsize__ - header)).from_address(id(instance) + header)


class _Watched:
    """A generator whose state is slow to read, so it is read again only when its bytes in memory have changed.

    Reading NumPy's and Python's states takes over 60 microseconds, and a stream is switched around every event that
    has a callback. The memory is only ever compared, never written.
    """

    def __init__(self, fingerprint: Callable[[], object], read: Callable[[], Any]) -> None:
        self._fingerprint, self._read = fingerprint, read
        self._seen: object = None
        self._state: Any = None

    def state(self) -> Any:
        fingerprint = self._fingerprint()
        if fingerprint != self._seen:
            self._seen, self._state = fingerprint, self._read()
        return self._state


def _watch_python() -> _Watched:
    instance = random.random.__self__  # type: ignore[attr-defined]
    memory = _memory(instance)
    return _Watched(lambda: (memory.raw, instance.gauss_next), random.getstate)


def _watch_numpy() -> _Watched:
    spare_normal = _memory(np.random.rand.__self__)  # type: ignore[attr-defined]
    current = np.random.get_bit_generator  # type: ignore[attr-defined]
    known: Any = None  # Holding it keeps `memory` alive.
    memory: Any = None

    def fingerprint() -> object:
        nonlocal known, memory
        if (bits := current()) is not known:
            if type(bits) is not np.random.MT19937:
                return object()
            known, memory = bits, (ctypes.c_char * _MT19937_BYTES).from_address(bits.ctypes.state_address)
        return spare_normal.raw, memory.raw

    return _Watched(fingerprint, lambda: np.random.get_state(legacy=False))


class Contents(NamedTuple):
    """What the global generators held at one moment."""

    torch: list[torch.Tensor]
    numpy: dict[str, Any]
    python: tuple[Any, ...]


class GlobalGenerators:
    """The global generators of NumPy, Python, and torch on the CPU and on `device`."""

    def __init__(self, device: torch.device = CPU) -> None:
        self._torch = [torch.default_generator]
        if cuda.is_gpu(device):
            cuda.runtime.init()
            self._torch.append(cuda.runtime.default_generators[device.index])
        elif device.type == "mps":
            self._torch.append(mps_generator())
        self._numpy, self._python = _watch_numpy(), _watch_python()

    def capture(self) -> Contents:
        return Contents([generator.get_state() for generator in self._torch], self._numpy.state(), self._python.state())

    def restore(self, contents: Contents) -> None:
        for generator, state in zip(self._torch, contents.torch, strict=True):
            generator.set_state(state)
        np.random.set_state(contents.numpy)
        random.setstate(contents.python)

    def hold(self, contents: Contents) -> bool:
        """Whether nothing was drawn since `contents` was captured."""
        for generator, state in zip(self._torch, contents.torch, strict=False):
            if _bytes(generator.get_state()) != _bytes(state):
                return False
        return self.hold_on_host(contents)

    def hold_on_host(self, contents: Contents) -> bool:
        """The same, of NumPy's and Python's alone."""
        numpy, python = self._numpy.state(), self._python.state()
        return (numpy is contents.numpy or _same_numpy(numpy, contents.numpy)) and (
            python is contents.python or python == contents.python
        )

    def seed(self, seed: int) -> None:
        for generator in self._torch:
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


def _bytes(state: torch.Tensor) -> bytes:
    """A generator's state, which is contiguous and on the host. Comparing these is quicker than `torch.equal`."""
    return (ctypes.c_char * state.nbytes).from_address(state.data_ptr()).raw


def _same_numpy(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return first["has_gauss"] == second["has_gauss"] and all(
        np.array_equal(value, second["state"].get(key)) for key, value in first["state"].items()
    )


class RandomStream:
    """A stream that fills the global generators inside `with`, and carries on where it was each time it is entered.

    With no seed it starts from whatever the generators hold, and costs almost nothing until something draws from it.
    """

    def __init__(self, device: torch.device = CPU, seed: int | None = None) -> None:
        self._generators = GlobalGenerators(device)
        self._inner: Contents | None = None
        self._outer: list[Contents] = []
        if seed is not None:
            with self._generators.seeded(seed):
                self._inner = self._generators.capture()

    def __enter__(self) -> None:
        self._outer.append(self._generators.capture())
        if self._inner is not None:
            self._generators.restore(self._inner)

    def __exit__(self, *_: object) -> None:
        outer = self._outer.pop()
        if self._inner is not None or not self._generators.hold(outer):
            self._inner = self._generators.capture()
            self._generators.restore(outer)


class TrainingStream(RandomStream):
    """The stream that models and algorithms draw from. It can be saved and loaded from inside or outside."""

    def __init__(self, device: torch.device, seed: int, rank: int) -> None:
        super().__init__(device)
        self._kind, self._seed, self._rank = device.type, seed, rank
        self.reseed(step=0)

    def reseed(self, step: int) -> None:
        # The first process begins as after torch.manual_seed(seed), so its dropout is that of a hand-written loop.
        seed = derive_seed(self._seed, "training", self._rank, step) if self._rank or step else self._seed
        with self._generators.seeded(seed):
            contents = self._generators.capture()
        self._install(contents)

    def state_dict(self) -> dict[str, Any]:
        return {"device": self._kind, **self._contents()._asdict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """On another kind of device than it was saved on, the device's generator keeps the state that it has."""
        states = state["torch"] if state["device"] == self._kind else state["torch"][:1] + self._contents().torch[1:]
        self._install(Contents(states, state["numpy"], state["python"]))

    def _contents(self) -> Contents:
        assert self._inner is not None
        return self._generators.capture() if self._outer else self._inner

    def _install(self, contents: Contents) -> None:
        self._inner = contents
        if self._outer:
            self._generators.restore(contents)


@contextmanager
def repeatable_rnn_dropout(roots: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """Inside it, the dropout of recurrent layers follows from the device's generator, as all other dropout does.

    cuDNN keeps a state of its own for it, which can't be saved. torch seeds that from the generator in the first pass
    after the generator has been set, as an evaluation or a resume does. So here it is set before every pass.
    """
    layers = {each for root in roots for each in root.modules() if isinstance(each, nn.RNNBase)}
    with ExitStack() as held:
        for layer in layers if cuda.is_gpu(device) else ():
            held.enter_context(layer.register_forward_pre_hook(_reseed_cudnn))
        yield


def _reseed_cudnn(layer: nn.RNNBase, _inputs: object) -> None:
    if layer.training and layer.dropout:
        cuda.runtime.set_rng_state(cuda.runtime.get_rng_state())
