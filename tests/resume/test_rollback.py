"""Going back, and passing over the data that did the harm."""

import json
import math
import signal
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from stretto import Access, Checkpoints, ConfigError, Event, Loader, Rollback, StrettoError
from stretto.algorithms import EMA
from stretto.checkpoint import rollbacks
from stretto.data import Stream
from stretto.schedules import Cosine
from stretto.storage import Place
from tests.algorithms import catalogue
from tests.jobs import jobs
from tests.processes import rank, run_on
from tests.resume.test_saved_state import Unfreeze
from tests.resume.workload import SOURCES, AskOnce, Stateful, Tally, logged, make_run
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, mlp

GOOD = batches(100)
SHORT = Rollback(back="4ba", skip="10ba", patience="3ba")


def spoilt(start=22, end=30, factor=300):
    return [(x * factor if start <= index < end else x, y) for index, (x, y) in enumerate(GOOD)]


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.001, fused=True)


def make(run_dir, data=None, *, every="5ba", rollback=SHORT, **arguments):
    policy = Checkpoints(every, keep=1, rollback=rollback)
    defaults = {"optimizers": adam, "train_dataloader": data or spoilt(), "max_duration": "40ba", "log_interval": "2ba"}
    return make_trainer(run_dir=run_dir, checkpoints=policy, **defaults | arguments)


def by_hand(data):
    optimizer = adam(model := mlp())
    for inputs, targets in data:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    return model


def recorded(run_dir):
    facts = json.loads((run_dir / "run.json").read_text())
    return [(each["began"], each["to"], each["skip_until"]) for each in facts["rollbacks"]]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("log_interval", ["1ba", "1ep"])
@pytest.mark.parametrize(("every", "to"), [("5ba", 15), ("10min", 16)])
def test_a_run_that_rolls_back_is_the_plain_loop_without_that_data(tmp_path, every, to, log_interval):
    trainer = make(tmp_path, every=every, log_interval=log_interval)
    assert trainer.fit().batch == 40
    assert_same_bits(trainer.state.model, by_hand((GOOD[:to] + GOOD[32:])[:40]))
    assert recorded(tmp_path) == [(23, to, 32)]
    assert [line["batch"] for line in logged(tmp_path)] == ([*range(1, 41)] if log_interval == "1ba" else [40])
    abandoned = [line["batch"] for line in logged(tmp_path / "rollbacks/001")]
    assert log_interval != "1ba" or abandoned == [*range(to + 1, 26)]
    assert json.loads((tmp_path / "run.json").read_text())["resumes"] == []
    assert len(list((tmp_path / "checkpoints").iterdir())) <= 3


def test_diagnose_passes_over_what_the_run_did(tmp_path):
    policy = Checkpoints("5ba", keep=None, rollback=SHORT)
    trainer = make_trainer(train_dataloader=spoilt(), max_duration="30ba", run_dir=tmp_path, checkpoints=policy)
    trainer.fit()
    assert recorded(tmp_path) == [(23, 15, 32)] and trainer.diagnose(17).matches_log


def test_a_brief_spike_is_left_alone(tmp_path):
    make(tmp_path, spoilt(22, 24)).fit()
    assert recorded(tmp_path) == []


def test_it_goes_back_again_until_the_limit_and_then_raises(tmp_path):
    data = spoilt(22, 48)
    with pytest.raises(StrettoError, match=r"step 16 \(high loss\).*limit=2"):
        make(tmp_path, data, rollback=Rollback("4ba", "10ba", "3ba", limit=2)).fit()
    (trainer := make(tmp_path, data)).fit()
    assert recorded(tmp_path) == [(23, 15, 32), (16, 15, 42), (16, 15, 52)]
    assert_same_bits(trainer.state.model, by_hand((GOOD[:15] + GOOD[52:])[:40]))


