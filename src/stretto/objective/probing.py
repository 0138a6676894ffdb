"""Finds the modules that treat rows independently, by trying each on a few samples, whole and in slices."""

import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from stretto.core.copies import same
from stretto.core.modules import is_batch_norm
from stretto.core.rewind import Rewind
from stretto.core.trees import detached, flatten, tensors_in
from stretto.data.batch import own_copy
from stretto.integrations import adapter_for
from stretto.objective.cuts import Call, Cut, joining_dims, may_have_rows, rows_differ
from stretto.objective.layers import Forward, Interceptor, RowWise, form_of, in_slices
from stretto.objective.noise import held_still, repeatable
from stretto.parallel import Strategy, shards
from stretto.torch_private.modules import FORWARD_HOOKS

_ORDINARY_TYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_HOOKING_LIBRARIES = {"torch", "stretto", "transformers", "peft", "accelerate"}


def find_row_wise(
    modules: Iterable[nn.Module], objective: Callable[[], Any], samples: int, parallel: Strategy
) -> RowWise:
    """Find the outermost modules that give the same rows whether those come together or apart.

    All processes must call it, with the same samples. The modules and the generators are left as they were. Only the
    code that these samples reach is tried, so search again now and then.

    Args:
        modules: The model and its companions.
        objective: Takes the loss of a fresh copy of a few samples, and returns it. It is called several times, in the
            caller's grad mode. Full precision tells best whether rows are tied.
        samples: How many they are, at least 2. A number that no other dimension has is best, such as 3, 5 or 7.
    """
    roots = list(modules)
    members = list(dict.fromkeys(module for root in roots for module in root.modules()))
    parallel.release()
    search = _Search(roots, objective, samples, parallel)
    with _noting_gradients(roots) as differentiated:
        expected = search.loss(nullcontext())
    candidates = [module for module in members if _is_candidate(module, differentiated)]
    cached = [module for module in members if adapter_for(module).makes_cache(module)]
    if cached and not search.gives(expected, RowWise(cached=cached)):
        cached = []
    while True:
        cuts = search.cuts(candidates, cached)
        if not cuts or search.gives(expected, RowWise(cuts, cached)):
            return RowWise(cuts, cached, _share_of_weights(cuts, roots))
        # Something leaves a module by another way than its outputs, such as a global list.
        leaking = [module for module in cuts if not search.gives(expected, RowWise({module: cuts[module]}, cached))]
        candidates = [module for module in candidates if module not in (leaking or cuts)]


