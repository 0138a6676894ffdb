from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler

from stretto import Chain, CheckpointError, Checkpoints, ComposableScheduler, Loader, Trainer
from stretto.algorithms import GradientClipping, HyperparameterSchedule
from stretto.reporting.describe import plain
from stretto.run.description import differences
from stretto.schedules import Cosine, Linear
from tests.checkpoint.runs import facts, folder, saved_steps
from tests.resume.workload import Augmented, Jitter, logged, make_run, stop_after
from tests.support import Watch, assert_same_bits, batches, make_trainer, mlp, weights

ALLOW = Checkpoints(allow_changes=True)


def fitted(trainer):
    trainer.fit()
    return trainer


def contents(run_dir):
    return {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}


def adamw(**options):
    return lambda model: AdamW(model.parameters(), **({"lr": 0.01} | options))


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"seed": 1}, "seed: was 0, is now 1"),
        ({"optimizers": adamw(lr=0.5)}, "optimizers[0].groups[0].lr: was 0.01, is now 0.5"),
        ({"optimizers": adamw(betas=(0.5, 0.999))}, "betas[0]: was 0.9, is now 0.5"),
        ({"optimizers": lambda model: SGD(model.parameters(), lr=0.01)}, "class: was AdamW, is now SGD"),
        ({"schedulers": Cosine(warmup="3ba", until="12ba")}, "warmup='3ba'"),
        ({"schedulers": None}, "schedulers[0]: was"),
        ({"algorithms": [Jitter(0.5)]}, "algorithms.Jitter.size: was 0.01, is now 0.5"),
        ({"algorithms": []}, "is now (none)"),
        ({"algorithms": [Chain(Jitter(), GradientClipping(1.0))]}, "algorithms.GradientClipping: was (none)"),
    ],
)
def test_a_changed_experiment_is_refused_with_both_ways_on(tmp_path, change, line):
    make_run(tmp_path, stop=3).fit()
    before, model = contents(tmp_path), mlp(dropout=0.2, batch_norm=True)
    with pytest.raises(CheckpointError, match="(?s)new run_dir.*allow_changes=True") as refusal:
        make_run(tmp_path, model=model, **change)
    assert line in str(refusal.value)
    assert contents(tmp_path) == before
    assert_same_bits(model, mlp(dropout=0.2, batch_norm=True))

    make_run(tmp_path, stop=5, checkpoints=ALLOW, **change).fit()
    assert make_run(tmp_path, **change).fit().batch == 10  # The new settings are now the run's own.


@pytest.mark.parametrize(
    ("before", "after"), [({"0": 0.5}, {"2": 0.5}), (partial(round, 1.5), partial(round, 1.5, ndigits=1))]
)
def test_a_new_key_inside_an_algorithms_argument_is_a_change(tmp_path, before, after):
    def make(argument):
        (jitter := Jitter()).size = argument
        jitter.match = lambda event, state: False
        return make_trainer(algorithms=[jitter], run_dir=tmp_path)

    make(before).fit()
    with pytest.raises(CheckpointError, match=r"Jitter.size.\w+: was \(none\)"):
        make(after)


def test_a_schedule_among_the_arguments_is_compared_by_its_own(tmp_path):
    def make(final):
        return make_trainer(algorithms=[HyperparameterSchedule(schedule=Cosine(final))], run_dir=tmp_path)

    make(0.1).fit()
    assert make(0.1).state.step == 4
    with pytest.raises(CheckpointError, match=r"schedule.final: was 0.1, is now 0.5"):
        make(0.5)
    assert not list(differences("Cosine", plain(Cosine()))) and list(differences("Linear", plain(Cosine())))


def test_moving_a_parameter_to_another_group_is_a_change(tmp_path):
    def make(decayed):
        parameters = list((model := mlp()).parameters())
        groups = [{"params": [parameters.pop(decayed)], "weight_decay": 0.1}, {"params": parameters}]
        return make_trainer(model, optimizers=AdamW(groups), run_dir=tmp_path)

    make(0).fit()
    with pytest.raises(CheckpointError, match=r"groups\[0\].parameters: was 0.weight, is now 2.weight"):
        make(2)


