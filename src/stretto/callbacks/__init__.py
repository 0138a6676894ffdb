"""Ready-made callbacks, for `Trainer(callbacks=...)`."""

from stretto.callbacks.early_stopping import EarlyStopping
from stretto.callbacks.monitors import GradientMonitor, MemoryMonitor, SpeedMonitor
from stretto.callbacks.optuna_pruning import OptunaPruning
from stretto.callbacks.profiler import Profiler

__all__ = ["EarlyStopping", "GradientMonitor", "MemoryMonitor", "OptunaPruning", "Profiler", "SpeedMonitor"]
