"""LoRA over a base that bitsandbytes has quantized."""

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

from stretto import CheckpointError, Checkpoints, ConfigError, Loader, Rollback, Trainer
from stretto.algorithms import EMA
from tests.hugging_face.tiny import VOCABULARY, collate, examples
from tests.support import Watch, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")
FORMATS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "double": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    for seed in (0, 1):
        torch.manual_seed(seed)
        hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, **sizes)).save_pretrained(folder / str(seed))
    return folder


def qlora(bases, kind, seed=0):
    config = hf.BitsAndBytesConfig(**FORMATS[kind])
    base = hf.AutoModelForCausalLM.from_pretrained(bases / str(seed), quantization_config=config, device_map="cpu")
    torch.manual_seed(0)
    return get_peft_model(base, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))


def make_run(model, steps, **arguments):
    data = Loader(examples("causal"), 4, collate_fn=collate)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.01)
    defaults = {"train_dataloader": data, "max_duration": f"{steps}ba", "progress": False}
    return Trainer(model=model, optimizers=optimizer, **defaults | arguments)


def logits(model):
    with torch.no_grad():
        return model.eval()(**collate(examples("causal"))).logits


@pytest.mark.parametrize("kind", FORMATS)
def test_a_quantized_run_that_averages_and_evaluates_resumes_to_the_bits_of_one_that_does_neither(
    bases, tmp_path, kind
):
    plain, evaluation = make_run(qlora(bases, kind), 4), Loader(examples("causal"), 4, collate_fn=collate)
    plain.fit()
    for start, steps in [(0, 2), (2, 4)]:
        trainer = make_run(
            qlora(bases, kind),
            steps,
            run_dir=tmp_path,
            algorithms=[EMA(0.5)],
            eval_dataloader=evaluation,
            eval_interval="1ba",
            checkpoints=Checkpoints(every="1ba", best="eval/loss", mode="max"),
        )
        assert trainer.state.step == start
        trainer.fit()
        if not start:
            early = trainer.evaluate(weights="best")["eval/loss"]
    assert trainer.evaluate(weights="best")["eval/loss"] == early > trainer.evaluate()["eval/loss"]
    assert_same_bits(trainer.state.model.state_dict(), plain.state.model.state_dict())
    assert torch.equal(logits(trainer.state.model), logits(plain.state.model))
    # The quantized weights are stored once, and not in each checkpoint.
    (frozen,) = (tmp_path / "checkpoints").glob("frozen-*")
    assert all(file.stat().st_size < frozen.stat().st_size for file in tmp_path.glob("checkpoints/*/weights-*"))


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_quantized_run_rolls_back(bases, tmp_path, kind):
    def train(run_dir, steps, rollback):
        def ask(state):
            if rollback and state.step == 4 and not (run_dir / "rollbacks").exists():
                state.request_rollback()

        same_batch = Loader(examples("causal"), 7, collate_fn=collate)
        policy = Checkpoints(every="1ba", keep=None, rollback=rollback)
        trainer = make_run(
            qlora(bases, kind),
            steps,
            run_dir=run_dir,
            callbacks=[Watch("batch_end", ask)],
            train_dataloader=same_batch,
            checkpoints=policy,
            log_interval="1ba",
        )
        trainer.fit()
        return trainer.state.model.state_dict()

    rolled_back = train(tmp_path / "spoilt", 8, Rollback(back="1ba", skip="1ba"))
    assert (tmp_path / "spoilt" / "rollbacks").exists()
    assert_same_bits(rolled_back, train(tmp_path / "clean", 8, None))


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_weights_from_brings_the_scales_with_the_quantized_weights(bases, tmp_path, kind):
    trained = make_run(qlora(bases, kind), 2, run_dir=tmp_path)
    trained.fit()
    started = make_run(qlora(bases, kind, seed=1), 2, checkpoints=Checkpoints(weights_from=tmp_path))
    assert torch.equal(logits(started.state.model), logits(trained.state.model))


def test_another_base_whose_quantization_constants_can_not_be_replaced_is_refused(bases, tmp_path):
    make_run(qlora(bases, "double"), 1, run_dir=tmp_path).fit()
    with pytest.raises(CheckpointError, match="(?s)from another model.*quant_state"):
        make_run(qlora(bases, "double", seed=1), 2, checkpoints=Checkpoints(weights_from=tmp_path))


def test_weights_that_were_repacked_for_inference_are_refused(bases):
    model = qlora(bases, "nf4")
    layer = next(module for module in model.modules() if hasattr(module, "support_avx512bf16_for_cpu"))
    layer.support_avx512bf16_for_cpu = layer.weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(ConfigError, match="repacked the weights of .*q_proj"):
        make_run(model, 1)
