"""Losses composed at random give plain torch's gradient, however they are given and however the batch is split."""

import random
import re
import time
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import Event, Loader
from tests.processes import rank, run_on
from tests.support import Watch, assert_same_bits, make_trainer, weights

BATCH, SAMPLES, WIDTH, RATE = 11, 24, 6, 0.1  # The last batch has two samples, which leaves a third process none.
COUNTED, WHOLE = "each microbatch is weighted by its loss terms", "the loss runs on the whole batch"

ELEMENTS = {
    "squared": lambda outputs, targets: (outputs - targets).square(),
    "softplus": lambda outputs, targets: F.softplus(outputs * targets),
    "sigmoid": lambda outputs, targets: outputs.sigmoid() * (1 + targets.abs()),
}
MEANS = {
    "mean": lambda x, t: x.mean(),
    "mean of rows": lambda x, t: x.sum(1).log1p().mean(),
    "sum over length": lambda x, t: x.sum() / len(x),
    "masked": lambda x, t: (x * (t > 0)).sum() / (t > 0).sum(),
    "weighted": lambda x, t: (x * t.relu()).sum() / (t.relu().sum() + 1e-8),
    "clamped": lambda x, t: x.sum() / (t > 0.5).sum().clamp(min=1),
    "indexed": lambda x, t: x[t > 0].mean(),
    "count read": lambda x, t: (x * (t > 0)).sum() / max((t > 0).sum().item(), 1),
    "entropy": lambda x, t: F.cross_entropy(x, t.argmax(1).masked_fill(t[:, 0] < 0, -100)),
}
OTHERS = {
    "sum": lambda x, t: x.sum() / 20,
    "sum over a split's size": lambda x, t: x.sum() / 4,
    "count in Python": lambda x, t: x.sum() / max(sum(row[0] > 0 for row in t.tolist()), 1),
    "times the length": lambda x, t: x.mean() * len(x) / 8,
    "ratio": lambda x, t: (x * (t > 0)).sum() / (x.sum() + 1),
    "sorted": lambda x, t: (x.sum(1).sort().values * torch.linspace(0.2, 2, len(x))).mean(),
    "pairwise": lambda x, t: (x[:, None] - x[None]).square().mean(),
    "neighbours": lambda x, t: (x * x.roll(1, 0)).mean(),
    "contrastive": lambda x, t: F.cross_entropy(x @ t.T / 4, torch.arange(len(x))),
    "centred": lambda x, t: (x * (1 + (t - t.mean(0)).tanh())).mean(),
}
JOINS = {
    "sum": lambda terms: sum(term / (index + 1) for index, term in enumerate(terms)),
    "parts": lambda terms: {f"part{index}": term for index, term in enumerate(terms)},
    "root": lambda terms: (1 + sum(terms)).sqrt(),
    "product": lambda terms: terms[0] * (1 + sum(terms[1:])) / 3,
}

DRAWN = {}
"""By sample: when a gradient last went through it, and the dropout mask that it had then."""


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.dropout, self.last = nn.Linear(4, WIDTH), nn.Dropout(0.3), nn.Linear(WIDTH, 3)

    def forward(self, inputs, masks=None):
        """The first column of `inputs` numbers the samples."""
        hidden = self.first(inputs[:, 1:]).tanh()
        masks = self.dropout(torch.ones_like(hidden)) if masks is None else masks
        hidden = hidden * masks
        if hidden.requires_grad:
            hidden.register_hook(partial(record, inputs[:, 0], masks))
        return self.last(hidden)


def record(numbers, masks, gradient):
    """A filler's gradient is 0. So is that of a sample that the loss leaves out, whose mask makes no difference."""
    for number, mask, row in zip(numbers.tolist(), masks, gradient, strict=True):
        if row.any():
            DRAWN[int(number)] = time.monotonic_ns(), mask


class WithLoss(nn.Module):
    def __init__(self, body, loss):
        super().__init__()
        self.body, self.function = body, loss

    def forward(self, inputs, labels):
        return {"loss": self.function(self.body(inputs), labels)}


