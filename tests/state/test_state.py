import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from stretto import (
    Access,
    Callback,
    ComposableScheduler,
    ConfigError,
    Event,
    Loader,
    LossScaler,
    Precision,
    StateAccessError,
    Time,
)
from stretto.schedules import Cosine
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, mlp, samples, weights


def loader(count=20, size=8, **arguments):
    return Loader(TensorDataset(*samples(count)), size, **arguments)


def seen(event, read, **arguments):
    watch = Watch(event, read)
    make_trainer(callbacks=[watch], **arguments).fit()
    return watch.seen


def test_the_state_holds_what_the_trainer_was_given():
    model, train, test, callback = mlp(), loader(transform=tuple), loader(size=5), Callback()
    optimizer, algorithm = torch.optim.SGD(model.parameters()), Do(Event.FIT_START, Access())
    data = {"train_dataloader": train, "eval_dataloader": test}
    plugins = {"algorithms": [algorithm], "callbacks": [callback]}
    state = make_trainer(model, optimizers=optimizer, schedulers=Cosine(), grad_accum=2, **data, **plugins).state
    assert state.model is model and state.train_dataloader is train and state.eval_dataloader is test
    assert (state.optimizers, state.algorithms, state.callbacks) == ((optimizer,), (algorithm,), (callback,))
    assert (state.train_batch_size, state.eval_batch_size, state.grad_accum, state.steps_per_epoch) == (8, 5, 2, 3)
    assert (state.max_duration, state.max_epochs, state.precision) == (Time(1, "ep"), 1, Precision.FP32)
    assert (state.rank, state.world_size, state.augmentation, dict(state.eval_metrics)) == (0, 1, tuple, {})
    assert [type(each) for each in state.schedulers] == [ComposableScheduler]
    assert isinstance(state.scaler, LossScaler) and state.scaler.scale == 1


def test_time_counts_what_is_complete():
    def read(state):
        assert state.timer.get_timestamp() == state.timestamp
        return state.epoch, state.step, state.batch_idx, int(state.timestamp.sample), float(state.elapsed)

    expected = [(0, 0, 0, 0, 0), (0, 1, 1, 8, 0.25), (1, 2, 0, 12, 0.5), (1, 3, 1, 20, 0.75)]
    assert seen(Event.AFTER_STEP, read, train_dataloader=loader(12), max_duration="2ep") == expected
    assert seen(Event.BATCH_END, lambda state: state.step) == [1, 2, 3, 4]
    assert seen(Event.BATCH_END, lambda state: state.steps_per_epoch, train_dataloader=iter(batches(2)))[0] is None


def test_max_epochs_and_max_duration_are_one_setting():
    state = make_trainer(max_duration="5ba").state
    assert state.max_epochs is None
    state.max_epochs = 3
    assert state.max_duration == Time(3, "ep")
    with pytest.raises(ConfigError, match="7ba"):
        state.max_duration = 7


@pytest.mark.parametrize(
    "name",
    [
        *["timer", "timestamp", "elapsed", "epoch", "step", "batch_idx", "steps_per_epoch", "last_batch_size"],
        *["optimizers", "schedulers", "scaler", "train_dataloader", "eval_dataloader", "algorithms", "callbacks"],
        *["eval_metrics", "rank", "world_size", "step_applied", "my_own_value"],
    ],
)
def test_what_has_no_access_key_cannot_be_assigned(name):
    with pytest.raises(StateAccessError, match=name):
        setattr(make_trainer().state, name, 1)


def test_the_batch_is_the_microbatch_only_from_forward_to_backward():
    def read(state):
        return len(state.inputs), len(state.targets), state.last_batch_size

    arguments = {"train_dataloader": batches(1, size=7), "grad_accum": 2}
    assert seen(Event.AFTER_DATALOADER, read, **arguments) == seen(Event.BATCH_END, read, **arguments) == [(7, 7, 7)]
    assert seen(Event.AFTER_BACKWARD, read, **arguments) == [(4, 4, 7), (3, 3, 7)]


