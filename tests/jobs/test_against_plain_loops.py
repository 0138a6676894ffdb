"""Each kind of job gives a plain loop's weights however it is split, and resumes to the same bits."""

import pytest
import torch

from stretto import ConfigError
from tests.jobs.jobs import distillation, dpo, gan, lbfgs, made, target_network, wgan_gp
from tests.processes import outcomes_on, run_on
from tests.support import assert_same_bits, metrics_lines

JOBS = [gan, distillation, dpo, target_network, wgan_gp, lbfgs]


def check(job, folder, **options):
    unbroken = made(job).trainer(grad_accum=2, run_dir=folder / "unbroken", **options)
    unbroken.fit()
    weights, losses = made(job).by_hand()
    torch.testing.assert_close(dict(unbroken.snapshot().weights), dict(weights), rtol=1e-4, atol=2e-5)
    assert {name: unbroken.state.eval_metrics[name] for name in losses} == pytest.approx(losses, rel=1e-4)

    made(job).trainer(3, grad_accum=2, run_dir=folder / "broken", **options).fit()
    resumed = made(job, seed=1).trainer(grad_accum=2, run_dir=folder / "broken", **options)
    resumed.fit()
    assert_same_bits(resumed.snapshot().weights, unbroken.snapshot().weights)
    assert resumed.state.eval_metrics == unbroken.state.eval_metrics


@pytest.mark.parametrize("job", JOBS)
def test_one_process(job, tmp_path):
    check(job, tmp_path)


def check_all(jobs, folder, parallel):
    for job in jobs:
        check(job, folder / job.__name__, parallel=parallel)


@pytest.mark.parametrize(("parallel", "jobs"), [("ddp", JOBS), ("fsdp", JOBS[:4])])
def test_two_processes(parallel, jobs, tmp_path):
    run_on(2, check_all, jobs, tmp_path, parallel)


def fit_sharded(job):
    made(job).trainer(parallel="fsdp").fit()


@pytest.mark.parametrize(("job", "reason"), [(wgan_gp, "create_graph=True"), (lbfgs, "LBFGS needs whole parameters")])
def test_what_fsdp_would_get_wrong_is_refused(job, reason):
    for outcome in outcomes_on(2, fit_sharded, job):
        assert isinstance(outcome, ConfigError) and reason in str(outcome)


def test_an_unsplit_gan_has_the_plain_loops_bits_and_logs_each_phase(tmp_path):
    job = made(wgan_gp)
    job.turns = [(name, objective, sgd(name), every) for name, objective, _, every in job.turns]
    plain = made(wgan_gp)
    plain.turns = job.turns
    job.trainer(run_dir=tmp_path, log_interval="1ba").fit()
    assert_same_bits(job.model, plain.by_hand()[0])
    lines = metrics_lines(tmp_path)
    assert ["train/generator/loss" in line for line in lines] == [False, True] * 3
    for line in lines:
        game, penalty = line["train/critic/loss/game"], line["train/critic/loss/penalty"]
        assert line["train/critic/loss"] == pytest.approx(game + 10 * penalty) and "train/loss" not in line


def sgd(part):
    return lambda model: torch.optim.SGD(model[part].parameters(), lr=0.125)
