"""A program that reads padded places gets their plain values, even if its first batch or step doesn't show that."""

import pytest
import torch
from torch import nn

from stretto import ConfigError
from tests.gpu import GPU
from tests.processes import run_on
from tests.speedups.jobs import (
    assert_close,
    by_hand,
    chat_batch,
    chat_batches,
    language_model,
    logits_of,
    trained_as_by_hand,
    trainer_for,
)

READS = "the loss reads the outputs at padded places"


def hidden_states(model, batch):
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).last_hidden_state


def with_weights(*weights):
    """Batches that give each row's weight for a term over all the places."""
    return [chat_batch(seed) | {"weights": torch.tensor(own)} for seed, own in enumerate(weights)]


def weighted_loss(model, batch, state=None):
    squares = logits_of(model, batch).square().mean(2)
    return (squares[:, :5].mean(1) + batch["weights"] * squares.mean(1)).mean()


NONE, ALL = [0.0] * 4, [1.0] * 4


@pytest.mark.parametrize("grad_accum", [1, 2])
def test_an_early_step_whose_loss_begins_to_read_padding_is_taken_again(grad_accum):
    batches = with_weights(NONE, NONE, ALL, ALL)
    assert READS in trained_as_by_hand(language_model(), batches, weighted_loss, grad_accum=grad_accum)


def test_a_later_step_whose_loss_begins_to_read_padding_is_stopped_before_the_update():
    model, batches = language_model(), with_weights(NONE, NONE, NONE, ALL)
    expected = by_hand(model, batches[:3], weighted_loss)
    with pytest.raises(ConfigError, match="pass speedups=False"):
        trainer_for(model, batches, objective=weighted_loss).fit()
    assert_close(model, expected)


@pytest.mark.cuda
@pytest.mark.host_waits("transformers reads the attention mask in a plain call")
def test_on_a_gpu_a_weight_may_rise_from_zero():
    assert READS in trained_as_by_hand(language_model(), with_weights(NONE, ALL), weighted_loss, device=GPU)


def only_the_second_half_reads():
    return with_weights(NONE, [0.0, 0.0, 1.0, 1.0], NONE)


def train_on_half():
    rank = torch.distributed.get_rank()
    shares = [{name: field.chunk(2)[rank] for name, field in batch.items()} for batch in only_the_second_half_reads()]
    trainer = trainer_for(language_model(), shares, objective=weighted_loss, parallel="fsdp")
    trainer.fit()
    return trainer.snapshot().weights, trainer.explain()


def test_all_processes_take_the_step_again_if_one_has_read_padding():
    expected = by_hand(language_model(), only_the_second_half_reads(), weighted_loss)
    for weights, said in run_on(2, train_on_half):
        torch.testing.assert_close(weights, dict(expected.state_dict()), rtol=0, atol=2e-5)
        assert READS in said


def test_padding_is_computed_where_no_gradient_could_tell_of_a_read():
    def objective(model, batch, state=None):
        squares = model["head"](hidden_states(model["frozen"], batch))[..., 0].square()
        return (squares[:, 0] + batch["weights"] * squares.mean(1)).mean()

    model = nn.ModuleDict({"frozen": language_model("BertModel").requires_grad_(False), "head": nn.Linear(16, 1)})
    trained_as_by_hand(model, with_weights(NONE, NONE, ALL), objective)


def test_a_buffer_that_averages_all_the_places_counts_as_a_read():
    def objective(model, batch, state=None):
        hidden = hidden_states(model, batch)
        loss = (hidden[:, 0] - model.centre)[:, 0].square().mean()
        model.centre = 0.5 * (model.centre + hidden.detach().mean((0, 1)))
        return loss

    (model := language_model("BertModel")).register_buffer("centre", torch.zeros(16))
    assert READS in trained_as_by_hand(model, chat_batches(), objective)


def test_a_classifier_reads_its_first_place_when_the_padding_changes_sides():
    model = language_model("BertForSequenceClassification").eval()
    batches = [batch | {"labels": torch.tensor([0, 1, 1, 0])} for batch in (chat_batch(), chat_batch(left=True))]
    found = [outputs.logits for outputs in trainer_for(model, None).predict(batches)]
    torch.testing.assert_close(found, [logits_of(model, batch).detach() for batch in batches])


def test_a_call_that_had_no_padding_in_the_trial_may_read_it():
    def objective(model, batch, state=None):
        return (hidden_states(model, batch)[:, 0] + hidden_states(model, batch["document"]).mean(1))[:, 0].mean()

    model = language_model("BertModel").eval()
    batches = [chat_batch() | {"document": chat_batch(1, lengths)} for lengths in ([8] * 4, (8, 3, 4, 5))]
    expected = sum(objective(model, batch).item() for batch in batches) / 2
    assert trainer_for(model, None, objective=objective).evaluate(batches)["eval/loss"] == pytest.approx(expected)
