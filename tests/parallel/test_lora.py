"""LoRA on a base that is loaded after sharding, and under tensor parallelism. One launch serves all the meshes."""

import peft
import pytest
import torch
import transformers as hf
from torch import nn

from stretto import CheckpointError, Checkpoints, ConfigError, Loader
from stretto.algorithms import ActivationCheckpointing, GradientClipping
from stretto.parallel import Mesh
from stretto.parallel.tensor_parallel import choose_styles
from tests.hugging_face import tiny
from tests.parallel import meshes
from tests.parallel.workloads import fitted
from tests.processes import run_on
from tests.support import assert_same_bits, make_trainer, mlp

SPLIT = Mesh(tensor=2)
# The head is tied to the embeddings, and the plan gives q_norm and up_proj styles.
COPIED = {"target_modules": ["q_proj", "v_proj", "o_proj", "down_proj", "embed_tokens"]}
COPIED |= {"modules_to_save": ["lm_head", "q_norm", "up_proj"]}
FROM_THE_BASE = {"init_lora_weights": "pissa", "trainable_token_indices": [1, 2]}

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers|config file)")


def base(device="cpu"):
    with torch.device(device):
        return meshes.build("qwen3")


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": "all-linear"} | options))


def batches():
    rows = meshes.texts(16, 0)
    return [meshes.for_transformers(rows[start : start + 4]) for start in range(0, 16, 4)]


def job(model, **changes):
    arguments = {
        "loss": None,
        "optimizers": lambda model: torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5),
        "train_dataloader": Loader(meshes.texts(16, 0), 4, collate_fn=meshes.for_transformers),
        "algorithms": [GradientClipping(0.3)],
    }
    return make_trainer(model, **arguments | changes)


def by_hand(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    for batch in batches():
        optimizer.zero_grad()
        model(**batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
    return model


def from_base(folder, parallel="ddp", **options):
    return job(adapted(base("meta"), **options), parallel=parallel, checkpoints=Checkpoints(weights_from=folder))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    base().save_pretrained(path := tmp_path_factory.mktemp("lora") / "base", max_shard_size="2KB")
    return path


@pytest.mark.parametrize("init", [True, False, "gaussian", "orthogonal"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_adapter_on_a_meta_base_is_drawn_as_peft_draws_it(folder, init, device):
    options = {"r": 64, "init_lora_weights": init} | ({} if init == "orthogonal" else COPIED)
    expected, model = adapted(base(), **options).state_dict(), base("meta")
    with torch.device(device):
        model = adapted(model, **options)
    job(model, checkpoints=Checkpoints(weights_from=folder))
    for name, found in model.state_dict().items():
        if "lora_" in name:
            assert found.std().item() == pytest.approx(expected[name].std().item(), rel=0.25), name
        else:
            assert torch.equal(found, expected[name]), name


def test_a_base_with_no_file_is_drawn_too_and_the_copies_equal_it():
    job(model := adapted(base("meta"), **COPIED))
    with model.disable_adapter():
        expected = model(**batches()[0]).logits
    assert torch.equal(model(**batches()[0]).logits, expected)


def test_the_base_may_be_a_run_and_need_not_be_of_transformers(tmp_path):
    (first := make_trainer(run_dir=tmp_path)).fit()
    with torch.device("meta"):
        model = mlp()
    model = adapted(model, target_modules=["0"], modules_to_save=["2"])
    make_trainer(model, checkpoints=Checkpoints(weights_from=tmp_path))
    inputs = torch.randn(4, 6)
    assert torch.equal(model(inputs), first.state.model(inputs))


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_base_that_is_saved_under_older_names_is_found(tmp_path, wrapped):
    (expected := tiny.build("renamed")).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = tiny.build("renamed")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"])
    model = peft.get_peft_model(model, config) if wrapped else peft.inject_adapter_in_model(config, model)
    job(model, checkpoints=Checkpoints(weights_from=tmp_path))
    assert torch.equal(model(**batches()[0]).logits, expected(**batches()[0]).logits)


def test_a_learnt_prompt_is_drawn_unless_it_starts_from_the_embeddings(folder):
    def start(init):
        config = peft.PromptTuningConfig(num_virtual_tokens=20, task_type="CAUSAL_LM", prompt_tuning_init=init)
        model = peft.get_peft_model(base("meta"), config)
        job(model, checkpoints=Checkpoints(weights_from=folder))
        return model

    model = start("RANDOM")
    assert_same_bits(model.base_model, base())
    assert model.prompt_encoder["default"].embedding.weight.std().item() == pytest.approx(1, rel=0.2)
    with pytest.raises(CheckpointError, match="load the base on the CPU"):
        start("SAMPLE_VOCAB")


def test_another_base_is_refused(tmp_path):
    meshes.build("llama").save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="(?s)another model.*q_norm.weight: in the model, but not saved"):
        from_base(tmp_path)


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"trainable_token_indices": [1]}], ids=str
)
def test_an_adapter_that_is_made_from_the_bases_weights_is_refused(folder, options):
    def build(device):
        with torch.device(device):
            return adapted(base(device), **options)

    for device in ("meta", "cpu"):
        with pytest.raises(CheckpointError, match="load the base on the CPU"):
            job(build(device), checkpoints=Checkpoints(weights_from=folder))
    with pytest.raises(ConfigError, match="load the base on the CPU"):
        job(build("meta"))


