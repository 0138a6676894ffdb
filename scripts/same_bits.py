"""Checks that this checkout trains to the same bits as an earlier revision: `python scripts/same_bits.py REVISION`."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROCESSES = {"mixup, ema and clipping": 1, "fp16 with grad_accum": 1, "sam": 1, "lora": 1, "ddp": 2, "fsdp": 2}


def arguments_of(job: str) -> dict:
    import torch
    from torch import nn

    from stretto import Loader, algorithms

    torch.manual_seed(0)
    if job == "lora":
        import peft
        import transformers

        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))
        rows = [{"input_ids": ids, "labels": ids.masked_fill(ids < 15, -100)} for ids in torch.randint(50, (42, 12))]
        model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM"))
        return {"model": model, "train_dataloader": Loader(rows, 8, shuffle=True), "grad_accum": 3}
    inputs, targets = torch.randn(97, 6), torch.randint(3, (97,))
    targets[::7] = -100
    return {
        "model": nn.Sequential(nn.Linear(6, 32), nn.LayerNorm(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 3)),
        "loss": nn.functional.cross_entropy,
        "train_dataloader": Loader(torch.utils.data.TensorDataset(inputs, targets), 16, shuffle=True),
        **{
            "mixup, ema and clipping": {
                "algorithms": [algorithms.MixUp(0.4), algorithms.EMA(0.9), algorithms.GradientClipping(0.5)]
            },
            "fp16 with grad_accum": {"precision": "fp16", "grad_accum": 3},
            "sam": {"algorithms": [algorithms.SAM(), algorithms.LabelSmoothing(0.1)], "grad_accum": 2},
            "ddp": {"parallel": "ddp", "grad_accum": 2, "algorithms": [algorithms.GradientClipping(0.5)]},
            "fsdp": {"parallel": "fsdp", "grad_accum": 2, "algorithms": [algorithms.GradientClipping(0.5)]},
        }[job],
    }


def train(jobs: list[str]) -> None:
    """Print a digest of each job's trained weights and its evaluation."""
    import torch

    from stretto import Trainer
    from stretto.schedules import Cosine

    for job in jobs:
        arguments = arguments_of(job)
        trainer = Trainer(
            optimizers=lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
            schedulers=Cosine(warmup="3ba"),
            max_duration="4ep",
            device="cpu",
            progress=False,
            **arguments,
        )
        trainer.fit()
        digest = hashlib.sha256(repr(trainer.evaluate(arguments["train_dataloader"])).encode())
        for tensor in trainer.snapshot().weights.values():
            digest.update(tensor.numpy().tobytes())
        if not trainer.state.rank:
            print(f"{job}={digest.hexdigest()[:16]}")


def digests(source: Path) -> dict[str, str]:
    lines = []
    for count in sorted(set(PROCESSES.values())):
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={count}", "--master-addr=127.0.0.1"] * (count > 1)
        jobs = [job for job, processes in PROCESSES.items() if processes == count]
        environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, *launcher, __file__, "--train", *jobs]
        lines += subprocess.check_output(command, env=environment, text=True).splitlines()
    return dict(line.split("=") for line in lines)


def compare(revision: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", revision, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        before, now = digests(Path(folder) / "src"), digests(ROOT / "src")
    for job in PROCESSES:
        print(f"{job:<26}{before[job]}  {now[job]}  {'same' if before[job] == now[job] else 'DIFFERENT'}")
    sys.exit(before != now)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    train(sys.argv[2:]) if sys.argv[1] == "--train" else compare(sys.argv[1])
