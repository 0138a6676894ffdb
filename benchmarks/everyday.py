"""Whole short jobs on real models with default settings, as time over a plain loop's. Starting and saving count.

    python benchmarks/everyday.py DATA [JOB ...]

DATA holds banking77/train.csv. All is in fp32, on one thread. The job "layout" times the host's work for a batch.
"""

import argparse
import copy
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
from side_by_side import hardware, race, ratios, spread

from stretto import Trainer
from stretto.data.batch import Upload
from stretto.speedups.distinct_tokens import tree_of
from stretto.speedups.layout import TokenLayout

Batches = list[dict[str, torch.Tensor]]
STEPS = {"fit": 12, "evaluate": 36}


def minilm(data: Path, steps: int) -> tuple[Any, Batches]:
    """banking77's questions, 32 in a batch."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    rows = pd.read_csv(data / "banking77/train.csv").sample(32 * steps, random_state=torch.initial_seed())
    encode = partial(transformers.AutoTokenizer.from_pretrained(name), padding=True, return_tensors="pt")
    classes = torch.tensor(rows.category.astype("category").cat.codes.tolist()).split(32)
    batches = [{**encode(rows.text[32 * step :][:32].tolist()), "labels": classes[step]} for step in range(steps)]
    return transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=77), batches


def resnet(data: Path, steps: int) -> tuple[Any, Batches]:
    """ResNet-18, on 16 images of 112 pixels in a batch."""
    config = transformers.ResNetConfig(layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512])
    batches = [{"pixel_values": torch.randn(16, 3, 112, 112), "labels": torch.randint(2, (16,))} for _ in range(steps)]
    return transformers.ResNetForImageClassification(config), batches


def dense(data: Path, steps: int) -> tuple[Any, Batches]:
    """A small Llama on full rows that share nothing, so that there is nothing to leave out."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16_000, **sizes))
    return model, [{"input_ids": ids, "labels": ids} for ids in torch.randint(16_000, (steps, 8, 128))]


JOBS = {job.__name__: job for job in (minilm, resnet, dense)}


def by_hand(model: Any, batches: Batches, work: str) -> None:
    optimizer = torch.optim.AdamW(model.train(work == "fit").parameters(), lr=1e-5)
    for batch in batches:
        with torch.set_grad_enabled(work == "fit"):
            loss = model(**batch).loss
        if work == "fit":
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def with_stretto(model: Any, batches: Batches, work: str) -> None:
    if work == "evaluate":
        Trainer(model=model, progress=False).evaluate(batches)
        return
    with tempfile.TemporaryDirectory() as folder:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        options: dict[str, Any] = {"max_duration": "1ep", "run_dir": folder, "progress": False}
        Trainer(model=model, optimizers=optimizer, train_dataloader=batches, **options).fit()


def layout_milliseconds() -> float:
    """For 32 rows of up to 512 tokens, in groups of four that share a prompt."""
    ids = torch.randint(50_000, (32, 512))
    ids[:, :100] = ids[::4, :100].repeat_interleave(4, 0)
    tokens = {"input_ids": ids, "attention_mask": (torch.arange(512) < torch.randint(128, 513, (32, 1))).long()}
    model, upload = torch.nn.Identity(), Upload(torch.device("cpu"))

    def build() -> None:
        TokenLayout(tree_of(model, tokens, is_causal=True, may_wait=False), True, upload)

    return sorted(timeit.repeat(build, number=1, repeat=101))[50] * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*", default=[*JOBS, "layout"], help=", ".join([*JOBS, "layout"]))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(hardware())
    for job in options.jobs:
        if job == "layout":
            print(f"layout  {layout_milliseconds():.2f} ms")
            continue
        for work, steps in STEPS.items():
            model, batches = JOBS[job](options.data, steps)

            def ready(
                run: Callable[..., None], model: Any = model, batches: Batches = batches, work: str = work
            ) -> Any:
                return partial(run, copy.deepcopy(model), batches, work)

            seconds = race({run.__name__: partial(ready, run) for run in (by_hand, with_stretto)}, options.rounds)
            print(f"{job:7} {work:9} {spread(ratios(seconds['with_stretto'], seconds['by_hand']))}", flush=True)


if __name__ == "__main__":
    main()
