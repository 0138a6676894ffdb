"""`compile="blocks"`, and compiling with objectives. Graphs are traced as usual, but no code is generated."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from stretto import ConfigError, Event
from stretto.algorithms import ChunkedLoss
from stretto.step.compiled_blocks import repeated_blocks
from stretto.torch_private import compiler
from tests.hugging_face import tiny
from tests.jobs import jobs
from tests.networks import Residual, seeded
from tests.support import Watch, assert_same_bits, make_trainer


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    counter, real = CompileCounterWithBackend("eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options, **rest: real(f, backend=counter, **rest))
    monkeypatch.setattr(compiler, "check_compiler", lambda device: None)
    return counter


def deep(rates=(0.1,) * 10):
    blocks = [Residual(nn.Sequential(nn.Linear(6, 6), nn.Dropout(rate))) for rate in rates]
    return nn.Sequential(*blocks, nn.Linear(6, 3))


def fitted(trainer):
    trainer.fit()
    return trainer


def test_ten_blocks_share_one_graph_and_the_loss_has_another(graphs):
    eager, compiled = (fitted(make_trainer(seeded(deep), compile=way, grad_accum=2)) for way in (False, "blocks"))
    assert_same_bits(compiled.state.model, eager.state.model)
    assert graphs.frame_count == 3  # The first block's input takes no gradient.
    assert "Compiled: 10 x Residual, and the loss" in compiled.explain()


def test_blocks_that_differ_in_a_setting_are_all_compiled(graphs):
    fitted(make_trainer(seeded(deep, [step / 20 for step in range(10)]), compile="blocks", max_duration="1ba"))
    assert graphs.frame_count == 11


def test_it_resumes_to_the_same_bits(tmp_path):
    def run(seed, **options):
        torch.manual_seed(seed)
        return fitted(make_trainer(deep([0.1] * 2), compile="blocks", **options))

    run(0, run_dir=tmp_path, callbacks=[Watch(Event.BATCH_END, lambda state: state.step == 2 and state.request_stop())])
    resumed = run(0, run_dir=tmp_path, callbacks=[Watch(Event.BATCH_END, lambda state: None)])
    assert_same_bits(resumed.state.model, run(0).state.model)


@pytest.mark.parametrize("algorithms", [list, lambda: [ChunkedLoss(chunks=2)]], ids=["plain", "chunked"])
def test_a_hugging_face_models_layers_share_a_graph_and_it_is_left_as_it_was(graphs, algorithms):
    models = [tiny.build("causal", n_layer=3) for _ in range(2)]
    for model, way in zip(models, (False, "blocks"), strict=True):
        options = {"max_duration": "1ba", "eval_dataloader": None, "optimizers": tiny.sgd, "algorithms": algorithms()}
        fitted(tiny.trainer_for(model, "causal", compile=way, **options))
    torch.testing.assert_close(*(model.state_dict() for model in models))
    assert graphs.frame_count == 2
    assert vars(models[0]).keys() - {"_compiled_call_impl"} == vars(models[1]).keys() - {"_compiled_call_impl"}
    assert models[1](torch.tensor([[3, 4]])).past_key_values.get_seq_length() == 2


@pytest.mark.parametrize(("job", "way"), [(jobs.distillation, True), (jobs.gan, True), (jobs.gan, "blocks")])
def test_an_objective_and_phases_train_as_they_do_eagerly(graphs, job, way):
    eager, compiled = (fitted(jobs.made(job).trainer(steps=2, compile=each)) for each in (False, way))
    torch.testing.assert_close(compiled.state.model.state_dict(), eager.state.model.state_dict())
    assert graphs.frame_count


def test_stages_are_looked_into():
    stages = [nn.Sequential(*deep([0.1] * 2)[:2]) for _ in range(2)]
    assert repeated_blocks(nn.Sequential(*stages)) == [*stages[0], *stages[1]]


def test_a_model_without_blocks_and_an_unknown_word_are_refused():
    with pytest.raises(ConfigError, match=r"no repeated blocks.*compile=True"):
        make_trainer(compile="blocks")
    with pytest.raises(ConfigError, match="blocks"):
        make_trainer(compile="block")
