import math
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_swa_avg_fn

from stretto import Access, Checkpoints, ConfigError, ConflictError, Event, Trainer
from stretto.algorithms import EMA, SWA, MagnitudePruning, WeightClipping
from stretto.functional import averaged_weights, update_average
from stretto.testing import check_algorithm
from tests.optim.reference import with_bad_batch
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp, weights

pytestmark = pytest.mark.filterwarnings("ignore:Discarded step")

each_average = pytest.mark.parametrize("average", [lambda: EMA(0.9), lambda: SWA(start="0ba")], ids=["EMA", "SWA"])


class Unsized:
    def __iter__(self):
        return iter(batches())


def counting(algorithm, dtype=torch.float32, **arguments):
    """A run whose one weight goes 0, 1, 2, ..., and whose evaluation loss is minus that weight."""
    model = nn.Linear(1, 1, bias=False, dtype=dtype)
    nn.init.zeros_(model.weight)
    data = [(torch.ones(1, 1, dtype=dtype), torch.zeros(1))]
    defaults = {"train_dataloader": data, "eval_dataloader": data, "eval_interval": "1000ba"}
    return make_trainer(
        model,
        loss=lambda outputs, targets: -outputs.mean(),
        optimizers=torch.optim.SGD(model.parameters(), lr=1.0),
        algorithms=algorithm,
        **defaults | arguments,
    )


def evaluated_weight(trainer):
    return -trainer.evaluate()["eval/loss"]


def exported(trainer, folder):
    trainer.export(folder / "out.safetensors")
    return {name: tensor.clone() for name, tensor in load_file(folder / "out.safetensors").items()}


def history():
    return Watch("batch_end", lambda state: weights(state.model))


@pytest.mark.parametrize(
    ("algorithm", "reference", "first"),
    [(EMA(0.8), get_ema_avg_fn(0.8), 0), (SWA(start="3ba"), get_swa_avg_fn(), 3)],
    ids=["EMA", "SWA"],
)
def test_the_average_is_that_of_torch_and_training_never_sees_it(algorithm, reference, first, tmp_path):
    seen, plain = history(), make_trainer(mlp(batch_norm=True), max_duration="2ep")
    arguments = {"max_duration": "2ep", "eval_dataloader": batches(1), "eval_interval": "1ba"}
    trainer = make_trainer(mlp(batch_norm=True), algorithms=algorithm, callbacks=seen, **arguments)
    trainer.fit(), plain.fit()
    assert_same_bits(trainer.state.model, plain.state.model)

    twin = mlp(batch_norm=True)
    theirs = AveragedModel(twin, avg_fn=reference, use_buffers=True)
    for each in [weights(twin), *seen.seen][first:]:
        twin.load_state_dict(each | {"1.num_batches_tracked": torch.tensor(0)})
        theirs.update_parameters(twin)
    expected = theirs.module.state_dict() | {"1.num_batches_tracked": torch.tensor(8)}
    torch.testing.assert_close(exported(trainer, tmp_path), dict(expected))


def test_a_checkpoint_taken_at_an_evaluation_resumes_from_the_training_weights(tmp_path):
    arguments = {"run_dir": tmp_path, "eval_interval": "2ba", "max_duration": "3ba"}
    first = counting(EMA(0.5), callbacks=Watch("eval_start", lambda state: state.request_stop()), **arguments)
    assert first.fit().batch == 2
    assert first.state.eval_metrics["eval/loss"] == -1.25
    second = counting(EMA(0.5), **arguments)
    assert evaluated_weight(second) == 1.25
    second.fit()
    assert (second.state.model.weight.item(), evaluated_weight(second)) == (3, 2.125)


@each_average
def test_the_exported_best_checkpoint_gives_the_loss_that_was_logged_for_it(average, tmp_path):
    data, policy = batches(2, seed=1), Checkpoints(keep=1, best="eval/loss", mode="max")
    arguments = {"eval_dataloader": data, "eval_interval": "2ba", "max_duration": "6ba", "algorithms": average()}
    seen = history()
    make_trainer(mlp(batch_norm=True), run_dir=tmp_path, checkpoints=policy, callbacks=seen, **arguments).fit()
    best = max(metrics_lines(tmp_path), key=lambda line: line["eval/loss"])
    assert best["batch"] < 6
    policy = Checkpoints(weights_from=min((tmp_path / "checkpoints").iterdir()))
    model = mlp(2, batch_norm=True)
    model.load_state_dict(exported(make_trainer(mlp(1, batch_norm=True), checkpoints=policy), tmp_path))
    assert make_trainer(model).evaluate(data)["eval/loss"] == best["eval/loss"]
    assert not torch.equal(model[0].weight, seen.seen[best["batch"] - 1]["0.weight"])


