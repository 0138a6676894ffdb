"""From a `Configuration` to a Trainer: its model, data, optimizers and plug-ins."""

import random
from collections import UserDict, namedtuple
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import numpy as np
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils import data

from stretto import (
    BatchSpec,
    Checkpoints,
    ComposableScheduler,
    Loader,
    LossScaleOptions,
    Mean,
    Phase,
    Rollback,
    Trainer,
    algorithms,
    schedules,
)
from stretto import callbacks as built_in_callbacks
from stretto.data import Combined, Mixture
from stretto.loggers import CSVLogger
from stretto.parallel import Mesh
from tests.networks import Residual, seeded
from tests.resume.workload import AskOnce, Tally
from tests.together.configurations import LANGUAGE
from tests.together.scores import train_metrics

CLASSES, LENGTH, WIDTH = 5, 6, 8
BAD_TOKEN = CLASSES

Pair = namedtuple("Pair", ["inputs", "targets"])


@dataclass
class Record:
    inputs: torch.Tensor
    targets: torch.Tensor


def language():
    """It is imported only when needed, because transformers takes each new process seconds to load."""
    return import_module("tests.together.language")


def parts_of(batch):
    """The inputs and the targets. Those of a combined batch are its main loader's."""
    if hasattr(batch, "keys") and "main" in batch:
        return parts_of(batch["main"])
    if hasattr(batch, "keys") and "input_ids" in batch:
        return batch["input_ids"], batch["labels"]
    if isinstance(batch, Record):
        return batch.inputs, batch.targets
    return (batch["inputs"], batch["labels"]) if hasattr(batch, "keys") else batch


def collate(structure, samples):
    inputs, targets = data.default_collate(samples)
    if structure in ("dict", "mapping"):
        return (dict if structure == "dict" else UserDict)(inputs=inputs, labels=targets)
    kinds = {"tuple": lambda *both: both, "list": lambda *both: list(both), "namedtuple": Pair, "dataclass": Record}
    return kinds[structure](inputs, targets)


class Network(nn.Module):
    """
    Attributes:
        factor: What training multiplies the outputs by. A test sets it to NaN to have a step discarded.
    """

    def __init__(self, task, quirks):
        super().__init__()
        self.task, self.factor = task, torch.ones(())
        layer = partial(nn.Conv2d, kernel_size=1) if task == "images" else nn.Linear
        norm = nn.BatchNorm2d(WIDTH) if task == "images" else nn.BatchNorm1d(2)
        norm = norm if "batch norm" in quirks and task != "tokens" else nn.Identity()
        if task == "images":
            self.stem = nn.Sequential(nn.Conv2d(3, WIDTH, 3, 1, 1), norm, nn.Tanh(), nn.Conv2d(WIDTH, WIDTH, 3, 2, 1))
        elif task == "tokens":
            self.stem = nn.Sequential(nn.Embedding(CLASSES, WIDTH, sparse="sparse" in quirks))
        else:  # Statistics over several values of each sample, so that a microbatch of one is allowed.
            self.stem = nn.Sequential(nn.Linear(LENGTH, WIDTH), nn.Unflatten(1, (2, -1)), norm, nn.Flatten())
        self.blocks = nn.Sequential(*(Residual(layer(WIDTH, WIDTH)) for _ in range(2)))
        self.unused = nn.Linear(2, 2) if "unused" in quirks else None
        self.dropout, self.head = nn.Dropout(0.2 * ("dropout" in quirks)), nn.Linear(WIDTH, CLASSES)
        if "tied" in quirks and task == "tokens":
            self.head.weight = self.stem[0].weight
        elif "tied" in quirks:
            self.blocks[1].layer.weight = self.blocks[0].layer.weight
        self.blocks[0].layer.bias.requires_grad_("frozen" not in quirks)

    def forward(self, inputs):
        if self.task == "tokens":
            hidden = self.stem(inputs % CLASSES)
            hidden = hidden * torch.where(inputs == BAD_TOKEN, torch.nan, 1)[..., None].to(hidden.dtype)
        else:
            hidden = self.stem(inputs)
        hidden = self.blocks(hidden)
        outputs = self.head(self.dropout(hidden.mean((2, 3)) if self.task == "images" else hidden))
        return (outputs * self.factor if self.training else outputs).movedim(-1, 1)

    def criterion(self):
        return F.mse_loss if self.task == "regression" else F.cross_entropy


