"""The memory of each process while a Llama of 402 M parameters is filled from the meta device, and in its first step.

A peak is the most that was ever resident (VmHWM), mapped files included, less what the process held after its imports.
It needs Linux, transformers, about 8 GB of memory and 2 GB of temporary files.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.fsdp  # The libraries belong to the baseline.
from fsdp_memory import megabytes
from side_by_side import hardware
from transformers import LlamaConfig, LlamaForCausalLM

from stretto import Checkpoints, Trainer

VOCABULARY, ROWS, TOKENS = 32000, 4, 8
COLUMNS = ("weights", "grad_accum", "model", "libraries", "before a step", "of the model", "after one")


def llama(layers: int) -> LlamaForCausalLM:
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": layers}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, use_cache=False, **sizes))


def measure(options: argparse.Namespace) -> None:
    baseline = megabytes("cpu")[0]
    tokens = torch.randint(VOCABULARY, (ROWS, TOKENS), generator=torch.Generator().manual_seed(int(os.environ["RANK"])))
    with torch.device("meta"):
        model = llama(options.layers)
    trainer = Trainer(
        model=model,
        optimizers=torch.optim.SGD(model.parameters(), lr=1e-3),  # With no moments, the gradients weigh most.
        train_dataloader=[{"input_ids": tokens, "labels": tokens}],
        max_duration="1ba",
        grad_accum=options.measure,
        checkpoints=options.folder and Checkpoints(weights_from=options.folder),
        device="cpu",
        parallel="fsdp",
        progress=False,
    )
    before = megabytes("cpu")[1] - baseline
    trainer.fit()
    figures: list[object] = [None] * dist.get_world_size()
    dist.all_gather_object(figures, (baseline, before, megabytes("cpu")[1] - baseline))
    if dist.get_rank() == 0:
        size = sum(each.numel() * each.element_size() for each in model.parameters()) / 1e6
        baseline, before, after = map(max, zip(*figures, strict=True))
        source = "a folder" if options.folder else "drawn"
        show(source, options.measure, round(size), round(baseline), round(before), f"{before / size:.1%}", round(after))


def show(*cells: object) -> None:
    print("".join(f"{cell:>15}" for cell in cells), flush=True)


def launch(processes: int, *arguments: str) -> None:
    """Each measurement has new processes, since a peak is for life."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    # Otherwise glibc keeps freed blocks of up to 32 MB for reuse, and they would count as held.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *meeting]
    subprocess.run([*torchrun, *sys.argv, *arguments], env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--measure", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options)
        return
    torch.set_num_threads(1)
    print(f"{hardware()}\nPeak MB in the one of {options.processes} processes that holds most")
    with tempfile.TemporaryDirectory() as folder:
        llama(options.layers).save_pretrained(folder, max_shard_size="500MB")
        show(*COLUMNS)
        launch(options.processes, "--measure=1", f"--folder={folder}")
    launch(options.processes, "--measure=4")


if __name__ == "__main__":
    main()
