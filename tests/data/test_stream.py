from collections import namedtuple

import pytest
import torch
from torch.nn import functional as F

from stretto import ConfigError, DataError, Phase, Trainer
from stretto.data import Stream
from tests.processes import run_on
from tests.support import Watch, assert_same_bits, batches, make_trainer, mlp, sgd, weights


class SelfLabelled:
    """Three batches an epoch, with targets from the model as it is."""

    def __init__(self, model, noise=0.0):
        self.model, self.noise = model, noise

    def label(self, inputs):
        with torch.no_grad():
            return inputs, 2 * self.model(inputs + self.noise * torch.randn_like(inputs)).roll(1, 1)

    def __iter__(self):
        return (self.label(inputs) for inputs, _ in batches(3))


class Sized(SelfLabelled):
    def __len__(self):
        return 3


class Environment(SelfLabelled):
    """What it gives next depends on what earlier models gave."""

    def __init__(self, model, noise=0.0):
        super().__init__(model, noise)
        self.inputs, self.position = batches(1)[0][0], 0

    def __iter__(self):
        while self.position < 3:
            inputs, targets = self.label(self.inputs)
            self.inputs, self.position = inputs + targets.repeat(1, 2).tanh(), self.position + 1
            yield inputs, targets
        self.position = 0

    def state_dict(self):
        return {"inputs": self.inputs, "position": self.position}

    def load_state_dict(self, state):
        self.inputs, self.position = state["inputs"], state["position"]


def trainer_on(model, source, read_ahead=0, **arguments):
    return make_trainer(
        model, loss=F.mse_loss, optimizers=sgd, train_dataloader=Stream(source, read_ahead), **arguments
    )


def by_hand(kind, read_ahead=0):
    source, optimizer = kind(model := mlp()), sgd(model)
    for _ in range(2):
        iterator, waiting = iter(source), []
        while waiting := waiting + [
            each for _, each in zip(range(read_ahead + 1 - len(waiting)), iterator, strict=False)
        ]:
            inputs, targets = waiting.pop(0)
            optimizer.zero_grad()
            F.mse_loss(model(inputs), targets).backward()
            optimizer.step()
    return weights(model)


@pytest.mark.parametrize("read_ahead", [0, 1])
@pytest.mark.parametrize("kind", [SelfLabelled, Sized, Environment])
def test_each_batch_comes_from_the_model_after_the_update_before_it(kind, read_ahead):
    ends = Watch("epoch_end", lambda state: state.step)
    trainer_on(model := mlp(), kind(model), read_ahead, max_duration="2ep", callbacks=ends, grad_accum=2).fit()
    torch.testing.assert_close(weights(model), by_hand(kind, read_ahead))
    assert ends.seen == [3, 6]


def resumed(kind, read_ahead, stops, folder, **arguments):
    for steps in stops:
        model = mlp(batch_norm=True, dropout=0.2)
        trainer = trainer_on(
            model, kind(model, 0.1), read_ahead, run_dir=folder, max_duration=f"{steps}ba", **arguments
        )
        trainer.fit()
    return trainer.snapshot().weights


@pytest.mark.parametrize("read_ahead", [0, 1])
@pytest.mark.parametrize("kind", [SelfLabelled, Environment])
def test_it_resumes_to_the_same_bits(kind, read_ahead, tmp_path):
    assert_same_bits(resumed(kind, read_ahead, [1, 2, 3, 4, 7], tmp_path), resumed(kind, read_ahead, [7], None))


def check_on_each_layout(folder):
    for parallel in ("ddp", "fsdp"):
        trainer = trainer_on(model := mlp(), SelfLabelled(model), max_duration="2ep", parallel=parallel)
        trainer.fit()
        torch.testing.assert_close(dict(trainer.snapshot().weights), by_hand(SelfLabelled))
        broken = resumed(SelfLabelled, 0, [1, 3, 5], folder / parallel, parallel=parallel)
        assert_same_bits(broken, resumed(SelfLabelled, 0, [5], None, parallel=parallel))
    return True


def test_on_several_processes(tmp_path):
    assert run_on(2, check_on_each_layout, tmp_path) == [True, True]


def test_a_fit_carries_on_after_the_iterable_has_failed():
    class Flaky(SelfLabelled):
        calls = 0

        def label(self, inputs):
            self.calls += 1
            if self.calls == 3:
                raise OSError("once")
            return super().label(inputs)

    trainer = trainer_on(model := mlp(), Flaky(model), max_duration="2ep")
    with pytest.raises(OSError, match="once"):
        trainer.fit()
    trainer.fit()
    torch.testing.assert_close(weights(model), by_hand(SelfLabelled))


def test_it_can_be_evaluated_on():
    trainer = make_trainer()
    assert trainer.evaluate(Stream(batches())) == trainer.evaluate(batches())


def test_what_can_not_work_is_refused_before_the_first_step(tmp_path):
    with pytest.raises(ConfigError, match="call it"):
        Stream(batches)
    with pytest.raises(ConfigError, match="read_ahead"):
        Stream([], -1)
    trainer = make_trainer(train_dataloader=Stream([namedtuple("Pair", "x y")(*batches()[0])]), run_dir=tmp_path)
    with pytest.raises(DataError, match="the Pair in it"):
        trainer.fit()
    assert trainer.state.step == 0


def test_with_phases_each_batch_comes_after_the_last_of_them(tmp_path):
    def objective(model, batch, state):
        return F.mse_loss(model(batch[0]), batch[1])

    for steps in ("2ba", "3ba"):
        phases = [Phase(name, objective, sgd) for name in ("first", "second")]
        data = Stream(SelfLabelled(model := mlp()))
        Trainer(
            model=model, phases=phases, train_dataloader=data, max_duration=steps, run_dir=tmp_path, device="cpu"
        ).fit()
    optimizer = sgd(plain := mlp())
    for batch in SelfLabelled(plain):
        for _ in phases:
            optimizer.zero_grad()
            objective(plain, batch, None).backward()
            optimizer.step()
    torch.testing.assert_close(weights(model), weights(plain))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_stream_gets_the_outputs_that_the_step_gets(precision):
    model, gaps = mlp(), []

    class Rollouts:
        def __iter__(self):
            return ((inputs, model(inputs)) for inputs, _ in batches(3))

    def loss(outputs, earlier):
        gaps.append((outputs - earlier).abs().max().item())
        return outputs.float().square().mean()

    streams = {"train_dataloader": Stream(Rollouts()), "eval_dataloader": Stream(Rollouts())}
    make_trainer(model, loss=loss, precision=precision, **streams).fit()
    assert len(gaps) >= 6 and max(gaps) < 1e-6
