"""What `from_pretrained` decides for a model: its mode and its types."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from stretto import Checkpoints
from tests.hugging_face.tiny import build, sgd, trainer_for
from tests.support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.fixture
def loaded(tmp_path):
    (model := build("causal", dropout=0.3)).save_pretrained(tmp_path)
    return type(model).from_pretrained(tmp_path)


class Wrapper(nn.Module):
    def __init__(self, inner, scaled=False, teacher=None):
        super().__init__()
        self.inner, self.teacher = inner, teacher
        self.scale = nn.Parameter(torch.ones(()), requires_grad=scaled)

    def forward(self, **batch):
        outputs = self.inner(**batch)
        apart = 0 if self.teacher is None else (outputs.logits - self.teacher(**batch).logits.detach()).square().mean()
        return {"loss": outputs.loss * self.scale + apart}


def fit(model):
    trainer_for(model, "causal", optimizers=sgd, eval_dataloader=None).fit()
    return model


@pytest.mark.parametrize("wrap", [Wrapper, lambda model: peft.get_peft_model(model, peft.LoraConfig(r=2))])
def test_a_loaded_model_that_holds_all_that_is_trained_gets_its_dropout(wrap, loaded):
    model = wrap(loaded)
    by_hand = copy.deepcopy(model).train()
    assert_same_bits(fit(model), fit(by_hand))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_teacher_stays_in_eval_mode(frozen, loaded):
    fit(Wrapper(build("causal", seed=1), teacher=loaded.requires_grad_(not frozen)))
    assert not any(module.training for module in loaded.modules())


def test_a_backbone_that_learns_beside_other_parameters_gets_its_dropout(loaded):
    model = Wrapper(loaded, scaled=True)
    by_hand = copy.deepcopy(model).train()
    assert_same_bits(fit(model), fit(by_hand))
    loaded.transformer.drop.eval()
    fit(model)
    assert not loaded.transformer.drop.training


@pytest.mark.parametrize("task", ["causal", "renamed"])
def test_a_model_of_mixed_types_is_exported_and_read_back_to_the_bit(task, tmp_path):
    def mixed(seed):
        model = build(task, seed).bfloat16()
        norm = next(module for name, module in model.named_modules() if name.endswith(("ln_f", ".norm")))
        nn.init.normal_(norm.float().weight)
        return model

    trainer_for(model := mixed(0), task, precision="bf16-true").export(tmp_path)
    assert {each.dtype for each in load_file(tmp_path / "model.safetensors").values()} == {
        torch.bfloat16,
        torch.float32,
    }
    trainer_for(other := mixed(1), task, precision="bf16-true", checkpoints=Checkpoints(weights_from=tmp_path))
    assert_same_bits(other, model)