@each_average
def test_a_trainer_that_only_reads_a_run_exports_the_average(average, tmp_path):
    trainer = make_trainer(algorithms=average(), run_dir=tmp_path)
    trainer.fit()
    reader = Trainer(model=mlp(1), algorithms=average(), run_dir=tmp_path, device="cpu")
    assert_same_bits(exported(reader, tmp_path), exported(trainer, tmp_path))


@each_average
@pytest.mark.parametrize("position", [0, 2, 4])
def test_a_discarded_step_does_not_move_the_average(average, position, tmp_path):
    results = []
    for data in (batches(), with_bad_batch(batches(), position)):
        trainer = make_trainer(mlp(batch_norm=True), algorithms=average(), train_dataloader=data)
        trainer.fit()
        results.append(exported(trainer, tmp_path))
    assert_same_bits(*results)


@each_average
def test_pruned_weights_are_evaluated_and_exported_as_zeros(average, tmp_path):
    seen = Watch("eval_start", lambda state: state.model[0].weight == 0)
    algorithms = [average(), MagnitudePruning(0.5)]
    trainer = make_trainer(algorithms=algorithms, max_duration="3ep", eval_dataloader=batches(1), callbacks=seen)
    trainer.fit()
    raw, out = trainer.state.model[0].weight, exported(trainer, tmp_path)["0.weight"]
    assert (raw == 0).float().mean() == 0.5
    assert torch.equal(out == 0, raw == 0) and torch.equal(seen.seen[-1], raw == 0)
    assert not torch.equal(out, raw)


def test_without_pruning_a_weight_that_happens_to_be_zero_is_averaged():
    trainer = counting(EMA(0.5), max_duration="2ba")
    nn.init.constant_(trainer.state.model.weight, -2)
    trainer.fit()
    assert (trainer.state.model.weight.item(), evaluated_weight(trainer)) == (0, -0.75)


@each_average
@pytest.mark.parametrize(("low", "high"), [(-0.05, 0.05), (0.1, 0.2)])
@pytest.mark.parametrize("data", [batches(), with_bad_batch(batches(), 0)], ids=["clean", "first discarded"])
def test_the_average_of_clipped_weights_is_within_their_bounds(average, low, high, data, tmp_path):
    trainer = make_trainer(algorithms=[average(), WeightClipping((low, high))], train_dataloader=data)
    trainer.fit()
    assert all(torch.equal(each, each.clamp(low, high)) for each in exported(trainer, tmp_path).values())


def test_a_bound_that_is_added_on_a_resume_starts_the_average_again(tmp_path):
    counting(EMA(0.9), max_duration="20ba", run_dir=tmp_path).fit()
    policy = Checkpoints(allow_changes=True)
    trainer = counting([EMA(0.9), WeightClipping(2)], max_duration="22ba", run_dir=tmp_path, checkpoints=policy)
    trainer.fit()
    assert evaluated_weight(trainer) == 2


def test_a_fact_that_an_average_may_break_is_refused():
    checkpointer = Do(Event.AFTER_STEP, Access(writes={"parameters"}, establishes={"parameters:binary"}))
    checkpointer.access[Event.BATCH_END] = Access(requires={"parameters:binary"})
    with pytest.raises(ConflictError, match="parameters:binary.*EMA breaks it"):
        make_trainer(algorithms=[EMA(), checkpointer])
    with pytest.raises(ConflictError, match="EMA and SWA both replace"):
        make_trainer(algorithms=[EMA(), SWA()])


