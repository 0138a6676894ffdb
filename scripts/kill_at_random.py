"""Kills training processes with SIGKILL at random moments, and checks that every run ends on the unbroken run's bits.

Each process resumes what the last one left. They are forked from this one, which has already imported torch.
With --rollbacks the data has mislabelled stretches, and some of the kills are aimed at the rollbacks that those cause.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
import warnings
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassF1Score

from stretto import BatchSpec, Checkpoints, Loader, Rollback, Trainer
from stretto.data import Combined
from stretto.schedules import Cosine


def augment(sample: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    inputs, target = sample
    return inputs + 0.1 * (torch.randn_like(inputs) + np.random.normal() + random.random()), target


Batch = dict[str, list[torch.Tensor]]


class Network(nn.Sequential):
    """Classifies the labelled points, and is kept from being too sure of the others."""

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        return {name: nn.Sequential.forward(self, part[0]) for name, part in batch.items()}

    def loss(self, outputs: dict[str, torch.Tensor], batch: Batch) -> torch.Tensor:
        return F.cross_entropy(outputs["labelled"], batch["labelled"][1]) + 0.001 * outputs["others"].square().mean()


class F1(MulticlassF1Score):
    def update(self, outputs: dict[str, torch.Tensor], targets: torch.Tensor) -> None:
        super().update(outputs["labelled"], targets)


def train_metrics() -> dict[str, object]:
    """A checkpoint holds sums for the first, the outputs themselves for the second, and the third's own state."""
    return {
        "accuracy": lambda outputs, targets: (outputs["labelled"].argmax(1) == targets).float().mean(),
        "median": lambda outputs, targets: outputs["labelled"].median(),
        "f1": F1(4),
    }


def make_trainer(run_dir: Path, rollbacks: bool, workers: int = 0) -> Trainer:
    torch.manual_seed(0)
    model = Network(nn.Linear(16, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 4))
    inputs = torch.randn(1600 if rollbacks else 200, 16)
    targets = inputs[:, :4].argmax(1)
    for batch in (40, 70, 94) if rollbacks else ():  # The last is passed over into the next epoch.
        targets[16 * batch : 16 * (batch + 6)] = inputs[16 * batch : 16 * (batch + 6), :4].argmin(1)
    data, others = TensorDataset(inputs, targets), TensorDataset(torch.randn(40, 16))
    labelled = Loader(data, 16, shuffle=not rollbacks, transform=augment, num_workers=workers)
    rollback = Rollback(back="4ba", skip="8ba", patience="3ba") if rollbacks else None
    return Trainer(
        model=model,
        batch_spec=BatchSpec(targets=lambda batch: batch["labelled"][1]),
        optimizers=torch.optim.AdamW(model.parameters(), lr=0.01),
        schedulers=Cosine(warmup="5ba"),
        train_dataloader=Combined({"labelled": labelled, "others": Loader(others, 8, shuffle=True)}),
        eval_dataloader=Combined({"labelled": Loader(TensorDataset(*data[:200]), 50), "others": Loader(others, 10)}),
        eval_interval="7ba",
        eval_limit="2ba",
        train_metrics=train_metrics(),
        max_duration="78ba",
        precision="fp16",
        run_dir=run_dir,
        checkpoints=Checkpoints(every="4ba", keep=1, keep_best=3, rollback=rollback),
        log_interval="3ba",
        device="cpu",
        progress=False,
    )


