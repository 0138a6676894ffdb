"""State that modules and plug-ins keep outside a `state_dict`."""

import copy
import itertools
import json
import logging
import random
import time
from collections import defaultdict, namedtuple
from enum import Enum
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

from stretto import Access, Algorithm, Callback, CheckpointError, Checkpoints, Event, Loader, Rollback
from tests.processes import run_on
from tests.support import Do, assert_same_bits, batches, make_trainer, mlp, weights

Pair = namedtuple("Pair", "count total")
Stage = Enum("Stage", "EARLY LATE")


class Keeping(nn.Module):
    """Scales its logits by `advance(self)`, which changes what `build(self)` has made."""

    def __init__(self, build, advance):
        super().__init__()
        self.body, self.advance = mlp(), advance
        build(self)

    def forward(self, inputs):
        self.logits = self.body(inputs)
        return self.logits * (1 + float(self.advance(self)) / 10)


def holding(value):
    return lambda module: setattr(module, "kept", copy.deepcopy(value))


def replacing(step, read=lambda kept: kept):
    def advance(module):
        module.kept = step(module.kept)
        return read(module.kept)

    return advance


def count_in_helper(module):
    module.kept.inner["steps"] += 1
    return module.kept.inner["steps"]


def lazy_buffer(module):
    if not hasattr(module, "kept"):
        module.register_buffer("kept", torch.zeros(()), persistent=False)
    return module.kept.add_(1)


def lazy_generator(module):
    module.kept = module.kept or np.random.default_rng(0)
    return module.kept.random()


def hook_once(module):
    if not module.kept:
        module.kept, module.handle = True, module.body.register_forward_hook(lambda _, __, outputs: outputs * 2)
        return 10
    return 0


KINDS = {
    "number": (holding(0), replacing(lambda steps: steps + 1)),
    "tensor": (holding(torch.zeros(())), lambda module: module.kept.data.add_(1)),
    "array": (holding(np.zeros(1)), lambda module: np.add(module.kept, 1, out=module.kept)[0]),
    "list": (holding([]), lambda module: module.kept.append(torch.ones(1)) or len(module.kept)),
    "removed keys": (holding(dict(enumerate(range(9)))), lambda module: module.kept.popitem()[1]),
    "helper": (holding(SimpleNamespace(inner=defaultdict(int))), count_in_helper),
    "named tuple": (holding(Pair(0, 0)), replacing(lambda pair: Pair(pair.count + 1, 0), lambda pair: pair.count)),
    "enum": (holding(Stage.EARLY), replacing(lambda stage: Stage(3 - stage.value), lambda stage: stage.value)),
    "buffer": (lambda module: module.register_buffer("kept", torch.zeros(()), persistent=False), lazy_buffer),
    "lazy buffer": (lambda module: None, lazy_buffer),
    "generator": (holding([random.Random(0)]), lambda module: module.kept[0].random()),
    "lazy generator": (holding(None), lazy_generator),
    "flag for a hook": (holding(False), hook_once),
}


def train(run_dir, steps, model=None, **arguments):
    trainer = make_trainer(model, run_dir=run_dir, max_duration=f"{steps}ba", **arguments)
    trainer.fit()
    return trainer.state.model


def assert_resumes(tmp_path, arguments):
    train(tmp_path, 3, **arguments())
    assert_same_bits(train(tmp_path, 6, **arguments()), train(None, 6, **arguments()))


def saved(run_dir):
    entries = json.loads(max(run_dir.glob("checkpoints/*/state.json")).read_text())["training"]["changed_attributes"]
    return {"/".join(map(str, route["items"])) for route in entries.get("keys", ())}


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_resumes_exactly(tmp_path, kind):
    assert_resumes(tmp_path, lambda: {"model": Keeping(*KINDS[kind])})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("asked_at", [2, 4], ids=["to before any change", "to after some"])
def test_a_rollback_puts_the_state_back(tmp_path, kind, asked_at):
    seen = []

    def recording(module):
        if not module.training:  # The loss that each checkpoint records.
            return KINDS[kind][1](module)
        seen.append(float(value := KINDS[kind][1](module) if seen else 0))
        return value

    def ask(state):
        if len(seen) == asked_at:
            state.request_rollback()

    model = Keeping(KINDS[kind][0], recording)
    trainer = make_trainer(
        model,
        run_dir=tmp_path,
        train_dataloader=batches(12),
        max_duration="5ba",
        checkpoints=Checkpoints(every="1ba", rollback=Rollback(skip="1ba")),
        algorithms=Do(Event.BATCH_END, Access(), ask),
    )
    trainer.fit()
    reference = Keeping(*KINDS[kind])
    assert len(seen) > 5
    assert seen[-1] == [float(reference.advance(reference)) for _ in range(4)][-1]


