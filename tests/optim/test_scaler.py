import copy
import json
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode

from stretto import cuda
from stretto.core.device_queue import DeviceQueue
from stretto.errors import CheckpointError, ConfigError, StateAccessError
from stretto.optim.scaler import DeviceScaler, LossScaleOptions, LossScaler, LossScaleState
from tests.gpu import DEVICES, GPU

INF, NAN = math.inf, math.nan


class Calls(TorchFunctionMode):
    """Records the name of every torch function and tensor method that is called."""

    READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__format__", "__repr__"}

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))

    @property
    def reads(self):
        return sum(name in self.READS for name in self.names)


def device_scaler(options, device="cpu"):
    device = torch.device(device)
    scaler = DeviceScaler(device, 1, options or LossScaleOptions(), DeviceQueue(device))
    scaler.switch(options is not None, {})
    return scaler


def step(scaler, overflow):
    if isinstance(scaler, DeviceScaler):
        scaler.advance(flag := torch.tensor(float(overflow), device=scaler.factor.device))
        scaler._results.put([flag], lambda values: scaler.observe(*values))
    else:
        scaler.before_replay()
        scaler.record_screens([torch.tensor([INF if overflow else 1.0])])
        scaler.after_replay()


@pytest.fixture(params=["host", "device"])
def make_scaler(request):
    def make(**options):
        if request.param == "host":
            return LossScaler(torch.ones(1), 1, LossScaleOptions(**options))
        return device_scaler(LossScaleOptions(**options))

    return make


@st.composite
def any_options(draw):
    exponents = st.integers(-4, 6) | st.integers(-126, 126)
    minimum, initial, maximum = (2.0**e for e in sorted(draw(st.lists(exponents, min_size=3, max_size=3))))
    jumps = st.sampled_from([1, 1, 1, 2, 3, 126])
    interval = draw(st.integers(1, 4) | st.just(10**12))
    return LossScaleOptions(initial, 2.0 ** draw(jumps), 2.0 ** -draw(jumps), interval, minimum, maximum)


def test_scale_and_weights_follow_grad_scaler_through_real_fp16_overflows():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
    twin = copy.deepcopy(model)
    optimizer, twin_optimizer = (torch.optim.SGD(m.parameters(), lr=0.01) for m in (model, twin))
    parameters = list(model.parameters())
    factor = torch.ones(1)
    scaler = LossScaler(factor, len(parameters), LossScaleOptions(initial=2**20, growth_interval=3))
    reference = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=3)

    for _ in range(60):
        inputs, targets = torch.randn(4, 8), torch.randn(4, 2)
        with torch.autocast("cpu", torch.float16):
            loss, twin_loss = (F.mse_loss(m(inputs).float(), targets) for m in (model, twin))

        reference.scale(twin_loss).backward()
        reference.step(twin_optimizer)
        reference.update()
        twin_optimizer.zero_grad()

        scaler.before_replay()
        loss.backward(factor.reshape(()))
        scaler.record_screens([p.grad for p in parameters])
        inverse = scaler.inverse_scale
        scaler.after_replay()
        if not scaler.last_step_skipped:
            for parameter in parameters:
                parameter.grad.mul_(inverse)
            optimizer.step()
        optimizer.zero_grad(set_to_none=False)

        assert scaler.scale == reference.get_scale()
        assert all(map(torch.equal, parameters, twin.parameters()))
    assert scaler.backoffs > 5 and scaler.growths > 5


@pytest.mark.parametrize("device", DEVICES)
@given(options=any_options(), steps=st.lists(st.tuples(st.booleans(), st.sampled_from("...rl")), max_size=40))
def test_device_and_host_machines_agree_whenever_they_are_read_or_reloaded(device, options, steps):
    host, scaler = LossScaleState(options), device_scaler(options, device)
    for overflow, then in steps:
        host.observe(overflow)
        step(scaler, overflow)
        if then == "r":
            assert scaler.state_dict() == host.state_dict()
        elif then == "l":
            saved, scaler = scaler.state_dict(), device_scaler(options, device)
            scaler.load_state_dict(saved)
        assert scaler.factor.item() == host.scale
    assert scaler.state_dict() == host.state_dict()