@pytest.mark.filterwarnings("ignore:Discarded step")
def test_it_takes_the_place_of_too_many_discarded_steps(tmp_path):
    trainer = make(tmp_path, spoilt(12, 70, math.nan), max_duration="64ba", rollback=Rollback("4ba", "60ba"))
    trainer.fit()
    assert_same_bits(trainer.state.model, by_hand(GOOD[:5] + GOOD[72:] + GOOD[:12]))


@pytest.mark.filterwarnings("ignore:Discarded step")
@pytest.mark.parametrize("log_interval", ["1ba", "1ep"])
def test_it_takes_the_place_of_spoilt_weights(tmp_path, log_interval):
    def spoil(state):
        if torch.equal(state.inputs, GOOD[19][0]):
            state.model[0].weight.data.fill_(math.nan)

    algorithm = Do(Event.AFTER_STEP, Access(reads={"inputs"}, writes={"parameters"}), spoil)
    (mended := make(tmp_path, GOOD, algorithms=[algorithm], log_interval=log_interval)).fit()
    assert_same_bits(mended.state.model, by_hand((GOOD[:15] + GOOD[30:])[:40]))


@pytest.mark.parametrize("operation", ["replace", "move_to"])
@pytest.mark.parametrize("survived", range(3))
def test_a_kill_between_any_two_writes_of_a_rollback_changes_nothing(tmp_path, operation, survived):
    real, done = getattr(Place, operation), []

    def dying(place, argument):
        if "rollbacks" in (place.path if operation == "replace" else argument.path) and ".tmp" not in place.path:
            if len(done) == survived:
                raise Killed
            done.append(place)
        real(place, argument)

    with mock.patch.object(Place, operation, dying), pytest.raises(Killed):
        make(tmp_path, every="2ba").fit()
    (trainer := make(tmp_path, every="2ba")).fit()
    assert_same_bits(trainer.state.model, by_hand((GOOD[:18] + GOOD[32:])[:40]))
    assert [line["batch"] for line in logged(tmp_path)] == [*range(2, 41, 2)]
    assert recorded(tmp_path) == [(23, 18, 32)]
    assert sorted(each.name for each in (tmp_path / "rollbacks/001").glob("ba*")) == [
        f"ba{n:012}" for n in (20, 22, 24)
    ]


def fit_with_a_new_trainer_at_the_rollback(make):
    finish = rollbacks.RollbackRecords.finish

    def dying(records, names):
        finish(records, names)
        if records.read():
            raise Killed

    with mock.patch.object(rollbacks.RollbackRecords, "finish", dying), pytest.raises(Killed):
        make().fit()
    return make()


@pytest.mark.parametrize("source", [*SOURCES, "Stream"])
def test_every_source_is_passed_over_into_a_later_epoch(tmp_path, source):
    data = SOURCES.get(source, lambda: Stream(Stateful()))

    def run(run_dir, *callbacks, stop=None):
        seen = Watch("after_step", lambda state: (state.step, state.targets.tolist()))
        policy = Checkpoints("1ba", keep=1, rollback=Rollback("1ba", "8ba"))
        arguments = {"train_dataloader": data(), "algorithms": [], "max_duration": "4ep", "precision": "fp32"}
        return make_run(run_dir, stop, callbacks=[seen, *callbacks], checkpoints=policy, scaler=None, **arguments), seen

    plain, order = run(tmp_path / "plain")
    plain.fit()
    whole, seen = run(tmp_path / "whole", AskOnce(4))
    whole.fit()
    expected = [targets for _, targets in order.seen]
    assert list(dict(seen.seen).values())[:11] == expected[:2] + expected[11:20]
    assert whole.state.step == 16 and whole.state.epoch == 4  # Epochs of 3, 3, 5 and 5 steps.

    broken = fit_with_a_new_trainer_at_the_rollback(lambda: run(tmp_path / "broken", AskOnce(4))[0])
    for stop in (3, 4, None):
        (broken := run(tmp_path / "broken", stop=stop)[0]).fit()
    assert_same_bits(broken.state.model, whole.state.model)
    assert logged(tmp_path / "broken") == logged(tmp_path / "whole")


