"""A Trainer that is given no seed takes the script's, or that of the run which it carries on."""

import pytest
import torch
from torch.utils.data import TensorDataset

from stretto import Access, CheckpointError, Checkpoints, Event, Loader
from stretto.run.trial import trial_arguments
from tests.processes import rank, run_on
from tests.support import Do, assert_same_bits, make_trainer, mlp, samples


def add_noise(state):
    state.inputs = state.inputs + torch.randn(state.inputs.shape, generator=state.rng)


UNSEEDED = 0x9E3779B97F4A7C15  # A seed such as torch chooses when the script sets none.


def script(manual_seed, duration="6ba", seed=None, **arguments):
    torch.manual_seed(manual_seed)
    return make_trainer(
        mlp(dropout=0.5),
        train_dataloader=Loader(TensorDataset(*samples()), 8, shuffle=True),
        algorithms=Do(Event.AFTER_DATALOADER, Access(writes={"inputs"}), add_noise),
        max_duration=duration,
        seed=seed,
        **arguments,
    )


def trained(*args, **arguments):
    trainer = script(*args, **arguments)
    trainer.fit()
    return trainer.snapshot().weights


def test_the_scripts_seed_is_the_runs():
    assert_same_bits(trained(5), trained(1, seed=5))
    assert not torch.equal(trained(5)["0.weight"], trained(6)["0.weight"])


def test_any_seed_that_torch_takes_will_do():
    assert_same_bits(trained(-1), trained(1, seed=2**63 - 1))


@pytest.mark.parametrize("folder", ["{}", "memory://{}"])
def test_a_resume_keeps_the_seed(tmp_path, folder):
    trained(1, "3ba", run_dir=folder.format(tmp_path))
    assert_same_bits(trained(UNSEEDED, run_dir=folder.format(tmp_path)), trained(1))


@pytest.mark.parametrize("argument", ["run_dir", "start_from"])
def test_another_manual_seed_is_another_experiment(tmp_path, argument):
    def second(**policy):
        if argument == "run_dir":
            return script(2, run_dir=tmp_path, checkpoints=Checkpoints(**policy))
        return script(2, checkpoints=Checkpoints(start_from=tmp_path, **policy))

    trained(1, "3ba", run_dir=tmp_path)
    with pytest.raises(CheckpointError, match="seed: was 1, is now 2"):
        second()
    assert second(allow_changes=True).state.settings["seed"] == 2


def test_a_run_whose_seed_was_not_the_scripts_keeps_it(tmp_path):
    trained(1, "3ba", seed=0, run_dir=tmp_path)  # As all did before the script's seed was the default.
    trained(1, "4ba", run_dir=tmp_path)
    assert_same_bits(trained(1, run_dir=tmp_path), trained(1, seed=0))


def test_a_seed_that_is_given_is_still_compared(tmp_path):
    trained(1, "3ba", run_dir=tmp_path)
    with pytest.raises(CheckpointError, match="seed: was 1, is now 2"):
        script(1, seed=2, run_dir=tmp_path)


def test_a_damaged_checkpoint_does_not_give_the_seed(tmp_path):
    trained(1, "3ba", run_dir=tmp_path, checkpoints=Checkpoints(every="1ba"))
    newest = max(tmp_path.glob("checkpoints/*/state.json"))
    newest.write_text(newest.read_text().replace('"seed"', '"sped"'))
    with pytest.warns(RuntimeWarning, match="is damaged"):
        assert_same_bits(trained(UNSEEDED, run_dir=tmp_path), trained(1))


def test_a_requeued_job_follows_one_that_never_saved(tmp_path):
    first = script(1, run_dir=f"memory://{tmp_path}")
    with first._checkpointer.held():
        pass
    assert_same_bits(trained(UNSEEDED, run_dir=f"memory://{tmp_path}"), trained(1))


def test_a_branch_keeps_the_seed_and_a_new_run_from_its_weights_does_not(tmp_path):
    trained(1, "3ba", run_dir=tmp_path)
    for source in (tmp_path, max(tmp_path.glob("checkpoints/*/state.json")).parent):
        assert_same_bits(trained(UNSEEDED, checkpoints=Checkpoints(start_from=source)), trained(1))
    policy = Checkpoints(weights_from=tmp_path)
    assert_same_bits(trained(2, checkpoints=policy), trained(3, seed=2, checkpoints=policy))


def test_diagnose_takes_the_seed_of_the_folder_and_leaves_the_trainer_its_own(tmp_path):
    trained(1, run_dir=tmp_path, checkpoints=Checkpoints(every="2ba"), log_interval="1ba")
    trainer = script(2)
    assert trainer.diagnose(6, run_dir=tmp_path).matches_log
    trainer.fit()
    assert_same_bits(trainer.snapshot().weights, trained(2))


def test_a_trial_has_the_scripts_seed():
    torch.manual_seed(5)
    with trial_arguments({"device": "cpu"}):
        assert make_trainer(seed=None)._run.settings.seed == 5


def seeded_by_rank():
    return trained(5 + rank()), trained(1, seed=5)


def test_all_processes_take_the_seed_of_the_first():
    for default, given in run_on(2, seeded_by_rank):
        assert_same_bits(default, given)
