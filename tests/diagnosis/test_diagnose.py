import copy
import math
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, default_collate

from stretto import (
    Access,
    Algorithm,
    Callback,
    CheckpointError,
    Checkpoints,
    ConfigError,
    Event,
    Loader,
    NonFiniteError,
    Phase,
    Rollback,
)
from stretto.algorithms import EMA, GradientClipping, MixUp
from stretto.data import Stream
from stretto.schedules import ComposableScheduler
from tests.processes import outcomes_on, run_on
from tests.replay.stand_in import install
from tests.resume import test_rollback
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp, samples, weights

pytestmark = pytest.mark.filterwarnings("ignore:Discarded step")

BAD = 29


class Planted(Dataset):
    def __init__(self, value=math.nan):
        self.inputs, self.targets = samples(48)
        self.inputs[BAD, 0] = value

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return self.inputs[index], self.targets[index]


def jitter(sample):
    return sample[0] + 0.1 * torch.randn(6), sample[1]


def job(run_dir, *, value=math.nan, workers=0, collate=None, **arguments):
    loader = Loader(Planted(value), 8, shuffle=True, transform=jitter, num_workers=workers, collate_fn=collate)
    defaults = {"model": mlp(dropout=0.1), "train_dataloader": loader, "max_duration": "2ep", "log_interval": "4ba"}
    if run_dir is not None:
        defaults["checkpoints"] = Checkpoints(every="3ba", keep=None)
    return make_trainer(run_dir=run_dir, **defaults | arguments)


def last_discarded(run_dir):
    return [step for line in metrics_lines(run_dir) for step in line.get("discarded", {}).get("steps", ())][-1]


def contents(folder):
    files = sorted(Path(folder).rglob("*"))
    return {file: (file.is_file() and file.read_bytes(), file.stat().st_mtime_ns) for file in files}


class Tracker(Callback):
    """Notes every call, and logs a table, which a fit writes to a file."""

    calls = 0

    def _note(self, *_):
        self.calls += 1

    fit_start = metrics_line = close = state_dict = load_state_dict = _note

    def batch_end(self, state, logger):
        logger.log_table("steps", [{"step": state.step}])
        self._note()


def test_it_names_the_planted_sample_and_layer_and_touches_nothing(tmp_path):
    tracker, model = Tracker(), mlp(dropout=0.1, batch_norm=True)
    trainer = job(tmp_path, workers=2, model=model, callbacks=[tracker], grad_accum=2, eval_dataloader=batches())
    trainer.fit()
    before = contents(tmp_path), weights(model), tracker.calls, torch.get_rng_state(), trainer.state.timestamp

    found = trainer.diagnose(last_discarded(tmp_path))

    assert found.samples[0].dataset_index == BAD and [math.isnan(each.loss) for each in found.samples].count(True) == 1
    assert (found.first_non_finite, found.applied, found.matches_log) == ("0", False, True)
    assert f"index {BAD}" in str(found) and "its input already was not finite" in str(found)
    assert (contents(tmp_path), tracker.calls, trainer.state.timestamp) == (before[0], before[2], before[4])
    assert_same_bits((weights(model), torch.get_rng_state()), (before[1], before[3]))


def test_losses_and_norms_are_those_of_a_plain_loop(tmp_path):
    model, data = mlp(), batches(6)
    plain = copy.deepcopy(model)
    trainer = job(tmp_path, model=model, train_dataloader=data, grad_accum=3, algorithms=[GradientClipping(0.01)])
    trainer.fit()
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01)
    for inputs, targets in data[:5]:
        optimizer.zero_grad()
        (losses := F.cross_entropy(plain(inputs), targets, reduction="none")).mean().backward()
        norms = {name: float(each.grad.norm()) for name, each in plain.named_parameters()}
        nn.utils.clip_grad_norm_(plain.parameters(), 0.01)
        optimizer.step()

    found = trainer.diagnose(5)

    assert [(each.row, each.dataset_index) for each in found.samples] == [(row, None) for row in (-losses).argsort()]
    assert [each.loss for each in found.samples] == pytest.approx(sorted(losses.tolist())[::-1], rel=1e-4)
    assert found.gradient_norms == pytest.approx(norms, rel=1e-4)
    assert list(found.gradient_norms) == sorted(norms, key=norms.get, reverse=True)
    assert (found.loss, found.first_non_finite) == (pytest.approx(losses.mean().item(), rel=1e-4), None)