@pytest.mark.usefixtures("no_fingerprint")
def test_a_loader_reads_nothing_that_it_passes_over(tmp_path):
    read = []

    class Noted(list):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    data = Loader(Noted((x[0], y[0]) for x, y in GOOD), batch_size=1)
    make(
        tmp_path, data, every="1ba", rollback=Rollback("1ba", "50sp"), max_duration="5ba", callbacks=[AskOnce(4)]
    ).fit()
    assert read[-7:] == [0, 1, 2, 3, 53, 54, 55]


@pytest.mark.parametrize("recipe", catalogue.RECIPES)
def test_algorithms_go_back_as_a_new_trainer_would(tmp_path, recipe):
    def run(name):
        options = {"run_dir": tmp_path / name, "checkpoints": Checkpoints(rollback=Rollback()), "audit": "off"}
        return catalogue.trainer_with(catalogue.RECIPES[recipe], callbacks=[AskOnce(6)], **options)

    with mock.patch("stretto.functional.layers._SMALLEST", 0):
        broken = fit_with_a_new_trainer_at_the_rollback(lambda: run("broken"))
    assert_same_bits(catalogue.outcome(run("whole")), catalogue.outcome(broken))


def test_a_phase_that_had_yet_to_run_loses_its_moments(tmp_path):
    def run(name):
        policy = Checkpoints(rollback=Rollback())
        return jobs.made(jobs.wgan_gp).trainer(run_dir=tmp_path / name, checkpoints=policy, callbacks=[AskOnce(6)])

    whole, broken = run("whole"), fit_with_a_new_trainer_at_the_rollback(lambda: run("broken"))
    whole.fit(), broken.fit()
    assert_same_bits(whole.state.model, broken.state.model)


def test_what_the_script_changed_between_fits_outlasts_a_rollback(tmp_path):
    (model := mlp())[0].requires_grad_(False)
    trainer = make(tmp_path, model=model, optimizers=adam(model[1:]), max_duration="5ba")
    trainer.fit()
    trainer.state.max_duration, trainer.state.grad_accum = "40ba", 2
    trainer.state.optimizers[0].add_param_group({"params": list(model[0].requires_grad_().parameters())})
    assert trainer.fit().batch == 40 and recorded(tmp_path) == [(23, 15, 32)]
    assert (trainer.state.grad_accum, len(trainer.state.optimizers[0].param_groups)) == (2, 2)


def unfreezing(run_dir, **arguments):
    (model := mlp())[0].requires_grad_(False)
    own = {"optimizers": adam(model[1:]), "schedulers": Cosine(), "algorithms": [Unfreeze()], "max_duration": "8ba"}
    own["log_interval"] = "1ba"
    policy = Checkpoints("1ba", keep=None, rollback=Rollback("2ba", "9ba"))
    return make_trainer(model, train_dataloader=GOOD, run_dir=run_dir, checkpoints=policy, **own | arguments)


def test_a_group_that_an_algorithm_adds_is_taken_back_and_added_again(tmp_path):
    (whole := unfreezing(tmp_path / "whole", callbacks=[AskOnce(5)])).fit()
    broken = fit_with_a_new_trainer_at_the_rollback(lambda: unfreezing(tmp_path / "broken", callbacks=[AskOnce(5)]))
    broken.fit()
    assert whole.diagnose(2).matches_log and len(whole.state.optimizers[0].param_groups) == 2
    assert_same_bits(*(each.state.optimizers[0].state_dict()["state"] for each in (whole, broken)))
    assert_same_bits(whole.state.model, broken.state.model)


