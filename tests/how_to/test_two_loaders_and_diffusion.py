"""The programs of two how-tos match plain loops, and resume to the same bits."""

import copy
from functools import partial

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from stretto import Event
from tests.support import Watch, assert_same_bits


def each_batch():
    return Watch(Event.AFTER_DATALOADER, lambda state: state.batch)


def test_two_tasks_match_a_plain_loop(run_page):
    page = run_page("two-loaders", callbacks=[batches := each_batch()])
    model = page.initial
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in batches.seen:
        optimizer.zero_grad()
        sum(page.two_tasks(model, batch, None).values()).backward()
        optimizer.step()
    assert [len(batch["values"][0]) for batch in batches.seen] == [12, 12, 12, 4] * 6
    torch.testing.assert_close(page.model.state_dict(), model.state_dict())


def test_two_tasks_resume_to_the_same_bits(run_page):
    run_page("two-loaders", max_duration="13ba")
    resumed = run_page("two-loaders", callbacks=[batches := each_batch()])
    unbroken = run_page("two-loaders", run_dir=None)
    assert len(batches.seen) == 11
    assert_same_bits(resumed.model, unbroken.model)


def test_diffusion_matches_a_plain_loop_and_exports_its_average(run_page):
    # Adam would magnify rounding in the biases that a normalisation layer cancels, whose true gradient is zero.
    unfused = partial(torch.optim.AdamW, lr=1e-3, fused=False)
    batches = each_batch()
    page = run_page("diffusion", optimizers=lambda model: unfused(model.parameters()), callbacks=[batches])
    model = page.initial
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    average.update_parameters(model)  # It begins as the initial weights.
    torch.manual_seed(0)
    for batch in batches.seen:
        optimizer.zero_grad()
        page.denoise(model, batch, None).backward()
        optimizer.step()
        average.update_parameters(model)
    assert_same_bits(page.unet, model)
    torch.testing.assert_close(page.pipeline.unet.state_dict(), average.module.state_dict())
    assert page.samples.shape == (4, 8, 8, 3)


def test_diffusion_resumes_to_the_same_bits(run_page):
    run_page("diffusion", max_duration="5ba")
    resumed = run_page("diffusion", callbacks=[batches := each_batch()])
    averaged = copy.deepcopy(resumed.pipeline.unet)
    unbroken = run_page("diffusion", run_dir=None)
    assert len(batches.seen) == 3
    assert_same_bits(
        [resumed.unet.state_dict(), averaged.state_dict()],
        [unbroken.unet.state_dict(), unbroken.pipeline.unet.state_dict()],
    )
