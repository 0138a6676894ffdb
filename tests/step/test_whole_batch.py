"""The whole-batch method against plain torch on the whole batch."""

import itertools
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from stretto import (
    Access,
    BatchSpec,
    ConfigError,
    ConflictError,
    DataError,
    Event,
    Loader,
    LossScaleOptions,
    Mean,
    NonFiniteError,
    Phase,
)
from stretto.algorithms import SAM, ActivationCheckpointing, LabelSmoothing, MixUp, SelectiveBackprop
from stretto.events import IN_MICROBATCH
from stretto.parallel import FSDP
from tests.gpu import GPU
from tests.objective.reference import assert_right_and_quiet, one_step, plain_step
from tests.processes import rank, run_on
from tests.step.test_compiled_step import graphs  # noqa: F401
from tests.support import Do, Watch, assert_same_bits, make_trainer, metrics_lines, mlp, samples


class RecordedDropout(nn.Dropout):
    """Keeps its latest mask outside the module, or applies those that it is given."""

    latest = given = None

    def forward(self, inputs):
        mask = super().forward(torch.ones_like(inputs)) if self.given is None else self.given
        RecordedDropout.latest = mask
        return inputs * mask


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.dropout = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8)), RecordedDropout(0.3)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, inputs):
        left, right = self.dropout(self.layers(inputs)).chunk(2, dim=1)
        return {"left": left.clone(), "right": right.clone(), "scale": self.scale.exp().sum(), "nothing": None}


def info_nce(outputs, groups):
    scores = outputs["scale"] * outputs["left"] @ outputs["right"].T
    clashes = (groups[:, None] == groups).fill_diagonal_(False)
    return F.cross_entropy(scores.masked_fill(clashes, -9), torch.arange(len(scores)))


def cached_step(size, parts, parallel):
    loader, masks = (
        Loader(TensorDataset(*samples(size)), size),
        Watch(Event.AFTER_FORWARD, lambda _: RecordedDropout.latest),
    )
    taken, said = one_step(
        Towers(), loader, loss=info_nce, loss_over="batch", grad_accum=parts, parallel=parallel, callbacks=masks
    )
    return taken, said, torch.cat([torch.empty(0, 8), *masks.seen])


@pytest.mark.parametrize(
    ("processes", "size", "parts", "parallel"),
    [
        (1, 7, 1, "auto"),
        (1, 7, 3, "auto"),
        (2, 7, 1, "ddp"),
        (3, 7, 3, "ddp"),
        (3, 2, 2, "ddp"),
        (2, 7, 4, "fsdp"),
        (3, 2, 1, "fsdp"),
    ],
)
def test_info_nce_with_dropout_has_the_unsplit_gradient(processes, size, parts, parallel):
    arguments = size, parts, parallel
    results = [cached_step(*arguments)] if processes == 1 else run_on(processes, cached_step, *arguments)
    model, (inputs, groups) = Towers(), samples(size)
    shares = [size // processes + (index < size % processes) for index in range(processes)]
    model.dropout.given = torch.cat([masks[:share] for (_, _, masks), share in zip(results, shares, strict=True)])
    assert model.dropout.given.unique().numel() == 2
    for taken, said, _ in results:
        torch.testing.assert_close(taken, plain_step(model, lambda model: info_nce(model(inputs), groups)))
        assert said == []


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, outputs, targets):
        scores = self.scale * outputs @ outputs.T
        hits = Mean.over(scores.argmax(1) == torch.arange(len(scores)), weight=0)
        return {"rank": F.cross_entropy(scores, torch.arange(len(scores))), "hits": hits}


def with_a_loss_module(run_dir):
    model, loss, data = mlp(), Tempered(), Loader(TensorDataset(*samples(9)), 9)
    optimizer = torch.optim.SGD([*model.parameters(), loss.scale], lr=1)
    trainer = make_trainer(
        model, loss=loss, loss_over="batch", optimizers=optimizer, train_dataloader=data, grad_accum=2, run_dir=run_dir
    )
    before = trainer.evaluate(data)
    trainer.fit()
    return before, loss.scale.item()


