"""Several loaders, and targets by index or by a function's name, in a run file."""

import pytest

from tests.support import metrics_lines

MORE = """
def both(model, batch, state):
    return {name: nn.functional.cross_entropy(model(x), y) for name, (x, y) in batch.items()}

def with_index():
    return TensorDataset(*data().tensors, torch.arange(32))

def second(batch):
    return batch[1]
"""
COMMON = """\
model: {_target_: project.network}
optimizers: {_target_: torch.optim.SGD, lr: 0.1}
max_duration: 1ep
grad_accum: 2
run_dir: run
progress: false
"""
COMBINED = """\
objective: project.both
train_dataloader:
  _target_: Combined
  until: shortest
  loaders:
    a: {_target_: Loader, dataset: {_target_: project.data}, batch_size: 8}
    b: {_target_: Loader, dataset: {_target_: project.data, size: 8}, batch_size: 4}
"""
TRIPLES = """\
loss: torch.nn.functional.cross_entropy
train_dataloader: {_target_: Loader, dataset: {_target_: project.with_index}, batch_size: 8}
batch_spec: {targets: %s}
"""


@pytest.mark.parametrize(("text", "samples"), [(COMBINED, 24), (TRIPLES % 1, 32), (TRIPLES % "project.second", 32)])
def test_the_run_file_trains(text, samples, run_file, command, tmp_path):
    module = run_file.with_name("project.py")
    module.write_text(module.read_text() + MORE)
    run_file.write_text(COMMON + text)
    status, _, errors = command("train", run_file)
    assert status == 0, errors
    assert metrics_lines(next(tmp_path.rglob("metrics.jsonl")).parent)[-1]["sample"] == samples
