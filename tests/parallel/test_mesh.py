"""Meshes of four processes. One launch serves every test; `scripts/mesh_matrix.py` tries all moves between them."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from stretto import Checkpoints, ConfigError, Event, Loader, Mean, Phase, Rollback, StrettoError
from stretto.algorithms import SAM, SkipSpikes
from stretto.cli.trial import Trial
from stretto.data import Mixture
from stretto.functional.gradients import clip_gradients_adaptively
from stretto.parallel import Mesh
from stretto.parallel.options import mesh_shape
from stretto.parallel.tensor_parallel import choose_styles
from tests.parallel import meshes
from tests.parallel.workloads import assert_close, fitted, sgd
from tests.processes import rank, run_on
from tests.resume.workload import AskOnce
from tests.support import Access, Do, Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp, samples

MOVES = [("shard x tensor", "replicate x shard"), ("replicate x shard", "shard x tensor")]
SPLIT = Mesh(tensor=2, plan={"0": "colwise", "2": "rowwise"})


def loader(count=16):
    return Loader(TensorDataset(*samples(count)), 8)


class Count:
    def reset(self):
        self.seen = 0

    def update(self, outputs, targets):
        self.seen += len(targets)

    def compute(self):
        return self.seen


def scored_by_rank(model, state, logger):
    inputs = samples(6)[0][state.rank :: state.world_size]
    return Mean.over(torch.cat([model(row[None]) for row in inputs]))  # Unequally often.


def spread(outputs, targets):
    return F.cross_entropy(outputs - outputs.mean(0) / 2, targets)


def taught(model, batch, state):
    return F.mse_loss(model(batch[0]), state.companions["teacher"](batch[0]))


class Policy(nn.Module):
    """FSDP finds no tensor in what it returns. Only some shares of the data use `shift`."""

    def __init__(self, body):
        super().__init__()
        self.body, self.head, self.shift = body, mlp()[2], nn.Parameter(torch.ones(3))

    def forward(self, inputs):
        means, is_rare = self.head(self.body(inputs)), inputs[:, :1] == samples(16)[0][0, 0]
        return torch.distributions.Normal(means + is_rare * self.shift if is_rare.any() else means, 1.0)


def likelihood(model, batch, state):
    return -model(batch[0]).log_prob(batch[0][:, :3]).mean()


def penalised(model, batch, state):
    return F.cross_entropy(model(batch[0]), batch[1]) + model[0].weight.full_tensor().square().sum()


def policy(parallel):
    arguments = {"loss": None, "objective": likelihood, "optimizers": sgd, "grad_accum": 2, "parallel": parallel}
    return fitted(make_trainer(Policy(mlp()[:2]), train_dataloader=loader(), **arguments))


def other_uses(parallel, folder):
    """Parts of the trainer that count samples or look at whole tensors, in runs that start on the meta device."""
    clip = Do(Event.BEFORE_STEP, Access(reads={"parameters"}, writes={"gradients"}))
    clip.action = lambda state: clip_gradients_adaptively(state.model.parameters(), 0.05)
    mixture = Mixture({"a": TensorDataset(*samples(5)), "b": TensorDataset(*samples(9, 1))}, {"a": 1, "b": 2})
    matrices = lambda model: torch.optim.SGD([model[0].weight, model[2].weight], 0.1)  # noqa: E731
    biases = lambda model: torch.optim.Adafactor([model[0].bias, model[2].bias])  # noqa: E731
    jobs = {
        "evaluation": {
            "optimizers": lambda model: torch.optim.RMSprop(model.parameters(), eps=1e-2, foreach=True),
            "eval_dataloader": loader(9),
            "metrics": {"count": Count()},
            "evaluators": {"mean": scored_by_rank},
            "algorithms": clip,
        },
        "whole batch": {"loss": spread, "loss_over": "batch", "algorithms": SAM(), "run_dir": folder / "whole"},
        "phases": {
            "loss": None,
            "optimizers": None,
            "phases": [Phase("matrices", taught, matrices), Phase("biases", taught, biases)],
            "companions": {"teacher": mlp(1)},
        },
        "long run": {
            "train_dataloader": Loader(mixture, 8),
            "max_duration": "4ba",
            "algorithms": SkipSpikes(window=4, sigmas=0.1),
            "callbacks": AskOnce(3),
            "checkpoints": Checkpoints(every="1ba", rollback=Rollback(back="1ba", skip="1ba")),
            "run_dir": folder / "long",
        },
    }
    trainers = {}
    for name, arguments in jobs.items():
        with torch.device("meta"):
            model = mlp()
        trainers[name] = make_trainer(model, **{"train_dataloader": loader(), "parallel": parallel} | arguments)
        trainers[name].fit()
    found = trainers["long run"].diagnose(4)
    return {
        "weights": {name: each.snapshot().weights for name, each in trainers.items()},
        "metrics": dict(trainers["evaluation"].state.eval_metrics),
        "predictions": torch.cat(trainers["evaluation"].predict(loader(9))),
        "losses": [metrics_lines(folder / name)[-1]["train/loss"] for name in ("whole", "long")],
        "diagnosis": (found.loss, found.gradient_norms, [each.loss for each in found.samples]),
    }


class Dropping(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.recompute, self.inner, self.outer = recompute, mlp(dropout=0.5), nn.Dropout(0.5)

    def forward(self, inputs):
        return self.outer(checkpoint(self.inner, inputs, use_reentrant=False) if self.recompute else self.inner(inputs))


def dropout(folder):
    def trainer(recompute=False, **arguments):
        parallel = Mesh(tensor=2, plan={"inner.0": "colwise", "inner.3": "rowwise"})
        return make_trainer(
            Dropping(recompute), train_dataloader=batches(seed=rank() // 2), parallel=parallel, **arguments
        )

    plain, masks = trainer(run_dir=folder, checkpoints=Checkpoints(keep_every="2ba"), audit="off"), {}
    for name, layer in {"inner": plain.state.model.inner[2], "outer": plain.state.model.outer}.items():
        layer.register_forward_pre_hook(lambda *_, name=name: masks.setdefault(name, []).append(torch.get_rng_state()))
    runs = [plain, trainer(recompute=True)]
    for each in runs:
        each.fit()
    runs.append(trainer(checkpoints=Checkpoints(start_from=min(folder.glob("checkpoints/ba*")))))
    runs[-1].fit()
    draws = {
        name: [torch.rand((), generator=torch.Generator().set_state(s)).item() for s in masks[name]] for name in masks
    }
    return draws, [each.snapshot().weights for each in runs]


class Mixed(nn.Module):
    """With parts that a cast of every parameter would break."""

    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(batch_norm=True), mlp()[2]

    def forward(self, inputs):
        hidden = self.body[2](self.body[1](self.body[0](inputs)))
        with torch.autocast("cpu", enabled=False):
            return self.head(hidden.float()) + self.body[3](hidden.float())


def precision():
    seen, model = set(), Mixed()
    trainer = make_trainer(model, precision="bf16", parallel="fsdp", train_dataloader=loader())
    for layer in model.body[:2]:
        layer.register_forward_pre_hook(lambda layer, _: seen.add(("weight", layer.weight.dtype)))
    trainer.fit()
    outputs = model(samples(4)[0]).detach()

    def first_gradient(parallel):
        watch = Watch(Event.BEFORE_STEP, lambda state: state.model[0].weight.grad.clone())
        trainer = make_trainer(precision="bf16", parallel=parallel, callbacks=watch, train_dataloader=loader(8))
        trainer.fit()
        return watch.seen[0] if parallel == "ddp" else watch.seen[0].full_tensor()

    return seen, outputs, trainer.snapshot().weights, [first_gradient(each) for each in ("ddp", Mesh(replicate=2))]


def refusal(model=None, **arguments):
    with pytest.raises(StrettoError) as caught:
        make_trainer(model, **arguments).fit()
    return str(caught.value)


def everything(folder):
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", ".*Discarded")
    mixing = nn.Sequential(mlp()[0], nn.Softmax(1), mlp()[2])
    scaled = nn.Sequential(mlp()[0], nn.PReLU(), mlp()[2])
    sharded = {"parallel": "fsdp", "train_dataloader": loader(), "loss": None}
    return {
        "gpt": meshes.on_four("gpt", MOVES, folder),
        "other uses": other_uses(SPLIT, folder / "together"),
        "dropout": dropout(folder / "dropout"),
        "precision": precision(),
        "policy": policy("fsdp"),
        "unseen outputs": refusal(Policy(mlp()[0]), objective=likelihood, **sharded),
        "penalty": refusal(objective=penalised, **sharded),
        "other batches": refusal(parallel=SPLIT, train_dataloader=batches(seed=rank())),
        "other function": refusal(mixing, parallel=SPLIT, train_dataloader=loader()),
        "partial gradient": refusal(scaled, parallel=SPLIT, train_dataloader=loader()),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("meshes")


@pytest.fixture(scope="module")
def results(folder):
    outcomes = run_on(4, everything, folder, timeout=600)
    return {key: [each[key] for each in outcomes] for key in outcomes[0]}


@pytest.mark.filterwarnings("ignore:Discarded")
def test_every_mesh_trains_and_resumes_as_one_process_does(results, folder):
    count, _ = meshes.compare("gpt", results["gpt"], folder)
    assert count == 6 + len(MOVES)


@pytest.mark.filterwarnings("ignore:Discarded", "ignore:.*[Rr]oll")
def test_the_rest_of_the_trainer_counts_each_share_once_and_sees_whole_tensors(results, folder):
    wanted = other_uses("ddp", folder / "alone")
    assert wanted["metrics"]["eval/count"] == 9 == len(wanted["diagnosis"][2]) + 1
    assert (folder / "together/long/rollbacks").exists()
    for each in results["other uses"]:
        torch.testing.assert_close(each, wanted, rtol=1e-4, atol=1e-5)


def test_dropout_is_shared_on_whole_activations_and_independent_on_split_ones(results):
    draws = [each for each, _ in results["dropout"]]
    assert draws[0]["outer"] == draws[1]["outer"] != draws[2]["outer"] == draws[3]["outer"]
    last = [number for each in draws for number in each["inner"][-3:]] + draws[0]["outer"][-3:]
    assert len(set(last)) == 15
    plain, recomputed, resumed = results["dropout"][0][1]
    assert_same_bits(plain, recomputed)
    assert_same_bits(plain, resumed)


def test_only_what_autocast_casts_is_gathered_in_its_type(results):
    seen, outputs, weights, (under_ddp, on_mesh) = results["precision"][0]
    assert seen == {("weight", torch.bfloat16), ("weight", torch.float32)}
    torch.testing.assert_close(on_mesh, under_ddp, rtol=1e-6, atol=1e-8)  # A sum in bf16 would be off by 1e-3.
    model = Mixed()
    model.load_state_dict(weights)
    torch.testing.assert_close(outputs, model(samples(4)[0]))  # Outside autocast nothing is rounded.


def test_runs_that_would_train_another_model_are_stopped_before_the_first_update(results):
    assert all("drew different batches" in each for each in results["other batches"])
    assert all("the input of 2 is not what it is with whole layers" in each for each in results["other function"])
    assert all("1.weight is not split" in each for each in results["partial gradient"])


def test_a_model_that_returns_a_distribution_trains_the_parameters_outside_its_blocks(results):
    assert_close(results["policy"], [policy("auto")] * 4)


def test_a_gradient_that_goes_round_fsdp_is_refused(results):
    assert all("FSDP never saw the gradient of" in each for each in results["unseen outputs"])
    assert all("uses 0.weight outside its block's forward" in each for each in results["penalty"])


def test_stretto_check_looks_at_the_plan_in_one_process():
    trial = Trial({"parallel": Mesh(tensor=2, plan={"up": "colwise"})})
    with pytest.raises(ConfigError, match="matches no module"):
        trial.check_plan(make_trainer(**trial.arguments).state)


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("model", "plan", "size", "reason"),
    [
        (mlp, None, 2, "needs a plan"),
        (mlp, {"up": "colwise"}, 2, "matches no module"),
        (mlp, {"0": "sideways"}, 2, "neither one of torch's"),
        (mlp, {"1": "colwise"}, 2, "only a plain Linear"),
        (mlp, {"0": "colwise"}, 2, "no layer joins them"),
        (mlp, SPLIT.plan, 3, "16 features"),
        (tied, {"0": "colwise", "1": "rowwise"}, 2, "tied"),
        (lambda: meshes.build("llama"), None, 4, r"k_proj has 2 head\(s\)"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(model, plan, size, reason):
    with pytest.raises(ConfigError, match=reason):
        choose_styles(model(), plan, size)


def test_a_mesh_must_fit_the_processes():
    assert mesh_shape(Mesh(replicate=2, tensor=4), 64) == {"replicate": 2, "shard": 8, "tensor": 4}
    with pytest.raises(ConfigError, match="a multiple of 3 processes, but there are 4"):
        mesh_shape(Mesh(tensor=3), 4)
    with pytest.raises(ConfigError, match="Mesh's shard"):
        Mesh(shard=0)
