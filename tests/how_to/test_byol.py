import copy
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.support import assert_same_bits


@pytest.fixture
def page(run_page):
    return run_page("byol")


def test_the_exported_teacher_is_a_plain_loops(page):
    drawn, two_views = [], page.two_views
    page.two_views = lambda image: drawn.append(two_views(image)) or drawn[-1]
    trainer = page.make_trainer(None)
    student = copy.deepcopy(trainer.state.model)
    trainer.fit()

    teacher = copy.deepcopy(student["encoder"]).requires_grad_(False)
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1, momentum=0.9)
    assert len(drawn) == 3 * 64
    for start in range(0, len(drawn), 16):
        views = torch.utils.data.default_collate(drawn[start : start + 16])
        optimizer.zero_grad()
        page.byol(student, views, SimpleNamespace(companions={"teacher": teacher})).backward()
        optimizer.step()
        for behind, ahead in zip(teacher.parameters(), student["encoder"].parameters(), strict=True):
            behind.copy_(0.99 * behind + 0.01 * ahead.detach())
    torch.testing.assert_close(load_file("backbone.safetensors"), dict(teacher.backbone.state_dict()))


def test_it_resumes_to_the_same_bits(page):
    page.make_trainer("stopped", "5ba").fit()
    (resumed := page.make_trainer("stopped")).fit()
    assert_same_bits(resumed.state.model, page.trainer.state.model)
    assert_same_bits(resumed.state.companions["teacher"], page.trainer.state.companions["teacher"])
