"""Models that were built on the meta device: giving values to their tensors, and seeing that none is left out."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stretto.access import MODEL_KEYS
from stretto.checkpoint.pretrained import is_pretrained, own_class
from stretto.checkpoint.store import CheckpointStore
from stretto.errors import ConfigError, listed, noting
from stretto.events import Event
from stretto.models import Models, plain_weights
from stretto.modules import plain_name, uncompiled
from stretto.parallel import Strategy, shards
from stretto.parallel.allocating import move_empty
from stretto.plugins.plan import Plan
from stretto.run.settings import Settings
from stretto.run.whole_tensors import WholeTensors, make_blank, still_blank
from stretto.seeding import GlobalGenerators, derive_seed

_BLANK, _OTHER_BLANK = 0x5B, 0x6D
_Initialiser = Callable[[nn.Module], object]


class _Slot(NamedTuple):
    """Where a module keeps a tensor. Sharding puts another tensor there."""

    name: str
    module: nn.Module
    key: str

    @property
    def holder(self) -> dict[str, Any]:
        return self.module._parameters if self.key in self.module._parameters else self.module._buffers

    @property
    def tensor(self) -> Tensor:
        return self.holder[self.key]  # type: ignore[no-any-return]


class MetaModel:
    """The run's tensors that came without values. For a model that has them all, it does nothing."""

    def __init__(self, settings: Settings, parallel: Strategy) -> None:
        self._settings, self._parallel = settings, parallel
        self._models = Models(settings.model, settings.loss, settings.companions)
        self._slots = self._on_meta()
        self._unfilled: list[_Slot] = []
        if settings.init is not None and not self._slots:
            raise ConfigError(
                'init fills a model that was built under torch.device("meta"), but this one has its weights. Build it '
                "there, or call model.apply(fn) and leave init out."
            )

    @property
    def tensors(self) -> list[Tensor]:
        """Until the run is set up they have nothing to lose, so a checkpoint is read straight into them."""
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
        names = [name for name, each in plan.handlers[Event.INIT].items() if (each.reads | each.writes) & MODEL_KEYS]
        return _NoValues(names) if names and self._slots else nullcontext()

    @contextmanager
    def filled_once_placed(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """Around placing the model. It initialises what no checkpoint is going to fill."""
        if not self._slots:
            yield
            return
        self._slots = self._on_meta()  # Algorithms may have moved them.
        _check_can_allocate(self._slots)
        _drop_meta_state(optimizers)
        yield
        _remake_adagrad_state(optimizers)
        loaded = self._will_load()
        saved = set(map(id, plain_weights(self._models.main).values())) if loaded else set()
        wanted = [slot for slot in self._slots if id(slot.tensor) not in saved]
        self._initialise(wanted, loaded, _BLANK)
        self._unfilled = self._blank_among(wanted, _BLANK)
        if doubtful := [slot for slot in self._unfilled if slot.tensor.dtype in (torch.int8, torch.uint8)]:
            self._settle(doubtful, wanted, loaded)
        _check_attributes(self._models)
        if not loaded:
            self._refuse(self._unfilled)

    def _on_meta(self) -> list[_Slot]:
        return [slot for prefix, root in self._models.items() for slot in _slots(root, prefix) if slot.tensor.is_meta]

    def _will_load(self) -> bool:
        policy, folder = self._settings.checkpoints, self._settings.run_dir
        if policy.start_from is not None or policy.weights_from is not None:
            return True
        if folder is None:
            return False
        with folder.explaining(f"The checkpoints in '{folder}' can't be listed"):
            return bool(self._parallel.channel.on_first(CheckpointStore(folder / "checkpoints").names))

    @torch.no_grad()
    def _initialise(self, wanted: list[_Slot], loaded: bool, blank: int) -> None:
        """As building the model and then `model.apply(init)` would, but with a seed for each call."""
        models, init, empty = self._models, self._settings.init, set(self.tensors)
        everything = {slot.tensor for root in models.values() for slot in _slots(root)}
        given = everything - empty
        # Nothing trains a companion, so its own random weights are never the ones that were meant.
        frozen = {each for root in models.companions.values() for each in root.parameters()}
        owners = {slot.module for slot in wanted} | {module for _, module, _ in _meta_attributes(models)}
        members = [each for prefix, root in models.items() for each in _children_first(root, prefix)]
        if loaded:
            inside = {member for owner in owners for member in owner.modules()}
            members = [
                each for each in members if each.module in inside or not owners.isdisjoint(each.module.modules())
            ]
        for tensor in empty:
            make_blank(tensor, blank)
        wholes = WholeTensors(everything, given, self._parallel, blank)
        generators = GlobalGenerators(self._parallel.device)

        def call(initialiser: _Initialiser, member: _Member, protected: Collection[Tensor], purpose: str) -> None:
            seed = derive_seed(self._settings.seed, purpose, member.name)
            before = [(slot, slot.tensor) for slot in _slots(member.module, member.name)]
            note = noting(f"Raised while initialising {member.name or 'the model'}, which is on the meta device.")
            with note, generators.seeded(seed), wholes.writing(protected):
                try:
                    initialiser(member.module)
                finally:
                    _adopt_assigned(before, everything)

        with _own_classes([module for root in models.values() for module in root.modules()]):
            kept = given | frozen
            for member in members:
                # A tied weight is drawn by the first module that holds it.
                tied = {each for each in member.module.parameters(recurse=False) if wholes.is_used(each)} - kept
                call(member.reset, member, kept | tied if tied else kept, "reset")
            for member in members if init is not None else ():
                call(init, member, given, "init")  # type: ignore[arg-type]
        wholes.flush()

    def _blank_among(self, slots: list[_Slot], blank: int) -> list[_Slot]:
        return self._anywhere(slots, [still_blank(slot.tensor, blank).any() for slot in slots])

    def _settle(self, doubtful: list[_Slot], wanted: list[_Slot], loaded: bool) -> None:
        """Any byte may be a value that was meant. It wasn't, if it changes with the mark."""
        first = [still_blank(slot.tensor, _BLANK) for slot in doubtful]
        self._initialise(wanted, loaded, _OTHER_BLANK)
        both = [(was & still_blank(slot.tensor, _OTHER_BLANK)).any() for slot, was in zip(doubtful, first, strict=True)]
        self._refuse(self._anywhere(doubtful, both))
        self._initialise(wanted, loaded, _BLANK)
        self._unfilled = [slot for slot in self._unfilled if slot not in doubtful]

    def _anywhere(self, slots: list[_Slot], flags: list[Tensor]) -> list[_Slot]:
        answers = zip(*self._parallel.channel.gather(list(map(bool, flags))), strict=True)
        return [slot for slot, each in zip(slots, answers, strict=True) if any(each)]

    def _refuse(self, unfilled: list[_Slot]) -> None:
        if names := [slot.name for slot in unfilled]:
            companion = any(name.startswith(tuple(self._models.companions_by_prefix)) for name in names)
            raise ConfigError(
                f"The model was built on the meta device, and nothing filled all of {listed(names)}. Give each a value "
                "in its module's reset_parameters() or in Trainer(init=fn), or make it on the CPU."
                + " A companion's parameters are never drawn at random: load them in init."
                * companion
            )


class _Member(NamedTuple):
    """A module, and its own initialiser."""

    name: str
    module: nn.Module
    reset: _Initialiser


def _children_first(root: nn.Module, prefix: str) -> Iterator[_Member]:
    seen = set()

    def visit(module: nn.Module, name: str, pretrained: Any, in_adapter: bool) -> Iterator[_Member]:
        if (module := uncompiled(module)) in seen:
            return
        seen.add(module)
        if is_pretrained(module) and hasattr(type(module), "_init_weights"):
            pretrained = module
        # PEFT fills its layers as it makes them, and not as their classes would: half of a LoRA starts at zero.
        adapters = getattr(type(module), "adapter_layer_names", ())
        for key, child in module.named_children():
            yield from visit(child, f"{name}.{key}".lstrip("."), pretrained, in_adapter or key in adapters)

        def reset(module: nn.Module) -> None:
            for method in () if in_adapter else ("reset_parameters", "_reset_parameters"):
                if hasattr(type(module), method):
                    getattr(module, method)()
                    break
            if pretrained is not None and not in_adapter:
                pretrained._init_weights(module)

        yield _Member(name, module, reset)

    return visit(root, prefix, None, False)


def _slots(root: nn.Module, prefix: str = "") -> Iterator[_Slot]:
    for path, module in root.named_modules(prefix=prefix):
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield _Slot(plain_name(f"{path}.{key}".lstrip(".")), module, key)


def _adopt_assigned(before: list[tuple[_Slot, Tensor]], known: Collection[Tensor]) -> None:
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


def _check_can_allocate(slots: list[_Slot]) -> None:
    holders: dict[object, _Slot] = {}
    for slot in slots:
        if nn.parameter.is_lazy(slot.tensor):
            raise ConfigError(f"{slot.name} is lazy and on the meta device. Run a batch of meta tensors through first.")
        first = holders.setdefault(shards.local(slot.tensor).untyped_storage(), slot)
        if first.tensor is not slot.tensor:
            raise ConfigError(
                f"{slot.name} shares its memory with {first.name}, which can't be kept from the meta device. Tie them "
                "by assigning one tensor to both, as in head.weight = embedding.weight, or clone one."
            )


def _meta_attributes(models: Models) -> Iterator[tuple[str, nn.Module, str]]:
    """Those that are neither parameters nor buffers. One that is computed from parameters is made again in a pass."""
    for prefix, root in models.items():
        for path, module in root.named_modules(prefix=prefix):
            for key, value in vars(module).items():
                if any(isinstance(each, Tensor) and each.is_meta and each.is_leaf for each in tree_leaves(value)):
                    yield path, module, key


def _check_attributes(models: Models) -> None:
    if names := [plain_name(f"{path}.{key}".lstrip(".")) for path, _, key in _meta_attributes(models)]:
        raise ConfigError(
            f"The model was built on the meta device, and nothing filled {listed(names)}, which is neither a parameter "
            "nor a buffer. Assign it in its module's reset_parameters() or in Trainer(init=fn), or make it on the CPU."
        )


def _drop_meta_state(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in optimizers:
        for state in optimizer.state.values():
            for key in [key for key, each in state.items() if isinstance(each, Tensor) and each.is_meta]:
                if type(optimizer) is not torch.optim.Adagrad:
                    kind = type(optimizer).__name__
                    raise ConfigError(
                        f"{kind} made its state {key!r} on the meta device, so it has no values. Pass "
                        f"optimizers=lambda model: {kind}(model.parameters(), ...)."
                    )
                state[key] = None


def _remake_adagrad_state(optimizers: Sequence[Optimizer]) -> None:
    """Of torch's optimizers it alone makes its state as it is built."""
    for optimizer in (each for each in optimizers if type(each) is torch.optim.Adagrad):
        start = optimizer.defaults["initial_accumulator_value"]
        for parameter, state in optimizer.state.items():
            if state["sum"] is None:
                state["sum"] = torch.full_like(parameter, complex(start, start) if parameter.is_complex() else start)
            if state["step"] is None:
                state["step"] = torch.zeros((), device=parameter.device if optimizer.defaults["fused"] else "cpu")


class _NoValues(TorchDispatchMode):
    def __init__(self, algorithms: list[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._algorithms = algorithms

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = tree_leaves((args, kwargs))
        on_meta = any(each.is_meta if isinstance(each, Tensor) else _is_meta_device(each) for each in given)
        if on_meta and not func.is_view and "empty" not in func.__name__:
            raise ConfigError(
                f"{' or '.join(self._algorithms)} reads or writes weights at INIT ({func}), when a model on the meta "
                "device has none. Build the model on the CPU, or remove the algorithm."
            )
        return func(*args, **(kwargs or {}))


def _is_meta_device(value: object) -> bool:
    return isinstance(value, torch.device) and value.type == "meta"
