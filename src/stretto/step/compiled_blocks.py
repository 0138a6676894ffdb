"""`compile="blocks"`: one graph serves all the blocks of a kind, so a deep model starts as soon as a shallow one."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from stretto.errors import ConfigError
from stretto.integrations import adapter_for
from stretto.integrations.blocks import find_blocks
from stretto.integrations.packing import without_cache
from stretto.integrations.transformers import is_cache
from stretto.objective.function_objective import FunctionObjective
from stretto.objective.objective import Objective
from stretto.objective.weighting import Microbatch
from stretto.parallel import Precision, Strategy
from stretto.plugins.dispatch import Dispatcher
from stretto.state import RunState
from stretto.state.run_state import PluginPasses
from stretto.step.compiled import CompiledModules
from stretto.torch_private import compiler
from stretto.torch_private.modules import call_uncompiled


class CompiledBlocks(CompiledModules):
    """Compiles the repeated blocks and, apart from them, the loss. That of an objective is a part of its own code."""

    def __init__(
        self,
        objective: Objective,
        saved: RunState,
        plugins: Dispatcher,
        parallel: Strategy,
        eager: PluginPasses,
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
        calls_model = not isinstance(objective, FunctionObjective)
        self._drops_cache = calls_model and adapter_for(objective.model).makes_cache(objective.model)
        self._with_own_loss = {
            module: adapter
            for module in (saved.models.main.modules() if calls_model and objective.in_forward else ())
            if (adapter := adapter_for(module)).has_loss_function(module)
        }

    @contextmanager
    def in_force(self, precision: Precision) -> Iterator[None]:
        # Blocks of a kind may yet differ in a setting, such as a rate of dropping, and each then needs a graph.
        with super().in_force(precision), compiler.with_room_for(len(self._modules)):
            yield

    def forward(self, microbatch: Microbatch, batch: Any) -> Any:
        with ExitStack() as held:
            if self._drops_cache:  # A block finds its place in a cache by its number, so none could share a graph.
                held.enter_context(without_cache(self._objective.model))
            if self._can_compile_loss(microbatch, batch):
                for model, adapter in self._with_own_loss.items():
                    held.enter_context(adapter.wrapping_loss(model, self._graph(_call)))
            return self._objective.forward(batch)

    def loss(self, microbatch: Microbatch, outputs: Any, batch: Any) -> Any:
        if self._objective.in_forward or not self._can_compile_loss(microbatch, batch):
            return self._objective.loss(outputs, batch)
        try:
            return self._graph(_call)(self._objective.loss, outputs, batch)
        except Exception as error:
            raise self._as_eager(error, batch)  # noqa: B904

    def _what_is_compiled(self) -> list[str]:
        counts = Counter(type(block).__name__ for block in self._modules)
        blocks = ", ".join(f"{count} x {name}" for name, count in counts.items())
        loss = ", and the loss" * ((self._shapes, _call) in self._graphs)
        return [f"Compiled: {blocks}{loss}. The rest runs eagerly"]

    def _call_of(self, module: nn.Module) -> Callable[..., Any]:
        return partial(_call_block, self._graph(call_uncompiled, self._kinds[module]), module)


def _call_block(graph: Callable[..., Any], block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    is_generating = not torch.is_grad_enabled() and any(map(is_cache, (*args, *kwargs.values())))
    return (call_uncompiled if is_generating else graph)(block, *args, **kwargs)  # Every token has new shapes.


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The model's blocks, less any that is the only one of its class and so could share its graph with none."""
    blocks = list(find_blocks(model))
    counts = Counter(map(type, blocks))
    return [block for block in blocks if counts[type(block)] > 1]


def _kind(block: nn.Module) -> Hashable:
    shapes = [parameter.shape for parameter in block.parameters() if not torch.nn.parameter.is_lazy(parameter)]
    return *map(type, block.modules()), *shapes
