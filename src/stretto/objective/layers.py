"""Splits a model's layers, and not its loss: the user's code runs once, on the whole batch, and so is always right.

    layers = find_row_wise(models, lambda: objective(few_samples), samples=3, parallel=parallel)
    with in_slices(layers, parts=grad_accum, parallel=parallel):
        loss = objective(whole_batch)
        (loss * parallel.gradient_factor / parallel.topology.data_size).backward()

A module that treats rows independently runs a slice at a time, and each process runs only its share of the rows. Any
other module runs whole on every process, so finding fewer modules costs only memory and time.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from stretto.core.intercepting import replacing
from stretto.core.rewind import Rewind
from stretto.core.seeding import GlobalGenerators, derive_seed
from stretto.core.trees import Layout, flatten
from stretto.data.rows import even_slices
from stretto.errors import ConfigError
from stretto.integrations.packing import without_cache
from stretto.objective.cuts import Call, Cut, emptied, join_leaves
from stretto.objective.slices import run_and_gather, shared_input
from stretto.parallel import Strategy
from stretto.torch_private.dispatch import is_in_transform

Forward = Callable[..., Any]


@dataclass(frozen=True)
class RowWise:
    """The modules that treat rows independently.

    Attributes:
        cuts: For each module, how to slice each form of call. A call of any other form runs whole.
        cached: The modules that are told to make no key-value cache, since a cache can't be cut into rows.
        covered: The share of the trained weights that these modules hold, from 0 to 1.
    """

    cuts: dict[nn.Module, dict[Hashable, Cut]] = field(default_factory=dict)
    cached: Sequence[nn.Module] = ()
    covered: float = 0.0


@contextmanager
def in_slices(layers: RowWise, parts: int, parallel: Strategy) -> Iterator[None]:
    """Inside it, each process runs its share of those modules' rows, in `parts` slices. Run the backward pass inside.

    All processes must enter it, hold the same whole batch, and backpropagate `loss / data_size`. Noise that is drawn
    outside the modules is then the same on all of them. All slices but the last run again in the backward pass.
    """
    with ExitStack() as held:
        if parallel.topology.data_size > 1:
            held.enter_context(GlobalGenerators(parallel.device).seeded(parallel.gather_shares(_draw_seed())[0]))
        for module in layers.cached:
            held.enter_context(without_cache(module))
        _slicers.append(slicer := _Slicer(layers, parts, parallel))
        held.callback(_slicers.pop)
        held.enter_context(slicer.installed(layers.cuts))
        yield


def on_own_rows(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """For row-wise work that is no module's call, such as a deferred head: `function(parts, *tensors)`.

    Inside `in_slices`, each process gives `function` its share of the rows, and the results are gathered. `function`
    must itself take those rows in `parts` times as many pieces as it would take a microbatch.
    """
    return _slicers[-1].on_own_rows(function, tensors) if _slicers else function(1, *tensors)


def unsliced() -> AbstractContextManager[None]:
    """Inside it, `in_slices` is off, so that a process can call the modules by itself and on rows of its own."""
    return _installed[-1].inside() if _installed else nullcontext()


_slicers: list["_Slicer"] = []  # Not for each thread, since a GPU's backward pass runs in another.
_installed: list["Interceptor"] = []


class Interceptor:
    """Stands in for some modules' `forward`, inside their hooks, where FSDP has gathered the weights."""

    _is_inside = False

    def call(self, module: nn.Module, forward: Forward, call: Call, whole: Callable[[], Any]) -> Any:
        raise NotImplementedError

    @contextmanager
    def installed(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        with replacing("forward", [(module, self._in_place_of(module, module.forward)) for module in modules]):
            _installed.append(self)
            try:
                yield
            finally:
                _installed.pop()

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Modules that are called in this block run as they are written."""
        earlier, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = earlier

    def _in_place_of(self, module: nn.Module, forward: Forward) -> Forward:
        @wraps(forward, updated=())
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            # torch.func lends a module other weights for a while, and they are gone when a slice would run again.
            if (
                self._is_inside
                or is_in_transform()
                or not all(isinstance(w, nn.Parameter) for w in module.parameters())
            ):
                return forward(*args, **kwargs)
            return self.call(module, forward, Call(args, kwargs), partial(forward, *args, **kwargs))

        eager: Forward = torch.compiler.disable(intercepted)
        return eager


class _Slicer(Interceptor):
    def __init__(self, layers: RowWise, parts: int, parallel: Strategy) -> None:
        self._cuts, self._parts, self._parallel = layers.cuts, parts, parallel
        self._rewinds = {module: Rewind([module], device=parallel.device) for module in layers.cuts}

    def call(self, module: nn.Module, forward: Forward, call: Call, whole: Callable[[], Any]) -> Any:
        parallel, cut = self._parallel, self._cuts[module].get(form_of(module, call))
        is_split = self._parts * parallel.topology.data_size > 1
        if not is_split or cut is None or call.proportions(cut.inputs) != cut.proportions or call.rows(cut.inputs) < 2:
            return whole()
        call.leaves = [shared_input(leaf, parallel) if isinstance(leaf, Tensor) else leaf for leaf in call.leaves]
        slices = self._own_slices(call.rows(cut.inputs))
        own, fillers = ([call.sliced(cut.inputs, rows) for rows in kind] for kind in slices)
        template = call.emptied()  # The backward pass keeps these layouts, so they hold no tensor of the batch.
        layouts: list[Layout] = []

        def run(leaves: Sequence[Any]) -> list[Any]:
            args, kwargs = template.unflatten(leaves)
            with self.inside():
                outputs, layout = flatten(forward(*args, **kwargs))
            if not layouts:
                layouts.append(emptied(layout, outputs))
            return outputs

        def join(results: Sequence[Sequence[Any]]) -> list[Any]:
            try:
                return join_leaves(results, cut.outputs)
            except (TypeError, ValueError, RuntimeError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise ConfigError(
                    f"The loss needs the whole batch, so {type(module).__name__} was run on slices of it, but their "
                    f"outputs can't be joined: {error} Give its outputs the same shape for any rows of a batch, or "
                    'pass loss_over="microbatch" to take the loss of each microbatch separately.'
                ) from None

        with self._own_noise():
            joined = run_and_gather(run, own, join, self._rewinds[module], parallel, fillers)
        return layouts[0].unflatten(joined)

    def on_own_rows(self, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
        topology, rows = self._parallel.topology, len(tensors[0])
        if self._is_inside or rows < topology.data_size:
            return function(1, *tensors)
        if not torch.is_grad_enabled():  # Such as an accuracy, which not every process may be taking.
            return function(self._parts * topology.data_size, *tensors)
        own = even_slices(rows, topology.data_size)[topology.data_rank]
        share = [shared_input(tensor, self._parallel)[own] for tensor in tensors]
        with self._own_noise():
            return run_and_gather(
                lambda rows: function(self._parts, *rows),
                [share],
                lambda results: torch.cat(list(results)),
                Rewind(),
                self._parallel,
            )

    def _own_slices(self, rows: int) -> tuple[list[slice], list[slice]]:
        """The rows of this process's passes, and of its fillers. Every process runs at least one pass."""
        shares = even_slices(rows, self._parallel.topology.data_size)
        longest, rank = even_slices(shares[0].stop, self._parts), self._parallel.topology.data_rank
        own = []
        if rank < len(shares):
            start, stop = shares[rank].start, shares[rank].stop
            own = [slice(start + part.start, start + part.stop) for part in even_slices(stop - start, self._parts)]
        passes = len(longest) if self._parallel.lockstep else 1
        return own, longest[-1:] * (passes - len(own))

    def _own_noise(self) -> Any:
        """Gives each process its own draws. The seed comes from the shared stream, so a recomputation repeats it."""
        if self._parallel.topology.data_size == 1:
            return nullcontext()
        seed = derive_seed(_draw_seed(), self._parallel.topology.data_rank)
        return GlobalGenerators(self._parallel.device).seeded(seed)


def form_of(module: nn.Module, call: Call) -> str:
    """What two calls must have in common for one `Cut` to serve both, as text that a checkpoint can hold."""
    return repr((module.training, call.form))


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))
