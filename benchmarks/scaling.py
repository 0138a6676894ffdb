"""Whether a step's cost stays flat over a long run, and grows no faster than the number of tensors or plug-ins."""

import argparse
import statistics
import tempfile
import time
import timeit
from functools import partial

import contenders
import torch
from side_by_side import hardware, race, resident_megabytes
from torch import nn
from torch.nn import functional as F
from workloads import Workload

from stretto import Access, Callback, Event
from stretto.plugins.plan import Declaration, make_plan

WIDTH, WINDOW = 8, 200


def stack(tensors: int, steps: int) -> Workload:
    """Layers so small that nearly all of the time is overhead."""
    batch = torch.randn(8, WIDTH), torch.randint(WIDTH, (8,))
    layers = lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(tensors // 2)))  # noqa: E731
    return Workload(layers, [batch] * min(steps, 1000), epochs=max(steps // 1000, 1))


def passes_only(work: Workload):
    """Forward and backward, with no optimizer: what is left of a step when all overhead is taken away."""
    model, _ = work.fresh("cpu")

    def run() -> None:
        for inputs, targets in work.data:
            model.zero_grad()
            F.cross_entropy(model(inputs), targets).backward()

    return run


class Laps(Callback):
    """Times each window of steps, and beside it the same work by hand, which takes out the machine's own drift."""

    def __init__(self) -> None:
        self.ratios: list[float] = []
        self.memory: list[float] = []
        self._by_hand = passes_only(stack(4, WINDOW // 4))

    def fit_start(self, state, logger) -> None:
        self._started = time.perf_counter()

    def batch_end(self, state, logger) -> None:
        if state.step % WINDOW == 0:
            ended = time.perf_counter()
            self._by_hand()
            self.ratios.append((ended - self._started) / (time.perf_counter() - ended))
            self.memory.append(resident_megabytes())
            self._started = time.perf_counter()


def long_run(folder: str, steps: int) -> None:
    laps = Laps()
    contenders.stretto(stack(4, steps), "cpu", folder, callbacks=laps)[1]()
    early, span = len(laps.ratios) // 10, len(laps.ratios) // 20
    cost = statistics.median(laps.ratios[-span:]) / statistics.median(laps.ratios[early - span : early])
    growth = laps.memory[-1] - laps.memory[early - 1]
    print(f"\nFrom step {steps // 10:,} to step {steps:,}: cost of a step x {cost:.2f}, memory {growth:+.1f} MB")


def many_tensors(folder: str, rounds: int) -> None:
    print(f"\n{'tensors':>8}{'overhead, us a step':>22}{'us a tensor':>14}")
    for tensors in (100, 300, 1000):
        work = stack(tensors, 100)
        trainer = partial(contenders.stretto, work, "cpu", folder, run_dir=None)
        seconds = race({"bare": partial(passes_only, work), "Stretto": lambda t=trainer: t()[1]}, rounds)
        added = statistics.median(own - bare for bare, own in zip(*seconds.values(), strict=True)) / work.steps * 1e6
        print(f"{tensors:>8}{added:>22.0f}{added / tensors:>14.2f}")


def many_plugins(rounds: int) -> None:
    """Independent algorithms: each reads the weights, requires a fact and owns a hyperparameter."""

    def seconds(count: int) -> float:
        accesses = (Access({"parameters"}, {f"optimizer.option{n}"}, {"inputs:floats"}) for n in range(count))
        declared = [Declaration(f"Plugin{n}", {Event.AFTER_DATALOADER: access}) for n, access in enumerate(accesses)]
        return min(timeit.repeat(partial(make_plan, declared), timer=time.process_time, number=1, repeat=rounds))

    few, many = seconds(100), seconds(1000)
    print(f"\nPlanning 100 plug-ins: {few * 1000:.0f} ms of CPU time. Ten times as many: x {many / few:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Gradients fade through hundreds of layers, and denormal numbers are slow.
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        long_run(folder, options.steps)
        many_tensors(folder, options.rounds)
    many_plugins(options.rounds)


if __name__ == "__main__":
    main()
