"""Gives values to a model that was built on the meta device, and checks that no tensor is left out.

Initialisers are written for a whole model. `WholeTensors` lets them fill a sharded one, a tensor at a time, so that the
layout changes no value.
"""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from stretto.access import MODEL_KEYS
from stretto.checkpoint.base_weights import adapter_weights
from stretto.checkpoint.store import CheckpointStore
from stretto.core.modules import plain_weights
from stretto.core.seeding import GlobalGenerators, derive_seed
from stretto.errors import ConfigError, listed, noting
from stretto.events import Event
from stretto.integrations import adapter_for
from stretto.integrations.peft_layers import (
    LOAD_BASE_FIRST,
    adapter_configs,
    fill_adapters,
    filled_by_peft,
    note_loaded_adapters,
)
from stretto.integrations.twin import own_class
from stretto.models import Models
from stretto.parallel import Strategy, shards
from stretto.parallel.devices import move_empty
from stretto.plugins.plan import Plan
from stretto.run.lost_writes import Writes, constructor_writes, is_of_torch, reset_method
from stretto.run.phases import drop_meta_state, remake_adagrad_state
from stretto.run.settings import Settings
from stretto.torch_private.dispatch import TorchDispatchMode
from stretto.torch_private.modules import own_buffers, own_parameters, plain_name, uncompiled
from stretto.torch_private.tensors import is_viewed, tree_leaves, tree_map_only

_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}
_NEED_NO_VALUES = {"size", "dim", "ndimension", "numel", "nelement", "__len__", "is_floating_point", "requires_grad_"}


