import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from stretto import Loader, NonFiniteError
from stretto.algorithms import EMA, GradientClipping
from stretto.schedules import Cosine
from tests.real_models.journey import eager_ways, stop_resume_and_export
from tests.support import assert_same_bits, batches, make_trainer, mlp


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 8, num_layers=2, dropout=0.1, batch_first=True), nn.Linear(8, 2)

    def forward(self, packed):
        return self.head(self.lstm(packed)[1][0][-1])


class Tagger(Reader):
    def forward(self, packed):
        return self.head(self.lstm(packed)[0].data)


class PacksForItself(Reader):
    def forward(self, inputs, lengths):
        return super().forward(pack_padded_sequence(inputs, lengths.cpu(), batch_first=True, enforce_sorted=False))


def sequences(model, collate, **more):
    rows = [torch.randn(2 + row % 5, 3) for row in range(24)]
    return {
        "model": model,
        "train_dataloader": DataLoader(rows, batch_size=6, shuffle=True, collate_fn=collate),
        "eval_dataloader": DataLoader(rows, batch_size=12, collate_fn=collate),
        "algorithms": [GradientClipping(1.0)],
    } | more


def classes(rows):
    return torch.stack([row.sum() > 0 for row in rows]).long()


def packed_by_the_loader():
    return sequences(Reader(), lambda rows: (pack_sequence(rows, enforce_sorted=False), classes(rows)))


def packed_targets():
    def collate(rows):
        tags = [(row[:, 0] > 0).long() for row in rows]
        return pack_sequence(rows, enforce_sorted=False), pack_sequence(tags, enforce_sorted=False)

    return sequences(Tagger(), collate, loss=lambda outputs, targets: F.cross_entropy(outputs, targets.data))


def packed_by_the_model():
    def collate(rows):
        lengths = torch.tensor([len(row) for row in rows])
        return {"inputs": pad_sequence(rows, batch_first=True), "lengths": lengths, "targets": classes(rows)}

    return sequences(PacksForItself(), collate)


def regression():
    inputs = torch.randn(44, 5)
    data = TensorDataset(inputs, inputs @ torch.randn(5, 2))
    return {
        "model": nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2)),
        "loss": nn.MSELoss(),
        "metrics": {"error": F.l1_loss},
        "train_dataloader": Loader(data, batch_size=12, shuffle=True),
        "eval_dataloader": Loader(data, batch_size=20),
    }


class Assortment(nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse, self.tied = nn.Embedding(10, 6, sparse=True), nn.Embedding(10, 6)
        self.frozen, self.unused = nn.Linear(6, 6).requires_grad_(False), nn.Linear(2, 2)
        self.lazy, self.norm, self.head = nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.Linear(6, 10)
        self.head.weight = self.tied.weight

    def forward(self, ids):
        return self.head(self.norm(self.lazy(self.frozen(self.sparse(ids) + self.tied(ids)).flatten(1))))


def assortment():
    model, data = Assortment(), TensorDataset(torch.randint(10, (48, 3)), torch.randint(10, (48,)))
    dense = [parameter for parameter in model.parameters() if parameter is not model.sparse.weight]
    return {
        "model": model,
        "optimizers": [torch.optim.AdamW(dense, lr=0.01), torch.optim.SparseAdam(model.sparse.parameters())],
        "train_dataloader": Loader(data, batch_size=12, shuffle=True),
        "eval_dataloader": Loader(data, batch_size=24),
    }


def assortment_with_a_recipe():
    return assortment() | {"algorithms": [GradientClipping(0.5), EMA(0.9)], "schedulers": Cosine()}


def muon_with_adamw():
    arguments = regression()
    matrices = [parameter for parameter in arguments["model"].parameters() if parameter.ndim == 2]
    others = [parameter for parameter in arguments["model"].parameters() if parameter.ndim != 2]
    optimizers = [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.003)]
    return arguments | {"optimizers": optimizers, "schedulers": Cosine(warmup="2ba"), "precision": "bf16"}


@eager_ways
@pytest.mark.parametrize(
    "script",
    [
        packed_by_the_loader,
        packed_targets,
        packed_by_the_model,
        regression,
        assortment,
        assortment_with_a_recipe,
        muon_with_adamw,
    ],
)
def test_a_script_resumes_to_the_same_bits_and_exports(tmp_path, script, way):
    stop_resume_and_export(script, tmp_path, **way)


@pytest.mark.parametrize("script", [packed_by_the_model, assortment_with_a_recipe, muon_with_adamw])
def test_a_compiled_script_does_too(tmp_path, script):
    stop_resume_and_export(script, tmp_path, compile=True, max_duration="4ba")


@pytest.mark.filterwarnings("ignore:Discarded step", "ignore:.*torch.jit")
def test_a_torchscript_model_resumes_and_a_bad_batch_spares_its_statistics(tmp_path):
    def script():
        return {"model": torch.jit.script(mlp(batch_norm=True))}

    stop_resume_and_export(script, tmp_path)
    model, ((inputs, targets),) = script()["model"], batches(1)
    with pytest.raises(NonFiniteError, match="Every step was discarded"):
        make_trainer(model, train_dataloader=[(inputs * torch.nan, targets)]).fit()
    assert_same_bits(model, script()["model"])
