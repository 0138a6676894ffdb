"""`compile=True`: calls the model and the loss as graphs, with one for each shape of batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto import cuda
from stretto.core.trees import tensors_in
from stretto.data.batch import own_copy
from stretto.data.spec import Count
from stretto.data.targets import weighted_targets
from stretto.events import AFTER_INIT, BETWEEN_FORWARD_AND_LOSS
from stretto.objective.objective import ForwardAndLoss, Objective
from stretto.objective.weighting import Microbatch, is_known_empty
from stretto.parallel import Precision, Strategy, matrix_products
from stretto.plugins.dispatch import Dispatcher
from stretto.state import RunState
from stretto.state.run_state import PluginPasses
from stretto.step.calls import Calls
from stretto.torch_private import compiler
from stretto.torch_private.modules import call_uncompiled, called_through, is_compiled


class CompiledCalls(Calls):
    """The forward pass and the loss as one graph, or the forward pass alone where something comes between them."""

    def __init__(
        self,
        objective: Objective,
        saved: RunState,
        plugins: Dispatcher,
        parallel: Strategy,
        eager: PluginPasses,
        replay: bool,
    ) -> None:
        super().__init__(objective)
        compiler.check_compiler(parallel.device)
        self._saved, self._parallel, self._eager = saved, parallel, eager
        self._between = [
            f"{plugin.name} runs at {event.name}"
            for event in BETWEEN_FORWARD_AND_LOSS
            for plugin in plugins.at([event])
        ]
        self._parameters = list(saved.models.parameter_names())
        self._lazy = [tensor for tensor in (*self._parameters, *saved.models.main.buffers()) if is_lazy(tensor)]
        self._own_graphs = cuda.is_gpu(parallel.device) and not replay
        self._freezes = bool(plugins.plan.writers(AFTER_INIT, "trainable"))
        self._trainable: list[bool] = []
        self._graphs: dict[object, Callable[..., Any]] = {}
        self._policy = ShapePolicy()
        self._shapes: Shapes | None = None
        self._weighted = False
        self._loss: Any = None

    def begin(self, batch: Any) -> None:
        self._lazy = self._lazy and [tensor for tensor in self._lazy if is_lazy(tensor)]
        self._shapes = None if batch is None or self._lazy else self._policy.choose(batch)
        if self._own_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        # torch stops recompiling a graph after eight changes, and a resumed run would count anew.
        if (
            self._freezes
            and (trainable := [parameter.requires_grad for parameter in self._parameters]) != self._trainable
        ):
            self._trainable = trainable
            self._graphs = {}

    def watch_next(self, batch: Any) -> bool:
        return False

    @property
    def variant(self) -> object:
        return self._shapes

    def of(self, microbatch: Microbatch) -> ForwardAndLoss:
        return self._halves(microbatch)

    def forward(self, microbatch: Microbatch, batch: Any) -> Any:
        """A microbatch's outputs. Where the loss is a part of the same graph, it is kept for `loss`."""
        self._loss = None
        if self._shapes is None or any(map(is_known_empty, _counts(microbatch))):
            return self._objective.forward(batch)
        if not self._can_compile_loss(microbatch, batch) or self._between or self._objective.over_batch:
            return self._run(_forward, batch)
        outputs, self._loss = self._run(_forward_and_loss, batch)
        return outputs

    def loss(self, microbatch: Microbatch, outputs: Any, batch: Any) -> Any:
        loss, self._loss = self._loss, None
        return self._objective.loss(outputs, batch) if loss is None else loss

    def explain(self) -> list[str]:
        if self.is_bypassed:
            return ["Compiled: nothing, because the loss is over the whole batch, and its layers run in slices"]
        return [*self._what_is_compiled(), f"  {self._policy.summary()}"]

    def _what_is_compiled(self) -> list[str]:
        splits = self._between + ["the targets are weighted"] * self._weighted
        splits += ["the loss is over the whole batch"] * self._objective.over_batch
        splits += ["the loss returns a Mean"] * self._objective.counting.uses_means
        splits += ["the loss is watched to count its terms"] * self._objective.counting.always_watched
        parts = "the forward pass and its backward pass. The loss, the" if splits else "forward, loss and backward. The"
        return [
            f"Compiled: {parts} screen and the update run eagerly",
            *(f"  split because {split}" for split in splits),
        ]

    def state_dict(self) -> dict[str, Any]:
        return self._policy.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._policy.load_state_dict(state)

    def _can_compile_loss(self, microbatch: Microbatch, batch: Any) -> bool:
        counting, counts = self._objective.counting, _counts(microbatch)
        # The weights of mixed targets are numbers that change with every batch, and would be compiled every time.
        self._weighted = weighted_targets(batch) is not None
        is_unknown = any(isinstance(count, Tensor) for count in counts)
        may_be_empty = any(map(is_known_empty, counts)) or (is_unknown and not counting.safe_when_empty)
        return self._shapes is not None and not (
            self._weighted or counting.uses_means or may_be_empty or microbatch.is_watched
        )

    def _run(self, function: Callable[..., Any], batch: Any) -> Any:
        assert self._shapes is not None
        # With several microbatches, a CUDA graph's replay would overwrite the gradients that the last one left.
        replayed = self._own_graphs and self._saved.grad_accum == 1 and self._parallel.topology.size == 1
        replayed &= not self._objective.counting.uses_means  # The copy of a Mean would have no count or weight.
        if (graph := self._graphs.get(key := (self._shapes, function, replayed))) is None:
            graph = self._graphs[key] = compiler.compile_apart(function, cuda_graphs=replayed)
        try:
            results = graph(self._objective, batch)
        except Exception as error:
            raise self._as_eager(error, batch)  # noqa: B904
        return own_copy(results) if replayed else results  # The next replay overwrites them.

    def _as_eager(self, error: Exception, batch: Any) -> Exception:
        """Run the user's code eagerly, and return its own exception, which is clearer than the compiler's `error`."""
        # Under FSDP a forward pass needs the other processes, and a GPU's own errors would only come again.
        if self._parallel.sharded or isinstance(error, (torch.OutOfMemoryError, torch.AcceleratorError)):
            return error
        if compiler.ends_recomputation(error):
            return error
        try:
            self._eager.loss(batch)
        except Exception as own:
            own.__suppress_context__ |= own.__context__ is error
            return own
        return error


