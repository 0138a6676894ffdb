"""Whether a step's cost stays flat over a long run, and grows no faster than its tensors, plug-ins or saves."""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import threading
import time
import timeit
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import contenders
import torch
from side_by_side import hardware, race, resident_megabytes
from torch import nn
from torch.nn import functional as F
from workloads import Workload

from stretto import Access, Callback, Checkpoints, Event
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


def growth(unit: str, sizes: tuple[int, int], prepare, counts: Counter) -> None:
    """Print what a fit of each size adds to `counts`, and its CPU time on all threads."""
    rows = []
    for size in (sizes[0] // 5, *sizes):  # The first only warms up.
        fit = prepare(size)
        counts.clear()
        started = time.process_time()
        fit()
        rows.append({"ms of CPU time": round((time.process_time() - started) * 1000), **counts})
    print(f"\nFrom {sizes[0]:,} to {sizes[1]:,} {unit}")
    for name, few in rows[1].items():
        print(f"{name:>26}{few:>12,}{rows[2][name]:>12,}   x {rows[2][name] / few:.1f}")


def many_checkpoints(folder: str) -> None:
    """Every one is kept, and has a score that pruning has to weigh."""
    counts, names = Counter(), {"open": "files opened", "os.listdir": "folders listed"}

    def count(event: str, arguments: tuple) -> None:
        if event in names and str(arguments[0]).startswith(folder):
            counts[names[event]] += 1

    def prepare(steps: int):
        work, policy = stack(4, steps), Checkpoints(every="1ba", keep=1000, best="eval/loss")
        options = {"checkpoints": policy, "eval_dataloader": work.data[:1], "eval_interval": "1ba"}
        return contenders.stretto(work, "cpu", folder, **options)[1]

    sys.addaudithook(count)
    growth("checkpoints", (60, 600), prepare, counts)


@contextmanager
def s3_on_loopback(counts: Counter) -> Iterator[None]:
    """moto's server, with none of this machine's AWS settings in reach. It counts what it is sent."""
    import fsspec
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    moto = DomainDispatcherApplication(create_backend_app)

    def counting(request, respond):
        counts.update({"requests": 1, "bytes uploaded": int(request.get("CONTENT_LENGTH") or 0)})
        return moto(request, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, counting, threaded=True)
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull))
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1")
    fsspec.config.conf["s3"] = {"endpoint_url": f"http://127.0.0.1:{server.port}", "key": "dummy", "secret": "dummy"}
    threading.Thread(target=server.serve_forever).start()
    try:
        fsspec.filesystem("s3").mkdir("bucket")
        yield
    finally:
        server.shutdown()


def long_run_on_s3(folder: str) -> None:
    """A line at each step and a save at each hundredth. The CPU time includes the server's."""

    def prepare(steps: int):
        options = {"run_dir": f"s3://bucket/{steps}", "checkpoints": Checkpoints(every="100ba", keep=1)}
        return contenders.stretto(stack(4, steps), "cpu", folder, log_interval="1ba", **options)[1]

    with s3_on_loopback(counts := Counter()):
        growth("steps on S3", (500, 5000), prepare, counts)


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
        long_run_on_s3(folder)
        many_checkpoints(folder)  # Its hook can't be removed, so nothing that opens files comes after.
    many_plugins(options.rounds)


if __name__ == "__main__":
    main()
