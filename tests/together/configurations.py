"""Whole configurations of a run, drawn from a seed. Each is plain data, so its `repr` replays it."""

import math
import random
from dataclasses import dataclass

MAP_STYLE = ("tensors", "Loader", "Mixture", "DataLoader", "sampler", "batch sampler")
UNSIZED = ("replayed", "stateful", "IterableDataset")
WITH_WORKERS = ("Loader", "Mixture", "DataLoader", "sampler", "batch sampler", "IterableDataset")
LANGUAGE = {
    "causal": ("forward", "forward", "function", "masked mean", "contrastive", "SFT"),
    "encoder": ("forward", "function", "masked mean", "contrastive"),
    "chats": ("forward", "SFT", "SFT", "contrastive"),
    "packed": ("forward", "SFT", "function"),
    "preferences": ("DPO",),
}
"""The tasks for tiny transformers, and the conventions that each may give its loss by."""

_CONVENTIONS = ("function", "module", "parts", "method", "forward", "means", "whole batch", "objective", "phases")
_CONVENTIONS += ("masked mean", "contrastive", "Dice")
TRAIN_METRICS = ("observed", "stated", "whole", "torchmetrics", "object")
_READS_INPUTS_OR_TARGETS = {"AdversarialTraining", "ColOut", "CutMix", "CutOut", "LabelSmoothing", "MixUp"}
_READS_INPUTS_OR_TARGETS |= {"ProgressiveResizing", "RandAugment", "SequenceLengthWarmup"}
_ON_IMAGES = {"BlurPool", "ChannelsLast", "ColOut", "CutMix", "CutOut", "ProgressiveResizing", "RandAugment"}
_ON_IMAGES |= {"SqueezeExcite", "ChannelPruning"}
_NOT_UNDER_FSDP = {"AdversarialTraining", "ChannelsLast", "MagnitudePruning", "SelectiveBackprop"}
_MESHES = {2: [(1, 1, 2), None, (2, 1, 1)], 4: [(1, 2, 2), (2, 2, 1), (2, 1, 2)]}
_TOKENS_IN_A_SAMPLE = {"tokens": 5, "causal": 6, "encoder": 6, "chats": 10, "preferences": 20, "packed": 24}
_CARELESS = 0.04  # How often a choice ignores what is known not to fit, so that refusals are tried too.


@dataclass(frozen=True, kw_only=True)
class Configuration:
    """Plug-ins and schedules are `(class name, arguments)`, and stops are `(step, manner)`.

    A rollback is `(the step that asks for it, the Rollback's arguments)`, and a mesh `(replicate, shard, tensor)`.
    `weights` is the type that the model arrives in. `combined` is `(until, samples, batch size)` of a second loader.
    """

    seed: int
    parallel: str | None
    compile: str | None
    task: str
    convention: str
    structure: str
    quirks: tuple[str, ...]
    loader: str
    samples: int
    batch_size: int
    drop_last: bool
    workers: int
    noise: bool
    ignored: float
    bad_samples: tuple[int, ...]
    precision: str | None
    initial_scale: int
    grad_accum: int | str
    optimizer: str
    schedules: tuple[tuple[str, dict], ...]
    max_duration: str
    iteration_length: str | None
    eval_interval: str | None
    log_interval: str
    save_interval: str
    algorithms: tuple[tuple[str, dict], ...]
    callbacks: tuple[tuple[str, dict], ...]
    stops: tuple[tuple[int, str], ...]
    rollback: tuple[int, dict] | None
    mesh: tuple[int, int, int] | None = None
    weights: str = "float32"
    combined: tuple[str, int, int] | None = None
    train_metrics: tuple[str, ...] = ()
    eval_limit: str | None = None
    keep_best: int | None = None

    @property
    def processes(self):
        return math.prod(self.mesh) if self.mesh else 2 if self.parallel else 1

    @property
    def names(self):
        return {name for name, _ in (*self.schedules, *self.algorithms, *self.callbacks)}