def test_the_loss_is_the_microbatchs_and_then_the_whole_batchs():
    inputs, targets = samples(7)
    outputs, arguments = mlp()(inputs), {"train_dataloader": [(inputs, targets)], "grad_accum": 2}
    each = F.cross_entropy(outputs, targets, reduction="none")
    torch.testing.assert_close(torch.cat(seen(Event.AFTER_FORWARD, lambda s: s.outputs, **arguments)), outputs)
    torch.testing.assert_close(
        seen(Event.AFTER_LOSS, lambda s: s.loss, **arguments), [each[:4].mean(), each[4:].mean()]
    )
    torch.testing.assert_close(seen(Event.BATCH_END, lambda s: s.loss, **arguments), [each.mean()])


@pytest.mark.parametrize(("right", "wrong"), [("batch_pair", "batch_dict"), ("batch_dict", "batch_pair")])
def test_asking_for_the_wrong_kind_of_batch_is_a_type_error(right, wrong):
    def read(state):
        with pytest.raises(TypeError, match="state.batch"):
            getattr(state, wrong)
        return getattr(state, right) is state.batch

    x, y = samples(4)
    assert seen(
        Event.AFTER_DATALOADER, read, train_dataloader=[(x, y) if right == "batch_pair" else {"x": x, "y": y}]
    ) == [True]


def test_an_algorithms_batch_is_trained_on_and_the_loaded_one_is_counted_and_kept():
    def halve(state):
        state.inputs, state.targets = state.inputs.neg_()[:4], state.targets[:4]

    data, model, reference = batches(), mlp(), mlp()
    algorithm = Do(Event.AFTER_DATALOADER, Access(writes={"inputs", "targets"}), halve)
    trainer = make_trainer(model, train_dataloader=data, algorithms=[algorithm], grad_accum=2)
    assert trainer.fit().sample == 32 and trainer.state.last_batch_size == 8
    make_trainer(reference, train_dataloader=[(-x[:4], y[:4]) for x, y in batches()], grad_accum=2).fit()
    assert_same_bits(model, reference)
    assert_same_bits(data, batches())


def test_a_new_batch_size_or_augmentation_holds_from_the_next_batch():
    def change(state):
        state.train_batch_size, state.augmentation = 5, lambda sample: (sample[0] * 0, sample[1])

    algorithm = Do(Event.BATCH_END, Access(writes={"train_batch_size", "augmentation"}), change)
    arguments = {"train_dataloader": loader(), "algorithms": [algorithm]}
    found = seen(Event.AFTER_DATALOADER, lambda state: (len(state.inputs), bool(state.inputs.any())), **arguments)
    assert found == [(8, True), (5, False), (5, False), (2, False)]


def test_settings_can_be_changed_between_fits():
    forward = Watch(Event.AFTER_FORWARD, lambda state: (len(state.outputs), state.outputs.dtype))
    scored = Watch(Event.EVAL_BATCH_END, lambda state: len(state.outputs))
    scored.name = "Scored"
    trainer = make_trainer(train_dataloader=batches(1), eval_dataloader=loader(6), callbacks=[forward, scored])
    trainer.fit()
    state = trainer.state
    state.grad_accum, state.precision, state.eval_batch_size, state.max_duration = 2, "bf16", 4, "2ba"
    trainer.fit()
    assert forward.seen == [(8, torch.float32), (4, torch.bfloat16), (4, torch.bfloat16)]
    assert scored.seen == [6, 4, 2]


def test_precision_contexts_nest():
    state, square = make_trainer().state, torch.eye(2)
    with state.precision_context("bf16"):
        assert (square @ square).dtype is torch.bfloat16
        with state.precision_context("fp32"):
            assert (square @ square).dtype is torch.float32


@pytest.mark.filterwarnings("ignore:Discarded step")
def test_step_applied_is_false_after_a_discarded_step():
    data = batches(3)
    data[1][0][0, 0] = float("nan")
    applied = seen(Event.AFTER_STEP, lambda state: state.step_applied.clone(), train_dataloader=data)
    assert_same_bits(torch.stack(applied), torch.tensor([True, False, True]))


def test_compute_loss_fires_no_event_and_changes_no_buffer():
    model, reference, watch = mlp(batch_norm=True), mlp(batch_norm=True), Watch(Event.BEFORE_FORWARD, repr)
    before, (inputs, targets) = weights(model), samples(8)
    loss = make_trainer(model, callbacks=[watch]).state.compute_loss((inputs, targets))
    loss.backward()
    expected = F.cross_entropy(reference(inputs), targets)
    expected.backward()
    assert_same_bits((loss, model[0].weight.grad), (expected, reference[0].weight.grad))
    assert_same_bits(weights(model), before)
    assert watch.seen == []