class Annealed:
    def __init__(self):
        self.calls = 0

    def __call__(self, outputs, targets):
        self.calls += 1
        return F.cross_entropy(outputs * self.calls, targets)

    def objective(self, model, batch, state):
        return self(model(batch[0]), batch[1])


class Drifting(Algorithm):
    """It has no `state_dict`: a module, its optimizer, and a helper that FIT_START makes."""

    access = {Event.FIT_START: Access(), Event.AFTER_DATALOADER: Access(writes={"inputs"})}

    def __init__(self):
        self.shift, self.is_odd = nn.ParameterList([torch.zeros(())]), False
        self.optimizer = torch.optim.SGD(self.shift.parameters(), lr=0.1, momentum=0.9)

    def apply(self, event, state, logger):
        if event is Event.FIT_START:
            self.loss = Annealed()
            return
        self.loss.calls += 1
        self.is_odd = not self.is_odd
        self.shift[0].grad = state.inputs.mean() * self.loss.calls + self.is_odd
        self.optimizer.step()
        state.inputs = state.inputs + self.shift[0].detach()


def with_companion():
    teacher = Keeping(*KINDS["number"])

    def objective(model, batch, state):
        return F.mse_loss(model(batch[0]), teacher(batch[0]))

    return {"loss": None, "objective": objective, "companions": {"teacher": teacher}}


OWNERS = {
    "loss": lambda: {"loss": Annealed()},
    "objective": lambda: {"loss": None, "objective": Annealed().objective},
    "companion": with_companion,
    "algorithm": lambda: {"algorithms": Drifting()},
}


@pytest.mark.parametrize("owner", OWNERS)
def test_the_other_owners_resume_exactly(tmp_path, owner):
    assert_resumes(tmp_path, OWNERS[owner])


def test_only_changes_are_saved_and_an_edited_setting_holds(tmp_path):
    def model(scale):
        options = SimpleNamespace(inner={"steps": 0, "scale": scale}, table=torch.full((99,), scale))
        return Keeping(holding(options), count_in_helper)

    train(tmp_path, 2, model(1.0))
    assert saved(tmp_path) == {"model/kept/inner/steps", "model/logits"}
    kept = train(tmp_path, 3, model(2.0)).kept
    assert kept.inner == {"steps": 3, "scale": 2.0} and kept.table[0] == 2


def test_a_callback_keeps_its_count_and_nothing_of_its_process(tmp_path):
    class Noting(Callback):
        def __init__(self):
            self.steps, self.began, self.is_open = 0, None, False

        def batch_end(self, state, logger):
            if not self.is_open:
                self.file, self.is_open = open(tmp_path / "notes", "a"), True  # noqa: SIM115
                self.log, self.api_key, self.began = logging.getLogger("notes"), "dummy-value", time.monotonic()
            self.steps += 1
            self.file.write("x")

        def close(self):
            self.file.close()

    for steps in (3, 5):
        train(tmp_path / "run", steps, callbacks=(callback := Noting()))
    assert (callback.steps, (tmp_path / "notes").read_text()) == (5, "xxxxx")
    assert saved(tmp_path / "run") == {"<callback Noting>/steps"}


def lazy_helper(module):
    module.kept = module.kept or SimpleNamespace(inner={"steps": 0})
    return count_in_helper(module)


@pytest.mark.parametrize(
    ("build", "advance", "message"),
    [
        (holding(None), lazy_helper, "changes the SimpleNamespace at model/kept"),
        (lambda module: setattr(module, "kept", itertools.count()), lambda module: next(module.kept), "the count at"),
        (holding(min), replacing(lambda _: max, lambda pick: pick(0, 1)), "replaced the function at model/kept"),
    ],
)
def test_what_changes_and_cannot_be_saved_is_refused_within_two_steps(tmp_path, build, advance, message):
    trainer = make_trainer(Keeping(build, advance), run_dir=tmp_path)
    with pytest.raises(CheckpointError, match=message):
        trainer.fit()
    assert trainer.state.step <= 2


def test_records_of_the_last_pass_are_no_state(tmp_path):
    def advance(module):
        module.last = torch.distributions.Categorical(logits=module.logits), SimpleNamespace(logits=module.logits)
        module.ready, was_ready = True, module.ready
        return was_ready

    assert_resumes(tmp_path, lambda: {"model": Keeping(lambda module: setattr(module, "ready", False), advance)})


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize(
    "change",
    [nn.utils.weight_norm, nn.utils.spectral_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)],
)
def test_weights_that_hooks_compute_are_not_saved(tmp_path, change):
    def arguments():
        torch.manual_seed(0)
        change((model := mlp())[0])
        return {"model": model}

    assert_resumes(tmp_path, arguments)
    assert not saved(tmp_path)


