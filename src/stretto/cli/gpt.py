"""The demo's character-level GPT, its optimizer and its data. The sizes are those of nanoGPT's CPU recipe."""

import math
from dataclasses import dataclass
from types import MappingProxyType
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

CONTEXT = 64
BATCH_SIZE = 12
_IGNORED = -100


@dataclass(frozen=True)
class Corpus:
    """A text as indices into its own sorted alphabet. The first 90% trains, and the rest validates."""

    alphabet: str
    train: Tensor
    validation: Tensor

    @classmethod
    def from_text(cls, text: str) -> Self:
        points, indices = np.unique(np.frombuffer(text.encode("utf-32-le"), dtype="<u4"), return_inverse=True)
        tokens, split = torch.from_numpy(indices).long(), len(text) * 9 // 10
        return cls("".join(map(chr, points)), tokens[:split], tokens[split:])

    def decode(self, tokens: Tensor) -> str:
        return "".join(self.alphabet[token] for token in tokens.tolist())


class RandomWindows(Dataset[tuple[Tensor, Tensor]]):
    """`(inputs, next tokens)` at random offsets. Window i starts in block i, so an epoch is one pass."""

    def __init__(self, tokens: Tensor, context: int = CONTEXT) -> None:
        self.tokens = tokens
        self.context = context

    def __len__(self) -> int:
        return max(0, len(self.tokens) // self.context - 1)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        # The Loader seeds torch's generator for each batch, so the offsets are reproducible.
        start = range(len(self))[index] * self.context + int(torch.randint(self.context, ()))
        window = self.tokens[start : start + self.context + 1]
        return window[:-1], window[1:]


def consecutive_windows(tokens: Tensor, context: int = CONTEXT) -> TensorDataset:
    """Windows that predict every token but the first exactly once. The last is padded with ignored targets."""
    padding = (0, -(len(tokens) - 1) % context)
    inputs, targets = F.pad(tokens[:-1], padding), F.pad(tokens[1:], padding, value=_IGNORED)
    return TensorDataset(inputs.view(-1, context), targets.view(-1, context))


class Block(nn.Module):
    """Causal self-attention and then an MLP, each normalised first and added to the residual stream."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.attention_in = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)

    def forward(self, stream: Tensor) -> Tensor:
        packed = self.attention_in(self.attention_norm(stream)).unflatten(-1, (3, self.heads, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4).unbind()  # Each is (batch, head, position, channel).
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        stream = stream + self.attention_out(attended.transpose(1, 2).flatten(2))
        return torch.add(stream, self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(stream)))))


class GPT(nn.Module):
    """A decoder with learned positions and tied embeddings, and with no biases or dropout."""

    # For `Mesh(tensor=...)`. Queries, keys and values share one matrix, so its shards are not whole heads.
    tp_plan = MappingProxyType(
        {
            "blocks.*.attention_in": "colwise_gather_output",
            "blocks.*.attention_out": "rowwise_split_input",
            "blocks.*.mlp_in": "colwise",
            "blocks.*.mlp_out": "rowwise",
        }
    )

    def __init__(
        self, vocabulary: int, context: int = CONTEXT, layers: int = 4, heads: int = 4, width: int = 128
    ) -> None:
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        layers = len(self.blocks)
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                # What writes to the residual stream starts smaller, so that its variance doesn't grow with depth.
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * layers) if name.endswith("_out.weight") else 0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits of shape (batch, position, vocabulary) for the token after each position."""
        stream = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return F.linear(self.norm(self.blocks(stream)), self.tokens.weight)

    @torch.no_grad()
    def generate(self, prompt: Tensor, length: int, seed: int = 0, temperature: float = 0.8) -> Tensor:
        """Sample `length` tokens that follow the one-dimensional `prompt`."""
        generator, tokens = torch.Generator().manual_seed(seed), prompt.cpu()
        for _ in range(length):
            logits = self(tokens[None, -self.context :].to(self.tokens.weight.device))[0, -1].float().cpu()
            tokens = torch.cat([tokens, torch.multinomial((logits / temperature).softmax(0), 1, generator=generator)])
        return tokens[len(prompt) :]


def next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean cross-entropy over the targets that are not padding."""
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=_IGNORED)


def make_optimizer(model: nn.Module) -> torch.optim.AdamW:
    """AdamW at the recipe's peak rate, with weight decay on the matrices alone."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99))
