"""The time of a GRPO step with LoRA, from sampling to the update, beside TRL's GRPOTrainer.

    python benchmarks/grpo_step.py GSM8K_TRAIN_JSONL [--steps 1] [--prompts 1] [--tokens 32] [--only CONTENDER ...]

Each contender runs in a fresh process, in fp32 on one thread, and samples eight completions for each prompt. Every
step has the same questions, so that the contenders do the same work. The time is the
CPU time of the steps after the first, and the memory is the whole process's peak.
"""

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers
from fine_tuning_jobs import MODEL, RATE, adamw, lora_model, tokenizer
from side_by_side import hardware

from stretto import Callback, State, Trainer
from stretto.state import Logger
from stretto.text import GRPO, Rollouts

GENERATIONS = 8
Rows = list[dict[str, Any]]
Tick = Callable[[], None]


def digits(completions: list[Any], **_: Any) -> list[int]:
    return [sum(map(str.isdigit, reply[0]["content"])) for reply in completions]


def with_stretto(model: Any, rows: Rows, steps: int, tokens: int, tick: Tick) -> None:
    class Ticks(Callback):
        def after_step(self, state: State, logger: Logger) -> None:
            tick()

    options = {"batch_size": len(rows), "generations": GENERATIONS, "max_new_tokens": tokens}
    Trainer(
        model=model,
        objective=GRPO(),
        optimizers=adamw,
        train_dataloader=Rollouts(model, tokenizer(), rows, digits, **options),
        max_duration=f"{steps}ep",
        callbacks=Ticks(),
        progress=False,
    ).fit()


def with_trl(model: Any, rows: Rows, steps: int, tokens: int, tick: Tick, recomputes: bool = True) -> None:
    """Its defaults recompute activations."""
    import datasets
    import trl

    class Ticks(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    same_job = {"learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0, "bf16": False}
    same_job |= {"max_steps": steps, "per_device_train_batch_size": len(rows) * GENERATIONS}
    same_job |= {"num_generations": GENERATIONS, "max_completion_length": tokens}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.GRPOTrainer(
            model,
            digits,
            args=trl.GRPOConfig(folder, gradient_checkpointing=recomputes, **same_job, **quiet),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer(),
            callbacks=[Ticks()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


CONTENDERS: dict[str, Callable[[Any, Rows, int, int, Tick], None]] = {
    "stretto": with_stretto,
    "trl": with_trl,
    "trl-no-recomputing": partial(with_trl, recomputes=False),
}


def measure(contender: str, model_name: str, rows: Rows, steps: int, tokens: int) -> tuple[float, float]:
    """The seconds for a step, and the peak memory in megabytes."""
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    times: list[float] = []
    CONTENDERS[contender](lora_model(model_name), rows, steps + 1, tokens, lambda: times.append(time.process_time()))
    return (times[-1] - times[0]) / steps, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=["stretto", "trl"])
    parser.add_argument("--model", default=MODEL, help="one with the same tokenizer")
    parser.add_argument("--steps", type=int, default=1, help="timed steps")
    parser.add_argument("--prompts", type=int, default=1, help="in each step")
    parser.add_argument("--tokens", type=int, default=32, help="the most in a completion")
    options = parser.parse_args()
    lines = options.data.read_text("utf-8").splitlines()[: options.prompts]
    rows = [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines]
    torch.set_num_threads(1)
    print(hardware())
    for name in options.only:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            seconds, megabytes = pool.submit(measure, name, options.model, rows, options.steps, options.tokens).result()
        print(f"{name:19} step {seconds:5.1f} s  peak {megabytes:5.0f} MB", flush=True)


if __name__ == "__main__":
    main()
