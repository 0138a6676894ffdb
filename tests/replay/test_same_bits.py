import copy
import itertools
import warnings
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from stretto import Access, Algorithm, Checkpoints, Event, LossScaleOptions, Mean, Phase
from stretto.algorithms import EMA, GradientClipping, LabelSmoothing, MixUp, SkipSpikes
from stretto.schedules import Cosine, Linear
from tests.processes import run_on
from tests.replay.runs import COMPILING_DEVICES, assert_replays_alike, replays, trained
from tests.replay.stand_in import install
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, mlp

pytestmark = pytest.mark.filterwarnings("ignore:Discarded step")


def with_ignored(data, seed=0):
    """Each batch has other targets ignored, so the microbatches' weights change from step to step."""
    generator = torch.Generator().manual_seed(seed)
    return [(x, y.masked_fill(torch.rand(len(y), generator=generator) < 0.25, -100)) for x, y in data]


def with_nan(data, step):
    data[step] = data[step][0] * torch.nan, data[step][1]
    return data


def means(logits, targets):
    each = F.cross_entropy(logits, targets, reduction="none")
    return {
        "ce": Mean.over(each, targets != -100),
        "size": Mean.over(logits.square().mean(1), weight=Linear(0.1, 0.5)),
        "accuracy": Mean.over((logits.argmax(1) == targets).float(), targets != -100, weight=0),
    }


def masked(logits, targets):
    return (logits.square().sum(1) * (targets > 0)).sum() / (targets > 0).sum()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


class Recomputed(nn.Sequential):
    def forward(self, inputs):
        return checkpoint(super().forward, inputs, use_reentrant=False)


class Once(Do):
    def match(self, event, state):
        return state.step == 9


class Scaling(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs.mul_(0.5))


JOBS = {
    "schedule": lambda: {"model": mlp(dropout=0.3), "schedulers": Cosine(), "algorithms": GradientClipping(0.1)},
    "sgd": lambda: {"optimizers": sgd, "schedulers": Cosine(), "algorithms": GradientClipping(0.1, mode="adaptive")},
    "uneven grad_accum": lambda: {"train_dataloader": with_ignored(batches(20, 20)), "grad_accum": 3},
    "bf16": lambda: {"train_dataloader": with_ignored(batches(20, 20)), "grad_accum": 3, "precision": "bf16"},
    "NaN batch": lambda: {"model": mlp(batch_norm=True), "train_dataloader": with_nan(batches(20), 9)},
    "MixUp and EMA": lambda: {"algorithms": [MixUp(0.8), LabelSmoothing(0.1), EMA(0.9)], "eval_dataloader": batches(2)},
    "MixUp, split": lambda: {"algorithms": MixUp(0.8), "grad_accum": 2},
    "Means": lambda: {"loss": means, "train_dataloader": with_ignored(batches(20))},
    "Means, split": lambda: {"loss": means, "train_dataloader": with_ignored(batches(20, 16)), "grad_accum": 2},
    "one Mean, split": lambda: {
        "loss": lambda *pair: means(*pair)["ce"],
        "train_dataloader": with_ignored(batches(20, 16)),
        "grad_accum": 2,
    },
    "masked mean, split": lambda: {"loss": masked, "train_dataloader": with_ignored(batches(20, 16)), "grad_accum": 2},
    "sum of means, split": lambda: {
        "loss": lambda logits, targets: masked(logits, targets) + F.cross_entropy(logits, targets) + logits.mean(),
        "train_dataloader": with_ignored(batches(20, 16)),
        "grad_accum": 2,
    },
    "shapes": lambda: {
        "train_dataloader": [*itertools.chain(*zip(batches(8, 4), batches(8, 6), batches(8, 10), strict=True))]
    },
    "checkpointing": lambda: {"model": Recomputed(*mlp(dropout=0.3))},
    "evaluation": lambda: {
        "model": mlp(dropout=0.3, batch_norm=True),
        "eval_dataloader": batches(2),
        "eval_interval": "4ba",
    },
}


@pytest.mark.parametrize("name", JOBS)
def test_a_replayed_run_has_the_eager_bits(name, device):
    assert_replays_alike(JOBS[name], device, passes=14, update=12)


