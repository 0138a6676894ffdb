import copy

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import TensorDataset

from stretto import ConfigError, Event, Loader
from stretto.algorithms import ChunkedLoss, LabelSmoothing
from stretto.functional.chunked_loss import apply_chunked_loss
from stretto.parallel import FSDP
from tests.hugging_face import tiny
from tests.networks import seeded
from tests.objective.reference import one_step, plain_step
from tests.processes import run_on
from tests.support import Watch, make_trainer

SMALL = {"vocab_size": tiny.VOCABULARY, "hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}


def adapted(**options):
    return peft.get_peft_model(hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)), peft.LoraConfig(r=2, **options))


MODELS = {
    "tied": lambda: tiny.build("causal"),
    "capped": lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**SMALL, head_dim=4, final_logit_softcapping=0.05)),
    "scaled": lambda: hf.CohereForCausalLM(hf.CohereConfig(**SMALL, logit_scale=3.0)),
    "lora on the head": lambda: adapted(target_modules=["q_proj", "lm_head"]),
    "saved head": lambda: adapted(target_modules=["q_proj"], modules_to_save=["lm_head"]),
}


def assert_same_weights(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=2e-6, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*(embedding|tie)")
@pytest.mark.parametrize("name", MODELS)
def test_a_hugging_face_model_gets_the_weights_of_a_plain_loop_on_unsplit_batches(name):
    model = seeded(MODELS[name])
    reference = copy.deepcopy(model)
    optimizer, rows = tiny.sgd(reference), tiny.examples("causal")
    for start in (0, 3, 6):
        optimizer.zero_grad()
        reference(**tiny.collate(rows[start : start + 3])).loss.backward()
        optimizer.step()
    options = {"train_dataloader": tiny.loader("causal"), "max_duration": "1ep", "optimizers": tiny.sgd}
    trainer = tiny.trainer_for(model, "causal", algorithms=[ChunkedLoss(chunks=3)], grad_accum=2, **options)
    trainer.fit()
    assert_same_weights(model, reference)
    assert trainer.state.eval_metrics["eval/loss"] == pytest.approx(tiny.loss_by_hand(reference, "causal").item(), 1e-5)
    prompt = {"input_ids": torch.tensor([[3, 4]]), "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(**prompt), reference.generate(**prompt))


def test_label_smoothing_reaches_the_chunks():
    models = [tiny.build("causal") for _ in range(2)]
    for model, more in zip(models, ([ChunkedLoss()], []), strict=True):
        options = {"max_duration": "2ba", "optimizers": tiny.sgd, "eval_dataloader": None}
        tiny.trainer_for(model, "causal", algorithms=[LabelSmoothing(0.3), *more], **options).fit()
    assert_same_weights(*models)


CLASSES, WEIGHTS = 50, torch.linspace(0.5, 2, 50)


def scaled_in_place(logits, targets):
    other = logits
    other /= 3
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


LOSSES = {
    "flat": lambda x, y: F.cross_entropy(x.view(-1, x.size(-1)), y.view(-1)),
    "shifted": lambda x, y: F.cross_entropy(x[..., :-1, :].contiguous().reshape(-1, CLASSES), y[:, 1:].flatten()),
    "transposed": lambda x, y: F.cross_entropy(x.transpose(1, 2), y, WEIGHTS, label_smoothing=0.1),
    "unreduced": lambda x, y: nn.CrossEntropyLoss(reduction="none")(x.permute(0, 2, 1), y)[1].mean(),
    "masked": lambda x, y: F.cross_entropy(x[y > 9], y[y > 9], reduction="sum"),
    "fewer classes": lambda x, y: F.cross_entropy(x[:, :, :40].flatten(0, 1), y.flatten().clamp(max=39)),
    "capped": lambda x, y: F.cross_entropy((2 * torch.tanh(x.float() / 2) + WEIGHTS).flatten(0, -2), y.flatten()),
    "in place": scaled_in_place,
    "no terms": lambda x, y: F.cross_entropy(x.flatten(0, 1), torch.full_like(y, -100).flatten(), label_smoothing=0.1),
}


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


def pair():
    reference = seeded(lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, CLASSES)))
    model, draw = copy.deepcopy(reference), torch.Generator().manual_seed(0)
    apply_chunked_loss(model, "1")
    targets = torch.randint(CLASSES, (4, 8), generator=draw)
    targets[0, 2:] = -100
    return model, reference, torch.randn(4, 8, 2, generator=draw), targets


def gradients(model, loss):
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_and_its_gradients_are_torchs_with_no_tensor_larger_than_a_chunk(name):
    model, reference, inputs, targets = pair()
    with Largest() as largest:
        found = gradients(model, LOSSES[name](model(inputs), targets))
    torch.testing.assert_close(found, gradients(reference, LOSSES[name](reference(inputs), targets)), equal_nan=True)
    assert largest.elements <= targets.numel() * CLASSES / 8


