"""An exception in the user's code arrives as it was raised, says where, leaves nothing behind, and can be retried."""

import json
import multiprocessing
import signal
import threading
import traceback
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset

from stretto import (
    Access,
    Algorithm,
    BatchSpec,
    Callback,
    CheckpointError,
    Checkpoints,
    ComposableScheduler,
    Event,
    Loader,
)
from stretto.algorithms import EMA, SAM
from stretto.checkpoint.lock import locked
from stretto.checkpoint.store import CheckpointStore
from stretto.loggers import CSVLogger
from stretto.storage import Place
from tests.resume.workload import logged
from tests.support import assert_same_bits, batches, make_trainer, mlp, samples, weights
from tests.together.promises import without_generated_code

pytestmark = pytest.mark.usefixtures("no_fingerprint")  # Its reads and passes would blow the fuses.

INPUTS, TARGETS = samples(12)


class MineError(Exception):
    """Like many, it can't be built from a message alone."""

    def __init__(self, place, call):
        super().__init__(f"{place} failed")
        self.call = call


class Fuse:
    """Blows once, at the `call`-th visit to `place`. Loader workers share its count."""

    def __init__(self, place=None, call=1):
        self.place, self.call, self._calls = place, call, multiprocessing.Value("i", 0, lock=False)

    def visit(self, place):
        if place == self.place:
            self._calls.value += 1
            if self._calls.value == self.call:
                raise MineError(place, self.call)


class Model(nn.Module):
    def __init__(self, fuse):
        super().__init__()
        self.layers, self.fuse = mlp(batch_norm=True), fuse

    def forward(self, inputs):
        outputs = self.layers(inputs)
        self.fuse.visit("model" if self.training else "model in evaluation")
        if outputs.requires_grad:
            outputs.register_hook(lambda gradient: self.fuse.visit("backward"))
        return outputs


class Data(Dataset):
    def __init__(self, fuse, place):
        self.fuse, self.place = fuse, place

    def __len__(self):
        return len(INPUTS)

    def __getitem__(self, index):
        self.fuse.visit(self.place)
        return INPUTS[index], TARGETS[index]


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in range(len(self.data)))


class Count:
    def __init__(self, fuse):
        self.fuse = fuse

    def reset(self):
        self.fuse.visit("reset")
        self.count = 0

    def update(self, outputs, targets):
        self.fuse.visit("update")
        self.count += len(targets)

    def compute(self):
        self.fuse.visit("compute")
        return self.count


class Method(Algorithm):
    access = {event: Access() for event in Event}

    def __init__(self, fuse):
        self._fuse = fuse

    def apply(self, event, state, logger):
        self._fuse.visit(f"Method at {event.name}")

    def state_dict(self):
        self._fuse.visit("Method in state_dict")
        return {}

    def load_state_dict(self, state):
        self._fuse.visit("Method in load_state_dict")


class Observer(Callback):
    def __init__(self, fuse):
        self._fuse, self.seen = fuse, []
        for event in Event:
            setattr(self, event.value, partial(self._see, event))

    def _see(self, event, state, logger):
        self.seen.append((event, state.step))
        self._fuse.visit(f"Observer at {event.name}")

    def metrics_line(self, state, line):
        self._fuse.visit("Observer in metrics_line")


class Average(EMA):
    @contextmanager
    def eval_weights(self, state):
        with super().eval_weights(state):
            self._fuse.visit("Average in eval_weights")
            yield


def make_run(fuse, run_dir, workers=0, streamed=False, **arguments):
    """Two epochs of three steps. Nothing in a step is random, so one that is tried again gives the same bits."""

    def visiting(place, function):
        return lambda *given: fuse.visit(place) or function(*given)

    model, average, data = Model(fuse), Average(0.5), Data(fuse, "dataset")
    average._fuse = fuse
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = (
        DataLoader(Stream(data), 4, num_workers=workers) if streamed else Loader(data, 4, True, num_workers=workers)
    )
    defaults = {
        "loss": visiting("loss", F.cross_entropy),
        "optimizers": optimizer,
        "schedulers": ComposableScheduler(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "batch"),
        "train_dataloader": loader,
        "eval_dataloader": Loader(Data(fuse, "evaluation dataset"), 6, num_workers=workers),
        "batch_spec": BatchSpec(count_tokens=visiting("count_tokens", lambda batch: 1)),
        "metrics": {"spread": visiting("metric", lambda outputs, targets: outputs.std()), "count": Count(fuse)},
        "algorithms": [Method(fuse), average, SAM()],
        "callbacks": [Observer(fuse), CSVLogger()],
        "max_duration": "6ba",
        "iteration_length": "1ep",
        "log_interval": "2ba",
        "run_dir": run_dir,
        "checkpoints": Checkpoints(every="2ba", keep=None),
        "audit": "off",
    }
    return make_trainer(model, **defaults | arguments)


