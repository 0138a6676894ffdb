"""Runs the blocks of a transformers model on the distinct tokens of a batch.

The model embeds the padded batch and builds its masks and positions as usual. Each block then gets one flat row of
the distinct tokens, and its result is put back in the usual shape. So whatever lies between and after the blocks,
from FSDP to the head, sees the usual tensors. They differ only at padded places.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor, nn

from stretto.core.intercepting import intercepting
from stretto.core.modules import dropout_rates
from stretto.core.trees import map_tensors
from stretto.data.host_copies import on_host
from stretto.integrations.transformers import is_cache
from stretto.speedups.examination import Examination
from stretto.speedups.layout import TokenLayout
from stretto.speedups.onlookers import embeds_rows_alike
from stretto.speedups.prefix_tree import Integers, PrefixTree, prefix_tree
from stretto.speedups.stacks import LAYOUT, Stack, argument_names

_TOKEN_ARGUMENTS = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
_HARMLESS_OUTPUTS = ("hidden_states", "output_past")
"""Hidden states come back in the usual shape. Many configs on the Hub still set `output_past`, which no model reads."""
_TAKES_MASK_SLICES = ("sdpa", "eager")
"""These take a mask with an entry for each query and key. The others, such as FlashAttention, are given whole rows."""


class PlainCallError(Exception):
    """This call of the model must run as it is. The message says why, as a clause."""


def token_arguments(base: Any, given: Mapping[str, Any]) -> dict[str, Tensor]:
    """The arguments that say what each place holds, if the call is one that can be sped up."""
    settings = vars(base.config) | {name: value for name, value in given.items() if value is not None}
    for name, value in settings.items():
        if name.startswith(("output_", "_output_")) and value is True and not name.endswith(_HARMLESS_OUTPUTS):
            raise PlainCallError(f"the model is asked for {name.lstrip('_')}")
    if given.get("use_cache"):
        raise PlainCallError("the model is asked for a cache")
    tokens = {name: given[name] for name in _TOKEN_ARGUMENTS if given.get(name) is not None}
    for name, value in given.items():
        is_number = value is None or isinstance(value, bool | int | float) or getattr(value, "ndim", None) == 0
        if name not in tokens and not is_number:
            raise PlainCallError(f"the model is given {name}")
    ids = tokens.get("input_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.shape[1] < 2 or not len(ids):
        raise PlainCallError("the model is not given rows of input_ids")
    for name, value in tokens.items():
        if not isinstance(value, Tensor) or value.shape not in (ids.shape, (1, ids.shape[1])):
            raise PlainCallError(f"{name} has another shape than input_ids")
    return tokens


def tree_of(stack: Stack, tokens: Mapping[str, Tensor], is_causal: bool, may_wait: bool) -> PrefixTree:
    """With `may_wait`, tensors that were made on the device are read back from it."""
    shape, host = tokens["input_ids"].shape, {}
    for name in tokens if is_causal else tokens.keys() & {"attention_mask"}:
        if (known := tokens[name].cpu() if may_wait else on_host(tokens[name])) is None:
            raise PlainCallError(f"{name} is made on the device, and reading it would make the host wait")
        host[name] = np.broadcast_to((known != 0 if name == "attention_mask" else known.long()).numpy(), shape)
    is_real, inputs = host.get("attention_mask", np.ones(shape, dtype=bool)), None
    # Some models attend both ways within one token type.
    if is_causal and "token_type_ids" not in host and embeds_rows_alike(stack):
        is_told = "position_ids" in host and "position_ids" in argument_names(stack.base)
        positions = host["position_ids"] if is_told else np.arange(shape[1])
        inputs = host["input_ids"] + (positions << 32)
        # A row is given twice to get two draws of dropout, as in SimCSE and R-Drop. So its copies share nothing.
        if (copies := _earlier_copies(inputs, is_real)).any() and _has_dropout(stack.base):
            inputs = inputs + (copies[:, None] << 54)
    if (tree := prefix_tree(is_real, inputs)) is None:
        raise PlainCallError("a row of attention_mask is empty, or has a gap")
    return tree


def _earlier_copies(inputs: Integers, is_real: Any) -> Integers:
    """For each row, how many of those before it are the same."""
    seen = defaultdict[bytes, Iterator[int]](count)
    return np.array([next(seen[row[real].tobytes()]) for row, real in zip(inputs, is_real, strict=True)])


def _has_dropout(base: nn.Module) -> bool:
    return any(module.training and any(dropout_rates(module).values()) for module in base.modules())


def run_block(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a block's `forward`."""
    layout = kwargs.get(LAYOUT)
    if layout is None:
        return forward(*args, **kwargs)
    names = argument_names(block)
    hidden = args[0] if args else kwargs[names[0]]

    def packed(name: str, value: Any) -> Any:
        if is_cache(value):  # Only an examination meets one, and must not add to it.
            return None
        if "mask" in name or value is hidden or not isinstance(value, Tensor | tuple):
            return value
        return map_tensors(lambda tensor: layout.pack(tensor) if _has_places(tensor, *layout.shape) else tensor, value)

    def run(flat: Tensor) -> Any:
        own_args = [flat if value is hidden else packed(name, value) for name, value in zip(names, args, strict=False)]
        own_kwargs = {name: flat if value is hidden else packed(name, value) for name, value in kwargs.items()}
        return forward(*own_args, **own_kwargs)

    # The whole-batch method may give a block a slice of the rows.
    if isinstance(hidden, Tensor) and hidden.ndim == 3 and hidden.shape[:2] == layout.shape:
        if isinstance(layout, TokenLayout):
            outputs = run(layout.pack(hidden))
            return layout.unpack(outputs) if isinstance(outputs, Tensor) else map_tensors(layout.unpack, outputs)
        layout.examine(block, hidden, run)
    del kwargs[LAYOUT]
    return forward(*args, **kwargs)


def _has_places(tensor: Tensor, rows: int, columns: int) -> bool:
    """Whether it has an entry for each place. One row may stand for all the rows."""
    return tensor.ndim > 1 and tensor.shape[1] == columns and len(tensor) in (1, rows)


def attention_on_layouts() -> AbstractContextManager[None]:
    """Inside it, each of transformers' attention functions knows what to do with a layout."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def look_up(get_interface: Callable[..., Any], name: str, default: Any) -> Callable[..., Any]:
        return partial(_attend, get_interface(name, default), name in _TAKES_MASK_SLICES)

    is_known = hasattr(ALL_ATTENTION_FUNCTIONS, "get_interface")  # Before transformers 5, the examination fails.
    return intercepting("get_interface", [(ALL_ATTENTION_FUNCTIONS, look_up)]) if is_known else nullcontext()


@contextmanager
def whole_masks() -> Iterator[None]:
    """Inside it, transformers builds its masks without first reading from the device whether it could do without."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as builders

    def build(builder: Callable[..., Any], /, **options: Any) -> Any:
        return builder(**options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})

    earlier = {name: builders[name] for name in _TAKES_MASK_SLICES}
    builders.update({name: partial(build, builder) for name, builder in earlier.items()})
    try:
        yield
    finally:
        for name, builder in earlier.items():
            del builders[name]  # That uncovers transformers' own.
            if builders[name] is not builder:
                builders[name] = builder


def _attend(attention: Any, takes_mask_slices: bool, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    layout: TokenLayout | Examination | None = kwargs.pop(LAYOUT, None)
    if layout is None:
        return attention(module, *args, **kwargs)
    return layout.attend(attention, takes_mask_slices, module, *args, **kwargs)
