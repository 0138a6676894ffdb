"""Each kind of state that a pass can change, crossed with each kind of extra pass, and then `Rewind` by itself."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import Access, Algorithm, Event
from stretto.algorithms import ActivationCheckpointing
from stretto.core.rewind import Rewind
from stretto.core.seeding import CPU, GlobalGenerators, derive_seed
from stretto.step.preparing import Preparer
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, mlp, sgd

pytestmark = pytest.mark.filterwarnings("ignore:.*a Callback only watches")


def assign(name, update):
    def change(block):
        setattr(block, name, update(getattr(block, name)))
        return getattr(block, name)

    return change


def switch_adapter(block):
    following = "second" if block.body[0].active_adapters == ["first"] else "first"
    block.body[0].set_adapter(following)
    block.requires_grad_()
    return 1


# Each changes one kind of state, and returns a number that depends on it.
IN_THE_MODEL = {
    "buffer in place": lambda block: block.buffer.add_(1).clone(),
    "buffer reassigned": assign("buffer", lambda buffer: buffer + 1),
    "plain attribute": assign("calls", lambda calls: calls + 1),
    "plain tensor": lambda block: block.tensor.add_(1).clone(),
    "list attribute": lambda block: block.history.append(0) or len(block.history),
    "mode": lambda block: block.switch.train(not block.switch.training).training,
    "global torch": lambda block: torch.rand(()),
    "global numpy": lambda block: np.random.normal(),
    "global python": lambda block: random.gauss(0, 1),
    "own torch": lambda block: torch.rand((), generator=block.torch),
    "own numpy": lambda block: block.numpy.normal(),
    "own python": lambda block: block.python[0].random(),
    "active adapter": switch_adapter,
}
IN_A_PLUGIN = ("plug-in state", "plug-in stream", "log")


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.body, self.switch, self.kind, self.most_rows = mlp(), nn.Identity(), kind, 8
        self.register_buffer("buffer", torch.zeros(()))
        self.calls, self.tensor, self.history = 0, torch.zeros(()), []
        self.torch, self.numpy, self.python = torch.Generator(), np.random.default_rng(0), [random.Random(0)]
        if kind == "active adapter":
            import peft

            with GlobalGenerators().seeded(0):
                for name in ("first", "second"):
                    config = peft.LoraConfig(target_modules=["0"], r=2, init_lora_weights=False)
                    peft.inject_adapter_in_model(config, self.body, name)
            self.requires_grad_()

    def forward(self, inputs):
        outputs = self.body(inputs)
        value = IN_THE_MODEL[self.kind](self) if self.kind in IN_THE_MODEL else 0
        if len(inputs) > self.most_rows:
            raise torch.OutOfMemoryError("out of memory")
        return (outputs * (1 + value / 4)).tanh()


class Shift(Algorithm):
    """Shifts each microbatch by a number that depends on its own state, on its stream, or on the log."""

    access = {Event.BEFORE_FORWARD: Access(writes={"inputs"})}

    def __init__(self, kind):
        self.kind, self.calls = kind, 0

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]

    def apply(self, event, state, logger):
        self.calls += 1
        logger.log_metrics({"calls": 1 + (logger.means[-1].value if self.calls % 2 == 0 else self.calls - 1)})
        drawn = torch.rand((), generator=state.rng)
        shift = {"plug-in state": self.calls, "plug-in stream": drawn, "log": logger.means[-1].value}[self.kind]
        state.inputs = state.inputs + shift / 4


def by_hand(kind):
    """Two microbatches in each step, and no other pass."""
    model, stream = Block(kind), torch.Generator().manual_seed(derive_seed(0, "Shift", "data", 0, 0))
    optimizer, calls = sgd(model), itertools.count(1)
    with GlobalGenerators().seeded(0):
        for batch in batches(6):
            optimizer.zero_grad()
            for inputs, targets in zip(*(tensor.chunk(2) for tensor in batch), strict=True):
                shift = torch.rand((), generator=stream) if kind == "plug-in stream" else next(calls)
                (F.cross_entropy(model(inputs + shift / 4 * (kind in IN_A_PLUGIN)), targets) / 2).backward()
            optimizer.step()
    return model


def out_of_memory(model, patch):
    model.most_rows = 4
    return {"grad_accum": "auto"}


def filler(model, patch):
    """As on a process that has one microbatch fewer than the others."""
    prepare = Preparer.__call__

    def with_filler(*arguments):
        inputs = prepare(*arguments)
        inputs.filler.batch = inputs.microbatches[0].batch
        return inputs._replace(fillers=1)

    patch.setattr(Preparer, "__call__", with_filler)
    return {}


def look(state):
    if state.step > 3:  # Until then the audit would refuse it.
        state.model(batches(1)[0][0])


def doing(event, act, **access):
    return lambda *_: {"algorithms": [Do(event, Access(**access), act)]}


EXTRA_PASSES = {
    "watching the loss, and the gradient check": lambda *_: {},
    "evaluation": lambda *_: {"eval_dataloader": batches(1), "eval_interval": "1ba"},
    "the whole batch": lambda *_: {"loss_over": "batch"},
    "a second pass": doing(
        Event.BEFORE_STEP,
        lambda state: state.recompute_gradients(),
        reads={"batch", "parameters"},
        writes={"gradients"},
    ),
    "compute_loss": doing(Event.AFTER_STEP, lambda state: state.compute_loss(batches(1)[0]), reads={"parameters"}),
    "out of memory": out_of_memory,
    "a filler": filler,
    "a callback's look": lambda *_: {"callbacks": Watch(Event.BATCH_END, look)},
    "recomputation": lambda *_: {"algorithms": [ActivationCheckpointing(modules=Block)]},
}
MEANT_TO_LAST = {
    # Two calls draw different dropout, as two calls of the model do.
    *(("compute_loss", kind) for kind in ("global torch", "global numpy", "global python")),
    # A callback may set an attribute on purpose, and that can't be told from what its pass has set.
    *(("a callback's look", kind) for kind in ("plain attribute", "plain tensor", "list attribute", "active adapter")),
}
CROSSED = [pair for pair in itertools.product(EXTRA_PASSES, [*IN_THE_MODEL, *IN_A_PLUGIN]) if pair not in MEANT_TO_LAST]


@pytest.mark.filterwarnings("ignore:.*peft_config")
@pytest.mark.parametrize(("extra_pass", "kind"), CROSSED)
def test_an_extra_pass_leaves_training_as_a_plain_loop_has_it(extra_pass, kind, monkeypatch):
    block = Block(kind)
    arguments = {"grad_accum": 2, "audit": "off", "algorithms": []} | EXTRA_PASSES[extra_pass](block, monkeypatch)
    arguments["algorithms"] += [Shift(kind)] * (kind in IN_A_PLUGIN)
    make_trainer(block, optimizers=sgd, train_dataloader=batches(6), seed=0, **arguments).fit()
    torch.testing.assert_close(block.state_dict(), by_hand(kind).state_dict())


def test_two_calls_of_compute_loss_draw_different_dropout():
    watch = Watch(Event.AFTER_STEP, lambda state: [state.compute_loss(state.batch).item() for _ in range(2)])
    make_trainer(mlp(dropout=0.5), callbacks=watch).fit()
    assert all(first != second for first, second in watch.seen)


def test_what_a_callback_sets_at_the_end_of_an_evaluation_lasts_and_what_the_passes_set_does_not():
    block, hooked = Block("plain attribute"), []

    def set_up(state):
        block.temperature = block.calls
        block.tensor.fill_(3)
        block.history.append("evaluated")
        block.register_forward_hook(lambda *_: hooked.append(True))

    make_trainer(block, callbacks=Watch(Event.EVAL_END, set_up)).evaluate(batches(1))
    assert block.temperature > 0 and (block.calls, block.tensor, block.history) == (0, 3, ["evaluated"])
    block(torch.zeros(1, 6))
    assert hooked == [True]


NAMES = {
    "buffer in place": ("buffer", "buffer"),
    "buffer reassigned": ("buffer", "buffer"),
    "plain attribute": ("attribute", "calls"),
    "plain tensor": ("attribute", "tensor"),
    "list attribute": ("attribute", "history"),
    "mode": ("mode", "training"),
    "global torch": ("generator", "torch"),
    "global numpy": ("generator", "numpy"),
    "global python": ("generator", "python"),
    "own torch": ("generator", "torch"),
    "own numpy": ("generator", "numpy"),
    "own python": ("generator", "python"),
}


@pytest.mark.parametrize("buffers", ["swap", "in place"])
@pytest.mark.parametrize("kind", NAMES)
def test_a_mark_says_what_changed_and_can_be_revisited_and_restored(kind, buffers):
    inputs = batches(1)[0][0]
    with GlobalGenerators().seeded(0):
        expected = list(map(Block(kind), [inputs] * 2))
    with GlobalGenerators().seeded(0):
        mark = Rewind([block := Block(kind)], buffers=buffers, device=CPU).mark()
        assert mark.changed() == []
        assert_same_bits(block(inputs), expected[0])
        assert [(change.kind, change.name) for change in mark.changed()] == [NAMES[kind]]
        for _ in range(2):
            with mark.revisited():
                assert_same_bits(block(inputs), expected[0])
        assert_same_bits(block(inputs), expected[1])
        mark.restore()
        assert_same_bits([block(inputs), block(inputs)], expected)


def test_swapping_spares_a_backward_pass_that_is_still_to_come():
    model, expected, (inputs, _) = mlp(batch_norm=True), mlp(batch_norm=True), batches(1)[0]
    with Rewind([model]).undoing():
        outputs = model(inputs)
    assert_same_bits(model, expected)
    outputs.square().sum().backward()
    expected(inputs).square().sum().backward()
    assert_same_bits(model[0].weight.grad, expected[0].weight.grad)


def test_restoring_in_place_keeps_each_buffer_at_its_address():
    model = mlp(batch_norm=True)
    addresses = [buffer.data_ptr() for buffer in model.buffers()]
    with Rewind([model], buffers="in place").undoing():
        model(batches(1)[0][0])
    assert [buffer.data_ptr() for buffer in model.buffers()] == addresses
    assert_same_bits(model, mlp(batch_norm=True))
