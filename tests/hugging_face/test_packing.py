import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn

from stretto import DataError, Event, Loader
from stretto.data import Packed
from stretto.integrations.packing import documents_apart
from tests.hugging_face.tiny import LENGTHS, build, examples, loss_by_hand, sgd, trainer_for
from tests.processes import run_on
from tests.support import Watch, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

DOCUMENTS = [each["input_ids"] for each in examples("causal")]
IDS, POSITIONS = torch.cat(DOCUMENTS)[None], torch.cat([torch.arange(length) for length in LENGTHS])[None]
PACKED = {"input_ids": IDS, "position_ids": POSITIONS, "labels": IDS.masked_fill(POSITIONS == 0, -100)}


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, labels, position_ids=None, attention_mask=None):
        return self.inner(input_ids, None, attention_mask, None, position_ids, labels=labels)


WRAPS = {
    "bare": lambda model: model,
    "lora": lambda model: peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")),
    "wrapper": Wrapper,
}


def packed(model, batch=PACKED, **arguments):
    return trainer_for(model, "causal", optimizers=sgd, train_dataloader=[batch], eval_dataloader=[batch], **arguments)


@pytest.mark.usefixtures("no_generated_code")
@pytest.mark.parametrize(("wrap", "compile"), [*((name, False) for name in WRAPS), ("lora", True)])
def test_packed_documents_give_what_each_gives_alone(wrap, compile):
    model = WRAPS[wrap](inner := build("causal", initializer_range=0.5))
    reference, trainer = copy.deepcopy(model), packed(model, compile=compile)
    alone = torch.cat([reference(input_ids=ids[None], labels=ids[None]).logits for ids in DOCUMENTS], dim=1)
    torch.testing.assert_close(trainer.predict([PACKED])[0].logits, alone)
    (loss := loss_by_hand(reference, "causal")).backward()
    sgd(reference).step()
    assert trainer.evaluate()["eval/loss"] == pytest.approx(loss.item(), rel=1e-5)
    trainer.fit()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert inner.config.use_cache and not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("stride", [1, 3])
def test_one_document_keeps_its_cache_and_its_attention(stride):
    model, ids = build("causal"), DOCUMENTS[0][None]
    batch = {"input_ids": ids, "position_ids": stride * torch.arange(ids.shape[1])[None], "labels": ids}
    expected = model(**batch).logits
    seen = Watch(Event.AFTER_FORWARD, lambda state: (state.outputs.logits, state.outputs.past_key_values))
    packed(model, batch, callbacks=seen).fit()
    ((logits, cache),) = seen.seen
    assert torch.equal(logits, expected) and cache.get_seq_length() == ids.shape[1]


def test_a_callback_can_generate_and_pickle_as_outside_fit():
    def generate(model):
        return model.generate(IDS[:, :3], max_new_tokens=4, min_new_tokens=4, do_sample=False)

    seen = Watch(Event.FIT_END, lambda state: (generate(state.model), pickle.loads(pickle.dumps(state.model))))
    packed(model := build("causal"), callbacks=seen).fit()
    assert_same_bits([seen.seen[0][0], generate(seen.seen[0][1])], [generate(model)] * 2)


def of_kind(kind, **settings):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(kind, vocab_size=13, num_hidden_layers=2, **sizes | settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bloom", {}),
        ("opt", {"ffn_dim": 8}),
        ("openai-gpt", {}),
        ("falcon", {}),
        ("roberta", {"is_decoder": True}),
        ("mixtral", {"num_local_experts": 3}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "initializer_range": 0.5}),
        ("lfm2", {"layer_types": ["full_attention"] * 2}),
    ],
)
def test_a_model_is_refused_just_if_packing_changes_its_outputs(kind, settings):
    model = of_kind(kind, **settings)
    alone = torch.cat([model(ids[None]).logits for ids in DOCUMENTS], dim=1)
    if torch.allclose(model(**PACKED, use_cache=False).logits, alone, atol=1e-5):
        torch.testing.assert_close(packed(model).predict([PACKED])[0].logits, alone)
    else:
        with pytest.raises(DataError, match="Pad the documents"):
            packed(model).predict([PACKED])


