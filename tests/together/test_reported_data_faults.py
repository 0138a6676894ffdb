"""Faults with data and batches that users have reported to other projects."""

import copy
from collections import defaultdict
from dataclasses import dataclass, field

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from stretto import Event, Loader
from stretto.algorithms import LabelSmoothing
from tests.support import Watch, assert_same_bits, batches, make_trainer, mlp, samples, weights

IDS = torch.randint(11, (4, 6), generator=torch.Generator().manual_seed(0))


def gpt2():
    torch.manual_seed(0)
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2))


def trained(data, model=None, **arguments):
    trainer = make_trainer(model, train_dataloader=data, **arguments)
    trainer.fit()
    return weights(trainer.state.model)


@dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor
    version: int = field(init=False, default=3)


# https://github.com/huggingface/accelerate/issues/4154, https://github.com/Lightning-AI/pytorch-lightning/issues/9930
@pytest.mark.parametrize("pack", [lambda x, y: defaultdict(list, x=x, y=y), Record])
def test_containers_with_unusual_constructors_are_split_and_rewritten(pack):
    def train(data):
        return trained(data, grad_accum=2, algorithms=[LabelSmoothing(0.1)])

    assert_same_bits(train([pack(*batch) for batch in batches()]), train(batches()))


class Densify(nn.Module):
    def forward(self, inputs):
        self.layout = inputs.layout
        return inputs.to_padded_tensor(0.0).sum(1) if inputs.is_nested else inputs.to_dense()


# https://github.com/Lightning-AI/pytorch-lightning/issues/21588
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.jagged, torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_jagged_and_sparse_inputs_are_split_by_sample(layout):
    def convert(inputs):
        if layout is not torch.jagged:
            return inputs.to_sparse(layout=layout)
        rows = [F.pad(row[None], (0, 0, 0, index)) for index, row in enumerate(inputs)]
        return torch.nested.nested_tensor(rows, layout=layout)

    model, plain = nn.Sequential(Densify(), mlp()), nn.Sequential(Densify(), mlp())
    converted = [(convert(inputs), targets) for inputs, targets in batches()]
    torch.testing.assert_close(trained(converted, model, grad_accum=3), trained(batches(), plain))
    assert model[0].layout is layout


