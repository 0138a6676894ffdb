import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import (
    Access,
    CheckpointError,
    ConfigError,
    ConflictError,
    Event,
    Mean,
    NonFiniteError,
    Phase,
    StateAccessError,
)
from stretto.algorithms import EMA, GradientClipping, LabelSmoothing, MixUp
from stretto.schedules import Linear
from stretto.tuning import find_learning_rate
from tests.jobs.jobs import gan, lbfgs, made
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp, sgd, weights


def classify(model, batch, state):
    return F.cross_entropy(model(batch[0]), batch[1])


def with_phases(*phases, **options):
    return make_trainer(loss=None, optimizers=None, phases=phases, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"grad_accum": 3},
        {"precision": "fp16"},
        {"algorithms": [MixUp(), LabelSmoothing(), GradientClipping(0.1)], "schedulers": Linear(1, 0)},
    ],
)
def test_an_objective_trains_and_evaluates_as_the_same_loss_does(options):
    options = options | {"eval_dataloader": batches(seed=1), "optimizers": sgd}
    options["metrics"] = {"accuracy": lambda scores, classes: (scores.argmax(1) == classes).float().mean()}
    by_loss = make_trainer(mlp(dropout=0.2), **options)
    by_objective = make_trainer(mlp(dropout=0.2), loss=None, objective=classify, **options)
    by_loss.fit()
    by_objective.fit()
    torch.testing.assert_close(weights(by_objective.state.model), weights(by_loss.state.model))
    assert dict(by_objective.state.eval_metrics) == pytest.approx(dict(by_loss.state.eval_metrics))


def test_phases_run_when_they_are_due_and_the_batch_counts_once():
    seen, ends = Watch(Event.AFTER_STEP, lambda state: (state.step + 1, state.phase)), []
    trainer = with_phases(
        Phase("a", classify, sgd, every="3ba"),
        Phase("b", classify, sgd, start="6ba"),
        Phase("c", classify, sgd, every="1ep"),
        callbacks=[seen],
        algorithms=[Do(Event.BATCH_END, Access(), lambda state: ends.append((state.phase, bool(state.step_applied))))],
        max_duration="2ep",
    )
    assert trainer.fit().sample.value == 64
    assert seen.seen == [(3, "a"), (5, "c"), (6, "a"), (7, "b"), (8, "b")]
    assert ends == [(None, step in (3, 5, 6, 7, 8)) for step in range(1, 9)]


def test_only_a_phases_own_parameters_get_gradients():
    def have_gradients(state):
        return state.phase, {name.split(".")[0] for name, p in state.model.named_parameters() if p.grad is not None}

    job, watch = made(gan), Watch(Event.BEFORE_STEP, have_gradients)
    job.trainer(2, callbacks=[watch]).fit()
    assert watch.seen == [(name, {name}) for name in ("critic", "critic", "generator")]
    assert all(each.requires_grad for each in job.model.parameters())


def test_a_nan_in_one_phase_leaves_its_weights_and_not_the_others(tmp_path):
    job, clean = made(gan), made(gan)
    name, objective, *rest = job.turns[1]
    job.turns[1] = name, lambda *given: objective(*given) * torch.nan, *rest
    before = weights(job.model["generator"])
    with pytest.warns(RuntimeWarning, match=r"Discarded step 2 for non-finite values in generator\."):
        job.trainer(2, run_dir=tmp_path).fit()
    clean.trainer(2).fit()
    assert_same_bits(job.model["generator"], before)
    assert_same_bits(job.model["critic"], clean.model["critic"])
    assert metrics_lines(tmp_path)[-1]["discarded_steps"] == 1


