"""`compile="blocks"`: one graph serves all the blocks of a kind, so a deep model starts as soon as a shallow one."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from stretto.errors import ConfigError
from stretto.modules import is_cache
from stretto.objective.function import FunctionObjective
from stretto.objective.objective import Objective
from stretto.objective.packing import without_cache
from stretto.objective.weighting import Microbatch
from stretto.parallel import Strategy
from stretto.plugins.dispatch import Dispatcher
from stretto.state import RunState
from stretto.state.run_state import Passes
from stretto.step import dynamo
from stretto.step.compiled import CompiledModules
from stretto.torch_private.modules import call_uncompiled

_STACKS = (nn.Sequential, nn.ModuleList)
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict)


class CompiledBlocks(CompiledModules):
    """Compiles the repeated blocks and, apart from them, the loss. That of an objective is a part of its own code."""

    def __init__(
        self,
        objective: Objective,
        saved: RunState,
        plugins: Dispatcher,
        parallel: Strategy,
        eager: Passes,
        replay: bool,
    ) -> None:
        blocks = [block for root in saved.models.values() for block in repeated_blocks(root)]
        if not blocks:
            raise ConfigError(
                f'compile="blocks" found no repeated blocks in {type(saved.models.main).__name__}: no two modules of '
                "one class, with layers inside them, stand side by side. Pass compile=True."
            )
        super().__init__(list(dict.fromkeys(blocks)), objective, saved, plugins, parallel, eager, replay)
        self._own_graphs = False
        numbers: dict[Hashable, int] = {}
        self._kinds = {block: numbers.setdefault(_kind(block), len(numbers)) for block in self._modules}
        self._is_objective = isinstance(objective, FunctionObjective)
        self._with_own_loss = [
            each
            for each in saved.models.main.modules()
            if objective.in_forward and not self._is_objective and _has_loss_function(each)
        ]

    @contextmanager
    def in_force(self) -> Iterator[None]:
        # Blocks of a kind may yet differ in a setting, such as a rate of dropping, and each then needs a graph.
        with super().in_force(), dynamo.with_room_for(len(self._modules)):
            yield

    def forward(self, microbatch: Microbatch, batch: Any) -> Any:
        with ExitStack() as held:
            if not self._is_objective:  # A block finds its place in a cache by its number, so none could share a graph.
                held.enter_context(without_cache(self._objective.model))
            for model in self._with_own_loss if self._can_compile_loss(microbatch, batch) else ():
                held.enter_context(_loss_through(self._graph(_call), model))
            return self._objective.forward(batch)

    def loss(self, microbatch: Microbatch, outputs: Any, batch: Any) -> Any:
        if self._objective.in_forward or not self._can_compile_loss(microbatch, batch):
            return self._objective.loss(outputs, batch)
        try:
            return self._graph(_call)(self._objective.loss, outputs, batch)
        except Exception as error:
            raise self._as_eager(error, batch)  # noqa: B904

    def explain(self) -> list[str]:
        counts = Counter(type(block).__name__ for block in self._modules)
        blocks = ", ".join(f"{count} x {name}" for name, count in counts.items())
        loss = ", and the loss" * ((self._shapes, _call) in self._graphs)
        return [f"Compiled: {blocks}{loss}. The rest runs eagerly", f"  {self._policy.summary()}"]

    def _call_of(self, module: nn.Module) -> Callable[..., Any]:
        return partial(_call_block, self._graph(call_uncompiled, self._kinds[module]), module)


def _has_loss_function(module: Any) -> bool:
    """Whether it is a Hugging Face model with a head, and a loss that is a plain function."""
    if not hasattr(type(module), "loss_function") or not hasattr(type(module), "get_output_embeddings"):
        return False
    return module.get_output_embeddings() is not None and not isinstance(module.loss_function, nn.Module)


@contextmanager
def _loss_through(graph: Callable[..., Any], model: Any) -> Iterator[None]:
    """Inside it, a Hugging Face model's loss is called through `graph`."""
    own = vars(model).get("_loss_function")
    model.loss_function = partial(graph, model.loss_function)
    try:
        yield
    finally:
        if own is None:
            del model._loss_function
        else:
            model.loss_function = own


def _call_block(graph: Callable[..., Any], block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    is_generating = not torch.is_grad_enabled() and any(map(is_cache, (*args, *kwargs.values())))
    return (call_uncompiled if is_generating else graph)(block, *args, **kwargs)  # Every token has new shapes.


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The siblings of one class that hold layers. Stages and stacks are looked into for smaller ones."""
    parts = [each for each in module.children() if next(each.children(), None) is not None]
    counts, found = Counter(map(type, parts)), []
    for part in parts:
        inner = repeated_blocks(part)
        is_member = isinstance(module, _STACKS) and not isinstance(part, nn.Sequential)
        repeats = counts[type(part)] > 1 and not isinstance(part, _NEVER_CALLED)
        found += [part] if repeats and (is_member or not inner) else inner
    return found


def _kind(block: nn.Module) -> Hashable:
    shapes = [each.shape for each in block.parameters() if not torch.nn.parameter.is_lazy(each)]
    return *map(type, block.modules()), *shapes