class CompiledModules(CompiledCalls):
    """Compiles some modules, and leaves the code that calls them as it is.

    An objective is such code: it may read the time, and would then be compiled anew in every step.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        objective: Objective,
        saved: RunState,
        plugins: Dispatcher,
        parallel: Strategy,
        eager: PluginPasses,
        replay: bool,
    ) -> None:
        super().__init__(objective, saved, plugins, parallel, eager, replay)
        self._modules = [module for module in modules if not is_compiled(module)]

    @contextmanager
    def in_force(self, precision: Precision) -> Iterator[None]:
        # Through the backward pass too, in which activation checkpointing calls them again.
        calls = {module: self._call_of(module) for module in self._modules if self._shapes is not None}
        with called_through(calls), matrix_products(precision):
            yield

    def forward(self, microbatch: Microbatch, batch: Any) -> Any:
        return self._objective.forward(batch)

    def _what_is_compiled(self) -> list[str]:
        kinds = ", ".join(sorted({type(module).__name__ for module in self._modules}))
        return [f"Compiled: {kinds}. What calls them, the screen and the update run eagerly"]

    def _call_of(self, module: nn.Module) -> Callable[..., Any]:
        return partial(self._graph(call_uncompiled, module), module)

    def _graph(self, function: Callable[..., Any], *apart: object) -> Callable[..., Any]:
        """`function` compiled for this step's shapes, anew for each value of `apart`."""
        if (graph := self._graphs.get(key := (self._shapes, function, *apart))) is None:
            graph = self._graphs[key] = compiler.compile_apart(function, cuda_graphs=False)
        return graph


def _counts(microbatch: Microbatch) -> list[Count]:
    return list((microbatch.terms or {}).values())


def _forward_and_loss(objective: Objective, batch: Any) -> tuple[Any, Any]:
    outputs = objective.forward(batch)
    # Detached, or the backward graph would take a tensor of zeros for each output.
    return compiler.detached(outputs), objective.loss(outputs, batch)


def _forward(objective: Objective, batch: Any) -> Any:
    return objective.forward(batch)


Shapes = tuple[tuple[int, ...], ...]

AT_ONCE, WORTH_IT, MOST = 4, 100, 32


class ShapePolicy:
    """The first few shapes are compiled at once, and a later one when it has proved common. The rest run eagerly.

    Graphs for variable shapes would round according to the batch that they happened to be built on. This choice
    depends only on the counts, which are saved, so a resumed run makes it alike.
    """

    def __init__(self) -> None:
        self._compiled: set[Shapes] = set()
        self._waiting: dict[Shapes, int] = {}

    def choose(self, batch: Any) -> Shapes | None:
        """Count a batch. Returns its shapes if they have a graph, or are to get one now."""
        shapes = tuple([tensor.shape for tensor in tensors_in(batch)])
        if shapes in self._compiled:
            return shapes
        if len(self._compiled) >= MOST:
            return None
        self._waiting[shapes] = self._waiting.get(shapes, 0) + 1
        if len(self._compiled) >= AT_ONCE and self._waiting[shapes] < WORTH_IT:
            return None
        del self._waiting[shapes]
        self._compiled.add(shapes)
        return shapes

    def summary(self) -> str:
        eager = f", and {len(self._waiting)} rarer one(s) run eagerly" if self._waiting else ""
        return f"{len(self._compiled)} shape(s) of batch compiled so far{eager}"

    def state_dict(self) -> dict[str, Any]:
        return {
            "compiled": [list(map(list, shapes)) for shapes in sorted(self._compiled)],
            "waiting": [[list(map(list, shapes)), count] for shapes, count in self._waiting.items()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._compiled = {tuple(map(tuple, shapes)) for shapes in state["compiled"]}
        self._waiting = {tuple(map(tuple, shapes)): count for shapes, count in state["waiting"]}
