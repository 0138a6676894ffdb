"""A run file's evaluation set is not made of its training set's random draws, and a random split stays a split."""

import torch

from tests.cli.test_train import built

SPLIT = """
def split(part: int):
    inputs = torch.arange(600.0).view(100, 6)
    return torch.utils.data.random_split(TensorDataset(inputs, torch.arange(100) % 3), [70, 30])[part]
"""
COLUMNS = """
def columns():
    table = torch.randn(7, 32).T  # Stored by columns, as pandas stores it.
    return TensorDataset(table[:, :6], table[:, 6:])
"""


def rows(loader):
    return {tuple(loader.dataset[index][0].tolist()) for index in range(len(loader.dataset))}


def loader(dataset):
    return f"{{_target_: Loader, batch_size: 8, dataset: {{_target_: project.{dataset}}}}}"


def test_random_sets_differ_and_the_training_set_is_that_of_the_seed(run_file):
    arguments = built(run_file, f"eval_dataloader={loader('data, size: 16')}")
    assert not rows(arguments["train_dataloader"]) & rows(arguments["eval_dataloader"])
    expected = torch.randn(32, 6, generator=torch.Generator().manual_seed(7))
    assert torch.equal(arguments["train_dataloader"].dataset.tensors[0], expected)
    assert rows(built(run_file, f"eval_dataloader={loader('data, size: 16')}")["eval_dataloader"]) == rows(
        arguments["eval_dataloader"]
    )


def test_each_part_of_a_random_split_is_kept(run_file):
    with (run_file.parent / "project.py").open("a") as module:
        module.write(SPLIT)
    train = f"train_dataloader={loader('split, part: 0')}"
    for part, count in ((0, 70), (1, 100)):
        arguments = built(run_file, train, f"eval_dataloader={loader(f'split, part: {part}')}")
        assert len(rows(arguments["train_dataloader"]) | rows(arguments["eval_dataloader"])) == count


def test_a_table_that_is_stored_by_columns_is_drawn_apart(run_file):
    with (run_file.parent / "project.py").open("a") as module:
        module.write(COLUMNS)
    arguments = built(run_file, f"train_dataloader={loader('columns')}", f"eval_dataloader={loader('columns')}")
    assert not rows(arguments["train_dataloader"]) & rows(arguments["eval_dataloader"])


def test_named_loaders_are_drawn_apart_too(run_file):
    arguments = built(run_file, "eval_dataloader=null", f"eval_dataloader={{a: {loader('data')}, b: {loader('data')}}}")
    sets = [arguments["train_dataloader"], *arguments["eval_dataloader"].values()]
    assert len(set().union(*map(rows, sets))) == 3 * 32


def test_each_named_loader_cuts_a_random_split_alike(run_file):
    with (run_file.parent / "project.py").open("a") as module:
        module.write(SPLIT)
    train, held_out = loader("split, part: 0"), loader("split, part: 1")
    named = f"eval_dataloader={{a: {held_out}, b: {held_out}}}"
    arguments = built(run_file, f"train_dataloader={train}", "eval_dataloader=null", named)
    for evaluation in arguments["eval_dataloader"].values():
        assert not rows(arguments["train_dataloader"]) & rows(evaluation)


def test_sets_that_are_built_under_keys_of_their_own_are_drawn_apart(run_file):
    def referring(key):
        return f"{{_target_: Loader, batch_size: 8, dataset: {{_ref_: {key}}}}}"

    with run_file.open("a") as file:
        file.write("x-train: {_target_: project.data}\nx-held: {_target_: project.data, size: 16}\n")
    train = f"train_dataloader={referring('x-train')}"
    arguments = built(run_file, train, f"eval_dataloader={referring('x-held')}")
    assert not rows(arguments["train_dataloader"]) & rows(arguments["eval_dataloader"])
    arguments = built(run_file, train, f"eval_dataloader={referring('x-train')}")
    assert arguments["train_dataloader"].dataset is arguments["eval_dataloader"].dataset


STREAM = """
class Batches:
    def __init__(self, size: int):
        self.left = list(torch.randn(size, 6).split(8))

    def __iter__(self):
        while self.left:
            yield self.left.pop(0), torch.zeros(8, dtype=torch.long)
"""


def test_streams_are_drawn_apart_and_not_used_up(run_file):
    with (run_file.parent / "project.py").open("a") as module:
        module.write(STREAM)
    keys = {"train_dataloader": 64, "eval_dataloader": 32}
    arguments = built(run_file, *(f"{key}={{_target_: project.Batches, size: {size}}}" for key, size in keys.items()))
    assert len(torch.cat([inputs for key in keys for inputs, _ in arguments[key]]).unique(dim=0)) == 96