class WithLossMethod(Network):
    def forward(self, batch):
        return super().forward(parts_of(batch)[0])

    def loss(self, outputs, batch):
        return self.criterion()(outputs, parts_of(batch)[1])


class WithTwoParts(Network):
    def forward(self, batch):
        main, side = (Network.forward(self, parts_of(part)[0]) for part in batch.values())
        return {"logits": main, "side": side}

    def loss(self, outputs, batch):
        main, side = (parts_of(part)[1] for part in batch.values())
        return self.criterion()(outputs["logits"], main) + 0.5 * self.criterion()(outputs["side"], side)


class WithLossInForward(Network):
    def forward(self, inputs, labels):
        logits = super().forward(inputs)
        return {"loss": self.criterion()(logits, labels), "logits": logits}


def _in_parts(criterion, outputs, targets):
    return {"plain": criterion(outputs, targets), "cooled": 0.5 * criterion(outputs / 2, targets)}


def _as_means(task, outputs, targets):
    if task == "regression":
        each, known = F.mse_loss(outputs, targets, reduction="none"), None
    else:
        each, known = F.cross_entropy(outputs, targets, reduction="none"), targets != -100
    size = Mean.over(outputs.square().flatten(1).mean(1), weight=schedules.Linear(0.01, 0.1))
    return {"plain": Mean.over(each, known), "size": size, "squared": Mean.over(each.square(), known, weight=0)}


def _centred(criterion, outputs, targets):
    return criterion(outputs - outputs.mean(0), targets)


def _contrastive(criterion, outputs, targets):
    """Two of each sample's outputs must pick out two others, among those of all the samples."""
    queries, keys = outputs.float().flatten(1)[:, :4].chunk(2, 1)
    return criterion(outputs, targets) - (queries @ keys.T).log_softmax(1).diagonal().mean()


def _dice(task, outputs, targets):
    if task == "regression":
        scores, wanted = outputs.float().sigmoid(), targets.sigmoid()
    else:
        known = (targets != -100)[:, None]
        scores, wanted = outputs.float().softmax(1) * known, F.one_hot(targets.clamp(min=0), CLASSES).movedim(-1, 1)
    return 1 - (2 * (scores * wanted).sum() + 1) / (scores.sum() + wanted.sum() + 1)


def _masked_mean(task, outputs, targets):
    if task == "regression":
        each, known = F.mse_loss(outputs, targets, reduction="none"), targets > 0
    else:
        each, known = F.cross_entropy(outputs, targets, reduction="none"), targets != -100
    return (each * known).sum() / known.sum().clamp(min=1)


def loss_of(way, model, batch, state):
    """The loss of a batch, called as the manual says that the Trainer's arguments in `way` are."""
    if "objective" in way:
        return way["objective"](model, batch, state)
    if "loss" in way and hasattr(batch, "keys") and "input_ids" in batch:
        return way["loss"](outputs_of(model, batch), batch["labels"])
    if "loss" in way:
        return way["loss"](outputs_of(model, batch), parts_of(batch)[1])
    return model.loss(model(batch), batch) if hasattr(model, "loss") else model(**batch)["loss"]


def outputs_of(model, batch):
    if hasattr(model, "loss"):
        return model(batch)
    if type(model).forward is Network.forward:
        return model(parts_of(batch)[0])
    if isinstance(model, Network):
        return Network.forward(model, parts_of(batch)[0])
    return model(**{name: field for name, field in batch.items() if name != "labels"})


def on_each_loader(way, model, batch, state):
    """The objective for a combined batch."""
    parts = {}
    for loader, part in batch.items():
        loss = loss_of(way, model, part, state)
        parts |= {f"{loader}_{name}": value for name, value in loss.items()} if type(loss) is dict else {loader: loss}
    return parts


def supervised(model, batch, state):
    inputs, targets = parts_of(batch)
    return model.criterion()(model(inputs), targets)


