"""Time and memory of LoRA fine-tuning with default settings, beside a plain loop and TRL.

    python benchmarks/fine_tuning.py DATA [JOB ...] [--rounds 3] [--only stretto]

DATA holds gsm8k/ (train.jsonl, preferences.jsonl), instructions/tasks.jsonl and banking77/. In each round every
contender trains on the same new batches, in a fresh process, in fp32 on one thread. The time is the CPU time of the
steps after the first, and the memory is the whole process's peak. The last column is the largest difference from the
plain loop's losses, which shows that all did the same job.
"""

import argparse
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from fine_tuning_jobs import JOBS, MODEL, RATE, Sample, adamw, batch_of, dpo_loss, draw_steps, lora_model, tokenizer
from side_by_side import hardware

from stretto import Callback, State, Trainer
from stretto.state import Logger

Steps = list[list[Sample]]
OnLoss = Callable[[float], None]


def plain_loop(model: Any, steps: Steps, on_loss: OnLoss) -> None:
    optimizer = adamw(model)
    for batch in list(map(batch_of, steps)):
        loss = dpo_loss(model, batch) if "chosen" in steps[0][0] else model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        on_loss(loss.item())


def with_stretto(model: Any, steps: Steps, on_loss: OnLoss) -> None:
    class Losses(Callback):
        def after_step(self, state: State, logger: Logger) -> None:
            on_loss(float(state.loss))

    Trainer(
        model=model,
        objective=dpo_loss if "chosen" in steps[0][0] else None,
        optimizers=adamw,
        train_dataloader=list(map(batch_of, steps)),
        max_duration="1ep",
        callbacks=Losses(),
        progress=False,
    ).fit()


def with_trl(model: Any, steps: Steps, on_loss: OnLoss, row_by_row: bool = False) -> None:
    """Its defaults recompute activations. It is fastest on a CPU with no padding at all: one sample in each pass."""
    import datasets
    import trl

    class Losses(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                on_loss(float(logs["loss"]))

    datasets.disable_progress_bars()
    kind, config = (trl.DPOTrainer, trl.DPOConfig) if "chosen" in steps[0][0] else (trl.SFTTrainer, trl.SFTConfig)
    size = len(steps[0])
    same_job = {"learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0, "bf16": False}
    same_job |= {"num_train_epochs": 1, "train_sampling_strategy": "sequential", "per_device_train_batch_size": size}
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    best = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": size, "gradient_checkpointing": False}
    with tempfile.TemporaryDirectory() as folder:
        trainer = kind(
            model,
            args=config(folder, **(same_job | quiet | (best if row_by_row else {}))),
            train_dataset=datasets.Dataset.from_list([sample for step in steps for sample in step]),
            processing_class=tokenizer(),
            callbacks=[Losses()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


CONTENDERS: dict[str, Callable[[Any, Steps, OnLoss], None]] = {
    "plain": plain_loop,
    "stretto": with_stretto,
    "trl": with_trl,
    "trl-row-by-row": partial(with_trl, row_by_row=True),
}


class Measured(NamedTuple):
    seconds: float
    first_seconds: float
    megabytes: float
    losses: list[float]


def measure(contender: str, model_name: str, steps: Steps) -> Measured:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, seen, start = lora_model(model_name), list[tuple[float, float]](), time.process_time()
    CONTENDERS[contender](model, steps, lambda loss: seen.append((time.process_time(), loss)))
    times, losses = zip(*seen, strict=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return Measured((times[-1] - times[0]) / (len(steps) - 1), times[0] - start, peak, list(losses))


def summary(own: list[Measured], plain: list[Measured]) -> str:
    def ratio(field: str) -> str:
        ratios = [getattr(one, field) / getattr(base, field) for one, base in zip(own, plain, strict=True)]
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    pairs = [pair for one, base in zip(own, plain, strict=True) for pair in zip(one.losses, base.losses, strict=True)]
    seconds, megabytes = (statistics.median(getattr(one, name) for one in own) for name in ("seconds", "megabytes"))
    return (
        f"step {seconds:5.1f} s, {ratio('seconds')}  first step {ratio('first_seconds')}  "
        f"peak {megabytes:5.0f} MB, {ratio('megabytes')}  {max(abs(one - base) for one, base in pairs):.0e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="beside the plain loop")
    parser.add_argument("--model", default=MODEL, help="one with the same tokenizer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each round")
    parser.add_argument("--seed", type=int, default=0, help="of the first round's batches")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(hardware())
    for job in options.jobs:
        results: dict[str, list[Measured]] = {name: [] for name in ("plain", *options.only)}
        for seed in range(options.seed, options.seed + options.rounds):
            steps = draw_steps(job, options.data, options.steps + 1, seed)
            for name, own in results.items():
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    own.append(pool.submit(measure, name, options.model, steps).result())
        for name, own in results.items():
            print(f"{job:13} {name:15} {summary(own, results['plain'])}", flush=True)


if __name__ == "__main__":
    main()