def test_overflows_in_fp16_are_discarded_inside_the_graph(device):
    def job():
        scaler = LossScaleOptions(initial=2.0**17, growth_interval=2)
        return {"precision": "fp16", "scaler": scaler, "train_dataloader": batches(30), "grad_accum": 2}

    trainer = assert_replays_alike(job, device, passes=25, update=25)
    assert 5 < trainer.state.scaler.skipped_steps < 25


def test_spikes_are_skipped_inside_the_graph_with_no_host_read(device):
    def job():
        data = batches(20)
        data[14] = data[14][0] * 100, data[14][1]
        return {
            "algorithms": [SkipSpikes(window=16), GradientClipping()],
            "train_dataloader": data,
            "precision": "fp16",
            "scaler": LossScaleOptions(initial=2),
        }

    assert_replays_alike(job, device, passes=16, update=15)
    assert trained(job, device, replay=True)[1][4]["discarded"]["reasons"]["loss spike"] == [15]


def test_a_microbatch_with_no_terms_runs_eagerly_and_outdates_nothing(device):
    def job():
        data = batches(20)
        data[10][1][:4] = -100
        return {"train_dataloader": data, "grad_accum": 2}

    usual, _ = trained(lambda: {"grad_accum": 2}, device, replay=True)
    assert replays(assert_replays_alike(job, device))["the passes"] == replays(usual)["the passes"] - 1


def test_each_phase_is_replayed(device):
    def critic(model, batch, state):
        fake = model["generator"](torch.randn_like(batch[0])).requires_grad_()
        (slope,) = torch.autograd.grad(model["critic"](fake).sum(), fake, create_graph=True)
        return model["critic"](fake).mean() - model["critic"](batch[0]).mean() + slope.square().mean()

    def generator(model, batch, state):
        return -model["critic"](model["generator"](torch.randn_like(batch[0]))).mean()

    def job():
        torch.manual_seed(0)
        model = nn.ModuleDict({"generator": nn.Linear(6, 6), "critic": mlp()})
        phases = [
            Phase("critic", critic, lambda model: sgd(model["critic"])),
            Phase("generator", generator, lambda model: sgd(model["generator"]), every="2ba"),
        ]
        clipping = [GradientClipping(0.1, module="critic"), SkipSpikes(window=8, sigmas=1)]
        data = with_nan(batches(24), 13)
        return {
            "model": model,
            "phases": phases,
            "loss": None,
            "optimizers": None,
            "algorithms": clipping,
            "train_dataloader": data,
        }

    assert_replays_alike(job, device, passes=8, update=7)


@pytest.mark.parametrize(
    ("access", "change"),
    [
        ("trainable", lambda state: state.model[0].requires_grad_(False)),
        ("trainable", lambda state: state.model[1].eval()),
        ("parameters", lambda state: setattr(state.model[0].weight, "data", state.model[0].weight.data / 2)),
        ("parameters", lambda state: setattr(state.model[3], "p", 0.6)),
        ("optimizer.betas", lambda state: state.optimizers[0].param_groups[0].update(betas=(0.5, 0.9))),
        ("optimizer.state", lambda state: state.optimizers[0].state.clear()),
        ("precision", lambda state: setattr(state, "precision", "bf16")),
        ("grad_accum", lambda state: setattr(state, "grad_accum", 2)),
    ],
)
def test_a_change_in_mid_run_is_recorded_anew(access, change, device):
    def job():
        late = Once(Event.BATCH_END, Access(writes={access}), change)
        return {"model": mlp(dropout=0.2, batch_norm=True), "algorithms": late}

    assert_replays_alike(job, device, passes=16, update=14)


@pytest.mark.host_waits("Muon has no fused kernel")
def test_muon_is_replayed_after_one_read(device):
    def optimizers(model):
        matrices, others = (
            [each for each in model.parameters() if (each.ndim == 2) == wanted] for wanted in (True, False)
        )
        return [torch.optim.Muon(matrices, lr=0.01), torch.optim.AdamW(others)]

    def job():
        return {"optimizers": optimizers, "schedulers": Cosine(), "train_dataloader": with_nan(batches(20), 9)}

    assert_replays_alike(job, device, passes=18, update=17, Muon=15)


def test_a_traceable_algorithm_is_a_part_of_the_graph(device):
    class Noise(Algorithm):
        access = {Event.BEFORE_FORWARD: Access(writes={"inputs"})}
        traceable = True

        def apply(self, event, state, logger):
            state.inputs = state.inputs + torch.randn_like(state.inputs)
            logger.log_metrics({"level": Mean.over(state.inputs), "plain": state.inputs.mean(), "same": 0.1})

    assert_replays_alike(lambda: {"algorithms": Noise(), "grad_accum": 2}, device, passes=16, update=15)


