"""Token ids that the model's embedding doesn't have."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, DataLoader, Subset

from stretto import Loader, Trainer
from stretto.data import Mixture, Packed, TokenFiles
from stretto.data.dealing import ListFeed
from stretto.data.vocabulary import VocabularyWatch


class Bigram(nn.Module):
    def __init__(self, prepare=lambda ids: ids):
        super().__init__()
        self.tokens, self.prepare = nn.Embedding(50, 50), prepare

    def forward(self, ids):
        return self.tokens(self.prepare(ids))


def next_token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def trainer_of(model, loader, loss=next_token_loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return Trainer(
        model=model, loss=loss, optimizers=optimizer, train_dataloader=loader, max_duration="12ba", device="cpu"
    )


def notes_of(call, *arguments, error=IndexError):
    with pytest.raises(error) as raised:
        call(*arguments)
    return " ".join(getattr(raised.value, "__notes__", ()))


def files(folder, place=21):
    tokens = np.arange(33, dtype="uint16")
    tokens.tofile(folder / "a.bin")
    tokens[place] = 77
    tokens.tofile(folder / "b.bin")
    return TokenFiles(folder / "*.bin", 8)


LOADERS = {
    "plain": lambda files: Loader(files, 2, shuffle=True),
    "workers": lambda files: DataLoader(files, 2, num_workers=1),
    "nested": lambda files: Loader(ConcatDataset([Subset(files, [0]), Subset(files, [7, 6, 5])]), 2),
    "mixture": lambda files: Loader(Mixture({"a": [files[0]], "b": files}, {"a": 1, "b": 1}), 2),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_id_is_named_with_its_file(tmp_path, kind):
    notes = notes_of(trainer_of(Bigram(), LOADERS[kind](files(tmp_path))).fit)
    assert "train_dataloader gave the token id 77, but the vocabulary of the embedding 'tokens'" in notes
    assert f"only the ids 0 to 49. It is token 21 of '{tmp_path / 'b.bin'}'" in notes


def test_an_id_that_is_only_a_target_is_named(tmp_path):
    assert "It is token 32 of" in notes_of(trainer_of(Bigram(), Loader(files(tmp_path, 32), 2)).fit)


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_the_id_is_named_outside_training(tmp_path, method):
    notes = notes_of(getattr(trainer_of(Bigram(), None), method), Loader(files(tmp_path), 2))
    assert notes.count("token id 77") == 1 and "b.bin" in notes


@pytest.mark.parametrize("token", [77, -3])
def test_a_model_of_transformers_says_which_embedding_is_meant(token):
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1, n_positions=100)
    notes = notes_of(trainer_of(transformers.GPT2LMHeadModel(config), Loader(Packed([[1, token, 2]], 4), 1), None).fit)
    assert f"token id {token}, but the vocabulary of the embedding 'transformer.wte'" in notes


def test_an_assertion_that_comes_steps_later_names_the_id():
    def late(ids):
        if ids[0, 0] == 4:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return ids.clamp(max=49)

    batches = [(torch.full((2, 4), token), torch.zeros(2, 4).long()) for token in (1, 77, 2, 3, 4)]
    assert "token id 77" in notes_of(trainer_of(Bigram(late), batches).fit, error=RuntimeError)


def test_a_model_that_maps_its_ids_trains_and_other_errors_get_no_note(tmp_path):
    batches = [(torch.full((2, 4), 77), torch.zeros(2, 4).long())]
    assert trainer_of(Bigram(lambda ids: ids % 50), batches).fit().batch == 12
    assert "token id" not in notes_of(trainer_of(Bigram(lambda ids: [][0]), batches).fit)
    assert "token id" not in notes_of(trainer_of(Bigram(lambda ids: ids + 50), [files(tmp_path)[0]]).fit)


def test_ids_on_a_device_are_not_read():
    watch, ids = VocabularyWatch(model := Bigram()), torch.full((2, 4), 77)
    watch.see((ids.to("meta"), ids.to("meta")), ListFeed([], "data"))  # Reading a meta tensor raises.
    assert notes_of(watch.explaining()(model), ids) == ""


def test_the_escapes_in_a_files_name_are_spelt_out(tmp_path):
    (folder := tmp_path / "a\x1bc").mkdir()
    assert r"a\x1bc/b.bin" in notes_of(trainer_of(Bigram(), Loader(files(folder), 2)).fit)
