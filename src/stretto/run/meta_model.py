"""Gives values to a model that was built on the meta device, and checks that no tensor is left out."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stretto.access import MODEL_KEYS
from stretto.checkpoint.base_weights import adapter_weights
from stretto.checkpoint.store import CheckpointStore
from stretto.core.modules import plain_weights
from stretto.errors import ConfigError, listed
from stretto.events import Event
from stretto.integrations.peft_layers import (
    LOAD_BASE_FIRST,
    note_loaded_adapters,
)
from stretto.integrations.twin import own_class
from stretto.models import Models
from stretto.parallel import Strategy, shards
from stretto.parallel.devices import move_empty
from stretto.plugins.plan import Plan
from stretto.run.initialisers import Slot, initialise, meta_attributes, slots_of
from stretto.run.lost_writes import Writes, constructor_writes
from stretto.run.optimizers import drop_meta_state, remake_adagrad_state
from stretto.run.settings import Settings
from stretto.run.whole_tensors import still_blank
from stretto.torch_private.dispatch import TorchDispatchMode
from stretto.torch_private.modules import plain_name
from stretto.torch_private.tensors import tree_leaves

_BLANK, _OTHER_BLANK = 0x5B, 0x6D  # What an integer tensor is filled with until it gets its values.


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
        """Refuse 8-bit tensors that nothing filled. A value may equal the blank byte, so another one is tried too."""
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
