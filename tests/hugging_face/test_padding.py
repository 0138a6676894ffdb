"""Labels that a causal model would predict from padding."""

import copy

import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from stretto import BatchSpec, Loader, Trainer
from tests.hugging_face.tiny import build, examples, loss_by_hand, sgd, trainer_for


def pad_left(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True, padding_side="left")
    mask = (ids > 0).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "labels": ids.where(ids > 0, -100)}


@pytest.mark.parametrize(("grad_accum", "split"), [(1, None), (2, None), (2, "samples")])
def test_rows_padded_on_the_left_train_as_each_does_alone(grad_accum, split):
    reference = copy.deepcopy(model := build("causal", initializer_range=0.5))
    rows = Loader(examples("causal"), 7, collate_fn=pad_left)
    options = {"train_dataloader": rows, "eval_dataloader": rows, "batch_spec": BatchSpec(split=split)}
    trainer = trainer_for(model, "causal", optimizers=sgd, grad_accum=grad_accum, **options)
    (loss := loss_by_hand(reference, "causal")).backward()
    sgd(reference).step()
    assert trainer.evaluate()["eval/loss"] == pytest.approx(loss.item(), rel=1e-5)
    trainer.fit()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_masked_model_keeps_its_first_label_and_no_batch_is_written_to():
    batch, model = pad_left(examples("causal")), build("masked")
    trainer_for(build("causal"), "causal").evaluate([batch])
    assert torch.equal(batch["labels"] != -100, batch["input_ids"] > 0)
    assert trainer_for(model, "masked").evaluate([batch])["eval/loss"] == pytest.approx(model(**batch).loss.item())


def next_token_loss(outputs, labels):
    return F.cross_entropy(outputs["logits"][:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **batch):
        return self.inner(**batch)


class OwnHead(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.body, self.head = model.base_model, model.get_output_embeddings()

    def forward(self, **batch):
        return {"logits": self.head(self.body(**batch).last_hidden_state)}


@pytest.mark.parametrize("form", ["loss", "objective", "wrapper", "own head"])
def test_a_loss_of_the_scripts_own_scores_no_label_after_padding(form):
    reference = copy.deepcopy(model := build("causal", initializer_range=0.5))
    options = {
        "loss": {"model": model, "loss": next_token_loss},
        "objective": {"model": model, "objective": lambda model, batch, state: model(**batch).loss},
        "wrapper": {"model": Wrapper(model)},
        "own head": {"model": OwnHead(model), "loss": next_token_loss},
    }[form]
    rows = Loader(examples("causal"), 7, collate_fn=pad_left)
    trainer = Trainer(**options, optimizers=sgd, train_dataloader=rows, max_duration="1ba", progress=False)
    (loss := loss_by_hand(reference, "causal")).backward()
    sgd(reference).step()
    assert trainer.evaluate(rows)["eval/loss"] == pytest.approx(loss.item(), rel=1e-5)
    trainer.fit()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_labels_that_are_shifted_already_are_all_scored():
    batch, model = pad_left(examples("causal")), build("causal", initializer_range=0.5)
    labels = F.pad(batch["labels"][:, 1:], (0, 1), value=-100).where(batch["attention_mask"] > 0, -100)

    def loss(outputs, labels):
        return F.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten())

    found = Trainer(model=model, loss=loss).evaluate([batch | {"labels": labels}])["eval/loss"]
    assert found == pytest.approx(loss(model.eval()(**batch), labels).item())
