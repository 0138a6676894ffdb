"""Finds the stacks of transformer blocks in a run's models, and their language-model heads."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from torch import nn

from stretto.integrations import adapter_for
from stretto.integrations.adapter import derives_from
from stretto.integrations.peft import base_layer
from stretto.models import Models
from stretto.torch_private.modules import plain_name

LAYOUT = "stretto_token_layout"
"""The keyword under which a layout travels from the model's call, through its blocks, to the attention function."""


@dataclass(frozen=True, eq=False)
class Stack:
    """A transformers model that takes token ids, without its head."""

    name: str
    base: nn.Module
    blocks: list[nn.Module]

    @cached_property
    def outer_layers(self) -> list[nn.Module]:
        """The modules of `base` outside its blocks, such as the embeddings."""
        others = {self.base, *(module for block in self.blocks for module in block.modules())}
        return [module for module in self.base.modules() if module not in others]


def find_stacks(models: Models) -> list[Stack]:
    stacks = {}
    for prefix, root in models.items():
        for name, module in root.named_modules(prefix=prefix):
            if _takes_tokens(module) and (blocks := list(_own_blocks(module))):
                stacks[module] = Stack(plain_name(name), module, blocks)
    return list(stacks.values())


def find_heads(models: Models) -> list[nn.Module]:
    """The linear layers that give the logits of transformers' language models, and those that ChunkedLoss has named."""
    modules = [module for root in models.values() for module in root.modules()]
    of_library = [adapter_for(module).head(module) for module in modules if _is_transformers_model(module)]
    named = [module for module in modules if hasattr(vars(module).get("forward"), "logit_chunks")]
    heads = [head for head in (*of_library, *named) if head is not None and isinstance(base_layer(head), nn.Linear)]
    return list(dict.fromkeys(heads))


def argument_names(module: nn.Module) -> tuple[str, ...]:
    return _names_of(type(module).forward)


@cache
def _names_of(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def _is_transformers_model(module: nn.Module) -> bool:
    return "config" in vars(module) and derives_from(module, "transformers", "PreTrainedModel")


def _takes_tokens(module: nn.Module) -> bool:
    return _is_transformers_model(module) and {"input_ids", "attention_mask"} <= set(argument_names(module))


def _own_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Those that belong to no smaller model inside this one."""
    for child in module.children():
        if derives_from(child, "transformers", "GradientCheckpointingLayer"):
            yield child
        elif not _is_transformers_model(child):
            yield from _own_blocks(child)
