"""The design's promises, each checked on one `Configuration` against a plain run of it."""

import random
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from stretto import Callback, Event, StrettoError
from stretto.callbacks import GradientMonitor
from stretto.functional import layers
from stretto.torch_private import compiler
from tests.processes import run_on
from tests.replay import stand_in
from tests.support import Watch, assert_same_bits, metrics_lines
from tests.together.building import build, jitter
from tests.together.configurations import MAP_STYLE

_READS_EVALUATIONS = {"AugmentationSchedule", "EarlyStopping", "ReduceLROnPlateau"}
_MOVES_WEIGHTS_BY_ITSELF = {"MagnitudePruning", "WeightClipping"}
_DEPENDS_ON_THE_SPLIT = {"GhostBatchNorm", "SkipSpikes", "StochasticDepth"}
_DRAWS_IN_EACH_PROCESS = {"ColOut", "CutMix", "CutOut", "MixUp", "RandAugment", "SelectiveBackprop"}
_JUDGES_BATCHES = {"SelectiveBackprop", "SkipSpikes"}  # One may leave a bad sample out, the other a good step.
_MEASURED = ("seconds", "speed/", "memory/")


class Refused(Exception):
    """The plain run of a configuration raised a StrettoError."""


class CrashError(Exception):
    pass


def check(c):
    """Raise AssertionError if `c` breaks a promise, and `Refused` if it is refused. Returns the promises checked."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if c.parallel is None:
            return _check_here(c, folder)[0]
        (checked, together), *_ = run_on(c.processes, _check_here, c, folder, timeout=900)
        if together is None or c.loader not in MAP_STYLE:
            return checked
        with _surroundings(c):
            alone = _gradients(replace(_independent(c), parallel=None, mesh=None), folder / "alone")
        torch.testing.assert_close(together, alone, rtol=1e-3, atol=2e-5, equal_nan=True)
        return [*checked, "the same gradient on one process"]


def _check_here(c, folder):
    with _surroundings(c):
        try:
            plain = _fitted(c, folder / "plain", Steps(c))
        except StrettoError as error:
            if type(error) is StrettoError:  # Another process's failure.
                raise
            raise Refused(f"{type(error).__name__}: {error}") from error
        promises = [the_same_bits_after_resuming, the_same_bits_in_any_order]
        promises += [no_trace_of_a_bad_batch] * bool(c.bad_samples)
        promises += [the_same_bits_when_replayed] * ("replay" in c.quirks and not c.compile)
        for promise in promises:
            promise(c, folder / promise.__name__, plain)
        checked = [promise.__name__.replace("_", " ") for promise in promises]
        if c.compile:
            return checked, None
        return [*checked, "the same gradient under any split"], the_same_gradient_under_any_split(c, folder)


@contextmanager
def _surroundings(c):
    with ExitStack() as held:
        held.enter_context(warnings.catch_warnings(action="ignore"))
        held.enter_context(mock.patch.object(layers, "_SMALLEST", 0))  # Or it leaves such small layers alone.
        if c.compile:
            held.callback(torch.compiler.reset)
        if c.compile == "aot_eager":
            held.enter_context(without_generated_code())
        yield


@contextmanager
def without_generated_code():
    """Inside it, `compile=True` traces as usual but skips Inductor, which is the slow part."""
    real = partial(torch.compile, backend="aot_eager")
    with (
        mock.patch.object(torch, "compile", lambda function, options, **rest: real(function, **rest)),
        mock.patch.object(compiler, "check_compiler", lambda device: None),
    ):
        yield


def _whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().to_dense().clone()


def _learnt(state):
    """The weights, the buffers and the optimizers' state, by name."""
    tensors = dict(state.model.state_dict())
    for number, optimizer in enumerate(state.optimizers):
        for index, slots in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizers[{number}][{index}].{key}": value for key, value in slots.items()}
    return {name: _whole(tensor) for name, tensor in sorted(tensors.items()) if isinstance(tensor, torch.Tensor)}


class Steps(Callback):
    """Notes discarded steps, and stops, crashes or spoils those that it is told to. Every compared run has one."""

    def __init__(self, c, stops=(), spoil=()):
        self.stops, self.spoil, self.discarded, self.stopped = dict(stops), spoil, [], None
        self._checks = bool(c.bad_samples) and _MOVES_WEIGHTS_BY_ITSELF.isdisjoint(c.names)

    def state_dict(self):
        """What it has been told and has noted belongs to the test, so no resume or rollback may put it back."""
        return {}

    def batch_start(self, state, logger):
        state.model.factor.fill_(torch.nan if state.step + 1 in self.spoil else 1)
        self.discarded = [step for step in self.discarded if step <= state.step]  # It may have rolled back.
        self._before = _learnt(state) if self._checks else {}

    def batch_end(self, state, logger):
        if not state.step_applied:
            self.discarded.append(state.step)
            after = _learnt(state)
            assert_same_bits({name: after[name] for name in self._before}, self._before)
        self.stopped = self.stops.pop(state.step, None)
        if self.stopped == "crash":
            raise CrashError
        if self.stopped:
            state.request_stop()


def _fitted(c, run_dir, steps, **arguments):
    trainer = build(c, run_dir, callbacks=[steps, *arguments.pop("callbacks", ())], **arguments)
    trainer.fit()
    return _outcome(trainer, run_dir) | {"discarded": steps.discarded}