class Case:
    """A loss, the way to give it, the data and the split, all from one seed."""

    def __init__(self, seed):
        draw, self.seed = random.Random(seed), seed
        pool = MEANS if seed % 2 else MEANS | OTHERS
        self.terms = [(draw.choice([*pool]), draw.choice([*ELEMENTS])) for _ in range(draw.randint(1, 3))]
        self.join = draw.choice(["sum", "sum", "parts"] + ["root", "product"] * (seed % 4 == 0))
        self.way = ("loss", "objective", "forward")[seed % 3]
        self.parts, self.has_own_shares = draw.randint(1, 4), draw.random() < 0.4
        generator = torch.Generator().manual_seed(seed)
        self.inputs = torch.cat([torch.arange(SAMPLES)[:, None], torch.randn(SAMPLES, 4, generator=generator)], 1)
        self.targets = torch.randn(SAMPLES, 3, generator=generator)
        self.targets[BATCH : BATCH + 4] = -self.targets[BATCH : BATCH + 4].abs()  # Some microbatches have no terms.
        self.targets[[BATCH - 1, 2 * BATCH - 1, -1], 0] = 1.0  # Each batch has some.
        if draw.random() < 0.5:  # The masks are full at first.
            self.targets[:BATCH] = self.targets[:BATCH].abs() + 0.6

    def __str__(self):
        return f"seed {self.seed}: {self.join} of {self.terms}, as {self.way}, at grad_accum={self.parts}"

    def loss(self, outputs, targets):
        terms = [(MEANS | OTHERS)[how](ELEMENTS[what](outputs, targets), targets) for how, what in self.terms]
        return JOINS[self.join](terms)

    def body(self):
        torch.manual_seed(self.seed)
        return Body()

    def loader(self, processes):
        rows = list(zip(self.inputs, self.targets, strict=True))
        rows = [{"inputs": inputs, "labels": labels} for inputs, labels in rows] if self.way == "forward" else rows
        if not self.has_own_shares:
            return Loader(rows, BATCH)
        edges = {1: (0, 11), 2: (0, 3, 11), 3: (0, 6, 7, 11)}[processes][rank() :]
        return [torch.utils.data.default_collate(rows[start:][edges[0] : edges[1]]) for start in (0, BATCH)]

    def trainer(self, processes, **arguments):
        model, given = self.body(), {"loss": self.loss}
        if self.way == "forward":
            model, given = WithLoss(model, self.loss), {"loss": None}
        elif self.way == "objective":
            given = {"loss": None, "objective": lambda model, batch, _: self.loss(model(batch[0]), batch[1])}
        given |= {"optimizers": lambda model: torch.optim.SGD(model.parameters(), lr=RATE), "grad_accum": self.parts}
        return make_trainer(model, train_dataloader=self.loader(processes), **given | arguments)

    def plain(self, drawn):
        """The weights at the start, and after plain torch's steps with the masks that each sample was given."""
        body = self.body()
        start = flat(weights(body))
        for rows in torch.arange(2 * BATCH if self.has_own_shares else SAMPLES).split(BATCH):
            masks = torch.stack([drawn.get(row, (0, torch.ones(WIDTH)))[1] for row in rows.tolist()])
            loss = self.loss(body(self.inputs[rows], masks), self.targets[rows])
            body.zero_grad()
            (sum(loss.values()) if isinstance(loss, dict) else loss).backward()
            torch.optim.SGD(body.parameters(), lr=RATE).step()
        return start, flat(weights(body))


def flat(named):
    return torch.cat([named[name].flatten() for name in sorted(named)])


def method_of(trainer):
    """What `explain` says of it, which is nothing if no batch was split."""
    return "".join(re.findall(r"Split batches: (.*)", trainer.explain()))


def train_all(seeds, processes, parallel):
    results = []
    for case in map(Case, seeds):
        DRAWN.clear()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                warnings.simplefilter("error", RuntimeWarning)
                warnings.filterwarnings("ignore", ".*has one row, so it saves no memory")
                (trainer := case.trainer(processes, **parallel)).fit()
        except Exception as error:
            error.add_note(str(case))
            raise
        results.append((flat(trainer.snapshot().weights), dict(DRAWN), method_of(trainer)))
    return results


@pytest.mark.parametrize(
    ("processes", "strategy", "seeds"),
    [
        (1, None, range(60)),
        (2, "ddp", range(100, 112)),
        (3, "ddp", range(200, 206)),
        (2, "fsdp", range(306, 312)),
        (3, "fsdp", range(400, 406)),
    ],
)
def test_every_gradient_is_plain_torchs(processes, strategy, seeds):
    if strategy is None:
        shares = [train_all(seeds, 1, {})]
    else:
        shares = run_on(processes, train_all, seeds, processes, {"parallel": strategy})
    wrong, methods = [], set()
    for case, results in zip(map(Case, seeds), zip(*shares, strict=True), strict=True):
        records = [record for _, drawn, _ in results for record in drawn.items()]
        drawn = dict(sorted(records, key=lambda record: record[1][0]))  # The step comes after any check.
        assert any(not mask.all() for _, mask in drawn.values())
        start, right = case.plain(drawn)
        for found, _, method in results:
            methods.add(method.partition(", because")[0])
            if not (error := (found - right).norm() / (right - start).norm()) < 1e-4:
                wrong.append(f"{case} is {error:.2%} off, and {method}")
            if case.seed % 2 and method.startswith(WHOLE) and "either of two counts" not in method:
                wrong.append(f"{case} is a sum of means, but {method}")
    assert not wrong, "\n".join(wrong)
    assert methods >= {COUNTED, WHOLE}


def stopped_and_resumed(folder, processes, parallel):
    """A masked mean, to which a pairwise term is added from the fourth step on."""

    def objective(model, batch, state):
        elements = ELEMENTS["squared"](model(batch[0]), batch[1])
        return MEANS["masked"](elements, batch[1]) + (OTHERS["pairwise"](elements, None) / 9 if state.step > 2 else 0)

    case, runs = Case(1), []
    case.has_own_shares, case.parts = False, 2
    for name, stops in {"unbroken": [6], "resumed": [2, 4, 6]}.items():
        methods = []
        for stop in stops:
            stopping = Watch(Event.BATCH_END, lambda state, stop=stop: state.step == stop and state.request_stop())
            run = {"objective": objective, "max_duration": "6ba", "run_dir": folder / name, "callbacks": [stopping]}
            (trainer := case.trainer(processes, **run, **parallel)).fit()
            methods.append(method_of(trainer).partition(", because")[0])
        runs.append((trainer.snapshot().weights, methods))
    return runs


@pytest.mark.parametrize(("processes", "strategy"), [(1, None), (2, "ddp"), (2, "fsdp")])
def test_a_run_that_changed_its_method_resumes_to_the_same_bits(processes, strategy, tmp_path):
    if strategy is None:
        shares = [stopped_and_resumed(tmp_path, 1, {})]
    else:
        shares = run_on(processes, stopped_and_resumed, tmp_path, processes, {"parallel": strategy})
    for (unbroken, _), (resumed, methods) in shares:
        assert methods == [COUNTED, WHOLE, WHOLE]
        assert_same_bits(resumed, unbroken)
