import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

from stretto.algorithms import EMA, BlurPool, ChannelsLast, MixUp, StochasticDepth
from stretto.cli.export import export
from stretto.schedules import Cosine
from tests.real_models.journey import all_ways, eager_ways, stop_resume_and_export
from tests.support import assert_same_bits, make_trainer

timm = pytest.importorskip("timm", reason="needs timm, and a torchvision built for this torch")
optim, losses = pytest.importorskip("timm.optim"), pytest.importorskip("timm.loss")
pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")


def resnet():
    model = timm.create_model("resnet18", num_classes=5, channels=(8, 8, 16, 16), layers=(1, 1, 1, 1))
    data = TensorDataset(torch.randn(48, 3, 32, 32), torch.randint(5, (48,)))
    return {
        "model": model,
        "optimizers": torch.optim.SGD(optim.param_groups_weight_decay(model, 1e-4), lr=0.05, momentum=0.9),
        "schedulers": Cosine(warmup="2ba"),
        "train_dataloader": DataLoader(data, batch_size=12, shuffle=True),
        "eval_dataloader": DataLoader(data, batch_size=24),
    }


@eager_ways
def test_a_resnet(tmp_path, way):
    stop_resume_and_export(resnet, tmp_path, **way)


@all_ways
def test_a_resnet_with_a_recipe(tmp_path, way):
    def script():
        return resnet() | {"algorithms": [ChannelsLast(), BlurPool(), StochasticDepth(), MixUp(0.2), EMA(0.9)]}

    stop_resume_and_export(script, tmp_path, **way)


def test_timms_own_loss_and_optimizer(tmp_path):
    def script():
        arguments = resnet()
        optimizer = optim.create_optimizer_v2(arguments["model"], "lamb", lr=0.01, weight_decay=0.01)
        loss = losses.LabelSmoothingCrossEntropy()
        return arguments | {"optimizers": optimizer, "loss": loss, "algorithms": [MixUp(0.2)]}

    stop_resume_and_export(script, tmp_path)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def exported_both_ways(folder, **arguments):
    trainer = make_trainer(**resnet(), run_dir=folder / "run", **arguments)
    trainer.fit()
    trainer.export(folder / "script")
    export(str(folder / "run"), str(folder / "command"))
    assert contents(folder / "script") == contents(folder / "command")
    return trainer


def test_timm_loads_an_export_of_the_average(tmp_path):
    trainer = exported_both_ways(tmp_path, algorithms=EMA(0.5))
    loaded = timm.create_model(f"local-dir:{tmp_path}/command", pretrained=True).eval()
    images = torch.randn(2, 3, 32, 32)
    batches = [(images, torch.zeros(2, dtype=torch.long))]
    torch.testing.assert_close(loaded(images), trainer.predict(batches)[0])
    assert not torch.allclose(loaded(images), trainer.predict(batches, weights="raw")[0])


def test_a_model_whose_layers_were_changed_gets_no_config_that_would_build_another(tmp_path):
    trainer = exported_both_ways(tmp_path, algorithms=BlurPool())
    assert [path.name for path in (tmp_path / "command").iterdir()] == ["model.safetensors"]
    assert_same_bits(load_file(tmp_path / "command" / "model.safetensors"), trainer.state.model)
