"""The choice of method for a split batch, the gradient check behind it, and splitting by samples."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from stretto import BatchSpec, Callback, ConfigError, ConflictError, Loader, Mean
from stretto.algorithms import MixUp
from stretto.step.gradient_check import GradientCheck
from tests.objective.reference import assert_right_and_quiet, one_step
from tests.processes import rank, run_on
from tests.support import assert_same_bits, batches, make_trainer, mlp, samples, sgd, weights

COUNTED, WHOLE = "weighted by its loss terms", "runs on the whole batch"


def said_by(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in caught if "but BatchNorm" not in str(warning.message)]


def fitted(model=None, **arguments):
    trainer = make_trainer(model, **{"optimizers": sgd, "grad_accum": 2} | arguments)
    assert said_by(trainer.fit) == []
    return trainer


def by_hand(model, loss, data):
    model = copy.deepcopy(model)
    for inputs, targets in data:
        model.zero_grad()
        loss(model(inputs), targets).backward()
        sgd(model).step()
    return weights(model)


def assert_trained_as(trainer, expected):
    torch.testing.assert_close(trainer.snapshot().weights, expected, rtol=1e-4, atol=1e-5)


def contrastive(outputs, targets):
    return F.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))


def policy_gradient(outputs, targets):
    """Its value is 0 under any split."""
    rewards, chosen = targets + torch.linspace(0, 0.1, 3)[targets], outputs.log_softmax(1)[:, 0]
    return Mean(-((chosen - chosen.detach()).exp() * (rewards - rewards.mean())).mean())


UNCOUNTED = {
    "a sum": nn.CrossEntropyLoss(reduction="sum"),
    "contrastive": contrastive,
    "batch Dice": lambda o, t: (o.softmax(1)[:, 0] * (t == 0)).sum() / (o.softmax(1)[:, 0] + (t == 0)).sum(),
    "a Mean with a false count": lambda o, t: Mean(o[o > 0].mean(), len(o)),
    "a policy gradient": policy_gradient,
}


@pytest.mark.parametrize("kind", UNCOUNTED)
@pytest.mark.parametrize(("parts", "audit"), [(2, "first"), (3, "off"), (8, "first")])
def test_a_loss_that_depends_on_the_split_gets_the_whole_batch(kind, parts, audit):
    trainer = fitted(loss=UNCOUNTED[kind], grad_accum=parts, audit=audit)
    assert WHOLE in trainer.explain()
    assert_trained_as(trainer, by_hand(mlp(), lambda o, t: 1 * UNCOUNTED[kind](o, t), batches()))


@pytest.mark.parametrize("kind", UNCOUNTED)
def test_it_is_refused_if_counting_is_forced(kind):
    trainer = make_trainer(loss=UNCOUNTED[kind], loss_over="terms", grad_accum=2)
    with pytest.raises(ConfigError, match=r'loss_over="terms" the gradient would depend.*Leave loss_over out'):
        trainer.fit()
    assert_same_bits(trainer.snapshot().weights, weights(mlp()))


@pytest.mark.parametrize("loss", [contrastive, lambda o, t: Mean(o[o > 0].mean(), (o > 0).sum()), F.cross_entropy])
def test_microbatch_weights_each_loss_by_its_samples(loss):
    (inputs, targets), model = samples(8), mlp()
    targets[:2] = -100

    def of_microbatches(model):
        parts = zip(inputs.split(3), targets.split(3), strict=True)
        return sum(loss(model(rows), classes) * len(rows) / 8 for rows, classes in parts)

    assert_right_and_quiet(model, (inputs, targets), of_microbatches, loss=loss, loss_over="microbatch", grad_accum=3)


def test_a_mean_of_unlabelled_samples_survives_mixed_targets():
    def loss(outputs, targets):
        labelled = Mean.over(F.cross_entropy(outputs, targets, reduction="none"), targets != -100)
        return {"labelled": labelled, "size": Mean.over(outputs.square().mean(1))}

    inputs, targets = samples(8)
    data = [(inputs, targets.index_fill(0, torch.arange(7), -100))]
    whole, split = (fitted(loss=loss, train_dataloader=data, algorithms=MixUp(), grad_accum=n, seed=0) for n in (1, 8))
    assert_trained_as(split, whole.snapshot().weights)
    assert COUNTED in split.explain()


@pytest.fixture
def checked_steps(monkeypatch):
    steps, check = [], GradientCheck.__call__

    def noted(self, *arguments):
        steps.append(self.passes.saved.clock.timer.counts.batch + 1)
        return check(self, *arguments)

    monkeypatch.setattr(GradientCheck, "__call__", noted)
    return steps


def test_checks_come_at_growing_intervals_and_at_once_for_another_split(checked_steps, tmp_path):
    fitted(grad_accum=1)
    assert checked_steps == []
    for end, parts in (("5ba", 2), ("33ba", 2), ("36ba", 4)):
        trainer = fitted(max_duration=end, grad_accum=parts, run_dir=tmp_path)
    assert checked_steps == [1, 32, 34]
    assert COUNTED in trainer.explain() and "gradient check in step 34" in trainer.explain()


def centred_later(outputs, targets):
    return Mean((outputs - (outputs.mean(0) if (targets > 2).any() else 0) - 1).square().mean())


def test_a_fault_that_a_later_check_finds_changes_the_method_for_good(tmp_path):
    data = [(inputs, targets + 3 * (step in (31, 34))) for step, (inputs, targets) in enumerate(batches(36))]
    unbroken = fitted(loss=centred_later, train_dataloader=data)
    assert_trained_as(unbroken, by_hand(mlp(), lambda o, t: 1 * centred_later(o, t), data))
    for end, method in (("30ba", COUNTED), ("33ba", WHOLE), ("36ba", WHOLE)):
        resumed = fitted(loss=centred_later, train_dataloader=data, max_duration=end, run_dir=tmp_path)
        assert method in resumed.explain()
    assert_same_bits(resumed.snapshot().weights, unbroken.snapshot().weights)


def with_a_late_part(outputs, targets):
    parts = {"main": F.cross_entropy(outputs, targets % 3)}
    return parts | ({"late": Mean(outputs.square().mean(), len(outputs))} if (targets > 2).all() else {})


def train_with_a_late_part(parallel):
    inputs, targets = samples(32)
    targets[16:24] += 3
    data = Loader(TensorDataset(inputs, targets), 8)
    trainer = fitted(loss=with_a_late_part, train_dataloader=data, parallel=parallel)
    data = zip(inputs.split(8), targets.split(8), strict=True)
    assert_trained_as(trainer, by_hand(mlp(), lambda o, t: sum(with_a_late_part(o, t).values()), data))
    assert WHOLE in trainer.explain()


def with_a_late_term(outputs, targets):
    late = contrastive(outputs, targets) if with_a_late_term.is_on else 0
    return F.cross_entropy(outputs, targets) + late


class SwitchOn(Callback):
    def batch_start(self, state, logger):
        with_a_late_term.is_on = state.timer.batch == "2ba"


def train_with_a_late_term(parallel):
    inputs, targets = samples(32)
    data = Loader(TensorDataset(inputs, targets), 8)
    trainer = fitted(loss=with_a_late_term, train_dataloader=data, parallel=parallel, callbacks=[SwitchOn()])
    weight = iter([0, 0, 1, 0])
    data = zip(inputs.split(8), targets.split(8), strict=True)
    assert_trained_as(
        trainer, by_hand(mlp(), lambda o, t: F.cross_entropy(o, t) + next(weight) * contrastive(o, t), data)
    )
    assert "has gained a term" in trainer.explain()


def test_a_term_that_is_added_between_two_checks_gets_the_whole_batch_at_once():
    train_with_a_late_term("ddp")
    run_on(2, train_with_a_late_term, "ddp")
    run_on(2, train_with_a_late_term, "fsdp")


def test_a_step_with_an_unforeseen_part_is_taken_again_on_the_whole_batch():
    train_with_a_late_part("ddp")
    run_on(2, train_with_a_late_part, "ddp")
    run_on(2, train_with_a_late_part, "fsdp")


def methods_of(parallel):
    inputs, targets = samples(17)
    for loss, size in ((contrastive, 8), (contrastive, 2), (F.cross_entropy, 8), (F.cross_entropy, 1)):
        data = Loader(TensorDataset(inputs, targets), size)
        trainer = fitted(loss=loss, train_dataloader=data, parallel=parallel, grad_accum=1)
        assert_trained_as(trainer, by_hand(mlp(), loss, zip(inputs.split(size), targets.split(size), strict=True)))
        assert (WHOLE if loss is contrastive else "passed the gradient check") in trainer.explain()


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_several_processes_choose_alike_without_grad_accum(parallel):
    run_on(2, methods_of, parallel)


def with_its_own_collective(parallel):
    calls = []

    def loss(outputs, targets):
        dist.all_reduce(total := torch.ones(()))
        calls.append(total.item())
        return F.cross_entropy(outputs, targets)

    inputs, targets = samples(9)
    trainer = fitted(loss=loss, train_dataloader=Loader(TensorDataset(inputs, targets), 4), parallel=parallel)
    assert_trained_as(trainer, by_hand(mlp(), F.cross_entropy, zip(inputs.split(4), targets.split(4), strict=True)))
    assert "calls collectives itself" in trainer.explain()
    return calls


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_every_process_calls_a_loss_that_has_collectives(parallel):
    first, second = run_on(2, with_its_own_collective, parallel)
    assert first == second and set(first) == {2}


def taught_under_autocast():
    def taught(model, batch, state):
        distances = [model(batch[0]) - state.companions["teacher"](batch[0]) for _ in range(3)]
        return F.cross_entropy(sum(distances), batch[1])

    options = {"loss": None, "objective": taught, "companions": {"teacher": mlp(5)}}
    return fitted(**options, parallel="fsdp", precision="bf16").explain()


def test_what_fsdp_sends_to_choose_its_types_is_not_taken_for_the_losss_own_collective():
    assert all(COUNTED in said for said in run_on(2, taught_under_autocast))


def resumed_with_others(kind, run_dir, end):
    def gathering(outputs, targets):
        if dist.is_initialized():
            dist.all_reduce(torch.ones(()))
        return contrastive(outputs, targets)

    inputs, targets = samples(8 * 34)
    data = Loader(TensorDataset(inputs, targets + 3 * (torch.arange(8 * 34) // 8 == 31) * (kind == "later")), 8)
    loss = gathering if kind == "collectives" else centred_later
    return fitted(loss=loss, train_dataloader=data, run_dir=run_dir, max_duration=end).explain()


@pytest.mark.parametrize(("kind", "words"), [("collectives", "calls collectives itself"), ("later", WHOLE)])
def test_a_run_that_moves_to_several_processes_keeps_the_whole_batch_unless_it_has_collectives(kind, words, tmp_path):
    assert WHOLE in resumed_with_others(kind, tmp_path, "33ba")
    assert all(words in said for said in run_on(2, resumed_with_others, kind, tmp_path, "34ba"))


class Centred(nn.Module):
    """As DINO's loss does, it subtracts a running mean of earlier batches."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, outputs, targets):
        loss = F.cross_entropy(outputs - self.centre, targets)
        self.centre = self.centre.lerp(outputs.detach().mean(0), 0.5)
        return loss


