"""The plain data behind `State`, grouped by how long it lasts. The trainer works on it directly."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from stretto.core.seeding import Streams, TrainingStream
from stretto.data import BatchSpec, Feed
from stretto.models import Models
from stretto.optim import Gate
from stretto.optim.scaler import DeviceScaler
from stretto.parallel import Channel, Precision, Topology
from stretto.schedules import ComposableScheduler
from stretto.storage import Place
from stretto.time import Clock


class Asked(NamedTuple):
    """What all processes are to do at the end of this step."""

    stop: bool = False
    evaluation: bool = False
    checkpoint: bool = False
    signalled: bool = False
    rollback: bool = False


_NOTHING = Asked()


@dataclass(slots=True)
class Requests:
    """What any thread of this process has asked for, and the loop has not yet acted on."""

    stop: str | None = None
    evaluation: bool = False
    checkpoint: bool = False
    rollback: bool = False
    signal: int = 0

    def share_signal(self, channel: Channel) -> bool:
        """Give every process the signal that any has had. Returns whether there is one, which is the same for all."""
        (signals,) = channel.exchange([self.signal])
        if signal := int(max(signals)):
            self.signal = signal
        return bool(signal)

    def take(self, channel: Channel, earlier: Asked = _NOTHING) -> Asked:
        """Agree on the requests. Each is read once, since another thread or a signal may set it at any moment."""
        stop, evaluation, checkpoint, signal = self.stop is not None, self.evaluation, self.checkpoint, self.signal
        if evaluation:
            self.evaluation = False
        if checkpoint:
            self.checkpoint = False
        if rollback := self.rollback:
            self.rollback = False
        if channel.size > 1:
            *flags, signals = channel.exchange([stop, evaluation, checkpoint, rollback, signal])
            (stop, evaluation, checkpoint, rollback), signal = map(any, flags), int(max(signals))
            if stop:
                self.stop = next(filter(None, channel.gather(self.stop)), "")
            if signal:
                self.signal = signal
        if not (stop or evaluation or checkpoint or rollback or signal):
            return earlier
        checkpoint, rollback = checkpoint or earlier.checkpoint, rollback or earlier.rollback
        return Asked(stop or bool(signal), evaluation, checkpoint, bool(signal), rollback)


@dataclass(slots=True, kw_only=True, eq=False)
class RunState:
    """The values that decide a run's future. A checkpoint saves every one."""

    models: Models
    optimizers: tuple[Optimizer, ...]
    schedulers: tuple[ComposableScheduler, ...]
    scaler: DeviceScaler
    clock: Clock
    feed: Feed | None
    grad_accum: int
    precision: Precision
    algorithms: Mapping[str, Any]
    callbacks: Mapping[str, Any]
    randomness: TrainingStream
    streams: Streams
    eval_metrics: dict[str, float] = field(default_factory=dict)
    phase_periods: dict[str, int] = field(default_factory=dict)
    in_iteration: bool = False
    in_epoch: bool = False


@dataclass(slots=True, eq=False)
class Current:
    """What the trainer has in hand. Each step fills it anew.

    Attributes:
        samples: Those of the latest microbatch, or of the batch that is being evaluated.
        phase: The name of the phase that is under way, in a run that has phases.
        objective: That phase's, or the run's only one. Between the phases of a run with several there is none.
        source: The `BatchSource` that drew the step's batch. The rerun of a diagnosis has one of its own.
        gate: There is none until INIT is over.
        recompute: Runs the phase's passes again, if the run may ask for that, and returns this process's loss.
        borrowed: Values that the next replay overwrites. The State hands out copies of them.
        thread: The one that is at work on the model, if one is.
        are_outputs_partial: Whether speed-ups have left out a part of the outputs, which no plug-in was seen to read.
        is_fitting: Whether `fit` is running.
    """

    batch: Any = None
    outputs: Any = None
    loss: Any = None
    samples: int = 1
    phase: str | None = None
    objective: Any = None
    source: Any = None
    gate: Gate | None = None
    recompute: Callable[[], Tensor | None] | None = None
    borrowed: tuple[Any, ...] = ()
    last_batch_size: int = 0
    data_wait_seconds: float = 0.0
    thread: int | None = None
    are_outputs_partial: bool = False
    is_fitting: bool = False


class PluginPasses(Protocol):
    """The extra passes through the model that plug-ins can ask for. `State` documents them."""

    def loss(self, batch: Any) -> Tensor: ...

    def sample_losses(self, batch: Any) -> Tensor: ...


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class RunContext:
    """What the script and the launcher give a run each time that it is built."""

    device: torch.device
    topology: Topology
    channel: Channel
    train_dataloader: Any
    eval_dataloader: Any
    eval_feeds: dict[str, Feed]
    run_dir: Place | None
    batch_spec: BatchSpec
    ignore_index: int
    weight_facts: frozenset[str]
    description: dict[str, Any]
    passes: PluginPasses
    requests: Requests = field(default_factory=Requests)
