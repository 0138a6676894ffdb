"""Training metrics are compared with the same scores of outputs that a plain loop has made."""

from collections import Counter, namedtuple
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score
from torchmetrics.text import Perplexity

from stretto import Access, ConfigError, Event, Loader, Mean
from stretto.algorithms import SAM, ChunkedLoss, LabelSmoothing, MixUp
from stretto.scoring import training
from tests.gpu import each_device
from tests.hugging_face import tiny
from tests.processes import run_on
from tests.replay.runs import Lines, assert_replays_alike
from tests.replay.stand_in import install
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp, samples

INPUTS, TARGETS = samples(46)
ROWS = list(zip(INPUTS, TARGETS, strict=True))


def accuracy(outputs, targets):
    return (outputs.argmax(1) == targets).float().mean()


def confidence(outputs, targets):
    return Mean.over(outputs.softmax(1)[:, 0], targets == 0)


def spread(outputs, targets):
    return (outputs.max(1).values - targets).std()


class Largest:
    def reset(self):
        self.seen = []

    def update(self, outputs, targets):
        self.seen += (outputs[:, 0] + targets).tolist()

    def compute(self):
        return max(self.seen)


def every_kind():
    functions = {"accuracy": accuracy, "confidence": confidence, "spread": spread}
    group = MetricCollection({"top": MulticlassAccuracy(3, average="micro")})
    return functions | {"f1": MulticlassF1Score(3), "largest": Largest(), "group": group}


def scores_of(pairs):
    outputs, targets = (torch.cat(column) for column in zip(*pairs, strict=True))
    return {
        "train/accuracy": float(accuracy(outputs, targets)),
        "train/confidence": float(outputs.softmax(1)[targets == 0, 0].mean()),
        "train/spread": float(spread(outputs, targets)),
        "train/f1": float(MulticlassF1Score(3)(outputs, targets)),
        "train/largest": float((outputs[:, 0] + targets).max()),
        "train/group/top": float(accuracy(outputs, targets)),
    }