@pytest.mark.parametrize("with_adapter", [False, True])
def test_a_rotary_cache_that_has_grown_comes_back(tmp_path, with_adapter):
    transformers = pytest.importorskip("transformers")

    def arguments():
        torch.manual_seed(0)
        sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, max_position_embeddings=4, rope_parameters=rope)
        model = transformers.LlamaForCausalLM(config)
        if with_adapter:
            peft = pytest.importorskip("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(r=2))
        tokens = [torch.randint(16, (2, length)) for length in (6, 12, 8, 6, 7, 8)]
        return {"model": model, "loss": None, "train_dataloader": [{"input_ids": t, "labels": t} for t in tokens]}

    assert_resumes(tmp_path, arguments)
    assert {route.rpartition("/")[2] for route in saved(tmp_path)} == {"inv_freq", "max_seq_len_cached"}


def data(transform=None):
    return Loader(TensorDataset(*map(torch.cat, zip(*batches(8), strict=True))), 4, transform=transform)


class Centre(Algorithm):
    access = {Event.AFTER_DATALOADER: Access(writes={"inputs"})}

    def __init__(self):
        self.mean, self.steps = torch.zeros(()), 0

    def apply(self, event, state, logger):
        self.mean, self.steps = self.mean.lerp(state.inputs.mean(), 0.5), self.steps + 1
        state.inputs = state.inputs - self.mean

    def state_dict(self):
        return {"mean": self.mean, "steps": self.steps}

    def load_state_dict(self, state):
        self.mean, self.steps = state["mean"], state["steps"]


def on_a_process(run_dir, steps, parallel="ddp"):
    model = Keeping(holding(0.0), lambda module: 0)
    model.advance = replacing(lambda total: total / 2 + model.logits.mean().item())
    arguments = {"algorithms": (centre := Centre()), "train_dataloader": data(), "parallel": parallel}
    train(run_dir, steps, model, **arguments)
    return model.kept, centre.mean.item(), centre.steps


def stopped_and_unbroken(run_dir, parallel):
    on_a_process(run_dir, 2, parallel)
    return on_a_process(run_dir, 4, parallel), on_a_process(None, 4, parallel)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_each_process_gets_its_own_state_and_another_count_gets_the_firsts(tmp_path, parallel):
    (first, first_unbroken), (second, second_unbroken) = run_on(2, stopped_and_unbroken, tmp_path, parallel)
    assert first == first_unbroken != second == second_unbroken
    assert on_a_process(tmp_path, 4, "auto") == first


def shifted(sample):
    return sample[0] + 1, sample[1]


class Switch(Algorithm):
    access = {Event.BATCH_START: Access(writes={"augmentation"})}

    def __init__(self, make, steps=(1,), held=None):
        self.make, self.steps, self.held = make, steps, [held]

    def apply(self, event, state, logger):
        if state.step in self.steps:
            state.augmentation = self.make()


@pytest.mark.parametrize(
    "switch",
    [
        lambda: Switch(lambda: None),
        lambda: Switch(lambda: tuple, held=tuple),
        lambda: Switch(lambda: tuple, range(1, 9)),
    ],
    ids=["none", "held", "made again"],
)
def test_a_replaced_augmentation_comes_back(tmp_path, switch):
    assert_resumes(tmp_path, lambda: {"train_dataloader": data(shifted), "algorithms": switch()})


def test_an_augmentation_that_does_not_come_back_is_refused_before_any_save(tmp_path):
    def fit(steps, **options):
        arguments = {"train_dataloader": data(), "algorithms": Switch(lambda: shifted)}
        return weights(train(tmp_path, steps, checkpoints=Checkpoints(every="1ba", **options), **arguments))

    before = fit(3)
    with pytest.raises(CheckpointError, match="replaced the augmentation with shifted"):
        fit(6)
    assert_same_bits(fit(3), before)
    fit(6, allow_changes=True)


def test_a_tensor_outside_the_model_that_no_longer_fits_is_refused(tmp_path):
    def make(size, **options):
        model, loose = mlp(), torch.ones(size, requires_grad=True)
        optimizer = torch.optim.SGD([*model.parameters(), loose], lr=0.1)
        arguments = {"optimizers": optimizer, "run_dir": tmp_path, "checkpoints": Checkpoints(**options)}
        return make_trainer(model, loss=lambda out, targets: F.cross_entropy(out * loose.mean(), targets), **arguments)

    make(1).fit()
    with pytest.raises(CheckpointError, match="allow_changes"):
        make(2)
    assert make(2, allow_changes=True).state.step == 4