def _taught(model, batch, state):
    inputs, targets = parts_of(batch)
    outputs = model(inputs)
    distances = (outputs - state.companions["teacher"](inputs)).square().flatten(1).mean(1)
    return {"own": model.criterion()(outputs, targets), "taught": Mean.over(distances, weight=1 + state.epoch)}


def _as_it_arrives(c, model, is_widened):
    """If it `is_widened`, the script has made it fp32 again."""
    model.to(getattr(torch, c.weights))
    return model.float() if is_widened else model


def model_and_way(c, is_widened=False):
    """The model, and the Trainer's arguments that give its loss on a batch of one loader."""
    if c.task in LANGUAGE:
        model = _as_it_arrives(c, language().model_for(c), is_widened=False)
        model = language().with_adapter(model) if "adapter" in c.quirks else model  # It is rounded to the base's type.
        model = model.float() if is_widened else model
        model.factor = torch.ones(())
        return model, language().way_of(c, model)
    kinds = {"method": WithTwoParts if c.combined else WithLossMethod, "forward": WithLossInForward}
    model = _as_it_arrives(c, seeded(kinds.get(c.convention, Network), c.task, c.quirks), is_widened)
    module = nn.HuberLoss() if c.task == "regression" else nn.CrossEntropyLoss(torch.linspace(0.5, 2, CLASSES))
    teacher = _as_it_arrives(c, seeded(Network, c.task, ("dropout", "unused")), is_widened)
    teaching = {"objective": _taught, "companions": {"teacher": teacher}}
    ways = {
        "function": {"loss": model.criterion()},
        "module": {"loss": module},
        "parts": {"loss": partial(_in_parts, model.criterion())},
        "means": {"loss": partial(_as_means, c.task)},
        "masked mean": {"loss": partial(_masked_mean, c.task)},
        "whole batch": {"loss": partial(_centred, model.criterion()), "loss_over": "batch"},
        "contrastive": {"loss": partial(_contrastive, model.criterion())},
        "Dice": {"loss": partial(_dice, c.task)},
        "objective": teaching,
        "phases": teaching,
    }
    return model, ways.get(c.convention, {})


def _job(c, lr, is_widened):
    """The model, what it is trained on, and its optimizers, or those of its first phase."""
    model, way = model_and_way(c, is_widened)
    if c.combined and c.convention == "method":
        way = {"batch_spec": BatchSpec(targets=lambda batch: parts_of(batch)[1])}
    elif c.combined:
        if hasattr(way.get("objective"), "prepare_models"):
            way["objective"].prepare_models(model, way["companions"])
        way = way | {"loss": None, "objective": partial(on_each_loader, way)}
    optimizers = partial(_optimizers, c.optimizer, lr, c.convention == "phases")
    if c.seed % 2 or not all(hasattr(schedules, name) for name, _ in c.schedules):  # torch's need it made already.
        optimizers = optimizers(model)
    if c.convention == "phases":
        phases = [
            Phase("body", way["objective"], optimizers),
            Phase("bias", supervised, lambda model: optim.SGD([model.head.bias], 5 * lr), every="2ba"),
        ]
        way = {"phases": phases, "optimizers": None, "companions": way["companions"]}
    return {"model": model, "optimizers": optimizers} | way, optimizers


def _tensors(c, count, bad=()):
    generator = torch.Generator().manual_seed(c.seed + count)
    inputs = torch.rand(count, *((3, 8, 8) if c.task == "images" else (LENGTH,)), generator=generator)
    targets = torch.randint(CLASSES, (count, LENGTH) if c.task == "tokens" else (count,), generator=generator)
    targets[torch.rand(targets.shape, generator=generator) < c.ignored] = -100
    if c.task == "regression":
        targets = torch.randn(count, CLASSES, generator=generator)
    if c.task == "tokens":
        inputs = (inputs * CLASSES).long()
    inputs[list(bad)] = BAD_TOKEN if c.task == "tokens" else torch.nan
    # Weights that stay in half precision take inputs of their own type.
    return inputs.bfloat16() if c.precision == "bf16-true" and c.task != "tokens" else inputs, targets


