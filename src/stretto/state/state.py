"""`State`, which is a run as users and plug-ins see it, and the two kinds of plug-in that are handed one."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stretto.access import Access
from stretto.arguments import count
from stretto.core.trees import Part
from stretto.data import Feed
from stretto.data import batch as batches
from stretto.data.spec import targets_of
from stretto.errors import ConfigError, StateAccessError
from stretto.events import Event
from stretto.optim import LossScaler
from stretto.parallel import Precision, autocast, resolve_precision
from stretto.schedules import ComposableScheduler
from stretto.state.logger import Logger
from stretto.state.run_state import Current, RunContext, RunState
from stretto.time import Clock, Time, TimeLike, Timer, Timestamp, TimeUnit, parse_time

T = TypeVar("T")


class ReadOnlyError(StateAccessError, AttributeError):
    """An assignment to something that has no access key."""


class State:
    """The settings, time, batch and optimizers of a run. What has no access key is read-only."""

    __slots__ = ("_context", "_current", "_saved")
    _saved: RunState
    _current: Current
    _context: RunContext

    def __init__(self, saved: RunState, current: Current, context: RunContext) -> None:
        for name, part in (("_saved", saved), ("_current", current), ("_context", context)):
            object.__setattr__(self, name, part)

    def __setattr__(self, name: str, value: Any) -> None:
        attribute = getattr(type(self), name, None)
        if not isinstance(attribute, property) or attribute.fset is None:
            problem = "does not exist" if attribute is None else "is read-only"
            raise ReadOnlyError(f"state.{name} {problem}. A plug-in keeps values of its own on self.")
        if self._current.thread not in (None, threading.get_ident()):
            raise StateAccessError(
                f"state.{name} was assigned from the thread {threading.current_thread().name!r}, but only the training "
                "thread may change the State. Call state.request_stop(), request_eval() or request_checkpoint(), or "
                "hand the value to an Algorithm that assigns it."
            )
        attribute.fset(self, value)

    # Settings

    @property
    def model(self) -> nn.Module:
        """The user's module, never a wrapper."""
        return self._saved.models.main

    @property
    def companions(self) -> Mapping[str, nn.Module]:
        """The modules that the loss uses and nothing trains, by name."""
        return self._saved.models.companions

    @property
    def device(self) -> torch.device:
        """Where this process keeps the model and its batches."""
        return self._context.device

    @property
    def train_batch_size(self) -> int | None:
        """The global batch size, if the loader has one. A new one holds from the next batch drawn."""
        return None if self._saved.feed is None else self._saved.feed.batch_size

    @train_batch_size.setter
    def train_batch_size(self, size: int) -> None:
        feed = self._feed("train_batch_size")
        feed.batch_size = count(size, "train_batch_size")
        self._saved.clock.steps_per_epoch = feed.steps_per_epoch

    @property
    def eval_batch_size(self) -> int | None:
        """The global batch size of the first evaluation loader. Assigning sets it for all."""
        return next((feed.batch_size for feed in self._context.eval_feeds.values()), None)

    @eval_batch_size.setter
    def eval_batch_size(self, size: int) -> None:
        if not self._context.eval_feeds:
            raise ConfigError("eval_batch_size can't be set, because there is no eval_dataloader. Pass one.")
        for feed in self._context.eval_feeds.values():
            feed.batch_size = count(size, "eval_batch_size")

    @property
    def grad_accum(self) -> int:
        """How many microbatches each batch is split into."""
        return self._saved.grad_accum

    @grad_accum.setter
    def grad_accum(self, parts: int) -> None:
        self._saved.grad_accum = count(parts, "grad_accum")

    @property
    def max_duration(self) -> Time | None:
        """Where the run ends, counted from its very start."""
        return self._saved.clock.max_duration

    @max_duration.setter
    def max_duration(self, duration: TimeLike) -> None:
        time, clock = parse_time(duration, "max_duration"), self._saved.clock
        if time.unit is TimeUnit.DURATION:
            raise ConfigError(f'max_duration="{time}" is a fraction of itself. Write, for example, "10ep" or "10ba".')
        clock.check(time, "max_duration", continuous=False)
        clock.max_duration = time

    @property
    def max_epochs(self) -> int | None:
        """`max_duration` in epochs, or None if it is in another unit."""
        duration = self._saved.clock.max_duration
        return int(duration) if duration is not None and duration.unit is TimeUnit.EPOCH else None

    @max_epochs.setter
    def max_epochs(self, epochs: int) -> None:
        self.max_duration = Time.from_epoch(count(epochs, "max_epochs"))

    @property
    def precision(self) -> Precision:
        """The precision in force: what `"amp"` came to on this device."""
        return self._saved.precision

    @precision.setter
    def precision(self, precision: Precision | str) -> None:
        resolved = resolve_precision(precision, self._context.device)
        self._saved.scaler.switch(resolved is Precision.FP16, self._saved.models.parameter_names())
        self._saved.precision = resolved

    def precision_context(self, precision: Precision | str | None = None) -> AbstractContextManager[Any]:
        """The context for a forward pass in `precision`, by default the run's."""
        resolved = self.precision if precision is None else resolve_precision(precision, self.device)
        if resolved in (Precision.FP32, Precision.BF16_TRUE):
            return torch.autocast(self.device.type, enabled=False)
        return autocast(resolved, self.device)

    @property
    def ignore_index(self) -> int:
        """The target value that the loss leaves out."""
        return self._context.ignore_index

    @property
    def run_dir(self) -> str | None:
        """The run's folder, as an absolute path or a URL."""
        return None if (folder := self._context.run_dir) is None else folder.location

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of the script's settings as `run.json` has them. The optimizers' are added after `INIT`."""
        return copy.deepcopy(self._context.description)

    # Time

    @property
    def timer(self) -> Timer:
        """The counters that the loop advances. They move on, so keep a `timestamp` instead."""
        return self._saved.clock.timer

    @property
    def clock(self) -> Clock:
        """Answers questions about time in any unit, and is what schedules are called with."""
        return self._saved.clock

    @property
    def timestamp(self) -> Timestamp:
        """An immutable snapshot of the counters."""
        return self._saved.clock.timer.get_timestamp()

    @property
    def elapsed(self) -> Time:
        """The fraction of the run that is done."""
        return Time.from_duration(self._saved.clock.elapsed)

    @property
    def epoch(self) -> int:
        """The epochs completed."""
        return self._saved.clock.timer.counts.epoch

    @property
    def step(self) -> int:
        """The optimizer steps completed, discarded ones included."""
        return self._saved.clock.timer.counts.batch

    @property
    def batch_idx(self) -> int:
        """The steps completed in this epoch."""
        return self._saved.clock.timer.counts.batch_in_epoch

    @property
    def steps_per_epoch(self) -> int | None:
        """None if the training data has no length."""
        return self._saved.clock.steps_per_epoch

    # The step

    @property
    def phase(self) -> str | None:
        """From `BEFORE_FORWARD` to `AFTER_STEP`, the name of the phase that is running, if the run has phases."""
        return self._current.phase

    @property
    def batch(self) -> Any:
        """The batch, or from `BEFORE_FORWARD` to `AFTER_BACKWARD` the microbatch."""
        return self._current.batch

    @batch.setter
    def batch(self, batch: Any) -> None:
        self._current.batch = batch

    @property
    def inputs(self) -> Any:
        """The first of a pair; of a dict or a dataclass, the field called `inputs`, `input_ids`, `pixel_values`..."""
        return self._part("inputs")

    @inputs.setter
    def inputs(self, inputs: Any) -> None:
        self._current.batch = batches.replace(self._current.batch, "inputs", inputs)

    @property
    def targets(self) -> Any:
        """The second of a pair; of a dict or a dataclass, the field called `labels`, `targets`..."""
        spec, batch = self._context.batch_spec, self._current.batch
        return self._part("targets") if spec.targets is None or batch is None else targets_of(batch, spec)

    @targets.setter
    def targets(self, targets: Any) -> None:
        self._current.batch = batches.replace(self._current.batch, "targets", targets)

    @property
    def batch_pair(self) -> Any:
        """The batch, which must be a two-item tuple or list."""
        if not batches.is_pair(self._current.batch):
            raise TypeError(f"The batch is {batches.describe(self._current.batch)}, not a pair. Use state.batch.")
        return self._current.batch

    @property
    def batch_dict(self) -> Mapping[str, Any]:
        """The batch, which must be a mapping."""
        if not isinstance(self._current.batch, Mapping):
            raise TypeError(f"The batch is {batches.describe(self._current.batch)}, not a dict. Use state.batch.")
        return self._current.batch

    @property
    def last_batch_size(self) -> int:
        """The samples in this process's latest batch, as loaded."""
        return self._current.last_batch_size

    @property
    def outputs(self) -> Any:
        """What the model returned for the latest microbatch."""
        return self._lasting(self._current.outputs)

    @outputs.setter
    def outputs(self, outputs: Any) -> None:
        self._current.outputs = outputs

    @property
    def loss(self) -> Any:
        """The microbatch's loss, unscaled and unweighted. From `BEFORE_STEP` on, the whole batch's, detached."""
        return self._lasting(self._current.loss)

    @loss.setter
    def loss(self, loss: Any) -> None:
        self._current.loss = loss

    def compute_loss(self, batch: Any) -> Tensor:
        """The summed loss of `batch`, from a forward pass that fires no events and leaves the model as it was."""
        return self._context.passes.loss(batch)

    def compute_sample_losses(self, batch: Any) -> Tensor:
        """Each sample's loss, from a pass with no gradient, events or changes to buffers. One with no terms gets 0."""
        return self._context.passes.sample_losses(batch)

    # Optimization

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        """The run's optimizers. Any that a function makes come only after `INIT`."""
        return self._saved.optimizers

    @property
    def schedulers(self) -> tuple[ComposableScheduler, ...]:
        """The run's schedules, each in a `ComposableScheduler`."""
        return self._saved.schedulers

    @property
    def scaler(self) -> LossScaler:
        """The loss scaler. Reading its properties waits for the device."""
        return self._saved.scaler

    @property
    def step_applied(self) -> Tensor:
        """A device boolean, false after a discarded update. From `BATCH_END` on, whether any phase made one."""
        gate = self._current.gate
        return torch.ones((), dtype=torch.bool, device=self.device) if gate is None else gate.finite

    @property
    def gradient_norm(self) -> Tensor:
        """At `BEFORE_STEP`, the total norm of the optimizers' gradients, on the device. The gate has it already."""
        gate = self._current.gate
        return torch.zeros((), device=self.device) if gate is None else self._lasting(gate.gradient_norm)

    @property
    def raw_gradient_norm(self) -> Tensor:
        """At `BEFORE_STEP`, the gradients' norm before any algorithm, such as clipping, changed them."""
        gate = self._current.gate
        return torch.zeros((), device=self.device) if gate is None else self._lasting(gate.screened_norm)

    def discard_step(self, when: Tensor | bool, reason: str) -> None:
        """At `BEFORE_STEP`, discard the update on every process if the device boolean `when` is true on any.

        Declare that you write `step`. The log gives the `reason`, and the loss scale doesn't move.
        """
        if self._current.gate is None or not self._current.gate.is_open:
            raise StateAccessError("state.discard_step() is for an Algorithm, inside a step, at BEFORE_STEP.")
        flag = torch.full((), when, device=self.device) if isinstance(when, bool) else when
        if not isinstance(flag, Tensor) or flag.dtype is not torch.bool or flag.numel() != 1:
            found = f"{flag.dtype} of shape {tuple(flag.shape)}" if isinstance(flag, Tensor) else repr(when)
            raise ConfigError(f"discard_step takes one boolean, but got {found}. Pass, say, state.loss > 10.")
        if not isinstance(reason, str) or not reason:
            raise ConfigError(f'discard_step takes a reason for the log, such as "loss spike", but got {reason!r}.')
        self._current.gate.discard(flag.reshape(()).to(self.device), reason)

    def scale_gradients(self, factor: Tensor) -> None:
        """At `BEFORE_STEP`, multiply every gradient by a 0-dim tensor, in one fused pass."""
        if self._current.gate is not None:
            self._current.gate.scale_gradients(factor)

    def recompute_gradients(self) -> None:
        """At `BEFORE_STEP`, replace the gradients with those of the same batch at the weights as they are now.

        Declare that you read `batch` and write `gradients`. They come accumulated, reduced, unscaled and screened, so
        every process must call it. Dropout and algorithms act on the microbatches with the draws of the first time,
        callbacks are not called again, and buffers, random streams and what was logged don't change.
        """
        if self._current.recompute is None:
            raise StateAccessError("state.recompute_gradients() is for an Algorithm, inside a step, at BEFORE_STEP.")
        self._current.recompute()

    @property
    def weight_facts(self) -> frozenset[str]:
        """The facts about parameters and buffers that hold after every step, and that `eval_weights` must keep."""
        return self._context.weight_facts

    # Data

    @property
    def data_wait_seconds(self) -> float:
        """How long this process has waited for training batches since the Trainer was made."""
        return self._current.data_wait_seconds

    @property
    def train_dataloader(self) -> Any:
        """The Trainer's argument, as given."""
        return self._context.train_dataloader

    @property
    def eval_dataloader(self) -> Any:
        """The Trainer's argument, as given."""
        return self._context.eval_dataloader

    @property
    def augmentation(self) -> Callable[[Any], Any] | None:
        """The Loader's `transform`. A new one holds from the next batch drawn."""
        return None if self._saved.feed is None else self._saved.feed.transform

    @augmentation.setter
    def augmentation(self, transform: Callable[[Any], Any] | None) -> None:
        self._feed("augmentation").transform = transform

    # The rest

    @property
    def algorithms(self) -> tuple[Algorithm, ...]:
        """The run's algorithms, with each `Chain` replaced by its members."""
        return tuple(self._saved.algorithms.values())

    @property
    def callbacks(self) -> tuple[Callback, ...]:
        """The run's callbacks."""
        return tuple(self._saved.callbacks.values())

    @property
    def eval_metrics(self) -> Mapping[str, float]:
        """The results of the run's latest evaluation."""
        return MappingProxyType(self._saved.eval_metrics)

    @property
    def rng(self) -> torch.Generator:
        """The calling plug-in's own random stream, on the CPU."""
        raise StateAccessError("state.rng belongs to a plug-in. Use the `state` that its method is called with.")

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._context.topology.rank

    @property
    def world_size(self) -> int:
        """How many processes train together."""
        return self._context.topology.size

    def request_stop(self, reason: str = "") -> None:
        """End `fit` after this step or, at `FIT_START`, before the first. The run can be carried on."""
        self._context.requests.stop = str(reason)

    def request_eval(self) -> None:
        """Evaluate after this step."""
        self._context.requests.evaluation = True

    def request_checkpoint(self) -> None:
        """Save after this step, if the run has a `run_dir`."""
        self._context.requests.checkpoint = True

    def request_rollback(self) -> None:
        """Roll back after this step, as if trouble had begun with it. It needs `Checkpoints(rollback=...)`."""
        if self._context.description["checkpoints"]["rollback"] is None:
            raise ConfigError(
                "state.request_rollback() was called, but the run keeps nothing to go back to. Give the Trainer a "
                "run_dir and checkpoints=Checkpoints(rollback=Rollback())."
            )
        self._context.requests.rollback = True

    def _lasting(self, value: T) -> T:
        for borrowed in self._current.borrowed:
            if borrowed is value:
                return batches.own_copy(value)  # type: ignore[no-any-return]
        return value

    def _part(self, part: Part) -> Any:
        batch = self._current.batch
        found = batches.find(batch, part)
        if found is None and batch is not None:
            raise batches.missing(batch, part)
        return found

    def _feed(self, name: str) -> Feed:
        if self._saved.feed is None:
            raise ConfigError(f"{name} can't be set, because there is no train_dataloader. Pass one.")
        return self._saved.feed