def test_the_scale_stops_at_its_floor(make_scaler):
    scaler = make_scaler(initial=8)
    scales = []
    for _ in range(5):
        step(scaler, True)
        scales.append(scaler.scale)
    assert scales == [4, 2, 1, 1, 1]
    assert (scaler.skipped_steps, scaler.backoffs, scaler.growths, scaler.last_step_skipped) == (5, 3, 0, True)


def test_growing_every_step_stops_at_the_ceiling(make_scaler):
    scaler = make_scaler(growth_interval=1)
    for _ in range(200):
        step(scaler, False)
    assert (scaler.scale, scaler.inverse_scale, scaler.factor.item(), scaler.growths) == (2**30, 2**-30, 2**30, 14)


def test_a_move_that_would_pass_a_bound_is_not_made_in_part(make_scaler):
    scaler = make_scaler(initial=4, growth=4, backoff=0.25, growth_interval=1, minimum=2, maximum=8)
    for overflow in (False, True):
        step(scaler, overflow)
        assert scaler.scale == scaler.factor.item() == 4
    assert (scaler.skipped_steps, scaler.backoffs, scaler.growths) == (1, 0, 0)


def test_a_resumed_scaler_keeps_its_scale_and_its_clean_run(make_scaler):
    first = make_scaler(initial=256, growth_interval=3)
    step(first, False)
    step(first, False)
    second = make_scaler(growth_interval=3)
    step(second, True)
    addresses = second.factor.data_ptr(), second.gate.data_ptr()
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert (second.scale, second.factor.item(), second.skipped_steps) == (256, 256, 0)
    step(second, False)
    assert second.scale == 512
    assert (second.factor.data_ptr(), second.gate.data_ptr()) == addresses


def test_a_state_saved_under_other_options_is_brought_inside_the_present_ones(make_scaler):
    first = make_scaler(initial=2)
    for _ in range(5):
        step(first, False)
    second = make_scaler(minimum=16, growth_interval=2)
    second.load_state_dict(first.state_dict())
    assert second.scale == 16
    step(second, False)
    assert second.scale == 32


@pytest.mark.parametrize("damage", [{"scale": NAN}, {"scale": 3}, {"growths": -1}, {"clean_steps": None}])
def test_a_damaged_state_is_refused_and_changes_nothing(make_scaler, damage):
    scaler = make_scaler()
    before = scaler.state_dict()
    with pytest.raises(CheckpointError, match="Not a loss scaler's state"):
        scaler.load_state_dict({**before, "scale": 4.0, **damage})
    assert scaler.state_dict() == before


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_scaler_cannot_be_copied(make_scaler, duplicate):
    with pytest.raises(TypeError, match="state_dict"):
        duplicate(make_scaler())


def test_the_summary_is_one_current_line(make_scaler):
    scaler = make_scaler()
    step(scaler, True)
    assert scaler.to_string() == "LossScaler(scale=32768, skipped_steps=1, backoffs=1, growths=0, parameter_count=1)"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("initial", value) for value in (1000, 0, -2, NAN, INF, "2", True, 2**31, 0.5, 2**2000)],
        *[("growth", value) for value in (3, 1, 0.5)],
        *[("backoff", value) for value in (0.3, 1, 2)],
        *[("growth_interval", value) for value in (0, -1, 2.5, True)],
        ("minimum", 2**17),
        ("maximum", 2.0**128),
    ],
    ids=lambda value: str(value)[:16],
)
def test_bad_options_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        LossScaleOptions(**{name: value})


@pytest.mark.parametrize("factor", [1.0, torch.ones(2), torch.ones(1).half(), torch.ones(1, requires_grad=True)])
def test_a_bad_factor_is_refused(factor):
    with pytest.raises(ConfigError, match="one-element float32"):
        LossScaler(factor, 1)


def test_screens_count_non_finite_elements_without_a_host_read():
    scaler = LossScaler(torch.ones(()), 4)
    gradients = [torch.tensor([INF, -INF, NAN, 1]).half(), None, torch.full((2, 2), 3e38), torch.empty(0)]
    with Calls() as calls:
        scaler.before_replay()
        assert scaler.record_screens(iter(gradients)) == 3
        assert calls.reads == 0
        scaler.after_replay()
        assert calls.reads == 1
    assert scaler.gate.dtype == torch.int64 and scaler.gate.tolist() == [3, 0, 0, 0]


