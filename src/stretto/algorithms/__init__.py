"""Ready-made training methods, for `Trainer(algorithms=...)`."""

from stretto.algorithms.architecture import (
    ActivationCheckpointing,
    BlurPool,
    ChannelsLast,
    ChunkedLoss,
    GhostBatchNorm,
    OneDNNLinear,
    SqueezeExcite,
    StochasticDepth,
)
from stretto.algorithms.augmentation_schedule import AugmentationSchedule
from stretto.algorithms.averaging import EMA, SWA
from stretto.algorithms.extra_passes import SAM, AdversarialTraining, SelectiveBackprop
from stretto.algorithms.hyperparameter_schedule import HyperparameterSchedule
from stretto.algorithms.images import ColOut, CutOut, ProgressiveResizing, RandAugment
from stretto.algorithms.layer_freezing import LayerFreezing
from stretto.algorithms.mixing import CutMix, LabelSmoothing, MixUp
from stretto.algorithms.pruning import ChannelPruning, MagnitudePruning
from stretto.algorithms.stability import GradientClipping, SkipSpikes, WeightClipping
from stretto.algorithms.warmup import BatchSizeRamp, SequenceLengthWarmup

__all__ = [
    "EMA",
    "SAM",
    "SWA",
    "ActivationCheckpointing",
    "AdversarialTraining",
    "AugmentationSchedule",
    "BatchSizeRamp",
    "BlurPool",
    "ChannelPruning",
    "ChannelsLast",
    "ChunkedLoss",
    "ColOut",
    "CutMix",
    "CutOut",
    "GhostBatchNorm",
    "GradientClipping",
    "HyperparameterSchedule",
    "LabelSmoothing",
    "LayerFreezing",
    "MagnitudePruning",
    "MixUp",
    "OneDNNLinear",
    "ProgressiveResizing",
    "RandAugment",
    "SelectiveBackprop",
    "SequenceLengthWarmup",
    "SkipSpikes",
    "SqueezeExcite",
    "StochasticDepth",
    "WeightClipping",
]
