"""Tiny language models, batches with padding and shared prefixes, and a plain loop to compare with."""

import copy

import torch
import transformers as hf
from torch.nn import functional as F

from tests.hugging_face.zoo import tiny_settings
from tests.support import make_trainer

VOCABULARY = 24


def language_model(name="LlamaForCausalLM", **settings):
    kind = getattr(hf, name)
    own = {"num_hidden_layers": 2} | settings
    torch.manual_seed(0)
    return kind(kind.config_class(**tiny_settings(kind.config_class, own))).train()


def chat_batch(seed=0, lengths=(12, 5, 9, 7), prompt=3, left=False):
    """All rows begin with the same prompt, and two of them go on alike. The labels are on what follows it."""
    ids = torch.randint(4, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    ids[:, :prompt], ids[-2, : prompt + 2] = ids[0, :prompt].clone(), ids[0, : prompt + 2].clone()
    columns = torch.arange(ids.shape[1])
    mask = columns < torch.tensor(lengths)[:, None]
    batch = {"input_ids": ids * mask, "attention_mask": mask.long()}
    batch["labels"] = ids.masked_fill(~mask | (columns < prompt), -100)
    if left:
        gaps = [max(lengths) - length for length in lengths]
        batch = {name: torch.stack(list(map(torch.roll, field, gaps))) for name, field in batch.items()}
    return batch


def chat_batches(count=3, **options):
    return [chat_batch(seed, **options) for seed in range(count)]


def logits_of(model, batch):
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits


def own_loss(model, batch, state=None):
    return model(**batch).loss


def preference_loss(model, batch, state=None):
    """Each row of the first half against one of the second."""
    labels = batch["labels"][:, 1:]
    losses = F.cross_entropy(logits_of(model, batch)[:, :-1].flatten(0, 1), labels.flatten(), reduction="none")
    chosen, rejected = losses.view_as(labels).sum(1).chunk(2)
    return -F.logsigmoid(0.1 * (rejected - chosen)).mean()


def sgd(model):
    return torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.05)


def by_hand(model, batches, objective=own_loss):
    """A trained copy."""
    model = copy.deepcopy(model)
    optimizer = sgd(model)
    for batch in batches:
        objective(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def trainer_for(model, batches, **arguments):
    return make_trainer(model, **{"loss": None, "optimizers": sgd, "train_dataloader": batches} | arguments)


def assert_close(model, expected, tolerance=2e-5):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=tolerance, check_device=False)


def trained_as_by_hand(model, batches, objective=None, **arguments):
    """Trains `model`, compares it with a plain loop, and returns what `explain` says."""
    expected = by_hand(model, batches, objective or own_loss)
    trainer = trainer_for(model, batches, objective=objective, **arguments)
    trainer.fit()
    assert_close(model, expected)
    return trainer.explain()


def rows_seen(layer):
    """How many tokens each later call of an `nn.Linear` gets. It uses no hook, which would turn the speed-ups off."""
    seen = []

    class Counting(type(layer)):
        def forward(self, hidden):
            seen.append(hidden.shape[:-1].numel())
            return super().forward(hidden)

    layer.__class__ = Counting
    return seen
