import copy
import itertools
import random
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import Access, Algorithm, Chain, ConfigError, Event, NonFiniteError, Precision, Trainer
from stretto.algorithms import ChannelsLast, GradientClipping, LabelSmoothing
from stretto.tuning import fastest, find_fastest, timing
from stretto.tuning.speed_options import worth_trying
from tests.replay.stand_in import install
from tests.support import batches, mlp


class Costs(Algorithm):
    """Moves the test's clock by what `cost` says that a step takes with the options in force."""

    access = {Event.BATCH_START: Access()}
    now = 0.0

    def __init__(self, cost):
        self.cost = cost

    def apply(self, event, state, logger):
        options = {each.name for each in state.algorithms} | {state.precision.value}
        Costs.now += self.cost(options) + 7 * ("ChannelsLast" in options and not state.step)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(timing, "perf_counter", lambda: Costs.now)


def job(cost, **arguments):
    torch.manual_seed(0)
    return {
        "model": nn.Sequential(nn.Conv2d(2, 2, 3), nn.Flatten(), nn.Linear(8, 3)),
        "loss": F.cross_entropy,
        "optimizers": lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
        "train_dataloader": [(torch.randn(8, 2, 4, 4), torch.randint(3, (8,))) for _ in range(3)],
        "algorithms": [Costs(cost)],
        "device": "cpu",
    } | arguments


def search(given, *skip, rounds=6):
    return find_fastest(rounds=rounds, skip=["compile", *skip], **given)


def row(found, option):
    return next(" ".join(line.split()) for line in found.report.splitlines() if line.startswith(f"  {option}"))


def test_winners_are_combined_with_what_gains_only_beside_them_and_nothing_is_touched(capsys, tmp_path):
    def cost(options):
        return (0.3 if "bf16" in options else 0.5) if "ChannelsLast" in options else 1.2 if "bf16" in options else 1

    given = job(cost, run_dir=tmp_path / "run", max_duration="2ba", progress=False)
    weights, generator = copy.deepcopy(given["model"].state_dict()), torch.get_rng_state()
    found = search(given)
    assert found.ratio == pytest.approx(0.3)
    assert row(found, "ChannelsLast") == "ChannelsLast() 500.00 0.50 (0.50 to 0.50) 7.0 0.00% faster"
    assert row(found, "precision").endswith("slower") and row(found, "OneDNN").endswith("no clear gain")
    assert capsys.readouterr().out == found.report + "\n"
    assert '    precision="bf16",\n    algorithms=[..., ChannelsLast()],' in found.report
    assert "    precision: bf16\n" in found.report and found.report.endswith("      - {_target_: ChannelsLast}")

    torch.testing.assert_close(given["model"].state_dict(), weights, rtol=0, atol=0)
    assert given["model"][0].weight.is_contiguous() and torch.equal(torch.get_rng_state(), generator)
    assert len(given["algorithms"]) == 1 and not any(tmp_path.iterdir())
    state = Trainer(**given | found.arguments).state
    assert state.precision is Precision.BF16 and {each.name for each in state.algorithms} == {"Costs", "ChannelsLast"}


@pytest.mark.parametrize(("share", "recommended"), [(1, False), (0.4, True)])
def test_only_a_gain_beyond_the_noise_is_recommended_on_a_machine_that_keeps_speeding_up(share, recommended):
    noise, steps = random.Random(0), itertools.count()

    def cost(options):
        return (share if "bf16" in options else 1) * noise.uniform(1, 3) * 0.995 ** next(steps)

    found = search(job(cost), "ChannelsLast", "OneDNNLinear", rounds=15)
    assert found.arguments == ({"precision": "bf16"} if recommended else {})
    assert recommended or (found.ratio == 1 and "nothing to add" in found.report)


def test_equal_runs_are_seldom_told_apart_and_a_sure_but_tiny_gain_is_not_worth_a_line():
    class Noisy:
        def step_seconds(self, steps):
            return noise.lognormvariate(0, 0.5)

    noise = random.Random(0)
    assert sum(timing.compare(Noisy(), Noisy(), 15).is_faster for _ in range(2000)) <= 0.025 * 2000
    assert search(job(lambda options: 0.98 if "bf16" in options else 1), "ChannelsLast", "OneDNNLinear").arguments == {}


