import copy

import pytest
import torch
import transformers as hf
from torchmetrics.classification import MulticlassAccuracy

from stretto import Event
from tests.support import Watch, make_trainer, weights

VOCABULARY = 11
BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCABULARY, n_embd=8, n_layer=1, n_head=2)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, **BERT)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=VOCABULARY, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
        )
    ),
    "bart decoder": lambda: hf.BartForCausalLM(
        hf.BartConfig(vocab_size=VOCABULARY, d_model=8, decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=8)
    ),
}


def build(name):
    torch.manual_seed(0)
    model = MODELS[name]()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    return model


def encoded(rows=slice(None)):
    """Ragged rows. The third has no labels, and the last has none once they are shifted."""
    ids = torch.randint(1, VOCABULARY, (5, 6), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(6) < torch.tensor([6, 2, 3, 5, 1])[:, None]).long()
    labels = ids.masked_fill(mask == 0, -100)
    labels[2] = -100
    return hf.BatchEncoding({"input_ids": ids[rows], "attention_mask": mask[rows], "labels": labels[rows]})


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


@pytest.mark.parametrize("parts", [1, 2, 5])
@pytest.mark.parametrize("name", MODELS)
def test_any_split_gives_the_update_of_the_whole_batch(name, parts):
    model, kinds = build(name), Watch(Event.BEFORE_FORWARD, lambda state: type(state.batch))
    reference = copy.deepcopy(model)
    reference(**encoded()).loss.backward()
    sgd(reference).step()
    arguments = {"loss": None, "optimizers": sgd, "train_dataloader": [encoded()], "callbacks": [kinds]}
    end = make_trainer(model, grad_accum=parts, **arguments).fit()
    torch.testing.assert_close(weights(model), weights(reference))
    assert (end.sample, end.token) == (5, 17)
    assert kinds.seen == [hf.BatchEncoding] * parts


@pytest.mark.parametrize("name", MODELS)
def test_evaluation_and_prediction_do_not_depend_on_the_batching(name):
    model = build(name).eval()
    whole, rows = model(**encoded()), [encoded(slice(row, row + 1)) for row in range(5)]
    trainer = make_trainer(model, loss=None)
    assert trainer.evaluate(rows) == pytest.approx({"eval/loss": whole.loss.item()}, rel=1e-5)
    torch.testing.assert_close(torch.cat([outputs.logits for outputs in trainer.predict(rows)]), whole.logits)


def test_torchmetrics_gets_a_classifiers_logits():
    torch.manual_seed(0)
    model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=VOCABULARY, num_labels=3, **BERT)).eval()
    batch = {**encoded(), "labels": torch.tensor([0, 1, 2, 1, 1])}
    expected = (model(**batch).logits.argmax(1) == batch["labels"]).float().mean().item()
    trainer = make_trainer(model, loss=None, metrics={"accuracy": MulticlassAccuracy(3, average="micro")})
    assert trainer.evaluate([batch])["eval/accuracy"] == pytest.approx(expected)


def test_a_causal_model_without_labels_says_to_load_them():
    batch = {"input_ids": encoded()["input_ids"]}
    with pytest.raises(ValueError, match="load labels"):
        make_trainer(build("gpt2"), loss=None, train_dataloader=[batch]).fit()
