"""Writes in place, which only checksums can see."""

import weakref
import zlib
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

from stretto import Access, Algorithm, Event, Loader, StateAccessError
from stretto.core import checksums
from stretto.core.checksums import checksum
from tests.gpu import GPU, each_device, needs_real_gpu
from tests.step.test_host_reads import reads_of
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, mlp, samples


def weight(state):
    return state.model[0].weight


def group(state):
    return state.optimizers[0].param_groups[0]


WRITES = {
    "inputs": ("inputs", Event.AFTER_DATALOADER, lambda s: s.inputs.mul_(2)),
    "targets": ("targets", Event.AFTER_DATALOADER, lambda s: s.targets.copy_(s.targets.flip(0))),
    "outputs": ("outputs", Event.AFTER_FORWARD, lambda s: s.outputs.data.mul_(2)),
    "loss": ("loss", Event.AFTER_LOSS, lambda s: s.loss.mul_(2)),
    "data": ("parameters", Event.AFTER_STEP, lambda s: weight(s).data.mul_(2)),
    "new data": ("parameters", Event.AFTER_STEP, lambda s: setattr(weight(s), "data", weight(s).data * 2)),
    "numpy": ("parameters", Event.BATCH_END, lambda s: weight(s).detach().numpy().fill(0)),
    "buffers": ("buffers", Event.BATCH_END, lambda s: s.model[1].running_mean.zero_()),
    "forward pass": ("buffers", Event.BATCH_END, lambda s: s.model(s.inputs)),
    "gradients": ("gradients", Event.BEFORE_STEP, lambda s: weight(s).grad.neg_()),
    "no gradients": ("gradients", Event.BEFORE_STEP, lambda s: s.model.zero_grad()),
    "lr": ("optimizer.lr", Event.BATCH_START, lambda s: group(s).update(lr=0.5)),
    "betas": ("optimizer.betas", Event.BATCH_START, lambda s: group(s).update(betas=(0.5, 0.9))),
    "moments": ("optimizer.state", Event.AFTER_STEP, lambda s: s.optimizers[0].state[weight(s)]["exp_avg"].zero_()),
    "new group": (
        "optimizer.state",
        Event.BATCH_END,
        lambda s: s.optimizers[0].add_param_group({"params": [torch.zeros(1, requires_grad=True)]}),
    ),
    "freezing": ("trainable", Event.BATCH_START, lambda s: weight(s).requires_grad_(False)),
    "eval mode": ("trainable", Event.BATCH_END, lambda s: s.model.eval()),
    "surgery": ("architecture", Event.INIT, lambda s: s.model.append(torch.nn.Identity())),
    "clock": ("max_duration", Event.BATCH_END, lambda s: setattr(s.clock, "max_duration", s.timer.get("ba"))),
}


def fit(**arguments):
    return make_trainer(mlp(batch_norm=True), **arguments).fit()


def access_for(event, writes=()):
    batch = {"batch"} if event in (Event.AFTER_DATALOADER, Event.BATCH_END) else set()
    step = {Event.AFTER_FORWARD: {"outputs"}, Event.AFTER_LOSS: {"loss"}}.get(event, set())
    return Access(reads={"parameters", "optimizer.lr", *batch, *step}, writes=writes)


@pytest.mark.parametrize("case", WRITES)
def test_a_write_in_place_is_caught_until_it_is_declared(case):
    key, event, write = WRITES[case]
    with pytest.raises(StateAccessError, match=f'(?s)Sly changed .* in place at {event.name}.*writes={{"{key}"}}'):
        fit(algorithms=Do(event, access_for(event), write, name="Sly"))
    with pytest.raises(StateAccessError, match=f'(?s)Watch changed .*only watches.*writes={{"{key}"}}'):
        fit(callbacks=Watch(event, write))
    fit(algorithms=Do(event, access_for(event, {key}), write), audit="strict")


