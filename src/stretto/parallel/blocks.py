"""Which modules of a model are gathered as a unit."""

from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest

from torch import nn

from stretto.errors import ConfigError
from stretto.parallel.options import Blocks


def choose_blocks(model: nn.Module, blocks: Blocks | None, must_match: bool = True) -> list[nn.Module]:
    """The modules to shard apart from the root. One that shares a parameter with the outside is left to the root."""
    if blocks is None:
        chosen = list(_repeated_layers(model))
    elif callable(blocks) and not isinstance(blocks, type):
        chosen = [module for module in model.modules() if blocks(module)]
    else:
        kinds = (blocks,) if isinstance(blocks, type) else tuple(blocks)
        if not all(isinstance(kind, type) for kind in kinds):
            raise ConfigError(f"FSDP(blocks={blocks!r}) takes module classes, or a function module -> bool.")
        chosen = [module for module in model.modules() if isinstance(module, kinds)]
    if not chosen and not must_match:  # A companion may be of another kind than the model.
        chosen = list(_repeated_layers(model))
    elif blocks is not None and not chosen:
        raise ConfigError(f"FSDP(blocks={blocks!r}) matches no module of the model. Name one of its layer classes.")
    everywhere = _uses(model)
    return [
        module
        for module in dict.fromkeys(chosen)
        if module is not model and (uses := _uses(module)) and all(everywhere[key] == n for key, n in uses.items())
    ]


def _repeated_layers(module: nn.Module) -> Iterator[nn.Module]:
    members = list(module.children())
    is_stack = isinstance(module, (nn.ModuleList, nn.Sequential))
    for member, following in zip_longest(members, members[1:]):
        if not is_stack or isinstance(member, (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)):
            yield from _repeated_layers(member)
        elif not getattr(following, "inplace", False):  # Writing to a block's output can undo FSDP's hook on it.
            yield member


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
