"""Learning-rate schedules: pure multipliers of time, and an adapter for torch's schedulers."""

from stretto.schedules.multipliers import (
    Constant,
    Cosine,
    CosineRestarts,
    Exponential,
    Linear,
    MultiStep,
    Polynomial,
    Schedule,
    Step,
    WarmupStableDecay,
)
from stretto.schedules.rates import ComposableScheduler
from stretto.schedules.rates import LearningRates as LearningRates
from stretto.schedules.rates import as_schedulers as as_schedulers

__all__ = [
    "ComposableScheduler",
    "Constant",
    "Cosine",
    "CosineRestarts",
    "Exponential",
    "Linear",
    "MultiStep",
    "Polynomial",
    "Schedule",
    "Step",
    "WarmupStableDecay",
]
