"""Stretto's step beside the hand-written loop's and the other trainers', in fp32 on one thread. `make bench` runs it.

It ends with status 1 if the contenders' final losses disagree. A target that is missed is reported, and is no failure:
timings depend on the machine.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import contenders
import torch
import workloads
from contenders import Prepared
from side_by_side import hardware, peak_megabytes, race, ratios, spread
from workloads import Workload, fashion_data

from stretto.algorithms import ChannelsLast, OneDNNLinear

PLAIN, FUSED = "hand-written loop", "hand-written loop, fused=True"
LOSS_TOLERANCE = 0.1
"""Relative. Shuffled orders differ between libraries, and rounding differences grow over thousands of steps."""

# For each workload: Stretto's other settings, and the targets as (contender, what it is held against, ratio).
SUITE = {
    "mlp": (
        "784-128-10 MLP, ready batches",
        workloads.mlp_ready,
        {},
        [("Stretto", PLAIN, 0.80), ("Stretto", FUSED, 1.10)],
    ),
    "shuffled": (
        "784-128-10 MLP, shuffled DataLoader",
        workloads.mlp_shuffled,
        {"Stretto, compiled": {"compile": True}},
        [("Stretto", PLAIN, 0.60), ("Stretto, compiled", PLAIN, 0.60)],
    ),
    "cnn": (
        "CNN with BatchNorm",
        workloads.cnn_ready,
        {"Stretto, ChannelsLast": {"algorithms": [ChannelsLast()]}},
        [("Stretto, ChannelsLast", PLAIN, 0.80)],
    ),
    "gpt": (
        "The demo's GPT",
        workloads.gpt_ready,
        {
            "Stretto, compiled": {"compile": True},
            "Stretto, OneDNNLinear": {"algorithms": [OneDNNLinear()]},
        },
        [("Stretto", PLAIN, 1.00), ("Stretto, OneDNNLinear", PLAIN, 0.75)],
    ),
}


def compare(title: str, work: Workload, ways: Mapping[str, Callable[[Workload], Prepared]], rounds: int, device: str):
    """Print one workload's table. Returns each contender's seconds a step, and whether the final losses agree."""
    models = {}

    def enter(name: str, work: Workload = work) -> Callable[[], object]:
        models[name], fit = ways[name](work)
        return fit

    # Starting and ending a run are no part of a step, so each contender's time for a run of three steps is taken off.
    # Three, because Stretto audits a plug-in's first three calls.
    stub = replace(work, data=[next(iter(work.data))] * 3, epochs=1)
    fixed = race({name: partial(enter, name, stub) for name in ways}, rounds=3)
    seconds = {
        name: [(each - statistics.median(fixed[name])) / (work.steps - stub.steps) for each in times]
        for name, times in race({name: partial(enter, name) for name in ways}, rounds).items()
    }
    losses = {name: work.final_loss(model) for name, model in models.items()}
    print(f"\n{title}: {work.steps} steps, {rounds} rounds")
    print(f"{'':<34}{'us a step':>10}  {'ratio (quartiles)':<21}{'peak MB':>8}{'final loss':>12}")
    for name, times in seconds.items():
        step, ratio = statistics.median(times) * 1e6, spread(ratios(times, seconds[PLAIN]))
        memory = peak_megabytes(enter(name), device)
        print(f"{name:<34}{step:>10.0f}  {ratio:<21}{memory:>8.1f}{losses[name]:>12.4f}", flush=True)
    return seconds, all(abs(loss / losses[PLAIN] - 1) < LOSS_TOLERANCE for loss in losses.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"some of {', '.join(SUITE)}; by default all")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-peers", action="store_true", help="only Stretto and the hand-written loops")
    parser.add_argument("--data", type=Path, default=fashion_data.FOLDER, help="the folder of Fashion-MNIST's files")
    options = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    torch.set_num_threads(1)
    print(hardware(options.device))
    if missing := contenders.missing_peers():
        print(f"Not installed: {', '.join(missing)}")

    disagreeing = []
    for key in options.workloads or SUITE:
        title, make, variants, targets = SUITE[key]
        ways = {
            PLAIN: contenders.by_hand,
            FUSED: partial(contenders.by_hand, fused=True),
            "Stretto": contenders.stretto,
        }
        for name, arguments in variants.items():
            if options.device == "cpu" or "OneDNN" not in name:
                ways[name] = partial(contenders.stretto, **arguments)
        ways |= {} if options.no_peers else contenders.peers()
        work = make(options.data)
        with tempfile.TemporaryDirectory() as folder:
            field = {name: partial(way, device=options.device, folder=folder) for name, way in ways.items()}
            seconds, agree = compare(title, work, field, options.rounds, options.device)
        disagreeing += [] if agree else [title]
        for name, baseline, target in targets if options.device == "cpu" else ():
            ratio = statistics.median(ratios(seconds[name], seconds[baseline]))
            print(f"  {'met' if ratio <= target else 'MISSED'}: {name} / {baseline} = {ratio:.2f}, target {target:.2f}")
    if disagreeing:
        raise SystemExit(f"The final losses disagree: {'; '.join(disagreeing)}")


if __name__ == "__main__":
    main()
