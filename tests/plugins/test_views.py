"""What a plug-in may read and assign, and the facts that are checked on the first batch."""

import re

import pytest
import torch

from stretto import Access, ConfigError, DataError, Event, StateAccessError
from tests.support import Do, Watch, batches, make_trainer


def fit(**arguments):
    make_trainer(**arguments).fit()


@pytest.mark.parametrize(
    ("attribute", "key"),
    [
        *[(key, key) for key in ("inputs", "targets", "batch", "outputs", "loss", "augmentation")],
        ("batch_pair", "batch"),
        ("model", "parameters"),
        ("compute_loss", "parameters"),
        ("optimizers", "optimizer.lr"),
        ("gradient_norm", "gradients"),
    ],
)
def test_an_undeclared_read_names_the_declaration_that_allows_it(attribute, key):
    def reader(access):
        return Do(Event.BEFORE_STEP, access, lambda state: getattr(state, attribute), name="Peek")

    line = f'Event.BEFORE_STEP: Access(reads={{"{key}"}})'
    with pytest.raises(StateAccessError, match=rf"(?s)Peek read state.{attribute} .*{re.escape(line)}"):
        fit(algorithms=reader(Access()), audit="off")
    fit(algorithms=reader(Access(reads={key})))


@pytest.mark.parametrize("key", ["inputs", "targets", "batch", "outputs", "loss", "max_duration"])
def test_an_undeclared_assignment_names_the_declaration_that_allows_it(key):
    def writer(access):
        return Do(Event.AFTER_LOSS, access, lambda state: setattr(state, key, getattr(state, key)), name="Poke")

    line = f'Event.AFTER_LOSS: Access(writes={{"{key}"}})'
    with pytest.raises(StateAccessError, match=rf"(?s)Poke changed state.{key} .*{re.escape(line)}"):
        fit(algorithms=writer(Access(reads={key})), audit="off")
    fit(algorithms=writer(Access(writes={key})))


def test_an_assignment_at_the_wrong_event_names_a_right_one():
    late = Do(Event.BATCH_END, Access(reads={"inputs"}), lambda state: setattr(state, "inputs", None))
    with pytest.raises(StateAccessError, match="Move it to Event.AFTER_DATALOADER"):
        fit(algorithms=late)


def test_writing_the_inputs_does_not_open_the_whole_batch():
    with pytest.raises(StateAccessError, match="read state.batch"):
        fit(algorithms=Do(Event.AFTER_DATALOADER, Access(writes={"inputs"}), lambda state: state.batch))


def test_time_and_settings_need_no_declaration():
    seen = []
    fit(algorithms=Do(Event.BATCH_END, Access(), lambda s: seen.append((s.step, s.grad_accum, s.max_epochs))))
    assert seen == [(step, 1, 1) for step in (1, 2, 3, 4)]


@pytest.mark.parametrize("write", [lambda s: setattr(s, "loss", 0), lambda s: s.scale_gradients(torch.tensor(0.0))])
def test_a_callback_that_writes_is_told_to_become_an_algorithm(write):
    with pytest.raises(StateAccessError, match="Watch changed .*only watches.\nMake it an Algorithm"):
        fit(callbacks=Watch(Event.BEFORE_STEP, write), audit="off")


def test_assigning_what_has_no_key_names_the_plug_in():
    with pytest.raises(StateAccessError, match="(?s)state.step is read-only.*Raised by Do at BATCH_END"):
        fit(algorithms=Do(Event.BATCH_END, Access(), lambda state: setattr(state, "step", 0)))


@pytest.mark.parametrize("fact", ["targets:indices", "inputs:images", "inputs:tokens"])
def test_a_false_fact_about_loaded_data_is_refused_before_the_algorithm_runs(fact):
    soft, calls = [(inputs, torch.eye(3)[targets]) for inputs, targets in batches()], []
    needy = Do(Event.AFTER_DATALOADER, Access(requires={fact}), calls.append, name="Needy")
    with pytest.raises(DataError, match=f"Needy requires '{fact}'.*float32"):
        fit(algorithms=needy, train_dataloader=soft)
    assert not calls


def test_true_facts_about_loaded_data_pass():
    calls = []
    fit(algorithms=Do(Event.BEFORE_LOSS, Access(requires={"targets:indices", "inputs:floats"}), calls.append))
    assert len(calls) == 4


def test_a_hyperparameter_that_no_optimizer_has_is_refused():
    with pytest.raises(ConfigError, match="Did you mean 'optimizer.betas'"):
        make_trainer(algorithms=Do(Event.BATCH_START, Access(writes={"optimizer.beta"})))


def test_a_write_that_the_loader_cannot_take_is_refused():
    with pytest.raises(ConfigError, match="Pass train_dataloader=Loader"):
        make_trainer(algorithms=Do(Event.BATCH_START, Access(writes={"augmentation"})))