class _Search(Interceptor):
    """Tries each call whole and in slices. Where that fails, the call goes on, and the modules inside are tried."""

    _TRIES = 3  # Of each form of call. A recurrent cell is called hundreds of times.

    def __init__(self, roots: list[nn.Module], objective: Callable[[], Any], samples: int, parallel: Strategy) -> None:
        self._roots, self._objective, self._samples, self._parallel = roots, objective, samples, parallel
        self._tried: dict[tuple[nn.Module, Hashable], list[Cut | None]] = {}
        self._tolerance = 1e-4 if parallel.device.type == "cpu" else 2e-3  # A GPU may multiply in TF32.

    def loss(self, context: Any, noise: Callable[[list[nn.Module]], Any] = held_still) -> list[Tensor]:
        """The parts of the loss, from a pass inside `context` that leaves no trace."""
        with Rewind(self._roots).undoing(any_generator=True), noise(self._roots), _gates_open(self._roots):
            try:
                with context:
                    return [part.detach() for part in tensors_in(self._objective()) if part.is_floating_point()]
            finally:
                self._parallel.release()

    def gives(self, expected: Sequence[Tensor], layers: RowWise) -> bool:
        """Whether the loss is still `expected` when this process alone runs `layers` in slices."""
        found = _unless_it_fails(lambda: self.loss(in_slices(layers, 2, Strategy(self._parallel.device))))
        close = partial(torch.allclose, rtol=10 * self._tolerance, atol=self._tolerance, equal_nan=True)
        alike = found is not None and [part.shape for part in found] == [part.shape for part in expected]
        return self._everywhere(alike and all(map(close, found or (), expected)))

    def cuts(self, candidates: Iterable[nn.Module], cached: Sequence[nn.Module]) -> dict[nn.Module, dict[Any, Cut]]:
        @contextmanager
        def trying() -> Iterator[None]:
            with in_slices(RowWise(cached=cached), 1, Strategy(self._parallel.device)), self.installed(candidates):
                yield

        self._tried = {}
        # The noise between the tries is real, or a generator's rows would all be alike. A try may leave something
        # behind that the loss then trips on.
        _unless_it_fails(lambda: self.loss(trying(), repeatable))
        cuts: dict[nn.Module, dict[Any, Cut]] = {}
        for (module, form), tries in self._tried.items():
            if tries[0] is not None and len(set(tries)) == 1:
                cuts.setdefault(module, {})[form] = tries[0]
        return cuts

    def call(self, module: nn.Module, forward: Forward, call: Call, whole: Callable[[], Any]) -> Any:
        tries = self._tried.setdefault((module, form_of(module, call)), [])
        if torch.is_autocast_enabled(self._parallel.device.type):
            self._tolerance = 2e-2
        if len(tries) < self._TRIES and None not in tries:
            with self.inside(), Rewind([module], device=self._parallel.device).undoing():
                tries.append(self._try(module, forward, call))
        with self.inside() if tries[0] is not None and len(set(tries)) == 1 else nullcontext():
            return whole()

    def _try(self, module: nn.Module, forward: Forward, call: Call) -> Cut | None:
        if not call.is_transparent or _has_foreign_hooks(module):
            return None

        def run(leaves: Sequence[Any]) -> tuple[list[Any], Any] | None:
            """The outputs' leaves and structure. None if the module has written to its arguments."""
            args, kwargs = call.arguments(own_copy(leaves))
            with held_still([module]):
                outputs, layout = flatten(forward(*args, **kwargs))
            kept = same(own_copy(Call(args, kwargs).leaves), own_copy(list(leaves)))
            return ([detached(leaf) for leaf in outputs], layout.structure) if kept else None

        whole = _unless_it_fails(lambda: run(call.leaves))
        if not self._everywhere(whole is not None and all(map(may_have_rows, whole[0]))):
            return None
        assert whole is not None
        mark = Rewind([module]).mark()  # Only now, since a first call may fill a cache or install hooks.

        def joining(dims: Any) -> Any:
            rows = call.rows(dims)
            edges = sorted({0, 1, (rows + 1) // 2, rows})  # A single row too, which `squeeze()` would lose.
            results = [run(call.sliced(dims, slice(*edge))) for edge in pairwise(edges)]
            if rows < 2 or any(result is None or result[1] != whole[1] for result in results):
                return None
            return joining_dims(whole[0], [result[0] for result in results if result], self._tolerance)

        for dims in call.guesses(self._samples):
            outputs = _unless_it_fails(partial(joining, dims))
            if self._everywhere(outputs is not None and rows_differ(whole[0], outputs)):
                return Cut(dims, outputs, call.proportions(dims)) if self._everywhere(not mark.changed()) else None
        return None

    def _everywhere(self, holds: bool) -> bool:
        """Whether it holds on all processes. They may round differently, and must still decide alike."""
        return all(self._parallel.channel.gather(holds))


def _unless_it_fails(attempt: Callable[[], Any]) -> Any:
    """The result, or None. Code that was not written for slices may raise anything when it is given one."""
    try:
        return attempt()
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return None


def _is_candidate(module: nn.Module, differentiated: Collection[Tensor]) -> bool:
    """Whether to try slicing `module`. That would save nothing for a lone BatchNorm or a layer without weights."""
    weights = list(module.parameters())
    is_worth_it = bool(weights) and not is_batch_norm(module) and not isinstance(module, torch.jit.ScriptModule)
    return is_worth_it and not any(weight in differentiated for weight in weights)


@contextmanager
def _noting_gradients(roots: Sequence[nn.Module]) -> Iterator[set[Tensor]]:
    """Collects the weights whose gradient the loss takes itself. In slices, a process would get only a part of it."""
    noted: set[Tensor] = set()
    with ExitStack() as hooks:
        for weight in {weight for root in roots for weight in root.parameters() if weight.requires_grad}:
            if not nn.parameter.is_lazy(weight):
                hooks.enter_context(weight.register_hook(lambda _, weight=weight: noted.add(weight)))
        yield noted


@contextmanager
def _gates_open(roots: Sequence[nn.Module]) -> Iterator[None]:
    """Gives other values to weights that are all about zero. Such a gate would hide a branch that mixes the rows."""
    weights = {weight for root in roots for weight in root.parameters() if not nn.parameter.is_lazy(weight)}
    values = [shards.local(weight).data for weight in weights if weight.dtype in _ORDINARY_TYPES]
    closed = [(value, value.clone()) for value in values if value.numel() and max(-value.min(), value.max()) < 1e-3]
    for value, _ in closed:
        value.copy_(torch.arange(1, value.numel() + 1, device=value.device).sin().view_as(value))
        value.mul_(0.5 / (value.numel() / len(value) if value.ndim else 1) ** 0.5)
    try:
        yield
    finally:
        for value, saved in closed:
            value.copy_(saved)


def _has_foreign_hooks(module: nn.Module) -> bool:
    """Whether the user has a hook on a layer inside `module`. It may collect features, and must see all their rows."""
    inner = [layer for layer in module.modules() if layer is not module]
    hooks = [
        inspect.unwrap(hook) for layer in inner for kind in FORWARD_HOOKS for hook in getattr(layer, kind).values()
    ]
    homes = {str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0] for hook in hooks}
    return not homes <= _HOOKING_LIBRARIES


def _share_of_weights(modules: Iterable[nn.Module], roots: Iterable[nn.Module]) -> float:
    def size(holders: Iterable[nn.Module]) -> int:
        trained = {weight for holder in holders for weight in holder.parameters() if weight.requires_grad}
        return sum(weight.numel() for weight in trained if not nn.parameter.is_lazy(weight))

    return size(modules) / max(size(roots), 1)