def test_intervals_callbacks_and_the_order_of_the_list_may_change_and_move_no_weight(tmp_path):
    make_run(tmp_path, stop=3, algorithms=[Jitter(), GradientClipping(1.0)]).fit()
    changes = {"log_interval": "1ep", "eval_interval": "1ba", "checkpoints": Checkpoints(every="2ba")}
    algorithms, callbacks = [GradientClipping(1.0), Jitter()], [Watch("batch_end", lambda state: torch.rand(()))]
    resumed = fitted(make_run(tmp_path, algorithms=algorithms, callbacks=callbacks, **changes))
    assert_same_bits(resumed.state.model, fitted(make_run(None, algorithms=[Jitter(), algorithms[0]])).state.model)


@pytest.mark.parametrize(("before", "after", "scale"), [("fp16", "fp32", 1), ("bf16", "fp16", 2**17)])
def test_the_precision_may_change(tmp_path, before, after, scale):
    make_run(tmp_path, stop=3, precision=before).fit()
    resumed = make_run(tmp_path, precision=after)
    assert (resumed.state.precision, resumed.state.scaler.scale, resumed.fit().batch) == (after, scale, 10)


def test_with_allow_changes_the_next_update_uses_the_scripts_rate_and_the_saved_momentum(tmp_path):
    def make(lr, steps, **arguments):
        (model := nn.Linear(1, 1, bias=False)).weight.data.zero_()
        return make_trainer(
            model,
            loss=lambda outputs, targets: outputs.mean(),
            optimizers=SGD(model.parameters(), lr=lr, momentum=0.5),
            train_dataloader=[(torch.ones(1, 1), torch.zeros(1))],
            max_duration=f"{steps}ba",
            run_dir=tmp_path,
            **arguments,
        )

    make(0.1, 1).fit()
    assert fitted(make(0.01, 2, checkpoints=ALLOW)).state.model.weight.item() == pytest.approx(-0.1 - 0.01 * 1.5)


LINEAR = {
    "pure": lambda optimizer, steps: Linear(until=f"{steps}ba"),
    "torch": lambda optimizer, steps: ComposableScheduler(lr_scheduler.LinearLR(optimizer, 1, 0, steps), "batch"),
}


@pytest.mark.parametrize("kind", LINEAR)
@pytest.mark.parametrize(
    ("change", "rates"),
    [({"seed": 1}, [0.08, 0.07]), ({"lr": 0.2}, [0.16, 0.14]), ({"steps": 5}, [0.06, 0.04])],
    ids=["seed", "rate", "schedule"],
)
def test_with_allow_changes_a_schedule_is_where_the_scripts_values_put_it(tmp_path, kind, change, rates):
    def fit(stop, lr=0.1, steps=10, seed=0):
        optimizer = SGD((model := mlp()).parameters(), lr=lr)
        arguments = {"optimizers": optimizer, "schedulers": LINEAR[kind](optimizer, steps), "log_interval": "1ba"}
        make_trainer(
            model, seed=seed, run_dir=tmp_path, checkpoints=ALLOW, callbacks=stop_after(stop), **arguments
        ).fit()

    fit(2)
    fit(None, **change)
    assert [line["lr"] for line in logged(tmp_path)] == pytest.approx([0.1, 0.09, *rates])


@pytest.mark.parametrize("policy", [Checkpoints(), ALLOW])
def test_another_model_is_refused_with_its_keys_and_shapes(tmp_path, policy):
    make_trainer(run_dir=tmp_path).fit()
    with pytest.raises(CheckpointError, match="from another model") as refusal:
        make_trainer(nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3)), run_dir=tmp_path, checkpoints=policy)
    for line in ("0.weight: saved with shape (16, 6), but (8, 6)", "1.bias: in the model", "2.bias: saved, but not"):
        assert line in str(refusal.value)


def test_other_data_is_refused(tmp_path):
    make_run(tmp_path, stop=3).fit()
    with pytest.raises(CheckpointError, match="number of samples was 18 and is now 17"):
        make_run(tmp_path, train_dataloader=Loader(torch.utils.data.Subset(Augmented(), range(17)), 4))


def test_a_finished_run_that_is_given_more_epochs_runs_only_those(tmp_path):
    make_run(tmp_path).fit()
    longer = fitted(make_run(tmp_path, max_duration="4ep", callbacks=[ends := Watch("epoch_end", lambda s: s.epoch)]))
    assert ends.seen == [3, 4]
    assert_same_bits(longer.state.model, fitted(make_run(None, max_duration="4ep")).state.model)


