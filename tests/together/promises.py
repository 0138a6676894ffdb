"""The design's promises, each checked on one `Configuration` against a plain run of it."""

import random
import re
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from stretto import Callback, CheckpointError, Event, NonFiniteError, StrettoError
from stretto.callbacks import GradientMonitor
from stretto.functional import layers
from stretto.torch_private import compiler
from tests.processes import run_on
from tests.replay import stand_in
from tests.replay.runs import Lines
from tests.support import Watch, assert_same_bits, metrics_lines
from tests.together.building import build, eval_loaders, jitter, watched_result
from tests.together.by_hand import Outputs, PlainLoop, assert_scores
from tests.together.configurations import LANGUAGE, MAP_STYLE, TRAIN_METRICS
from tests.together.scores import logged_numbers

_READS_EVALUATIONS = {"AugmentationSchedule", "EarlyStopping", "ReduceLROnPlateau"}
_MOVES_WEIGHTS_BY_ITSELF = {"MagnitudePruning", "WeightClipping"}
_DEPENDS_ON_THE_SPLIT = {"GhostBatchNorm", "SkipSpikes", "StochasticDepth"}
_DRAWS_IN_EACH_PROCESS = {"ColOut", "CutMix", "CutOut", "MixUp", "RandAugment", "SelectiveBackprop"}
_JUDGES_BATCHES = {"SelectiveBackprop", "SkipSpikes"}  # One may leave a bad sample out, the other a good step.
_KEEPS_THE_GRADIENT = {"ActivationCheckpointing", "AugmentationSchedule", "BatchSizeRamp", "ChannelsLast"}
_KEEPS_THE_GRADIENT |= {"ChunkedLoss", "EMA", "HyperparameterSchedule", "OneDNNLinear", "SWA"}
_SAID_BY_EXPLAIN = {
    "counted method": "weighted by its loss terms",
    "whole-batch method": "the loss runs on the whole batch",
    "distinct tokens": r"Distinct tokens: on\. [1-9]",
    "needed logits": "Needed logits: on",
}
_MEASURED = ("seconds", "speed/", "memory/")


class Refused(Exception):
    """The plain run of a configuration was refused before its first step, or had nothing to learn from."""


class Checked(NamedTuple):
    """The promises that a configuration kept, and the features that its plain run used."""

    promises: list[str]
    features: list[str]


class CrashError(Exception):
    pass


