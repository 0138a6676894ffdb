"""What the tracers know about torch's functions, which `__torch_function__` shows them by name.

Three tracers use it, and each answers one question:

- `watching.Watch`: of which means is a loss or a metric the sum, and how many terms does each have?
- `row_mixing.ShapeTrace`: does any operation of a loss tie its rows together, even with a weight of zero?
- `scoring.mean_form._ValueTrace`: does a metric compute the same values for a row whichever rows come with it?
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

CASTS = {"to", "type", "type_as", "long", "int", "float", "double", "contiguous", "clone", "detach", "cpu", "cuda"}
"""They keep the shape of their first argument, and take at most a type or a device from any other."""
RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "view_as", "reshape_as", "ravel"}
"""They keep the elements in their order."""
READS = {"item", "__int__", "__float__", "__index__", "tolist", "numpy", "__array__"}
"""They hand a tensor's values to Python or NumPy, where no tracer can follow."""


def writes_in_place(name: str) -> bool:
    """Whether the function of this name may write to its first argument."""
    return name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.startswith("_"))


def takes_only_shape(name: str) -> bool:
    """Whether the function of this name uses no value of its first argument, as `zeros_like` and `new_ones` don't."""
    return name.endswith("_like") or name.startswith("new_")


def tensors_made(name: str, args: Sequence[Any], result: Any) -> list[Tensor]:
    """The tensors that a call returned. An indexed assignment returns none, so it gives the one that was written."""
    return list(tensors_among([args[0] if name == "__setitem__" else result]))


def tensors_among(values: Sequence[Any]) -> Iterator[Tensor]:
    """The tensors among a torch function's arguments or results."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (tuple, list)):
            yield from tensors_among(value)
        elif isinstance(value, slice):
            yield from tensors_among((value.start, value.stop))