# https://github.com/pytorch/pytorch/issues/13223
@pytest.mark.parametrize(
    ("size", "rest", "expected"), [(16, 6, [2, 2, 2]), (16, 3, [3]), (16, 9, [3, 2, 2, 2]), (8, 4, [2, 2])]
)
def test_splitting_a_short_last_batch_leaves_batch_norm_no_single_sample(size, rest, expected):
    sizes = Watch(Event.BEFORE_FORWARD, lambda state: len(state.inputs))
    trained(Loader(TensorDataset(*samples(size + rest)), size), mlp(batch_norm=True), grad_accum=4, callbacks=[sizes])
    assert sizes.seen == [size // 4] * 4 + expected


# https://github.com/pytorch/pytorch/issues/57429
def test_a_batch_whose_samples_were_all_filtered_out_spoils_nothing():
    first, second = batches(2)
    data = [first, (first[0][:0], first[1][:0]), second]
    arguments = {"optimizers": lambda model: torch.optim.SGD(model.parameters(), lr=0.1), "grad_accum": 2}
    assert_same_bits(trained(data, **arguments), trained([first, second], **arguments))
    assert make_trainer().evaluate(data) == make_trainer().evaluate([first, second])


# https://github.com/Lightning-AI/pytorch-lightning/issues/5055
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stop_iteration_in_a_dataset_is_an_error_and_not_the_end_of_the_epoch(workers):
    class Faulty(Dataset):
        def __len__(self):
            return 32

        def __getitem__(self, index):
            if index == 20:
                raise StopIteration("out of noise")
            return torch.zeros(6), 1

    with pytest.raises(StopIteration, match="out of noise"):
        trained(DataLoader(Faulty(), 8, num_workers=workers))


# https://github.com/Lightning-AI/pytorch-lightning/issues/12956
def test_an_iterator_that_rewinds_as_it_ends_gives_every_epoch():
    class Pipeline:
        position = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.position = (self.position + 1) % 5
            if not self.position:
                raise StopIteration
            return batches()[self.position - 1]

    assert_same_bits(trained(Pipeline(), max_duration="3ep"), trained(batches(), max_duration="3ep"))


# https://github.com/Lightning-AI/pytorch-lightning/pull/21552
def test_an_epoch_that_is_shorter_than_its_length_says_is_still_evaluated():
    class Estimate:
        def __len__(self):
            return 9

        def __iter__(self):
            return iter(batches())

    steps = Watch(Event.EVAL_END, lambda state: state.step)
    trained(Estimate(), eval_dataloader=batches(), max_duration="3ep", callbacks=[steps])
    assert steps.seen == [4, 8, 12]


# https://github.com/Lightning-AI/pytorch-lightning/issues/434
def test_evaluating_on_the_training_loader_in_mid_epoch_keeps_its_place():
    loader = DataLoader(TensorDataset(*samples()), 8, shuffle=True, num_workers=1, persistent_workers=True)
    assert_same_bits(trained(loader, eval_dataloader=loader, eval_interval="1ba"), trained(loader))


# https://github.com/huggingface/transformers/issues/43598
def test_a_column_that_the_model_does_not_take_is_named_with_the_way_on():
    class Scaled(nn.Linear):
        def forward(self, x, scale=1):
            return super().forward(x) * scale

    data = [{"x": inputs, "y": targets, "text": ["a"] * 8} for inputs, targets in batches()]
    assert_same_bits(trained(data), trained(batches()))  # A model of one argument is given only the inputs.
    with pytest.raises(TypeError) as caught:
        make_trainer(Scaled(6, 3), train_dataloader=data).fit()
    assert "x (a tensor of shape (8, 6)), text (a list of 8 item(s)). Load just" in "".join(caught.value.__notes__)


class Detector(nn.Module):
    """Like torchvision's, it takes the targets and returns its losses."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, images, targets=None):
        assert targets is not None
        return {"class": F.cross_entropy(self.net(torch.stack(images)), torch.stack([t["label"] for t in targets]))}


# https://github.com/pytorch/vision/issues/1350
def test_a_model_that_needs_its_targets_is_told_how_to_get_them():
    class Detection(Detector):
        def forward(self, batch):
            return super().forward(*batch)

        def loss(self, outputs, batch):
            return outputs

    data = [(list(inputs), [{"label": label} for label in targets]) for inputs, targets in batches()]
    with pytest.raises(AssertionError) as caught:
        trained(data, Detector(), loss=None)
    assert "loss(outputs, batch) method" in "".join(caught.value.__notes__)
    trained(data, model := Detection(), loss=None, grad_accum=2)
    torch.testing.assert_close(weights(model.net), trained(batches()))


# https://github.com/huggingface/transformers/pull/45852
def test_a_four_dimensional_mask_is_split_and_not_counted_as_tokens():
    batch = {"input_ids": IDS, "labels": IDS, "attention_mask": torch.ones(4, 1, 6, 6).tril().bool()}
    assert make_trainer(gpt2(), loss=None, train_dataloader=[batch], grad_accum=2).fit().token == 24


# https://github.com/huggingface/transformers/pull/31629
def test_a_batch_packed_into_one_row_is_trained_on_whole():
    rows = [{"input_ids": list(range(1, length + 1))} for length in (2, 3, 4, 5)]
    loader, model = DataLoader(rows, 4, collate_fn=hf.DataCollatorWithFlattening()), gpt2()
    whole = trained(loader, copy.deepcopy(model), loss=None)
    assert make_trainer(model, loss=None, train_dataloader=loader, grad_accum=2).fit().token == 14
    assert_same_bits(weights(model), whole)


# https://github.com/huggingface/transformers/issues/30631
def test_predictions_do_not_hold_on_to_key_value_caches():
    model = gpt2().eval()
    expected = model(input_ids=IDS)
    assert any(isinstance(value, hf.Cache) for value in expected.values())
    (outputs,) = make_trainer(model, loss=None).predict([{"input_ids": IDS}])
    assert (type(outputs), list(outputs)) == (type(expected), ["logits"])
    torch.testing.assert_close(outputs.logits, expected.logits)


# https://github.com/mosaicml/composer/issues/1382
def test_a_metric_under_two_names_sees_each_batch_once():
    class Count:
        def reset(self):
            self.samples = 0

        def update(self, outputs, targets):
            self.samples += len(targets)

        def compute(self):
            return self.samples

    shared = Count()
    results = make_trainer(metrics={"a": shared, "b": shared, "c": Count()}).evaluate(batches())
    assert [results[f"eval/{name}"] for name in "abc"] == [32, 32, 32]
