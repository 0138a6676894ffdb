"""Stretto trains PyTorch models: methods compose safely, runs survive, the numbers are right, and it is fast."""

from importlib import import_module
from typing import TYPE_CHECKING

from stretto.errors import (
    CheckpointError,
    ConfigError,
    ConflictError,
    DataError,
    NonFiniteError,
    StateAccessError,
    StrettoError,
)

# The names load on first use, so that time, planning and the command line start without torch.
_HOMES = {
    "access": ("Access",),
    "checkpoint": ("Checkpoints", "Rollback"),
    "data": ("BatchSpec", "Loader"),
    "events": ("Event",),
    "mean": ("Mean",),
    "optim": ("LossScaleOptions", "LossScaleState", "LossScaler"),
    "parallel": ("Precision",),
    "phase": ("Phase",),
    "schedules": ("ComposableScheduler",),
    "state": ("Algorithm", "Callback", "Chain", "State"),
    "time": ("Time", "TimeUnit", "Timer", "Timestamp"),
    "trainer": ("Trainer",),
}

if TYPE_CHECKING:
    from stretto.access import Access
    from stretto.checkpoint import Checkpoints, Rollback
    from stretto.data import BatchSpec, Loader
    from stretto.events import Event
    from stretto.mean import Mean
    from stretto.optim import LossScaleOptions, LossScaler, LossScaleState
    from stretto.parallel import Precision
    from stretto.phase import Phase
    from stretto.schedules import ComposableScheduler
    from stretto.state import Algorithm, Callback, Chain, State
    from stretto.time import Time, Timer, Timestamp, TimeUnit
    from stretto.trainer import Trainer
else:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"stretto.{home}"), name)
        raise AttributeError(f"module 'stretto' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


__version__ = "0.1.0"

__all__ = [
    "Access",
    "Algorithm",
    "BatchSpec",
    "Callback",
    "Chain",
    "CheckpointError",
    "Checkpoints",
    "ComposableScheduler",
    "ConfigError",
    "ConflictError",
    "DataError",
    "Event",
    "Loader",
    "LossScaleOptions",
    "LossScaleState",
    "LossScaler",
    "Mean",
    "NonFiniteError",
    "Phase",
    "Precision",
    "Rollback",
    "State",
    "StateAccessError",
    "StrettoError",
    "Time",
    "TimeUnit",
    "Timer",
    "Timestamp",
    "Trainer",
]
