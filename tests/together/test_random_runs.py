"""The quick profile of `scripts/random_runs.py`, and a plain test for each fault that the long one has found."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from stretto import Access, Checkpoints, Event, Loader, NonFiniteError, algorithms
from stretto.algorithms import AdversarialTraining, AugmentationSchedule, BatchSizeRamp, LabelSmoothing, LayerFreezing
from stretto.core.seeding import TrainingStream
from stretto.optim.buffers import BufferGuard
from tests.resume.workload import logged, stop_after
from tests.support import Do, assert_same_bits, batches, make_trainer, samples
from tests.together.building import mirror
from tests.together.configurations import ALGORITHMS, LANGUAGE, TRAIN_METRICS, draw
from tests.together.promises import Refused, check, without_generated_code


def test_every_built_in_algorithm_is_drawn():
    assert set(ALGORITHMS) == set(algorithms.__all__)
    assert set(ALGORITHMS) <= {name for seed in range(200) for name in draw(seed).names}


def test_each_kind_of_loss_model_data_and_metric_is_drawn():
    drawn = [draw(seed) for seed in range(200)]
    assert {each.task for each in drawn} >= set(LANGUAGE)
    assert {each.convention for each in drawn if each.grad_accum != 1} >= {"masked mean", "contrastive", "Dice", "DPO"}
    assert {each.weights for each in drawn} == {"float32", "bfloat16", "float16"}
    assert {each.combined[0] for each in drawn if each.combined} == {"longest", "shortest"}
    assert {name for each in drawn for name in each.train_metrics} == set(TRAIN_METRICS)


@pytest.mark.parametrize("seeds", [range(4), range(4, 8)], ids=str)
@pytest.mark.slow
def test_drawn_runs_keep_the_promises_and_few_are_refused(seeds):
    refused = []
    for configuration in map(draw, seeds):
        try:
            check(configuration)
        except Refused as refusal:
            refused.append(str(refusal))
        except Exception as error:
            error.add_note(f'Replay it: python scripts/random_runs.py --replay "{configuration!r}"')
            raise
    assert len(refused) <= 1


@pytest.mark.parametrize(
    "configuration",
    [
        pytest.param(replace(draw(2, processes=2), parallel="ddp", mesh=None), id="ddp"),
        pytest.param(replace(draw(4, processes=2), parallel="fsdp"), id="fsdp"),
        pytest.param(draw(0, compile="aot_eager"), id="compiled"),
    ],
)
def test_so_do_runs_on_two_processes_and_compiled_ones(configuration):
    check(configuration)


@pytest.mark.parametrize(
    ("owner", "method", "promise"),
    [
        (TrainingStream, "load_state_dict", "the_same_bits_after_resuming"),
        (BufferGuard, "keep_if", "batch_end"),
    ],
)
def test_a_broken_promise_is_noticed(monkeypatch, owner, method, promise):
    drawn = next(each for each in map(draw, range(100)) if each.task == "vectors")
    changes = {"quirks": ("batch norm", "dropout"), "bad_samples": (1,), "stops": ((1, "restart"),), "ignored": 0}
    monkeypatch.setattr(owner, method, lambda *arguments, **options: None)
    with pytest.raises(AssertionError) as caught:
        check(replace(drawn, algorithms=(), loader="Loader", workers=0, rollback=None, **changes))
    assert promise in [entry.name for entry in caught.traceback]


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_an_augmentation_stage_is_logged_once_however_the_run_is_resumed(tmp_path, stop):
    def fit(folder, *stops):
        make_trainer(
            train_dataloader=Loader(TensorDataset(*samples()), 8),
            algorithms=AugmentationSchedule({"2ba": mirror}),
            callbacks=stop_after(*stops),
            log_interval="1ba",
            run_dir=folder,
        ).fit()

    fit(tmp_path, stop), fit(tmp_path)
    assert [line.get("augmentation_stage") for line in logged(tmp_path)] == [0, None, 1, None]


def test_a_setting_that_has_come_back_to_the_scripts_value_is_resumed_at_that(tmp_path):
    def make():
        ramp = BatchSizeRamp(2, until="1ba", jumps=1)
        loader = Loader(TensorDataset(*samples()), 8)
        return make_trainer(train_dataloader=loader, algorithms=ramp, callbacks=stop_after(2), run_dir=tmp_path)

    make().fit()
    state = make().state
    assert (state.train_batch_size, state.steps_per_epoch) == (8, 5)


@pytest.mark.filterwarnings("ignore:Discarded step")
@pytest.mark.parametrize("every", ["1ba", "10ba"])
def test_what_was_not_finite_is_listed_in_the_models_order_whenever_the_run_was_saved(tmp_path, every):
    def spoil(state):
        state.model[{0: 2, 1: 0}[state.step]].bias.grad.fill_(torch.nan)

    spoiler = Do(Event.BEFORE_STEP, Access(reads={"parameters"}, writes={"gradients"}), spoil)
    trainer = make_trainer(
        algorithms=spoiler, max_duration="2ba", run_dir=tmp_path, checkpoints=Checkpoints(every=every)
    )
    with pytest.raises(NonFiniteError, match="Every step was discarded"):
        trainer.fit()
    assert logged(tmp_path)[-1]["discarded"] == {"steps": [1, 2], "non_finite": ["0.bias", "2.bias"]}


def test_a_microbatch_of_ignored_soft_targets_can_be_attacked():
    ((inputs, targets),) = batches(1)
    targets[4:] = -100
    trainers = [
        make_trainer(
            loss=nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0])),
            optimizers=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
            train_dataloader=[batch],
            algorithms=[AdversarialTraining(0.1), LabelSmoothing()],
            grad_accum=parts,
        )
        for batch, parts in (((inputs, targets), 2), ((inputs[:4], targets[:4]), 1))
    ]
    for trainer in trainers:
        trainer.fit()
    assert_same_bits(*(trainer.state.model for trainer in trainers))


def test_a_loss_of_the_whole_batch_takes_mixed_and_smoothed_targets_under_any_split():
    def loss(outputs, targets):
        return nn.functional.cross_entropy(outputs - outputs.mean(0), targets)

    def fitted(**options):
        sgd = lambda model: torch.optim.SGD(model.parameters(), lr=0.1)  # noqa: E731
        trainer = make_trainer(loss=loss, optimizers=sgd, algorithms=[algorithms.MixUp(1), LabelSmoothing()], **options)
        trainer.fit()
        return trainer.state.model.state_dict()

    torch.testing.assert_close(fitted(loss_over="batch", grad_accum=4), fitted())


def test_beside_an_objective_a_model_that_takes_no_labels_is_not_given_them():
    ((inputs, labels),) = batches(1)
    trainer = make_trainer(
        loss=None,
        objective=lambda model, batch, state: nn.functional.cross_entropy(model(batch["inputs"]), batch["labels"]),
        metrics={"mean": lambda outputs, targets: outputs.mean()},
    )
    results = trainer.evaluate([{"inputs": inputs, "labels": labels}])
    assert results["eval/mean"] == pytest.approx(trainer.state.model(inputs).mean().item())


def test_freezing_layer_after_layer_never_uses_up_the_recompilations():
    """Past torch's limit the step would be split, but not in a resumed run, which would round differently."""
    model = nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(3)))
    freezing = LayerFreezing(0.9, start="0ba", end="2ba")
    with without_generated_code(), torch._dynamo.config.patch(recompile_limit=1):
        trainer = make_trainer(model, algorithms=freezing, max_duration="3ba", compile=True)
        trainer.fit()
    assert [parameter.requires_grad for parameter in model.parameters()] == [False, False, True]
    assert "Compiled: forward, loss and backward" in trainer.explain()


class WithPrototypes(nn.Linear):
    def forward(self, inputs):
        return {"logits": super().forward(inputs), "prototypes": self.weight}


def test_an_output_with_no_row_for_each_sample_may_be_as_long_as_the_last_batch():
    inputs, targets = samples(11)
    trainer = make_trainer(
        WithPrototypes(6, 3),
        loss=lambda outputs, targets: nn.functional.cross_entropy(outputs["logits"], targets),
        metrics={"median": lambda outputs, targets: outputs["logits"].median()},
    )
    results = trainer.evaluate(Loader(TensorDataset(inputs, targets), 8))
    assert results["eval/median"] == pytest.approx(trainer.state.model(inputs)["logits"].median().item())
