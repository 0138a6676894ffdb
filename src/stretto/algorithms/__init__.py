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
from stretto.algorithms.batch_size_ramp import BatchSizeRamp
from stretto.algorithms.channel_pruning import ChannelPruning
from stretto.algorithms.clipping import GradientClipping, WeightClipping
from stretto.algorithms.extra_passes import SAM, AdversarialTraining, SelectiveBackprop
from stretto.algorithms.hyperparameter_schedule import HyperparameterSchedule
from stretto.algorithms.images import ColOut, CutOut, ProgressiveResizing, RandAugment
from stretto.algorithms.layer_freezing import LayerFreezing
from stretto.algorithms.magnitude_pruning import MagnitudePruning
from stretto.algorithms.mixing import CutMix, LabelSmoothing, MixUp
from stretto.algorithms.sequence_length_warmup import SequenceLengthWarmup
from stretto.algorithms.spikes import SkipSpikes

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