def test_the_head_keeps_the_precision_that_it_was_called_in():
    model, reference, inputs, targets = pair()
    with torch.autocast("cpu", torch.bfloat16):
        outputs = model(inputs), reference(inputs)
    assert outputs[0].dtype is torch.bfloat16
    torch.testing.assert_close(*(LOSSES["flat"](each.float(), targets) for each in outputs))


def test_it_compiles_into_one_graph():
    model, reference, inputs, targets = pair()
    compiled = torch.compile(lambda: LOSSES["capped"](model(inputs), targets), backend="eager", fullgraph=True)
    expected = gradients(reference, LOSSES["capped"](reference(inputs), targets))
    torch.testing.assert_close(gradients(model, compiled()), expected)


@pytest.mark.parametrize("use", [lambda x: x.logsumexp(-1).mean(), lambda x: torch.cat([x, x]).std()])
def test_any_other_use_gets_the_whole_logits_and_a_warning(use):
    model, reference, inputs, _ = pair()
    with pytest.warns(UserWarning, match="whole logits, for `(logsumexp|cat)`"):
        found = gradients(model, use(model(inputs)))
    torch.testing.assert_close(found, gradients(reference, use(reference(inputs))))


def test_predictions_need_no_warning_and_eval_mode_gives_a_tensor():
    model, reference, inputs, _ = pair()
    assert torch.equal(model(inputs).argmax(-1), reference(inputs).argmax(-1))
    torch.testing.assert_close(model(inputs).detach(), reference(inputs))
    torch.testing.assert_close(model.eval()(inputs), reference(inputs))


def test_a_write_in_place_is_refused():
    model, _, inputs, _ = pair()
    with pytest.raises(ConfigError, match="in place"):
        model(inputs).clamp_(max=1)
    with pytest.raises(ConfigError, match="in place"):
        model(inputs)[..., 0] = 0


@pytest.mark.parametrize("head", [None, "nowhere", "1"])
def test_a_head_that_cannot_be_found_is_refused_with_a_suggestion(head):
    with pytest.raises(ConfigError, match=r'ChunkedLoss\(head="2"\)'):
        make_trainer(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)), algorithms=[ChunkedLoss(head)])


def shifted(outputs, labels):
    return F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def trained_weights(parallel, algorithms):
    """With the model's own loss; with one outside it; and with only the head to train."""
    found = []
    for loss, only_head in ((None, False), (shifted, False), (shifted, True)):
        model = tiny.build("causal", tie_word_embeddings=not only_head)
        model.transformer.requires_grad_(not only_head)
        options = {"optimizers": tiny.sgd, "max_duration": "1ep", "eval_dataloader": None, "grad_accum": 2}
        options["train_dataloader"] = tiny.loader("causal", size=6)  # The last batch leaves one process idle.
        trainer = tiny.trainer_for(model, "causal", loss=loss, parallel=parallel, algorithms=algorithms(), **options)
        trainer.fit()
        found.append(dict(trainer.snapshot().weights))
    return found


def chunked_on_both():
    return [trained_weights(parallel, lambda: [ChunkedLoss(chunks=2)]) for parallel in ("ddp", "fsdp")]


def test_several_processes_get_the_weights_of_one_without_it():
    expected = trained_weights("auto", list)
    for found in run_on(2, chunked_on_both)[0]:
        torch.testing.assert_close(found, expected, atol=2e-6, rtol=1e-4)


class Widest(TorchDispatchMode):
    """Notes the most rows of logits that any one operation has made."""

    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten._log_softmax.default and result.shape[-1] == 50:
            self.rows = max(self.rows, len(result))
        return result


def perplexity(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()).exp() / 50


def tagger():
    return seeded(lambda: nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 50)))


TAGGED = torch.randint(50, (2, 12, 8), generator=torch.Generator().manual_seed(0))


def whole_batch_step(parallel):
    widest = Widest()
    watch = [Watch(Event.BEFORE_FORWARD, lambda _: widest.__enter__())]
    watch.append(Watch(Event.AFTER_LOSS, lambda _: widest.__exit__(None, None, None)))
    options = {"algorithms": ChunkedLoss("3", chunks=2), "grad_accum": 3, "parallel": parallel, "callbacks": watch}
    taken, said = one_step(tagger(), Loader(TensorDataset(*TAGGED), 12), loss=perplexity, loss_over="batch", **options)
    return taken, said, widest.rows


@pytest.mark.parametrize(("processes", "parallel"), [(1, "auto"), (2, "ddp"), (2, FSDP(blocks=nn.Embedding))])
def test_a_loss_of_the_whole_batch_holds_no_more_logits_than_a_microbatchs_chunk(processes, parallel):
    expected = plain_step(tagger(), lambda model: perplexity(model(TAGGED[0]), TAGGED[1]))
    for taken, said, rows in run_on(processes, whole_batch_step, parallel):
        torch.testing.assert_close(taken, expected)
        assert said == [] and rows == TAGGED[0].numel() // (processes * 3 * 2)
