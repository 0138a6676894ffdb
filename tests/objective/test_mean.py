"""Losses, metrics and logged values that carry their own counts."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from stretto import (
    Access,
    BatchSpec,
    Callback,
    Checkpoints,
    ConfigError,
    DataError,
    Event,
    Loader,
    LossScaleOptions,
    Mean,
)
from stretto.algorithms import SAM, MixUp
from stretto.data import Mixture
from stretto.schedules import Linear
from tests.objective.reference import assert_right_and_quiet, one_step, plain_step
from tests.processes import run_on
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp, samples


def test_over_takes_the_mean_of_what_the_mask_keeps():
    values = torch.tensor([[1.0, 2, float("nan")], [3, 4, float("inf")]])
    mean = Mean.over(values, torch.tensor([1, 1, 0]))
    assert (mean.item(), mean.count.item(), mean.ndim, type(2 * mean)) == (2.5, 4, 0, torch.Tensor)
    assert Mean.over(values[:, :2], torch.tensor([[3.0], [1.0]])).item() == 2
    assert Mean.over(torch.tensor([True, False, False, False])).item() == 0.25
    assert Mean.over(torch.ones(70_000, dtype=torch.float16), torch.tensor(True)).item() == 1


def test_an_empty_mean_is_zero_and_so_is_its_gradient():
    values = torch.ones(3, requires_grad=True)
    (mean := Mean.over(values, values < 0)).backward()
    assert (mean.item(), values.grad.tolist(), Mean.over(values[:0]).item()) == (0, [0, 0, 0], 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mean(torch.ones(3)), r"shape \(3,\). Use Mean.over"),
        (lambda: Mean(1.0, count=-1), "not negative"),
        (lambda: Mean(1.0, count=torch.ones(2)), "must be one number"),
        (lambda: Mean(1.0, weight=torch.ones(())), "finite number or a schedule"),
        (lambda: Mean.over(torch.ones(4), torch.ones(4, 1)), "can't be broadcast"),
    ],
)
def test_what_is_no_mean_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def drawn_job(seed):
    """A model, data with a mask for each part of the loss, that loss, and the same written in plain torch."""
    draw, source = random.Random(seed), torch.Generator().manual_seed(seed)
    size, count = draw.randint(1, 9), draw.randint(1, 3)
    chances = torch.tensor([draw.choice([0, 0.1, 0.5, 1]) for _ in range(count)])
    masks = torch.rand(size, count, 3, generator=source) < chances[:, None]
    parts = [
        (draw.choice(["over", "over", "0/0", "samples", "bare"]), draw.choice([1, 0.3, 2, 0])) for _ in range(count)
    ]
    parts[0] = parts[0][0], parts[0][1] or 1

    def loss(outputs, masks):
        found = {}
        for index, (kind, weight) in enumerate(parts):
            terms, mask = (outputs - index).square(), masks[:, index]
            found[f"part{index}"] = {
                "over": Mean.over(terms, mask, weight),
                "0/0": Mean(0.5 * (2 * (terms * mask).sum() / mask.sum()), mask.sum(), weight),
                "samples": Mean(terms.mean(), weight=weight),
                "bare": weight * terms.mean(),
            }[kind]
        return found["part0"] if count == 1 and seed % 2 else found

    def plain(model):
        outputs = model(inputs)
        total = outputs.sum() * 0
        for index, (kind, weight) in enumerate(parts):
            terms = (outputs - index).square()
            terms = terms if kind in ("samples", "bare") else terms[masks[:, index]]
            total = total + (weight * terms.mean() if terms.numel() else 0)
        return total

    inputs = samples(size, seed)[0]
    return mlp(seed), Loader(TensorDataset(inputs, masks), size), loss, plain, draw.randint(1, 4)


def check_drawn_jobs(seeds):
    for seed in seeds:
        model, loader, loss, plain, parts = drawn_job(seed)
        strategy = ("ddp", "fsdp")[seed // 2 % 2]
        assert_right_and_quiet(model, loader, plain, loss=loss, grad_accum=parts, parallel=strategy)
        found = make_trainer(model, loss=loss).evaluate(Loader(loader.dataset, parts))["eval/loss"]
        assert found == pytest.approx(plain(model).item(), rel=1e-5) or (found != found and not plain(model)), seed
    return len(seeds)


@pytest.mark.parametrize(("processes", "seeds"), [(1, range(80)), (2, range(120, 132)), (3, range(150, 158))])
def test_drawn_losses_of_several_means_give_plain_torchs_gradient_and_value(processes, seeds):
    done = [check_drawn_jobs(seeds)] if processes == 1 else run_on(processes, check_drawn_jobs, seeds)
    assert done == [len(seeds)] * processes


def positive(outputs, weight=1):
    return Mean.over(outputs.square(), outputs > 0, weight)


def two_parts(outputs, targets):
    return {"up": positive(outputs), "down": Mean.over(outputs.abs(), (targets == 0)[:, None], weight=0.5)}


@pytest.mark.parametrize(
    ("loss", "spec", "passes"),
    [
        (lambda o, t: positive(o), None, 0),
        (lambda o, t: {"up": positive(o), "watched": positive(-o, weight=0)}, None, 0),
        (two_parts, None, 2),
        (
            lambda o, t: {"up": Mean.over(o.square()), "down": two_parts(o, t)["down"]},
            BatchSpec(count_terms=lambda b: {"up": 3 * len(b[1]), "down": 3 * (b[1] == 0).sum()}),
            0,
        ),
    ],
    ids=["one mean", "one that is trained", "two", "two whose counts are given"],
)
@pytest.mark.usefixtures("no_gradient_check")
def test_a_counting_pass_is_made_only_where_parts_count_differently(loss, spec, passes):
    model, (inputs, targets), seen = mlp(), samples(8), []

    def whole(model):
        found = loss(model(inputs), targets)
        return sum(each * each.weight for each in found.values()) if isinstance(found, dict) else found

    assert_right_and_quiet(model, (inputs, targets), whole, loss=loss, batch_spec=spec, grad_accum=2)
    model.register_forward_hook(lambda *_: seen.append(torch.is_grad_enabled()))
    make_trainer(model, loss=loss, batch_spec=spec, grad_accum=2, audit="off").fit()
    assert seen.count(False) == 1 + 4 * passes


def test_counts_that_depend_on_dropout_are_those_of_the_real_pass():
    model, (inputs, targets) = nn.Sequential(mlp(), nn.Dropout(0.5)), samples(8)

    def whole(model):
        torch.manual_seed(0)
        parts = two_parts(torch.cat([model(half) for half in inputs.chunk(2)]), targets)
        return parts["up"] + 0.5 * parts["down"]

    assert_right_and_quiet(model, (inputs, targets), whole, loss=two_parts, grad_accum=2)


def test_one_mean_of_many_terms_does_not_overflow_fp16():
    model, (inputs, targets) = mlp(), samples(8)
    loss = lambda o, t: Mean(F.cross_entropy(o, t), count=1e6 * len(t))  # noqa: E731
    taken, _ = one_step(
        model, (inputs, targets), loss=loss, grad_accum=2, precision="fp16", scaler=LossScaleOptions(1024)
    )
    torch.testing.assert_close(taken, plain_step(model, lambda m: loss(m(inputs), targets)), rtol=0, atol=2e-3)


def test_parts_are_logged_unweighted_and_one_of_weight_zero_can_choose_the_best(tmp_path):
    def loss(outputs, targets):
        return {
            "ce": F.cross_entropy(outputs, targets),
            "size": positive(outputs, weight=Linear(0, 2, until="4ba")),
            "accuracy": Mean.over(outputs.argmax(1) == targets, targets > 0, weight=0),
        }

    model, (inputs, targets) = mlp(), samples(32)
    right = {key: part.item() for key, part in loss(model(inputs), targets).items()}
    make_trainer(
        model,
        loss=loss,
        optimizers=torch.optim.SGD(model.parameters(), lr=0),
        eval_dataloader=batches(),
        grad_accum=3,
        run_dir=tmp_path,
        checkpoints=Checkpoints(best="eval/accuracy", mode="max"),
    ).fit()
    (line,) = metrics_lines(tmp_path)
    for side in ("train", "eval"):
        found = line[f"{side}/loss/ce"], line[f"{side}/loss/size"], line[f"{side}/accuracy"]
        assert found == pytest.approx(tuple(right.values()))
    assert line["eval/loss"] == pytest.approx(right["ce"] + 2 * right["size"])
    each = [loss(model(x), y) for x, y in batches()]
    assert line["train/loss"] == pytest.approx(
        sum(p["ce"].item() + k / 2 * p["size"].item() for k, p in enumerate(each)) / 4
    )


def test_a_mean_that_an_algorithm_scales_keeps_its_count():
    def double(state):
        state.loss = 2 * state.loss

    model, batch, doubling = mlp(), samples(8), Do(Event.AFTER_LOSS, Access(writes={"loss"}), double)
    whole = lambda model: 2 * positive(model(batch[0]))  # noqa: E731
    assert_right_and_quiet(model, batch, whole, loss=lambda o, t: positive(o), algorithms=doubling, grad_accum=3)


@pytest.mark.parametrize("algorithm", [MixUp(1.0), SAM()], ids=["MixUp", "SAM"])
def test_means_work_as_bare_losses_do_under_algorithms(algorithm):
    inputs, targets = samples(8)
    batch = inputs, targets.masked_fill(torch.arange(8) < 3, -100)
    mean = lambda o, t: Mean.over(F.cross_entropy(o, t, reduction="none"), t != -100)  # noqa: E731
    as_mean, said = one_step(mlp(), batch, loss=mean, algorithms=algorithm, grad_accum=2)
    torch.testing.assert_close(as_mean, one_step(mlp(), batch, algorithms=algorithm)[0])
    assert said == []


def test_a_part_that_comes_only_later_is_refused_with_the_remedy():
    def loss(outputs, targets):
        return {"ce": F.cross_entropy(outputs, targets)} | ({"late": positive(outputs)} if trainer.state.step else {})

    trainer = make_trainer(loss=loss, grad_accum=2, loss_over="terms")
    with pytest.raises(ConfigError, match="'late' is a Mean.*count=0"):
        trainer.fit()


@pytest.mark.parametrize("loss", [two_parts, lambda o, t: positive(o, Linear(1, 2, until="4ba"))], ids=["two", "one"])
def test_a_run_with_means_resumes_to_the_same_bits_and_log(loss, tmp_path):
    def run(folder, *stops):
        for stop in stops:
            stopping = Watch(Event.BATCH_END, lambda state, stop=stop: state.step == stop and state.request_stop())
            trainer = make_trainer(
                mlp(dropout=0.3), loss=loss, grad_accum=3, run_dir=tmp_path / folder, callbacks=stopping
            )
            trainer.fit()
        return trainer.state.model, metrics_lines(tmp_path / folder)[-1] | {"seconds": 0}

    (first, log), (second, resumed_log) = run("unbroken", None), run("resumed", 2, None)
    assert_same_bits(first, second)
    assert log == resumed_log


class LogsMeans(Callback):
    def after_forward(self, state, logger):
        logger.log_metrics({"up": positive(state.outputs), "size": Mean(state.outputs.square().mean())})

    def eval_batch_end(self, state, logger):
        logger.log_metrics({"eval/up": positive(state.outputs)})

    def metrics_line(self, state, line):
        self.line = dict(line)


def logged_means():
    model, data, logs = mlp(), Loader(TensorDataset(*samples(23)), 11), LogsMeans()
    frozen = torch.optim.SGD(model.parameters(), lr=0)
    make_trainer(
        model, optimizers=frozen, train_dataloader=data, eval_dataloader=data, grad_accum=2, callbacks=logs
    ).fit()
    return logs.line["up"], logs.line["size"], logs.line["eval/up"]


def test_a_logged_mean_is_that_of_all_microbatches_processes_and_steps():
    outputs = mlp()(samples(23)[0])
    right = outputs[outputs > 0].square().mean().item(), outputs.square().mean().item()
    for found in (logged_means(), *run_on(2, logged_means)):
        assert found == pytest.approx((*right, right[0]))


def weighted_by(schedule, **arguments):
    return make_trainer(loss=lambda *pair: Mean(F.cross_entropy(*pair), weight=schedule), **arguments)


def test_a_weight_that_counts_what_never_passes_is_refused():
    endless = Loader(Mixture({"all": TensorDataset(*samples())}, {"all": 1}), 8)
    with pytest.raises(ConfigError, match="counts epochs, but the training data is endless"):
        weighted_by(Linear(0, 1, until="1ep"), train_dataloader=endless, max_duration="2ba").fit()
    with pytest.raises(DataError, match="Linear's until counts tokens"):
        weighted_by(Linear(0, 1, until="9tok")).fit()


def test_a_weight_may_mix_units_as_a_rate_may():
    mixed, plain = (weighted_by(Linear(1, 0, warmup=warmup, until="4ba")) for warmup in ("16sp", "2ba"))
    mixed.fit(), plain.fit()
    assert_same_bits(mixed.state.model, plain.state.model)