class _Dice(random.Random):
    """Also draws times, in any unit that the run can count."""

    def pick(self, *options):
        return self.choice(options)

    def chance(self, probability):
        return self.random() < probability

    def some(self, options, most):
        return self.sample(sorted(options), min(self.randint(0, most), len(options)))

    def set_scale(self, steps, per_step, units):
        self.steps, self._per_step, self._units = steps, per_step, units

    def time(self, least, most, unit=None):
        """A time that lies between two shares of the run."""
        unit, share = unit or self.choice(self._units), self.uniform(least, most)
        if unit == "dur":
            return f"{max(share, 0.01):.2f}dur"
        return f"{max(round(share * self.steps * self._per_step[unit]), 1)}{unit}"

    def span(self, start, end):
        unit = self.choice([unit for unit in self._units if unit not in ("ep", "iter")])
        return {start: self.time(0, 0.3, unit), end: self.time(0.6, 1, unit)}


ALGORITHMS = {
    "ActivationCheckpointing": lambda d: {},
    "AdversarialTraining": lambda d: {"epsilon": 0.05, "steps": d.pick(1, 2), "random_start": d.chance(0.3)},
    "AugmentationSchedule": lambda d: d.pick({"stages": d.time(0.2, 0.8)}, {"monitor": "eval/loss"}),
    "BatchSizeRamp": lambda d: {"initial": d.pick(2, 3, 9), "until": d.time(0.3, 1), "jumps": d.pick(1, 3)},
    "BlurPool": lambda d: {},
    "ChannelPruning": lambda d: {"fraction": d.pick(0.25, 0.5)},
    "ChannelsLast": lambda d: {},
    "ChunkedLoss": lambda d: {"head": "head", "chunks": d.pick(2, 3)},
    "ColOut": lambda d: {},
    "CutMix": lambda d: {},
    "CutOut": lambda d: {"holes": d.pick(1, 2)},
    "EMA": lambda d: {"decay": 0.7, "start": d.pick("0ba", d.time(0, 0.5)), "every": d.pick("1ba", d.time(0.1, 0.3))},
    "GhostBatchNorm": lambda d: {"ghost_batch_size": d.pick(2, 3)},
    "GradientClipping": lambda d: {"max_norm": d.pick(0.05, 1.0), "mode": d.pick("norm", "norm", "value", "adaptive")},
    "HyperparameterSchedule": lambda d: {"schedule": ("Linear", {"final": 0.2, "until": d.time(0.5, 1)})},
    "LabelSmoothing": lambda d: {},
    "LayerFreezing": lambda d: {"share": d.pick(0.5, 0.9), **d.span("start", "end")},
    "MagnitudePruning": lambda d: {"sparsity": 0.5, "every": d.time(0.1, 0.3), **d.span("start", "end")},
    "MixUp": lambda d: {"alpha": 1.0},
    "OneDNNLinear": lambda d: {},
    "ProgressiveResizing": lambda d: {"multiple": 2, **d.span("start", "until")},
    "RandAugment": lambda d: {"depth": d.pick(1, 2)},
    "SAM": lambda d: {},
    "SWA": lambda d: {"start": d.time(0.1, 0.7), "every": d.pick("1ba", d.time(0.1, 0.3))},
    "SelectiveBackprop": lambda d: d.span("start", "until"),
    "SequenceLengthWarmup": lambda d: {"initial": 2, "multiple": 2, "until": d.time(0.3, 0.9)},
    "SkipSpikes": lambda d: {"window": 4, "sigmas": d.pick(0.5, 3)},
    "SqueezeExcite": lambda d: {"min_channels": 4},
    "StochasticDepth": lambda d: {"drop_rate": 0.5, "per_sample": d.chance(0.5)},
    "WeightClipping": lambda d: {"bound": 0.3},
}
_SCHEDULES = {
    "Constant": lambda d: {},
    "Cosine": lambda d: {"final": 0.1},
    "CosineRestarts": lambda d: {"period": d.time(0.2, 0.5), "growth": d.pick(1, 2)},
    "Exponential": lambda d: {"gamma": 0.8, "period": d.time(0.1, 0.5)},
    "Linear": lambda d: {"final": 0.1},
    "MultiStep": lambda d: {"milestones": list(d.span("a", "b").values())},
    "Polynomial": lambda d: {"power": 2},
    "Step": lambda d: {"every": d.time(0.2, 0.5), "gamma": 0.5},
    "WarmupStableDecay": lambda d: {"decay": "0.3dur"},
}
_TORCH_SCHEDULERS = {
    "StepLR": {"step_size": 2, "gamma": 0.5},
    "CosineAnnealingLR": {"T_max": 7},
    "ReduceLROnPlateau": {"patience": 0, "threshold": 0.5},
}
_CALLBACKS = {
    "CSVLogger": lambda d: {},
    "EarlyStopping": lambda d: {"patience": d.time(0.3, 0.6), "min_delta": d.pick(0, 1)},
    "GradientMonitor": lambda d: {"per_parameter": d.chance(0.5), "every": d.time(0.1, 0.4)},
    "MemoryMonitor": lambda d: {"every": d.time(0.1, 0.4)},
    "SpeedMonitor": lambda d: {},
    "Tally": lambda d: {},
}
_OPTIMIZERS = ("SGD", "momentum", "Adam", "AdamW", "Adagrad", "RMSprop", "unfused", "groups", "two", "Muon")
_QUIRKS = ("batch norm", "dropout", "frozen", "tied", "unused", "two evaluations", "best", "evaluator", "replay")
_QUIRKS += ("diagnose",)


