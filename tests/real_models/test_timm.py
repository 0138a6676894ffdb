import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from stretto.algorithms import EMA, BlurPool, ChannelsLast, MixUp, StochasticDepth
from stretto.schedules import Cosine
from tests.real_models.journey import all_ways, eager_ways, stop_resume_and_export

timm = pytest.importorskip("timm", reason="needs timm, and a torchvision built for this torch")
optim, losses = pytest.importorskip("timm.optim"), pytest.importorskip("timm.loss")
pytestmark = pytest.mark.filterwarnings("error", "ignore:.*BatchNorm", "ignore::DeprecationWarning")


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