def test_the_losss_own_weights_the_log_and_evaluation_count_the_whole_batch_once(tmp_path):
    parts = (loss := Tempered())(mlp()(samples(9)[0]), None)
    parts["rank"].backward()
    ranking, hits = parts["rank"].item(), parts["hits"].item()
    for before, scale in run_on(2, with_a_loss_module, tmp_path):
        assert before == pytest.approx({"eval/loss": ranking, "eval/loss/rank": ranking, "eval/hits": hits})
        assert scale == pytest.approx(2 - loss.scale.grad.item())
    line = metrics_lines(tmp_path)[0]
    assert (line["train/loss"], line["train/hits"]) == pytest.approx((ranking, hits))


def spread(outputs, targets):
    return F.cross_entropy(outputs, targets) - outputs.float().std(0).mean()


def test_buffers_change_once_and_callbacks_see_one_pass():
    seen = Watch(Event.AFTER_LOSS, lambda state: state.loss.item())
    cached, plain = (
        one_step(mlp(batch_norm=True), samples(8), grad_accum=2, **more)[0]
        for more in ({"loss_over": "batch", "callbacks": seen}, {})
    )
    torch.testing.assert_close(cached, plain)
    assert cached["1.num_batches_tracked"] == 2 and len(seen.seen) == 2 and seen.seen[0] == seen.seen[1]


def test_a_part_called_loss_that_is_no_total_is_refused():
    def loss(outputs, targets):
        return {"loss": F.cross_entropy(outputs, targets), "spread": -outputs.std(0).mean()}

    with pytest.raises(ConfigError, match='called "loss" beside'):
        one_step(mlp(), samples(8), loss=loss, loss_over="batch", grad_accum=2)


def test_a_batch_without_targets_gives_the_loss_none():
    model, inputs, loss = mlp(), samples(8)[0], lambda outputs, targets: outputs.std() if targets is None else None
    assert_right_and_quiet(model, [inputs], lambda m: m(inputs).std(), loss=loss, loss_over="batch", grad_accum=2)


def test_sample_losses_are_refused_where_the_user_says_that_there_are_none():
    def fit(**arguments):
        make_trainer(loss=spread, loss_over="batch", grad_accum=2, **arguments).fit()

    with pytest.raises(ConflictError, match="SelectiveBackprop ranks samples"):
        fit(algorithms=SelectiveBackprop())
    with pytest.raises(ConflictError, match="no sample has a loss of its own"):
        fit(callbacks=Watch(Event.BATCH_END, lambda state: state.compute_sample_losses(state.batch)))


def test_a_model_whose_outputs_are_no_rows_or_never_repeat_has_only_its_layers_split():
    inputs, calls = samples(8)[0], itertools.count()

    def loss(outputs, _):
        return (outputs - outputs.mean()).square().mul(torch.arange(len(outputs))[:, None]).mean()

    for change in (lambda outputs: outputs.repeat(2, 1), lambda outputs: outputs + next(calls) % 7):
        (model := mlp()).register_forward_hook(lambda module, _, outputs, change=change: change(outputs))
        assert_right_and_quiet(
            model, [inputs], lambda m: loss(m(inputs), None), loss=loss, loss_over="batch", grad_accum=2
        )


class Method(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, batch):
        return self.body(batch["inputs"])

    def loss(self, outputs, batch):
        return spread(outputs, batch["labels"])


class InForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, inputs, labels):
        return {"loss": spread(self.body(inputs), labels)}


def as_objective(model, batch, state):
    return model(**batch)["loss"]


def records(size):
    return [{"inputs": inputs, "labels": label} for inputs, label in zip(*samples(size), strict=True)]


def every_form(size, parts, parallel, loss_over):
    options = {"loss": None, "loss_over": loss_over, "grad_accum": parts, "parallel": parallel}
    forms = [(Method(), {}), (InForward(), {}), (InForward(), {"objective": as_objective})]
    forms.append(
        (nn.ModuleDict({"body": mlp()}), {"objective": lambda m, b, _: spread(m.body(b["inputs"]), b["labels"])})
    )
    forms.append((nn.Sequential(OrderedDict(body=mlp())), {"loss": spread}))
    return [one_step(model, Loader(records(size), size), **options | form) for model, form in forms]


