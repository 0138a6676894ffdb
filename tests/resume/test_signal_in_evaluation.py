"""A signal doesn't wait for an evaluation, and the run still ends as if it had never come."""

import csv
import signal

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import TensorDataset

from stretto import Access, Algorithm, Callback, Checkpoints, Event, Loader
from stretto.algorithms import EMA
from stretto.loggers import CSVLogger
from stretto.schedules import ComposableScheduler
from tests.checkpoint.runs import facts
from tests.parallel.workloads import fitted
from tests.processes import rank, run_on
from tests.resume.workload import logged
from tests.support import Watch, assert_same_bits, make_trainer, mlp, samples


class Tallies(Callback):
    """Carries state and random draws from one evaluation to the next, and logs them."""

    def __init__(self):
        self.total, self.batches = 0.0, 0

    def eval_start(self, state, logger):
        self.total += torch.rand((), generator=state.rng).item()

    def eval_batch_end(self, state, logger):
        self.batches += 1
        self.total += 0 if state.world_size > 1 else 1  # A checkpoint keeps only the first process's.

    def eval_end(self, state, logger):
        logger.log_metrics({f"total/{rank()}": self.total})

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def build(folder, at=None, number=signal.SIGTERM, algorithms=(), **arguments):
    """Two epochs of four steps. At the event and step `at`, the last process gets the signal, once."""
    event, step = at or (Event.BATCH_END, None)

    def send(state):
        is_due = state.step == step and rank() == state.world_size - 1 and not any(sender.seen)
        if is_due:
            signal.raise_signal(number)
        return is_due

    model, sender, tallies = mlp(dropout=0.2), Watch(event, send), Tallies()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    plateau = ReduceLROnPlateau(optimizer, mode="max", factor=0.5, patience=0, threshold=0.9)
    trainer = make_trainer(
        model,
        optimizers=optimizer,
        schedulers=[
            ComposableScheduler(plateau, "epoch", mode="max"),
            ComposableScheduler(ExponentialLR(optimizer, 0.9), "epoch"),
        ],
        train_dataloader=Loader(TensorDataset(*samples(32)), 8, shuffle=True),
        eval_dataloader=Loader(TensorDataset(*samples(17)), 4),
        max_duration="2ep",
        eval_interval="2ba",
        log_interval="3ba",
        algorithms=[EMA(), *algorithms],
        callbacks=[sender, tallies, CSVLogger()],
        run_dir=folder,
        checkpoints=Checkpoints(every="100ba", best="eval/loss"),
        **arguments,
    )
    return trainer, tallies


def results(trainer, folder):
    bits = fitted(trainer)
    if rank():
        return bits, None
    with open(folder / "metrics.csv", newline="") as file:
        rows = [row | {"seconds": ""} for row in csv.DictReader(file)]
    return bits, (logged(folder), rows, facts(folder)["status"])


def break_and_resume(folder, at, **arguments):
    """Compares with an unbroken run. Returns how many batches had been evaluated at the stop."""
    trainer, tallies = build(folder / "broken", at, **arguments)
    with pytest.raises(SystemExit):
        trainer.fit()
    assert rank() or facts(folder / "broken")["status"] == "stopped"
    resumed, _ = build(folder / "broken", **arguments)
    assert resumed.state.step == at[1]
    bits, records = results(resumed, folder / "broken")
    whole_bits, whole_records = results(build(folder / "whole", **arguments)[0], folder / "whole")
    assert_same_bits(bits, whole_bits)
    assert records == whole_records
    return tallies.batches


@pytest.mark.parametrize("step", [2, 4, 8], ids=["mid-epoch", "end of an epoch", "last step"])
@pytest.mark.parametrize(("event", "batches"), [(Event.BATCH_END, 0), (Event.EVAL_BATCH_END, 1)])
def test_the_evaluation_is_left_to_the_resumed_run(tmp_path, event, batches, step):
    assert break_and_resume(tmp_path, (event, step)) == 5 * (step // 2 - 1) + batches


def test_the_same_trainer_carries_on_after_ctrl_c(tmp_path):
    trainer, _ = build(tmp_path / "broken", (Event.EVAL_BATCH_END, 4), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit()
    bits, records = results(trainer, tmp_path / "broken")
    whole_bits, whole_records = results(build(tmp_path / "whole")[0], tmp_path / "whole")
    assert_same_bits(bits, whole_bits)
    assert records == whole_records


class Shrinks(Algorithm):
    def __init__(self):
        self.access = {Event.EVAL_START: Access(writes={"optimizer.weight_decay"})}

    def apply(self, event, state, logger):
        state.optimizers[0].param_groups[0]["weight_decay"] /= 2


def test_an_evaluation_in_which_an_algorithm_has_written_is_finished(tmp_path):
    assert break_and_resume(tmp_path, (Event.EVAL_BATCH_END, 2), algorithms=[Shrinks()]) == 5


def under_each_strategy(folder):
    return [break_and_resume(folder / each, (Event.EVAL_BATCH_END, 2), parallel=each) for each in ("ddp", "fsdp")]


def test_a_signal_to_one_process_takes_all_out_of_the_evaluation(tmp_path):
    assert run_on(2, under_each_strategy, tmp_path) == [[1, 1], [1, 1]]
