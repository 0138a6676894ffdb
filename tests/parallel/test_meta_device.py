import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from stretto import CheckpointError, Checkpoints, ConfigError, Loader
from stretto.algorithms import EMA, ActivationCheckpointing, ChannelPruning, SqueezeExcite
from stretto.cli.gpt import GPT, next_token_loss
from stretto.models import whole_weights
from stretto.parallel import Mesh, shards
from stretto.run.whole_tensors import WholeTensors
from tests.hugging_face import tiny
from tests.processes import run_on
from tests.support import assert_same_bits, make_trainer, mlp, weights


def on_meta(build, *arguments, **options):
    with torch.device("meta"):
        return build(*arguments, **options)


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=11, pad_token_id=0, tie_word_embeddings=True, **sizes))


def train_llama(model, **arguments):
    rows = torch.randint(1, 11, (8, 5), generator=torch.Generator().manual_seed(0))
    loader = Loader([{"input_ids": row, "labels": row} for row in rows], 4)
    return make_trainer(model, loss=None, train_dataloader=loader, **arguments)


def all_tensors(model):
    return whole_weights(model) | {name: each.clone() for name, each in model.named_buffers()}


class Holder(nn.Linear):
    """A layer with a buffer that isn't saved, which `fill` is to give its values."""

    def __init__(self, fill, dtype=torch.float32):
        self.fill = lambda _: None
        super().__init__(6, 3)
        self.register_buffer("table", torch.zeros(256, dtype=dtype), persistent=False)
        self.fill = fill

    def reset_parameters(self):
        super().reset_parameters()
        self.fill(self)


def test_init_comes_after_the_modules_own_initialisers_as_apply_would():
    def init(module):
        if type(module) is nn.Linear:
            module.weight.data = torch.full(module.weight.shape, 2.0)
            row = module.weight[0]
            module.bias = nn.Parameter(torch.arange(float(len(module.bias))))
            module.bias *= 2
            row.zero_()

    with torch.no_grad():
        expected = mlp(batch_norm=True).apply(init)
    model = on_meta(mlp, batch_norm=True)
    make_trainer(model, init=init)
    assert_same_bits(model, expected)


def test_the_weights_follow_from_the_seed_alone():
    first, second, other = (weights(make_trainer(on_meta(mlp), seed=seed).state.model) for seed in (1, 1, 2))
    assert_same_bits(first, second)
    assert not torch.equal(first["0.weight"], other["0.weight"])


def test_an_initialiser_of_the_whole_model_holds_one_tensor_at_a_time(monkeypatch):
    held, whole = [], WholeTensors._whole
    monkeypatch.setattr(WholeTensors, "_whole", lambda self, each: (whole(self, each), held.append(len(self._open)))[0])
    model = on_meta(GPT, 11, layers=2, width=32)
    make_trainer(model, loss=next_token_loss)
    assert set(held) == {1}
    assert model.blocks[1].mlp_out.weight.std().item() == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("task", [*tiny.TASKS, "renamed"])
def test_a_hugging_face_model_gets_its_own_initial_values(task):
    expected, model = tiny.build(task), on_meta(tiny.build, task)
    make_trainer(model)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in expected.named_parameters()]
    assert_same_bits(dict(model.named_buffers()), dict(expected.named_buffers()))
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert torch.equal(ours == 0, theirs == 0) and torch.equal(ours == 1, theirs == 1)
        if ours.numel() > 50:
            assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.uint8], ids=str)
def test_a_tensor_that_is_filled_in_part_is_named_and_the_model_can_be_tried_again(dtype):
    model = on_meta(Holder, lambda layer: layer.table[1:].zero_(), dtype)
    with pytest.raises(ConfigError, match=r"nothing filled all of table\."):
        make_trainer(model)
    assert model.weight.is_meta and model.table.is_meta
    make_trainer(model, init=lambda layer: layer.table.copy_(torch.arange(256)))
    assert torch.equal(model.table, torch.arange(256).to(dtype))


def with_attribute():
    model = mlp()
    model[0].mask = torch.ones(3)
    return model


def with_shared_memory():
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    model[1].weight = nn.Parameter(model[0].weight)
    return model