def test_after_a_failure_in_a_later_phase_the_earlier_is_not_trained_twice():
    job, clean, failures = made(gan), made(gan), [KeyError()]
    name, objective, *rest = job.turns[1]

    def fails_once(*given):
        if failures:
            raise failures.pop()
        return objective(*given)

    job.turns[1] = name, fails_once, *rest
    trainer = job.trainer()
    with pytest.raises(KeyError):
        trainer.fit()
    trainer.fit()
    clean.trainer().fit()
    assert_same_bits(job.model, clean.model)


@pytest.mark.parametrize("failing", ["applied", "discarded"])
def test_after_a_failure_at_after_step_the_batch_still_counts_as_applied(failing):
    failures, seen = [KeyError()], Watch(Event.BATCH_END, lambda state: bool(state.step_applied))

    def fail(state):
        if state.phase == failing and failures:
            raise failures.pop()

    drop = Do(
        Event.BEFORE_STEP, Access(writes={"step"}), lambda state: state.discard_step(state.phase != "applied", ".")
    )
    trainer = with_phases(
        *(Phase(name, classify, sgd) for name in ("applied", "discarded")),
        algorithms=[drop, Do(Event.AFTER_STEP, Access(), fail, name="Fail")],
        callbacks=seen,
        max_duration="1ba",
    )
    with warnings.catch_warnings(action="ignore"):
        with pytest.raises(KeyError):
            trainer.fit()
        trainer.fit()
    assert seen.seen == [True]


def test_an_objective_may_call_a_loss_module_of_the_models_that_takes_no_mean():
    (model := nn.ModuleDict({"net": mlp()})).loss = nn.CrossEntropyLoss(reduction="none")
    objective = lambda model, batch, state: Mean.over(model.loss(model.net(batch[0]), batch[1]))  # noqa: E731
    make_trainer(model, loss=None, objective=objective, optimizers=sgd).fit()
    make_trainer(plain := mlp(), optimizers=sgd).fit()
    torch.testing.assert_close(weights(model.net), weights(plain))


def test_a_closure_calls_again_only_the_algorithms_that_shape_gradients():
    calls, history = [], Watch(Event.BATCH_END, lambda state: state.model[0].weight.detach().clone())
    trainer = make_trainer(
        optimizers=lambda model: torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3),
        algorithms=[
            *(EMA(0.5, module="0"), GradientClipping(9)),
            Do(Event.BEFORE_STEP, Access(writes={"parameters"}), lambda state: calls.append(state.step)),
        ],
        callbacks=history,
        grad_accum=2,
        max_duration="2ba",
    )
    with warnings.catch_warnings(action="error"):  # The norm is logged again, but not for each microbatch.
        trainer.fit()
    assert calls == [0, 1]
    average = trainer.state.algorithms[0].state_dict()["average"]["0.weight"]
    torch.testing.assert_close(average, (mlp()[0].weight + history.seen[0]) / 4 + history.seen[1] / 2)


def test_a_nan_inside_a_closure_undoes_the_whole_step():
    job, start = made(lbfgs), weights(made(lbfgs).model)
    _, objective, *rest = job.turns[0]

    def nan_once_moved(model, batch, state):
        return objective(model, batch, state) * (1 if torch.equal(model.weight, start["weight"]) else torch.nan)

    job.turns = [(None, nan_once_moved, *rest)]
    with (
        pytest.warns(RuntimeWarning, match="Discarded step 1"),
        pytest.raises(NonFiniteError, match="Every step was discarded"),
    ):
        job.trainer(1).fit()
    assert_same_bits(job.model, start)


def test_a_changed_cadence_is_another_experiment(tmp_path):
    with_phases(Phase("a", classify, sgd), run_dir=tmp_path).fit()
    with pytest.raises(CheckpointError, match=r"phases\[0\].every: was 1ba, is now 2ba"):
        with_phases(Phase("a", classify, sgd, every="2ba"), run_dir=tmp_path)


def test_a_trial_run_trains_copies_of_the_phases():
    model = mlp()
    phases = [Phase("a", classify, torch.optim.SGD(model.parameters(), lr=0.1))]
    found = find_learning_rate(model=model, phases=phases, train_dataloader=batches(), device="cpu")
    assert len(found.losses) > 10
    assert_same_bits(model, mlp())


