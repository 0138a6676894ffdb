"""Every built-in algorithm, set to act within two steps, and one tiny run that gives each of them something to do."""

from unittest import mock

import torch
from torch import nn
from torch.utils.data import TensorDataset

from stretto import Event, Loader
from stretto import algorithms as a
from stretto.functional import layers
from stretto.schedules import Linear
from tests.networks import Residual, seeded
from tests.support import Watch, make_trainer


def negate(sample):
    return -1 - sample[0], sample[1]


BUILT_INS = {
    "ActivationCheckpointing": lambda: a.ActivationCheckpointing(),
    "AdversarialTraining": lambda: a.AdversarialTraining(0.1),
    "AugmentationSchedule": lambda: a.AugmentationSchedule({"0.5dur": negate}),
    "BatchSizeRamp": lambda: a.BatchSizeRamp(4, jumps=2),
    "BlurPool": lambda: a.BlurPool(),
    "ChannelPruning": lambda: a.ChannelPruning(),
    "ChannelsLast": lambda: a.ChannelsLast(),
    "ChunkedLoss": lambda: a.ChunkedLoss("head", chunks=2),
    "ColOut": lambda: a.ColOut(),
    "CutMix": lambda: a.CutMix(),
    "CutOut": lambda: a.CutOut(),
    "EMA": lambda: a.EMA(0.5),
    "GhostBatchNorm": lambda: a.GhostBatchNorm(2),
    "SkipSpikes": lambda: a.SkipSpikes(window=4, sigmas=0.01),
    "GradientClipping": lambda: a.GradientClipping(0.1),
    "HyperparameterSchedule": lambda: a.HyperparameterSchedule("momentum", Linear(1, 0.2)),
    "LabelSmoothing": lambda: a.LabelSmoothing(),
    "LayerFreezing": lambda: a.LayerFreezing(start="0ba", end="0.5dur"),
    "MagnitudePruning": lambda: a.MagnitudePruning(0.5),
    "MixUp": lambda: a.MixUp(1.0),
    "OneDNNLinear": lambda: a.OneDNNLinear(),
    "ProgressiveResizing": lambda: a.ProgressiveResizing(multiple=2),
    "RandAugment": lambda: a.RandAugment(),
    "SAM": lambda: a.SAM(),
    "SWA": lambda: a.SWA(start="0.3dur"),
    "SelectiveBackprop": lambda: a.SelectiveBackprop(),
    "SequenceLengthWarmup": lambda: a.SequenceLengthWarmup(2, until="0.8dur", multiple=2),
    "SqueezeExcite": lambda: a.SqueezeExcite(min_channels=4),
    "StochasticDepth": lambda: a.StochasticDepth(0.5),
    "WeightClipping": lambda: a.WeightClipping(0.3),
}
ON_TOKENS = {"SequenceLengthWarmup"}
SAME_ARITHMETIC = {"ActivationCheckpointing", "ChannelsLast", "ChunkedLoss", "OneDNNLinear"}
ROUNDING = 1e-5

RECIPES = {
    "resnet": "BlurPool ChannelsLast EMA GhostBatchNorm LabelSmoothing MixUp ProgressiveResizing SAM SqueezeExcite "
    "StochasticDepth",
    "augmented": "AugmentationSchedule ColOut CutMix CutOut GradientClipping LabelSmoothing MixUp RandAugment "
    "SelectiveBackprop SWA",
    "compressed": "AdversarialTraining BatchSizeRamp ChannelPruning EMA GradientClipping HyperparameterSchedule "
    "LayerFreezing MagnitudePruning OneDNNLinear WeightClipping",
    "language": "ActivationCheckpointing BatchSizeRamp ChunkedLoss EMA GradientClipping HyperparameterSchedule "
    "LabelSmoothing LayerFreezing SAM SequenceLengthWarmup SkipSpikes StochasticDepth",
}
RECIPES = {title: names.split() for title, names in RECIPES.items()}


class Network(nn.Module):
    """Takes images of any size, or tokens. If `independent`, a sample's output depends on nothing but that sample."""

    def __init__(self, tokens, independent, dropout):
        super().__init__()
        self.embedding = nn.Embedding(8, 12) if tokens else None
        norm = nn.Identity() if independent else nn.BatchNorm2d(8)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), norm, nn.Tanh(), nn.Conv2d(8, 4, 3, 2, 1))
        self.blocks = nn.Sequential(*(Residual(nn.Conv2d(4, 4, 1, bias=False)) for _ in range(2)))
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(4, 3)

    def forward(self, x):
        if self.embedding is not None:
            x = self.embedding(x % 8).unflatten(2, (3, 4)).transpose(1, 2).contiguous()
        return self.head(self.dropout(self.blocks(self.stem(x)).mean((2, 3))))


def trainer_with(names, *, tokens=None, independent=False, dropout=0.1, samples=16, **arguments):
    """Six steps, in epochs of two, under the strict audit."""
    tokens = not ON_TOKENS.isdisjoint(names) if tokens is None else tokens
    generator = torch.Generator().manual_seed(0)
    inputs = torch.rand(samples, 3, 8, 8, generator=generator)
    inputs = (inputs[:, 0, 0] * 8).long() if tokens else inputs
    targets = torch.randint(3, (samples,), generator=generator)
    defaults = {
        "algorithms": [BUILT_INS[name]() for name in names],
        "optimizers": lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        "train_dataloader": Loader(TensorDataset(inputs, targets), batch_size=8, shuffle=True),
        "eval_dataloader": Loader(TensorDataset(inputs[:4], targets[:4]), batch_size=4),
        "max_duration": "6ba",
        "eval_interval": "1dur",
        "metrics": {"first_score": lambda outputs, targets: outputs[:, 0].mean()},
        "audit": "strict",
    }
    return make_trainer(seeded(Network, tokens, independent, dropout), **defaults | arguments)


def stop_after(*steps):
    return Watch(Event.BATCH_END, lambda state: state.step in steps and state.request_stop())


def outcome(trainer):
    """Fit, and give the training weights and the evaluation's results, which show the evaluation weights."""
    with mock.patch.object(layers, "_SMALLEST", 0):  # Otherwise it leaves layers this small alone.
        trainer.fit()
    results = {name: torch.tensor(value) for name, value in trainer.state.eval_metrics.items()}
    return dict(trainer.snapshot().weights) | results


def trained(names, **arguments):
    return outcome(trainer_with(names, **arguments))


def distance(first, second):
    """The largest difference between two outcomes: infinite if their shapes differ, and NaN if either has one."""
    if {name: each.shape for name, each in first.items()} != {name: each.shape for name, each in second.items()}:
        return float("inf")
    gaps = [(each - second[name]).abs().max() for name, each in first.items() if each.is_floating_point()]
    return torch.stack(gaps).max().item()
