"""Stretto's step on a GPU over the hand-written loop's: with no option, with replay, and with the best options.

A workload's contenders are built once, stay in memory together and take turns. Start-up is building and warming up; set
TORCHINDUCTOR_CACHE_DIR to an empty folder for a cold cache. `--tiny` tries the script on a CPU, uncompiled, and
its figures mean nothing. It ends with status 1 if a contender fails. A missed target is reported, and is no failure.
"""

import argparse
import itertools
import os
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gpu_workloads
import torch
from gpu_workloads import GpuWorkload
from side_by_side import hardware, peak_megabytes, race, ratios, spread
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map

from stretto import Trainer
from stretto.algorithms import EMA, GradientClipping, LabelSmoothing, MixUp

Train = Callable[[int], None]
"""Trains on for that many steps."""

PLAIN, WAYS = "hand-written loop", ("no option", "replay", "best")
SMOOTHING, DECAY = 0.1, 0.99

# For each workload, the targets of the three ways, as ratios to the hand-written loop.
SUITE = {
    "mlp": (gpu_workloads.mlp, (1.00, 0.15, None)),
    "gpt": (gpu_workloads.demo_gpt, (1.00, 0.08, 0.05)),
    "gpt-muon": (partial(gpu_workloads.demo_gpt, muon=True), (1.00, 0.15, None)),
    "resnet18": (partial(gpu_workloads.resnet, depth=18), (1.00, 0.15, 0.12)),
    "resnet18-mixup": (partial(gpu_workloads.resnet, depth=18, mixes=True), (1.00, 0.16, None)),
    "lora": (gpu_workloads.lora, (1.00, 0.15, 0.09)),
    "resnet50": (partial(gpu_workloads.resnet, depth=50), (1.00, 0.95, 0.72)),
    "gpt2": (gpu_workloads.gpt2, (1.00, 0.97, 0.42)),
    "gpt2-accum": (partial(gpu_workloads.gpt2, grad_accum=4), (1.00, 0.97, 0.42)),
}


def by_hand(work: GpuWorkload, device: str) -> Train:
    """The usual loop. It neither logs nor screens."""
    model, made = work.fresh(device)
    optimizers = made if isinstance(made, list) else [made]
    weights = [each for each in model.parameters() if each.requires_grad]
    average = [each.detach().clone() for each in weights if work.mixes]
    batches = itertools.cycle(work.data)

    def train(steps: int) -> None:
        for batch in itertools.islice(batches, steps):
            for part in _on_device_in_parts(batch, device, work.grad_accum):
                with torch.autocast(device, torch.bfloat16, enabled=work.bf16):
                    loss = _loss(work, model, part)
                (loss if work.grad_accum == 1 else loss / work.grad_accum).backward()
            if work.clip:
                nn.utils.clip_grad_norm_(weights, work.clip)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            if average:
                with torch.no_grad():
                    torch._foreach_lerp_(average, weights, 1 - DECAY)

    return train


def _on_device_in_parts(batch: Any, device: str, parts: int) -> list[Any]:
    if not isinstance(batch, dict):
        return [[each.to(device, non_blocking=True) for each in batch]]
    chunks = {key: each.to(device, non_blocking=True).chunk(parts) for key, each in batch.items()}
    return [{key: each[index] for key, each in chunks.items()} for index in range(parts)]


def _loss(work: GpuWorkload, model: nn.Module, batch: Any) -> Tensor:
    if work.loss is None:
        return model(**batch).loss
    inputs, targets = batch
    if not work.mixes:
        return work.loss(model(inputs), targets)
    share = float(torch.rand(()))
    logits = model(inputs.roll(1, 0).lerp(inputs, share))
    own, other = (F.cross_entropy(logits, each, label_smoothing=SMOOTHING) for each in (targets, targets.roll(1, 0)))
    return share * own + (1 - share) * other