@pytest.mark.parametrize("duration", ["10ba", "7ba"])
def test_the_duration_counts_from_the_very_start_and_a_finished_run_says_so(tmp_path, capsys, duration):
    make_run(tmp_path, stop=6, max_duration="10ba").fit()
    assert make_run(tmp_path, max_duration="10ba").fit().batch == 10
    before, starts = contents(tmp_path), Watch("fit_start", lambda state: state.step)
    assert make_run(tmp_path, max_duration=duration, callbacks=[starts], progress=True).fit().batch == 10
    assert "The run has finished" in "".join(capsys.readouterr())
    assert not starts.seen and contents(tmp_path) == before


@pytest.mark.parametrize("name", ["", "checkpoints", "checkpoints/ba000000000003"])
def test_start_from_continues_another_run_and_leaves_it_alone(tmp_path, name):
    make_run(parent := tmp_path / "parent", stop=3).fit()
    before, policy = contents(parent), Checkpoints(start_from=parent / name)
    make_run(child := tmp_path / "child", stop=6, checkpoints=policy).fit()
    resumed = make_run(child, checkpoints=policy)
    assert resumed.state.step == 6  # Its own checkpoint wins from now on.
    whole = fitted(make_run(tmp_path / "whole"))
    assert_same_bits(fitted(resumed).state.model, whole.state.model)
    assert logged(parent) + logged(child) == logged(tmp_path / "whole")
    assert contents(parent) == before
    assert facts(child)["resumes"][0]["checkpoint"] == str(folder(parent, 3))


def test_start_from_guards_the_settings_too(tmp_path):
    make_run(tmp_path, stop=3).fit()
    with pytest.raises(CheckpointError, match="(?s)seed: was 0.*weights_from"):
        make_run(tmp_path / "child", seed=1, checkpoints=Checkpoints(start_from=tmp_path))


def test_weights_from_takes_nothing_else(tmp_path):
    pretrained = fitted(make_trainer(mlp(1), run_dir=tmp_path / "first")).state.model
    policy = Checkpoints(weights_from=tmp_path / "first")
    for stop in (2, None):
        tuned = make_trainer(seed=5, run_dir=tmp_path / "second", checkpoints=policy, callbacks=stop_after(stop))
        assert tuned.state.step == (0 if stop else 2)
        tuned.fit()
    assert_same_bits(tuned.state.model, fitted(make_trainer(pretrained, seed=5)).state.model)


@pytest.mark.parametrize("argument", ["start_from", "weights_from"])
def test_a_starting_point_that_is_not_there_is_an_error(tmp_path, argument):
    with pytest.raises(CheckpointError, match="no checkpoint.*misspelt"):
        make_trainer(run_dir=tmp_path, checkpoints=Checkpoints(**{argument: tmp_path / "misspelt"}))


def test_a_trainer_with_no_optimizer_evaluates_a_run(tmp_path):
    trained = fitted(make_trainer(seed=3, run_dir=tmp_path))
    reader = Trainer(model=mlp(1), loss=nn.CrossEntropyLoss(), run_dir=tmp_path, device="cpu")
    assert reader.evaluate(batches()) == trained.evaluate(batches())


def test_a_trainer_with_no_optimizer_refuses_a_folder_with_no_checkpoint(tmp_path):
    """It would otherwise predict with untrained weights."""
    with pytest.raises(CheckpointError, match="no checkpoint.*misspelt"):
        Trainer(model=mlp(), run_dir=tmp_path / "misspelt", device="cpu")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("no_trial_evaluation")
def test_the_best_checkpoint_holds_the_weights_that_earned_its_score(tmp_path):
    scores, seen = {2: float("nan"), 4: 0.5, 6: 0.9}, Watch("batch_end", lambda state: weights(state.model))
    make_trainer(
        max_duration="6ba",
        eval_dataloader=batches(1),
        eval_interval="2ba",
        metrics={"score": lambda outputs, targets: torch.tensor(scores[len(seen.seen)])},
        callbacks=[seen],
        run_dir=tmp_path,
        checkpoints=Checkpoints(every="2ba", keep=1, best="eval/score", mode="min"),
    ).fit()
    assert saved_steps(tmp_path) == [4, 6]
    assert_same_bits(make_trainer(checkpoints=Checkpoints(weights_from=folder(tmp_path, 4))).state.model, seen.seen[3])