def _dataset(c, count, bad=()):
    """Returns a dataset and its collator."""
    if c.task in LANGUAGE:
        return language().dataset_for(c, count, bad)
    return data.TensorDataset(*_tensors(c, count, bad)), partial(collate, c.structure)


def _with_token(row, token):
    return row | {"input_ids": row["input_ids"].index_fill(-1, torch.tensor(2), token)}


def jitter(sample):
    """Draws on all three global generators, and keeps a bad sample bad."""
    share = (torch.rand(()).item() + np.random.rand() + random.random()) / 3
    if isinstance(sample, dict):
        return _with_token(sample, 6 + int(4 * share))
    inputs, target = sample
    return inputs * share if inputs.is_floating_point() else inputs.roll(int(share * 20)), target


def mirror(sample):
    return _with_token(sample, 5) if isinstance(sample, dict) else (sample[0].flip(-1), sample[1])


class Samples(data.Dataset):
    def __init__(self, dataset, noise):
        self.dataset, self.noise = dataset, noise

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return jitter(self.dataset[index]) if self.noise else self.dataset[index]


class Stream(data.IterableDataset):
    def __init__(self, samples, indices):
        self.samples, self.indices = samples, indices

    def __iter__(self):
        worker = data.get_worker_info()
        own = self.indices if worker is None else self.indices[worker.id :: worker.num_workers]
        return (self.samples[index] for index in np.random.permutation(own))


class Replayed:
    def __init__(self, read, cuts):
        self.read, self.cuts = read, cuts

    def __iter__(self):
        return (self.read(self.cuts[index]) for index in torch.randperm(len(self.cuts)))


class Stateful(Replayed):
    """Each epoch starts one batch later than the last, so only its own state tells where it is."""

    position = epochs = 0

    def __iter__(self):
        while self.position < len(self.cuts):
            self.position += 1
            yield self.read(self.cuts[(self.position + self.epochs) % len(self.cuts)])
        self.position, self.epochs = 0, self.epochs + 1

    def state_dict(self):
        return {"position": self.position, "epochs": self.epochs}

    def load_state_dict(self, state):
        vars(self).update(state)


def side_loader(c):
    _, samples, size = c.combined
    dataset, join = _dataset(c, samples)
    return Loader(Samples(dataset, c.noise), size, shuffle=c.noise, collate_fn=join)


def _train_loader(c):
    return Combined({"main": _main_loader(c), "side": side_loader(c)}, c.combined[0]) if c.combined else _main_loader(c)


def _main_loader(c):
    dataset, join = _dataset(c, c.samples, c.bad_samples)
    peers = c.mesh[2] if c.mesh else 1
    rank, processes = torch.distributed.get_rank() // peers if c.parallel else 0, c.processes // peers
    samples, size, own = Samples(dataset, c.noise), c.batch_size // processes, range(rank, c.samples, processes)
    options = {"num_workers": c.workers, "collate_fn": join}
    if c.loader in ("tensors", "Loader"):
        needs_none = hasattr(dataset, "collate") or (c.loader == "tensors" and c.structure == "list")
        options["collate_fn"] = None if needs_none else join
        transform = jitter if c.noise else None
        return Loader(dataset, c.batch_size, True, c.drop_last, transform=transform, **options)
    if c.loader == "Mixture":
        sources = {"few": data.Subset(dataset, range(3)), "many": data.Subset(dataset, range(3, c.samples))}
        mixture = Mixture(sources, weights={"few": 1, "many": schedules.Linear(0.5, 4)})
        return Loader(mixture, c.batch_size, transform=jitter if c.noise else None, **options)
    if c.loader == "DataLoader":
        return data.DataLoader(samples, size, shuffle=True, drop_last=c.drop_last, **options)
    if c.loader == "sampler":
        sampler = data.WeightedRandomSampler(range(1, c.samples + 1), c.samples)
        return data.DataLoader(samples, size, sampler=sampler, drop_last=c.drop_last, **options)
    if c.loader == "batch sampler":
        sampler = data.BatchSampler(data.SubsetRandomSampler(range(c.samples)), c.batch_size, c.drop_last)
        return data.DataLoader(samples, batch_sampler=sampler, **options)
    if c.loader == "IterableDataset":
        return data.DataLoader(Stream(samples, own), size, **options)
    cuts = list(data.BatchSampler(own, size, c.drop_last))
    if c.loader == "list":
        return [join([dataset[index] for index in cut]) for cut in cuts]
    kind = Stateful if c.loader == "stateful" else Replayed
    return kind(lambda cut: join([samples[index] for index in cut]), cuts)