def stretto(work: GpuWorkload, device: str, **options: Any) -> Train:
    """With its gate and its log. It has no run folder, whose checkpoint at the end of each turn would be timed."""
    model, optimizers = work.fresh(device)
    mixing = [MixUp(1.0), LabelSmoothing(SMOOTHING), EMA(DECAY)] if work.mixes else []
    trainer = Trainer(
        model=model,
        loss=work.loss,
        optimizers=optimizers,
        train_dataloader=work.data,
        max_duration="1ba",
        grad_accum=work.grad_accum,
        precision="bf16" if work.bf16 else "fp32",
        algorithms=[*mixing, *([GradientClipping(work.clip)] if work.clip else [])],
        device=device,
        progress=False,
        **options,
    )

    def train(steps: int) -> None:
        trainer.state.max_duration = f"{trainer.state.step + steps}ba"
        trainer.fit()

    return train


def start(build: Callable[[], Train], steps: int, device: str) -> tuple[Train, float, float]:
    """A contender that has warmed up, the seconds that this took, and its peak megabytes."""
    built, seconds = [], []

    def warm_up() -> None:
        began = time.perf_counter()
        built.append(build())
        built[0](steps)
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - began)

    memory = peak_megabytes(warm_up, device)
    return built[0], seconds[0], memory


def compare(title: str, work: GpuWorkload, targets: dict[str, float | None], rounds: int, device: str) -> bool:
    """Print one workload's table. Returns whether every contender ran."""
    options = dict(zip(WAYS, ({}, {"replay": True}, work.best), strict=True))
    builds = {PLAIN: by_hand} | {way: partial(stretto, **options[way]) for way in targets}
    print(f"\n{title}: {work.steps} steps, {rounds} rounds. Best is {work.best}", flush=True)
    by_hand(work, device)(1)  # The first to start would pay for the imports and for loading the kernels.
    started = {}
    for name, build in builds.items():
        try:
            started[name] = start(partial(build, work, device), 4 * len(work.data), device)
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc(limit=-3)}")

    def turns(steps: int) -> dict[str, list[float]]:
        return race({name: partial(partial, train, steps) for name, (train, *_) in started.items()}, rounds)

    # Starting and ending a fit are no part of a step, so the time of a turn of one epoch is taken off a longer one's.
    short, long = turns(len(work.data)), turns(len(work.data) + work.steps)
    seconds = {name: [(each - statistics.median(short[name])) / work.steps for each in long[name]] for name in long}
    print(f"{'':<20}{'ms a step':>10}  {'ratio (quartiles)':<21}{'start, s':>9}{'peak MB':>9}  target")
    for name, (_, warming, memory) in started.items():
        step, own = statistics.median(seconds[name]), ratios(seconds[name], seconds[PLAIN])
        target = targets.get(name)
        verdict = f"{target:.2f} {'met' if statistics.median(own) <= target else 'MISSED'}" if target else ""
        beyond_steps = max(0.0, warming - 4 * len(work.data) * step)
        print(f"{name:<20}{step * 1e3:>10.2f}  {spread(own):<21}{beyond_steps:>9.1f}{memory:>9.0f}  {verdict}")
    return len(started) == len(builds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"some of {', '.join(SUITE)}; by default all")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(SUITE):
        parser.error(f"there is no workload {min(unknown)}")
    if options.rounds < 2:
        parser.error("quartiles need at least 2 rounds")
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU. --tiny tries the script on a CPU")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    device = "cpu" if options.tiny else "cuda"
    torch.set_num_threads(1)
    print(hardware(device))

    failed = []
    for name in options.workloads or SUITE:
        make, goals = SUITE[name]
        torch.manual_seed(0)
        work = make(options.tiny)
        if options.tiny:
            work, goals = replace(work, data=work.data[:2], epochs=1, best=work.best | {"compile": False}), [None] * 3
        else:
            work = replace(work, data=tree_map(Tensor.pin_memory, work.data))
        targets = {way: goal for way, goal in zip(WAYS, goals, strict=True) if way in options.ways}
        failed += [] if compare(name, work, targets, options.rounds, device) else [name]
    if failed:
        raise SystemExit(f"A contender failed on: {', '.join(failed)}")


if __name__ == "__main__":
    main()
