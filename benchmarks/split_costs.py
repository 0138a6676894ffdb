"""What it costs to be right under grad_accum: the gradient check's time, and the memory of `loss_over="batch"`."""

import time

import torch
import workloads
from side_by_side import hardware, peak_megabytes
from torch import Tensor, nn
from torch.nn import functional as F

from stretto import Trainer
from stretto.step.method import MethodChoice

STEPS = 1000


def check_share(title: str, work: workloads.Workload) -> None:
    """The check is timed inside the run, since two runs differ by far more than it takes."""
    spent, real = 0.0, MethodChoice.choose

    def timed(*arguments: object) -> None:
        nonlocal spent
        start = time.perf_counter()
        real(*arguments)
        spent += time.perf_counter() - start

    model, optimizer = work.fresh("cpu")
    arguments = {"loss": work.loss, "train_dataloader": work.data, "max_duration": f"{STEPS}ba", "grad_accum": 2}
    trainer = Trainer(model=model, optimizers=optimizer, device="cpu", progress=False, **arguments)
    MethodChoice.choose, start = timed, time.perf_counter()
    trainer.fit()
    MethodChoice.choose, whole = real, time.perf_counter() - start
    print(f"The gradient check, {title}: {spent / whole:.2%} of {STEPS} steps at grad_accum=2 ({whole:.1f} s)")


def info_nce(embeddings: Tensor, _: None) -> Tensor:
    left, right = F.normalize(embeddings, dim=1).chunk(2, dim=1)
    return F.cross_entropy(20 * left @ right.T, torch.arange(len(left)))


def contrastive_peak(grad_accum: int) -> float:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(1000, 128), encoder, nn.AdaptiveAvgPool2d((1, 128)), nn.Flatten())
    trainer = Trainer(
        model=model,
        loss=info_nce,
        loss_over="batch",
        optimizers=torch.optim.AdamW(model.parameters()),
        train_dataloader=[torch.randint(1000, (256, 64))] * 2,
        max_duration="1ep",
        grad_accum=grad_accum,
        device="cpu",
        progress=False,
    )
    return peak_megabytes(trainer.fit, "cpu")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(hardware())
    split, whole = contrastive_peak(8), contrastive_peak(1)
    print(f"InfoNCE on 256 texts: {split:.0f} MB at grad_accum=8, {split / whole:.2f} of the unsplit {whole:.0f} MB")
    check_share("the MLP", workloads.mlp_ready())
    check_share("the demo's GPT", workloads.gpt_ready(workloads.fashion_data.FOLDER))