class WholeTensors(TorchFunctionMode):
    """Inside `writing`, an operation on one of the model's tensors gets a whole copy of it.

    When the next is needed, each process keeps its part of the first process's copy, and lets it go. One that is used
    again is gathered. So all processes must use the same tensors in the same order.

    The `given` tensors have values already. Any other begins as the `blank` byte, or as NaN.

    Attributes:
        touched: The tensors that the latest `writing` block has used.
    """

    def __init__(self, tensors: Iterable[Tensor], given: Iterable[Tensor], parallel: Strategy, blank: int) -> None:
        super().__init__()
        self._tensors, self._given, self._parallel, self._blank = set(tensors), set(given), parallel, blank
        self._stored: set[Tensor] = set()
        self._open: dict[Tensor, Tensor] = {}
        self._protected: Container[Tensor] = ()
        self.touched: set[Tensor] = set()

    @contextmanager
    def writing(self, protected: Container[Tensor]) -> Iterator[None]:
        """What is written to the `protected` tensors is thrown away."""
        self._close([opened for opened in self._open if opened in protected])
        self._protected, self.touched = protected, set()
        with self:
            yield
        self._open = {opened: whole for opened, whole in self._open.items() if opened not in protected}
        self._protected = ()

    def is_used(self, tensor: Tensor) -> bool:
        return tensor in self._stored or tensor in self._open

    def flush(self) -> None:
        self._close(list(self._open))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else None  # type: ignore[attr-defined]
        if name in _NEED_NO_VALUES or (attribute is not None and attribute not in _VIEWS):
            return func(*args, **kwargs)
        if (name, attribute) == ("__set__", "data") and args[0] in self._tensors:
            func = Tensor.copy_
        given: list[tuple[Tensor, Tensor]] = []

        def whole(tensor: Tensor) -> Tensor:
            if tensor not in self._tensors:
                return tensor
            given.append((tensor, self._whole(tensor).detach()))  # While this alias lives, the copy stays open.
            return given[-1][1]

        args, kwargs = tree_map_only(Tensor, whole, (args, kwargs))
        result = func(*args, **kwargs)
        result = next((tensor for tensor, alias in given if alias is result), result)
        given.clear()  # The closure may outlive this call.
        return result

    def _whole(self, tensor: Tensor) -> Tensor:
        self.touched.add(tensor)
        if tensor not in self._open:
            if self._open:
                # Agreed, because when a view is collected may differ between the processes.
                viewed = self._parallel.channel.exchange([is_viewed(whole) for whole in self._open.values()])
                self._close([opened for opened, views in zip(self._open, viewed, strict=True) if not any(views)])
            if tensor in self._given or (tensor in self._stored and tensor not in self._protected):
                self._open[tensor] = _gathered(tensor)
            else:
                empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
                self._open[tensor] = make_blank(empty, self._blank)
        return self._open[tensor]

    def _close(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            whole = self._open.pop(tensor)
            if tensor in self._protected:
                continue
            self._parallel.follow_leader(whole)
            own = _raw(shards.local(tensor).detach())
            if shards.is_sharded(tensor):
                for box in shards.boxes(tensor):
                    part = shards.block(_raw(whole), box.offsets, box.sizes)
                    shards.block(own, box.local_offsets, box.sizes).copy_(part)
            else:
                own.copy_(_raw(whole))
            self._stored.add(tensor)


def make_blank(tensor: Tensor, byte: int) -> Tensor:
    """Fill this process's part with a mark that shows what is never written. NaN also outlasts arithmetic."""
    _raw(shards.local(tensor).detach()).fill_(_mark(tensor, byte))
    return tensor


def still_blank(tensor: Tensor, byte: int) -> Tensor:
    """Where this process's part holds that mark."""
    own = _raw(shards.local(tensor).detach())
    return own.isnan() if own.is_floating_point() or own.is_complex() else own == _mark(tensor, byte)


def _mark(tensor: Tensor, byte: int) -> float:
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return int.from_bytes(bytes([byte]) * tensor.element_size())


def _raw(tensor: Tensor) -> Tensor:
    """As a byte, a boolean can hold a mark that is neither true nor false."""
    return tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor


def _gathered(tensor: Tensor) -> Tensor:
    whole = shards.whole(tensor)
    return _raw(whole).clone(memory_format=torch.contiguous_format).view(whole.dtype)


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
    """As building the model and then `model.apply(init)` would, but with a seed for each call.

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

    with _own_classes([module for root in models.values() for module in root.modules()]):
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


_BLANK, _OTHER_BLANK = 0x5B, 0x6D


class MetaModel:
    """The run's tensors that came without values. For a model that has them all, it does nothing."""

    def __init__(self, settings: Settings, parallel: Strategy) -> None:
        self._settings, self._parallel = settings, parallel
        self._models = Models(settings.model, settings.loss, settings.companions)
        self._slots = self._on_meta()
        self._unfilled: list[Slot] = []
        if settings.init is not None and not self._slots:
            raise ConfigError(
                'init fills a model that was built under torch.device("meta"), but this one has its weights. Build it '
                "there, or call model.apply(fn) and leave init out."
            )
        if self._slots:
            note_loaded_adapters(self._models.main, {})
        is_in_doubt = self._slots and settings.init is None
        self._writes = constructor_writes(self._models.values()) if is_in_doubt else Writes(set(), [])

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that came without values. A checkpoint is read straight into them while the run is set up."""
        return [slot.tensor for slot in self._slots]

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Afterwards every tensor has values. After a failure they are back on the meta device, not half filled."""
        try:
            yield
            self._refuse(self._blank_among(self._unfilled, _BLANK) if self._unfilled else [])
        except BaseException:
            with suppress(KeyError, RuntimeError):  # The first error is the one to report.
                chosen = set(self.tensors)
                for module in self._models.values():
                    move_empty(module, torch.device("meta"), chosen.__contains__)
            raise
        self._slots = self._unfilled = []

    def refusing_values(self, plan: Plan) -> AbstractContextManager[Any]:
        """For INIT, where an algorithm may rearrange the model, but would compute with numbers that aren't there."""
        names = [
            name for name, access in plan.handlers[Event.INIT].items() if (access.reads | access.writes) & MODEL_KEYS
        ]
        return _NoValues(names) if names and self._slots else nullcontext()

    @contextmanager
    def filled_once_placed(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """Place the model inside this block. Afterwards, it initialises the tensors that no checkpoint will fill."""
        if not self._slots:
            yield
            return
        self._slots = self._on_meta()  # Algorithms may have moved them.
        _check_can_allocate(self._slots)
        drop_meta_state(optimizers)
        yield
        remake_adagrad_state(optimizers)
        loaded = self._will_load()
        saved = set(map(id, plain_weights(self._models.main).values())) if loaded else set()
        saved -= set(map(id, adapter_weights(self._models.main).values()))  # What is loaded may be only their base.
        wanted = [slot for slot in self._slots if id(slot.tensor) not in saved]
        chosen = self._initialise(wanted, loaded, _BLANK)
        self._unfilled = self._blank_among(wanted, _BLANK)
        if doubtful := [slot for slot in self._unfilled if slot.tensor.dtype in (torch.int8, torch.uint8)]:
            self._settle(doubtful, wanted, loaded)
        _check_attributes(self._models)
        if not loaded:
            self._refuse(self._unfilled)
            self._refuse_lost_writes(chosen)

    def _on_meta(self) -> list[Slot]:
        return [slot for prefix, root in self._models.items() for slot in slots_of(root, prefix) if slot.tensor.is_meta]

    def _will_load(self) -> bool:
        policy, folder = self._settings.checkpoints, self._settings.run_dir
        if policy.start_from is not None or policy.weights_from is not None:
            return True
        if folder is None:
            return False
        with folder.explaining(f"The checkpoints in '{folder}' can't be listed"):
            return bool(self._parallel.channel.on_first(CheckpointStore(folder / "checkpoints").names))

    def _initialise(self, wanted: list[Slot], loaded: bool, blank: int) -> set[Tensor]:
        return initialise(self._settings, self._parallel, set(self.tensors), wanted, loaded, blank)

    def _blank_among(self, slots: list[Slot], blank: int) -> list[Slot]:
        return self._anywhere(slots, [still_blank(slot.tensor, blank).any() for slot in slots])

    def _settle(self, doubtful: list[Slot], wanted: list[Slot], loaded: bool) -> None:
        """Any byte may be a value that was meant. It wasn't, if it changes with the mark."""
        first = [still_blank(slot.tensor, _BLANK) for slot in doubtful]
        self._initialise(wanted, loaded, _OTHER_BLANK)
        both = [(was & still_blank(slot.tensor, _OTHER_BLANK)).any() for slot, was in zip(doubtful, first, strict=True)]
        self._refuse(self._anywhere(doubtful, both))
        self._initialise(wanted, loaded, _BLANK)
        self._unfilled = [slot for slot in self._unfilled if slot not in doubtful]

    def _anywhere(self, slots: list[Slot], flags: list[Tensor]) -> list[Slot]:
        answers = zip(*self._parallel.channel.gather(list(map(bool, flags))), strict=True)
        return [slot for slot, answer in zip(slots, answers, strict=True) if any(answer)]

    def _refuse_lost_writes(self, chosen: set[Tensor]) -> None:
        """The script's own reset methods have filled the `chosen` tensors, which settles those."""
        counted, uncounted = self._writes
        lost = [slot.name for slot in self._slots if (slot.module, slot.key) in counted and slot.tensor not in chosen]
        kinds = sorted({own_class(module).__name__ for module in uncounted if chosen.isdisjoint(module.parameters())})
        if lost or kinds:
            what = listed(lost) if lost else f"the weights of {listed(kinds)}"
            raise ConfigError(
                f"A constructor wrote initial values to {what}, but the meta device keeps no values. Write them in "
                "Trainer(init=fn), which is called with each module. To train from each layer's default values "
                "instead, pass init=lambda module: None."
            )

    def _refuse(self, unfilled: list[Slot]) -> None:
        if names := [slot.name for slot in unfilled]:
            if adapters := [name for name in adapter_weights(self._models.main) if name in names]:
                raise ConfigError(
                    f"The model was built on the meta device, and nothing filled all of {listed(adapters)}. "
                    + LOAD_BASE_FIRST
                )
            companion = any(name.startswith(tuple(self._models.companions_by_prefix)) for name in names)
            raise ConfigError(
                f"The model was built on the meta device, and nothing filled all of {listed(names)}. Give each a value "
                "in its module's reset_parameters() or in Trainer(init=fn), or make it on the CPU."
                + " A companion's parameters are never drawn at random: load them in init."
                * companion
            )


def _check_can_allocate(slots: list[Slot]) -> None:
    holders: dict[object, Slot] = {}
    for slot in slots:
        if nn.parameter.is_lazy(slot.tensor):
            raise ConfigError(f"{slot.name} is lazy and on the meta device. Run a batch of meta tensors through first.")
        first = holders.setdefault(shards.local(slot.tensor).untyped_storage(), slot)
        if first.tensor is not slot.tensor:
            raise ConfigError(
                f"{slot.name} shares its memory with {first.name}, which can't be kept from the meta device. Tie them "
                "by assigning one tensor to both, as in head.weight = embedding.weight, or clone one. Accelerate's "
                'init_empty_weights undoes such ties: call tie_weights() after it, or use torch.device("meta").'
            )


def _check_attributes(models: Models) -> None:
    if names := [plain_name(f"{path}.{key}".lstrip(".")) for path, _, key in meta_attributes(models)]:
        raise ConfigError(
            f"The model was built on the meta device, and nothing filled {listed(names)}, which is neither a parameter "
            "nor a buffer. Assign it in its module's reset_parameters() or in Trainer(init=fn), or make it on the CPU."
        )


class _NoValues(TorchDispatchMode):
    def __init__(self, algorithms: list[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._algorithms = algorithms

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = tree_leaves((args, kwargs))
        on_meta = any(
            argument.is_meta if isinstance(argument, Tensor) else _is_meta_device(argument) for argument in given
        )
        if on_meta and not func.is_view and "empty" not in func.__name__:
            raise ConfigError(
                f"{' or '.join(self._algorithms)} reads or writes weights at INIT ({func}), when a model on the meta "
                "device has none. Build the model on the CPU, or remove the algorithm."
            )
        return func(*args, **(kwargs or {}))


def _is_meta_device(value: object) -> bool:
    return isinstance(value, torch.device) and value.type == "meta"