class LossInForward(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.body, self.criterion = mlp(), loss

    def forward(self, inputs, labels):
        return {"loss": self.criterion(self.body(inputs), labels)}


class Annealed(nn.Module):
    calls = 0

    def forward(self, outputs, targets):
        self.calls += 1
        return F.cross_entropy(outputs / self.calls, targets)


@pytest.mark.parametrize("kind", [Centred, Annealed])
def test_a_loss_that_changes_state_does_so_once_in_a_step(kind):
    expected, trainer = by_hand(mlp(), kind(), batches()), fitted(loss=kind())
    assert_trained_as(trainer, expected)
    assert "the loss changes the" in trainer.explain()
    data = [{"inputs": inputs, "labels": targets} for inputs, targets in batches()]
    fitted(model := LossInForward(kind()), loss=None, train_dataloader=data)
    torch.testing.assert_close(weights(model.body), expected)


class Noisy(nn.Module):
    """Draws from two generators, and carries state of every kind from pass to pass."""

    def __init__(self, track_running_stats=True):
        super().__init__()
        self.inner, self.norm = mlp(dropout=0.3), nn.BatchNorm1d(6, track_running_stats=track_running_stats)
        self.source, self.calls, self.sizes = torch.Generator().manual_seed(0), 0, []
        self.register_buffer("drift", torch.zeros(()))

    def forward(self, inputs):
        self.calls += 1
        self.sizes.append(len(inputs))
        noise = torch.randn_like(inputs) + torch.randn(inputs.shape, generator=self.source)
        return self.inner(self.norm(inputs.add_(0.01)) + noise * (1 + self.drift.add_(0.01)) + 0.01 * self.calls)


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_noise_counters_and_batch_norm_stay_counted_and_the_check_changes_no_bit(precision, statistics, monkeypatch):
    checked, unchecked, applied = Noisy(statistics), Noisy(statistics), []
    checked.norm.weight.register_post_accumulate_grad_hook(applied.append)
    assert "passed the gradient check" in fitted(checked, train_dataloader=batches(9), precision=precision).explain()
    monkeypatch.setattr("stretto.step.method.MethodChoice.choose", lambda *_: None)
    fitted(unchecked, train_dataloader=batches(9), precision=precision)
    assert_same_bits(checked, unchecked)
    assert checked.sizes == unchecked.sizes and len(applied) == 18


class Routed(nn.Module):
    """Its router is all but undecided, and rounds by the batch's size, as a GPU's kernels do."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.router, self.experts = nn.Linear(6, 64), nn.Linear(6, 3 * 64)

    def forward(self, inputs):
        scores = self.router(inputs)
        is_chosen = scores + 2e-3 * len(inputs) * scores.flip(1) > 0
        return (self.experts(inputs).view(-1, 3, 64) * (scores * is_chosen)[:, None]).mean(2).float()


def test_rounding_keeps_a_mean_on_the_counted_method():
    data = [(inputs.bfloat16(), targets) for inputs, targets in batches(8, 32)]
    arguments = {"train_dataloader": data, "precision": "bf16-true"}
    with warnings.catch_warnings(action="ignore"):
        for loss, method in ((F.cross_entropy, COUNTED), (policy_gradient, WHOLE)):
            trainer = make_trainer(Routed().bfloat16(), loss=loss, optimizers=sgd, grad_accum=2, **arguments)
            trainer.fit()
            assert method in trainer.explain()


class FourRows(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs.view(4, 6))


class Reentrant(nn.Sequential):
    def forward(self, inputs):
        return checkpoint(super().forward, inputs.clone().requires_grad_(), use_reentrant=True)


class Squeezed(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs).squeeze().log_softmax(1)


@pytest.mark.parametrize("kind", [FourRows, Reentrant, Squeezed])
def test_a_model_that_is_awkward_to_check_stays_counted(kind):
    trainer = fitted(kind(*mlp()))
    assert_trained_as(trainer, by_hand(mlp(), F.cross_entropy, batches()))
    assert "passed the gradient check" in trainer.explain()


def test_a_batch_that_only_its_own_function_can_cut_is_checked():
    class Graphs:
        def __init__(self, nodes):
            self.nodes = nodes

    class OfGraphs(nn.Sequential):
        def forward(self, graphs):
            return super().forward(graphs.nodes)

    def split(batch, parts):
        return list(zip(map(Graphs, batch[0].nodes.chunk(parts)), batch[1].chunk(parts), strict=True))

    spec = BatchSpec(split=split, count_samples=lambda batch: len(batch[1]))
    data = [(Graphs(inputs), targets) for inputs, targets in batches()]
    assert "passed the gradient check" in fitted(OfGraphs(*mlp()), train_dataloader=data, batch_spec=spec).explain()
    with pytest.raises(ConfigError, match="would depend"):
        fitted(OfGraphs(*mlp()), loss=contrastive, loss_over="terms", train_dataloader=data, batch_spec=spec)


def test_an_error_in_the_loss_comes_up_as_it_is_and_the_next_fit_checks_again():
    faults = [KeyError("mine")]

    def loss(outputs, targets):
        if faults:
            raise faults[0]
        return contrastive(outputs, targets)

    trainer = make_trainer(loss=loss, optimizers=sgd, grad_accum=2)
    with pytest.raises(KeyError, match="mine"):
        trainer.fit()
    faults.clear()
    trainer.fit()
    assert_trained_as(trainer, by_hand(mlp(), contrastive, batches()))


class Preferences(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["inputs"])

    def loss(self, outputs, batch):
        chosen, rejected = outputs.chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()


PAIRS = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in samples(14)[0].view(7, 2, 6)]


def stacked(pairs):
    return {"inputs": torch.stack([pair.pop("chosen") for pair in pairs] + [pair.pop("rejected") for pair in pairs])}


def flattened(pairs):
    return {"inputs": stacked(pairs)["inputs"][None]}


class Streamed(IterableDataset):
    def __iter__(self):
        return map(dict, PAIRS)


LOADERS = {
    "Loader": lambda: Loader(PAIRS, 7, collate_fn=stacked),
    "workers": lambda: DataLoader(PAIRS, 7, collate_fn=stacked, num_workers=1),
    "stream": lambda: DataLoader(Streamed(), 7, collate_fn=stacked),
}


def split_by_samples(kind, parts):
    torch.manual_seed(0)
    model, batch, spec = Preferences(6, 1), stacked(list(map(dict, PAIRS))), BatchSpec(split="samples")
    whole = lambda model: model.loss(model(batch), batch)  # noqa: E731
    assert_right_and_quiet(model, LOADERS[kind](), whole, loss=None, batch_spec=spec, grad_accum=parts)
    trainer = make_trainer(model, loss=None, batch_spec=spec, train_dataloader=LOADERS[kind]())
    assert trainer.evaluate(Loader(PAIRS, 3, collate_fn=stacked))["eval/loss"] == pytest.approx(whole(model).item())
    return trainer.fit().sample.value


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("parts", [1, 3])
def test_splitting_by_samples_keeps_pairs_together_and_counts_them_as_drawn(kind, parts):
    assert split_by_samples(kind, parts) == 7


def test_so_it_does_on_several_processes():
    assert run_on(2, split_by_samples, "Loader", 2) == [7, 7]


def stacked_rows(kind, parts):
    torch.manual_seed(0)
    model, batch = Preferences(6, 1), stacked(list(map(dict, PAIRS)))
    loader = Loader(PAIRS, 7, transform=dict, collate_fn=stacked) if kind == "Loader" else LOADERS[kind]()
    assert_right_and_quiet(model, loader, lambda model: model.loss(model(batch), batch), loss=None, grad_accum=parts)


@pytest.mark.parametrize("kind", ["Loader", "stream"])
@pytest.mark.parametrize("parts", [2, 3, 4, 7])
def test_without_it_stacked_pairs_are_right_too(kind, parts):
    stacked_rows(kind, parts)


def test_and_on_several_processes():
    run_on(2, stacked_rows, "Loader", 2)


def stacked_by_each_process(size):
    torch.manual_seed(0)
    model, pairs = Preferences(6, 1), PAIRS[: 2 * size]
    batch, own = stacked(list(map(dict, pairs))), stacked(list(map(dict, pairs[rank() :: 2])))
    assert_right_and_quiet(model, iter([own]), lambda model: model.loss(model(batch), batch), loss=None)


@pytest.mark.parametrize("size", [1, 3])
def test_pairs_that_each_process_has_stacked_for_itself_stay_together(size):
    run_on(2, stacked_by_each_process, size)


def test_a_batch_of_one_row_is_warned_of():
    loader = Loader(PAIRS, 7, transform=dict, collate_fn=flattened)
    _, (said,) = one_step(
        nn.Linear(6, 1), loader, loss=lambda o, t: o.mean(), grad_accum=2, batch_spec=BatchSpec(targets=len)
    )
    assert "grad_accum=2 can't split" in said and 'split="samples"' in said


def test_it_is_refused_where_it_cannot_work():
    spec = BatchSpec(split="samples")
    with pytest.raises(ConfigError, match="come ready made"):
        make_trainer(batch_spec=spec)
    with pytest.raises(ConflictError, match="MixUp changes the batch"):
        make_trainer(batch_spec=spec, train_dataloader=Loader(TensorDataset(*samples()), 8), algorithms=MixUp())
    with pytest.raises(ConfigError, match='or "samples"'):
        BatchSpec(split="rows")


@pytest.mark.parametrize("layout", [lambda x, y, w: (x, y, w), lambda x, y, w: {"rows": x, "classes": y, "trust": w}])
def test_targets_can_be_found_by_a_function(layout):
    (inputs, classes), trust, model = samples(8), torch.arange(8.0), mlp()
    batch = layout(inputs, classes, trust)
    spec = BatchSpec(targets=lambda batch: tuple(batch.values() if isinstance(batch, dict) else batch)[1:])
    loss = lambda o, t: Mean.over(F.cross_entropy(o, t[0], reduction="none"), t[1])  # noqa: E731
    whole = lambda model: (F.cross_entropy(model(inputs), classes, reduction="none") * trust).sum() / trust.sum()  # noqa: E731
    assert_right_and_quiet(model, batch, whole, loss=loss, batch_spec=spec, grad_accum=2)


def triplet(outputs, targets):
    distances, is_same = torch.cdist(outputs, outputs), targets[:, None] == targets
    return F.relu((distances * is_same).amax(1) - (distances + 1e6 * is_same).amin(1) - 9).mean()


def cox(outputs, targets):
    return -((outputs[:, 0] - outputs[:, 0].logcumsumexp(0)) * (targets > 2)).mean()


def rebalanced(outputs, targets):
    rare = (targets > 2).float()
    return F.binary_cross_entropy_with_logits(
        outputs[:, 0], rare, pos_weight=(1 - rare).sum() / rare.sum().clamp(min=1)
    )


def grouped(outputs, targets):
    rewards = targets.float().view(-1, 4)
    return (outputs[:, 0] * (rewards - rewards.mean(1, keepdim=True)).flatten()).mean()


HIDDEN_TERMS = {
    "compares each sample": triplet,
    "logcumsumexp over the samples": cox,
    "by a statistic of the batch": rebalanced,
    "in pairs or groups": grouped,
    "function of the batch's statistics": lambda o, t: 0 * o.mean(0).repeat(32).square().mean(),
    "topk over the samples": lambda o, t: o[:, 0].topk(min(len(o), 16)).values.mean(),
}


@pytest.mark.parametrize("reason", HIDDEN_TERMS)
def test_a_term_that_mixes_rows_is_found_while_its_gradient_shows_nothing(reason):
    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets % 3) + HIDDEN_TERMS[reason](outputs, targets)

    inputs, targets = samples(76)
    targets[40::9] += 3
    data = list(zip(inputs.split(32), targets.split(32), strict=True))
    trainer = fitted(loss=loss, train_dataloader=data, max_duration="3ba", grad_accum=4)
    assert_trained_as(trainer, by_hand(mlp(), loss, data))
    assert reason in trainer.explain()


def test_a_logged_part_that_mixes_rows_leaves_the_loss_counted():
    trainer = fitted(loss=lambda o, t: {"loss": F.cross_entropy(o, t), "similarity": (o @ o.T).mean().detach()})
    assert COUNTED in trainer.explain()


def test_a_sum_whose_weight_starts_at_zero_is_found_as_it_rises():
    def ramped(model, batch, state):
        return F.cross_entropy(outputs := model(batch[0]), batch[1]) + state.timer.batch.value * outputs.sum() / 12

    weight = iter(range(4))
    trainer = fitted(loss=None, objective=ramped)
    assert_trained_as(
        trainer, by_hand(mlp(), lambda o, t: F.cross_entropy(o, t) + next(weight) * o.sum() / 12, batches())
    )


def test_a_resume_just_where_the_loss_changes_gives_the_same_bits(tmp_path):
    def switching(model, batch, state):
        outputs = model(batch[0])
        return contrastive(outputs, None) if state.timer.batch >= "2ba" else outputs.square().mean()

    def trained(**arguments):
        return fitted(nn.Sequential(nn.Dropout(0.2), mlp()), loss=None, objective=switching, **arguments)

    assert COUNTED in trained(max_duration="2ba", run_dir=tmp_path).explain()
    resumed = trained(run_dir=tmp_path)
    assert WHOLE in resumed.explain()
    assert_same_bits(resumed.snapshot().weights, trained().snapshot().weights)