def _eval_loader(c, count, is_cut):
    dataset, join = _dataset(c, count)

    def loader(dataset):
        return Loader(Samples(dataset, c.noise), 4, collate_fn=join)

    def with_side(main):
        return Combined({"main": main, "side": loader(_dataset(c, 12)[0])}, "shortest") if c.combined else main

    if is_cut and c.eval_limit:
        batches = _batches_within(c.eval_limit, with_side(loader(dataset)))
        dataset = data.Subset(dataset, range(min(4 * batches, count)))
    return with_side(loader(dataset))


def _batches_within(limit, loader):
    """The last batch is the one that reaches the limit."""
    unit = limit.lstrip("0123456789")

    def size(part):
        inputs = parts_of(part)[0]
        if unit == "sp":
            return len(inputs)
        if not isinstance(part, dict) or "input_ids" not in part:
            return inputs.numel()
        return int(part.get("attention_mask", inputs).count_nonzero())

    def amount(batch):
        return 1 if unit == "ba" else sum(map(size, batch.values())) if isinstance(loader, Combined) else size(batch)

    return 1 + sum(total < int(limit.removesuffix(unit)) for total in np.cumsum([amount(batch) for batch in loader]))


def eval_loaders(c, is_cut=False):
    """If they are cut, they hold just the batches that `eval_limit` allows."""
    if c.eval_interval is None:
        return None
    first, second = (_eval_loader(c, count, is_cut) for count in (9 if c.eval_limit else 5, 3))
    return {"a": first, "b": second} if "two evaluations" in c.quirks else first


def _optimizers(kind, lr, leaves_bias, model):
    parameters = [each for each in model.parameters() if not (leaves_bias and each is model.head.bias)]
    matrices, rest = [p for p in parameters if p.ndim == 2], [p for p in parameters if p.ndim != 2]
    decay = 0 if any(getattr(module, "sparse", False) for module in model.modules()) else 0.01
    make = {
        "SGD": lambda: optim.SGD(parameters, 5 * lr),
        "momentum": lambda: optim.SGD(parameters, 2 * lr, momentum=0.9, weight_decay=decay),
        "Adam": lambda: optim.Adam(parameters, lr, amsgrad=True, weight_decay=decay),
        "AdamW": lambda: optim.AdamW(parameters, lr),
        "Adagrad": lambda: optim.Adagrad(parameters, lr, weight_decay=decay),
        "RMSprop": lambda: optim.RMSprop(parameters, lr / 5, momentum=0.5, weight_decay=decay),
        "unfused": lambda: optim.AdamW(parameters, lr, foreach=True),
        "groups": lambda: optim.AdamW([{"params": matrices}, {"params": rest, "lr": lr / 2, "weight_decay": 0}], lr),
        "two": lambda: [optim.SGD(matrices, lr, momentum=0.9, nesterov=True), optim.AdamW(rest, lr)],
        "Muon": lambda: [optim.Muon(matrices, lr), optim.AdamW(rest, lr)],
    }
    return make[kind]()


def watched_result(c):
    return "eval/" + "a/" * ("two evaluations" in c.quirks) + "body/" * (c.convention == "phases") + "loss"


def _scheduler(c, name, arguments, optimizers):
    if hasattr(schedules, name):
        return getattr(schedules, name)(**arguments)
    own = {key: value for key, value in arguments.items() if key != "interval"}
    scheduler = getattr(optim.lr_scheduler, name)(optimizers[0] if isinstance(optimizers, list) else optimizers, **own)
    return ComposableScheduler(scheduler, arguments["interval"], monitor=watched_result(c))


