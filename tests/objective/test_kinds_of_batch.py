"""Batches that are not pairs train as in a plain loop, as they are or with the BatchSpec that the error shows."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import BatchSpec, DataError
from stretto.algorithms import LabelSmoothing
from tests.objective.reference import by_hand, sgd
from tests.processes import run_on
from tests.support import batches, make_trainer, mlp, weights

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning:torch")


def trained(model, data, **options):
    trainer = make_trainer(model, train_dataloader=data, optimizers=sgd, **options)
    trainer.fit()
    return trainer


def pasted(model, data):
    """The argument that the error shows."""
    with pytest.raises(DataError) as raised:
        trained(model, data)
    return eval(re.search(r"batch_spec=(BatchSpec\(.*?\))\. ", str(raised.value))[1], {"BatchSpec": BatchSpec})


def plain_weights():
    return by_hand(mlp(), batches(), lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))


NAMES = [f"{index}.png" for index in range(8)]


@pytest.mark.parametrize("grad_accum", [1, 3])
@pytest.mark.parametrize(
    "pack",
    [
        lambda x, y: {"image": x, "mask": y},
        lambda x, y: {"masks": y, "pixel_values": x, "path": NAMES},
        lambda x, y: {"id": torch.arange(8), "image": x, "label": y},
    ],
)
def test_a_batch_whose_meaning_is_plain_needs_no_option(pack, grad_accum):
    trainer = trained(mlp(), [pack(*batch) for batch in batches()], grad_accum=grad_accum)
    torch.testing.assert_close(weights(trainer.state.model), plain_weights())


def test_an_algorithm_can_write_a_mask_that_is_the_targets():
    data = [{"image": x, "mask": y} for x, y in batches()]
    expected = by_hand(mlp(), batches(), lambda model, b: F.cross_entropy(model(b[0]), b[1], label_smoothing=0.1))
    torch.testing.assert_close(weights(trained(mlp(), data, algorithms=LabelSmoothing(0.1)).state.model), expected)


@pytest.mark.parametrize(
    "pack",
    [
        lambda x, y: (x, y, torch.arange(8)),
        lambda x, y: [x, y, NAMES, torch.ones(8)],
        lambda x, y: {"image": x, "species": y, "path": NAMES},
        lambda x, y: {"features": x, "species": y},
    ],
)
def test_the_batch_spec_in_the_error_works_when_it_is_pasted(pack):
    data = [pack(*batch) for batch in batches()]
    trainer = trained(mlp(), data, batch_spec=pasted(mlp(), data), grad_accum=3)
    torch.testing.assert_close(weights(trainer.state.model), plain_weights())


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp()

    def forward(self, image, mask):
        return self.inner(image * mask)


def test_a_model_of_two_arguments_takes_two_items_of_a_triple():
    data = [(x, (x > 0).float(), y) for x, y in batches()]
    expected = by_hand(Masked(), data, lambda model, batch: F.cross_entropy(model(*batch[:2]), batch[2]))
    torch.testing.assert_close(
        weights(trained(Masked(), data, batch_spec=pasted(Masked(), data)).state.model), expected
    )


def test_a_mask_that_the_model_takes_is_not_taken_for_the_targets():
    data = [{"image": x, "mask": (x > 0).float()} for x, _ in batches()]
    with pytest.raises(DataError, match="the model takes that as an argument"):
        trained(Masked(), data)
    model = Masked()
    torch.testing.assert_close(make_trainer(model).predict(data), [model(**batch).detach() for batch in data])


class TakesAnything(Masked):
    def forward(self, image, **others):
        return super().forward(image, others.get("mask", 1))


def test_only_the_user_can_say_whether_a_model_that_takes_anything_needs_the_mask():
    masked, model = [{"image": x, "mask": (x > 0).float()} for x, _ in batches()], TakesAnything()
    torch.testing.assert_close(make_trainer(model).predict(masked), [model(**batch).detach() for batch in masked])
    with pytest.raises(DataError, match=r'BatchSpec\(targets="mask"\)'):
        trained(model, [{"image": x, "mask": y[:, None]} for x, y in batches()])
    trained(model, [{"image": x, "mask": y} for x, y in batches()], batch_spec=BatchSpec(targets="mask"))
    torch.testing.assert_close(weights(model.inner), plain_weights())


def test_targets_that_are_given_by_key_may_be_absent_only_in_prediction():
    data, spec = [{"image": x} for x, _ in batches()], BatchSpec(targets="species")
    assert len(make_trainer(batch_spec=spec).predict(data)) == 4
    with pytest.raises(DataError, match=r"BatchSpec\(targets='species'\) finds nothing"):
        trained(mlp(), data, batch_spec=spec)


def graphs(per_node):
    from torch_geometric.data import Data

    generator, found = torch.Generator().manual_seed(0), []
    for index in range(14):
        nodes = 3 + index % 5
        x, edges = torch.randn(nodes, 6, generator=generator), torch.randint(nodes, (2, 9), generator=generator)
        found.append(Data(x=x, edge_index=edges, y=x[: nodes if per_node else 1, :3].argmax(1)))
    return found


def graph_loader(per_node):
    from torch_geometric.loader import DataLoader

    return DataLoader(graphs(per_node), batch_size=6)


def node_model():
    from torch_geometric.nn import GCN

    torch.manual_seed(0)
    return GCN(6, 8, num_layers=2, out_channels=3)


def node_loss(model, graph):
    return F.cross_entropy(model(graph.x, graph.edge_index), graph.y)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes = node_model()

    def forward(self, graph):
        from torch_geometric.nn import global_mean_pool

        return global_mean_pool(self.nodes(graph.x, graph.edge_index), graph.batch)


@pytest.mark.parametrize("grad_accum", [1, 2])
@pytest.mark.parametrize("per_node", [False, True])
def test_a_batch_of_graphs_needs_no_option(per_node, grad_accum):
    build, loss = (node_model, node_loss) if per_node else (Pooled, lambda model, b: F.cross_entropy(model(b), b.y))
    labels = {"labels": lambda outputs, targets: torch.tensor(float(len(targets) == len(outputs)))}
    trainer = trained(build(), graph_loader(per_node), grad_accum=grad_accum, metrics=labels)
    torch.testing.assert_close(weights(trainer.state.model), by_hand(build(), graph_loader(per_node), loss))
    assert trainer.state.timestamp.sample == 14
    assert trainer.evaluate(graph_loader(per_node))["eval/labels"] == 1


def train_on_graphs():
    from torch_geometric.data import Batch

    from stretto import Loader

    return weights(trained(node_model(), Loader(graphs(True), 6, collate_fn=Batch.from_data_list)).state.model)


def test_processes_share_out_graphs():
    for found in run_on(2, train_on_graphs):
        torch.testing.assert_close(found, by_hand(node_model(), graph_loader(True), node_loss))


def test_the_held_out_nodes_of_a_graph_are_never_trained_on():
    graph = graphs(per_node=True)[4]
    graph.train_mask = torch.arange(7) < 4
    trainer = trained(node_model(), [graph], batch_spec=pasted(node_model(), [graph]))
    expected = by_hand(node_model(), [graph], lambda model, g: F.cross_entropy(model(g.x, g.edge_index)[:4], g.y[:4]))
    torch.testing.assert_close(weights(trainer.state.model), expected)
