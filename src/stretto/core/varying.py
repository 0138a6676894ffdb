"""Host numbers that change from step to step, such as a rate, in a step that is being recorded for replay.

Such a number stands in for a float. Arithmetic on it stays on the host and is done again before each replay, so it
rounds as it always does. Where it meets a tensor it is read from a scalar on the device, and where Python branches on
it, the recording holds only while the answer stays the same.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from stretto import cuda
from stretto.core.callers import users_line
from stretto.torch_private.optimizers import FUSED_ADAGRAD, FUSED_PREFIX
from stretto.torch_private.tensors import tree_map_only

_MOST_SCALARS = 4096
_in_force: ContextVar["HostNumbers | None"] = ContextVar("host numbers", default=None)


def varying(read: Callable[[], float]) -> float:
    """What `read` returns. In a step that is being recorded it is a stand-in, and each replay calls `read` again."""
    numbers = _in_force.get()
    return read() if numbers is None else cast(float, numbers.derive(numbers.noted(read)))


def depend_on(read: Callable[[], Any], what: str) -> Any:
    """What `read` returns. A step that is being recorded holds only while it returns the same."""
    numbers = _in_force.get()
    return read() if numbers is None else numbers.require(numbers.noted(read), what)


def plain(value: Any) -> Any:
    """What a stand-in came to in the latest step. Anything else is returned as it is."""
    return value.value if type(value) is Varying else value


class DeviceScalars:
    """Device memory for varying numbers. It is allocated before a recording, so that the graph can't reuse it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.adds_alike = device, _adds_alike(device)
        kinds = (torch.float32, torch.float64, torch.int64)
        self.by_dtype = {dtype: torch.ones(_MOST_SCALARS, dtype=dtype, device=device) for dtype in kinds}


class HostNumbers:
    """The host's arithmetic in one recording.

    Args:
        earlier: The `inputs` of an earlier recording. This one gets them in place of the present numbers.

    Attributes:
        inputs: The numbers that the step read from outside while it was recorded, in order.
    """

    def __init__(self, scalars: DeviceScalars, earlier: Sequence[Any] = ()) -> None:
        self.scalars, self._earlier = scalars, earlier
        self.inputs: list[Any] = []
        self._steps: list[tuple[Callable[[], Any], Varying | tuple[object, str]]] = []
        self._placed: dict[torch.dtype, list[Varying]] = {}
        self._sent: dict[torch.dtype, list[float]] = {}

    @contextmanager
    def in_force(self, active: bool = True) -> Iterator[None]:
        token = _in_force.set(self if active else None)
        try:
            yield
        finally:
            _in_force.reset(token)

    def noted(self, read: Callable[[], Any]) -> Callable[[], Any]:
        """Add what `read` returns to the `inputs`. Returns the function that this recording reads that input with."""
        if (index := len(self.inputs)) < len(self._earlier):
            read = partial(operator.getitem, self._earlier, index)
        with self.in_force(False):
            self.inputs.append(read())
        return read

    def derive(self, compute: Callable[[], float]) -> "Varying":
        with self.in_force(False):
            number = Varying(self, compute())
        self._steps.append((compute, number))
        return number

    def require(self, compute: Callable[[], Any], what: str) -> Any:
        with self.in_force(False):
            answer = compute()
        self._steps.append((compute, (answer, f"{what}{users_line()}")))
        return answer

    def place(self, number: "Varying", dtype: torch.dtype) -> Tensor | None:
        placed = self._placed.setdefault(dtype, [])
        if len(placed) == _MOST_SCALARS:
            return None
        placed.append(number)
        return self.scalars.by_dtype[dtype][len(placed) - 1]

    def refresh(self) -> str | None:
        """Work out this step's numbers, and send them to the device. Returns why the recording fails them, if so."""
        for compute, outcome in self._steps:
            if isinstance(outcome, Varying):
                outcome.value = compute()
            elif compute() != outcome[0]:
                return outcome[1]
        for dtype, placed in self._placed.items():
            if (values := [number.value for number in placed]) != self._sent.get(dtype):
                self._sent[dtype], memory = values, self.scalars.by_dtype[dtype]
                sent = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=cuda.is_gpu(memory.device))
                memory[: len(values)].copy_(sent, non_blocking=True)
        return None


