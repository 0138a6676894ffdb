import statistics
import warnings

import pytest
import torch
from torch import nn

from stretto import Access, ConfigError, Event, LossScaleOptions, Phase, StateAccessError
from stretto.algorithms import GradientClipping, SkipSpikes
from tests.processes import rank, run_on
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp

pytestmark = pytest.mark.filterwarnings("error")


def discarding(when, reason="planted", name="Do"):
    return Do(Event.BEFORE_STEP, Access(writes={"step"}), lambda state: state.discard_step(when(state), reason), name)


def reasons_in(run_dir):
    found = {}
    for line in metrics_lines(run_dir):
        for reason, steps in line.get("discarded", {}).get("reasons", {}).items():
            found.setdefault(reason, []).extend(steps)
    return found


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RAdam, torch.optim.LBFGS])
def test_a_discarded_step_is_as_if_its_batch_had_not_come(kind, tmp_path):
    data, options = batches(5), {"optimizers": lambda model: kind(model.parameters(), lr=0.01)}
    algorithms = [
        discarding(lambda state: state.step == 1),
        discarding(lambda state: torch.tensor(state.step == 3), "late", "B"),
    ]
    applied = Watch(Event.BATCH_END, lambda state: bool(state.step_applied))
    model, without = mlp(batch_norm=True), mlp(batch_norm=True)
    make_trainer(
        model, train_dataloader=data, algorithms=algorithms, callbacks=applied, run_dir=tmp_path, **options
    ).fit()
    make_trainer(without, train_dataloader=data[::2], **options).fit()
    assert_same_bits(model, without)
    assert applied.seen == [True, False, True, False, True]
    assert metrics_lines(tmp_path)[-1]["discarded"] == {
        "steps": [2, 4],
        "non_finite": [],
        "reasons": {"planted": [2], "late": [4]},
    }


def test_the_loss_scale_neither_falls_nor_grows_and_no_error_comes():
    scales = Watch(Event.BATCH_END, lambda state: (float(state.scaler.factor), state.scaler.scale))
    make_trainer(
        train_dataloader=batches(64),
        precision="fp16",
        scaler=LossScaleOptions(initial=4, growth_interval=2),
        algorithms=discarding(lambda state: 1 <= state.step < 61),
        callbacks=scales,
    ).fit()
    assert scales.seen == [(4, 4)] * 61 + [(8, 8)] * 2 + [(16, 16)]


@pytest.mark.parametrize(
    ("algorithm", "error", "words"),
    [
        (Do(Event.BEFORE_STEP, Access(), lambda state: state.discard_step(True, "x")), StateAccessError, '"step"'),
        (discarding(lambda state: torch.ones(())), ConfigError, "one boolean"),
        (discarding(lambda state: True, ""), ConfigError, "a reason"),
    ],
)
def test_misuse_is_named(algorithm, error, words):
    with pytest.raises(error, match=words):
        make_trainer(algorithms=algorithm).fit()


def on_the_second_only(folder, parallel):
    warnings.simplefilter("error", RuntimeWarning)
    only = Do(
        Event.BEFORE_STEP,
        Access(writes={"step"}),
        lambda state: rank() == 1 and state.discard_step(state.step == 1, "mine"),
    )
    applied = Watch(Event.BATCH_END, lambda state: bool(state.step_applied))
    own = {"train_dataloader": batches(seed=rank()), "run_dir": folder, "parallel": parallel}
    make_trainer(algorithms=[only, SkipSpikes()], callbacks=applied, **own).fit()
    return applied.seen


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_one_process_discards_for_all(parallel, tmp_path):
    assert run_on(2, on_the_second_only, tmp_path, parallel) == [[True, False, True, True]] * 2
    assert reasons_in(tmp_path) == {"mine": [2]}


def scripted(losses, norms, **options):
    """A run whose loss and gradient norm in each step are those given."""

    def objective(model, batch, state):
        return batch[0].sum() + batch[1].sum() * (model.weight - model.weight.detach()).sum()

    data = [(torch.tensor([loss]), torch.tensor([norm])) for loss, norm in zip(losses, norms, strict=True)]
    return make_trainer(nn.Linear(1, 1, bias=False), loss=None, objective=objective, train_dataloader=data, **options)


def noisy(count, seed):
    return (1 + 0.1 * torch.rand(count, generator=torch.Generator().manual_seed(seed))).tolist()


def test_spikes_are_those_of_the_plain_rule_through_clipping_and_a_resume(tmp_path):
    losses, norms = noisy(60, 0), noisy(60, 1)
    losses[3], losses[30], losses[31], losses[45], norms[40], norms[50] = 1.3, 1e6, 1.4, 0.1, 1.5, 1.15
    expected = {"loss spike": [], "gradient spike": []}
    kept = []
    for step, pair in enumerate(zip(losses, norms, strict=True), start=1):
        columns = zip(expected, pair, zip(*kept[-16:], strict=True), strict=True) if len(kept) >= 8 else ()
        found = [why for why, now, past in columns if now > statistics.mean(past) + 6 * statistics.pstdev(past)]
        for why in found:
            expected[why].append(step)
        kept += [pair] * (not found)
    stop = Watch(Event.BATCH_END, lambda state: state.step == 31 and state.request_stop())
    for _ in range(2):
        algorithms = [SkipSpikes(window=16), GradientClipping(0.5)]
        scripted(losses, norms, algorithms=algorithms, callbacks=stop, run_dir=tmp_path).fit()
    assert reasons_in(tmp_path) == expected == {"loss spike": [31, 32], "gradient spike": [41]}


def test_a_lasting_change_of_level_costs_half_a_window_and_a_nan_spoils_nothing(tmp_path):
    losses, norms = noisy(20, 0) + [each + 5 for each in noisy(40, 2)], noisy(60, 1)
    norms[45], losses[50] = float("nan"), 9
    with pytest.warns(RuntimeWarning, match="Discarded step 46 for non-finite"):
        scripted(losses, norms, algorithms=SkipSpikes(window=16), run_dir=tmp_path).fit()
    assert reasons_in(tmp_path) == {"loss spike": [*range(21, 29), 51]}


def test_each_phase_has_its_own_window():
    def phase(name, column):
        def objective(model, batch, state):
            return batch[column].sum() + (model[name].weight - model[name].weight.detach()).sum()

        return Phase(name, objective, lambda model: torch.optim.SGD(model[name].parameters(), lr=1))

    small, large = noisy(12, 0), [each * 100 for each in noisy(12, 1)]
    small[10] = 50
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in "ab"})
    applied = Watch(Event.AFTER_STEP, lambda state: (state.step, state.phase, bool(state.step_applied)))
    data = [(torch.tensor([a]), torch.tensor([b])) for a, b in zip(small, large, strict=True)]
    options = {"loss": None, "optimizers": None, "algorithms": SkipSpikes(window=16), "callbacks": applied}
    make_trainer(model, phases=[phase("a", 0), phase("b", 1)], train_dataloader=data, **options).fit()
    assert [each for each in applied.seen if not each[2]] == [(10, "a", False)]