def draw(seed, *, processes=1, compile=None):
    """The configuration for `seed`. `compile` names a backend."""
    dice = _Dice(f"{seed} {processes} {compile}")
    chosen = {"seed": seed, "compile": compile, "parallel": dice.pick("ddp", "fsdp") if processes > 1 else None}
    if processes == 4 or chosen["parallel"] == "fsdp":
        chosen |= {"parallel": "fsdp", "mesh": _MESHES[processes][seed % 3]}
    for stage in (_model, _data, _times, _optimization, _scores, _plugins, _rollback):
        chosen |= stage(dice, chosen)
    manners = [
        dice.pick("restart", "restart", "carry on", "crash") for _ in range(1 if compile else dice.randint(1, 3))
    ]
    steps = sorted(dice.sample(range(1, dice.steps + 1), len(manners)))
    return Configuration(**chosen, stops=tuple(zip(steps, manners, strict=True)))


def _model(dice, chosen):
    task = dice.pick("images", "images", "tokens", "vectors", "regression")
    task = dice.choice(sorted(LANGUAGE)) if dice.chance(0.25) else task
    convention = dice.choice(LANGUAGE.get(task, _CONVENTIONS))
    structures = ("dict", "mapping") + ("tuple", "list", "namedtuple", "dataclass") * (convention != "forward")
    quirks = [quirk for quirk in _QUIRKS if dice.chance(0.35)]
    if task == "tokens" and "tied" not in quirks and not chosen["parallel"] and dice.chance(0.3):
        quirks.append("sparse")
    if task in LANGUAGE:
        splits_layers = (chosen.get("mesh") or (1,))[-1] > 1  # Neither GPT-2 nor an adapter has a plan for that.
        own = ["left padding"] + ["adapter", "learnt positions"] * (not splits_layers)
        quirks += [quirk for quirk in own if dice.chance(0.3)]
    return {
        "task": task,
        "convention": convention,
        "structure": "dict" if task in LANGUAGE else dice.choice(structures),
        "quirks": tuple(quirks),
        "weights": dice.pick("bfloat16", "float16") if dice.chance(0.2) else "float32",
    }


