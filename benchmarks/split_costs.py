"""What it costs to be right under grad_accum: the gradient check, and the whole-batch method's time and memory."""

import statistics
import time
from typing import Any

import torch
import workloads
from side_by_side import hardware, peak_megabytes, ratios, spread
from torch import Tensor, nn
from torch.nn import functional as F

from stretto import Trainer
from stretto.step.preparing import Preparer

STEPS = 1000


def check_share(title: str, work: workloads.Workload) -> None:
    """The check is timed inside the run, since two runs differ by far more than it takes."""
    spent, real = 0.0, Preparer._checked

    def timed(*arguments: object) -> object:
        nonlocal spent
        start = time.perf_counter()
        verdict = real(*arguments)
        spent += time.perf_counter() - start
        return verdict

    model, optimizer = work.fresh("cpu")
    arguments = {"loss": work.loss, "train_dataloader": work.data, "max_duration": f"{STEPS}ba", "grad_accum": 2}
    trainer = Trainer(model=model, optimizers=optimizer, device="cpu", progress=False, **arguments)
    Preparer._checked, start = timed, time.perf_counter()
    trainer.fit()
    Preparer._checked, whole = real, time.perf_counter() - start
    print(f"The gradient check, {title}: {spent / whole:.2%} of {STEPS} steps at grad_accum=2 ({whole:.1f} s)")


def info_nce(embeddings: Tensor, _: Tensor) -> Tensor:
    left, right = F.normalize(embeddings, dim=1).chunk(2, dim=1)
    return F.cross_entropy(20 * left @ right.T, torch.arange(len(left)))


def encoder_trainer(grad_accum: int, dropout: float = 0.1, **loss: Any) -> Trainer:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(1000, 128), encoder, nn.AdaptiveAvgPool2d((1, 128)), nn.Flatten())
    return Trainer(
        model=model,
        optimizers=torch.optim.AdamW(model.parameters()),
        train_dataloader=[(torch.randint(1000, (256, 64)), torch.randint(128, (256,)))],
        max_duration="2ba",
        grad_accum=grad_accum,
        device="cpu",
        progress=False,
        **loss,
    )


WHOLE_BATCH = {
    "loss=": {"loss": info_nce},
    "objective=": {"objective": lambda model, batch, state: info_nce(model(batch[0]), batch[1])},
}


def whole_batch_memory() -> None:
    """Of the first two steps, so that choosing the method and searching for the layers count too."""
    peaks = {name: peak_megabytes(encoder_trainer(8, **loss).fit, "cpu") for name, loss in WHOLE_BATCH.items()}
    unsplit = peak_megabytes(encoder_trainer(1, loss=info_nce).fit, "cpu")
    for name, peak in peaks.items():
        share = f"{peak / unsplit:.2f} of the unsplit {unsplit:.0f} MB"
        print(f"InfoNCE on 256 texts as {name} takes {peak:.0f} MB at grad_accum=8, {share}")


def whole_batch_time(dropout: float, rounds: int = 5) -> None:
    """CPU time, against cross-entropy on the same model. They take turns, a step each, after the first two steps.

    The extra time is a second forward pass. A CPU draws dropout so slowly that it doubles that pass, so both are shown.
    """
    losses = {"counted": {"loss": F.cross_entropy}, **WHOLE_BATCH}
    trainers = {name: encoder_trainer(8, dropout, **loss) for name, loss in losses.items()}
    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    for trainer in trainers.values():
        trainer.fit()
    for step in range(3, 3 + rounds):
        for name, trainer in trainers.items():
            trainer.state.max_duration = f"{step}ba"
            start = time.process_time()
            trainer.fit()
            seconds[name].append(time.process_time() - start)
    counted = seconds.pop("counted")
    for name, times in seconds.items():
        ratio = f"{spread(ratios(times, counted))} times a counted step's {statistics.median(counted):.2f} s"
        print(f"A whole-batch step as {name} takes {ratio}, at grad_accum=8 and dropout={dropout}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(hardware())
    whole_batch_memory()
    whole_batch_time(dropout=0.0)
    whole_batch_time(dropout=0.1)
    check_share("the MLP", workloads.mlp_ready())
    check_share("the demo's GPT", workloads.gpt_ready(workloads.fashion_data.FOLDER))