def _algorithm(c, name, arguments):
    if name == "AugmentationSchedule" and "monitor" in arguments:
        arguments = {"stages": [mirror, jitter if c.noise else None], "monitor": watched_result(c)}
    elif name == "AugmentationSchedule":
        arguments = {"stages": {arguments["stages"]: mirror}}
    elif name == "HyperparameterSchedule":
        arguments = {"schedule": _scheduler(c, *arguments["schedule"], None)}
    elif name == "ChunkedLoss" and c.task in LANGUAGE:
        arguments = arguments | {"head": None}
    return getattr(algorithms, name)(**arguments)


def _callback(c, name, arguments):
    kind = {"Tally": Tally, "CSVLogger": CSVLogger}.get(name) or getattr(built_in_callbacks, name)
    return kind(watched_result(c), **arguments) if name == "EarlyStopping" else kind(**arguments)


def _spread(outputs, targets):
    return (outputs["logits"] if isinstance(outputs, dict) else outputs).float().square().mean()


def _metrics(c):
    """Half of the language models have none, since a metric keeps the speed-ups out of evaluation."""
    is_callable = c.convention == "method" if c.combined else c.task != "preferences"
    return {"spread": _spread} if is_callable and (c.task not in LANGUAGE or c.seed % 2) else None


def _probe(c, model, state, logger):
    """Each process scores its own noisy samples, as often as its rank says."""
    if c.task in LANGUAGE:
        outputs = torch.cat([model(input_ids=torch.randint(4, 24, (2, 3))).logits for _ in range(1 + state.rank)])
    else:
        outputs = torch.cat([Network.forward(model, jitter(_tensors(c, 2))[0]) for _ in range(1 + state.rank)])
    logger.log_table("probe", [{"first": float(outputs.flatten()[0])}])
    return Mean.over(outputs.square())


def _mesh(c):
    if c.task in LANGUAGE:
        return Mesh(*c.mesh, plan=language().tensor_plan(c))
    plan = {}
    if c.task == "tokens" or (c.task != "images" and "tied" not in c.quirks):
        plan = {"blocks.0.layer": "colwise_gather_output", "blocks.1.layer": "rowwise_split_input"}
    if not plan or ("ChunkedLoss" not in c.names and "tied" not in c.quirks):
        plan["head"] = "rowwise_split_input"
    return Mesh(*c.mesh, plan=plan)


def build(c, run_dir, *, callbacks=(), lr=0.01, is_widened=False, **arguments):
    """A Trainer for `c`, with further `callbacks`. Other `arguments` replace its own."""
    job, optimizers = _job(c, lr, is_widened)
    best = watched_result(c) if ("best" in c.quirks or c.keep_best) and c.eval_interval else None
    asking, rollback = ([AskOnce(c.rollback[0])], Rollback(**c.rollback[1])) if c.rollback else ([], None)
    own = {
        **job,
        "schedulers": [_scheduler(c, *each, optimizers) for each in c.schedules] or None,
        "train_dataloader": _train_loader(c),
        "eval_dataloader": eval_loaders(c),
        "metrics": _metrics(c),
        "train_metrics": train_metrics(c.train_metrics),
        "evaluators": {"probe": partial(_probe, c)} if "evaluator" in c.quirks and c.eval_interval else None,
        "eval_interval": c.eval_interval or "1ep",
        "scaler": LossScaleOptions(initial=c.initial_scale, growth_interval=2),
        "algorithms": [_algorithm(c, *each) for each in c.algorithms],
        "callbacks": [*(_callback(c, *each) for each in c.callbacks), *asking, *callbacks],
        "run_dir": run_dir,
        "checkpoints": Checkpoints(every=c.save_interval, keep=1, best=best, keep_best=c.keep_best, rollback=rollback),
        "parallel": _mesh(c) if c.mesh else c.parallel or "auto",
        "compile": c.compile is not None,
        "device": "cpu",
        "progress": False,
    }
    plain = ("max_duration", "grad_accum", "precision", "seed", "iteration_length", "log_interval", "eval_limit")
    return Trainer(**own | {name: getattr(c, name) for name in plain} | arguments)