def _data(dice, chosen):
    loader, samples = dice.pick(*MAP_STYLE, "Loader", "Loader", "list", *UNSIZED), dice.randint(9, 26)
    on_four = chosen.get("mesh") == (2, 2, 1)
    combined = dice.pick("longest", "shortest"), dice.randint(7, 20), 4 if chosen["parallel"] else dice.randint(2, 5)
    can_combine = loader in MAP_STYLE or not chosen["parallel"] or dice.chance(_CARELESS)
    can_be_bad = chosen["task"] not in LANGUAGE or chosen["convention"] == "masked mean"
    return {
        "combined": combined if can_combine and dice.chance(0.17) else None,
        "loader": loader,
        "samples": samples,
        "batch_size": dice.pick(4, 4 if on_four else 6, 8) if chosen["parallel"] else dice.randint(3, 8),
        "drop_last": dice.chance(0.25),
        "workers": dice.pick(0, 0, 0, 0, 0, 1, 2) if loader in WITH_WORKERS else 0,
        "noise": loader != "tensors" and dice.chance(0.6),
        "ignored": 0 if chosen["task"] == "regression" else dice.pick(0, 0, 0.3, 0.8),
        "bad_samples": tuple(sorted(dice.sample(range(samples), dice.pick(0, 0, 1, 2) * can_be_bad))),
    }


def _times(dice, chosen):
    epoch = (math.floor if chosen["drop_last"] else math.ceil)(chosen["samples"] / chosen["batch_size"])
    per_step = {"ba": 1, "sp": chosen["batch_size"]}
    if chosen["combined"]:
        until, samples, size = chosen["combined"]
        epoch = (max if until == "longest" else min)(epoch, math.ceil(samples / size))
        per_step["sp"] += size
    if chosen["loader"] != "Mixture":
        per_step["ep"] = 1 / epoch
    if chosen["task"] in _TOKENS_IN_A_SAMPLE:
        per_step["tok"] = _TOKENS_IN_A_SAMPLE[chosen["task"]] * per_step["sp"]
    iteration_length = None
    if "ep" in per_step and dice.chance(0.2):
        iteration_length, per_step["iter"] = dice.pick("1ep", "2ep"), 0.7 / epoch
        if "tok" in per_step and dice.chance(0.5):
            iteration_length = f"{2 * per_step['tok']}tok"
    fractional = chosen["loader"] not in UNSIZED or dice.chance(_CARELESS)
    units = [unit for unit in per_step if fractional or unit not in ("ep", "iter")]
    is_slow = chosen["compile"] or chosen["task"] in LANGUAGE
    dice.set_scale(dice.randint(4, 6 if is_slow else 10), per_step, [*units, "dur"])
    intervals = [*per_step, "dur"]
    return {
        "max_duration": dice.time(1, 1, dice.choice(units)),
        "iteration_length": iteration_length,
        "eval_interval": dice.time(0.2, 1, dice.choice(intervals)) if dice.chance(0.85) else None,
        "log_interval": dice.time(0.1, 0.6, dice.choice(intervals)),
        "save_interval": dice.pick("10min", *[dice.time(0.2, 0.6, dice.choice(intervals))] * 3),
    }


def _optimization(dice, chosen):
    schedules, has_epochs = [], chosen["loader"] != "Mixture"
    for name in dice.some(_SCHEDULES, 2):
        warmup = {"warmup": dice.time(0.1, 0.3, dice.pick("ba", "dur", "sp"))} if dice.chance(0.4) else {}
        schedules.append((name, _SCHEDULES[name](dice) | warmup))
    if dice.chance(0.2):
        name = dice.choice([name for name in _TORCH_SCHEDULERS if chosen["eval_interval"] or "Plateau" not in name])
        schedules.append((name, _TORCH_SCHEDULERS[name] | {"interval": dice.pick("batch", *["epoch"] * has_epochs)}))
    # Under compile=True a split batch leaves less to compile.
    splits = (1, 1, 1, 1, 2, 3) if chosen["compile"] else (1, 1, 2, 3, 5)
    splits += (2, 3) * (chosen["convention"] in ("contrastive", "Dice"))
    of_half_weights = (None, None, None, *["bf16-true"] * (chosen["weights"] == "bfloat16"))
    precisions = ("fp32", "fp32", "bf16", "fp16", "amp", *of_half_weights * (chosen["weights"] != "float32"))
    return {
        "precision": dice.choice(precisions),
        "initial_scale": dice.pick(2**4, 2**16, 2**19),
        "grad_accum": dice.pick(*splits, *["auto"] * (not chosen["parallel"])),
        "optimizer": dice.choice(("SGD", "momentum", "Adagrad") if "sparse" in chosen["quirks"] else _OPTIMIZERS),
        "schedules": tuple(schedules),
    }