def test_what_a_callback_keeps_outlasts_the_next_replay(device):
    def kept(replay):
        watch = Watch(
            Event.BATCH_END,
            lambda state: (state.outputs.detach(), state.loss, state.step_applied, state.gradient_norm, state.inputs),
        )
        job = {"model": Scaling(*mlp()), "callbacks": [watch], "train_dataloader": with_nan(batches(12), 7)}
        return trained(lambda: job, device, replay=replay)[0], watch.seen

    (_, eager), (trainer, replayed) = kept(False), kept(True)
    assert_same_bits(replayed, eager)
    assert replays(trainer)["the update"] >= 9


def test_a_resumed_run_has_the_unbroken_bits(device, tmp_path):
    def job():
        return JOBS["Means, split"]() | {"model": mlp(dropout=0.2), "schedulers": Cosine(), "algorithms": EMA(0.9)}

    stop = Watch(Event.BATCH_END, lambda state: state.step == 11 and state.request_stop())
    options = {"replay": True, "run_dir": tmp_path, "callbacks": [stop], "checkpoints": Checkpoints(every="4ba")}
    trained(job, device, **options)
    resumed, _ = trained(job, device, **options)
    assert_same_bits(resumed.state.model, trained(job, device, replay=True)[0].state.model)
    assert replays(resumed)["the passes"] >= 7


@pytest.mark.host_waits("transformers reads the attention mask in the eager run")
@pytest.mark.parametrize("name", ["GPT2", "Llama"])
def test_transformers_take_their_path_for_a_capture(name, device):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 40,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    config = getattr(transformers, f"{name}Config")(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config)

    def job():
        ids = torch.randint(40, (8, 4, 6), generator=torch.Generator().manual_seed(0))
        masks = (torch.arange(6) < ids[..., :1] % 4 + 3).long()
        data = [
            {"input_ids": x, "attention_mask": mask, "labels": x.where(mask > 0, -100)}
            for x, mask in zip(ids, masks, strict=True)
        ]
        return {
            "model": copy.deepcopy(model),
            "loss": None,
            "train_dataloader": data,
            "grad_accum": 2,
            "speedups": False,
        }

    assert_replays_alike(job, device, passes=5, update=4)


@pytest.mark.parametrize("device", COMPILING_DEVICES, indirect=True)
@pytest.mark.parametrize("compiled", [True])
def test_compiled_passes_are_replayed(compiled, device, monkeypatch):
    if device == "cpu":  # The stand-in can't see Inductor's kernels.
        monkeypatch.setattr(torch, "compile", lambda code, **_: torch._dynamo.optimize("aot_eager")(code))

    def job():
        model = nn.Sequential(mlp(), nn.Linear(3, 6, bias=False), mlp(1))
        nn.init.ones_(model[1].weight)
        return {"model": model, "compile": compiled, "schedulers": Cosine(), "grad_accum": 2}

    assert_replays_alike(job, device, passes=14, update=12)


def test_the_step_itself_copies_nothing_from_the_host(monkeypatch):
    install(monkeypatch, counts := Counter())
    for name in ("MixUp and EMA", "Means, split", "NaN batch", "uneven grad_accum"):
        trained(JOBS[name], "cpu", replay=True, max_duration="6ba")
    assert counts["replays"] > 10 and not counts["uploads"]


def test_without_graphs_it_runs_eagerly_and_says_so(capsys):
    trainer = make_trainer(replay=True, progress=True)
    trainer.fit()
    assert "'cpu' has no CUDA graphs" in trainer.explain()
    assert "has no CUDA graphs" in "".join(capsys.readouterr())


def on_two_processes():
    warnings.filterwarnings("ignore", "Discarded")
    install(pytest.MonkeyPatch(), Counter())
    for name in ("schedule", "Means, split", "one Mean, split", "masked mean, split", "NaN batch"):
        assert_replays_alike(JOBS[name], "cpu", passes=6)
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        return trained(JOBS["schedule"], "cpu", replay=True, parallel="fsdp")[0].explain()


def test_collectives_stay_outside_the_graph():
    assert all("eager, because FSDP" in each for each in run_on(2, on_two_processes))
