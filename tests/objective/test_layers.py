"""Only the layers are split, so any loss has the gradient that plain torch gives it on the whole batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from stretto.core.rewind import Rewind
from stretto.errors import ConfigError
from stretto.objective import slices
from stretto.objective.layers import in_slices
from stretto.objective.probing import find_row_wise
from stretto.objective.slices import run_and_gather
from stretto.parallel import DDP, Mesh, Strategy, shards
from stretto.parallel.replicated import Replicated
from stretto.parallel.sharded import Sharded
from tests.processes import run_on

CPU = torch.device("cpu")
ALONE = Strategy(CPU)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    """Its forward pass is `function(self, *arguments)`."""

    def __init__(self, function=lambda self, x: self.body(x), **parts):
        super().__init__()
        self.function, self.body = function, nn.Sequential(Block(), Block())
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, *arguments):
        return self.function(self, *arguments)


def pairwise(outputs):
    flat = outputs.flatten(1)
    return (flat @ flat.T / 8).logsumexp(1).sort().values[1:].mean()


def plain(model, x):
    return pairwise(model(x))


def penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return pairwise(slope)


def adaptive_weight(model, x):
    loss = plain(model, x)
    return loss / torch.autograd.grad(loss, model.body[1].down.weight, retain_graph=True)[0].norm()


def hooked(model, x):
    features = []
    with model.body[0].up.register_forward_hook(lambda *call: features.append(call[2])):
        return plain(model, x) + pairwise(*features)


LEAKED = []


def leaking(self, x):
    LEAKED[:] = [self.body[0](x)]
    return self.body[1](LEAKED[0])


def remembering(self, x):
    self.hidden = self.body(x)
    return self.hidden


def borrowed_weights(model, x):
    return pairwise(torch.func.functional_call(model, {n: 2 * w for n, w in model.named_parameters()}, x))


def zero_head():
    head = nn.Linear(4, 4, bias=False)
    nn.init.zeros_(head.weight)
    return Net(lambda self, x: self.head(self.body(x) - x.mean(0)), head=head)


def closed_gate():
    gate = nn.Linear(4, 4, bias=False)
    nn.init.zeros_(gate.weight)
    return Net(lambda self, x: self.body(x) + self.gate(x.roll(1, 0)), gate=gate)


BLOCKS = {"body.0", "body.1"}
CASES = {
    "rows": (Net, plain, {""}),
    "loss in forward": (lambda: Net(lambda self, x: pairwise(self.body(x))), lambda model, x: model(x), {"body"}),
    "rows are mixed": (lambda: Net(lambda self, x: self.body[1](self.body[0](x) - x.mean(0))), plain, BLOCKS),
    "stacked": (Net, lambda model, x: pairwise(torch.sub(*model(torch.cat([x, x.flip(1) * 2])).chunk(2))), {""}),
    "tokens": (Net, lambda model, x: pairwise(model(x.flatten(0, 1)).view_as(x)), {""}),
    "called twice": (Net, lambda model, x: pairwise(model(model(x).roll(1, 0))), {""}),
    "another method": (Net, lambda model, x: pairwise(model.body(x)), {"body"}),
    "shared arguments": (
        lambda: Net(lambda self, x, table, names: {"y": self.body(x + table) * len(names[0]), "none": None}),
        lambda model, x: pairwise(model(x, torch.ones(1, 2, 4), ["ab"] * len(x))["y"]),
        {""},
    ),
    "sequence first": (
        lambda: Net(lambda self, x: self.rnn(self.body(x)), rnn=nn.GRU(4, 4)),
        lambda model, x: pairwise(model(x.transpose(0, 1))[1][0]),
        {""},
    ),
    "input is overwritten": (
        lambda: Net(lambda self, x: self.body(x.relu_())),
        lambda model, x: pairwise(model(x) * x.clone()),
        {"body"},
    ),
    "checkpointed": (
        lambda: Net(lambda self, x: checkpoint(self.body, x - x.mean(0), use_reentrant=False)),
        plain,
        {"body"},
    ),
    "attribute": (lambda: Net(remembering), lambda model, x: model(x).mean() + pairwise(model.hidden), {"body"}),
    "global": (lambda: Net(leaking), lambda model, x: plain(model, x) + pairwise(LEAKED[0]), BLOCKS),
    "hook": (Net, hooked, {"body.0.up", "body.0.down", "body.1"}),
    "head of zeros": (zero_head, lambda model, x: pairwise(model(x) + x), {"body", "head"}),
    "closed gate": (closed_gate, plain, {"body", "gate"}),
    "gradient penalty": (Net, penalty, {""}),
    "adaptive weight": (Net, adaptive_weight, {"body.0", "body.1.up"}),
    "borrowed weights": (Net, borrowed_weights, set()),
}
UNDER_FSDP = ["rows", "loss in forward", "rows are mixed", "stacked", "called twice", "sequence first"]


def gradients(model):
    return {name: shards.whole(weight.grad) for name, weight in model.named_parameters() if weight.grad is not None}


def sliced_step(model, objective, x, parts, parallel):
    layers = find_row_wise(
        [model], lambda: objective(model, torch.linspace(-1, 2, 24).view(3, 2, 4).sin()), 3, parallel
    )
    parallel.before_microbatch(last=False)
    with in_slices(layers, parts, parallel):
        loss = objective(model, x.clone())
        (loss * parallel.gradient_factor / parallel.topology.data_size).backward()
    parallel.finish_gradients()
    return layers


def check(name, parts, samples=7, make_parallel=lambda: ALONE):
    build, objective, expected = CASES[name]
    torch.manual_seed(0)
    model, x, parallel = build(), torch.randn(samples, 2, 4), make_parallel()
    objective(reference := copy.deepcopy(model), x.clone()).backward()
    parallel.place({"": model})
    layers = sliced_step(model, objective, x, parts, parallel)
    torch.testing.assert_close(gradients(model), gradients(reference), rtol=1e-4, atol=1e-5, msg=lambda m: name + m)
    assert {path for path, module in model.named_modules() if module in layers.cuts} == expected, name
    assert not any("forward" in vars(module) for module in model.modules()) or parallel.sharded


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_that_of_plain_torch(name):
    check(name, parts=3)


def strategy(kind):
    return Replicated(CPU, DDP().patience) if kind == "ddp" else Sharded(CPU, Mesh(blocks=Block))


def check_all(kind):
    for name in CASES if kind == "ddp" else UNDER_FSDP:
        for parts, samples in (3, 7), (1, 2):  # Uneven numbers of slices, and an empty share.
            check(name, parts, samples, lambda: strategy(kind))
    check_dropout(strategy(kind))
    check_ready_microbatches(strategy(kind))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_three_processes_share_the_rows(kind):
    run_on(3, check_all, kind)


def check_tensor_parallel():
    for name in "rows", "rows are mixed":
        plan = {"body.*.up": "colwise", "body.*.down": "rowwise"}
        check(name, 2, 7, lambda plan=plan: Sharded(CPU, Mesh(tensor=2, plan=plan, blocks=Block)))


def test_tensor_parallel_peers_take_the_same_rows():
    run_on(4, check_tensor_parallel)


def most_blocks_gathered():
    model, parallel, counts = nn.Sequential(*(Block() for _ in range(6)), nn.Linear(4, 4)), strategy("fsdp"), []
    parallel.place({"": model})
    layers = find_row_wise([model], lambda: plain(model, torch.linspace(-1, 2, 24).view(3, 2, 4)), 3, parallel)
    layers_up = [block.up for block in model[:6]]
    for layer in layers_up:
        layer.register_forward_hook(lambda *_: counts.append(sum(not shards.is_sharded(up.weight) for up in layers_up)))
    with in_slices(layers, 2, parallel):
        plain(model, torch.ones(8, 2, 4)).backward()
    return len(counts), max(counts)


def test_running_a_slice_again_does_not_gather_the_whole_model():
    for calls, most in run_on(2, most_blocks_gathered):
        assert calls == 6 * (2 + 1) and most <= 2


def check_dropout(parallel):
    """The masks are returned, so that plain torch can be given the same ones."""

    def noisy(self, x):
        mask = F.dropout(torch.ones_like(x), 0.5) * torch.rand_like(x)
        return self.body[1](self.body[0](x) * mask), mask

    def objective(model, x):
        outputs, mask = model(x)
        seen[:] = mask, torch.rand_like(x)
        return pairwise(outputs * seen[1])

    torch.manual_seed(0)
    model, x, seen = Net(noisy), torch.randn(7, 2, 4), []
    reference = copy.deepcopy(model)
    parallel.place({"": model})
    torch.manual_seed(parallel.topology.rank)
    assert sliced_step(model, objective, x, 2, parallel).covered == 1
    pairwise(reference.body[1](reference.body[0](x) * seen[0]) * seen[1]).backward()
    torch.testing.assert_close(gradients(model), gradients(reference), rtol=1e-4, atol=1e-5)
    assert len(seen[0].flatten(1).unique(dim=0)) == 7


def test_a_slice_is_run_again_with_the_same_draws():
    check_dropout(ALONE)


def check_ready_microbatches(parallel):
    torch.manual_seed(0)
    model, x = Net(), torch.randn(5, 2, 4)
    plain(reference := copy.deepcopy(model), x).backward()
    parallel.place({"": model})
    own = [[x[:2], x[2:3]], [], [x[3:]]][parallel.topology.rank]
    fillers = [x[:1]] * (2 - len(own)) * parallel.lockstep
    parallel.before_microbatch(last=False)
    outputs = run_and_gather(model, own, torch.cat, Rewind([model], device=CPU), parallel, fillers)
    (pairwise(outputs) * parallel.gradient_factor / 3).backward()
    parallel.finish_gradients()
    torch.testing.assert_close(gradients(model), gradients(reference), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("draw", "expected"), [(torch.randn, BLOCKS), (torch.ones, set())])
def test_a_mixture_of_rows_is_not_hidden_by_rows_that_are_alike(draw, expected):
    torch.manual_seed(0)
    model = Net(lambda self, x: self.body[1](self.body[0](x).roll(1, 0)))
    layers = find_row_wise([model], lambda: plain(model, draw(3, 4)), 3, ALONE)
    assert {path for path, module in model.named_modules() if module in layers.cuts} == expected


def test_batch_norm_sees_each_slice_once():
    torch.manual_seed(0)
    model, x = nn.Sequential(Block(), nn.BatchNorm1d(2), Block()), torch.randn(8, 2, 4)
    reference = copy.deepcopy(model)
    pairwise(torch.cat([reference(x[:4]), reference(x[4:])])).backward()
    sliced_step(model, plain, x, 2, ALONE)
    torch.testing.assert_close(gradients(model), gradients(reference))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_outputs_past_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr(slices, "MAX_GATHERED_BYTES", 200)
    with pytest.raises(ConfigError, match=r'stretto\.Mean.*loss_over="microbatch"'):
        sliced_step(Net(), plain, torch.randn(8, 2, 4), 2, ALONE)