@pytest.mark.filterwarnings("ignore:.*meta parameter")
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("init", [True, False])
@pytest.mark.parametrize("low_memory", [True, False])
def test_a_saved_adapter_whose_values_the_meta_device_lost_is_not_drawn_again(
    folder, tmp_path, device, init, low_memory
):
    adapted(base(), init_lora_weights=init).save_pretrained(tmp_path)
    model = base("meta")
    with torch.device(device):
        model = peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=True, low_cpu_mem_usage=low_memory)
    for _ in range(2):
        with pytest.raises(ConfigError, match="nothing filled all of .*lora_A.*load the base on the CPU"):
            job(model, checkpoints=Checkpoints(weights_from=folder))


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        (peft.LoraConfig(use_dora=True), "only adapter that can be split"),
        (peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]), "only adapter that can be split"),
        (peft.PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "Prefix tuning"),
    ],
)
def test_an_adapter_that_cannot_be_split_is_refused(config, problem):
    with pytest.raises(ConfigError, match=f"{problem}.*tensor=1"):
        choose_styles(peft.get_peft_model(base(), config), None, 2)


def masks_of_one_pass():
    model, masks = adapted(base(), lora_dropout=0.5), {}
    trainer = job(model, parallel=SPLIT, max_duration="1ba", speedups=False)
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout):
            layer = name.split(".")[-3]
            module.register_forward_hook(lambda _, __, output, layer=layer: masks.update({layer: output == 0}))
    trainer.fit()
    return masks


def with_dropout(folder, run, parallel=SPLIT, **changes):
    model = adapted(base("meta"), lora_dropout=0.3, init_lora_weights=False)
    return job(model, parallel=parallel, run_dir=run, checkpoints=Checkpoints(weights_from=folder), **changes)


def on_two(folder):
    results, runs = {"masks": masks_of_one_pass()}, folder.parent
    for name, parallel in {"fsdp": "fsdp", "tensor": SPLIT}.items():
        trainer = from_base(folder, parallel, init_lora_weights=False, **COPIED)
        results[name] = {"start": trainer.snapshot().weights, "end": fitted(trainer), "explained": trainer.explain()}
        results[name]["loss"] = trainer.evaluate([batches()[0]])["eval/loss"]
        trainer.export(runs / name)
        trainer.export(runs / f"{name} merged", merge=True)
    results["dora"] = fitted(job(adapted(base(), use_dora=True), parallel="fsdp"))
    results["pissa"] = fitted(job(adapted(base(), **FROM_THE_BASE), parallel=SPLIT))
    recomputed = [GradientClipping(0.3), ActivationCheckpointing()]
    results["unbroken"] = fitted(with_dropout(folder, None))
    results["recomputed"] = fitted(with_dropout(folder, None, algorithms=recomputed))
    with_dropout(folder, runs / "dropout", max_duration="2ba").fit()
    results["resumed"] = fitted(with_dropout(folder, runs / "dropout", max_duration="4ba"))
    job(adapted(base()), parallel=SPLIT, run_dir=runs / "moved", max_duration="2ba").fit()
    results["moved"] = fitted(job(adapted(base("meta")), parallel="fsdp", run_dir=runs / "moved", max_duration="4ba"))
    return results


@pytest.fixture(scope="module")
def results(folder):
    return run_on(2, on_two, folder, timeout=300)


@pytest.mark.parametrize("mesh", ["fsdp", "tensor"])
def test_each_mesh_starts_trains_evaluates_and_exports_as_one_process_does(folder, results, mesh):
    start = from_base(folder, init_lora_weights=False, **COPIED).snapshot().weights
    (model := adapted(base(), **COPIED)).load_state_dict(start)
    expected = by_hand(model)(**batches()[0]).loss.item()
    for found in results:
        assert_same_bits(found[mesh]["start"], start)
        assert_close(found[mesh]["end"], dict(model.state_dict()))
        assert found[mesh]["loss"] == pytest.approx(expected, rel=1e-5)
        assert "Distinct tokens: on" in found[mesh]["explained"] and "Needed logits: on" in found[mesh]["explained"]
    adapter = peft.PeftModel.from_pretrained(base(), folder.parent / mesh)
    for loaded in (adapter, hf.AutoModelForCausalLM.from_pretrained(folder.parent / f"{mesh} merged")):
        assert loaded(**batches()[0]).loss.item() == pytest.approx(expected, rel=1e-5)


def test_what_the_refusals_advise_works(results):
    assert_close(results[0]["dora"], dict(by_hand(adapted(base(), use_dora=True)).state_dict()))
    assert_close(results[0]["pissa"], dict(by_hand(adapted(base(), **FROM_THE_BASE)).state_dict()))


def test_dropout_is_the_same_on_a_shared_input_and_independent_on_a_split_one(results):
    first, second = (found["masks"] for found in results)
    alike = {layer for layer in first if torch.equal(first[layer], second[layer])}
    assert alike == {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}
    assert first.keys() - alike == {"o_proj", "down_proj"}
    assert not torch.equal(first["q_proj"], first["k_proj"])


def test_a_split_run_with_dropout_resumes_and_recomputes_to_the_same_bits(results):
    for found in results:
        assert_same_bits(found["unbroken"], results[0]["unbroken"])
        assert_same_bits(found["resumed"], found["unbroken"])
        assert_same_bits(found["recomputed"], found["unbroken"])


def test_a_split_run_resumes_on_another_mesh(results):
    assert_close(results[0]["moved"], dict(by_hand(adapted(base())).state_dict()))
