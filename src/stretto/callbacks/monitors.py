"""Callbacks that log how a run is going: its speed, its memory and the size of its gradients."""

import mmap
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch

from stretto import Callback, ConfigError, State, arguments, cuda
from stretto.functional.gradients import tensor_norms
from stretto.state import Logger
from stretto.time import Interval, TimeLike, parse_time
from stretto.torch_private.modules import plain_name


class _Totals(NamedTuple):
    seconds: float
    waiting: float
    batches: float
    samples: float
    tokens: float


class SpeedMonitor(Callback):
    """Logs batches, samples and tokens per second, and the time spent waiting for data, under `speed/`.

    The rates are those of all processes together, since the previous log line, and don't include evaluation. The
    monitor never waits for the device. Writing a log line does, so the rates cover the device's work too.

    Args:
        flops_per_sample: The number of floating-point operations in the forward and backward pass of one sample. With
            it, `speed/flops_per_second` is logged.
        flops_per_token: The same for one token. For a transformer it is about six times the number of parameters. Give
            this or `flops_per_sample`.
        device_flops: The peak number of operations per second of one device. With it, the model FLOPs utilisation is
            logged as `speed/utilisation`. It needs one of the other two arguments.
    """

    def __init__(
        self,
        *,
        flops_per_sample: float | None = None,
        flops_per_token: float | None = None,
        device_flops: float | None = None,
    ) -> None:
        self.flops_per_sample = _optional(flops_per_sample, "flops_per_sample")
        self.flops_per_token = _optional(flops_per_token, "flops_per_token")
        self.device_flops = _optional(device_flops, "device_flops")
        if self.flops_per_sample and self.flops_per_token:
            raise ConfigError("SpeedMonitor got both flops_per_sample and flops_per_token. Give one.")
        if self.device_flops and not (self.flops_per_sample or self.flops_per_token):
            raise ConfigError("SpeedMonitor's device_flops needs flops_per_sample or flops_per_token. Give one.")
        self._evaluating = 0.0

    def fit_start(self, state: State, logger: Logger) -> None:
        self._at_line = self._at_step = self._totals(state)

    def eval_start(self, state: State, logger: Logger) -> None:
        self._evaluation_began = perf_counter()

    def eval_end(self, state: State, logger: Logger) -> None:
        self._evaluating += perf_counter() - self._evaluation_began

    def batch_end(self, state: State, logger: Logger) -> None:
        self._at_step = self._totals(state)
        done = _Totals(*(now - before for now, before in zip(self._at_step, self._at_line, strict=True)))
        if self.flops_per_token and not self._at_step.tokens:
            raise ConfigError(
                "SpeedMonitor has flops_per_token, but the batches have no tokens. Give it flops_per_sample, or pass "
                "batch_spec=BatchSpec(count_tokens=lambda batch: ...)."
            )
        if done.seconds > 0:
            logger.log_metrics(self._rates(done, state.world_size))

    def metrics_line(self, state: State, line: Mapping[str, Any]) -> None:
        self._at_line = self._at_step

    def _totals(self, state: State) -> _Totals:
        counts = state.timer.counts
        seconds = perf_counter() - self._evaluating
        return _Totals(seconds, state.data_wait_seconds, counts.batch, counts.sample, counts.token)

    def _rates(self, done: _Totals, devices: int) -> dict[str, float]:
        rates = {
            "speed/batches_per_second": done.batches / done.seconds,
            "speed/samples_per_second": done.samples / done.seconds,
            "speed/data_wait_seconds": done.waiting,
            "speed/data_wait_share": done.waiting / done.seconds,
        }
        if self._at_step.tokens:
            rates["speed/tokens_per_second"] = done.tokens / done.seconds
        if flops := (self.flops_per_sample or 0) * done.samples + (self.flops_per_token or 0) * done.tokens:
            rates["speed/flops_per_second"] = flops / done.seconds
            if self.device_flops:
                rates["speed/utilisation"] = flops / done.seconds / (self.device_flops * devices)
        return rates


def _optional(value: float | None, argument: str) -> float | None:
    return None if value is None else arguments.positive(value, f"SpeedMonitor's {argument}")


class MemoryMonitor(Callback):
    """Logs how many bytes of host and device memory this process uses, under `memory/`.

    It never waits for the device, and does not reset torch's peak statistics.

    Args:
        every: How often to measure. It also measures at the end of the run.
    """

    def __init__(self, *, every: TimeLike = "10ba") -> None:
        self.every = parse_time(every, "every")

    def fit_start(self, state: State, logger: Logger) -> None:
        state.clock.check(self.every, "MemoryMonitor's every", continuous=False)
        self._interval = Interval(self.every, state.clock)

    def batch_end(self, state: State, logger: Logger) -> None:
        if self._interval.due() or state.clock.finished:
            sizes = _on_host() | _on_device(state.device)
            logger.log_metrics({f"memory/{name}_bytes": size for name, size in sizes.items()})

    epoch_end = batch_end  # Only there is an epoch of unknown length seen to be over.


def _on_host() -> dict[str, int]:
    sizes = {}
    with suppress(OSError):  # Only Linux has the file.
        sizes["host"] = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    if sys.platform != "win32":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        sizes["host_peak"] = max(peak, sizes.get("host", 0))  # The system's own peak lags a little.
    return sizes


def _on_device(device: torch.device) -> dict[str, int]:
    if device.type == "mps":
        return {"allocated": torch.mps.current_allocated_memory(), "reserved": torch.mps.driver_allocated_memory()}
    if not cuda.is_gpu(device):
        return {}
    stats = cuda.runtime.memory_stats(device)
    return {
        "allocated": stats["allocated_bytes.all.current"],
        "allocated_peak": stats["allocated_bytes.all.peak"],
        "reserved": stats["reserved_bytes.all.current"],
    }


class GradientMonitor(Callback):
    """Logs the total norm of the gradients as `gradients/norm`, after loss scaling is undone and after any clipping.

    Args:
        per_parameter: Whether to log each parameter's norm too, as `gradients/norm/<name>`. Under FSDP, every process
            must then have this callback.
        every: How often to measure. The first step of each interval is the one measured.
    """

    def __init__(self, *, per_parameter: bool = False, every: TimeLike = "1ba") -> None:
        self.per_parameter = arguments.flag(per_parameter, "GradientMonitor's per_parameter")
        self.every = parse_time(every, "every")
        self._periods: dict[str, int | None] = {}

    def init(self, state: State, logger: Logger) -> None:
        self._periods = {}

    def fit_start(self, state: State, logger: Logger) -> None:
        state.clock.check(self.every, "GradientMonitor's every", continuous=False)

    def before_step(self, state: State, logger: Logger) -> None:
        phase = "" if state.phase is None else f"/{state.phase}"
        if (period := int(state.clock.periods(self.every))) == self._periods.get(f"period{phase}"):
            return
        self._periods[f"period{phase}"] = period
        logger.log_metrics({f"gradients{phase}/norm": state.gradient_norm})
        named = state.model.named_parameters() if self.per_parameter else ()
        if gradients := {plain_name(name): parameter.grad for name, parameter in named if parameter.grad is not None}:
            norms = zip(gradients, tensor_norms(list(gradients.values())), strict=True)
            logger.log_metrics({f"gradients{phase}/norm/{name}": norm for name, norm in norms})

    def state_dict(self) -> dict[str, Any]:
        return dict(self._periods)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._periods = dict(state)
