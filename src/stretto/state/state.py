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
    """The settings, time, current batch and optimizers of a run.

    It is `trainer.state`, and it is passed to plug-ins, objectives and evaluators. A callback may read all of it and
    change nothing. An algorithm may use the parts that it declares in its `Access`, and can always read the time and
    the settings.

    These attributes can be assigned: `batch`, `inputs`, `targets`, `outputs`, `loss`, `augmentation`,
    `train_batch_size`, `eval_batch_size`, `grad_accum`, `precision`, `max_duration` and `max_epochs`.
    """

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
        """The module that was given to the Trainer. It is never a DDP or `torch.compile` wrapper."""
        return self._saved.models.main

    @property
    def companions(self) -> Mapping[str, nn.Module]:
        """The Trainer's `companions`: modules that the objective uses and no optimizer trains, by name."""
        return self._saved.models.companions

    @property
    def device(self) -> torch.device:
        """The device on which this process keeps the model and its batches."""
        return self._context.device

    @property
    def train_batch_size(self) -> int | None:
        """The batch size over all processes, or None if the loader has none. A new size applies to the next batch."""
        return None if self._saved.feed is None else self._saved.feed.batch_size

    @train_batch_size.setter
    def train_batch_size(self, size: int) -> None:
        feed = self._feed("train_batch_size")
        feed.batch_size = count(size, "train_batch_size")
        self._saved.clock.steps_per_epoch = feed.steps_per_epoch

    @property
    def eval_batch_size(self) -> int | None:
        """The first evaluation loader's batch size over all processes. Assigning it sets that of every loader."""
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
        """When training ends, counted from the start of the run."""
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
        """The precision in use. For `"amp"`, it is the one that was chosen for this device."""
        return self._saved.precision

    @precision.setter
    def precision(self, precision: Precision | str) -> None:
        resolved = resolve_precision(precision, self._context.device)
        self._saved.scaler.switch(resolved is Precision.FP16, self._saved.models.parameter_names())
        self._saved.precision = resolved

    def precision_context(self, precision: Precision | str | None = None) -> AbstractContextManager[Any]:
        """Returns a context manager for running a forward pass in `precision`, which is by default the run's."""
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
        """A copy of the run's settings, as in `run.json`. The optimizers' settings are added after `INIT`."""
        return copy.deepcopy(self._context.description)

    # Time

    @property
    def timer(self) -> Timer:
        """The run's counters, which change as it goes on. To remember a moment, keep `timestamp` instead."""
        return self._saved.clock.timer

    @property
    def clock(self) -> Clock:
        """The run's `Clock`, which compares the counters with times in any unit. Schedules are called with it."""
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
        """The number of epochs completed."""
        return self._saved.clock.timer.counts.epoch

    @property
    def step(self) -> int:
        """The number of optimizer steps completed, including those whose update was discarded."""
        return self._saved.clock.timer.counts.batch

    @property
    def batch_idx(self) -> int:
        """The number of steps completed in this epoch."""
        return self._saved.clock.timer.counts.batch_in_epoch

    @property
    def steps_per_epoch(self) -> int | None:
        """The number of steps in an epoch, or None if the training data has no length."""
        return self._saved.clock.steps_per_epoch

    # The step

    @property
    def phase(self) -> str | None:
        """The name of the `Phase` that is running, from `BEFORE_FORWARD` to `AFTER_STEP`. Otherwise it is None."""
        return self._current.phase

    @property
    def batch(self) -> Any:
        """The current batch. From `BEFORE_FORWARD` to `AFTER_BACKWARD`, it is the current microbatch."""
        return self._current.batch

    @batch.setter
    def batch(self, batch: Any) -> None:
        self._current.batch = batch

    @property
    def inputs(self) -> Any:
        """The batch's inputs: the first item of a pair, or a field such as `input_ids`, `pixel_values` or `inputs`."""
        return self._part("inputs")

    @inputs.setter
    def inputs(self, inputs: Any) -> None:
        self._current.batch = batches.replace(self._current.batch, "inputs", inputs)

    @property
    def targets(self) -> Any:
        """The batch's targets: the second item of a pair, or a field such as `labels` or `targets`."""
        spec, batch = self._context.batch_spec, self._current.batch
        return self._part("targets") if spec.targets is None or batch is None else targets_of(batch, spec)

    @targets.setter
    def targets(self, targets: Any) -> None:
        self._current.batch = batches.replace(self._current.batch, "targets", targets)

    @property
    def batch_pair(self) -> Any:
        """The batch, if it is a tuple or a list of two items. Otherwise reading it raises a `TypeError`."""
        if not batches.is_pair(self._current.batch):
            raise TypeError(f"The batch is {batches.describe(self._current.batch)}, not a pair. Use state.batch.")
        return self._current.batch

    @property
    def batch_dict(self) -> Mapping[str, Any]:
        """The batch, if it is a mapping. Otherwise reading it raises a `TypeError`."""
        if not isinstance(self._current.batch, Mapping):
            raise TypeError(f"The batch is {batches.describe(self._current.batch)}, not a dict. Use state.batch.")
        return self._current.batch

    @property
    def last_batch_size(self) -> int:
        """The number of samples in this process's latest batch, as it was loaded."""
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
        """The current microbatch's loss, before any loss scaling or weighting.

        From `BEFORE_STEP` on, it is the whole batch's loss, detached from the graph.
        """
        return self._lasting(self._current.loss)

    @loss.setter
    def loss(self, loss: Any) -> None:
        self._current.loss = loss

    def compute_loss(self, batch: Any) -> Tensor:
        """Runs an extra forward pass on `batch`, and returns its loss with the parts added up.

        The pass fires no events, and leaves the model as it was.
        """
        return self._context.passes.loss(batch)

    def compute_sample_losses(self, batch: Any) -> Tensor:
        """Runs an extra forward pass on `batch`, without gradients, and returns each sample's loss.

        The pass fires no events, and changes no buffers. A sample whose targets are all ignored gets a loss of 0.
        """
        return self._context.passes.sample_losses(batch)

    # Optimization

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        """The run's optimizers. If the Trainer was given a function that makes them, this is empty during `INIT`."""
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
        """A boolean tensor on the device, which is false if this step's update was discarded.

        In a run with phases, from `BATCH_END` on, it says whether any phase made an update.
        """
        gate = self._current.gate
        return torch.ones((), dtype=torch.bool, device=self.device) if gate is None else gate.finite

    @property
    def gradient_norm(self) -> Tensor:
        """At `BEFORE_STEP`, the total norm of the gradients of the optimizers' parameters, as a tensor on the device.

        The Trainer has already computed it, to check that the gradients are finite.
        """
        gate = self._current.gate
        return torch.zeros((), device=self.device) if gate is None else self._lasting(gate.gradient_norm)

    @property
    def raw_gradient_norm(self) -> Tensor:
        """At `BEFORE_STEP`, the total norm of the gradients before any algorithm, such as clipping, changed them."""
        gate = self._current.gate
        return torch.zeros((), device=self.device) if gate is None else self._lasting(gate.screened_norm)

    def discard_step(self, when: Tensor | bool, reason: str) -> None:
        """Discards this step's update if `when` is true. Call it at `BEFORE_STEP`, and declare that you write `step`.

        The loss scale does not change for a step that is discarded in this way.

        Args:
            when: A bool, or a boolean tensor with one element. If it is true on any process, all discard the update.
            reason: What the log gives as the reason, such as `"loss spike"`.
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
        """Multiplies every gradient by `factor`, a scalar tensor, in one fused operation. Call it at `BEFORE_STEP`."""
        if self._current.gate is not None:
            self._current.gate.scale_gradients(factor)

    def recompute_gradients(self) -> None:
        """Runs the batch again with the weights as they are now, and replaces the gradients with the new ones.

        Call it at `BEFORE_STEP`, on every process, and declare that you read `batch` and write `gradients`. Like the
        first gradients, the new ones are added up over microbatches and processes, unscaled, and checked for NaN and
        infinity.

        Dropout and the algorithms that act on microbatches draw the same random numbers as they did the first time.
        Callbacks are not called again. Buffers, random generators and the log are left as they were.
        """
        if self._current.recompute is None:
            raise StateAccessError("state.recompute_gradients() is for an Algorithm, inside a step, at BEFORE_STEP.")
        self._current.recompute()

    @property
    def weight_facts(self) -> frozenset[str]:
        """The facts about parameters and buffers that are true after every step, such as `"parameters:sparse"`.

        An algorithm's `eval_weights` must keep them true.
        """
        return self._context.weight_facts

    # Data

    @property
    def data_wait_seconds(self) -> float:
        """How long this process has waited for training batches since the Trainer was made."""
        return self._current.data_wait_seconds

    @property
    def train_dataloader(self) -> Any:
        """The Trainer's `train_dataloader`, as it was given."""
        return self._context.train_dataloader

    @property
    def eval_dataloader(self) -> Any:
        """The Trainer's `eval_dataloader`, as it was given."""
        return self._context.eval_dataloader

    @property
    def augmentation(self) -> Callable[[Any], Any] | None:
        """The training Loader's `transform`. A new transform applies to the next batch."""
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
        """A random generator on the CPU that belongs to the calling plug-in alone. It is saved in checkpoints."""
        raise StateAccessError("state.rng belongs to a plug-in. Use the `state` that its method is called with.")

    @property
    def rank(self) -> int:
        """This process's rank, counted from 0."""
        return self._context.topology.rank

    @property
    def world_size(self) -> int:
        """How many processes train together."""
        return self._context.topology.size

    def request_stop(self, reason: str = "") -> None:
        """Asks `fit` to return after this step. At `FIT_START`, it returns before the first step.

        Calling `fit` again continues the run.

        Args:
            reason: Why the run stops. It is recorded in `run.json`.
        """
        self._context.requests.stop = str(reason)

    def request_eval(self) -> None:
        """Asks for an evaluation after this step."""
        self._context.requests.evaluation = True

    def request_checkpoint(self) -> None:
        """Asks for a checkpoint after this step. It has no effect in a run without a `run_dir`."""
        self._context.requests.checkpoint = True

    def request_rollback(self) -> None:
        """Asks for a rollback after this step, as if training had diverged in it.

        The Trainer needs `Checkpoints(rollback=Rollback())` for this.
        """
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
        """Returns the plug-in's state, to be saved in each checkpoint."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores `state`, a result of `state_dict`, when the run resumes or rolls back."""