def _arithmetic(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[["Varying", Any], Any]:
    def method(self: "Varying", other: Any) -> Any:
        left, right = (other, self) if reflected else (self, other)
        if isinstance(other, Tensor):
            return _with_tensor(operation, left, right)
        if not isinstance(other, int | float | Varying):
            return NotImplemented
        return self.numbers.derive(lambda: operation(plain(left), plain(right)))

    return method


def _comparison(operation: Callable[[Any, Any], Any]) -> Callable[["Varying", Any], Any]:
    def method(self: "Varying", other: Any) -> Any:
        if isinstance(other, Tensor):
            return operation(self.fixed(), other)
        return self.numbers.require(
            lambda: operation(self.value, plain(other)), "a choice depends on a rate or a weight"
        )

    return method


class Varying:
    """Stands in for a float during a recording. It does not subclass float, so no code can read it unnoticed."""

    __slots__ = ("numbers", "value")

    def __init__(self, numbers: HostNumbers, value: float) -> None:
        self.numbers, self.value = numbers, value

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, reflected=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, reflected=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, reflected=True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __neg__(self) -> Any:
        return self * -1

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __float__(self) -> float:
        return float(self.fixed())

    def fixed(self) -> float:
        """The number itself, for an operation that can't take it from the device."""
        return self.numbers.require(lambda: self.value, "a rate or a weight is needed as a number")  # type: ignore[no-any-return]

    def on_device(self, dtype: torch.dtype) -> Tensor | float:
        place = self.numbers.place(self, dtype)
        return self.fixed() if place is None else place

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, options = func.__name__, dict(kwargs or {})
        if name.startswith(FUSED_PREFIX) and type(rate := options.get("lr")) is Varying:
            on_cpu = rate.numbers.scalars.device.type == "cpu"  # Its kernels work with the rate as a double.
            if name == FUSED_ADAGRAD and not on_cpu:  # CUDA's keeps a number as a double, but a tensor is float32.
                return func(*args, **options | {"lr": rate.fixed()})
            return func(*args, **options | {"lr": rate.on_device(torch.float64 if on_cpu else torch.float32)})
        if name in _OPERATIONS and len(args) == 2 and not options:
            return _with_tensor(_OPERATIONS[name], *args)
        if name == "mul_" and args[0].dtype in _WIDE:
            return args[0].mul_(args[1].on_device(args[0].dtype))
        if name == "add_" and type(alpha := options.get("alpha")) is Varying and alpha.numbers.scalars.adds_alike:
            factor = alpha.on_device(torch.float32) if args[0].dtype is torch.float32 else None
            if isinstance(factor, Tensor):
                return args[0].addcmul_(args[1].float(), factor)
        args, options = tree_map_only(Varying, Varying.fixed, (args, options))
        return func(*args, **options)


_WIDE = (torch.float32, torch.float64)
_OPERATIONS = {
    name: operation
    for stem, operation in (("add", operator.add), ("sub", operator.sub), ("mul", operator.mul))
    for name in (stem, f"__{stem}__")
}


def _with_tensor(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """With the bits that a plain number gives. torch works in float32 at least, and rounds a narrower result once."""
    tensor, number = (left, right) if isinstance(left, Tensor) else (right, left)
    if operation is operator.truediv and tensor is right:
        return tensor.reciprocal() * number
    dtype = torch.result_type(tensor, number.value)
    is_exact = operation in (operator.add, operator.sub) and dtype in _WIDE
    if tensor.device != number.numbers.scalars.device or not (
        is_exact or (operation is operator.mul and dtype.is_floating_point) or _are_counts(operation, tensor, number)
    ):
        return operation(*(number.fixed() if operand is number else operand for operand in (left, right)))
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    pair = (number.on_device(wide) if operand is number else operand.to(wide) for operand in (left, right))
    return operation(*pair).to(dtype)


def _are_counts(operation: Callable[[Any, Any], Any], tensor: Tensor, number: Varying) -> bool:
    is_whole = partial(number.numbers.require, lambda: type(number.value) is int, "a count is not always whole")
    return operation in _OPERATIONS.values() and tensor.dtype is torch.int64 and is_whole()


@cache
def _adds_alike(device: torch.device) -> bool:
    """Whether `addcmul` by a tensor rounds as `add` with an alpha does, which is up to the kernels' compiler."""
    first, second = torch.randn(2, 1003, generator=torch.Generator(), dtype=torch.float32, device="cpu").to(device)
    return torch.equal(first.add(second, alpha=0.37), first.addcmul(second, first.new_full((), 0.37)))