def check(c):
    """Raise AssertionError if `c` breaks a promise, and `Refused` if it is refused."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if c.parallel is None:
            return _check_here(c, folder)[0]
        (checked, together), *_ = run_on(c.processes, _check_here, c, folder, timeout=900)
        if together is None or c.loader not in MAP_STYLE:
            return checked
        with _surroundings(c):
            alone = _gradients(replace(_independent(c), parallel=None, mesh=None))
        _assert_close(together, alone)
        return checked._replace(promises=[*checked.promises, "the same gradient on one process"])


def _features(c, explained):
    drawn = {
        f"{c.task} task": c.task in LANGUAGE,
        f"{c.convention} loss": c.convention in ("masked mean", "contrastive", "Dice", "SFT", "DPO"),
        f"{c.weights} weights": c.weights != "float32",
        "adapter": "adapter" in c.quirks,
        "Combined": c.combined,
        "train_metrics": c.train_metrics,
        "eval_limit": c.eval_limit,
        "keep_best": c.keep_best,
    }
    said = {name: re.search(words, explained) for name, words in _SAID_BY_EXPLAIN.items()}
    return [name for name, is_used in (drawn | said).items() if is_used]


def _learnt_nothing(error):
    return isinstance(error, NonFiniteError) or "nothing to learn" in str(error)


@contextmanager
def _may_learn_nothing(differs):
    """For a run without what skipped some samples in the plain run, or excused its discarded steps as overflows."""
    try:
        yield
    except StrettoError as error:
        if not (differs and _learnt_nothing(error)):
            raise
        raise Refused(f"{type(error).__name__}: {error}") from error


def _check_here(c, folder):
    with _surroundings(c):
        steps, outputs = Steps(c), Outputs(c)
        watches_outputs = bool(c.train_metrics) and not (c.parallel or c.compile)
        try:
            with outputs.noting_unmixed_targets():
                plain = _fitted(c, folder / "plain", steps, callbacks=[outputs] * watches_outputs)
        except StrettoError as error:
            if type(error) is StrettoError:  # Another process's failure.
                raise
            if steps.has_trained and not _learnt_nothing(error):
                raise
            raise Refused(f"{type(error).__name__}: {error}") from error
        if watches_outputs:
            assert_scores(c.train_metrics, plain["lines"], outputs.scored)
        promises = [the_same_bits_after_resuming, the_same_bits_in_any_order]
        promises += [no_trace_of_a_bad_batch] * bool(c.bad_samples)
        promises += [the_same_bits_when_replayed] * ("replay" in c.quirks and not c.compile)
        promises += [the_best_checkpoints] * bool(c.keep_best)
        promises += [the_scores_of_the_first_batches] * bool(c.eval_limit)
        promises += [trained_weights_in_fp32] * (c.weights != "float32" and c.precision != "bf16-true")
        for promise in promises:
            promise(c, folder / promise.__name__, plain)
        kept = [promise.__name__.replace("_", " ") for promise in promises]
        kept += ["the scores of the training batches"] * watches_outputs
        kept += ["the logged losses in a diagnosis"] * ("diagnose" in c.quirks and not c.compile)
        features = _features(c, plain["trainer"].explain())
        if not c.parallel:
            with _may_learn_nothing(c.rollback or c.names & _JUDGES_BATCHES or c.precision == "fp16"):
                the_gradient_of_a_plain_loop(c)
            kept.append("the gradient of a plain loop")
        # Unless an algorithm changes the gradient, the plain loop has stood in for a run that is not split.
        if c.compile or (not c.parallel and _independent(c) == _with_plain_gradient(c)):
            return Checked(kept, features), None
        return Checked([*kept, "the same gradient under any split"], features), the_same_gradient_under_any_split(c)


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
        self.has_trained, self._taken = False, 0
        self._checks = bool(c.bad_samples) and _MOVES_WEIGHTS_BY_ITSELF.isdisjoint(c.names)

    def state_dict(self):
        """What it has been told and has noted belongs to the test, so no resume or rollback may put it back."""
        return {}

    def batch_start(self, state, logger):
        self._taken += 1  # Unlike the state's count, this goes on after a rollback.
        state.model.factor.fill_(torch.nan if self._taken in self.spoil else 1)
        self._before = _learnt(state) if self._checks else {}

    def batch_end(self, state, logger):
        self.has_trained = True
        if not state.step_applied:
            self.discarded.append(self._taken)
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
    during_fit = dict(state.eval_metrics)
    results = {} if state.eval_dataloader is None else trainer.evaluate()
    tensors |= {name: torch.tensor(value) for name, value in results.items()}
    return {"tensors": tensors, "lines": lines, "during_fit": during_fit, "trainer": trainer}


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
        if "diagnose" in c.quirks and not c.compile and trainer.state.step:
            _diagnose(c, trainer)
    resumed = _outcome(trainer, run_dir)
    assert_same_bits(resumed["tensors"], plain["tensors"])
    _assert_same_lines(resumed["lines"], plain["lines"])
    if c.keep_best:
        the_best_checkpoints(c, run_dir, resumed)


def _diagnose(c, trainer):
    """A step that has been taken, whether or not a checkpoint comes before it."""
    step = random.Random(c.seed).randint(1, trainer.state.step)
    try:
        diagnosis = trainer.diagnose(step)
    except CheckpointError as error:
        # A loader's own state is not read before its first batch, so there is no copy of the start.
        if c.loader != "stateful" or "no copy of its start" not in str(error):
            raise
    else:
        assert diagnosis.matches_log is not False, diagnosis


def the_same_bits_in_any_order(c, run_dir, plain):
    """Unless it is compiled, also with more callbacks, evaluations, lines and audits, and no training metrics."""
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
        if c.task not in LANGUAGE:  # Else the speed-ups would come back on, and round differently.
            extras["train_metrics"] = None
        audit = dice.choice(["off", "off", "strict"])
        reordered = _fitted(_with_other_workers(other), run_dir, Steps(c), audit=audit, **extras)
    assert_same_bits(reordered["tensors"], plain["tensors"])


def the_same_bits_when_replayed(c, run_dir, _):
    with pytest.MonkeyPatch.context() as patch:
        stand_in.install(patch, Counter())
        c, options = _with_other_workers(c), {"audit": "off", "speedups": False}  # Replayed steps have none.
        eager, replayed = (_fitted(c, run_dir / str(on), Steps(c), replay=on, **options) for on in (False, True))
    if c.convention in ("SFT", "DPO"):  # Only an eager step leaves the unlabelled rows out of the head's products.
        torch.testing.assert_close(replayed["tensors"], eager["tensors"])
        return
    assert_same_bits(replayed["tensors"], eager["tensors"])
    _assert_same_lines(replayed["lines"], eager["lines"])


def no_trace_of_a_bad_batch(c, run_dir, plain):
    """The run ends as one does on sound data whose steps are discarded at the same places for another reason."""
    # The other reason spoils every sample, so it would put off a trial of the speed-ups that a bad sample lets pass.
    options = {"speedups": c.task not in LANGUAGE}
    if c.names & _JUDGES_BATCHES or c.task in LANGUAGE:
        with _may_learn_nothing(c.names & _JUDGES_BATCHES):
            c = replace(c, algorithms=tuple(each for each in c.algorithms if each[0] not in _JUDGES_BATCHES))
            plain = _fitted(c, run_dir / "bad", Steps(c), **options)
    sound = replace(_with_other_workers(c), bad_samples=())
    twin = _fitted(sound, run_dir / "sound", Steps(c, spoil=plain["discarded"]), **options)
    assert twin["discarded"] == plain["discarded"]
    assert_same_bits(twin["tensors"], plain["tensors"])


def _assert_same_results(found, expected):
    assert found == pytest.approx(expected, rel=1e-5, abs=1e-7, nan_ok=True), (found, expected)


def the_best_checkpoints(c, _, outcome):
    """They are those with the lowest logged losses, and the best gives its logged results again."""
    trainer, name = outcome["trainer"], watched_result(c)
    lines = metrics_lines(trainer.state.run_dir)
    best = sorted((line for line in lines if line.get(name) is not None), key=lambda line: line[name])[: c.keep_best]
    wanted = {trainer.state.step, *(line["batch"] for line in best)}
    kept = {int(folder.name[2:14]) for folder in Path(trainer.state.run_dir).glob("checkpoints/ba*")}
    assert wanted <= kept if c.rollback else wanted == kept, (wanted, kept)
    if best:
        results = trainer.evaluate(eval_loaders(c, is_cut=True), weights="best")
        has_fixed_weights = c.convention not in ("means", "objective", "phases")  # Else the loss moves with time.
        names = [key for key in results if key.endswith("spread") or (key == name and has_fixed_weights)]
        _assert_same_results(*({key: scores[key] for key in names} for scores in (results, best[0])))


def the_scores_of_the_first_batches(c, _, plain):
    """Under `eval_limit`, an evaluation gives what loaders would that end there."""
    _assert_same_results(plain["during_fit"], plain["trainer"].evaluate(eval_loaders(c, is_cut=True)))


def trained_weights_in_fp32(c, run_dir, plain):
    """If no weight stays in half precision, the run ends as it would had the script called `model.float()`."""
    state = plain["trainer"].state
    assert {weight.dtype for weight in state.model.parameters() if weight.requires_grad} == {torch.float32}
    weights = [weight for module in (state.model, *state.companions.values()) for weight in module.parameters()]
    if all(weight.dtype is torch.float32 for weight in weights):
        if "SqueezeExcite" in c.names:  # Its new layers start in the type that the model arrives in.
            c = replace(c, algorithms=tuple(each for each in c.algorithms if each[0] != "SqueezeExcite"))
            plain = _fitted(c, run_dir / "half", Steps(c))
        widened = _fitted(c, run_dir / "widened", Steps(c), is_widened=True, precision=state.precision)
        assert_same_bits(widened["tensors"], plain["tensors"])


def _independent(c):
    """`c` without what ties a sample's loss to its neighbours, to its process or to the rounding of another's."""
    without = _DEPENDS_ON_THE_SPLIT | (_DRAWS_IN_EACH_PROCESS if c.parallel else set())
    mixes_rows = c.convention in ("contrastive", "Dice", "whole batch")
    if mixes_rows or (c.ignored and c.convention in ("means", "objective", "phases")):
        without |= {"AdversarialTraining"}  # The manual says that it attacks each microbatch's own loss.
    algorithms = [(name, each | {"random_start": False} if "epsilon" in each else each) for name, each in c.algorithms]
    return replace(
        _with_other_workers(c),
        quirks=tuple(quirk for quirk in c.quirks if quirk not in ("batch norm", "dropout")),
        algorithms=tuple(each for each in algorithms if each[0] not in without),
        noise=c.noise and not c.parallel,
        precision="fp32",
        weights="float32",
        eval_interval=c.eval_interval and ("1dur" if _READS_EVALUATIONS.isdisjoint(c.names) else c.eval_interval),
        rollback=None,
    )


def _gradients(c, callbacks=(), **arguments):
    """Each applied step's gradients, and the log's lines. The rate is 0, so that no difference in rounding can grow."""
    seen = []

    def read(state):
        named = [(name, each) for name, each in state.model.named_parameters() if each.requires_grad]
        return {name: _whole(torch.zeros_like(each) if each.grad is None else each.grad) for name, each in named}

    gradients = Watch(Event.BEFORE_STEP, read)
    applied = Watch(Event.AFTER_STEP, lambda state: seen.append(gradients.seen[-1] if state.step_applied else {}))
    c, lines = replace(c, callbacks=tuple(each for each in c.callbacks if each[0] == "EarlyStopping")), Lines()
    arguments |= {"lr": 0.0, "audit": "off", "checkpoints": None, "evaluators": None}
    build(c, None, callbacks=[gradients, applied, lines, *callbacks], **arguments).fit()
    return seen, lines.lines


def _assert_close(first, second):
    """Compare the gradients, the training metrics and the evaluation's losses of two results of `_gradients`."""
    torch.testing.assert_close(first[0], second[0], rtol=1e-3, atol=2e-5, equal_nan=True)
    for one, other in zip(first[1], second[1], strict=True):
        names = [name for name in one | other if name.removeprefix("train/") in TRAIN_METRICS or name == "eval/loss"]
        found, expected = (logged_numbers(line, names) for line in (one, other))
        assert found == pytest.approx(expected, rel=1e-3, abs=2e-5, nan_ok=True), (one["batch"], found, expected)


def _with_plain_gradient(c):
    c = _independent(c)
    return replace(c, algorithms=tuple(each for each in c.algorithms if each[0] in _KEEPS_THE_GRADIENT))


def _split(c):
    return replace(c, grad_accum=c.grad_accum if c.grad_accum not in (1, "auto") else 2 + c.seed % 3)


def the_gradient_of_a_plain_loop(c):
    """Also its training metrics, and the second loader's order. The batches are split, unless they are compiled."""
    c = _with_plain_gradient(c if c.compile else _split(c))
    loop = PlainLoop(c)
    loop.compare(*_gradients(c, [loop]))


def the_same_gradient_under_any_split(c):
    """The run that is not split has no speed-ups either."""
    whole = _gradients(replace(_independent(c), grad_accum=1), speedups=False)
    split = _gradients(_split(_independent(c)))
    _assert_close(split, whole)
    return split
