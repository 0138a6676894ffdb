"""A value that nothing can watch: the steps that used an old one are never saved, and fit doesn't return them."""

import os
from collections import Counter

import pytest
from torch.nn import functional as F

from stretto import Access, Checkpoints, Event, StrettoError
from stretto.schedules import Cosine
from tests.processes import run_on
from tests.replay.runs import assert_replays_alike, trained
from tests.replay.stand_in import install
from tests.support import Do, Watch, assert_same_bits, make_trainer, own_batches


@pytest.fixture(autouse=True)
def heat(monkeypatch):
    monkeypatch.setenv("HEAT", "1")


def heated(logits, targets):
    return F.cross_entropy(logits * float(os.environ["HEAT"]), targets)


def job(changes_after, *callbacks, **options):
    warming = Watch(Event.BATCH_END, lambda state: state.step == changes_after and os.environ.update(HEAT="2"))
    return {"loss": heated, "callbacks": [warming, *callbacks], "train_dataloader": own_batches(20), **options}


def saved_steps(run_dir):
    return sorted(int(folder.name[2:]) for folder in run_dir.glob("checkpoints/ba*"))


def test_the_next_comparison_names_the_steps_and_the_line(device):
    line = f"{__file__}:{heated.__code__.co_firstlineno + 1}"
    with pytest.raises(StrettoError, match=rf"Steps 4 to 10 may .* 1\.0\) has become .* 2\.0\), at {line}"):
        trained(lambda: job(5), device, replay=True)


@pytest.mark.parametrize("ending", ["max_duration", "stop"])
def test_a_change_after_the_last_comparison_is_found_at_the_end(ending, device):
    stop = Watch(Event.BATCH_END, lambda state: ending == "stop" and state.step == 17 and state.request_stop())
    trainer = make_trainer(**job(14, stop), device=device, replay=True)
    for _ in range(2):
        with pytest.raises(StrettoError, match=f"Steps 12 to {17 if ending == 'stop' else 20} may have been replayed"):
            trainer.fit()


def test_no_checkpoint_holds_a_stale_step_and_an_eager_resume_is_right(device, tmp_path):
    options = {"run_dir": tmp_path, "checkpoints": Checkpoints(every="4ba", keep=9)}
    with pytest.raises(StrettoError, match="Steps 13 to 16 may have been replayed"):
        trained(lambda: job(14, **options), device, replay=True)
    assert saved_steps(tmp_path) == [4, 8, 12]
    models = []
    for arguments in (options, {}):
        os.environ["HEAT"] = "1"
        models.append(make_trainer(**job(14, **arguments), device=device))
        models[-1].fit()
    assert_same_bits(models[0].state.model, models[1].state.model)


def test_a_recording_is_compared_before_another_change_replaces_it(device):
    freeze = Do(Event.BATCH_END, Access(writes={"trainable"}), lambda s: s.model[0].requires_grad_(s.step < 16))
    with pytest.raises(StrettoError, match="Steps 12 to 16 may have been replayed"):
        trained(lambda: job(14, algorithms=freeze), device, replay=True)


def test_a_fit_that_was_interrupted_does_not_carry_on_from_stale_steps(device):
    def interrupt(state):
        if state.step == 17:
            raise KeyboardInterrupt

    trainer = make_trainer(**job(14, Watch(Event.BATCH_END, interrupt)), device=device, replay=True)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit()
    with pytest.raises(StrettoError, match="Steps 12 to 17 may have been replayed"):
        trainer.fit()


def test_what_is_watched_may_change_just_before_a_save(device, tmp_path):
    folders = iter("ab")

    def changing():
        options = {"heat": 1.0}

        def objective(model, batch, state):
            return F.cross_entropy(model(batch[0]) * options["heat"] * (1 + state.epoch), batch[1])

        return {
            "loss": None,
            "objective": objective,
            "callbacks": [Watch(Event.BATCH_END, lambda state: options.update(heat=1 + state.step // 30))],
            "schedulers": Cosine(),
            "max_duration": "2ep",
            "run_dir": tmp_path / next(folders),
            "checkpoints": Checkpoints(every="10ba"),
        }

    assert_replays_alike(changing, device, passes=32, update=28)


def stale_on_the_second_process(run_dir):
    install(pytest.MonkeyPatch(), Counter())
    os.environ["HEAT"] = "1"
    changes_after = 14 if int(os.environ["RANK"]) else None
    with pytest.raises(StrettoError, match="Steps 13 to 16 may have been replayed"):
        trained(lambda: job(changes_after, run_dir=run_dir, checkpoints=Checkpoints(every="4ba")), "cpu", replay=True)


def test_one_stale_process_stops_the_save_on_all(tmp_path):
    run_on(2, stale_on_the_second_process, tmp_path)
    assert saved_steps(tmp_path)[-1] == 12
