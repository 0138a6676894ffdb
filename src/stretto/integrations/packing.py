"""Keeps documents that are packed into one row from attending to each other, or refuses the call.

transformers finds their edges in `position_ids`, but only in a call with no attention mask and no key-value cache, and
by default a call makes a cache. Some architectures never find them, which `packing_check.py` detects.
"""

import inspect
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stretto import cuda
from stretto.errors import DataError
from stretto.integrations.packing_check import Findings, has_edges, try_in_advance, why_model_joins_documents
from stretto.integrations.padding import holds_causal_model
from stretto.torch_private.modules import forward_pre_hooks, is_compiled
from stretto.torch_private.tensors import assert_on_device

Positions = Literal["skipping", "packed under a mask"] | None
"""What a graph can't assume. With None, it takes positions as packed if there is no mask, and else as one document."""

_CACHES = ("cache", "past_key_values", "cache_params")
_CUT_AT_JUMPS = (
    "position_ids skip ahead, and a compiled or replayed step would cut the document at each jump. Load them on the "
    "CPU as the batch's position_ids, or pass an attention_mask of ones with them."
)
_NOT_AS_ALONE = (
    "position_ids start again within a row, as those of packed documents do, but the documents would not be trained as "
    "they are alone, because"
)
_HAS_GAPS = "is given an attention_mask with gaps inside a document. Take those tokens out, or pass a 4D mask."
_UNTRIED = "could not be tried on two short documents inside torch.compile. Use Trainer(compile=True) instead."
_MASK_IN_GRAPH = (
    f"{_NOT_AS_ALONE} a compiled or replayed step can't drop their attention_mask. Leave it out, or load it on the CPU "
    "as the batch's attention_mask, with no gaps inside a document."
)


class _Pass(threading.local):
    """What the host knows of the pass that is under way. torch.compile can read this, unlike a ContextVar."""

    def __init__(self) -> None:
        self.positions: Positions = None


_pass = _Pass()


def positions_of(batch: Any) -> Positions:
    """What kind of `position_ids` a batch in host memory has."""
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    if not isinstance(positions, Tensor) or not positions.is_cpu:
        return None
    if (mask := batch.get("attention_mask")) is None:
        return "skipping" if _only_jumps(positions) else None
    is_packed = _is_padding_mask(mask, positions) and mask.is_cpu and _restarts_under(mask, positions)
    return "packed under a mask" if is_packed and _can_drop(mask, positions) else None


@contextmanager
def assuming(positions: Positions) -> Iterator[None]:
    """Inside it, a graph goes by what `positions_of` said of its batch, since it can't look at the positions itself."""
    earlier, _pass.positions = _pass.positions, positions
    try:
        yield
    finally:
        _pass.positions = earlier


@contextmanager
def documents_apart(models: Iterable[nn.Module], in_graphs: bool = False) -> Iterator[None]:
    """Inside it, a call of a causal model on packed documents keeps them apart or raises an error. It may nest.

    A model is tried at its first packed batch, with two exceptions. A sharded one needs all processes for that, so it
    is tried at its first call. One that will run `in_graphs` is tried on entry, so enter under the run's autocast.
    """
    modules = [module for model in models for module in model.modules()]
    in_graphs = in_graphs or any(map(is_compiled, modules))
    with ExitStack() as hooks:
        unsharded = []
        for module in modules:
            if not hasattr(module, "save_pretrained"):
                continue
            is_causal = _is_causal(module)
            is_hooked = any(type(hook) is _KeepApart for hook in forward_pre_hooks(module))
            if (is_causal or "use_cache" in forward_arguments(module)) and not is_hooked:
                hook = _KeepApart(_argument_names(module), is_causal, is_causal and _has_shards(module))
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
                unsharded += [(hook, module)] if is_causal and not hook.is_sharded else []
        for hook, module in unsharded if in_graphs else ():
            hook.try_in_advance(module)
        yield


def without_cache(model: nn.Module) -> AbstractContextManager[Any]:
    """Inside it, a model whose adapter says that it `makes_cache` makes one only when a call asks for it."""
    return model.register_forward_pre_hook(_drop_cache, with_kwargs=True)


