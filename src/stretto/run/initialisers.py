"""Runs the initialisers of a model that was built on the meta device, each under a seed of its own."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stretto.core.seeding import GlobalGenerators, derive_seed
from stretto.errors import ConfigError, noting
from stretto.integrations import adapter_for
from stretto.integrations.peft_layers import (
    adapter_configs,
    fill_adapters,
    filled_by_peft,
)
from stretto.integrations.twin import own_class
from stretto.models import Models
from stretto.parallel import Strategy
from stretto.run.lost_writes import is_of_torch, reset_method
from stretto.run.settings import Settings
from stretto.run.whole_tensors import WholeTensors, make_blank
from stretto.torch_private.modules import own_buffers, own_parameters, plain_name, uncompiled
from stretto.torch_private.tensors import tree_leaves

_Initialiser = Callable[[nn.Module], object]


class Slot(NamedTuple):
    """Where a module keeps a tensor. Sharding puts another tensor there."""

    name: str
    module: nn.Module
    key: str

    @property
    def holder(self) -> dict[str, Any]:
        return own_parameters(self.module) if self.key in own_parameters(self.module) else own_buffers(self.module)

    @property
    def tensor(self) -> Tensor:
        return self.holder[self.key]  # type: ignore[no-any-return]


def slots_of(root: nn.Module, prefix: str = "") -> Iterator[Slot]:
    for path, module in root.named_modules(prefix=prefix):
        for key, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            if tensor is not None:
                yield Slot(plain_name(f"{path}.{key}".lstrip(".")), module, key)


def meta_attributes(models: Models) -> Iterator[tuple[str, nn.Module, str]]:
    """The meta tensors kept in plain attributes, except computed ones, which a forward pass makes again."""
    for prefix, root in models.items():
        for path, module in root.named_modules(prefix=prefix):
            for key, value in vars(module).items():
                if any(isinstance(leaf, Tensor) and leaf.is_meta and leaf.is_leaf for leaf in tree_leaves(value)):
                    yield path, module, key


@torch.no_grad()
def initialise(
    settings: Settings, parallel: Strategy, empty: set[Tensor], wanted: list[Slot], loaded: bool, blank: int
) -> set[Tensor]:
    """Fill the tensors as building the model and then `model.apply(init)` would, but with a seed for each call.

    The `empty` tensors begin as the `blank` byte. If the rest are to be `loaded`, only the modules round the `wanted`
    ones are called. Returns the tensors that a reset method other than torch's has seen to.
    """
    models, init = Models(settings.model, settings.loss, settings.companions), settings.init
    everything = {slot.tensor for root in models.values() for slot in slots_of(root)}
    given = everything - empty
    # Nothing trains a companion, so its own random weights are never the ones that were meant.
    frozen = {parameter for root in models.companions.values() for parameter in root.parameters()}
    owners = {slot.module for slot in wanted} | {module for _, module, _ in meta_attributes(models)}
    members = [member for prefix, root in models.items() for member in _children_first(root, prefix)]
    if loaded:
        inside = {member for owner in owners for member in owner.modules()}
        members = [
            member for member in members if member.module in inside or not owners.isdisjoint(member.module.modules())
        ]
    for tensor in empty:
        make_blank(tensor, blank)
    wholes = WholeTensors(everything, given, parallel, blank)
    generators = GlobalGenerators(parallel.device)

    def call(initialiser: _Initialiser, member: _Member, protected: Collection[Tensor], purpose: str) -> None:
        seed = derive_seed(settings.seed, purpose, member.name)
        before = [(slot, slot.tensor) for slot in slots_of(member.module, member.name)]
        note = noting(f"Raised while initialising {member.name or 'the model'}, which is on the meta device.")
        with note, generators.seeded(seed), wholes.writing(protected):
            try:
                initialiser(member.module)
            finally:
                _adopt_assigned(before, everything)

    with _own_classes(models.modules()):
        kept = given | frozen
        chosen: set[Tensor] = set()
        for member in members:
            # A tied weight is drawn by the first module that holds it.
            tied = {
                parameter for parameter in member.module.parameters(recurse=False) if wholes.is_used(parameter)
            } - kept
            call(member.reset, member, kept | tied if tied else kept, "reset")
            if not is_of_torch(reset_method(member.module)):
                chosen |= wholes.touched
        for member in members if init is not None else ():
            call(init, member, given, "init")  # type: ignore[arg-type]
    wholes.flush()
    return chosen


class _Member(NamedTuple):
    """A module, and its own initialiser."""

    name: str
    module: nn.Module
    reset: _Initialiser


def _children_first(root: nn.Module, prefix: str) -> Iterator[_Member]:
    seen = set()

    def visit(
        module: nn.Module, name: str, inherited: _Initialiser | None, configs: Mapping[str, Any], in_adapter: bool
    ) -> Iterator[_Member]:
        if (module := uncompiled(module)) in seen:
            return
        seen.add(module)
        of_library = adapter_for(module).initialiser(module) or inherited
        # PEFT fills its layers as it makes them, and not as their classes would: half of a LoRA starts at zero.
        adapters, configs = filled_by_peft(module), adapter_configs(module) or configs
        for key, child in module.named_children():
            yield from visit(child, f"{name}.{key}".lstrip("."), of_library, configs, in_adapter or key in adapters)

        def reset(module: nn.Module) -> None:
            if (method := reset_method(module)) is not None and not in_adapter:
                method()
            if of_library is not None and not in_adapter:
                of_library(module)
            fill_adapters(module, configs)

        yield _Member(name, module, reset)

    return visit(root, prefix, None, {}, False)


def _adopt_assigned(before: list[tuple[Slot, Tensor]], known: Collection[Tensor]) -> None:
    """Take the values of what an initialiser has assigned, into the tensors that FSDP and the optimizers hold."""
    for slot, tensor in before:
        if (assigned := slot.holder.get(slot.key)) is not tensor:
            setattr(slot.module, slot.key, tensor)
            if assigned is None or assigned in known or assigned.is_meta or assigned.shape != tensor.shape:
                raise ConfigError(
                    f"An initialiser removed, tied or reshaped {slot.name}, or left it on the meta device. It may only "
                    "give it values: do the rest where the model is built."
                )
            tensor.copy_(assigned)


@contextmanager
def _own_classes(modules: list[nn.Module]) -> Iterator[None]:
    """FSDP subclasses its blocks, for which `type(module) is nn.Linear` would hold on some meshes and not on others."""
    with ExitStack() as held:
        for module in modules:
            if uncompiled(module) is module and (kind := own_class(module)) is not type(module):
                held.callback(setattr, module, "__class__", type(module))
                module.__class__ = kind
        yield
