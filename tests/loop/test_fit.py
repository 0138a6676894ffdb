import itertools
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

from stretto import Access, Callback, ComposableScheduler, ConfigError, DataError, Event, Loader
from stretto.schedules import Constant, Cosine, Linear
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp, samples


class Unsized:
    def __iter__(self):
        yield from batches(3)


class Events(Callback):
    def __init__(self):
        self.seen = []
        for event in Event:
            setattr(self, event.value, lambda state, logger, event=event: self.seen.append(event.name))


def text_trainer(**arguments):
    """Epochs of 4 steps, each of 6 samples and 30 tokens; iterations of 2 epochs."""
    ids = torch.arange(30).reshape(6, 5) % 3
    defaults = {
        "loss": lambda outputs, targets: F.cross_entropy(outputs.flatten(0, 1), targets.flatten()),
        "train_dataloader": [(ids, ids)] * 4,
        "eval_dataloader": [(ids, ids)],
        "iteration_length": "2ep",
    }
    return make_trainer(nn.Embedding(3, 3), **(defaults | arguments))


def steps_at(event):
    return Watch(event, lambda state: state.step)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1.0)


def rates(run_dir):
    return [line["lr"] for line in metrics_lines(run_dir)]


def test_events_come_in_the_documented_order():
    events = Events()
    data = {"train_dataloader": batches(2), "eval_dataloader": batches(2)}
    make_trainer(**data, grad_accum=2, iteration_length="1ep", callbacks=[events]).fit()
    microbatch = "BEFORE_FORWARD AFTER_FORWARD BEFORE_LOSS AFTER_LOSS BEFORE_BACKWARD AFTER_BACKWARD "
    step = f"BATCH_START AFTER_DATALOADER {microbatch * 2} BEFORE_STEP AFTER_STEP BATCH_END "
    end = "EPOCH_END ITERATION_END EVAL_START EVAL_BATCH_END EVAL_BATCH_END EVAL_END FIT_END"
    assert events.seen == f"INIT FIT_START ITERATION_START EPOCH_START {step * 2} {end}".split()


@pytest.mark.parametrize(
    ("duration", "steps"), [("2iter", 16), ("3ep", 12), ("5ba", 5), ("36sp", 6), ("37sp", 7), ("1e2tok", 4)]
)
def test_a_run_ends_on_the_step_that_reaches_its_duration(duration, steps):
    end = text_trainer(max_duration=duration).fit()
    assert (end.batch, end.sample, end.token) == (steps, 6 * steps, 30 * steps)
    assert (end.epoch, end.iteration) == (steps // 4, steps // 8)


@pytest.mark.parametrize(
    ("interval", "steps"),
    [
        ("1iter", [8, 10]),
        ("1ep", [4, 8, 10]),
        ("2ba", [2, 4, 6, 8, 10]),
        ("20sp", [4, 7, 10]),
        ("100tok", [4, 7, 10]),
        ("0.25dur", [3, 5, 8, 10]),
        ("1h", [10]),
    ],
)
def test_evaluation_and_logging_follow_any_unit_and_end_once(tmp_path, interval, steps):
    evaluated = steps_at(Event.EVAL_END)
    text_trainer(max_duration="10ba", grad_accum=4, eval_interval=interval, callbacks=[evaluated]).fit()
    text_trainer(max_duration="10ba", grad_accum=4, log_interval=interval, eval_dataloader=None, run_dir=tmp_path).fit()
    assert evaluated.seen == [line["batch"] for line in metrics_lines(tmp_path)] == steps


def test_seconds_drive_the_end_and_the_intervals(monkeypatch):
    monkeypatch.setattr("stretto.step.batches.BatchSource.lap", lambda self, step: 25.0)
    evaluated = steps_at(Event.EVAL_END)
    end = text_trainer(max_duration="3min", eval_interval="1min", callbacks=[evaluated]).fit()
    assert (end.batch, end.total_wct.total_seconds(), evaluated.seen) == (8, 200, [3, 5, 8])


def test_iterations_can_group_tokens():
    starts, ends = steps_at(Event.ITERATION_START), steps_at(Event.ITERATION_END)
    ends.name = "Ends"
    text_trainer(iteration_length="100tok", max_duration="3iter", callbacks=[starts, ends]).fit()
    assert (starts.seen, ends.seen) == ([0, 4, 7], [4, 7, 10])


@pytest.mark.parametrize("stop", [2, 4])
def test_a_stopped_run_carries_on_to_the_same_bits(tmp_path, stop):
    def trainer(**arguments):
        loader = Loader(TensorDataset(*samples()), batch_size=8, shuffle=True)
        model = mlp(dropout=0.3, batch_norm=True)
        return make_trainer(model, train_dataloader=loader, max_duration="2ep", schedulers=Cosine(), **arguments)

    events = Events()
    stopper = Watch(Event.BATCH_END, lambda state: state.step == stop and state.request_stop("enough"))
    whole, broken = trainer(), trainer(callbacks=[stopper, events], run_dir=tmp_path)
    whole.fit()
    assert broken.fit().batch == stop and events.seen[-1] == "FIT_END"
    facts = json.loads((tmp_path / "run.json").read_text())
    assert (facts["status"], facts["reason"]) == ("stopped", "enough")
    torch.rand(3)
    assert broken.fit().batch == 8 and events.seen.count("EPOCH_START") == 2
    assert_same_bits(broken.state.model, whole.state.model)


def test_a_finished_run_trains_only_if_its_duration_is_raised():
    trainer = make_trainer(max_duration="2ep")
    assert trainer.fit().batch == trainer.fit().batch == 8
    trainer.state.max_epochs = 4
    assert trainer.fit().batch == 16


def test_a_requested_evaluation_runs_once_at_the_end_of_its_step():
    asker = Do(Event.BEFORE_FORWARD, Access(), lambda state: state.step == 1 and state.request_eval())
    evaluated = steps_at(Event.EVAL_END)
    make_trainer(eval_dataloader=batches(1), algorithms=[asker], callbacks=[evaluated], grad_accum=2).fit()
    assert evaluated.seen == [2, 4]


def test_fit_wakes_a_model_in_eval_mode():
    model = mlp(dropout=0.5).eval()
    make_trainer(model).fit()
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("parts", [1, 4])
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Linear(), [1 - step / 10 for step in range(10)]),
        (Linear(warmup="0ba"), [1 - step / 10 for step in range(10)]),
        (Linear(warmup="2ba"), [0, 0.5, *(1 - step / 8 for step in range(8))]),
        (Cosine(warmup="10ba"), [step / 10 for step in range(10)]),
        *[(Constant(warmup=time), [0, 0.25, 0.5, 0.75] + [1] * 6) for time in ("1ep", "24sp", "120tok", "0.4dur")],
    ],
)
def test_a_schedule_moves_once_an_update_and_the_log_shows_the_rate_used(tmp_path, schedule, expected, parts):
    used = Watch(Event.BEFORE_STEP, lambda state: float(state.optimizers[0].param_groups[0]["lr"]))
    arguments = {"optimizers": sgd, "max_duration": "10ba", "log_interval": "1ba", "run_dir": tmp_path}
    text_trainer(schedulers=schedule, grad_accum=parts, callbacks=[used], **arguments).fit()
    assert rates(tmp_path) == used.seen == pytest.approx(expected)