def test_a_sparse_gradient_that_overflows_only_when_summed_is_caught():
    scaler = LossScaler(torch.ones(1), 1)
    scaler.record_screens([torch.sparse_coo_tensor([[0, 0, 1]], [3e38, 3e38, 1], (3,), check_invariants=True)])
    assert scaler.gate.tolist() == [1]


def test_the_wrong_number_of_gradients_is_refused():
    with pytest.raises(ValueError, match="got 1 gradients.*built for 2"):
        LossScaler(torch.ones(1), 2).record_screens([torch.ones(1)])


def test_a_second_screen_neither_hides_an_overflow_nor_counts_it_twice():
    scaler = LossScaler(torch.ones(1), 1)
    gradient = torch.tensor([INF, 1])
    scaler.before_replay()
    for screened in (gradient, gradient, gradient.clamp(-1, 1)):
        scaler.record_screens([screened])
        assert scaler.gate.tolist() == [1]


@pytest.mark.parametrize("begin", [LossScaler.before_replay, lambda scaler: scaler.record_screens([torch.ones(1)])])
def test_an_overflow_does_not_carry_into_the_next_step(begin):
    scaler = LossScaler(torch.ones(1), 1)
    step(scaler, True)
    begin(scaler)
    scaler.after_replay()
    assert (scaler.last_step_skipped, scaler.skipped_steps) == (False, 1)


@pytest.mark.parametrize("options", [None, LossScaleOptions(), LossScaleOptions(growth=4)])
def test_the_device_scaler_reads_once_when_asked_however_many_steps_have_passed(options):
    scaler = device_scaler(options)
    with Calls() as calls:
        assert scaler.skipped_steps == 0
        for index in range(700):
            step(scaler, index % 100 == 99)
        assert calls.reads == 0
        assert (scaler.skipped_steps, scaler.last_step_skipped) == (7, True)
        assert scaler.state_dict()["scale"] == scaler.scale
        assert calls.reads == 1


def test_outside_fp16_the_scale_stays_one_and_a_step_runs_no_kernel():
    scaler = device_scaler(None)
    flag = torch.tensor(1.0)
    with Calls() as calls:
        scaler.advance(flag)
    step(scaler, True)
    for _ in range(2001):
        step(scaler, False)
    assert calls.names == [] and not scaler.scaling
    assert (scaler.scale, scaler.factor.item(), scaler.skipped_steps, scaler.backoffs, scaler.growths) == (
        1,
        1,
        1,
        0,
        0,
    )


def test_the_trainers_scaler_cannot_be_driven_by_hand():
    scaler = device_scaler(None)
    for call in (scaler.before_replay, scaler.after_replay, lambda: scaler.record_screens([None])):
        with pytest.raises(StateAccessError, match="the Trainer drives"):
            call()


@pytest.mark.cuda
def test_a_replayed_cuda_graph_sees_each_new_scale_and_reports_each_overflow():
    weight = torch.ones(3, device=GPU, dtype=torch.float16, requires_grad=True)
    factor = torch.ones(1, device=GPU)
    scaler = LossScaler(factor, 2, LossScaleOptions(initial=2**17, growth_interval=2))

    def backward_and_screen():
        (gradient,) = torch.autograd.grad(weight.float().sum(), weight, factor.reshape(()))
        scaler.record_screens([gradient, None])
        return gradient

    stream, graph = cuda.runtime.Stream(), cuda.runtime.CUDAGraph()
    stream.wait_stream(cuda.runtime.current_stream())
    with cuda.runtime.stream(stream):
        backward_and_screen()
    with cuda.runtime.graph(graph, stream=stream):
        gradient = backward_and_screen()

    seen = []
    for _ in range(5):
        scaler.before_replay()
        graph.replay()
        scaler.after_replay()
        seen.append((gradient[0].item(), scaler.gate.tolist()))
    # The gradient is the scale itself, and the largest power of two in fp16 is 2**15.
    overflow, clean = (INF, [3, 0]), (2**15, [0, 0])
    assert seen == [overflow, overflow, clean, clean, overflow]
