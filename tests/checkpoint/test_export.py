import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from stretto import CheckpointError, Checkpoints, Trainer
from stretto.storage import Place
from tests.checkpoint.runs import flip, folder, make_run, saved_steps, unbroken
from tests.support import Halved, assert_same_bits, batches, make_trainer, metrics_lines, mlp, weights


def awkward(seed, tied=True):
    """Channels-last, with two layers that may share a weight."""
    torch.manual_seed(seed)
    convolution = [nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 2, 3, padding=1), nn.Flatten()]
    model = nn.Sequential(*convolution, nn.Linear(6, 6), nn.Linear(6, 6)).to(memory_format=torch.channels_last)
    if tied:
        model[4].weight = model[3].weight
    return model


@pytest.mark.parametrize(("path", "file"), [("a/b.safetensors", "a/b.safetensors"), ("a", "a/model.safetensors")])
def test_an_export_loads_strictly_and_can_be_started_from(tmp_path, path, file):
    trainer = make_trainer(awkward(0))
    trainer.fit()
    trainer.export(tmp_path / path)
    assert os.listdir(tmp_path / "a") == [os.path.basename(file)]
    loaded, started = awkward(1), awkward(2)
    loaded.load_state_dict(load_file(tmp_path / file), strict=True)
    make_trainer(started, run_dir=tmp_path / "run", checkpoints=Checkpoints(weights_from=tmp_path / path))
    for model in (loaded, started):
        assert_same_bits(model, trainer.state.model)


@pytest.mark.parametrize("tied", [True, False])
def test_a_checkpoint_keeps_ties_and_layouts(tmp_path, tied):
    make_trainer(first := awkward(0, tied), run_dir=tmp_path).fit()
    make_trainer(second := awkward(1, tied), run_dir=tmp_path)
    assert_same_bits(second, first)
    assert (second[4].weight is second[3].weight) == tied
    assert second[1].weight.is_contiguous(memory_format=torch.channels_last)
    assert ("4.weight" in load_file(folder(tmp_path, 4) / "weights-00000.safetensors")) != tied


def test_the_evaluation_weights_are_exported_and_training_keeps_its_own(tmp_path):
    trainer = make_trainer(algorithms=[Halved()])
    trainer.fit()
    raw = weights(trainer.state.model)
    trainer.export(tmp_path / "a.safetensors")
    assert_same_bits(load_file(tmp_path / "a.safetensors"), {name: tensor / 2 for name, tensor in raw.items()})
    assert_same_bits(trainer.state.model, raw)


def test_the_best_checkpoint_gives_the_loss_that_was_logged_for_it(tmp_path):
    data, policy = batches(2, seed=1), Checkpoints(keep=1, best="eval/loss", mode="max")
    arguments = {"eval_dataloader": data, "eval_interval": "1ba", "algorithms": [Halved()]}
    make_trainer(run_dir=tmp_path, checkpoints=policy, **arguments).fit()
    best = max(metrics_lines(tmp_path), key=lambda line: line["eval/loss"])
    assert saved_steps(tmp_path) == [best["batch"], 4]
    policy = Checkpoints(weights_from=folder(tmp_path, best["batch"]))
    make_trainer(mlp(1), run_dir=tmp_path / "other", checkpoints=policy).export(tmp_path / "best")
    model = mlp(2)
    model.load_state_dict(load_file(tmp_path / "best" / "model.safetensors"))
    assert make_trainer(model).evaluate(data)["eval/loss"] == best["eval/loss"]


@pytest.mark.parametrize("position", [3, 20, -3], ids=["in the length", "in the header", "in the data"])
def test_a_corrupted_write_is_caught_and_the_earlier_export_stays(tmp_path, monkeypatch, position):
    trainer, create = make_run(None), Place.create
    trainer.fit()
    trainer.export(tmp_path / "a.safetensors")
    monkeypatch.setattr(Place, "create", lambda place, chunks: create(place, [flip(b"".join(chunks), position)]))
    with pytest.raises(CheckpointError, match="damaged|read back"):
        make_run(None).export(tmp_path / "a.safetensors")
    assert os.listdir(tmp_path) == ["a.safetensors"]
    assert_same_bits(load_file(tmp_path / "a.safetensors"), unbroken())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_from_pretrained_loads_a_hugging_face_export(tmp_path, dtype):
    from transformers import GPT2Config, GPT2LMHeadModel

    model, other = (GPT2LMHeadModel(GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2)).to(dtype) for _ in "ab")
    Trainer(model=model, device="cpu").export(tmp_path / "out")
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path / "out", dtype="auto")
    assert_same_bits(loaded, model)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    Trainer(model=other, device="cpu", run_dir=tmp_path, checkpoints=Checkpoints(weights_from=tmp_path / "out"))
    assert_same_bits(other, model)
