"""A training metric of each kind, for the outputs of any task, and what each must give on some batches."""

import math

import torch
from torchmetrics import Metric

from stretto import Mean


def per_sample(outputs, targets):
    """Returns a number that depends on a sample's outputs and targets, and a weight that depends on its targets.

    Neither depends on padding.
    """
    if hasattr(outputs, "logits"):
        firsts = outputs.logits[..., 0]
    else:
        firsts = (outputs["logits"] if isinstance(outputs, dict) else outputs)[:, 0]
    firsts = firsts.float()
    if targets.is_floating_point():
        return firsts + targets[:, 0], targets[:, 1].abs()
    is_known, rows = targets != -100, len(targets)
    return ((firsts + targets) * is_known).reshape(rows, -1).sum(1), is_known.reshape(rows, -1).sum(1).float()


class MeanSquare(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("squares", torch.zeros(()), "sum")
        self.add_state("samples", torch.zeros(()), "sum")

    def update(self, outputs, targets):
        self.squares += per_sample(outputs, targets)[0].square().sum()
        self.samples += len(targets)

    def compute(self):
        return self.squares / self.samples


class Largest:
    def reset(self):
        self.seen = []

    def update(self, outputs, targets):
        self.seen += per_sample(outputs, targets)[0].tolist()

    def compute(self):
        return max(self.seen)


def train_metrics(names):
    every_kind = {
        "observed": lambda outputs, targets: per_sample(outputs, targets)[0].mean(),
        "stated": lambda outputs, targets: Mean.over(*per_sample(outputs, targets)),
        "whole": lambda outputs, targets: per_sample(outputs, targets)[0].std(correction=0),
        "torchmetrics": MeanSquare(),
        "object": Largest(),
    }
    return {name: every_kind[name] for name in names}


def logged_numbers(line, names):
    """The log writes null for what is not finite."""
    return {name: math.nan if line[name] is None else line[name] for name in names}


def expected_scores(names, scored):
    """What a line of the log must hold, given `per_sample` of each batch that it covers."""
    if not scored:
        return {f"train/{name}": math.nan for name in names}
    values, weights = (torch.cat(column).double() for column in zip(*scored, strict=True))
    scores = {
        "observed": values.mean(),
        "stated": (values * weights).sum() / weights.sum(),
        "whole": values.std(correction=0),
        "torchmetrics": values.square().mean(),
        "object": values.max(),
    }
    return {f"train/{name}": float(scores[name]) for name in names}