def test_the_range_is_the_sign_tests():
    assert [timing._range_of_median(range(1, count + 1)) for count in (6, 9, 15)] == [(1, 6), (2, 8), (4, 12)]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda loss: loss * 1.1, "refused: it moves the losses by 10."),
        (lambda loss: loss * torch.nan, "refused: it moves the losses to NaN"),
        (lambda loss: 1 / 0, "failed: ZeroDivisionError: division by zero"),
    ],
)
def test_a_fast_option_that_fails_or_changes_the_losses_is_shown_and_not_recommended(spoil, reason):
    def loss(outputs, targets):
        return (spoil if outputs.dtype is torch.bfloat16 else torch.clone)(F.cross_entropy(outputs, targets))

    given = job(lambda options: 0.2 if "bf16" in options else 1, loss=loss)
    given["optimizers"] = lambda model: torch.optim.SGD(model.parameters(), lr=1e-5)
    found = search(given, "ChannelsLast", "OneDNNLinear")
    assert reason in row(found, "precision") and found.arguments == {}


def test_other_dropout_masks_are_no_change_of_the_losses():
    given = job(lambda options: 0.5 if "ChannelsLast" in options else 1)
    given["model"].insert(1, nn.Dropout(0.8))  # Its masks follow the layout in memory.
    found = search(given, "bf16", "OneDNNLinear")
    assert float(row(found, "ChannelsLast").split()[-2].rstrip("%")) > 2 and found.ratio == pytest.approx(0.5)


def test_a_stream_that_cannot_be_copied_gives_each_trial_the_same_batches_and_is_put_back():
    class Stream:
        def __init__(self):
            self.lock, self.position, self.batches = threading.Lock(), 0, batches(200, 2)

        def __iter__(self):
            while True:
                self.position += 1
                yield self.batches[self.position]

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    found = search(job(lambda _: 1, model=mlp(), train_dataloader=(stream := Stream())), "bf16")
    assert "0.00%" in row(found, "OneDNNLinear") and stream.position == 0


def test_a_replayed_trial_gives_the_plain_losses(monkeypatch):
    install(monkeypatch, counts := Counter())
    monkeypatch.setattr(fastest, "worth_trying", lambda *_: ["replay"])
    found = search(job(lambda _: 1))
    assert row(found, "replay=True").endswith("0.00% no clear gain") and "warned" not in found.report
    assert counts["replays"] > 12


def test_the_options_suit_the_device_and_the_model_and_leave_out_what_the_job_has():
    def names(device, model, precision="fp32", algorithms=(), **given):
        state = SimpleNamespace(
            device=torch.device(device), model=model, precision=Precision(precision), algorithms=algorithms
        )
        return " ".join(worth_trying(state, given))

    convolution, language = nn.Conv2d(1, 1, 1), nn.ModuleDict({"lm_head": nn.Linear(1, 1)})
    assert names("cpu", language) == "compile bf16 OneDNNLinear"
    assert names("cuda", convolution) == "replay compile blocks tf32 bf16 ChannelsLast"
    assert names("cuda", language, "bf16", compile="blocks", replay=True) == "compile ChunkedLoss"
    assert names("cpu", convolution, "bf16", [ChannelsLast()], compile=True) == ""


def test_an_algorithm_that_the_job_has_is_not_tried_again():
    given = job(lambda _: 1)
    given["algorithms"] += [ChannelsLast(), Chain(LabelSmoothing(), GradientClipping(1.0))]
    assert "ChannelsLast" not in search(given, "bf16", "OneDNNLinear").report


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rounds": 5}, ConfigError, "at least 6 rounds"),
        ({"skip": "fp8"}, ConfigError, "no option 'fp8' to skip. They are: replay, compile"),
        ({"model": None}, ConfigError, "needs model"),
        ({"loss": lambda outputs, targets: outputs.mean() * torch.nan}, NonFiniteError, "No loss"),
    ],
)
@pytest.mark.filterwarnings("ignore:Discarded step")
def test_the_jobs_own_faults_are_raised(arguments, error, message):
    with pytest.raises(error, match=message):
        find_fastest(**job(lambda _: 1) | arguments)