def test_half_precision_weights_are_averaged_in_full():
    trainer = counting(EMA(0.999), torch.bfloat16, max_duration="100ba", precision="bf16-true")
    nn.init.constant_(trainer.state.model.weight, 128)
    trainer.fit()  # Each update is below 0.1, and bfloat16 counts in ones here.
    expected = 128 + sum(0.001 * 0.999 ** (100 - step) * step for step in range(1, 101))
    assert evaluated_weight(trainer) == round(expected) == 133


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        (SWA(), (6 + 7 + 8) / 3),
        (SWA(start="3sp", every="2ep"), (4 + 6 + 8) / 3),
        (EMA(0.5, start="6ba"), 7.25),
        (EMA(0.5, every="0.5dur"), 5),
    ],
)
def test_start_and_every_take_any_unit(algorithm, expected):
    trainer = counting(algorithm, max_duration="8ba")
    trainer.fit()
    assert evaluated_weight(trainer) == pytest.approx(expected)


def test_epochs_of_unknown_length_are_averaged_at_their_ends(tmp_path):
    seen = history()
    swa = SWA(start="2ep", every="1ep")
    trainer = make_trainer(algorithms=swa, train_dataloader=Unsized(), max_duration="3ep", callbacks=seen)
    trainer.fit()
    expected = (seen.seen[7]["0.weight"] + seen.seen[11]["0.weight"]) / 2
    torch.testing.assert_close(exported(trainer, tmp_path)["0.weight"], expected)


@pytest.mark.parametrize("stop", range(1, 8))
def test_a_resume_between_the_start_and_the_first_update_does_not_begin_the_average(stop, tmp_path):
    for steps in (stop, 8):
        trainer = counting(EMA(0.5, start="2ba", every="4ba"), max_duration=f"{steps}ba", run_dir=tmp_path)
        with warnings.catch_warnings(action="ignore"):  # The shorter run may end before anything is averaged.
            trainer.fit()
    assert evaluated_weight(trainer) == (4 + 8) / 2


def test_a_run_that_is_made_longer_drops_the_average_of_its_old_end(tmp_path):
    counting(SWA(), max_duration="4ba", run_dir=tmp_path).fit()
    trainer = counting(SWA(), max_duration="12ba", run_dir=tmp_path, eval_interval="6ba")
    trainer.fit()
    assert [-line["eval/loss"] for line in metrics_lines(tmp_path) if "eval/loss" in line] == [3.5, 6, 10.5]


def test_a_run_that_ends_before_the_start_warns():
    with pytest.warns(UserWarning, match="before SWA averaged anything"):
        counting(SWA(start="9ba"), max_duration="2ba").fit()


def test_frozen_parameters_and_other_buffers_take_no_copy_and_infinities_survive():
    model, average = mlp(batch_norm=True), {}
    model[0].requires_grad_(False)
    model.register_buffer("mask", torch.full((2,), -math.inf))
    model[3].bias.data[0] = -math.inf
    before = weights(model)
    update_average(average, model, 0.5), update_average(average, model, 0.5)
    assert set(average) == {"1.weight", "1.bias", "1.running_mean", "1.running_var", "3.weight", "3.bias"}
    with averaged_weights(model, average):
        assert_same_bits(model, before)


def test_the_training_weights_come_back_after_an_exception():
    model, average = mlp(), {}
    update_average(average, mlp(1), 1)
    with pytest.raises(ZeroDivisionError), averaged_weights(model, average):
        assert_same_bits(model, mlp(1))
        raise ZeroDivisionError
    assert_same_bits(model, mlp())


@each_average
def test_lazy_layers_join_once_they_exist(average, tmp_path):
    trainer = make_trainer(nn.Sequential(nn.LazyLinear(3)), algorithms=average())
    trainer.fit()
    assert not torch.equal(exported(trainer, tmp_path)["0.weight"], trainer.state.model[0].weight)


@each_average
def test_the_average_resumes_to_the_bit(average, tmp_path):
    def run(folder, duration):
        trainer = make_trainer(mlp(batch_norm=True), algorithms=average(), run_dir=folder, max_duration=duration)
        trainer.fit()
        return exported(trainer, tmp_path)

    run(tmp_path / "broken", "3ba")
    assert_same_bits(run(tmp_path / "broken", "7ba"), run(tmp_path / "whole", "7ba"))


@pytest.mark.parametrize("kind", [EMA, SWA])
def test_the_defaults_pass_the_checks(kind):
    check_algorithm(kind)


@pytest.mark.parametrize("arguments", [{"decay": 1}, {"decay": -0.1}, {"decay": "0.9"}, {"start": 5}, {"every": "0ba"}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        EMA(**arguments)
