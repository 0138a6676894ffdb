"""A graph must tell packed documents from one whose position_ids skip ahead, as an eager step does."""

import copy

import pytest
import torch
from torch import nn

from tests.replay.runs import replays, trained

transformers = pytest.importorskip("transformers")

SKIPPING, PACKED = torch.tensor([[0, 1, 2, 10, 11, 12]]), torch.tensor([[0, 1, 2, 0, 1, 2]])
IDS = torch.randint(40, (8, 1, 6), generator=torch.Generator().manual_seed(0))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, initializer_range=0.5, **sizes))


def run(model, data, device, **options):
    job = {"model": copy.deepcopy(model), "loss": None, "train_dataloader": data, "log_interval": "1ba"}
    job["optimizers"] = lambda model: torch.optim.SGD(model.parameters(), lr=0)
    return trained(lambda: job, device, **options)


@pytest.mark.parametrize("option", ["replay", "compile"])
def test_batches_of_both_kinds_have_their_own_losses(option, device, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda code, **_: torch._dynamo.optimize("eager")(code))
    monkeypatch.setattr("stretto.step.dynamo.check_compiler", lambda device: None)
    model = llama()
    data = [
        {"input_ids": ids, "labels": ids, "position_ids": positions}
        for ids, positions in zip(IDS, [SKIPPING, PACKED] * 4, strict=True)
    ]
    expected = [model(**batch, use_cache=batch["position_ids"] is SKIPPING).loss.item() for batch in data]
    trainer, lines = run(model, data, device, **{option: True})
    assert [line["train/loss"] for line in lines] == pytest.approx(expected, rel=1e-4)
    assert option == "compile" or replays(trainer)["the passes"] >= 4


@pytest.mark.parametrize("device", ["cpu"], indirect=True)  # On a GPU the failed assertion ends the process.
def test_positions_that_the_host_has_not_seen_are_not_cut_silently(device):
    class Stretching(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = llama()

        def forward(self, input_ids, labels):
            return self.inner(input_ids=input_ids, labels=labels, position_ids=3 * torch.arange(6)[None])

    with pytest.raises(RuntimeError, match=r"position_ids skip ahead.*attention_mask of ones"):
        run(Stretching(), [{"input_ids": ids, "labels": ids} for ids in IDS], device, replay=True)