@pytest.mark.parametrize(
    ("build", "arguments", "problem"),
    [
        (lambda: Holder(lambda layer: layer.table.mul_(2)), {}, "nothing filled all of table"),
        (with_attribute, {}, "nothing filled 0.mask"),
        (with_shared_memory, {}, "1.weight shares its memory with 0.weight"),
        (mlp, {"init": lambda module: setattr(module, "bias", None)}, "removed, tied or reshaped 0.bias"),
        (mlp, {"init": "normal"}, "init must be a function"),
        (lambda: nn.Linear(6, 3, device="cpu"), {"init": print}, "this one has its weights"),
        (mlp, {"algorithms": ChannelPruning()}, "ChannelPruning reads or writes weights at INIT"),
        (lambda: nn.Sequential(nn.Conv2d(3, 8, 1)), {"algorithms": SqueezeExcite()}, "SqueezeExcite reads or writes"),
        (mlp, {"companions": {"teacher": on_meta(mlp)}}, "<companion teacher>.0.weight.*load them in init"),
    ],
)
def test_what_would_be_left_without_values_is_refused(build, arguments, problem):
    with pytest.raises(ConfigError, match=problem):
        make_trainer(on_meta(build), **arguments)


class Zeroed(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())
        nn.init.zeros_(self[2].weight)


class ZeroedThroughData(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())
        self.apply(self.draw)

    def draw(self, module):
        if module is self[2]:
            module.weight.data.zero_()


class Truncated(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())
        nn.init.trunc_normal_(self[2].weight, std=0.01)


class ResetsAnother(Zeroed):
    def reset_parameters(self):
        self[0].bias.zero_()


@pytest.mark.parametrize("kind", [Zeroed, ZeroedThroughData, Truncated, ResetsAnother])
def test_values_that_a_constructor_wrote_are_asked_for(kind):
    model = on_meta(kind)
    for _ in range(2):
        with pytest.raises(ConfigError, match=rf"values to (2.weight|the weights of {kind.__name__}), .*init=fn"):
            make_trainer(model)
    make_trainer(model, init=lambda module: module is model and model[2].weight.zero_())
    assert not model[2].weight.any()


@pytest.mark.parametrize("kind", [Zeroed, ZeroedThroughData])
def test_a_reset_method_or_a_checkpoint_settles_what_a_constructor_wrote(kind, tmp_path):
    class Resetting(kind):
        def reset_parameters(self):
            self[2].weight.data.zero_()

    make_trainer(model := on_meta(Resetting)).export(path := tmp_path / "model.safetensors")
    assert not model[2].weight.any()
    make_trainer(loaded := on_meta(kind), checkpoints=Checkpoints(weights_from=path))
    assert_same_bits(loaded, model)


def test_torch_s_own_layers_are_not_taken_for_overwritten():
    def layers():
        embedding, head = nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 5)
        head.weight = embedding.weight
        transformer = nn.Transformer(4, 2, 1, 1, 4, batch_first=True)
        return nn.Sequential(embedding, head, transformer, nn.GRU(4, 4), nn.Conv2d(1, 1, 1), nn.PReLU()).double()

    make_trainer(model := on_meta(layers))
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_part_that_has_values_keeps_them():
    model, head = on_meta(mlp), mlp()[2]
    model[2], expected = head, weights(head)
    make_trainer(model, init=lambda module: [each.zero_() for each in module.parameters()])
    assert_same_bits(head, expected)
    assert not model[0].weight.any()


def test_a_recurrent_layer_runs_on_its_new_weights():
    model, twin, inputs = on_meta(nn.LSTM, 6, 3), nn.LSTM(6, 3), torch.ones(2, 6)
    make_trainer(model)
    twin.load_state_dict(model.state_dict())
    assert_same_bits(model(inputs), twin(inputs))


def test_a_random_buffer_that_is_not_saved_comes_back_on_a_resume(tmp_path):
    first, second = (on_meta(Holder, lambda layer: layer.table.normal_()) for _ in range(2))
    make_trainer(first, run_dir=tmp_path).fit()
    make_trainer(second, run_dir=tmp_path)
    assert_same_bits(all_tensors(second), all_tensors(first))
    with pytest.raises(ConfigError, match="nothing filled all of table"):
        make_trainer(on_meta(Holder, lambda _: None), run_dir=tmp_path)