@pytest.mark.parametrize("as_callback", [False, True])
@pytest.mark.parametrize(
    ("audit", "step", "caught"), [("first", 3, True), ("first", 4, False), ("strict", 4, True), ("off", 1, False)]
)
def test_the_audit_level_says_which_calls_are_checked(audit, step, caught, as_callback):
    def write(state):
        if state.step == step:
            weight(state).data.zero_()

    algorithm = Do(Event.BATCH_END, Access(reads={"parameters"}), write)
    arguments = {"callbacks": Watch(Event.BATCH_END, write)} if as_callback else {"algorithms": algorithm}
    if caught:
        with pytest.raises(StateAccessError, match="'parameters' in place"):
            fit(audit=audit, **arguments)
    else:
        assert fit(audit=audit, **arguments) == "4ba"


def test_a_write_in_match_is_caught():
    sly = Do(Event.BATCH_END, Access(reads={"parameters"}))
    sly.match = lambda event, state: weight(state).data.zero_() is None
    with pytest.raises(StateAccessError, match="'parameters' in place"):
        fit(algorithms=sly)


def test_advancing_the_timer_is_caught():
    with pytest.raises(StateAccessError, match="no plug-in may do"):
        fit(callbacks=Watch(Event.BATCH_END, lambda state: state.timer.on_batch_complete()))


class Scale:
    def __init__(self, function):
        self.function, self.factor = function, 1.0

    def __call__(self, sample):
        return self.function(sample[0]) * self.factor, sample[1]


@pytest.mark.parametrize("function", [abs, lambda x: x], ids=["picklable", "lambda"])
def test_a_change_inside_the_transform_is_caught(function):
    loader = Loader(TensorDataset(*samples()), batch_size=8, transform=Scale(function))
    assert fit(train_dataloader=loader, callbacks=Watch(Event.BATCH_END, lambda s: s.augmentation)) == "4ba"
    with pytest.raises(StateAccessError, match="'augmentation' in place"):
        fit(train_dataloader=loader, callbacks=Watch(Event.BATCH_END, lambda s: setattr(s.augmentation, "factor", 2)))


@pytest.mark.filterwarnings("ignore:Discarded step")
@pytest.mark.host_waits("the strict audit reads the device at every call, and so does reading the loss scale")
@each_device
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_reading_everything_raises_no_alarm_and_changes_nothing(precision, device):
    def look(state):
        state.model.state_dict(), state.scaler.scale, state.timestamp
        for optimizer in state.optimizers:
            optimizer.state[weight(state)], optimizer.state_dict()
        if state.batch is not None:
            state.compute_loss(state.batch)

    def train(callbacks):
        model, data = mlp(batch_norm=True, dropout=0.5), batches()
        data[1][0][0, 0] = torch.nan  # NaN != NaN, but its bits are the same.
        arguments = {"train_dataloader": data, "eval_dataloader": batches(1), "precision": precision, "device": device}
        make_trainer(model, callbacks=callbacks, audit="strict", grad_accum=2, **arguments).fit()
        return model

    assert_same_bits(train([Watch(event, look) for event in Event]), train([]))


class Tagged(torch.Tensor):
    pass


@each_device
@pytest.mark.parametrize(
    "shape",
    [
        lambda x: x,
        lambda x: x.t(),
        lambda x: x[:1, 0],
        lambda x: x[0, 0],
        lambda x: x.bfloat16().flatten()[1:],
        lambda x: x > 0,
        lambda x: x.cfloat().conj(),
        lambda x: x.as_subclass(Tagged),
    ],
)
def test_a_checksum_changes_only_with_the_contents(shape, device):
    tensor = shape(torch.arange(1.0, 13, device=device).reshape(3, 4))
    before = checksum(tensor)
    assert checksum(tensor) == before
    tensor.zero_()
    assert checksum(tensor) != before


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param(GPU, marks=[pytest.mark.cuda, needs_real_gpu("sparse tensors")])]
)
def test_a_sparse_tensors_checksum_changes_only_with_its_contents(device):
    test_a_checksum_changes_only_with_the_contents(torch.Tensor.to_sparse, device)