def _outcome(trainer, run_dir):
    state = trainer.state
    lines = [] if state.rank else metrics_lines(run_dir)
    lines = [{key: value for key, value in line.items() if not key.startswith(_MEASURED)} for line in lines]
    tensors = _learnt(state)
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    results = {} if state.eval_dataloader is None else trainer.evaluate()
    return {"tensors": tensors | {name: torch.tensor(value) for name, value in results.items()}, "lines": lines}


def _assert_same_lines(found, expected):
    for first, second in zip(found, expected, strict=False):
        differences = {key: (first.get(key), second.get(key)) for key in first | second}
        assert first == second, (first["batch"], {key: pair for key, pair in differences.items() if pair[0] != pair[1]})
    assert len(found) == len(expected), ([line["batch"] for line in found], [line["batch"] for line in expected])


def _with_other_workers(c):
    return replace(c, workers=0) if c.loader in MAP_STYLE else c


def the_same_bits_after_resuming(c, run_dir, plain):
    steps = Steps(c, c.stops)
    trainer = build(c, run_dir, callbacks=[steps])
    while True:
        steps.stopped = None
        with suppress(CrashError):
            trainer.fit()
        if steps.stopped is None:
            break
        if steps.stopped != "carry on":
            trainer = build(_with_other_workers(c), run_dir, callbacks=[steps])
    resumed = _outcome(trainer, run_dir)
    assert_same_bits(resumed["tensors"], plain["tensors"])
    _assert_same_lines(resumed["lines"], plain["lines"])


def the_same_bits_in_any_order(c, run_dir, plain):
    """Unless it is compiled, also with more callbacks, evaluations, lines and audits."""
    dice = random.Random(c.seed)
    other = replace(c, algorithms=c.algorithms[::-1], callbacks=tuple(dice.sample(c.callbacks, len(c.callbacks))))
    if c.compile:
        reordered = _fitted(other, run_dir, Steps(c))
        _assert_same_lines(reordered["lines"], plain["lines"])
    else:
        gamblers = [Watch(event, lambda state: jitter((torch.ones(1), None))) for event in dice.sample(list(Event), 6)]
        extras = {"callbacks": [*gamblers, GradientMonitor()], "log_interval": "1ba"}
        if _READS_EVALUATIONS.isdisjoint(c.names):
            extras["eval_interval"] = dice.choice(["1ba", "2ba"])
        audit = dice.choice(["off", "off", "strict"])
        reordered = _fitted(_with_other_workers(other), run_dir, Steps(c), audit=audit, **extras)
    assert_same_bits(reordered["tensors"], plain["tensors"])


def the_same_bits_when_replayed(c, run_dir, _):
    with pytest.MonkeyPatch.context() as patch:
        stand_in.install(patch, Counter())
        c = _with_other_workers(c)
        eager, replayed = (_fitted(c, run_dir / str(on), Steps(c), replay=on, audit="off") for on in (False, True))
    assert_same_bits(replayed["tensors"], eager["tensors"])
    _assert_same_lines(replayed["lines"], eager["lines"])


def no_trace_of_a_bad_batch(c, run_dir, plain):
    """The run ends as one does on sound data whose steps are discarded at the same places for another reason."""
    if c.names & _JUDGES_BATCHES:
        c = replace(c, algorithms=tuple(each for each in c.algorithms if each[0] not in _JUDGES_BATCHES))
        plain = _fitted(c, run_dir / "bad", Steps(c))
    sound = replace(_with_other_workers(c), bad_samples=())
    twin = _fitted(sound, run_dir / "sound", Steps(c, spoil=plain["discarded"]))
    assert twin["discarded"] == plain["discarded"]
    assert_same_bits(twin["tensors"], plain["tensors"])


def _independent(c):
    """`c` without what ties a sample's loss to its neighbours, to its process or to the rounding of another's."""
    without = _DEPENDS_ON_THE_SPLIT | (_DRAWS_IN_EACH_PROCESS if c.parallel else set())
    if c.ignored and c.convention in ("means", "objective", "phases"):
        without |= {"AdversarialTraining"}  # It attacks a microbatch's own loss, whose parts are in other proportions.
    algorithms = [(name, each | {"random_start": False} if "epsilon" in each else each) for name, each in c.algorithms]
    return replace(
        _with_other_workers(c),
        quirks=tuple(quirk for quirk in c.quirks if quirk not in ("batch norm", "dropout")),
        algorithms=tuple(each for each in algorithms if each[0] not in without),
        noise=c.noise and not c.parallel,
        precision="fp32",
        save_interval="10min",
        rollback=None,
    )


def _gradients(c, run_dir):
    """Each applied step's gradients. The rate is 0, so that no difference in rounding can grow."""
    seen = []

    def read(state):
        named = [(name, each) for name, each in state.model.named_parameters() if each.requires_grad]
        return {name: _whole(torch.zeros_like(each) if each.grad is None else each.grad) for name, each in named}

    gradients = Watch(Event.BEFORE_STEP, read)
    applied = Watch(Event.AFTER_STEP, lambda state: seen.append(gradients.seen[-1] if state.step_applied else {}))
    build(c, run_dir, callbacks=[gradients, applied], lr=0.0, audit="off").fit()
    return seen


def the_same_gradient_under_any_split(c, folder):
    parts = c.grad_accum if c.grad_accum not in (1, "auto") else 2 + c.seed % 3
    whole, split = (_gradients(replace(_independent(c), grad_accum=n), folder / f"split {n}") for n in (1, parts))
    torch.testing.assert_close(split, whole, rtol=1e-3, atol=2e-5, equal_nan=True)
    return split