def _drop_cache(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = {name for name, value in kwargs.items() if value is not None}
    may_be_packed = "position_ids" in given and "attention_mask" not in given  # That is for `_KeepApart` to decide.
    if len(args) > 1 or may_be_packed or given & {"use_cache", *_CACHES}:
        return None
    return args, {**kwargs, "use_cache": False}


def forward_arguments(module: nn.Module) -> tuple[str, ...]:
    """The argument names of a whole model whose config decides on a cache. Its layers make none, so they give ()."""
    if not hasattr(vars(module).get("config"), "use_cache") or not hasattr(module, "save_pretrained"):
        return ()
    return _argument_names(module)


def _argument_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


def _is_causal(model: Any) -> bool:
    """Whether it is a decoder of transformers, with or without a head or a PEFT model around it."""
    return hasattr(model, "can_generate") and "input_ids" in _argument_names(model) and holds_causal_model(model)


def is_in_graph() -> bool:
    return torch.compiler.is_compiling() or cuda.is_capturing()


def _has_shards(module: nn.Module) -> bool:
    return any(hasattr(parameter, "device_mesh") for parameter in module.parameters())  # DTensor is slow to import.


@contextmanager
def _unchecked_inside(model: nn.Module) -> Iterator[list["_KeepApart"]]:
    """A trial calls the modules inside the model too, and must not start again there."""
    hooks = [hook for module in model.modules() for hook in forward_pre_hooks(module) if type(hook) is _KeepApart]
    for hook in hooks:
        hook.is_on_trial = True
    try:
        yield hooks
    finally:
        for hook in hooks:
            hook.is_on_trial = False


@dataclass(eq=False)
class _KeepApart:
    """A forward pre-hook. It holds plain data, since a callback may copy or pickle the model.

    Attributes:
        has_passed: Whether the model has been tried with the arguments of a packed batch, and kept its documents apart.
        findings: What a trial in advance has found.
    """

    names: tuple[str, ...]
    is_causal: bool
    is_sharded: bool
    is_on_trial: bool = False
    has_passed: bool = False
    findings: Findings | None = None

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        checks, in_graph = self.is_causal and not self.is_on_trial, is_in_graph()
        if checks and self.is_sharded and not in_graph and self.findings is None and _has_shards(module):
            self.try_in_advance(module)
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        positions, mask = given.get("position_ids"), given.get("attention_mask")
        if not isinstance(positions, Tensor):
            return None
        if mask is not None and not (self.is_causal and _is_packed_under(mask, positions)):
            return None
        has_cache = bool(given.get("use_cache")) or any(given.get(name) is not None for name in _CACHES)
        if checks and in_graph:
            if problem := _why_call_joins_documents(module, given, has_cache) or self._found(given, from_zero=True):
                assert_on_device(~_restarts(positions), f"{_NOT_AS_ALONE} {type(module).__name__} {problem}")
        elif checks and _restarts(positions) and (problem := self._find_problem(module, given, has_cache)):
            raise DataError(f"{_NOT_AS_ALONE} {type(module).__name__} {problem}")
        if has_cache:
            return None
        changes: dict[str, Any] = {} if mask is None else {"attention_mask": None}
        makes_cache = "use_cache" in self.names and getattr(module.config, "use_cache", False)
        if makes_cache and given.get("use_cache") is None and _may_be_packed(positions):
            changes["use_cache"] = False
        named = [changes.pop(name, value) for name, value in zip(self.names, args, strict=False)]
        return (*named, *args[len(named) :]), {**kwargs, **changes}

    def try_in_advance(self, module: nn.Module) -> None:
        if self.findings is None:
            with _unchecked_inside(module) as hooks:
                findings = try_in_advance(module)
            for hook in hooks:
                hook.findings = findings

    def _found(self, given: Mapping[str, Any], from_zero: bool) -> str | None:
        if self.has_passed:
            return None
        return _UNTRIED if self.findings is None else self.findings[has_edges(given), from_zero]

    def _find_problem(self, module: nn.Module, given: Mapping[str, Any], has_cache: bool) -> str | None:
        positions, mask = given["position_ids"], given.get("attention_mask")
        if mask is not None and not _can_drop(mask, positions):
            return _HAS_GAPS
        if (problem := _why_call_joins_documents(module, given, has_cache)) or self.has_passed:
            return problem
        with _unchecked_inside(module) as hooks:
            if _has_shards(module):
                problem = self._found(given, from_zero=int(positions.min()) <= 0)
            else:
                problem = why_model_joins_documents(module, given)
        for hook in hooks:
            hook.has_passed = problem is None
        return problem


def _why_call_joins_documents(model: Any, given: Mapping[str, Any], has_cache: bool) -> str | None:
    """Why this call would overlook the edges of packed documents, and the remedy."""
    positions = given["position_ids"]
    is_flash = "flash" in str(getattr(model.config, "_attn_implementation", None))
    if is_flash and positions.ndim > 1 and positions.shape[-2] > 1 and given.get("cu_seq_lens_q") is None:
        return (
            'uses FlashAttention on several rows at once. Load it with attn_implementation="sdpa" or '
            '"flex_attention", or give it one long row at a time.'
        )
    if has_cache and not _drops_cache(model):
        return (
            "is called with a cache or with use_cache=True. Leave those out, pass a 4D attention_mask, or pad the "
            "documents instead."
        )
    return None


def _drops_cache(model: nn.Module) -> bool:
    """With its own activation checkpointing, a model that is training makes no cache whatever it is asked."""
    return model.training and any(vars(module).get("gradient_checkpointing") for module in model.modules())


def _may_be_packed(positions: Tensor) -> bool:
    """Positions that only skip ahead are one document's, though with no cache transformers would cut them apart."""
    if not is_in_graph():  # transformers is about to read them itself.
        return bool(_restarts(positions))
    skips = _pass.positions == "skipping"
    if positions.ndim <= 2:  # The host has not seen those that were made in the step, so the device checks.
        is_right = ~_restarts(positions) if skips else ~_only_jumps(positions)
        assert_on_device(is_right, _CUT_AT_JUMPS)
    return not skips


def _rows(positions: Tensor) -> Tensor:
    return positions[0] if positions.ndim > 2 else torch.atleast_1d(positions)  # With images, the first is the text's.


def _restarts(positions: Tensor) -> Tensor:
    rows = _rows(positions)
    return ((rows[..., 1:] < rows[..., :-1]) | (rows[..., 1:] == 0)).any()


def _only_jumps(positions: Tensor) -> Tensor:
    return (_rows(positions).diff() != 1).any() & ~_restarts(positions)


def _is_padding_mask(mask: Any, positions: Tensor) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == positions.ndim == 2 and mask.shape[1] == positions.shape[1]


def _is_packed_under(mask: Any, positions: Tensor) -> bool:
    if not _is_padding_mask(mask, positions):
        return False
    if not is_in_graph():
        return bool(_restarts_under(mask, positions))
    if not (is_packed := _pass.positions == "packed under a mask"):
        assert_on_device(~_restarts_under(mask, positions), _MASK_IN_GRAPH)
    return is_packed


def _restarts_under(mask: Tensor, positions: Tensor) -> Tensor:
    """Whether a real token starts again after another. Padding may have any positions."""
    is_real = mask != 0
    highest = torch.where(is_real, positions, -1).cummax(1).values[:, :-1]
    later = positions[:, 1:]
    falls = (later < positions[:, :-1]) & is_real[:, :-1]
    return (is_real[:, 1:] & (falls | ((later == 0) & (highest >= 0)))).any()


def _can_drop(mask: Tensor, positions: Tensor) -> bool:
    """Whether the positions alone hide the padding from a causal model: a new document starts after each gap."""
    after_gap = (mask[:, :-1] == 0) & (mask[:, 1:] != 0)
    return not (after_gap & ((positions[:, 1:] != 0) | (positions[:, :-1] == -1))).any()
