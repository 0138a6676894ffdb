"""Lets an initialiser that was written for a whole model fill a sharded one, a tensor at a time.

Each tensor is whole while it is written, so its values are the same under any sharding.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stretto.parallel import Strategy, shards
from stretto.torch_private.tensors import is_viewed, tree_map_only

_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}
_NEED_NO_VALUES = {"size", "dim", "ndimension", "numel", "nelement", "__len__", "is_floating_point", "requires_grad_"}


class WholeTensors(TorchFunctionMode):
    """Inside `writing`, an operation on one of the model's tensors gets a whole copy of it.

    When the next is needed, each process keeps its part of the first process's copy, and lets it go. One that is used
    again is gathered. So all processes must use the same tensors in the same order.

    The `given` tensors have values already. Any other begins as the `blank` byte, or as NaN.

    Attributes:
        touched: The tensors that the latest `writing` block has used.
    """

    def __init__(self, tensors: Iterable[Tensor], given: Iterable[Tensor], parallel: Strategy, blank: int) -> None:
        super().__init__()
        self._tensors, self._given, self._parallel, self._blank = set(tensors), set(given), parallel, blank
        self._stored: set[Tensor] = set()
        self._open: dict[Tensor, Tensor] = {}
        self._protected: Container[Tensor] = ()
        self.touched: set[Tensor] = set()

    @contextmanager
    def writing(self, protected: Container[Tensor]) -> Iterator[None]:
        """What is written to the `protected` tensors is thrown away."""
        self._close([opened for opened in self._open if opened in protected])
        self._protected, self.touched = protected, set()
        with self:
            yield
        self._open = {opened: whole for opened, whole in self._open.items() if opened not in protected}
        self._protected = ()

    def is_used(self, tensor: Tensor) -> bool:
        return tensor in self._stored or tensor in self._open

    def flush(self) -> None:
        self._close(list(self._open))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else None  # type: ignore[attr-defined]
        if name in _NEED_NO_VALUES or (attribute is not None and attribute not in _VIEWS):
            return func(*args, **kwargs)
        if (name, attribute) == ("__set__", "data") and args[0] in self._tensors:
            func = Tensor.copy_
        given: list[tuple[Tensor, Tensor]] = []

        def whole(tensor: Tensor) -> Tensor:
            if tensor not in self._tensors:
                return tensor
            given.append((tensor, self._whole(tensor).detach()))  # While this alias lives, the copy stays open.
            return given[-1][1]

        args, kwargs = tree_map_only(Tensor, whole, (args, kwargs))
        result = func(*args, **kwargs)
        result = next((tensor for tensor, alias in given if alias is result), result)
        given.clear()  # The closure may outlive this call.
        return result

    def _whole(self, tensor: Tensor) -> Tensor:
        self.touched.add(tensor)
        if tensor not in self._open:
            if self._open:
                # Agreed, because when a view is collected may differ between the processes.
                viewed = self._parallel.channel.exchange([is_viewed(whole) for whole in self._open.values()])
                self._close([opened for opened, views in zip(self._open, viewed, strict=True) if not any(views)])
            if tensor in self._given or (tensor in self._stored and tensor not in self._protected):
                self._open[tensor] = _gathered(tensor)
            else:
                empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
                self._open[tensor] = make_blank(empty, self._blank)
        return self._open[tensor]

    def _close(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            whole = self._open.pop(tensor)
            if tensor in self._protected:
                continue
            self._parallel.follow_leader(whole)
            own = _raw(shards.local(tensor).detach())
            if shards.is_sharded(tensor):
                for box in shards.boxes(tensor):
                    part = shards.block(_raw(whole), box.offsets, box.sizes)
                    shards.block(own, box.local_offsets, box.sizes).copy_(part)
            else:
                own.copy_(_raw(whole))
            self._stored.add(tensor)


def make_blank(tensor: Tensor, byte: int) -> Tensor:
    """Fill this process's part with a mark that shows what is never written. NaN also outlasts arithmetic."""
    _raw(shards.local(tensor).detach()).fill_(_mark(tensor, byte))
    return tensor


def still_blank(tensor: Tensor, byte: int) -> Tensor:
    """Where this process's part holds that mark."""
    own = _raw(shards.local(tensor).detach())
    return own.isnan() if own.is_floating_point() or own.is_complex() else own == _mark(tensor, byte)


def _mark(tensor: Tensor, byte: int) -> float:
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return int.from_bytes(bytes([byte]) * tensor.element_size())


def _raw(tensor: Tensor) -> Tensor:
    """As a byte, a boolean can hold a mark that is neither true nor false."""
    return tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor


def _gathered(tensor: Tensor) -> Tensor:
    whole = shards.whole(tensor)
    return _raw(whole).clone(memory_format=torch.contiguous_format).view(whole.dtype)
