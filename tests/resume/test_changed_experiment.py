"""A resume refuses other data, another loss and other layers, and nothing else."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

from stretto import Callback, CheckpointError, Checkpoints, Loader
from stretto.data import Mixture
from tests.processes import run_on
from tests.support import assert_same_bits, make_trainer, mlp, samples

DATA = TensorDataset(*samples())
INPUTS, TARGETS = DATA.tensors
MANY = TensorDataset(INPUTS.repeat(30, 1), TARGETS.repeat(30))


def smoothed(amount):
    return {"loss": lambda outputs, targets: F.cross_entropy(outputs, targets, label_smoothing=amount)}


def loaded(dataset, **options):
    return {"train_dataloader": Loader(dataset, 8, **options), "max_duration": "4ba"}


def without(row):
    return [other for other in range(len(MANY)) if other != row]


def sampled(rows):
    return {"train_dataloader": DataLoader(MANY, 8, sampler=SubsetRandomSampler(rows))}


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
        (smoothed(0.0), smoothed(0.1), "the loss, on the same samples and weights"),
        (loaded(DATA), loaded(TensorDataset(INPUTS, TARGETS.roll(1))), "other samples"),
        (loaded(DATA), loaded(TensorDataset(INPUTS * 1.1, TARGETS)), "other samples"),
        (loaded(DATA), loaded(TensorDataset(torch.cat([INPUTS[:24], INPUTS[:8]]), TARGETS)), "other samples"),
        (loaded(list(DATA), num_workers=1), loaded(list(DATA)[::-1], num_workers=1), "other samples"),
        (loaded(Mixture({"a": DATA}, {"a": 1})), loaded(Mixture({"a": list(DATA)[::-1]}, {"a": 1})), "other samples"),
        ({}, {"train_dataloader": [(INPUTS[:8], TARGETS[:8])] * 4}, "other samples"),
        (loaded(Subset(MANY, without(500))), loaded(Subset(MANY, without(501))), "other rows"),
        (sampled(without(500)), sampled(without(501)), "other rows"),
    ],
)
def test_a_change_is_refused_until_it_is_allowed(tmp_path, before, after, line):
    make_trainer(run_dir=tmp_path, **before | {"max_duration": "2ba"}).fit()
    after = after | {"run_dir": tmp_path, "max_duration": "4ba"}
    with pytest.raises(CheckpointError, match=f"(?s){line}.*new run_dir.*allow_changes=True"):
        make_trainer(**after)
    resumed = make_trainer(checkpoints=Checkpoints(allow_changes=True), **after)
    assert (resumed.state.step, resumed.fit().batch) == (2, 4)
    assert make_trainer(**after).state.step == 4


def test_an_edited_objective_is_refused_and_one_that_follows_the_duration_is_not(tmp_path):
    def make(target, duration):
        def objective(model, batch, state):
            return (model(batch[0]) - target).square().mean() / state.max_duration.value

        return make_trainer(loss=None, objective=objective, max_duration=duration, run_dir=tmp_path)

    make(0, "2ba").fit()
    with pytest.raises(CheckpointError, match="the loss, on the same samples and weights"):
        make(1, "2ba")
    assert make(0, "4ba").state.step == 2


class Augmented(Dataset):
    """It draws from the global generator or, rarely, from one that no seed reaches."""

    def __init__(self, is_seeded=True):
        self.is_seeded, self.epoch = is_seeded, 0

    def __len__(self):
        return len(DATA)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        noise = torch.randn(()) if self.is_seeded else float(np.random.default_rng().random() < 0.2)
        return INPUTS[index] + noise + self.epoch, TARGETS[index]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"precision": "bf16"}),
        ({}, {"grad_accum": 2}),
        ({}, {"loss": lambda outputs, targets: F.nll_loss(outputs.log_softmax(1), targets)}),
        (loaded(DATA), {"train_dataloader": DataLoader(DATA, 5)}),
        (loaded(DATA), loaded(TensorDataset(INPUTS.bfloat16().float(), TARGETS))),
        (loaded(Augmented()), loaded(Augmented(), num_workers=2)),
        (loaded(Augmented(is_seeded=False)), loaded(Augmented(is_seeded=False))),
    ],
)
def test_the_same_experiment_resumes(tmp_path, before, after):
    make_trainer(run_dir=tmp_path, **before | {"max_duration": "6ba"}).fit()
    assert make_trainer(run_dir=tmp_path, **after | {"max_duration": "8ba"}).state.step == 6


def test_what_a_callback_changes_in_the_loss_or_the_data_is_no_other_experiment(tmp_path):
    def script(data, duration, run_dir):
        weight = {"value": 1.0}

        class Anneal(Callback):
            def batch_start(self, state, logger):
                weight["value"] = 1 + state.step
                data[-1] = (INPUTS[-1] * (2 + state.step), TARGETS[-1])

        def loss(outputs, targets):
            return weight["value"] * F.cross_entropy(outputs, targets)

        arguments = loaded(data) | {"loss": loss, "callbacks": Anneal(), "max_duration": duration}
        (trainer := make_trainer(run_dir=run_dir, **arguments)).fit()
        return trainer.state.model

    script(data := list(DATA), "2ba", tmp_path)
    script(data, "3ba", tmp_path)  # The same objects, as in a notebook.
    assert_same_bits(script(data, "6ba", tmp_path), script(list(DATA), "6ba", None))


def test_saving_changes_no_bits():
    def trained(**arguments):
        torch.manual_seed(0)
        model = nn.Sequential(mlp(dropout=0.5), nn.LazyBatchNorm1d())
        make_trainer(model, train_dataloader=Loader(Augmented(), 8), max_duration="2ep", **arguments).fit()
        return model

    assert_same_bits(trained(run_dir="memory://no-bits", checkpoints=Checkpoints(every="1ba")), trained())


def resumed_step(run_dir, parallel, smoothing):
    try:
        trainer = make_trainer(run_dir=run_dir, parallel=parallel, **loaded(DATA), **smoothed(smoothing))
    except CheckpointError:
        return None
    step = trainer.state.step
    trainer.fit()
    return step


def three_scripts(run_dir):
    return [resumed_step(run_dir, "fsdp", smoothing) for smoothing in (0.0, 0.0, 0.5)]


def test_shards_are_checked_and_resume_on_one_process(tmp_path):
    assert run_on(2, three_scripts, tmp_path) == [[0, 4, None]] * 2
    assert resumed_step(tmp_path, "auto", 0.0) == 4


def test_a_resume_refuses_another_config_or_adapter(tmp_path):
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
    make(use_cache=False, name_or_path="elsewhere")
    with pytest.raises(CheckpointError, match="(?s)lora_alpha: was 8, is now 16.*rms_norm_eps: was 1e-06"):
        make(eps=1e-3, alpha=16)