def test_weights_that_are_tied_only_in_the_model_are_refused(tmp_path):
    source, model = llama(), on_meta(llama)
    source.lm_head.weight = nn.Parameter(torch.zeros(11, 8))
    train_llama(source).export(tmp_path / "untied.safetensors")
    with pytest.raises(CheckpointError, match="saved with other values"):
        train_llama(model, checkpoints=Checkpoints(weights_from=tmp_path / "untied.safetensors"))
    assert all(each.is_meta for each in model.parameters())


def scale_linear_layers(module):
    if type(module) is nn.Linear:
        module.weight.mul_(torch.rand(()))


def distil(parallel, build):
    """With a teacher that `init` loads, and an optimizer that made its state before the model had memory."""
    model, teacher = build(mlp), build(mlp, 1)
    sources = {model: mlp().state_dict(), teacher: mlp(1).state_dict()}

    def init(module):
        if module in sources:
            module.load_state_dict(sources[module])

    make_trainer(
        model,
        init=init if model[0].weight.is_meta else None,
        loss=None,
        objective=lambda model, batch, state: F.mse_loss(model(batch[0]), teacher(batch[0])),
        companions={"teacher": teacher},
        optimizers=torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5),
        parallel=parallel,
    ).fit()
    return whole_weights(model)


def fill_in_every_way(parallel, folder, source):
    found = {}
    layout = Mesh(tensor=2, plan={"0": "colwise", "3": "rowwise"}) if isinstance(parallel, Mesh) else parallel
    drawn = make_trainer(on_meta(mlp, batch_norm=True), init=scale_linear_layers, parallel=layout, seed=3)
    found["drawn"] = all_tensors(drawn.state.model)

    def trainer(duration="2ba", **arguments):
        algorithms = [EMA(), ActivationCheckpointing()]
        model = on_meta(llama)
        made = train_llama(model, parallel=parallel, algorithms=algorithms, max_duration=duration, **arguments)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        return made

    straight = trainer()
    found["fresh"] = all_tensors(straight.state.model)
    found["held"] = sum(shards.local(each).numel() for each in straight.state.model.parameters())
    straight.fit()
    found["trained"] = all_tensors(straight.state.model)
    trainer("1ba", run_dir=folder).fit()
    resumed = trainer(run_dir=folder, checkpoints=Checkpoints(weights_from=source))
    resumed.fit()
    resumed.export(folder / "export")
    assert_same_bits(all_tensors(resumed.state.model), found["trained"])
    found["loaded"] = all_tensors(trainer(checkpoints=Checkpoints(weights_from=source)).state.model)
    return found


def fill_under_each(layouts, folder):
    for parallel in ("ddp", "fsdp"):
        assert_same_bits(distil(parallel, on_meta), distil(parallel, lambda build, *arguments: build(*arguments)))
    with pytest.raises(ConfigError, match="nothing filled all of 0.weight"):  # Only the last process's rows lack any.
        make_trainer(on_meta(mlp), init=spoil_last_row, parallel="fsdp")
    return [fill_in_every_way(each, folder / str(index), folder / "source") for index, each in enumerate(layouts)]


def spoil_last_row(module):
    if isinstance(module, nn.Linear):
        module.weight[-1] = torch.nan


def test_any_layout_is_filled_with_the_weights_of_one_process(tmp_path):
    source = llama().bfloat16()
    source.save_pretrained(tmp_path / "source", max_shard_size=600)
    assert len(list((tmp_path / "source").glob("*.safetensors"))) > 2
    alone = fill_in_every_way("auto", tmp_path / "alone", tmp_path / "source")
    assert_same_bits(alone["loaded"], all_tensors(llama()) | weights(source.float()))
    assert not alone["fresh"]["lm_head.weight"][0].any()  # The padding's row, which the head's initialiser would draw.
    for replicated, *sharded in run_on(2, fill_under_each, ["ddp", "fsdp", Mesh(tensor=2)], tmp_path):
        for found in (replicated, *sharded):
            for way in ("drawn", "fresh", "loaded"):
                assert_same_bits(found[way], alone[way])
            torch.testing.assert_close(found["trained"], alone["trained"], atol=1e-4, rtol=0)
        assert all(found["held"] < 0.6 * alone["held"] for found in sharded)
    split, whole = (hf.LlamaForCausalLM.from_pretrained(tmp_path / name / "export") for name in ("2", "alone"))
    torch.testing.assert_close(split.state_dict(), whole.state_dict(), atol=1e-4, rtol=0)