def plateau_job():
    model = mlp(dropout=0.1, batch_norm=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
    schedule = ComposableScheduler(plateau, interval="epoch")
    return {"model": model, "optimizers": optimizer, "schedulers": schedule, "eval_dataloader": batches()}


def two_phases():
    def objective(model, batch, state):
        return F.cross_entropy(model(batch[0]), batch[1])

    first = Phase("first", objective, lambda model: torch.optim.Adam(model[0].parameters()))
    last = Phase("last", objective, lambda model: torch.optim.Adam(model[-1].parameters()), every="2ba")
    return {"phases": [first, last], "loss": None, "optimizers": None}


class Cursor:
    """A stream that only its state can take back."""

    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield samples(8, seed=self.position)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


JOBS = {
    "algorithms": lambda: {"algorithms": [EMA(), MixUp()], "precision": "fp16", "value": 1.0},
    "plateau": lambda: plateau_job() | {"max_duration": "3ep"},
    "phases": two_phases,
    "replay": lambda: {"replay": True},
    "cursor": lambda: {"train_dataloader": Cursor(), "max_duration": "12ba"},
    "stream": lambda: {"train_dataloader": Stream(Cursor(), read_ahead=1), "max_duration": "12ba"},
}


@pytest.mark.parametrize("name", JOBS)
def test_a_later_fit_gives_the_unbroken_bits_and_log(name, tmp_path, monkeypatch):
    install(monkeypatch, Counter())
    unbroken = job(tmp_path / "whole", **JOBS[name]())
    unbroken.fit()
    last = unbroken.state.step
    stop = Watch(Event.BATCH_END, lambda state: state.step == 10 and state.request_stop())
    trainer = job(tmp_path / "run", callbacks=[stop], **JOBS[name]())
    assert trainer.diagnose(2, run_dir=tmp_path / "whole").matches_log
    trainer.fit()
    assert trainer.diagnose(5).matches_log
    assert trainer.diagnose(last, run_dir=tmp_path / "whole").matches_log
    assert trainer.diagnose(11).matches_log is None
    trainer.fit()

    assert_same_bits(trainer.state.model, unbroken.state.model)
    ours, theirs = ([line | {"seconds": 0} for line in metrics_lines(tmp_path / each)] for each in ("run", "whole"))
    assert ours == theirs


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def masked(scores):
    return torch.cat([scores, torch.full_like(scores[:, :1], -math.inf)], 1)


@pytest.mark.parametrize(
    ("layers", "loss", "culprit", "words"),
    [
        ([torch.log, torch.tanh], F.cross_entropy, "1", "forward"),
        ([torch.tanh, lambda x: (x - x).sqrt() + x], F.cross_entropy, "2", "backward pass, in SqrtBackward"),
        ([masked], F.cross_entropy, None, "are finite"),
        ([masked, lambda x: x.softmax(1), lambda x: (x - x).sqrt()], F.cross_entropy, "3", "backward"),
        ([], lambda outputs, targets: (outputs - 9).log().mean(), "<loss>", "in its value"),
        ([], lambda outputs, targets: (outputs - outputs).sqrt().mean(), "<loss>", "backward"),
    ],
)
def test_the_first_non_finite_layer(layers, loss, culprit, words):
    found = make_trainer(nn.Sequential(mlp(), *map(Apply, layers)), loss=loss).diagnose(1)
    assert found.first_non_finite == culprit and words in found.notes[0]


def test_a_collator_that_reorders_does_not_shift_the_blame(tmp_path):
    trainer = job(tmp_path, collate=lambda items: default_collate(items[::-1]))
    trainer.fit()
    worst = trainer.diagnose(last_discarded(tmp_path)).samples[0]
    assert worst.dataset_index == BAD and math.isnan(worst.loss)


def test_a_sample_with_no_labels_is_not_blamed():
    inputs, targets = samples(8)
    targets[3] = -100
    found = make_trainer(train_dataloader=[(inputs, targets)]).diagnose(1)
    assert (found.samples[-1].row, found.samples[-1].loss) == (3, 0)


def test_an_algorithm_may_log_when_a_batch_has_been_loaded(tmp_path):
    class Announcing(Algorithm):
        access = {Event.AFTER_DATALOADER: Access(reads={"batch"})}

        def apply(self, event, state, logger):
            logger.log_metrics({"largest": state.batch[0].max()})

    trainer = job(tmp_path, value=1.0, algorithms=Announcing())
    trainer.fit()
    assert trainer.diagnose(11).matches_log is True


def test_it_says_when_the_rerun_is_not_what_was_logged(tmp_path):
    job(tmp_path, value=1.0).fit()
    found = job(tmp_path, value=500.0).diagnose(11)
    assert found.matches_log is False and "DIFFERS from the log" in str(found)


def test_it_follows_evaluations_and_lines_that_a_callback_asked_for(tmp_path):
    ask = Watch(Event.BATCH_END, lambda state: state.step == 5 and state.request_eval())
    trainer = job(tmp_path, callbacks=[ask], eval_dataloader=batches(), log_interval="1h")
    trainer.fit()
    assert "up to step 5" in str(trainer.diagnose(4)) and trainer.diagnose(6).matches_log


def test_it_works_after_the_weights_were_ruined(tmp_path):
    def ruin(state):
        if state.step == 7:
            state.model[-1].weight.data.fill_(math.nan)

    trainer = job(tmp_path, value=1.0, algorithms=[Do(Event.BATCH_START, Access(writes={"parameters"}), ruin)])
    with pytest.raises(NonFiniteError):
        trainer.fit()
    found = trainer.diagnose(8)
    assert found.first_non_finite == "3" and "its parameters are not finite" in str(found)


def test_a_bad_step_before_the_first_checkpoint_is_found_by_the_trainer_that_took_it_and_by_a_resumed_one(tmp_path):
    def build():
        return job(tmp_path, checkpoints=Checkpoints(), model=mlp(dropout=0.1, batch_norm=True))

    (first := build()).fit()
    for trainer in (first, first, build()):
        found = trainer.diagnose(last_discarded(tmp_path))
        assert (found.samples[0].dataset_index, found.matches_log) == (BAD, True) and "from step 0" in str(found)
        assert trainer.state.step == 12
    assert_same_bits(trainer.state.model, first.state.model)


@pytest.mark.parametrize("name", ["algorithms", "plateau", "phases", "stream"])
def test_going_back_to_the_start_changes_no_later_step(name, tmp_path):
    (unbroken := job(None, **JOBS[name]())).fit()
    stop = Watch(Event.BATCH_END, lambda state: state.step == 10 and state.request_stop())
    (trainer := job(tmp_path, callbacks=[stop], checkpoints=Checkpoints(), **JOBS[name]())).fit()
    assert trainer.diagnose(7).matches_log and trainer.diagnose(2).matches_log
    trainer.fit()
    assert_same_bits(trainer.state.model, unbroken.state.model)


def test_the_start_may_be_another_runs(tmp_path):
    job(tmp_path / "base", max_duration="3ba").fit()
    for argument in ("weights_from", "start_from"):
        (trainer := job(tmp_path / argument, checkpoints=Checkpoints(**{argument: tmp_path / "base"}))).fit()
        assert trainer.diagnose(4).matches_log
    with pytest.raises(CheckpointError, match="Diagnose step 3 there"):
        trainer.diagnose(3)


def test_steps_out_of_reach_are_refused_and_nothing_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr("stretto.run.in_memory._MOST_BYTES_AS_BUILT", 100)
    trainer = job(tmp_path, checkpoints=Checkpoints(every="3ba", keep=2))
    trainer.fit()
    before = weights(trainer.state.model)
    with pytest.raises(CheckpointError, match=r"oldest is of step 9.*diagnose\(9, run_dir="):
        trainer.diagnose(9)
    with pytest.raises(ConfigError, match="ends after step 12"):
        trainer.diagnose(13)
    with pytest.raises(CheckpointError, match="no run in"):
        trainer.diagnose(3, run_dir=tmp_path / "typo")
    with pytest.raises(ConfigError, match="one-shot"):
        make_trainer(train_dataloader=iter(batches())).diagnose(1)
    assert_same_bits(weights(trainer.state.model), before)
    assert job(None).diagnose(9, run_dir=tmp_path).matches_log


def test_a_damaged_checkpoint_is_passed_over_and_left_in_place(tmp_path):
    trainer = job(tmp_path)
    trainer.fit()
    (tmp_path / "checkpoints/ba000000000006/weights-00000.safetensors").write_bytes(b"spoilt")
    before, found = contents(tmp_path), trainer.diagnose(7)
    assert found.matches_log and "checkpoint of step 3" in str(found) and contents(tmp_path) == before


def test_it_follows_the_history_that_a_rollback_left(tmp_path):
    trainer = test_rollback.make(tmp_path)
    trainer.fit()
    ((_, to, skip_until),) = test_rollback.recorded(tmp_path)
    inputs, targets = test_rollback.GOOD[skip_until]
    expected = F.cross_entropy(test_rollback.by_hand(test_rollback.GOOD[:to])(inputs), targets).item()

    fresh = make_trainer(optimizers=test_rollback.adam, train_dataloader=test_rollback.spoilt(), max_duration="40ba")
    found = fresh.diagnose(to + 1, run_dir=tmp_path)

    assert found.matches_log and found.loss == pytest.approx(expected)
    assert trainer.diagnose(40).matches_log


def test_a_run_that_may_roll_back_is_diagnosed_before_its_fit_and_from_its_start(tmp_path):
    trainer = job(tmp_path, value=1.0, checkpoints=Checkpoints(rollback=Rollback(back="4ba", skip="4ba")))
    ahead = trainer.diagnose(1)
    trainer.fit()
    found = trainer.diagnose(1)
    assert found.matches_log and found.loss == ahead.loss and "from step 0" in str(found)


def diagnose_from_outside(folder):
    return job(None).diagnose(5, run_dir=folder)


def test_it_works_while_another_process_trains(tmp_path):
    look = Watch(
        Event.BATCH_END,
        lambda state: state.step == 10 and outcomes_on(1, diagnose_from_outside, tmp_path, backend=None),
    )
    job(tmp_path, callbacks=[look]).fit()
    assert look.seen[9][0].matches_log


def diagnose_together(folder):
    results = []
    for parallel in ("ddp", "fsdp"):
        stop = Watch(Event.BATCH_END, lambda state: state.step == 11 and state.request_stop())
        whole, trainer = job(folder / parallel, parallel=parallel), None
        whole.fit()
        trainer = job(folder / f"{parallel}-stopped", parallel=parallel, callbacks=[stop])
        trainer.fit()
        step = last_discarded(folder / parallel)
        results.append((trainer.diagnose(step, run_dir=folder / parallel), trainer.diagnose(step % 6 + 7)))
        assert trainer.diagnose(2).matches_log
        trainer.fit()
        assert_same_bits(trainer.snapshot().weights, whole.snapshot().weights)
    return results


def test_several_processes_agree_on_one_diagnosis(tmp_path):
    first, second = run_on(2, diagnose_together, tmp_path)
    assert str(first) == str(second)
    for bad, _ in first:
        assert (bad.samples[0].dataset_index, len(bad.samples), bad.first_non_finite) == (BAD, 8, "0")
        assert bad.matches_log
    assert first[0][1].gradient_norms == pytest.approx(first[1][1].gradient_norms, rel=1e-3)
