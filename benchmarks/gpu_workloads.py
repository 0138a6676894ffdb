"""The models that people train on a GPU, with random weights and data. `tiny` shrinks them for a CPU."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import workloads
from torch import Tensor, nn
from workloads import Workload

from stretto.cli import gpt


@dataclass(frozen=True)
class GpuWorkload(Workload):
    """Its `steps` are one timed turn. With no `loss`, batches are dicts and the model returns its own.

    Attributes:
        mixes: Whether it has MixUp, label smoothing and an average of the weights.
        best: The Trainer's options that are expected to be fastest.
    """

    bf16: bool = True
    grad_accum: int = 1
    mixes: bool = False
    best: dict[str, Any] = field(default_factory=lambda: {"compile": True, "replay": True})


def mlp(tiny: bool) -> GpuWorkload:
    data = [(torch.randn(64, 784), torch.randint(10, (64,))) for _ in range(8)]
    return GpuWorkload(workloads.mlp, data, 50, bf16=False)


def demo_gpt(tiny: bool, muon: bool = False) -> GpuWorkload:
    def with_muon(model: gpt.GPT) -> list[torch.optim.Optimizer]:
        hidden = {name: each for name, each in model.named_parameters() if "blocks" in name and each.dim() == 2}
        others = [each for name, each in model.named_parameters() if name not in hidden]
        return [torch.optim.Muon(list(hidden.values()), lr=3e-3), torch.optim.AdamW(others, lr=3e-4)]

    text = torch.randint(65, (8, 2 if tiny else gpt.BATCH_SIZE, gpt.CONTEXT + 1))
    data = [(rows[:, :-1].clone(), rows[:, 1:].clone()) for rows in text]
    sizes = {"layers": 2, "width": 16} if tiny else {}
    make_optimizer = with_muon if muon else gpt.make_optimizer
    return GpuWorkload(lambda: gpt.GPT(65, **sizes), data, 8, gpt.next_token_loss, make_optimizer, clip=1.0)


class ResNet(nn.Module):
    """transformers' ResNet-18 or -50, laid out channels-last, from images to logits."""

    def __init__(self, depth: int, tiny: bool) -> None:
        import transformers

        super().__init__()
        kind, depths, first = ("basic", [2] * 4, 64) if depth == 18 else ("bottleneck", [3, 4, 6, 3], 256)
        widths = [8, 16] if tiny else [first << stage for stage in range(4)]
        config = transformers.ResNetConfig(
            layer_type=kind, depths=depths[: len(widths)], hidden_sizes=widths, num_labels=100
        )
        self.network = transformers.ResNetForImageClassification(config).to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images).logits


def resnet(tiny: bool, depth: int, mixes: bool = False) -> GpuWorkload:
    def sgd(model: nn.Module) -> torch.optim.SGD:
        return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)

    count, side = (4, 16) if tiny else (256, 32) if depth == 18 else (128, 224)
    data = [(torch.randn(count, side, side, 3).permute(0, 3, 1, 2), torch.randint(100, (count,))) for _ in range(4)]
    return GpuWorkload(lambda: ResNet(depth, tiny), data, 10 if depth == 18 else 5, make_optimizer=sgd, mixes=mixes)


def lora(tiny: bool) -> GpuWorkload:
    """A Llama of SmolLM2-135M's shape in bf16, on batches padded to three lengths."""
    import peft
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=128 if tiny else 49152,
        hidden_size=36 if tiny else 576,
        intermediate_size=32 if tiny else 1536,
        num_hidden_layers=2 if tiny else 30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )

    def make_model() -> nn.Module:
        adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(transformers.LlamaForCausalLM(config).bfloat16(), adapters).train()

    def padded(length: int) -> dict[str, Tensor]:
        kept = torch.arange(length) < torch.randint(length // 4, length, (8, 1))
        kept[0] = True
        tokens = torch.randint(config.vocab_size, kept.shape)
        return {"input_ids": tokens, "attention_mask": kept.long(), "labels": tokens.where(kept, -100)}

    data = [padded(multiple * (4 if tiny else 64)) for multiple in (2, 3, 4, 4, 3, 4, 3, 4)]
    return replace(_language(make_model, data, 1), best={"compile": "blocks", "replay": True})


def gpt2(tiny: bool, grad_accum: int = 1) -> GpuWorkload:
    import transformers

    sizes = {"n_layer": 2, "n_embd": 24, "vocab_size": 128, "bos_token_id": 0, "eos_token_id": 0}
    sizes = sizes if tiny else {"vocab_size": 50304}
    config = transformers.GPT2Config(**sizes, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False)
    text = torch.randint(config.vocab_size, (4, 8 * grad_accum, 8 if tiny else 1024))
    data = [{"input_ids": rows, "labels": rows.clone()} for rows in text]
    work = _language(lambda: transformers.GPT2LMHeadModel(config), data, max(2, 5 // grad_accum))
    return replace(work, grad_accum=grad_accum)


def _language(make_model: Callable[[], nn.Module], data: list[dict[str, Tensor]], epochs: int) -> GpuWorkload:
    def adamw(model: nn.Module) -> torch.optim.AdamW:
        return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=3e-4)

    return GpuWorkload(make_model, data, epochs, loss=None, make_optimizer=adamw, clip=1.0)