def surroundings(model):
    """All that a call could leave behind in the process and on the model."""
    hooks = [
        (len(module._forward_hooks), len(module._forward_pre_hooks), len(module._backward_hooks), module.training)
        for module in model.modules()
    ]
    return {
        "hooks": hooks,
        "gradients": [(each.grad, each._backward_hooks or None) for each in model.parameters()],
        "processes": multiprocessing.active_children(),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "blocked signals": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch._dynamo.config.trace_autograd_ops),
        "generator": torch.get_rng_state().tolist(),
    }


@contextmanager
def failing(trainer, kind=MineError):
    """The block raises `kind` and leaves nothing behind."""
    before, threads = surroundings(trainer.state.model), set(threading.enumerate())
    with pytest.raises(kind) as caught:
        yield caught
    assert type(caught.value) is kind
    assert surroundings(trainer.state.model) == before
    for thread in set(threading.enumerate()) - threads:
        thread.join(10 if thread.name == "QueueFeederThread" else 0)  # Told to end, but not waited for, by torch.
        assert not thread.is_alive(), thread


def story(caught):
    return "".join(traceback.format_exception(caught.value))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    runs = {streamed: make_run(Fuse(), folder / str(streamed), streamed=streamed) for streamed in (False, True)}
    for trainer in runs.values():
        trainer.fit()
    return runs


def assert_ends_as(expected, trainer, unequal=()):
    """The same weights, checkpoints and metrics lines, which show the averaged weights."""
    assert trainer.fit().batch == 6
    assert_same_bits(trainer.state.model, expected.state.model)
    found, wanted = ([line | dict.fromkeys(unequal) for line in logged(t.state.run_dir)] for t in (trainer, expected))
    assert found == wanted
    folders = [Place.of(each.state.run_dir, "run_dir") for each in (trainer, expected)]
    assert CheckpointStore(folders[0] / "checkpoints").names() == CheckpointStore(folders[1] / "checkpoints").names()
    with open(f"{trainer.state.run_dir}/run.json") as file:
        assert json.load(file)["status"] == "finished"


def check_failed_fit(expected, folder, place, call, step, notes=(), **arguments):
    trainer = make_run(Fuse(place, call), folder, **arguments)
    with failing(trainer) as caught:
        trainer.fit()
    assert (str(caught.value), caught.value.call) == (f"{place} failed", call)
    assert "in visit\n    raise MineError" in story(caught)
    for note in (f"Raised in Trainer.fit, after {step} completed step(s).", *notes):
        assert note in caught.value.__notes__
    with locked(Place.of(folder, "run_dir")):
        pass
    saved = len(CheckpointStore(Place.of(folder / "checkpoints", "run_dir")).names())
    assert make_run(Fuse(), folder, **arguments).state.step == 2 * saved >= step - 2
    # An average counts its interval from FIT_START, so it leaves out a step whose BATCH_END comes only after that.
    assert_ends_as(expected, trainer, unequal=("eval/loss", "eval/spread") if "AFTER_STEP" in place else ())
    return trainer


@pytest.mark.parametrize(
    ("place", "call", "step"),
    [
        ("model", 1, 0),
        ("model", 8, 3),  # In SAM's second pass, with the weights moved.
        ("backward", 5, 2),
        ("loss", 11, 4),
        ("dataset", 10, 2),
        ("count_tokens", 3, 2),
    ],
)
@pytest.mark.usefixtures("no_trial_evaluation")
def test_a_failure_in_a_step_is_retried_by_the_next_fit(unbroken, tmp_path, place, call, step):
    check_failed_fit(unbroken[False], tmp_path, place, call, step)