def test_the_best_checkpoint_is_that_of_the_history_which_is_left(tmp_path):
    def score(model, state, logger):
        is_first_try = not (tmp_path / "rollbacks").exists()
        return {2: 1.0, 7: 0.0 if is_first_try else 5.0}.get(state.step, 5.0)

    policy = Checkpoints("1ba", keep=1, best="eval/score", mode="min", rollback=Rollback("2ba"))
    arguments = {"evaluators": {"score": score}, "eval_interval": "1ba", "train_dataloader": GOOD, "optimizers": adam}
    trainer = make_trainer(
        run_dir=tmp_path, checkpoints=policy, callbacks=[AskOnce(8)], max_duration="9ba", **arguments
    )
    trainer.fit()
    assert_same_bits(trainer.predict(GOOD[:1], weights="best"), [by_hand(GOOD[:2])(GOOD[0][0]).detach()])


def test_it_goes_back_past_a_change_that_was_allowed(tmp_path):
    def run(duration, lr, allow_changes=False):
        policy = Checkpoints("5ba", keep=1, rollback=SHORT, allow_changes=allow_changes)
        arguments = {"train_dataloader": spoilt(), "max_duration": duration, "run_dir": tmp_path, "checkpoints": policy}
        trainer = make_trainer(optimizers=lambda model: torch.optim.AdamW(model.parameters(), lr), **arguments)
        trainer.fit()
        return trainer.state

    run("17ba", 0.001), run("20ba", 0.002, allow_changes=True)
    state = run("30ba", 0.002)
    assert (state.step, state.optimizers[0].param_groups[0]["lr"], recorded(tmp_path)) == (30, 0.002, [(23, 15, 32)])


def test_plug_ins_that_were_added_since_the_checkpoint_begin_again(tmp_path):
    def run(name, duration="30ba", added=True):
        policy = Checkpoints("5ba", keep=1, rollback=SHORT, allow_changes=True)
        own = {"algorithms": [EMA(0.9)], "callbacks": [Tally()]} if added else {}
        arguments = {"train_dataloader": spoilt(), "max_duration": duration, "eval_dataloader": GOOD[:1]}
        return make_trainer(optimizers=adam, run_dir=tmp_path / name, checkpoints=policy, **arguments | own)

    for name in ("whole", "broken"):
        run(name, "17ba", added=False).fit()
    whole, broken = run("whole"), fit_with_a_new_trainer_at_the_rollback(lambda: run("broken"))
    whole.fit(), broken.fit()
    assert whole.evaluate() == broken.evaluate() and logged(tmp_path / "whole") == logged(tmp_path / "broken")


def test_a_signal_in_the_step_that_rolls_back_is_recorded_as_a_stop(tmp_path):
    interrupt = Watch(Event.BATCH_END, lambda state: state.step == 8 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        make(tmp_path, callbacks=[AskOnce(8), interrupt]).fit()
    facts = json.loads((tmp_path / "run.json").read_text())
    assert (facts["status"], facts["reason"], recorded(tmp_path)) == ("stopped", "SIGTERM", [(8, 1, 17)])


def test_what_can_not_roll_back_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="clock time"):
        Rollback(patience="5min")
    with pytest.raises(ConfigError, match="iterator"):
        make(tmp_path, iter(GOOD))
    with pytest.raises(ConfigError, match="Rollback"):
        make_trainer().state.request_rollback()


def together(folder):
    outcomes = []
    for parallel in ("ddp", "fsdp"):
        own = (spoilt() if rank() else GOOD)[: 100 - 2 * rank()]
        clean = (GOOD[:15] + GOOD[32:])[: 40 + rank()]  # Equal lists would be shared out.
        (trainer := make(folder / parallel, own, parallel=parallel)).fit()
        (plain := make_trainer(optimizers=adam, train_dataloader=clean, max_duration="40ba", parallel=parallel)).fit()
        outcomes.append((trainer.snapshot().weights, plain.snapshot().weights))
    return outcomes


def test_processes_go_back_together_for_the_data_of_one(tmp_path):
    for outcomes in run_on(2, together, tmp_path):
        for weights, expected in outcomes:
            assert_same_bits(weights, expected)
