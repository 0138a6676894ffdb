"""Keeps documents that are packed into one row from attending to each other.

transformers finds their edges in `position_ids`, but only in a call with no attention mask and no key-value cache, and
by default a call makes a cache. Under FlashAttention it finds them only in a batch of one row.
"""

import inspect
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stretto import cuda
from stretto.torch_private.modules import forward_pre_hooks
from stretto.torch_private.tensors import assert_on_device

_CACHES = ("cache", "past_key_values", "cache_params")
_CARRYING_LAYERS = {"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba", "recurrent"}
_CUT_AT_JUMPS = (
    "position_ids skip ahead, and a compiled or replayed step would cut the document at each jump. Load them on the "
    "CPU as the batch's position_ids, or pass an attention_mask of ones with them."
)


class _Pass(threading.local):
    """What the host knows of the pass that is under way. torch.compile can read this, unlike a ContextVar."""

    def __init__(self) -> None:
        self.skips_ahead = False


_pass = _Pass()


def skips_ahead(batch: Any) -> bool:
    """Whether a batch in host memory has `position_ids` that jump within a row, and never start again."""
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    return isinstance(positions, Tensor) and positions.is_cpu and bool(_only_jumps(positions))


@contextmanager
def skipping_ahead(skips: bool) -> Iterator[None]:
    """Inside it, a graph goes by what `skips_ahead` said of its batch, since it can't look at the positions itself."""
    earlier, _pass.skips_ahead = _pass.skips_ahead, skips
    try:
        yield
    finally:
        _pass.skips_ahead = earlier


@contextmanager
def documents_apart(models: Iterable[nn.Module]) -> Iterator[None]:
    """Inside it, a call on packed documents makes no cache unless it asks for one. It may nest."""
    warned: list[bool] = []
    with ExitStack() as hooks:
        for module in (module for model in models for module in model.modules()):
            names = forward_arguments(module)
            if "use_cache" in names and not any(type(hook) is _NoCache for hook in forward_pre_hooks(module)):
                hooks.enter_context(module.register_forward_pre_hook(_NoCache(names, warned), with_kwargs=True))
        yield


def without_cache(model: nn.Module) -> AbstractContextManager[Any]:
    """Inside it, a model whose adapter says that it `makes_cache` makes one only when a call asks for it."""
    return model.register_forward_pre_hook(_drop_cache, with_kwargs=True)


def _drop_cache(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = {name for name, value in kwargs.items() if value is not None}
    may_be_packed = "position_ids" in given and "attention_mask" not in given  # That is for `_NoCache` to decide.
    if len(args) > 1 or may_be_packed or given & {"use_cache", *_CACHES}:
        return None
    return args, {**kwargs, "use_cache": False}


def forward_arguments(module: nn.Module) -> tuple[str, ...]:
    """The argument names of a whole model whose config decides on a cache. Its layers make none, so they give ()."""
    if not hasattr(vars(module).get("config"), "use_cache") or not hasattr(module, "save_pretrained"):
        return ()
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


def _is_in_graph() -> bool:
    return torch.compiler.is_compiling() or cuda.is_capturing()


class _NoCache:
    """A forward pre-hook. It holds plain data, since a callback may copy or pickle the model."""

    def __init__(self, names: tuple[str, ...], warned: list[bool]) -> None:
        self._names, self._warned = names, warned

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        positions, asked = given.get("position_ids"), given.get("use_cache")
        if not isinstance(positions, Tensor) or given.get("attention_mask") is not None:
            return None
        has_cache = bool(asked) or any(given.get(name) is not None for name in _CACHES)
        if not self._warned and not _is_in_graph():
            self._warn_if_packed(module, positions, _why_not_apart(module, positions, given, has_cache))
        if has_cache:
            return None
        if asked is None and module.config.use_cache and _may_be_packed(positions):
            if (place := self._names.index("use_cache")) < len(args):
                return (*args[:place], False, *args[place + 1 :]), kwargs
            return args, {**kwargs, "use_cache": False}
        return None

    def _warn_if_packed(self, module: Any, positions: Tensor, problem: str | None) -> None:
        if problem is not None and _restarts(positions):
            self._warned.append(True)
            warnings.warn(
                "position_ids start again within a row, as packed documents' do, but "
                f"the documents attend to each other, because {type(module).__name__} {problem}",
                stacklevel=1,
            )


def _why_not_apart(model: Any, positions: Tensor, given: Mapping[str, Any], has_cache: bool) -> str | None:
    """Why this call would overlook the edges of packed documents, and the remedy."""
    if given.get("seq_idx") is None and given.get("cu_seq_lens_q") is None:
        if _CARRYING_LAYERS.intersection(getattr(model.config.get_text_config(), "layer_types", None) or ()):
            return "has recurrent or convolutional layers, which run on across the joins. Pad the documents instead."
        if not any("position_ids" in forward_arguments(module) for module in model.modules()):
            return "doesn't read position_ids. Pad the documents instead."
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
    if not _is_in_graph():  # transformers is about to read them itself.
        return bool(_restarts(positions))
    if positions.ndim <= 2:  # The host has not seen those that were made in the step, so the device checks.
        is_right = ~_restarts(positions) if _pass.skips_ahead else ~_only_jumps(positions)
        assert_on_device(is_right, _CUT_AT_JUMPS)
    return not _pass.skips_ahead


def _rows(positions: Tensor) -> Tensor:
    return positions[0] if positions.ndim > 2 else torch.atleast_1d(positions)  # With images, the first is the text's.


def _restarts(positions: Tensor) -> Tensor:
    rows = _rows(positions)
    return ((rows[..., 1:] < rows[..., :-1]) | (rows[..., 1:] == 0)).any()


def _only_jumps(positions: Tensor) -> Tensor:
    return (_rows(positions).diff() != 1).any() & ~_restarts(positions)
