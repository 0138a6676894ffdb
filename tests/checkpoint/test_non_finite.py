import json
import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from stretto import Access, Checkpoints, Event, NonFiniteError
from stretto.algorithms import EMA
from stretto.cli.export import export as export_command
from stretto.parallel.shards import local
from tests.checkpoint.runs import assert_resumes, facts, folder, forge, make_run, saved_steps
from tests.optim.reference import with_bad_batch
from tests.processes import outcomes_on, rank
from tests.support import Do, make_trainer, mlp, own_batches

pytestmark = pytest.mark.filterwarnings("ignore:Discarded step")


def writing(step, write, event=Event.BATCH_END):
    def act(state):
        if state.step == step:
            write(state.model)

    return Do(event, Access(writes={"parameters", "buffers"}), act)


def spoiling(step, value=math.nan, name="0.weight"):
    return writing(step, lambda model: local(model.state_dict()[name]).view(-1)[-1].fill_(value))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("step", "name"), [(4, "0.weight"), (6, "4.bias"), (4, "1.running_var")])
def test_what_an_algorithm_spoils_is_never_saved_or_exported(step, name, value, tmp_path):
    trainer = make_run(tmp_path, algorithms=spoiling(step, value, name))
    for call in (trainer.fit, trainer.fit, lambda: trainer.export(tmp_path / "out")):
        with pytest.raises(NonFiniteError, match=f"After step {step} .* not finite, in {name}\\."):
            call()
    assert saved_steps(tmp_path) == list(range(2, step, 2)) and not (tmp_path / "out").exists()
    assert facts(tmp_path)["status"] == "failed"
    assert assert_resumes(tmp_path, algorithms=spoiling(None)) == step - 2


@pytest.mark.parametrize("steps", [1, 100])
def test_an_update_that_overflows_is_named_with_no_run_dir_too(steps):
    def loss(outputs, targets):
        return outputs.sum() * 1e6

    optimizers = lambda model: torch.optim.SGD(model.parameters(), lr=1e38)  # noqa: E731
    trainer = make_trainer(loss=loss, optimizers=optimizers, max_duration=f"{steps}ba")
    with pytest.raises(NonFiniteError, match=f"After step {min(steps, 10)} the weights are not finite"):
        trainer.fit()


def test_an_average_that_is_not_finite_is_neither_saved_nor_exported(tmp_path):
    class Spoilt(EMA):
        def apply(self, event, state, logger):
            super().apply(event, state, logger)
            if state.step == 3:
                self._average["0.bias"][0] = math.nan

    trainer = make_run(tmp_path, algorithms=Spoilt())
    with pytest.raises(NonFiniteError, match="evaluation weights are not finite, in 0.bias"):
        trainer.fit()
    with pytest.raises(NonFiniteError, match="0.bias"):
        trainer.export(tmp_path / "out")
    assert saved_steps(tmp_path) == [2]


def test_a_new_trainer_does_not_take_an_earlier_run_s_nan_as_meant(tmp_path):
    model = mlp()
    model[0].weight.data[0, 0] = math.nan
    with pytest.raises(NonFiniteError, match="0.weight"):
        make_trainer(model).export(tmp_path / "out")
    with pytest.raises(NonFiniteError, match="0.weight"):
        make_trainer(model, run_dir=tmp_path).fit()


def masked():
    model = mlp()
    model[0].bias.data[[0, -1]] = -math.inf
    model.register_buffer("placeholder", torch.tensor([math.nan, math.inf]))
    model.unused = nn.Parameter(torch.full((2,), math.nan))
    return model


def fit_masked(run_dir, steps, **arguments):
    saving = {"run_dir": run_dir, "checkpoints": Checkpoints(every="1ba"), "max_duration": f"{steps}ba"}
    trainer = make_trainer(masked(), train_dataloader=with_bad_batch(own_batches(), 2), **saving | arguments)
    trainer.fit()
    return trainer


def test_values_that_were_there_from_the_start_are_saved_across_resumes(tmp_path):
    for steps in (2, 3, 5):
        fit_masked(tmp_path, steps, algorithms=EMA())
    fit_masked(tmp_path, 5, algorithms=EMA()).export(tmp_path / "own.safetensors")
    export_command(str(tmp_path), str(tmp_path / "command.safetensors"))
    for name in ("own", "command"):
        exported = load_file(tmp_path / f"{name}.safetensors")
        assert exported["0.bias"].isinf().sum() == 2 and exported["unused"].isnan().all()


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_mask_excuses_no_other_element(value, tmp_path):
    with pytest.raises(NonFiniteError, match="0.bias"):
        fit_masked(tmp_path, 2, algorithms=writing(2, lambda model: model[0].bias.data[1].fill_(value)))


def test_a_placeholder_may_come_back_after_a_resume(tmp_path):
    def refill(state):
        state.model.placeholder.fill_(0)[1] = math.inf if state.step == 4 else 0

    for steps in (2, 4):
        fit_masked(tmp_path, steps, algorithms=Do(Event.BATCH_END, Access(writes={"buffers"}), refill))
    assert saved_steps(tmp_path)[-1] == 4


def test_a_mask_may_be_set_before_fit_or_grow_in_it(tmp_path):
    def grow(model, _):
        model.mask = torch.full((len(model.mask) + 1,), -math.inf)

    model = mlp()
    model.register_buffer("mask", torch.zeros(0))
    model.register_forward_pre_hook(grow)
    trainer = make_trainer(model, run_dir=tmp_path)
    model[0].bias.data[0] = -math.inf
    trainer.fit()
    assert saved_steps(tmp_path) == [4]


def spoil_on_the_second(run_dir, parallel):
    fit_masked(run_dir, 1, parallel=parallel, algorithms=spoiling(None))
    spoil = writing(4, lambda model: rank() and local(model[0].weight.data).fill_(math.inf))
    with pytest.raises(NonFiniteError, match="After step 4 .* in 0.weight\\."):
        fit_masked(run_dir, 6, parallel=parallel, algorithms=spoil)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_one_process_s_fault_stops_the_save_on_all(parallel, tmp_path):
    assert outcomes_on(2, spoil_on_the_second, tmp_path, parallel) == [None, None]
    assert saved_steps(tmp_path) == [1, 2, 3] and facts(tmp_path)["status"] == "failed"


def test_of_a_checkpoint_that_was_saved_unchecked_only_infinities_are_exported(tmp_path):
    def export_unchecked(model, run_dir):
        make_trainer(model, run_dir=run_dir).fit()
        parts = json.loads((folder(run_dir, 4) / "state.json").read_text())
        del parts["non_finite"]
        forge(folder(run_dir, 4), "state.json", json.dumps(parts).encode())
        export_command(str(run_dir), str(run_dir / "out.safetensors"))

    with pytest.raises(NonFiniteError, match="has NaN in unused, placeholder"):
        export_unchecked(model := masked(), tmp_path / "nan")
    del model.unused, model.placeholder
    export_unchecked(model, tmp_path / "inf")
    assert [path.parent.name for path in tmp_path.rglob("out.safetensors")] == ["inf"]