class _ClassName:
    """A default that a class or an instance replaces by plain assignment."""

    def __get__(self, instance: object, owner: type) -> str:
        return owner.__name__


class Plugin:
    """What algorithms and callbacks share."""

    name: str = _ClassName()  # type: ignore[assignment]

    def state_dict(self) -> dict[str, Any]:
        """What the plug-in must remember across a resume."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""


class Algorithm(Plugin):
    """A training method. It is called at the events in `access`, and may touch what it declares there.

    Attributes:
        name: The key of its saved state and of its random stream. The class's name, unless set.
        access: An `Access` for each event, set on the class or the instance.
        role: `"select"`, `"augment"`, `"mix"` or `"smooth"`. Writers of one key that have roles run in that order.
            Sharing a role is a claim that any order among those who share it is sound.
        needs_whole_parameters: Whether it can't work on the shards of parameters and gradients that FSDP leaves in
            the model. If so, it is refused under FSDP.
        traceable: Whether `apply`, from `BEFORE_FORWARD` to `BEFORE_STEP`, can be recorded once and replayed. It must
            then have no `match`, read no value from the device, draw only with torch's own generator there, and keep
            any state in tensors that it writes in place.
    """

    access: Mapping[Event, Access] = {}
    role: str | None = None
    needs_whole_parameters: bool = False
    traceable: bool = False

    def match(self, event: Event, state: State) -> bool:
        """Whether to call `apply` this time."""
        return True

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Change the run."""
        raise NotImplementedError

    def eval_weights(self, state: State) -> AbstractContextManager[Any]:
        """A context in which the model holds the weights to evaluate and export. One algorithm may define it.

        The facts that these weights keep are those under `preserves` in any of the algorithm's declarations.
        """
        return nullcontext()