def on(processes, function, *arguments):
    return [function(*arguments)] if processes == 1 else run_on(processes, function, *arguments)


@pytest.mark.parametrize(
    ("processes", "size", "parts", "parallel", "loss_over"),
    [
        (1, 9, 4, "auto", "batch"),
        (3, 2, 2, "ddp", "batch"),
        (2, 9, 2, "ddp", "auto"),
        (2, 7, 4, "fsdp", "batch"),
        (2, 9, 2, "fsdp", "auto"),
    ],
)
def test_every_form_of_loss_has_the_unsplit_gradient(processes, size, parts, parallel, loss_over):
    inputs, labels = samples(size)
    expected = plain_step(InForward(), lambda model: model(inputs, labels)["loss"])
    for results in on(processes, every_form, size, parts, parallel, loss_over):
        for taken, said in results:
            torch.testing.assert_close(taken, expected)
            assert said == []


def test_each_phase_takes_its_own_loss_of_the_whole_batch():
    model, (inputs, labels) = nn.ModuleDict({"first": mlp(0), "second": mlp(1)}), samples(8)

    def phase(name):
        def objective(model, batch, state):
            return spread(model.first(batch[0]) * model.second(batch[0]), batch[1])

        return Phase(name, objective, lambda model: torch.optim.SGD(model[name].parameters(), lr=1))

    options = {"loss": None, "optimizers": None, "phases": [phase("first"), phase("second")]}
    split, _ = one_step(model, (inputs, labels), loss_over="batch", grad_accum=3, **options)
    for name in model:
        model.zero_grad()
        spread(model.first(inputs) * model.second(inputs), labels).backward()
        torch.optim.SGD(model[name].parameters(), lr=1).step()
    torch.testing.assert_close(split, model.state_dict())


def pairs():
    generator = torch.Generator().manual_seed(0)
    return [tuple(torch.randn(length + extra, 6, generator=generator) for extra in (0, 1)) for length in range(1, 8)]


def chosen_then_rejected(samples):
    """Pads to the longest, and gives one margin for each pair, so that the fields differ in their rows."""
    rows = pad_sequence([chosen for chosen, _ in samples] + [rejected for _, rejected in samples], batch_first=True)
    return rows, torch.tensor([len(chosen) / 10 for chosen, _ in samples])


def preference(outputs, margins):
    chosen, rejected = outputs.tanh().mean((1, 2)).chunk(2)  # The padding counts, so its length does too.
    return -F.logsigmoid(chosen - rejected - margins).mean()


def preference_steps(parallel):
    options = {"loss": preference, "loss_over": "batch", "grad_accum": 2, "parallel": parallel}
    loader = Loader(pairs(), 7, collate_fn=chosen_then_rejected)
    return [one_step(mlp(), loader, **options, batch_spec=BatchSpec(split=split))[0] for split in (None, "samples")]


@pytest.mark.parametrize(("processes", "parallel"), [(1, "auto"), (3, "ddp")])
def test_the_whole_batch_is_what_one_process_would_have_collated(processes, parallel):
    rows, margins = chosen_then_rejected(pairs())
    expected = plain_step(mlp(), lambda model: preference(model(rows), margins))
    torch.testing.assert_close(on(processes, preference_steps, parallel), [[expected] * 2] * processes)


def grouped(model, batch, state):
    scores = model(batch).tanh().sum(1).view(-1, 2)
    return scores.log_softmax(1)[:, 0].mean().square()


def halved(model, batch, state):
    return preference(model(batch)[:, None], 0).square()


def ready_made():
    def step(objective, batch):
        try:
            return one_step(mlp(), [batch], loss=None, objective=objective, loss_over="auto")[0]
        except DataError as error:
            return str(error)

    own = samples(8, rank())[0]
    return step(grouped, own), step(halved, own), step(grouped, own[:, None].expand(8, 2 + 2 * rank(), 6))