@pytest.mark.parametrize(
    ("place", "call", "step", "note"),
    [
        ("model in evaluation", 2, 3, "Raised after 1 batch(es) of eval_dataloader."),
        ("model in evaluation", 3, 6, "Raised after 0 batch(es) of eval_dataloader."),
        ("evaluation dataset", 19, 6, "Raised after 1 batch(es) of eval_dataloader."),
        ("metric", 4, 6, "Raised by the metric 'spread'."),
        ("reset", 1, 3, "Raised by the metric 'count'."),
        ("update", 2, 3, "Raised by the metric 'count'."),
        ("compute", 2, 6, "Raised by the metric 'count'."),
        ("Average in eval_weights", 2, 3, "Raised by Average in eval_weights."),
        ("Average in eval_weights", 5, 6, "Raised by Average in eval_weights."),  # In the last save.
        ("Method in state_dict", 1, 0, "Raised by Method in state_dict."),
        ("Observer in metrics_line", 3, 4, "Raised by Observer in metrics_line."),
    ],
)
@pytest.mark.usefixtures("no_trial_evaluation")
def test_what_was_due_after_a_step_is_done_by_the_next_fit(unbroken, tmp_path, monkeypatch, place, call, step, note):
    monkeypatch.setattr("stretto.run.in_memory._MOST_BYTES_AS_BUILT", 0)  # That copy would blow a fuse before the fit.
    check_failed_fit(unbroken[False], tmp_path, place, call, step, [note])


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("event", [event for event in Event if event not in (Event.INIT, Event.FIT_END)])
def test_a_callback_may_fail_at_any_event(unbroken, tmp_path, event, last):
    """At the end of an epoch or of the run, where most is due."""
    seen = unbroken[False].state.callbacks[0].seen
    steps = [step for each, step in seen if each is event]
    call = len(steps) if last else min(len(steps) // 2 + (len(steps) < 2), 3)
    step = steps[call - 1] + (event is Event.AFTER_STEP)
    place = f"Observer at {event.name}"
    trainer = check_failed_fit(unbroken[False], tmp_path, place, call, step, [f"Raised by {place}."])
    once = (Event.AFTER_STEP, Event.BATCH_END, Event.EPOCH_START, Event.EPOCH_END, Event.ITERATION_END, Event.FIT_END)
    again = trainer.state.callbacks[0].seen
    assert [each for each in again if each[0] in once] == [each for each in seen if each[0] in once]


@pytest.mark.parametrize(("event", "step"), [("AFTER_DATALOADER", 2), ("BEFORE_STEP", 2), ("AFTER_STEP", 3)])
def test_an_algorithm_that_fails_is_named(unbroken, tmp_path, event, step):
    check_failed_fit(unbroken[False], tmp_path, f"Method at {event}", 3, step, [f"Raised by Method at {event}."])


@pytest.mark.parametrize(
    ("place", "call", "step", "streamed", "workers"),
    [
        ("dataset", 10, 2, False, 1),
        ("dataset", 10, 1, True, 1),  # A stream is read a batch ahead.
        ("dataset", 14, 3, True, 0),
        ("evaluation dataset", 8, 3, False, 1),
        ("loss", 3, 1, False, 2),
    ],
)
@pytest.mark.usefixtures("no_trial_evaluation")
def test_loader_workers_pass_on_the_very_error_and_end(unbroken, tmp_path, place, call, step, streamed, workers):
    check_failed_fit(unbroken[streamed], tmp_path, place, call, step, workers=workers, streamed=streamed)


def undecodable(sample):
    b"\xff".decode()


def missing(sample):
    open("/no/such/sample")  # noqa: SIM115


def unpicklable(sample):
    raise ValueError(threading.Lock(), "is no sample")


def of_a_local_class(sample):
    class LocalError(Exception):
        pass

    raise LocalError


@pytest.mark.parametrize(
    ("transform", "kind", "attributes"),
    [
        (undecodable, UnicodeDecodeError, {"object": b"\xff"}),
        (missing, FileNotFoundError, {"filename": "/no/such/sample"}),
        (unpicklable, ValueError, {}),
        (of_a_local_class, RuntimeError, {}),
    ],
)
def test_any_error_gets_out_of_a_worker_with_as_much_as_can_be_copied(transform, kind, attributes):
    trainer = make_trainer(train_dataloader=Loader(Data(Fuse(), "dataset"), 4, num_workers=1, transform=transform))
    with failing(trainer, kind) as caught:
        trainer.fit()
    assert {name: getattr(caught.value, name) for name in attributes} == attributes
    assert f"in {transform.__name__}\n" in story(caught)


def test_a_last_save_that_failed_is_made_by_the_next_fit(unbroken, tmp_path, monkeypatch):
    trainer, create = make_run(Fuse(), tmp_path), Place.create

    def full_at_the_end(place, *arguments, **options):
        if trainer.state.step == 6 and place.name.endswith(".safetensors"):
            raise OSError("No space left on device")
        return create(place, *arguments, **options)

    with monkeypatch.context() as patched, failing(trainer, CheckpointError):
        patched.setattr(Place, "create", full_at_the_end)
        trainer.fit()
    trainer.fit()
    resumed = make_run(Fuse(), tmp_path)
    assert resumed.state.step == 6
    assert_same_bits(resumed.state.model, unbroken[False].state.model)


def test_a_plug_in_that_cannot_load_its_state_is_named(tmp_path):
    make_run(Fuse(), tmp_path).fit()
    with pytest.raises(MineError, match="Raised by Method in load_state_dict"):
        make_run(Fuse("Method in load_state_dict"), tmp_path)
    assert make_run(Fuse(), tmp_path).state.step == 6


@pytest.mark.parametrize(
    ("method", "place"),
    [
        *(("evaluate", place) for place in ("model in evaluation", "loss", "metric", "Observer at EVAL_END")),
        *((method, "evaluation dataset") for method in ("evaluate", "predict")),
        *((method, "Average in eval_weights") for method in ("evaluate", "predict", "export")),
        ("predict", "model in evaluation"),
    ],
)
def test_a_failure_outside_fit_puts_the_training_weights_back(tmp_path, method, place):
    fuse = Fuse()
    trainer = make_run(fuse, tmp_path / "run", max_duration="2ba")
    trainer.fit()
    loader = Loader(Data(fuse, "evaluation dataset"), 6, num_workers=int(place.endswith("dataset")))
    call = partial(getattr(trainer, method), tmp_path / "model.safetensors" if method == "export" else loader)
    trained, fuse.place = weights(trainer.state.model), place
    with failing(trainer) as caught:
        call()
    assert f"Raised in Trainer.{method}, after 2 completed step(s)." in caught.value.__notes__
    assert "in visit\n    raise MineError" in story(caught)
    assert not (tmp_path / "model.safetensors").exists()
    assert_same_bits(trainer.snapshot().weights, trained)
    call()
    assert_same_bits(trainer.state.model, trained)


class Fragile(nn.Module):
    """Fails, in a way that `fault` names, until that is set to None."""

    def __init__(self, fault):
        super().__init__()
        self.layers, self.fault, self.column = mlp(), fault, torch.tensor([0])

    def forward(self, inputs):
        outputs = self.layers(inputs)
        if self.fault == "raise":
            raise MineError("model", 1)
        if self.fault == "shape":
            return outputs @ inputs
        return outputs + inputs.index_select(1, self.column + 6 * (self.fault == "index"))


@pytest.mark.parametrize(
    ("fault", "kind", "grad_accum"),
    [("raise", MineError, 1), ("shape", RuntimeError, 2), ("index", RuntimeError, 1)],
)
def test_compiled_code_fails_as_it_would_eagerly_and_is_compiled_again(fault, kind, grad_accum):
    arguments = {"train_dataloader": batches(2), "grad_accum": grad_accum}
    with pytest.raises(kind) as eager:
        make_trainer(Fragile(fault), **arguments).fit()
    with without_generated_code():
        trainer, sound = (make_trainer(Fragile(each), compile=True, **arguments) for each in (fault, None))
        sound.fit()
        with failing(trainer, kind) as caught:
            trainer.fit()
        trainer.state.model.fault = None
        trainer.fit()
    assert str(caught.value) == str(eager.value)
    assert "Raised in Trainer.fit, after 0 completed step(s)." in caught.value.__notes__
    assert traceback.extract_tb(caught.tb)[-1].line == traceback.extract_tb(eager.tb)[-1].line
    assert trainer.explain() == sound.explain()
    assert_same_bits(trainer.state.model, sound.state.model)