def _scores(dice, chosen):
    has_outputs = _shows_outputs(chosen["task"], chosen["convention"], chosen["combined"]) or dice.chance(_CARELESS)
    names = dice.sample(TRAIN_METRICS, dice.randint(1, 3)) if has_outputs and dice.chance(0.45) else ()
    limits = ["1ba", "2ba", "3sp", "9sp"] + ["20tok", "60tok"] * (chosen["task"] in _TOKENS_IN_A_SAMPLE)
    return {
        "train_metrics": tuple(names),
        "eval_limit": dice.choice(limits) if chosen["eval_interval"] and dice.chance(0.25) else None,
        "keep_best": dice.randint(1, 3) if chosen["eval_interval"] and dice.chance(0.25) else None,
    }


def _shows_outputs(task, convention, combined):
    """Whether the Trainer calls the model in a step, and so has its outputs."""
    if combined:
        return convention == "method"
    return convention in ("forward", "function") if task in LANGUAGE else convention not in ("objective", "phases")


def _plugins(dice, chosen):
    unfit = set() if dice.chance(_CARELESS) else _unfit(chosen) | {dice.pick("EMA", "SWA")}
    algorithms = [(name, ALGORITHMS[name](dice)) for name in dice.some(ALGORITHMS.keys() - unfit, 6)]
    callbacks = [(name, _CALLBACKS[name](dice)) for name in dice.some(_CALLBACKS.keys() - unfit, 2)]
    return {"algorithms": tuple(algorithms), "callbacks": tuple(callbacks)}


def _rollback(dice, chosen):
    times = {"back": dice.time(0.1, 0.4), "skip": dice.time(0.1, 1)}
    return {"rollback": (dice.randint(1, dice.steps), times) if dice.chance(0.35) else None}


def _unfit(chosen):
    """The plug-ins that the manual says don't apply."""
    task = chosen["task"]
    reasons = [
        (task != "images", _ON_IMAGES),
        (task not in _TOKENS_IN_A_SAMPLE, {"SequenceLengthWarmup"}),
        (task in _TOKENS_IN_A_SAMPLE, {"AdversarialTraining", "MixUp"}),
        (chosen["combined"], _READS_INPUTS_OR_TARGETS),
        (chosen["train_metrics"], {"ChunkedLoss"}),
        (task == "regression", {"LabelSmoothing"}),
        (chosen["convention"] == "forward", {"CutMix", "MixUp"}),
        (chosen["convention"] == "whole batch", {"AdversarialTraining", "ChunkedLoss", "SelectiveBackprop"}),
        (chosen["convention"] == "whole batch" and chosen["parallel"], {"CutMix", "MixUp"}),
        (chosen["convention"] == "phases", {"SelectiveBackprop"}),
        (chosen["loader"] not in ("tensors", "Loader", "Mixture"), {"AugmentationSchedule"}),
        (chosen["loader"] not in MAP_STYLE[:5], {"BatchSizeRamp"}),
        (chosen["eval_interval"] is None, {"AugmentationSchedule", "EarlyStopping"}),
        (chosen["parallel"] == "fsdp", _NOT_UNDER_FSDP),
        (task == "images" and (chosen.get("mesh") or (1,))[-1] > 1, {"ChunkedLoss"}),  # Only the head can be split.
    ]
    return set().union(*(names for applies, names in reasons if applies))