@pytest.mark.parametrize(("interval", "every"), [("batch", 1), ("epoch", 4)])
def test_a_torch_scheduler_matches_a_hand_written_loop(tmp_path, interval, every):
    model, reference = mlp(), mlp()
    optimizer, own = (torch.optim.SGD(each.parameters(), lr=0.5, fused=False) for each in (model, reference))
    scheduler = ComposableScheduler(ExponentialLR(optimizer, 0.5), interval)
    arguments = {"max_duration": "2ep", "log_interval": "1ba", "run_dir": tmp_path}
    make_trainer(model, optimizers=optimizer, schedulers=scheduler, **arguments).fit()
    expected = [0.5 * 0.5 ** (step // every) for step in range(8)]
    for rate, (inputs, targets) in zip(expected, batches() * 2, strict=True):
        own.param_groups[0]["lr"] = rate
        own.zero_grad()
        F.cross_entropy(reference(inputs), targets).backward()
        own.step()
    assert rates(tmp_path) == expected
    assert_same_bits(model, reference)


def test_a_plateau_scheduler_follows_the_evaluations(tmp_path):
    model = mlp()
    optimizer = sgd(model)
    scheduler = ComposableScheduler(
        ReduceLROnPlateau(optimizer, factor=0.5, patience=0), "epoch", monitor="eval/flat", mode="min"
    )
    arguments = {"eval_dataloader": batches(1), "metrics": {"flat": lambda *_: 1.0}, "log_interval": "1ep"}
    make_trainer(
        model, optimizers=optimizer, schedulers=scheduler, max_duration="4ep", run_dir=tmp_path, **arguments
    ).fit()
    assert rates(tmp_path) == [1, 1, 0.5, 0.25]


def test_a_discarded_step_is_reported_and_advances_the_schedule(tmp_path):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    data = [(torch.tensor([[x]]), torch.zeros(1)) for x in (1.0, float("nan"), 1.0)]
    arguments = {"optimizers": sgd, "schedulers": Linear(until="10ba"), "log_interval": "1ba", "run_dir": tmp_path}
    with pytest.warns(RuntimeWarning, match="step 2 .*weight"):
        make_trainer(model, loss=lambda outputs, _: outputs.mean(), train_dataloader=data, **arguments).fit()
    lines = metrics_lines(tmp_path)
    assert model.weight.item() == pytest.approx(-1.0 - 0.8)
    assert [(line["train/loss"], line["discarded_steps"]) for line in lines] == [(0, 0), (None, 1), (-1, 1)]


def test_the_run_files_hold_the_counters_the_weighted_loss_and_the_settings(tmp_path):
    inputs, targets = samples(10)
    data = DataLoader(TensorDataset(inputs, targets), batch_size=4)
    arguments = {"optimizers": lambda model: torch.optim.SGD(model.parameters(), lr=0), "seed": 7}
    make_trainer(train_dataloader=data, eval_dataloader=data, run_dir=tmp_path, **arguments).fit()
    (line,), facts = metrics_lines(tmp_path), json.loads((tmp_path / "run.json").read_text())
    loss = F.cross_entropy(mlp()(inputs), targets).item()
    expected = {"batch": 3, "epoch": 1, "sample": 10, "token": 0, "lr": 0, "train/loss": loss, "eval/loss": loss}
    assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-5) and line["seconds"] > 0
    assert (facts["status"], facts["versions"]["torch"]) == ("finished", torch.__version__)
    assert (facts["settings"]["seed"], facts["settings"]["max_duration"]) == (7, "1ep")


def test_without_a_run_dir_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_trainer(eval_dataloader=batches(1)).fit()
    assert list(tmp_path.iterdir()) == []


def test_unsized_data_trains_by_steps_or_by_epochs():
    endless = make_trainer(
        train_dataloader=itertools.cycle(batches()), max_duration="6ba", schedulers=Cosine(warmup="2ba")
    )
    assert endless.fit().batch == 6
    ends = steps_at(Event.EPOCH_END)
    make_trainer(train_dataloader=Unsized(), max_duration="2ep", callbacks=[ends]).fit()
    assert ends.seen == [3, 6]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"train_dataloader": []}, DataError, "train_dataloader"),
        ({"train_dataloader": Loader(TensorDataset(*samples(3)), 4, drop_last=True)}, DataError, "drop_last"),
        ({"train_dataloader": iter(batches()), "max_duration": "2ep"}, DataError, "one-shot"),
        ({"train_dataloader": Unsized(), "max_duration": "2ep", "schedulers": Cosine()}, ConfigError, "len"),
        *[({name: 20}, ConfigError, f'{name}="20ep" or "20ba"') for name in ("max_duration", "eval_interval")],
        *[({name: "20"}, ConfigError, f'{name}="20ep" or "20ba"') for name in ("max_duration", "log_interval")],
        ({"log_interval": "0.1"}, ConfigError, "0.1dur"),
        *[({"max_duration": bad}, ConfigError, "max_duration") for bad in ("1.5ep", "nandur", "10epp", "-1ba", "nan")],
        ({"max_duration": "0.5dur"}, ConfigError, "max_duration"),
        ({"max_duration": "2iter"}, ConfigError, "iteration_length"),
        ({"grad_accum": 0}, ConfigError, "grad_accum"),
        ({"precision": "fp8"}, ConfigError, "bf16"),
        ({"callbacks": [Events]}, ConfigError, r"Events\("),
    ],
)
def test_what_can_be_known_at_set_up_is_refused_there(arguments, error, message):
    with pytest.raises(error, match=message):
        make_trainer(**arguments)