class Chain:
    """Algorithms that run in the order given wherever they share an event, unless that breaks a required fact."""

    def __init__(self, *algorithms: Algorithm | Chain) -> None:
        for algorithm in algorithms:
            if not isinstance(algorithm, (Algorithm, Chain)):
                raise ConfigError(
                    f"Chain takes Algorithm instances, but got {algorithm!r}. Write Chain(A(...), B(...))."
                )
        self.algorithms: tuple[Algorithm, ...] = tuple(
            member
            for algorithm in algorithms
            for member in (algorithm.algorithms if isinstance(algorithm, Chain) else (algorithm,))
        )

    def __repr__(self) -> str:
        return f"Chain({', '.join(algorithm.name for algorithm in self.algorithms)})"


class Callback(Plugin):
    """An observer, with a method `(self, state, logger)` named after each event that it wants, such as `batch_end`.

    It runs after that event's algorithms, reads everything and writes nothing.

    Attributes:
        name: The key of its saved state and of its random stream. The class's name, unless set.
    """

    def metrics_line(self, state: State, line: Mapping[str, Any]) -> None:
        """Take a line of the metrics log, as it is written. It is called on every process, with or without files."""

    def close(self) -> None:
        """Release files, threads and the like. It is called as `fit` ends, by an exception too."""
