"""The head runs only on the rows that a label reads, and in chunks where they are many."""

import peft
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto.algorithms import ChunkedLoss
from stretto.speedups import head
from tests.speedups.jobs import (
    assert_close,
    chat_batches,
    language_model,
    logits_of,
    preference_loss,
    rows_seen,
    trained_as_by_hand,
    trainer_for,
)

LABELS = 9 + 2 + 6 + 4
ON = "Needed logits: on"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "_CHUNK_SIZE", {"cpu": 1})
    monkeypatch.setattr(head, "_FEWEST_ROWS", 7)


def test_only_the_rows_with_labels_are_computed():
    model = language_model()
    seen = rows_seen(model.lm_head)
    assert ON in trained_as_by_hand(model, chat_batches())
    assert seen[-1] == LABELS


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("objective", "trains_head", "passes"), [(None, True, 1), (preference_loss, False, 1), (preference_loss, True, 2)]
)
def test_chunks_are_computed_again_only_for_a_trained_head_under_an_unreduced_loss(objective, trains_head, passes):
    model = language_model()
    model.lm_head.requires_grad_(trains_head)
    seen = rows_seen(model.lm_head)
    assert ON in trained_as_by_hand(model, chat_batches(), objective)
    assert seen[-3 * passes - 1 :] == [0] + [7] * 3 * passes


@pytest.mark.usefixtures("small_chunks")
def test_a_hook_on_the_heads_gradient_is_applied_once():
    model = language_model(tie_word_embeddings=False)
    expected = language_model(tie_word_embeddings=False)
    for each_model, speedups in ((model, True), (expected, False)):
        each_model.lm_head.weight.register_hook(lambda gradient: 0.5 * gradient)
        trainer_for(each_model, chat_batches(), speedups=speedups).fit()
    torch.testing.assert_close(model.lm_head.weight, expected.lm_head.weight)


def test_a_loss_that_reads_all_the_logits_gets_them():
    def objective(model, batch, state=None):
        return (logits_of(model, batch).logsumexp(-1) * batch["attention_mask"]).mean()

    said = trained_as_by_hand(language_model(), chat_batches(), objective)
    assert "Needed logits: off, because the loss needs them all, for `logsumexp`" in said
    assert "Distinct tokens: on" in said


def test_a_later_step_may_use_the_logits_in_any_way():
    def objective(model, batch, state=None):
        outputs = model(**batch)
        if batch["input_ids"].shape[1] == 12:
            return outputs.loss
        real = outputs.logits[batch["attention_mask"].bool()]
        return outputs.loss + ((1 - real) * (real > 0) * abs(real)).mean()

    batches = [*chat_batches(1), *chat_batches(1, lengths=(6, 9, 7))]
    assert ON in trained_as_by_hand(language_model(), batches, objective)


def test_a_batch_with_no_labels_is_no_error():
    batches = chat_batches()
    batches[1]["labels"] = torch.full_like(batches[1]["labels"], -100)
    assert ON in trained_as_by_hand(language_model(), batches, preference_loss)


def test_a_head_that_chunked_loss_names_leaves_rows_out_too():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(24, 8), nn.Linear(8, 24))
    seen = rows_seen(model[1])

    def objective(model, batch, state=None):
        return F.cross_entropy(model(batch["input_ids"]).transpose(1, 2), batch["labels"])

    assert ON in trained_as_by_hand(model, chat_batches(), objective, algorithms=ChunkedLoss("1", chunks=3))
    assert seen[-3:] == [LABELS // 3] * 3


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("options", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_logits_are_those_of_the_adapter_that_was_on_when_the_model_was_called(options):
    def objective(model, batch, state=None):
        with torch.no_grad(), model.disable_adapter():
            reference = logits_of(model, batch)
        losses = [F.cross_entropy(one.transpose(1, 2), batch["labels"]) for one in (logits_of(model, batch), reference)]
        return -F.logsigmoid(losses[1] - losses[0])

    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | options)
    assert ON in trained_as_by_hand(peft.get_peft_model(language_model(), config), chat_batches(), objective)


def test_logits_from_under_no_grad_have_no_gradient_wherever_they_are_used():
    def objective(model, batch, state=None):
        outputs = model(**batch)
        if batch["input_ids"].shape[1] == 12:
            return outputs.loss
        with torch.no_grad():
            again, scaled = logits_of(model, batch), 2 * outputs.logits
        return outputs.loss + (again[:, 0].square() + scaled[:, 1].square()).mean()

    batches = [*chat_batches(1), *chat_batches(1, lengths=(6, 9, 7))]
    assert ON in trained_as_by_hand(language_model(), batches, objective)


@pytest.mark.parametrize("on_model", [False, True])
def test_logits_that_are_kept_for_the_next_step_are_computed_at_once(on_model):
    def trained(speedups):
        model = language_model()
        kept = vars(model) if on_model else {}

        def objective(model, batch, state):
            loss = model(**batch).loss * (kept["last"][:, :4].std() if state.step else 1)
            with torch.no_grad():
                kept["last"] = logits_of(model, batch)
            return loss

        trainer_for(model, chat_batches(), objective=objective, speedups=speedups).fit()
        return model

    assert_close(trained(True), trained(False))