@pytest.mark.usefixtures("no_generated_code")
@pytest.mark.parametrize(("kind", "compile"), [("bloom", False), ("roberta", True)])
def test_the_refusal_comes_before_the_first_update_under_lora_too(kind, compile):
    model = WRAPS["lora"](of_kind(kind, is_decoder=True).train())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(DataError, match="Pad the documents"):
        packed(model, compile=compile).fit()
    assert_same_bits(model.state_dict(), before)


@pytest.mark.usefixtures("no_generated_code")
@pytest.mark.parametrize(("padding", "compile"), [((0, 0), True), ((0, 2), False), ((2, 0), False)])
def test_a_padding_mask_does_not_join_the_documents(padding, compile):
    batch = PACKED | {"attention_mask": torch.ones_like(IDS)}
    batch = {name: nn.functional.pad(rows, padding, value=-100 * (name == "labels")) for name, rows in batch.items()}
    reference = copy.deepcopy(model := build("causal", initializer_range=0.5))
    for _ in range(3):
        reference.zero_grad()
        loss_by_hand(reference, "causal").backward()
        sgd(reference).step()
    packed(model, batch, max_duration="3ba", compile=compile).fit()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-4, rtol=1e-4)


ONE_DOCUMENT = PACKED | {"position_ids": torch.arange(IDS.shape[1])[None]}


def packed_late(kind, last=PACKED, copies=1, **arguments):
    model = of_kind(kind, is_decoder=True, max_position_embeddings=64).train()
    data = [batch for batch in (ONE_DOCUMENT, ONE_DOCUMENT, last) for _ in range(copies)]
    return trainer_for(model, "causal", optimizers=sgd, train_dataloader=data, max_duration="1ep", **arguments)


@pytest.mark.usefixtures("no_generated_code")
def test_a_compiled_step_refuses_packed_batches_that_come_late():
    trainer = packed_late("roberta", compile=True)
    with pytest.raises(DataError, match="Pad the documents"):
        trainer.fit()
    assert trainer.state.timestamp.batch == 2


def train_sharded():
    with pytest.raises(DataError, match="Pad the documents"):
        packed_late("roberta", copies=2, parallel="fsdp").fit()
    weights = []
    for parallel in ("ddp", "fsdp"):  # Only one process ever has packed rows.
        trainer = packed_late("llama", [PACKED, ONE_DOCUMENT][torch.distributed.get_rank()], parallel=parallel)
        trainer.fit()
        weights.append(dict(trainer.snapshot().weights))
    return weights


def test_a_sharded_model_is_tried_too():
    torch.testing.assert_close(*run_on(2, train_sharded)[0])


def test_the_positions_of_padding_are_not_taken_for_packing():
    mask, model = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 0]]), of_kind("opt", ffn_dim=8)
    batch = {"input_ids": IDS[0, :8].view(2, 4), "attention_mask": mask}
    batch["position_ids"] = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
    with documents_apart([model]):
        found = model(**batch).logits
    assert torch.equal(found, model(**batch).logits)


@pytest.mark.parametrize(
    ("extra", "cause"), [({"use_cache": True}, "use_cache=True"), ({"attention_mask": POSITIONS != 1}, "gaps")]
)
def test_a_call_that_would_join_the_documents_is_refused(extra, cause):
    with pytest.raises(DataError, match=cause):
        packed(build("causal"), PACKED | extra).fit()


@pytest.mark.parametrize("grad_accum", [1, 2])
def test_packed_rows_train_as_the_documents_do_alone(grad_accum):
    reference = copy.deepcopy(model := build("causal", initializer_range=0.5))
    rows = Loader(Packed(examples("causal"), 12), batch_size=3)
    trainer = trainer_for(
        model, "causal", optimizers=sgd, train_dataloader=rows, eval_dataloader=rows, grad_accum=grad_accum
    )
    (loss := loss_by_hand(reference, "causal")).backward()
    sgd(reference).step()
    assert trainer.evaluate()["eval/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert trainer.fit().batch == 1
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_several_packed_rows_under_flash_attention_are_refused():
    from transformers.modeling_flash_attention_utils import _is_packed_sequence

    rows = {name: each.repeat(2, 1) for name, each in PACKED.items()}
    assert _is_packed_sequence(POSITIONS, 1) and not _is_packed_sequence(rows["position_ids"], 2)
    (model := build("causal")).config._attn_implementation = "flash_attention_2"
    with documents_apart([model]), pytest.raises(DataError, match="FlashAttention on several rows"):
        model(**rows)
