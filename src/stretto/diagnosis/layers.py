"""Finds the module in which a pass first goes non-finite."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stretto.core.trees import tensors_in
from stretto.parallel import shards
from stretto.speedups.deferred_logits import DeferredLogits
from stretto.torch_private.modules import plain_name

MODEL, LOSS = "<model>", "<loss>"
_OWNER = "stretto.diagnosis"


class Finding(NamedTuple):
    """Where a value was first non-finite. Findings sort by time: forward before backward, and then by `order`."""

    backward: bool
    order: int
    module: str
    how: str


class LayerWatch:
    """Reads the device after every module and every node of the backward pass.

    Args:
        masks: Modules whose infinities are known to be harmless. Only a NaN counts in those.

    Attributes:
        forward, backward: The first finding of each pass.
        infinite: Every module that gave a non-finite output.
    """

    def __init__(self, masks: Collection[str] = ()) -> None:
        self._masks = masks
        self._open: list[tuple[str, bool]] = []
        self._order = 0
        self.forward: Finding | None = None
        self.backward: Finding | None = None
        self.infinite: set[str] = set()

    @contextmanager
    def on(self, models: Mapping[str, nn.Module]) -> Iterator[None]:
        names: dict[nn.Module, str] = {}
        for prefix, root in models.items():
            for name, module in root.named_modules(prefix=prefix):
                if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks, so its parent is named.
                    names.setdefault(module, plain_name(name) or MODEL)
        with ExitStack() as hooks:
            for module, name in names.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._open:
            self._claim((args, kwargs), self._open[-1][0])
        self._open.append((name, self.forward is None and _is_spoilt((args, kwargs))))

    def _leave(self, module: nn.Module, args: Any, outputs: Any) -> None:
        name, was_given = self._open.pop()
        self._order += 1
        self._claim(outputs, name)
        # The layers inside a head are seen when the loss runs them, and may draw random numbers if run now.
        if isinstance(outputs, DeferredLogits) and not list(module.children()):
            outputs = outputs.largest_sizes()
        if not _is_spoilt(outputs):
            return
        self.infinite.add(name)
        if self.forward is None and (
            name not in self._masks or any(output.isnan().any() for output in _values(outputs))
        ):
            has_own = _is_spoilt(list(module.parameters(recurse=False)))
            how = ", and its parameters are not finite" * has_own + ", and its input already was not finite" * was_given
            self.forward = Finding(False, self._order, name, f"in the forward pass{how}")

    def _claim(self, tensors: Any, name: str) -> None:
        """The nodes of the graph behind `tensors` that no module has claimed are this one's work."""
        waiting: list[Any] = [tensor.grad_fn for tensor in tensors_in(tensors)]
        while waiting:
            node = waiting.pop()
            # One that leads nowhere adds to a parameter's gradient, and may outlive this pass.
            if node is not None and node.next_functions and _OWNER not in node.metadata:
                node.metadata[_OWNER] = name
                node.register_hook(partial(self._after_node, name, node.name()))
                waiting += [following for following, _ in node.next_functions]

    def _after_node(self, name: str, operation: str, results: Any, given: Any) -> None:
        self._order += 1
        if self.backward is None and _is_spoilt(given):  # From outside every module.
            self.backward = Finding(True, self._order, LOSS, "in the backward pass")
        elif self.backward is None and _is_spoilt(results):
            self.backward = Finding(True, self._order, name, f"in the backward pass, in {operation}")


def _values(nest: Any) -> Iterator[Tensor]:
    for tensor in tensors_in(nest):
        if tensor.is_floating_point() or tensor.is_complex():
            own = shards.local(tensor.detach())
            own = own.coalesce().values() if own.is_sparse else own.values() if own.is_nested else own
            yield own.float() if own.element_size() == 1 else own


def _is_spoilt(nest: Any) -> bool:
    return not all(value.isfinite().all() for value in _values(nest))
