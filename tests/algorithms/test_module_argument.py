"""Clipping and averaging of one part of the model, and what becomes of an average when training is interrupted."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import Access, ConfigError, ConflictError, Event
from stretto.algorithms import EMA, SWA, GradientClipping, WeightClipping
from tests.algorithms.test_weight_averaging import counting, evaluated_weight, exported
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp, weights


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


def for_each_part():
    return [
        *(GradientClipping(0.1, module="0"), GradientClipping(0.02, mode="value", module="2")),
        *(WeightClipping(0.3, module="0"), WeightClipping((0.01, 0.2), module="2")),
        *(EMA(0.5, module="0", warmup=True), SWA(start="0ba", module="2")),
    ]


def by_hand():
    """The weights, and those to evaluate, after an epoch with `for_each_part`."""
    model, history = mlp(), []
    optimizer = sgd(model)
    for inputs, targets in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        nn.utils.clip_grad_norm_(model[0].parameters(), 0.1)
        nn.utils.clip_grad_value_(model[2].parameters(), 0.02)
        optimizer.step()
        for name, parameter in model.named_parameters():
            parameter.data.clamp_(*((-0.3, 0.3) if name[0] == "0" else (0.01, 0.2)))
        history.append(weights(model))
    average = dict(history[0])
    for count, step in enumerate(history, 1):
        decay = min(0.5, (1 + count) / (10 + count))
        average = {name: decay * average[name] + (1 - decay) * step[name] for name in step}
    means = {name: torch.stack([step[name] for step in history]).mean(0) for name in average if name[0] == "2"}
    return weights(model), average | means


def test_each_part_is_clipped_and_averaged_by_itself_and_resumes(tmp_path):
    def fit(steps, run_dir):
        trainer = make_trainer(
            optimizers=sgd, algorithms=for_each_part(), max_duration=steps, run_dir=tmp_path / run_dir, grad_accum=2
        )
        trainer.fit()
        return weights(trainer.state.model), exported(trainer, tmp_path)

    whole = fit("4ba", "whole")
    torch.testing.assert_close(whole, by_hand())
    assert {"gradient_norm/0", "gradient_norm/2"} <= metrics_lines(tmp_path / "whole")[-1].keys()
    fit("2ba", "broken")
    assert_same_bits(fit("4ba", "broken"), whole)


def test_a_part_is_averaged_only_after_the_steps_that_update_it(tmp_path):
    def every_other_step(state):
        state.model[0].requires_grad_(state.step % 2 == 0)

    toggle, seen = Do(Event.BATCH_START, Access(writes={"trainable"}), every_other_step), []
    watch = Watch("batch_end", lambda state: seen.append(weights(state.model)))
    trainer = make_trainer(optimizers=sgd, algorithms=[toggle, EMA(0.5, module="0")], callbacks=watch)
    trainer.fit()
    first = (weights(mlp())["0.weight"] + seen[0]["0.weight"]) / 4 + seen[2]["0.weight"] / 2
    found = exported(trainer, tmp_path)
    torch.testing.assert_close(found["0.weight"], first)
    assert_same_bits(found["2.weight"], seen[-1]["2.weight"])


@pytest.mark.parametrize(
    ("algorithms", "error", "message"),
    [
        (lambda: [EMA(module="head")], ConfigError, "names no part of the model. Its submodules are: 0, 1, 2"),
        (lambda: [GradientClipping(module="1")], ConfigError, "1 has no parameters"),
        (lambda: [WeightClipping(1, module=nn.ReLU())], ConfigError, "a submodule's name"),
        (lambda: [EMA(module="0"), SWA(module="0")], ConflictError, "both act on the parameter"),
        (lambda: [EMA(module="0"), EMA()], ConflictError, "only one can"),
        (lambda: [GradientClipping(module="0"), GradientClipping()], ConflictError, "both act on the parameter"),
    ],
)
def test_a_wrong_module_is_refused_before_the_first_step(algorithms, error, message):
    watch = Watch("batch_start", lambda state: None)
    with pytest.raises(error, match=message):
        make_trainer(algorithms=algorithms(), callbacks=watch).fit()
    assert not watch.seen


def test_warmup_follows_its_formula_up_to_the_decay():
    trainer, average = counting(EMA(0.4, warmup=True), max_duration="8ba"), 0
    trainer.fit()
    for step in range(1, 9):
        average += (1 - min(0.4, (1 + step) / (10 + step))) * (step - average)
    assert evaluated_weight(trainer) == pytest.approx(average)


@pytest.mark.parametrize("module", [None, "0"])
def test_a_retry_after_a_failure_at_after_step_loses_no_update(module, tmp_path):
    def fit(failures):
        def fail(state):
            if state.step == 1 and failures:
                raise failures.pop()

        trainer = make_trainer(algorithms=[EMA(0.5, module=module), Do(Event.AFTER_STEP, Access(), fail, name="A")])
        if failures:
            with pytest.raises(OSError, match="once"):
                trainer.fit()
        trainer.fit()
        return exported(trainer, tmp_path)

    assert_same_bits(fit([OSError("once")]), fit([]))


@pytest.mark.parametrize("resumed", [False, True])
def test_weights_that_the_script_loads_take_the_place_of_the_average(resumed, tmp_path):
    trainer = counting(EMA(0.5), max_duration="2ba", run_dir=tmp_path)
    trainer.fit()
    if resumed:
        trainer = counting(EMA(0.5), max_duration="2ba", run_dir=tmp_path)
    model = trainer.state.model
    for weight, evaluated in [(2, 1.25), (10, 10), (2, 1.25), (10, 10)]:
        model.load_state_dict({"weight": torch.full((1, 1), weight)})
        assert evaluated_weight(trainer) == evaluated
    trainer.state.max_duration = "3ba"
    trainer.fit()
    assert evaluated_weight(trainer) == 10.5


def test_a_change_to_some_of_the_weights_is_told_and_a_cast_keeps_the_average(tmp_path):
    trainer = make_trainer(algorithms=EMA(0.5))
    trainer.fit()
    average = exported(trainer, tmp_path)
    trainer.state.model.double()
    assert_same_bits(exported(trainer, tmp_path), {name: each.double() for name, each in average.items()})
    trainer.state.model.float()[2].bias.data += 1
    with pytest.warns(RuntimeWarning, match="2.bias has changed since training"):
        assert_same_bits(exported(trainer, tmp_path), weights(trainer.state.model))