class Algorithm(Plugin):
    """The base class of plug-ins that change training.

    A subclass sets `access` and defines `apply`. It is called at each event in `access`, and may use only the parts of
    the `State` that it declares there.

    Attributes:
        name: Identifies the algorithm's saved state and its random generator, so it must be unique in a run. By default
            it is the class's name.
        access: A dict from each `Event` at which the algorithm runs to an `Access`. Set it on the class or on the
            instance.
        role: Orders algorithms that write the same key. They run in the order `"select"`, `"augment"`, `"mix"`,
            `"smooth"`. Algorithms with the same role may run in any order.
        needs_whole_parameters: True if the algorithm can't work on sharded parameters and gradients. It is then refused
            under FSDP.
        traceable: True if `apply` can be recorded in a CUDA graph under `replay=True`. This concerns the events from
            `BEFORE_FORWARD` to `BEFORE_STEP`. The algorithm must not define `match` or read a value from the device. It
            must draw random numbers only from torch's global generator for the device, and keep its state in tensors
            that it changes in place.
    """

    access: Mapping[Event, Access] = {}
    role: str | None = None
    needs_whole_parameters: bool = False
    traceable: bool = False

    def match(self, event: Event, state: State) -> bool:
        """Returns whether to call `apply` this time. By default it is always called.

        Args:
            event: The event that is firing.
            state: The algorithm's view of the run.
        """
        return True

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Makes the algorithm's change to the run.

        Args:
            event: The event that is firing, which is one of those in `access`.
            state: A view of the run that allows what the algorithm declared for this event.
            logger: Takes values for the log.
        """
        raise NotImplementedError

    def eval_weights(self, state: State) -> AbstractContextManager[Any]:
        """Returns a context manager inside which the model holds the weights to evaluate and export.

        Define it for a method such as weight averaging. On exit, it must put the training weights back exactly. Only
        one algorithm in a run may define it. List the facts that these weights keep under `preserves`, in any of the
        algorithm's declarations.

        Args:
            state: The algorithm's view of the run.
        """
        return nullcontext()


class Chain:
    """Runs algorithms in the given order at every event that they have in common.

    Use it when a `ConflictError` says that the order of two algorithms matters. An order that would break a fact that
    an algorithm requires is still refused.

    Args:
        *algorithms: The algorithms, or other chains, in order.
    """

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
    """The base class of plug-ins that watch training.

    A subclass defines a method `(self, state, logger)` for each event that it handles, named after the event, such as
    `batch_end`. Callbacks run after that event's algorithms. They may read the whole `State`, and may not change it.

    Attributes:
        name: Identifies the callback's saved state and its random generator. By default it is the class's name.
    """

    _is_part_of_a_command = False  # `explain` leaves it out, since the user's own run won't have it.

    def metrics_line(self, state: State, line: Mapping[str, Any]) -> None:
        """Receives each line of the metrics log. It is called on every process, even if the run has no `run_dir`.

        Args:
            state: The callback's view of the run.
            line: The counters and the logged values, by name, as in `metrics.jsonl`.
        """

    def close(self) -> None:
        """Releases resources such as files and threads. It is called whenever `fit` ends, even by an exception."""
