"""Finds a model's blocks: the parts that are compiled, checkpointed or sharded one at a time.

A *stack* is a `ModuleList` or a `Sequential`. A *single layer* is a module with no submodules, or a linear layer, a
convolution or a batch norm together with whatever was added to it, such as a LoRA adapter or a parametrization.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn

from stretto.core.modules import CONVOLUTIONS
from stretto.integrations.peft import base_layer

STACKS = (nn.ModuleList, nn.Sequential)
NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)

_SINGLE_LAYERS = (nn.Linear, *CONVOLUTIONS, nn.BatchNorm2d, nn.SyncBatchNorm)

_Rule = Callable[[nn.Module, nn.Module], bool]
"""Given a module's parent and the module, it says whether the module is a block."""


def is_in_stack(parent: nn.Module, module: nn.Module) -> bool:
    """The rule for sharding, which takes single layers too, because they can hold most of the parameters."""
    return isinstance(parent, STACKS)


def is_repeated(parent: nn.Module, module: nn.Module) -> bool:
    """The usual rule. A block holds layers, and is in a stack or has a sibling of its own class.

    A module that only groups blocks is not one: a ResNet's `layer1`, or T5's encoder beside its decoder.
    """
    if not holds_layers(module) or _is_stage(module):
        return False
    if is_in_stack(parent, module):
        return True
    has_twin = any(type(sibling) is type(module) and sibling is not module for sibling in parent.children())
    return has_twin and not any(map(_repeats_a_block, module.modules()))


def find_blocks(model: nn.Module, is_block: _Rule = is_repeated) -> Iterator[nn.Module]:
    """The outermost modules that can be called and that the rule accepts, in the model's order."""
    for child in model.children():
        if not isinstance(child, NEVER_CALLED) and is_block(model, child):
            yield child
        elif holds_layers(child):
            yield from find_blocks(child, is_block)


def holds_layers(module: nn.Module) -> bool:
    """Whether it is more than a single layer."""
    layer = base_layer(module)
    return next(layer.children(), None) is not None and not isinstance(layer, _SINGLE_LAYERS)


def _is_stage(module: nn.Module) -> bool:
    """Whether it is a plain `Sequential` of blocks, as opposed to one of layers."""
    if type(module).forward is not nn.Sequential.forward:
        return False
    weighted = [child for child in module.children() if next(child.parameters(), None) is not None]
    return 2 * sum(map(holds_layers, weighted)) > len(weighted) or any(map(_repeats_a_block, module.modules()))


def _repeats_a_block(module: nn.Module) -> bool:
    """Whether it is a stack in which several members of one class hold layers."""
    if not isinstance(module, STACKS):
        return False
    return any(count > 1 for count in Counter(map(type, filter(holds_layers, module.children()))).values())