def train(run_dir: Path, rollbacks: bool, workers: int, rank: int, processes: int, store: str) -> None:
    # The workers of a killed process complain of it, so this is shown only if the run fails.
    os.dup2(os.open(f"{run_dir}.stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    tempfile.tempdir = str(run_dir.parent)  # Nor does a killed process remove its temporary files.
    warnings.filterwarnings("error", "The checkpoint .* is damaged")  # A kill may leave leftovers, but never damage.
    if processes > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(processes), GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", store=dist.FileStore(store, processes), rank=rank, world_size=processes)
    make_trainer(run_dir, rollbacks, workers).fit()


def is_killed(run_dir: Path, job: argparse.Namespace, workers: int, delay: float | None, aimed: bool = False) -> bool:
    """Train in new processes, and kill them if they are still there `delay` seconds after the start or a rollback."""
    store, earlier = f"{run_dir}.{time.monotonic_ns()}", len(rollbacks_begun(run_dir))
    processes = [
        multiprocessing.get_context("fork").Process(
            target=train, args=(run_dir, job.rollbacks, workers, rank, job.processes, store)
        )
        for rank in range(job.processes)
    ]
    for process in processes:
        process.start()
    while aimed and len(rollbacks_begun(run_dir)) == earlier and not wait([processes[0].sentinel], 0.001):
        pass
    processes[0].join(delay)
    statuses = [process.exitcode for process in processes]  # Once one is killed, another may fail of that.
    for process in processes:
        if statuses[0] != 0:
            process.kill()
    for process in processes:
        process.join()
    if any(statuses):
        raise SystemExit(f"{Path(f'{run_dir}.stderr').read_text()}\n{run_dir.name} failed with status {statuses}.")
    return statuses[0] is None


def outcome(run_dir: Path, rollbacks: bool) -> tuple[object, ...]:
    """The last weights, the log but for its seconds, the status, the checkpoints, and where the run went back."""
    weights = make_trainer(run_dir, rollbacks).state.model.state_dict()
    lines = [json.loads(line) | {"seconds": None} for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    facts = json.loads((run_dir / "run.json").read_text())
    bits = {name: tensor.numpy().tobytes() for name, tensor in weights.items()}
    kept = sorted(folder.name for folder in run_dir.glob("checkpoints/ba*"))
    return bits, lines, facts["status"], kept, [each["to"] for each in facts["rollbacks"]]


def rollbacks_begun(run_dir: Path) -> list[Path]:
    return list(run_dir.glob("rollbacks/*"))


def is_rolling_back(run_dir: Path) -> bool:
    begun = rollbacks_begun(run_dir)
    return bool(begun) and len(begun) > len(json.loads((run_dir / "run.json").read_text())["rollbacks"])


def unfinished(run_dir: Path) -> set[tuple[Path, int]]:
    return {(marker, marker.stat().st_mtime_ns) for marker in run_dir.glob("checkpoints/*/UNFINISHED")}


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # With a GPU in sight, autograd starts threads that no fork survives.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="how many processes to kill")
    parser.add_argument("--seed", type=int, default=0, help="fixes the delays and the numbers of workers")
    parser.add_argument("--rollbacks", action="store_true", help="train on data that makes the run roll back")
    parser.add_argument("--processes", type=int, default=1, help="how many train together")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    chance, counts = random.Random(arguments.seed), Counter[str]()

    with tempfile.TemporaryDirectory() as folder:
        make_trainer(
            Path(folder, "warm-up"), arguments.rollbacks
        ).fit()  # Whatever torch imports on first use, it imports once.
        start = time.perf_counter()
        is_killed(Path(folder, "unbroken"), arguments, workers=0, delay=None)
        seconds, expected = time.perf_counter() - start, outcome(Path(folder, "unbroken"), arguments.rollbacks)
        if arguments.rollbacks and not expected[-1]:
            raise SystemExit("The unbroken run never rolled back.")

        while counts["kills"] < arguments.kills:
            counts["runs"] += 1
            run_dir = Path(folder, f"run-{counts['runs']}")
            while True:
                delay = chance.uniform(0, seconds / 2) if counts["kills"] < arguments.kills else None
                if aimed := delay is not None and arguments.rollbacks and chance.random() < 0.4:
                    delay = chance.uniform(0, seconds / 40)
                before = unfinished(run_dir)
                if not is_killed(run_dir, arguments, chance.choice([0, 0, 2]), delay, aimed):
                    break
                counts.update(
                    kills=1, in_saves=bool(unfinished(run_dir) - before), in_rollbacks=is_rolling_back(run_dir)
                )
            if outcome(run_dir, arguments.rollbacks) != expected or unfinished(run_dir):
                raise SystemExit(f"Run {counts['runs']} did not end as the unbroken run did.")

    print(
        f"{counts['kills']} kills, {counts['in_saves']} of them while a checkpoint was being written or deleted. "
        f"All {counts['runs']} runs ended with the unbroken run's weights, log and best checkpoints."
    )
    if arguments.rollbacks:
        print(f"Each rolled back {len(expected[-1])} times, and {counts['in_rollbacks']} kills came during a rollback.")


if __name__ == "__main__":
    main()
