"""What every built-in algorithm promises. A new one joins by a line in `catalogue.BUILT_INS`."""

import re
from collections import Counter
from functools import cache
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from stretto import ConflictError, Event, LossScaleOptions, algorithms
from stretto.torch_private import compiler
from tests.algorithms.catalogue import (
    BUILT_INS,
    ON_TOKENS,
    RECIPES,
    ROUNDING,
    SAME_ARITHMETIC,
    distance,
    outcome,
    stop_after,
    trained,
    trainer_with,
)
from tests.processes import run_on
from tests.support import Watch, assert_same_bits, weights

pytestmark = pytest.mark.filterwarnings("error:.*found no", "ignore:Discarded step")
each_built_in = pytest.mark.parametrize("name", algorithms.__all__)

DEPENDS_ON_THE_SPLIT = {
    "GhostBatchNorm": "its ghost batches are cut from each microbatch",
    "StochasticDepth": "its masks are drawn for each microbatch, as dropout's are",
}
DEPENDS_ON_THE_PROCESSES = DEPENDS_ON_THE_SPLIT | {
    **dict.fromkeys(("ColOut", "CutOut", "RandAugment"), "each process makes its own draws"),
    **dict.fromkeys(("CutMix", "MixUp"), "samples are paired within a process"),
    "SelectiveBackprop": "samples are ranked within a process",
}
# They never touch the model, so they are sharded only in the run that has all the others.
ON_BATCHES = {"AugmentationSchedule", "ColOut", "CutMix", "CutOut", "MixUp", "ProgressiveResizing", "RandAugment"}
REFUSED_UNDER_FSDP = {
    "AdversarialTraining": "every use of the model needs all",
    "SelectiveBackprop": "every use of the model needs all",
    "ChannelsLast": "needs whole parameters",
    "MagnitudePruning": "needs whole parameters",
}


@cache
def usual(name):
    return trained([name])


def without_noise(name):
    """A model with no dropout, and with no BatchNorm unless the method needs one."""
    return {"independent": name != "GhostBatchNorm", "dropout": 0, "tokens": name in ON_TOKENS}


def test_every_built_in_is_in_the_catalogue_and_in_a_recipe():
    classes = {name: getattr(algorithms, name) for name in algorithms.__all__}
    assert {name: type(make()) for name, make in BUILT_INS.items()} == classes
    assert set().union(*RECIPES.values()) == set(classes)


@pytest.mark.parametrize("name", sorted(set(algorithms.__all__) - SAME_ARITHMETIC))
def test_it_changes_the_run_under_the_strict_audit(name):
    assert distance(usual(name), trained([], tokens=name in ON_TOKENS)) > 100 * ROUNDING


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("ActivationCheckpointing", "aten::convolution"),
        ("ChannelsLast", "aten::contiguous"),
        ("OneDNNLinear", "mkldnn::_linear_pointwise"),
    ],
)
def test_a_method_for_speed_or_memory_changes_the_work_and_not_the_result(name, operator):
    results, calls = [], []
    for names in ([name], []):
        trainer = trainer_with(names, max_duration="2ba", audit="off")
        with torch.autograd.profiler.profile() as profile:
            outcome(trainer)
        calls.append(Counter(event.name for event in profile.function_events)[operator])
        results.append(trained(names))
    assert calls[0] > calls[1]
    assert distance(*results) < ROUNDING


@each_built_in
def test_it_resumes_to_the_bit_inside_an_epoch_and_at_the_end_of_one(name, tmp_path):
    for last in (1, 4, 6):
        trainer = trainer_with([name], run_dir=tmp_path, callbacks=stop_after(1, 4), audit="off")
        resumed = outcome(trainer)
        assert trainer.state.step == last
    assert_same_bits(resumed, usual(name))


@each_built_in
def test_an_instance_starts_afresh_in_a_new_trainer_and_carries_on_in_a_second_fit(name):
    used = BUILT_INS[name]()
    trained([name], algorithms=used, max_duration="3ba", seed=1, audit="off")
    trainer = trainer_with([name], algorithms=used, callbacks=stop_after(3), audit="off")
    outcome(trainer)
    assert trainer.state.step == 3
    trainer.evaluate()
    assert_same_bits(outcome(trainer), usual(name))


@each_built_in
def test_splitting_the_batch_changes_only_the_rounding(name):
    whole, split = (trained([name], grad_accum=parts, audit="off", **without_noise(name)) for parts in (1, 3))
    assert distance(whole, split) > ROUNDING if name in DEPENDS_ON_THE_SPLIT else distance(whole, split) < ROUNDING


