"""Entries of a state_dict that load_state_dict doesn't take back."""

import pytest
import torch
from torch import nn

from stretto import CheckpointError
from tests.support import assert_same_bits, make_trainer, mlp


class Drifting(nn.Module):
    """Its scale changes with each pass. It saves `entry(self)`, and has no code to load that."""

    def __init__(self, entry, frozen=False):
        super().__init__()
        self.scale, self.entry = torch.ones(()), entry
        self.shift = nn.Parameter(torch.zeros(()), requires_grad=not frozen)

    def forward(self, inputs):
        return inputs * self.scale.mul_(0.9).item() + self.shift

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "scale"] = self.entry(self)


def make_run(run_dir, steps, entry, frozen=False):
    return make_trainer(nn.Sequential(mlp(), Drifting(entry, frozen)), run_dir=run_dir, max_duration=f"{steps}ba")


def test_a_tensor_that_the_module_holds_is_restored_in_place(tmp_path):
    first = make_run(tmp_path, 2, lambda layer: layer.scale.detach())
    first.fit()
    resumed = make_run(tmp_path, 4, lambda layer: layer.scale.detach())
    assert resumed.state.model[1].scale == first.state.model[1].scale < 1
    assert_same_bits(resumed.state.model, first.state.model)


@pytest.mark.parametrize("entry", [lambda layer: layer.scale.clone(), lambda layer: layer.scale.item()])
def test_a_value_that_can_not_be_restored_is_refused_before_the_first_step(tmp_path, entry):
    trainer = make_run(tmp_path, 2, entry)
    with pytest.raises(CheckpointError, match="has 1.scale, which its load_state_dict"):
        trainer.fit()
    assert trainer.state.step == 0
    make_run(None, 2, entry).fit()


def test_a_frozen_layer_whose_value_did_change_is_not_resumed_without_it(tmp_path):
    make_run(tmp_path, 2, lambda layer: layer.scale.item(), frozen=True).fit()
    with pytest.raises(CheckpointError, match="1.scale: saved with another value"):
        make_run(tmp_path, 4, lambda layer: layer.scale.item(), frozen=True)
