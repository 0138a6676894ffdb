import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn

from stretto import Event, Loader
from stretto.data import Packed
from stretto.integrations.packing import documents_apart
from tests.hugging_face.tiny import LENGTHS, build, examples, loss_by_hand, sgd, trainer_for
from tests.support import Watch, assert_same_bits

pytestmark = pytest.mark.filterwarnings("error:position_ids", "ignore:fan_in_fan_out")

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


@pytest.mark.parametrize(
    ("kind", "layers"), [("bloom", None), ("lfm2", ["conv", "full_attention"]), ("lfm2", ["full_attention"] * 2)]
)
def test_a_model_is_warned_of_just_if_it_lets_one_document_reach_the_next(kind, layers, recwarn):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=int(IDS.max()) + 3, num_hidden_layers=2, layer_types=layers, initializer_range=0.5, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    alone = torch.cat([model(ids[None]).logits for ids in DOCUMENTS], dim=1)
    leaks = not torch.allclose(packed(model).predict([PACKED])[0].logits, alone, atol=1e-4)
    assert sum("attend to each other" in str(each.message) for each in recwarn) == leaks


def test_asking_for_a_cache_of_packed_documents_is_warned_of_once():
    with pytest.warns(UserWarning, match="documents attend to each other") as said:
        packed(build("causal"), PACKED | {"use_cache": True}, max_duration="3ba").fit()
    assert sum("position_ids" in str(each.message) for each in said) == 1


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


def test_several_packed_rows_under_flash_attention_are_warned_of():
    from transformers.modeling_flash_attention_utils import _is_packed_sequence

    rows = {name: each.repeat(2, 1) for name, each in PACKED.items()}
    assert _is_packed_sequence(POSITIONS, 1) and not _is_packed_sequence(rows["position_ids"], 2)
    (model := build("causal")).config._attn_implementation = "flash_attention_2"
    model.forward = lambda **_: None  # There is no such kernel for the CPU.
    with documents_apart([model]):
        model(**PACKED)
        with pytest.warns(UserWarning, match="FlashAttention on several rows"):
            model(**rows)