@each_built_in
def test_fp16_discards_the_steps_that_overflow_and_then_follows_fp32(name):
    def spoil_the_first_two(outputs, targets):
        return torch.nn.functional.cross_entropy(outputs, targets) * (torch.inf if exact.state.step < 2 else 1)

    half = trainer_with([name], precision="fp16", scaler=LossScaleOptions(initial=2**30, backoff=2**-10))
    exact = trainer_with([name], loss=spoil_the_first_two, audit="off")
    # Which way an element is attacked, or whether it is pruned, can turn on a rounding.
    assert distance(outcome(half), outcome(exact)) < 0.005
    assert half.state.scaler.skipped_steps == exact.state.scaler.skipped_steps == 2


def shared_run(name, names=None, **arguments):
    """The third and last batch of the first epoch has one sample, so a second process has none."""
    names = [name] if names is None else names
    samples = 4 + 6 + 1 if name == "BatchSizeRamp" else 8 + 8 + 1
    return trainer_with(names, samples=samples, max_duration="4ba", **without_noise(name) | arguments)


@mock.patch("stretto.loop.fit.try_evaluation", lambda run: None)  # It takes a sixth of the time, and leaves no trace.
def train_each(folder):
    results = {}
    for name in algorithms.__all__:
        steps = Watch(Event.AFTER_DATALOADER, lambda state: state.step)
        replicated = shared_run(name, callbacks=steps, audit="off")
        results[name] = {"ddp": outcome(replicated), "own": weights(replicated.state.model), "steps": steps.seen}
        for parallel in ("ddp",) if name in ON_BATCHES else ("fsdp", "ddp"):
            try:
                arguments = {"parallel": parallel, "run_dir": folder / name, "callbacks": stop_after(2)}
                outcome(shared_run(name, audit="off", **arguments))
                results[name]["resumed"] = outcome(shared_run(name, **arguments))
                break
            except ConflictError as error:
                results[name]["refusal"] = str(error)
    return results


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    return run_on(2, train_each, tmp_path_factory.mktemp("runs"), timeout=220)


@each_built_in
def test_two_processes_keep_equal_weights_when_one_has_no_batch(name, two_processes):
    first, second = (each[name] for each in two_processes)
    assert len(second["steps"]) < len(first["steps"]) == 4
    assert_same_bits([first["own"], first["ddp"]], [second["own"], second["ddp"]])
    if name in DEPENDS_ON_THE_PROCESSES:
        assert distance(first["ddp"], outcome(shared_run(name, [], audit="off"))) > 100 * ROUNDING
    else:
        assert distance(first["ddp"], outcome(shared_run(name, audit="off"))) < ROUNDING


@each_built_in
def test_two_processes_resume_under_fsdp_as_they_train_under_ddp_or_are_told_why_not(name, two_processes):
    for results in (each[name] for each in two_processes):
        if name in REFUSED_UNDER_FSDP:
            assert re.match(f'{name} .*{REFUSED_UNDER_FSDP[name]}.*\nPass parallel="ddp"', results["refusal"])
            assert_same_bits(results["resumed"], results["ddp"])
        else:
            assert "refusal" not in results
            assert distance(results["resumed"], results["ddp"]) < ROUNDING


def resume_all_together(folder):
    for parallel, left_out in (("ddp", ()), ("fsdp", REFUSED_UNDER_FSDP)):
        names = sorted({*algorithms.__all__} - {"SWA", *ON_TOKENS, *left_out})
        arguments = {"parallel": parallel, "samples": 4 + 6 + 1, "max_duration": "4ba", "grad_accum": 2, "audit": "off"}
        for _ in range(2):
            resumed = trained(names, run_dir=folder / parallel, callbacks=stop_after(2), **arguments)
        assert distance(resumed, trained(names, **arguments)) == 0


def test_all_that_can_share_a_run_resume_to_the_bit_on_two_processes(tmp_path):
    run_on(2, resume_all_together, tmp_path)


@pytest.mark.parametrize("recipe", RECIPES)
def test_compiling_changes_only_the_rounding(recipe, monkeypatch):
    """By recipe, since a trace takes a second or more. No code is generated."""
    graphs, real = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options, **rest: real(f, backend=graphs, **rest))
    monkeypatch.setattr(compiler, "check_compiler", lambda device: None)
    torch.compiler.reset()
    eager, compiled = (
        trained(RECIPES[recipe], compile=flag, max_duration="3ba", audit="off") for flag in (False, True)
    )
    assert graphs.frame_count
    assert distance(eager, compiled) < ROUNDING
