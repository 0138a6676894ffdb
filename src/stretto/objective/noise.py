"""Holds a model's noise still, so that passes over different slices of a batch can be compared in training mode."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stretto.core.modules import batch_norms
from stretto.core.seeding import CPU, GlobalGenerators
from stretto.torch_private.dispatch import TorchDispatchMode, named_arguments


@contextmanager
def held_still(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Inside it, a sample gives the same outputs whichever samples come with it, unless the code itself ties them.

        with held_still(models.values()):
            whole = model(batch)
        with held_still(models.values()):
            half = model(batch[:4])  # The same as whole[:4], with dropout on.

    The modules stay in training mode. Dropout keeps everything, and torch's other draws are the same for every row.
    `randperm` still shuffles, because that does tie rows together. It starts from a fixed seed, as NumPy and Python
    do, so enter the context once for each pass. The generators are put back afterwards. BatchNorm normalises by fixed
    statistics and leaves them unchanged. Compiled code runs eagerly. Take a `Rewind` mark inside, not across the edge.
    """
    with repeatable(modules), _SameDraws():
        yield


@contextmanager
def repeatable(modules: Iterable[nn.Module]) -> Iterator[None]:
    """As `held_still`, but torch's draws differ from row to row, as usual. They start from a fixed seed."""
    roots = list(modules)
    device = next((weight.device for root in roots for weight in root.parameters()), CPU)
    with ExitStack() as held:
        for layer in {layer for root in roots for _, layer in batch_norms(root)}:
            held.enter_context(_fixed_statistics(layer, device))
        held.enter_context(GlobalGenerators(device).seeded(0))
        held.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def _fixed_statistics(layer: Any, device: torch.device) -> Iterator[None]:
    training, has_none = layer.training, layer.running_mean is None and layer.num_features
    layer.training = False  # Not `eval()`, which would also switch off the dropout that some subclasses hold.
    if has_none:
        dtype = torch.float32 if layer.weight is None else layer.weight.dtype
        layer.running_mean = torch.zeros(layer.num_features, dtype=dtype, device=device)
        layer.running_var = torch.ones_like(layer.running_mean)
    try:
        yield
    finally:
        layer.training = training
        if has_none:
            layer.running_mean = layer.running_var = None


def _uniform(like: Tensor) -> Tensor:
    """Numbers between 0 and 1 that vary only along the last dimension, and not at all in a vector.

    With one constant, a random mask of tokens would be empty. Steps of the golden ratio spread evenly at any length.
    """
    places = torch.arange(like.shape[-1], device=like.device) if like.ndim > 1 else like.new_zeros(())
    return (0.6 + places.float() * (math.sqrt(5) - 1) / 2).frac().clamp(0.001, 0.999)


def _normal(like: Tensor, given: Mapping[str, Any]) -> Any:
    return given.get("mean", 0.0) + given.get("std", 1.0) * math.sqrt(2) * torch.erfinv(2 * _uniform(like) - 1)


def _between(like: Tensor, low: Any, high: Any) -> Any:
    return low + (high - low) * _uniform(like)


def _bernoulli(like: Tensor, given: Mapping[str, Any]) -> Any:
    chance = given.get("p", 0.5 if like is given["self"] else given["self"])
    return _uniform(like) < chance if isinstance(chance, Tensor) else torch.tensor(chance > 0)


_DRAWS: dict[str, Callable[[Tensor, Mapping[str, Any]], Any]] = {
    "bernoulli": _bernoulli,
    "rand": lambda like, _: _uniform(like),
    "uniform": lambda like, given: _between(like, given.get("from", 0.0), given.get("to", 1.0)),
    "randint": lambda like, given: _between(like, given.get("low", 0), given["high"]).floor(),
    "random": lambda like, given: _between(like, given.get("from", 0), given.get("to") or 2).floor(),
    "randn": _normal,
    "normal": _normal,
    "log_normal": lambda like, given: _normal(like, {"mean": 1.0, "std": 2.0, **given}).exp(),
    "exponential": lambda like, given: -_uniform(like).log() / given.get("lambd", 1.0),
    "multinomial": lambda like, given: given["self"].argsort(dim=-1, descending=True, stable=True)[
        ..., torch.arange(like.shape[-1], device=like.device) * (not given.get("replacement"))
    ],
    "poisson": lambda _, given: given["self"].round(),
    "binomial": lambda _, given: (given["count"] * given["prob"]).round(),
    "standard_gamma": lambda _, given: given["self"],
    "sample_dirichlet": lambda _, given: given["self"] / given["self"].sum(-1, keepdim=True),
}
"""What stands for each kind of draw, given its result and its arguments. Any other kind stays random."""


class _SameDraws(TorchDispatchMode):
    """Replaces torch's random draws. At the dispatcher it also sees those of attention and of recurrent layers."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._last_vector: Tensor | None = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        name = func.__name__.partition(".")[0].strip("_").removesuffix("_like")
        if name in ("sort", "argsort", "topk") and self._is_last_vector(args[0]):  # That is a way to shuffle.
            return func(torch.rand_like(args[0]), *args[1:], **options)
        if torch.Tag.nondeterministic_seeded not in func.tags and "attention" not in name and "rnn" not in name:
            return func(*args, **options)
        given = named_arguments(func, args, options)
        if name == "native_dropout" and given["train"] is not False and given["p"] < 1:
            return given["input"] / (1 - given["p"]), torch.ones_like(given["input"], dtype=torch.bool)
        if rates := given.keys() & {"dropout", "dropout_p"}:  # The fused kernels, and their backward passes.
            return func(**given | dict.fromkeys(rates, 0.0))
        drawn = func(*args, **options)
        if name in ("rand", "randn", "uniform") and drawn.ndim == 1:
            self._last_vector = drawn
        return drawn.copy_(_DRAWS[name](drawn, given)) if name in _DRAWS else drawn

    def _is_last_vector(self, tensor: Tensor) -> bool:
        drawn = self._last_vector
        return drawn is not None and type(tensor) is Tensor and tensor.data_ptr() == drawn.data_ptr()
