"""The memory that a fit takes beyond the weights, with and without ChunkedLoss."""

import copy

import torch
import transformers
from side_by_side import hardware, peak_megabytes

from stretto import Trainer
from stretto.algorithms import ChunkedLoss

VOCABULARY, WIDTH, BATCH = 40_000, 128, (4, 512)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(model: torch.nn.Module, algorithms: list[ChunkedLoss]) -> float:
    """The peak of two steps, with the gradients and the optimizer's state."""
    ids = torch.randint(VOCABULARY, (2, *BATCH), generator=torch.Generator().manual_seed(0))
    trainer = Trainer(
        model=model,
        optimizers=torch.optim.AdamW(model.parameters()),
        train_dataloader=[{"input_ids": each, "labels": each} for each in ids],
        max_duration="1ep",
        algorithms=algorithms,
        speedups=False,
        device=DEVICE,
        progress=False,
    )
    return peak_megabytes(trainer.fit, DEVICE)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(hardware())
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes)
    )
    reference = copy.deepcopy(model)
    chunked, plain = train(model, [ChunkedLoss()]), train(reference, [])
    gap = max((a - b).abs().max().item() for a, b in zip(model.parameters(), reference.parameters(), strict=True))
    print(f"Peak of a fit: {chunked:.0f} MB with ChunkedLoss, {chunked / plain:.2f} of the plain {plain:.0f} MB")
    print(f"The weights differ by at most {gap:.1e}")