def assigns(model, batch, state):
    state.grad_accum = 2


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"objective": classify, "loss": F.cross_entropy}, ConfigError, "objective takes the place of loss"),
        ({"objective": lambda outputs, targets: 0}, ConfigError, r"function of \(model, batch, state\)"),
        ({"objective": lambda *_: None}, ConfigError, "returned None"),
        ({"objective": assigns}, StateAccessError, "read-only"),
        ({"phases": [Phase("a", classify, sgd)]}, ConfigError, "phases takes the place of optimizers"),
        ({"phases": [Phase("a", classify, sgd)] * 2}, ConfigError, "Two phases are called 'a'"),
        ({"phases": [classify]}, ConfigError, "no Phase instance"),
        (
            {"objective": classify, "algorithms": [Do(Event.AFTER_FORWARD, Access(writes={"outputs"}))]},
            ConflictError,
            "has taken its loss",
        ),
        (
            {"objective": classify, "optimizers": lambda m: [torch.optim.LBFGS(m[0].parameters()), sgd(m[2])]},
            ConfigError,
            "a Phase of its own",
        ),
        ({"objective": classify, "companions": [nn.ReLU()]}, ConfigError, "dict with names"),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        make_trainer(**{"loss": None} | options).fit()


def test_a_companion_that_is_a_part_of_training_is_refused_and_left_alone():
    model, other = mlp(), mlp()
    with pytest.raises(ConfigError, match="'teacher' shares its part '0' with the model"):
        make_trainer(model, companions={"teacher": nn.Sequential(model[0])})
    with pytest.raises(ConfigError, match="nothing trains a companion"):
        make_trainer(model, companions={"teacher": other}, optimizers=sgd(nn.ModuleList([model, other])))
    assert all(each.requires_grad for each in (*model.parameters(), *other.parameters()))


def test_a_companion_may_share_memory_only_with_frozen_parameters():
    model, teacher = mlp(), mlp()
    teacher.load_state_dict(model.state_dict(), assign=True)
    with pytest.raises(ConfigError, match=r"'teacher' has '0\.weight' in the same memory"):
        make_trainer(model, companions={"teacher": teacher})
    model[0].requires_grad_(False)
    teacher[-1] = copy.deepcopy(teacher[-1])
    make_trainer(model, companions={"teacher": teacher}).fit()
    assert_same_bits(weights(teacher), weights(mlp()))


def test_a_companion_is_stored_once_and_left_out_of_exports(tmp_path):
    from safetensors.torch import load_file

    from stretto import Checkpoints

    teacher = mlp(1, batch_norm=True)
    before = copy.deepcopy(teacher)

    def distil(model, batch, state):
        return F.mse_loss(model(batch[0]), state.companions["teacher"](batch[0]))

    options = {"companions": {"teacher": teacher}, "run_dir": tmp_path, "checkpoints": Checkpoints("1ba", keep=4)}
    trainer = make_trainer(loss=None, objective=distil, **options)
    trainer.fit()
    assert_same_bits(teacher, before)
    stored = [each for file in tmp_path.rglob("*.safetensors") for each in load_file(file).values()]
    assert sum(each.shape == (16, 6) and torch.equal(each, teacher[0].weight) for each in stored) == 1
    trainer.export(tmp_path / "out.safetensors")
    assert load_file(tmp_path / "out.safetensors").keys() == mlp().state_dict().keys()


def test_an_undeclared_write_to_a_companion_is_caught():
    teacher = mlp()
    with pytest.raises(StateAccessError, match="companions"):
        make_trainer(
            companions={"teacher": teacher},
            algorithms=[Do(Event.BATCH_END, Access(), lambda state: teacher[0].weight.add_(1))],
        ).fit()
