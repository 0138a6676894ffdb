"""Tries third-party optimizers and schedulers. Each must resume to a plain loop's bits, or be refused by step 1.

pip install timm torchao pytorch_optimizer schedulefree transformers
python scripts/sweep_optimizers.py [NAME_PART ...]
"""

import os
import sys
import tempfile
import warnings
from collections import Counter

os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # torchao compiles each update, which takes minutes on a CPU.

import pytorch_optimizer as po
import schedulefree
import timm.optim
import timm.scheduler
import torch
import torchao.optim
import transformers
from torch import nn
from torch.nn import functional as F

from stretto import CheckpointError, ComposableScheduler, ConfigError, Trainer

STOP, STEPS = 5, 14


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01, foreach=False, fused=False)


def named(library, names, **options):
    kinds = {f"{library.__name__}.{name}": getattr(library, name) for name in names.split()}
    return {name: lambda parameters, kind=kind: kind(parameters, **options) for name, kind in kinds.items()}


OPTIMIZERS = {
    **named(timm.optim, "AdaBelief Adafactor AdamP Adan Adopt Lamb Lars Lion MADGRAD Mars NAdamW SGDP", lr=0.01),
    **named(timm.optim.kron, "Kron", lr=0.01),
    **named(torchao.optim, "AdamW8bit AdamW4bit AdamWFp8", lr=0.01),
    **named(po, "Ranger SOAP Shampoo Prodigy DAdaptAdam AdEMAMix StableAdamW CAME SM3 SPAM AdaFactor", lr=0.01),
    **named(schedulefree, "AdamWScheduleFree SGDScheduleFree RAdamScheduleFree", lr=0.01),
    "timm.optim.Lookahead": lambda parameters: timm.optim.Lookahead(adam(parameters), k=3),
    "pytorch_optimizer.Lookahead": lambda parameters: po.Lookahead(adam(parameters), k=3),
    "pytorch_optimizer.OrthoGrad": lambda parameters: po.OrthoGrad(adam(parameters)),
    "pytorch_optimizer.TRAC": lambda parameters: po.TRAC(adam(parameters)),
    "pytorch_optimizer.Ranger21": lambda parameters: po.Ranger21(parameters, num_iterations=STEPS, lr=0.01),
    "pytorch_optimizer.GaLore": lambda parameters: po.GaLore(
        parameters, rank=2, update_proj_gap=3, scale=1.0, projection_type="std"
    ),
    "schedulefree.ScheduleFreeWrapper": lambda parameters: schedulefree.ScheduleFreeWrapper(
        torch.optim.SGD(parameters, 0.01)
    ),
    "transformers.Adafactor": transformers.Adafactor,
}
SCHEDULERS = {
    "timm.CosineLRScheduler": lambda o: timm.scheduler.CosineLRScheduler(o, STEPS, warmup_t=2, t_in_epochs=False),
    "timm.StepLRScheduler": lambda o: timm.scheduler.StepLRScheduler(o, 3, 0.5, noise_range_t=2),
    "timm.TanhLRScheduler": lambda o: timm.scheduler.TanhLRScheduler(o, STEPS),
    "timm.PolyLRScheduler": lambda o: timm.scheduler.PolyLRScheduler(o, STEPS),
    "transformers.cosine": lambda o: transformers.get_cosine_schedule_with_warmup(o, 2, STEPS),
    "transformers.wsd": lambda o: transformers.get_wsd_schedule(o, 2, 6, num_training_steps=STEPS),
    "pytorch_optimizer.CosineScheduler": lambda o: po.CosineScheduler(o, STEPS, 0.01, warmup_steps=2),
    "pytorch_optimizer.REXScheduler": lambda o: po.REXScheduler(o, STEPS, 0.01),
    "pytorch_optimizer.WarmupRestarts": lambda o: po.CosineAnnealingWarmupRestarts(o, 4, max_lr=0.01, warmup_steps=1),
}


def build(make_optimizer, make_scheduler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))  # torchao quantizes from 4,096 values on.
    data = [(torch.randn(8, 64), torch.randint(4, (8,))) for _ in range(STEPS)]
    optimizer = make_optimizer(list(model.parameters()))
    return model, data, optimizer, make_scheduler and make_scheduler(optimizer)


def plain_loop(*makers):
    model, data, optimizer, scheduler = build(*makers)
    getattr(optimizer, "train", lambda: None)()
    drew = False
    for count, (inputs, targets) in enumerate(data, 1):
        model.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        before = torch.get_rng_state()
        optimizer.step()
        drew |= not torch.equal(before, torch.get_rng_state())
        if hasattr(scheduler, "step_update"):
            scheduler.step(count)
            scheduler.step_update(count)
        elif scheduler:
            scheduler.step()
    return model, drew


def trainer(makers, steps, run_dir):
    model, data, optimizer, scheduler = build(*makers)
    return Trainer(
        model=model,
        loss=F.cross_entropy,
        optimizers=optimizer,
        schedulers=scheduler and ComposableScheduler(scheduler, "batch"),
        train_dataloader=data,
        max_duration=f"{steps}ba",
        run_dir=run_dir,
        device="cpu",
        progress=False,
    )


def verdict(*makers):
    (expected, drew), run = plain_loop(*makers), None
    with tempfile.TemporaryDirectory() as folder:
        try:
            for start, steps in ((0, STOP), (STOP, STEPS)):
                if (run := trainer(makers, steps, folder)).state.step != start:
                    return "FAILED", "it did not resume"
                run.fit()
        except (CheckpointError, ConfigError) as error:
            return "refused" if run is None or run.state.step <= 1 else "FAILED", str(error)[:110]
    if drew:  # The Trainer seeds the generators in its own way, so a plain loop's draws are others.
        (unbroken := trainer(makers, STEPS, None)).fit()
        expected = unbroken.state.model
    if not all(map(torch.equal, expected.parameters(), run.state.model.parameters())):
        return "FAILED", "other bits"
    return ("exact, by an unbroken run", "it draws from torch's generator") if drew else ("exact", "")


def main():
    warnings.simplefilter("ignore")
    jobs = {name: (make, None) for name, make in OPTIMIZERS.items()}
    jobs |= {name: (adam, make) for name, make in SCHEDULERS.items()}
    totals = Counter()
    for name, makers in jobs.items():
        if any(part in name for part in sys.argv[1:] or [""]):
            try:
                outcome, why = verdict(*makers)
            except Exception as error:
                outcome, why = "FAILED", repr(error)[:200]
            totals[outcome] += 1
            print(f"{name:38}{outcome}  {why}", flush=True)
    print(dict(totals))
    sys.exit(bool(totals["FAILED"]))


if __name__ == "__main__":
    main()
