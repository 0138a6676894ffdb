import warnings

import pytest
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from stretto import Loader
from tests.support import make_trainer, mlp, samples

DATA = TensorDataset(*samples())


def with_tanh():
    (model := mlp())[1] = nn.Tanh()
    return model


@pytest.mark.parametrize(
    ("before", "after", "line"),
    [
        ({}, {"loss": F.multi_margin_loss}, "loss: was cross_entropy, is now multi_margin_loss"),
        ({"loss": nn.CrossEntropyLoss()}, {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}, "label_smoothing: was 0"),
        ({}, {"loss": lambda o, t: F.nll_loss(o, t)}, "loss: was cross_entropy, is now <lambda>"),
        ({"train_dataloader": Loader(DATA, 8, True)}, {"train_dataloader": Loader(DATA, 8)}, "shuffle: was True"),
        ({"train_dataloader": DataLoader(DATA, 8)}, {"train_dataloader": DataLoader(DATA, 8, True)}, "shuffle: was F"),
        ({}, {"model": with_tanh()}, "model.1.class: was ReLU, is now Tanh"),
        ({"model": mlp(dropout=0.1)}, {"model": mlp(dropout=0.5)}, "model.2.p: was 0.1, is now 0.5"),
    ],
)
def test_a_resume_warns_of_the_change_until_it_has_been_saved(tmp_path, before, after, line):
    make_trainer(run_dir=tmp_path, max_duration="2ba", **before).fit()
    with pytest.warns(RuntimeWarning, match=line):
        resumed = make_trainer(run_dir=tmp_path, **after)
    assert (resumed.state.step, resumed.fit().batch) == (2, 4)
    with warnings.catch_warnings(action="error"):
        make_trainer(run_dir=tmp_path, **after)


def test_a_resume_warns_of_another_config_or_adapter(tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

    def make(eps=1e-6, alpha=8, **more):
        sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        base = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=1, rms_norm_eps=eps, **sizes, **more)
        )
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["q_proj", "v_proj"]))
        tokens = DATA.tensors[1].view(4, 8)
        return make_trainer(
            model, loss=None, train_dataloader=[{"input_ids": tokens, "labels": tokens}], run_dir=tmp_path
        )

    make().fit()
    with warnings.catch_warnings(action="error"):
        make(use_cache=False, name_or_path="elsewhere")
    with pytest.warns(RuntimeWarning, match="(?s)lora_alpha: was 8, is now 16.*rms_norm_eps: was 1e-06"):
        make(eps=1e-3, alpha=16)