@pytest.mark.parametrize(
    ("data", "duration", "message", "steps"),
    [
        (lambda: iter([]), "10ba", "train_dataloader", 0),
        (lambda: (batch for batch in batches(3)), "10ba", "train_dataloader", 3),
        (batches, "100tok", "count_tokens", 0),
    ],
)
def test_data_that_cannot_reach_the_duration_is_an_error_and_not_a_success(tmp_path, data, duration, message, steps):
    trainer = make_trainer(train_dataloader=data(), max_duration=duration, run_dir=tmp_path)
    with pytest.raises(DataError, match=message):
        trainer.fit()
    assert trainer.state.step == steps
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "failed"


def test_the_steps_before_a_failure_are_still_logged(tmp_path):
    with pytest.raises(DataError):
        make_trainer(train_dataloader=iter(batches(3)), max_duration="10ba", run_dir=tmp_path).fit()
    assert [line["batch"] for line in metrics_lines(tmp_path)] == [3]


@pytest.mark.parametrize("argument", ["optimizers", "train_dataloader", "max_duration"])
def test_fit_names_the_argument_that_it_lacks(argument):
    with pytest.raises(ConfigError, match=f"needs {argument}"):
        make_trainer(**{argument: None}).fit()


def test_fit_says_how_a_batch_is_divided(capsys):
    loader = Loader(TensorDataset(*samples(20)), batch_size=10)
    make_trainer(train_dataloader=loader, grad_accum=4, progress=True).fit()
    assert "Batch size 10 = 1 process x 4 microbatches x 2 or 3" in "".join(capsys.readouterr())
