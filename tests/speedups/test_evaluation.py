"""Evaluation and prediction leave work out too, unless something would read what was left out."""

import pytest
import torch

from tests.speedups.jobs import chat_batches, language_model, logits_of, rows_seen, trainer_for


def test_a_language_model_gets_its_plain_loss_from_less_work():
    model, batches = language_model().eval(), chat_batches()
    expected = sum(model(**batch).loss.item() for batch in batches) / 3
    tokens, logits = rows_seen(model.model.layers[0].mlp.up_proj), rows_seen(model.lm_head)
    assert trainer_for(model, None).evaluate(batches)["eval/loss"] == pytest.approx(expected, rel=1e-6)
    assert (tokens[-1], logits[-1]) == (22, 21)


def test_predictions_and_metrics_get_the_logits_of_padded_places():
    model, batches = language_model().eval(), chat_batches()
    expected = [logits_of(model, batch).detach() for batch in batches]
    trainer = trainer_for(model, None, metrics={"mean": lambda outputs, labels: outputs.logits.mean()})
    torch.testing.assert_close([outputs.logits for outputs in trainer.predict(batches)], expected)
    assert trainer.evaluate(batches)["eval/mean"] == pytest.approx(torch.stack(expected).mean().item(), abs=1e-6)


def test_a_classifier_skips_padding_under_metrics_and_in_predictions():
    model = language_model("BertForSequenceClassification").eval()
    batches = [batch | {"labels": torch.tensor([0, 1, 1, 0])} for batch in chat_batches()]
    expected = [logits_of(model, batch).detach() for batch in batches]
    seen = rows_seen(model.bert.encoder.layer[0].intermediate.dense)
    trainer = trainer_for(model, None, metrics={"mean": lambda outputs, labels: outputs.logits.mean()})
    torch.testing.assert_close([outputs.logits for outputs in trainer.predict(batches)], expected)
    assert seen[-1] == 33
    assert trainer.evaluate(batches)["eval/mean"] == pytest.approx(torch.stack(expected).mean().item(), abs=1e-6)
    assert seen[-1] == 33


def test_a_loaders_own_call_of_the_model_is_plain():
    model, seen = language_model().eval(), []

    class Scored:
        def __iter__(self):
            for batch in chat_batches():
                seen.append(logits_of(model, batch))
                yield batch

    trainer_for(model, None).evaluate(Scored())
    torch.testing.assert_close(seen[-3:], [logits_of(model, batch) for batch in chat_batches()])
