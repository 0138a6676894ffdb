"""What processes must do together, and what is refused because they could not."""

import itertools
import json
import os
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from stretto import Access, ConfigError, ConflictError, Event, Loader, StateAccessError
from stretto.algorithms import (
    GradientClipping,
)
from stretto.parallel import DDP, FSDP
from stretto.run import agreement
from stretto.step import batches as batch_source
from tests.parallel.workloads import each_strategy
from tests.processes import outcomes_on, rank, run_on
from tests.support import Do, Watch, batches, make_trainer, mlp, samples


def ask_on_one_process(parallel, folder):
    def ask(state):
        if rank() == 1 and state.step:
            [state.request_eval, state.request_checkpoint, lambda: state.request_stop("enough")][state.step - 1]()

    evaluated = Watch(Event.EVAL_END, lambda state: state.step)
    evaluated.name = "Evaluated"
    arguments = {"eval_dataloader": batches(1), "callbacks": [Watch(Event.BATCH_END, ask), evaluated]}
    return make_trainer(parallel=parallel, run_dir=folder, **arguments).fit().batch.value, evaluated.seen


@each_strategy
def test_what_one_process_asks_for_all_do(parallel, tmp_path):
    assert run_on(2, ask_on_one_process, parallel, tmp_path) == [(3, [1])] * 2
    assert [json.loads(path.read_text())["batch"] for path in sorted(tmp_path.glob("*/*/manifest.json"))] == [2, 3]
    assert "enough" in (tmp_path / "run.json").read_text()


def train_by_unequal_clocks():
    ticks = itertools.count(step=0.5 + 7 * rank())
    batch_source.perf_counter = lambda: next(ticks)
    evaluated = Watch(Event.EVAL_END, lambda state: state.timestamp)
    arguments = {"max_duration": "12sec", "eval_interval": "5sec", "eval_dataloader": batches(1)}
    return make_trainer(callbacks=evaluated, **arguments).fit(), evaluated.seen


def test_one_clock_decides_for_all():
    first, second = run_on(2, train_by_unequal_clocks)
    assert first == second
    assert [int(each.total_wct.total_seconds()) // 5 for each in first[1]] == [1, 2, 2]
    assert first[0].batch > 2  # The second process's clock would have ended the run by then.


DIFFERENCES = {
    "seed": {"seed": 1},
    "max_duration": {"max_duration": "2ep"},
    "grad_accum": {"grad_accum": 2},
    "GradientClipping": {"algorithms": GradientClipping(1.0)},
    "optimizers": {"optimizers": lambda model: torch.optim.AdamW(model.parameters(), lr=0.5)},
    "tensors": {"model": mlp(batch_norm=True)},
    "batches": {"train_dataloader": Loader(TensorDataset(*samples(16)), 4)},
    "loaders": {"eval_dataloader": batches(1)},
    "parallel": {"parallel": "fsdp"},
    "train_dataloader": {"train_dataloader": None},
}


def build_differently(difference):
    other = DIFFERENCES[difference]
    make_trainer(**{"train_dataloader": Loader(TensorDataset(*samples(16)), 8)} | (other if rank() else {}))


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_difference_between_processes_is_named_on_all(difference):
    for error in outcomes_on(2, build_differently, difference):
        assert isinstance(error, ConfigError)
        assert difference in str(error)
        assert "on process 1" in str(error)


def use_disks_of_their_own(root, run_dir):
    agreement._LOOKS = 2
    (root / str(rank())).mkdir()
    os.chdir(root / str(rank()))
    make_trainer(run_dir=run_dir)


@pytest.mark.parametrize("run_dir", ["/proc/self/cwd/run", "memory://run"])
def test_a_run_dir_that_is_not_shared_is_refused_before_the_first_step(run_dir, tmp_path):
    if run_dir.startswith("/proc") and not Path("/proc/self/cwd").exists():
        pytest.skip("needs a path that leads each process elsewhere")
    for error in outcomes_on(2, use_disks_of_their_own, tmp_path, run_dir):
        assert isinstance(error, ConfigError)
        assert "is not shared" in str(error)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def declare_write(event, key):
    make_trainer(train_dataloader=Loader(TensorDataset(*samples()), 8), algorithms=Do(event, Access(writes={key})))


@pytest.mark.parametrize(
    ("event", "key"),
    [
        (Event.BEFORE_FORWARD, "parameters"),
        (Event.AFTER_LOSS, "optimizer.lr"),
        (Event.AFTER_DATALOADER, "train_batch_size"),
        (Event.EVAL_BATCH_END, "max_duration"),
    ],
)
def test_shared_state_cannot_be_written_at_an_event_that_a_process_may_skip(event, key):
    with pytest.raises(ConflictError, match=f"Do writes '{key}' at {event.name}"):
        run_on(2, declare_write, event, key)


def write_undeclared(parallel):
    def write(state):
        next(state.model.parameters()).data.mul_(2)

    make_trainer(algorithms=Do(Event.AFTER_STEP, Access(reads={"parameters"}), write), parallel=parallel).fit()


def test_the_audit_sees_writes_to_shards():
    with pytest.raises(StateAccessError, match="changed 'parameters' in place"):
        run_on(2, write_undeclared, "fsdp")


def build_badly(mistake):
    outside = torch.ones(2, requires_grad=True)
    make_trainer(
        **{
            'grad_accum="auto" needs one process': {"grad_accum": "auto"},
            "no parameter of the model": {"optimizers": lambda model: torch.optim.SGD([*model.parameters(), outside])},
            "has no values yet": {"model": torch.nn.LazyLinear(3)},
        }[mistake]
    )


@pytest.mark.parametrize(
    "mistake", ['grad_accum="auto" needs one process', "no parameter of the model", "has no values yet"]
)
def test_what_only_one_process_can_do_is_refused(mistake):
    with pytest.raises(ConfigError, match=mistake):
        run_on(2, build_badly, mistake)


def test_bad_options_are_refused():
    with pytest.raises(ConfigError, match="is unknown"):
        make_trainer(parallel="zero")
    for kind in (DDP, FSDP):
        with pytest.raises(ConfigError, match="no clock time"):
            kind(timeout="3ba")