def test_ready_made_shares_are_laid_end_to_end_only_where_that_is_exact():
    whole = torch.cat([samples(8, seed)[0] for seed in range(2)])
    for taken, unordered, padded in run_on(2, ready_made):
        torch.testing.assert_close(taken, plain_step(mlp(), lambda model: grouped(model, whole, None)))
        assert "depends on the order of the rows" in unordered and "can't be joined" in padded
        assert all(remedy in message for message in (unordered, padded) for remedy in ("Mean", '"microbatch"'))


class Centred(nn.Module):
    """It changes a buffer, and draws noise."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, outputs, targets):
        Centred.noise = torch.randn_like(outputs)
        self.centre = 0.9 * self.centre + 0.1 * outputs.detach().mean(0)
        return spread(outputs * Centred.noise - self.centre, targets)


def centred_steps():
    results = []
    for algorithms in ([], [Do(Event.AFTER_LOSS, Access(writes={"loss"}))]):
        loss, loader = Centred(), Loader(TensorDataset(*samples(9)), 9)
        taken, _ = one_step(mlp(), loader, loss=loss, loss_over="batch", grad_accum=2, algorithms=algorithms)
        results.append((taken, loss.centre, Centred.noise))
    return results


def test_a_loss_changes_its_state_once_and_draws_alike_on_every_process():
    inputs, targets = samples(9)
    centre = 0.1 * mlp()(inputs).detach().mean(0)
    first, second = run_on(2, centred_steps)
    assert_same_bits(first, second)
    for taken, found, noise in first:
        torch.testing.assert_close(found, centre)
        expected = plain_step(mlp(), lambda model, noise=noise: spread(model(inputs) * noise - centre, targets))
        torch.testing.assert_close(taken, expected)


def test_an_algorithm_that_writes_the_loss_sees_the_whole_batch_once():
    def penalise(state):
        state.loss = state.loss.square() + (state.outputs.T @ state.inputs).square().mean()

    def by_hand(model):
        return spread(model(inputs), targets).square() + (model(inputs).T @ inputs).square().mean()

    inputs, targets = samples(8)
    algorithm = Do(Event.AFTER_LOSS, Access(reads={"outputs", "inputs"}, writes={"loss"}), penalise)
    assert_right_and_quiet(
        mlp(), (inputs, targets), by_hand, loss=spread, loss_over="batch", grad_accum=3, algorithms=algorithm
    )


@pytest.mark.parametrize(("form", "rows"), [("loss", [3, 3, 2]), ("objective", [8])])
def test_events_fire_for_each_microbatch_only_where_outputs_are_gathered(form, rows):
    watches = [Watch(event, lambda state: len(state.inputs)) for event in IN_MICROBATCH]
    given = {"loss": spread} if form == "loss" else {"loss": None, "objective": lambda m, b, _: spread(m(b[0]), b[1])}
    one_step(mlp(), samples(8), loss_over="batch", grad_accum=3, callbacks=watches, **given)
    assert [watch.seen for watch in watches] == [rows] * len(watches)


def mixed_steps():
    results = []
    for given in ({"loss": root}, {"loss": None, "objective": lambda m, b, _: root(m(b[0]), b[1])}):
        seen = Watch(Event.BEFORE_FORWARD, lambda state: (state.inputs, state.targets.probabilities(3)))
        options = {"algorithms": [MixUp(alpha=1), LabelSmoothing(0.1)], "callbacks": seen, "grad_accum": 2}
        taken, _ = one_step(mlp(), Loader(TensorDataset(*samples(9)), 9), loss_over="batch", **options, **given)
        results.append((taken, seen.seen))
    return results


def root(outputs, targets):
    return F.cross_entropy(outputs, targets).sqrt()


def test_each_process_may_mix_its_samples_by_a_weight_of_its_own():
    for (taken, first), (_, second) in zip(*run_on(2, mixed_steps), strict=True):
        inputs, probabilities = map(torch.cat, zip(*first, *second, strict=True))
        expected = plain_step(mlp(), lambda model, x=inputs, y=probabilities: root(model(x), y))
        torch.testing.assert_close(taken, expected)


def objective_of(model, batch, state):
    return spread(model(batch[0]), batch[1])


both_ways = pytest.mark.parametrize(
    "given", [{"loss": spread}, {"loss": None, "objective": objective_of}], ids=["loss", "objective"]
)


@both_ways
@pytest.mark.parametrize(
    ("arguments", "tolerance"),
    [
        ({"algorithms": SAM()}, 1e-6),
        ({"algorithms": ActivationCheckpointing(nn.Linear)}, 1e-6),
        ({"optimizers": lambda model: torch.optim.LBFGS(model.parameters(), max_iter=3)}, 1e-4),
        ({"precision": "fp16", "scaler": LossScaleOptions(1024)}, 3e-3),
        ({"compile": True}, 1e-6),
    ],
    ids=["SAM", "checkpointing", "L-BFGS", "fp16", "compiled"],
)
def test_it_works_with_the_other_options(graphs, given, arguments, tolerance):  # noqa: F811
    split, whole = (
        one_step(mlp(), samples(8), loss_over="batch", grad_accum=parts, **given, **arguments)[0] for parts in (3, 1)
    )
    torch.testing.assert_close(split, whole, rtol=0, atol=tolerance)


class Cramped(nn.Linear):
    def forward(self, inputs):
        if len(inputs) > 5:
            raise torch.OutOfMemoryError("out of memory")
        return super().forward(inputs)


@both_ways
def test_running_out_of_memory_splits_the_layers_further(given):
    (inputs, targets), model, plain = samples(16), Cramped(6, 3), nn.Linear(6, 3)
    plain.load_state_dict(model.state_dict())
    taken, _ = one_step(model, (inputs, targets), loss_over="batch", grad_accum="auto", **given)
    torch.testing.assert_close(taken, plain_step(plain, lambda model: spread(model(inputs), targets)))


@both_ways
def test_a_batch_that_is_not_finite_leaves_no_trace(given):
    (inputs, targets), model = samples(8), mlp(batch_norm=True)
    inputs[6] = torch.nan
    with (
        pytest.warns(RuntimeWarning, match="Discarded"),
        pytest.raises(NonFiniteError, match="Every step was discarded"),
    ):
        make_trainer(model, train_dataloader=[(inputs, targets)], loss_over="batch", grad_accum=2, **given).fit()
    assert_same_bits(model, mlp(batch_norm=True))


class LateTie(nn.Module):
    """Its rows are independent only until the gate leaves zero, so each search finds other layers."""

    def __init__(self):
        super().__init__()
        self.first, self.gate, self.second = mlp(dropout=0.3), nn.Parameter(torch.zeros(())), nn.Dropout(0.2)

    def forward(self, inputs):
        hidden = self.second(self.first(inputs))
        return hidden + self.gate.relu().add(self.gate).mul(hidden.mean(0))


@pytest.mark.parametrize("make", [LateTie, lambda: mlp(dropout=0.3)], ids=["late tie", "plain"])
@both_ways
def test_it_resumes_to_the_same_bits(tmp_path, make, given):
    def run(run_dir, *ends):
        for end in ends:
            trainer = make_trainer(make(), loss_over="batch", grad_accum=2, max_duration=end, run_dir=run_dir, **given)
            trainer.fit()
        return trainer.state.model

    assert_same_bits(run(tmp_path, "1ba", "3ba", "6ba"), run(None, "6ba"))


@pytest.mark.parametrize(
    ("given", "said"),
    [({"loss": spread}, "the forward pass and its backward"), ({"loss": None, "objective": objective_of}, "nothing")],
)
def test_explain_says_what_is_compiled(graphs, given, said):  # noqa: F811
    trainer = make_trainer(loss_over="batch", grad_accum=2, compile=True, max_duration="1ba", **given)
    trainer.fit()
    assert f"Compiled: {said}" in trainer.explain()


def peeking_step():
    def peek(state):
        return state.model(torch.ones(4, 6)).detach() if state.rank == 0 else None

    loader, watches = Loader(TensorDataset(*samples(9)), 9), [Watch(event, peek) for event in IN_MICROBATCH]
    options = {"loss": None, "objective": objective_of, "loss_over": "batch", "callbacks": watches}
    return one_step(mlp(), loader, **options)[0], [seen for watch in watches for seen in watch.seen]


def test_a_callback_may_call_the_model_on_one_process_alone():
    (taken, seen), _ = run_on(2, peeking_step, timeout=30)
    torch.testing.assert_close(taken, plain_step(mlp(), lambda model: objective_of(model, samples(9), None)))
    torch.testing.assert_close(seen, [mlp()(torch.ones(4, 6)).detach()] * len(IN_MICROBATCH))


def rows_at_forward(parallel):
    watch, model = Watch(Event.AFTER_FORWARD, lambda state: len(state.outputs)), nn.Sequential(mlp(), nn.Linear(3, 3))
    one_step(
        model, Loader(TensorDataset(*samples(12)), 12), loss=spread, grad_accum=2, parallel=parallel, callbacks=watch
    )
    return watch.seen


@pytest.mark.parametrize("parallel", ["ddp", FSDP(blocks=nn.Linear)], ids=["ddp", "fsdp"])
def test_with_no_option_only_the_outputs_of_a_row_wise_model_are_gathered(parallel):
    assert run_on(2, rows_at_forward, parallel) == [[3, 3]] * 2


@pytest.mark.cuda
@both_ways
@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.filterwarnings("ignore:.*eager")
def test_on_a_gpu_it_gives_the_unsplit_weights(given, replay):
    def fitted(**options):
        optimizers = lambda model: torch.optim.SGD(model.parameters(), lr=0.1)  # noqa: E731
        trainer = make_trainer(device=GPU, optimizers=optimizers, max_duration="18ba", **given, **options)
        trainer.fit()
        return trainer

    split = fitted(grad_accum=2, replay=replay)
    torch.testing.assert_close(split.snapshot().weights, fitted().snapshot().weights, rtol=1e-3, atol=1e-4)
    assert ("eager, because the loss is taken over the whole batch" in split.explain()) == replay


def test_a_split_that_moves_rows_leaves_the_loss_their_first_order():
    def in_pairs(batch, parts):
        halves = [torch.stack(tensor.chunk(2)).chunk(parts, dim=1) for tensor in batch]
        return [[part.flatten(0, 1) for part in parts] for parts in zip(*halves, strict=True)]

    def preference(outputs, _):
        chosen, rejected = outputs.chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    batch, spec = list(samples(8)), BatchSpec(split=in_pairs)
    whole = lambda model: preference(model(batch[0]), None)  # noqa: E731
    assert_right_and_quiet(mlp(), [batch], whole, loss=preference, loss_over="batch", batch_spec=spec, grad_accum=2)


class Leaking(nn.Module):
    """Hands out its hidden features through a class attribute."""

    hidden = None

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, inputs):
        Leaking.hidden = self.body(inputs).tanh()
        return self.head(Leaking.hidden)


def with_distant_rows(model, batch, state=None):
    """NaN on up to eight rows, as a loss over pairs is where it finds none."""
    outputs = model(batch[0])
    return (outputs[8:] * outputs[:-8]).mean() + (Leaking.hidden @ Leaking.hidden.T).square().mean()


@pytest.mark.parametrize("spoilt_steps", [0, 2])
def test_layers_are_not_chosen_by_comparing_one_nan_with_another(spoilt_steps):
    sound = samples(12)
    batches = [(sound[0].index_fill(0, torch.tensor(5), torch.nan), sound[1])] * spoilt_steps + [sound]
    arguments = {"objective": with_distant_rows, "loss": None, "loss_over": "batch", "grad_accum": 3}
    taken, _ = one_step(Leaking(), batches, max_duration="1ep", **arguments)
    torch.testing.assert_close(taken, plain_step(Leaking(), lambda model: with_distant_rows(model, sound)))
