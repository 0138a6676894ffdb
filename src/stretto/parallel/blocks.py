"""Which modules of a model are gathered as a unit."""

from collections import Counter
from itertools import pairwise

from torch import nn

from stretto.errors import ConfigError
from stretto.integrations.blocks import STACKS, find_blocks, is_in_stack
from stretto.parallel.options import Blocks


def choose_blocks(model: nn.Module, blocks: Blocks | None, must_match: bool = True) -> list[nn.Module]:
    """The modules to shard apart from the root. One that shares a parameter with the outside is left to the root."""
    if blocks is None:
        chosen = _default_blocks(model)
    elif callable(blocks) and not isinstance(blocks, type):
        chosen = [module for module in model.modules() if blocks(module)]
    else:
        kinds = (blocks,) if isinstance(blocks, type) else tuple(blocks)
        if not all(isinstance(kind, type) for kind in kinds):
            raise ConfigError(f"FSDP(blocks={blocks!r}) takes module classes, or a function module -> bool.")
        chosen = [module for module in model.modules() if isinstance(module, kinds)]
    if not chosen and not must_match:  # A companion may be of another kind than the model.
        chosen = _default_blocks(model)
    elif blocks is not None and not chosen:
        raise ConfigError(f"FSDP(blocks={blocks!r}) matches no module of the model. Name one of its layer classes.")
    everywhere = _uses(model)
    return [
        module
        for module in dict.fromkeys(chosen)
        if module is not model and (uses := _uses(module)) and all(everywhere[key] == n for key, n in uses.items())
    ]


def _default_blocks(model: nn.Module) -> list[nn.Module]:
    # Writing to a block's output can undo FSDP's hook on it.
    overwritten = {
        member
        for stack in model.modules()
        if isinstance(stack, STACKS)
        for member, following in pairwise(stack.children())
        if getattr(following, "inplace", False)
    }
    return [block for block in find_blocks(model, is_in_stack) if block not in overwritten]


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
