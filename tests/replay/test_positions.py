"""A graph must tell packed documents from one whose position_ids skip ahead, as an eager step does."""

import copy

import pytest
import torch
from torch import nn

from stretto import DataError
from tests.replay.runs import COMPILING_DEVICES, replays, trained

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


def test_a_replay_gives_batches_of_both_kinds_their_own_losses(device):
    assert replays(assert_own_losses(device, replay=True))["the passes"] >= 4


@pytest.mark.usefixtures("no_generated_code")
@pytest.mark.parametrize("device", COMPILING_DEVICES, indirect=True)
def test_so_does_a_compiled_step(device):
    assert_own_losses(device, compile=True)


def assert_own_losses(device, **options):
    model = llama()
    data = [
        {"input_ids": ids, "labels": ids, "position_ids": positions}
        for ids, positions in zip(IDS, [SKIPPING, PACKED] * 4, strict=True)
    ]
    expected = [model(**batch, use_cache=batch["position_ids"] is SKIPPING).loss.item() for batch in data]
    trainer, lines = run(model, data, device, **options)
    assert [line["train/loss"] for line in lines] == pytest.approx(expected, rel=1e-4)
    return trainer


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


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("extra", "cause"),
    [({"use_cache": True}, "use_cache=True"), ({"attention_mask": torch.tensor([[1, 0, 1, 1, 1, 1]])}, "gaps")],
)
def test_a_packed_batch_that_comes_after_the_recording_is_checked(device, extra, cause):
    positions = [torch.arange(6)[None]] * 7 + [PACKED]
    data = [
        {"input_ids": ids, "labels": ids, "position_ids": own, **extra} for ids, own in zip(IDS, positions, strict=True)
    ]
    with pytest.raises((RuntimeError, DataError), match=f"position_ids start again.*{cause}"):
        run(llama(), data, device, replay=True)