def plain_lines(loss=F.cross_entropy, skipped=()):
    model, seen = mlp(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step, (inputs, targets) in enumerate(zip(INPUTS.split(9), TARGETS.split(9), strict=True), 1):
        if step not in skipped:
            optimizer.zero_grad()
            loss(outputs := model(inputs), targets).backward()
            optimizer.step()
            seen.append((step, (outputs.detach(), targets)))
    return [scores_of([pair for step, pair in seen if first <= step < first + 3]) for first in (1, 4)]


def job(**options):
    """Six steps in two lines. The last batch has one sample."""
    defaults = {"train_dataloader": Loader(ROWS, 9), "log_interval": "3ba", "train_metrics": every_kind()}
    return make_trainer(**defaults | options)


def scored(lines):
    return [{name: value for name, value in line.items() if name.startswith("train/")} for line in lines]


def logged(callbacks=(), **options):
    job(callbacks=[lines := Lines(), *callbacks], **options).fit()
    return [{name: value for name, value in line.items() if name != "train/loss"} for line in scored(lines.lines)]


def assert_close(lines, expected):
    assert lines == [pytest.approx(line, rel=1e-4) for line in expected]


def with_spread(outputs, targets):
    return F.cross_entropy(outputs, targets) + outputs.std()


@each_device
@pytest.mark.parametrize("grad_accum", [1, 4])
def test_each_line_scores_its_own_batches_with_no_host_read(device, grad_accum):
    assert_close(logged(device=device, grad_accum=grad_accum), plain_lines())


def test_training_is_the_same_with_and_without_them():
    runs = [job(model=mlp(dropout=0.3), train_metrics=metrics) for metrics in (every_kind(), None)]
    for trainer in runs:
        trainer.fit()
    assert_same_bits(*(trainer.state.model for trainer in runs))


class OwnLoss(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch[0])

    def loss(self, outputs, batch):
        return with_spread(outputs, batch[1])


def by_whole_batch(in_model):
    options = {"model": OwnLoss(*mlp()), "loss": None} if in_model else {"loss": with_spread}
    return logged(grad_accum=2, **options)


@pytest.mark.parametrize("in_model", [False, True])
def test_a_loss_of_the_whole_batch(in_model):
    assert_close(by_whole_batch(in_model), plain_lines(with_spread))


def under_mixup(**options):
    """The lines, and the scores of the outputs that the run made. It learns nothing, so that those can be told."""
    seen = Watch(Event.AFTER_DATALOADER, lambda state: mlp()(state.inputs).detach())
    frozen = {"optimizers": lambda model: torch.optim.SGD(model.parameters(), lr=0.0)}
    return logged([seen], algorithms=[MixUp(2.0), LabelSmoothing(0.2)], **frozen | options), seen.seen


def on_two_processes():
    return logged(grad_accum=2), by_whole_batch(False), by_whole_batch(True), under_mixup(loss_over="batch")


def test_several_processes_score_the_global_batch():
    first, second = run_on(2, on_two_processes)
    assert_close(first[0], plain_lines())
    assert_close(first[1], plain_lines(with_spread))
    assert_close(first[2], plain_lines(with_spread))
    outputs = [torch.cat(shares) for shares in zip(first[3][1], [*second[3][1], torch.zeros(0, 3)], strict=True)]
    pairs = list(zip(outputs, TARGETS.split(9), strict=True))
    assert_close(first[3][0], [scores_of(pairs[:3]), scores_of(pairs[3:])])


@pytest.mark.parametrize("options", [{}, {"grad_accum": 4}, {"grad_accum": 2, "loss_over": "batch"}], ids=str)
def test_targets_are_as_loaded_under_mixing_and_smoothing(options):
    lines, outputs = under_mixup(**options)
    pairs = list(zip(outputs, TARGETS.split(9), strict=True))
    assert_close(lines, [scores_of(pairs[:3]), scores_of(pairs[3:])])


def test_float_targets_are_not_mixed_either():
    rows, squares = list(zip(INPUTS, INPUTS[:, :3], strict=True)), {"squares": lambda _, targets: (targets**2).mean()}
    options = {"train_dataloader": Loader(rows, 9), "loss": F.mse_loss, "log_interval": "1ep", "grad_accum": 2}
    lines = logged(algorithms=[MixUp(2.0)], train_metrics=squares, **options)
    assert_close(lines, [{"train/squares": float((INPUTS[:, :3] ** 2).mean())}])


def test_a_discarded_step_is_left_out():
    discard = Do(Event.BEFORE_STEP, Access(writes={"step"}), lambda state: state.discard_step(state.step == 1, "asked"))
    assert_close(logged(algorithms=[discard]), plain_lines(skipped=[2]))


def test_a_line_of_discarded_steps_has_no_scores():
    discard = Do(Event.BEFORE_STEP, Access(writes={"step"}), lambda state: state.discard_step(state.step < 3, "asked"))
    first, second = logged(algorithms=[discard])
    assert set(first.values()) == {None}
    assert None not in second.values()


def test_only_the_first_of_sams_passes_counts():
    seen = Watch(Event.AFTER_FORWARD, lambda state: (state.outputs.detach().clone(), state.targets))
    lines = logged([seen], algorithms=[SAM(0.5)])
    assert_close(lines, [scores_of(seen.seen[:3]), scores_of(seen.seen[3:])])


def test_an_attempt_that_ran_out_of_memory_does_not_count():
    calls = Counter()

    def fail(state):
        calls[state.step] += 1
        if (state.step, calls[state.step]) in ((1, 1), (2, 2)):  # The second comes after a microbatch was scored.
            raise torch.OutOfMemoryError

    assert_close(logged([Watch(Event.BEFORE_BACKWARD, fail)], grad_accum="auto"), plain_lines())
    assert calls[3] == 4


def test_outputs_that_are_too_large_to_wait_are_scored_early(monkeypatch):
    monkeypatch.setattr(training, "MOST_WAITING_BYTES", 0)
    assert_close(logged(), plain_lines())
    monkeypatch.setattr(training, "MOST_KEPT_BYTES", 0)
    assert len(logged(train_metrics={"accuracy": accuracy, "f1": MulticlassF1Score(3)})) == 2
    with pytest.raises(ConfigError, match="'spread' needs all the outputs.*Shorten log_interval"):
        logged()


def test_an_evaluation_may_use_the_same_objects():
    metrics = every_kind()
    lines = logged(train_metrics=metrics, metrics=metrics, eval_dataloader=batches(seed=1), eval_interval="3ba")
    assert_close(lines, plain_lines())


@dataclass
class Fields:
    logits: torch.Tensor


Named = namedtuple("Named", "logits")


class Wrapped(nn.Sequential):
    def forward(self, inputs):
        return self.kind(super().forward(inputs))


def stopping(step):
    return Watch(Event.BATCH_END, lambda state: state.timestamp.batch == step and state.request_stop())


def resumed_lines(run_dir, make):
    make(run_dir=run_dir / "whole").fit()
    for step in (2, 4, None):
        make(run_dir=run_dir / "broken", callbacks=[stopping(step)]).fit()
    return [scored(metrics_lines(run_dir / name)) for name in ("whole", "broken")]


def test_a_resumed_run_logs_the_same(tmp_path):
    whole, broken = resumed_lines(tmp_path, partial(job, grad_accum=2))
    assert whole == broken
    assert [len(line) for line in whole] == [7, 7]


def resumed_on_two(run_dir):
    for name, steps in (("whole", [None]), ("broken", [2, None])):
        for step in steps:
            job(run_dir=run_dir / name, callbacks=[stopping(step)]).fit()


def test_several_processes_resume_to_the_same_log(tmp_path):
    run_on(2, resumed_on_two, tmp_path)
    whole, broken = (scored(metrics_lines(tmp_path / name)) for name in ("whole", "broken"))
    assert whole == broken
    assert [len(line) for line in whole] == [7, 7]


def test_a_plain_dict_of_outputs_reaches_a_metric_as_one(tmp_path):
    def score(outputs, targets):
        assert type(outputs) is dict
        return spread(outputs["logits"], targets)

    def loss(outputs, targets):
        return F.cross_entropy(outputs["logits"], targets)

    def make(**options):
        model = Wrapped(*mlp())
        model.kind = lambda logits: {"logits": logits}
        return job(model=model, loss=loss, train_metrics={"spread": score}, **options)

    whole, broken = resumed_lines(tmp_path, make)
    assert whole == broken


@pytest.mark.parametrize("kind", [Fields, Named])
def test_outputs_of_the_users_own_class_survive_a_resume(tmp_path, kind):
    def make(**options):
        model = Wrapped(*mlp())
        model.kind = kind
        return job(
            model=model,
            loss=lambda outputs, targets: F.cross_entropy(outputs.logits, targets),
            train_metrics={"spread": lambda outputs, targets: spread(outputs.logits, targets)},
            **options,
        )

    whole, broken = resumed_lines(tmp_path, make)
    assert whole == broken
    assert [line["train/spread"] for line in whole] == pytest.approx([line["train/spread"] for line in plain_lines()])


@each_device
@pytest.mark.parametrize("grad_accum", [1, 2])
def test_replayed_steps_are_scored(device, grad_accum, monkeypatch):
    if device == "cpu":
        install(monkeypatch, Counter())
    assert_replays_alike(lambda: {"train_metrics": every_kind(), "grad_accum": grad_accum}, device, passes=10)


@pytest.mark.usefixtures("no_generated_code")
def test_compiled_steps_are_scored():
    assert_close(logged(compile=True), plain_lines())


def test_a_language_models_logits_are_whole_and_lined_up():
    def peak(outputs, labels):
        return Mean.over(outputs.logits.max(-1).values)

    def lines(**options):
        metrics, data = {"perplexity": Perplexity(ignore_index=-100), "peak": peak}, tiny.examples("causal")
        loader = Loader(data, 4, collate_fn=tiny.collate)
        model = tiny.build("causal")
        trainer = job(model=model, loss=None, train_dataloader=loader, train_metrics=metrics, **options)
        trainer.fit()
        return trainer.explain()

    sped_up, plain = Lines(), Lines()
    assert "a training metric reads the model's outputs" in lines(callbacks=[sped_up])
    lines(callbacks=[plain], speedups=False)
    assert_close(scored(sped_up.lines), scored(plain.lines))
    (line,) = plain.lines
    assert line["train/perplexity"] == pytest.approx(torch.tensor(line["train/loss"]).exp().item(), rel=1e-4)


def test_what_has_no_outputs_to_score_is_refused():
    with pytest.raises(ConfigError, match=r"train_metrics.*objective.*Mean\(value, weight=0\)"):
        job(loss=None, objective=lambda model, batch, state: model(batch[0]).mean())
    with pytest.raises(ConfigError, match="train_metrics must be a dict"):
        job(train_metrics=[accuracy])
    trainer = job(algorithms=[ChunkedLoss("2")])
    with pytest.raises(ConfigError, match="ChunkedLoss"):
        trainer.fit()
    assert_same_bits(trainer.state.model, mlp())