@each_device
def test_the_device_checksum_sees_one_bit_and_a_permutation(device):
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0)).to(device)
    nudged = values.clone()
    nudged[500] = nudged[500].nextafter(nudged[500] + 1)
    variants = (values, values.clone(), nudged, values.flip(0), -values)
    sums = [repr(found) for found in checksums.checksums(variants)]
    assert sums[0] == sums[1]
    assert len(set(sums)) == 4


LAYOUTS = {
    "contiguous": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1),
    "with gaps": lambda x: x[:, ::2, 1:],
    "unaligned": lambda x: x.bfloat16().flatten()[1:],
}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(checksums, "_CHUNK_WORDS", 4)
    monkeypatch.setattr(checksums, "_CHUNK_BYTES", 16)


@each_device
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checksum_covers_every_chunk_and_their_order(layout, device, small_chunks):
    tensor = LAYOUTS[layout](torch.arange(1.0, 25, device=device).reshape(2, 3, 4))
    sums = [checksum(tensor)]
    for index in np.ndindex(tensor.shape):
        tensor[index].neg_()
        sums.append(checksum(tensor))
    tensor.copy_(tensor.flip(0))
    sums.append(checksum(tensor))
    assert len(set(map(repr, sums))) == tensor.numel() + 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_on_the_host_it_is_the_crc_of_all_the_bytes(layout, small_chunks):
    """Checkpoints name frozen tensors by it, so another value would make a resumed run store them again."""
    tensor = LAYOUTS[layout](torch.arange(1.0, 25).reshape(2, 3, 4))
    crc = zlib.crc32(tensor.contiguous().view(torch.uint8).numpy().tobytes())
    assert checksum(tensor) == (tensor.shape, tensor.stride(), tensor.dtype, crc)


class Allocations(TorchDispatchMode):
    """Finds the most bytes that the results of operators held at one time, apart from views of their operands."""

    held = peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and operator._schema.returns[0].alias_info is None:
            self.add(result.nbytes)
            weakref.finalize(result.untyped_storage(), self.add, -result.nbytes)
        return result

    def add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_tensor_needs_only_small_temporaries(layout):
    tensor = LAYOUTS[layout](torch.ones(4, 2048, 2048, device=GPU))
    with Allocations() as allocations:
        checksum(tensor)
    assert 0 < allocations.peak < 30 * 2**20


@pytest.mark.cuda
def test_the_audit_reads_the_device_once_before_a_call_and_once_after_it():
    def reads(audit):
        arguments = {"callbacks": Watch(Event.BEFORE_STEP, lambda state: None), "device": GPU, "audit": audit}
        return Counter(reads_of(mlp(batch_norm=True), **arguments))

    extra = reads("first") - reads("off")
    # A batch may still be on the host, where reading it is no wait.
    assert {read: count for read, count in extra.items() if read[0] != "__dlpack__"} == {
        ("tolist", step): 2 for step in range(3)
    }


class Zeroed(Algorithm):
    def __init__(self, restores=True):
        self.restores = restores

    @contextmanager
    def eval_weights(self, state):
        kept = [parameter.clone() for parameter in state.model.parameters()]
        for parameter in state.model.parameters():
            parameter.zero_()
        yield
        for parameter, value in zip(state.model.parameters(), kept, strict=True):
            parameter.copy_(value if self.restores else 0)


def test_evaluation_and_prediction_use_the_evaluation_weights_and_training_does_not():
    model, plain = mlp(), mlp()
    trainer = make_trainer(model, algorithms=Zeroed(), eval_dataloader=batches(1), eval_interval="1ba")
    trainer.fit()
    make_trainer(plain).fit()
    assert trainer.state.eval_metrics["eval/loss"] == pytest.approx(torch.tensor(3.0).log().item())
    assert not trainer.predict(batches(1))[0].any()
    assert_same_bits(model, plain)


def test_evaluation_weights_that_are_not_put_back_are_caught():
    with pytest.raises(StateAccessError, match="Zeroed.eval_weights left 'model.0.weight' changed"):
        fit(algorithms=Zeroed(restores=False), eval_dataloader=batches(1))
