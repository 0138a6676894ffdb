"""The blocks of a model run on the distinct tokens, and training gives a plain loop's weights."""

import copy
import pickle
from functools import partial

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from stretto import Callback, ConfigError, Event, StateAccessError
from stretto.algorithms import StochasticDepth
from tests.hugging_face.zoo import RIGHT, judge
from tests.speedups.jobs import (
    chat_batch,
    chat_batches,
    language_model,
    logits_of,
    preference_loss,
    rows_seen,
    trained_as_by_hand,
    trainer_for,
)
from tests.support import Watch

ON = "Distinct tokens: on"
DISTINCT = 12 + 2 + 4 + 4
"""Of `chat_batch`: the first row, and what is new in each of the others."""


def test_each_distinct_token_is_computed_once():
    model = language_model()
    seen = rows_seen(model.model.layers[1].mlp.up_proj)
    said = trained_as_by_hand(model, chat_batches())
    assert seen[-3:] == [DISTINCT] * 3
    assert f"{ON}. {1 - DISTINCT / 48:.0%} of the tokens" in said


def test_speedups_can_be_turned_off():
    model = language_model()
    seen = rows_seen(model.model.layers[1].mlp.up_proj)
    assert "Speed-ups: off, because speedups=False" in trained_as_by_hand(model, chat_batches(), speedups=False)
    assert set(seen) == {48}


@pytest.mark.parametrize("padding", ["right", "left"])
@pytest.mark.parametrize(
    "name",
    [
        *["LlamaForCausalLM", "Qwen3ForCausalLM", "MistralForCausalLM:window", "Gemma3ForCausalLM:window"],
        *["Phi3ForCausalLM", "GPT2LMHeadModel", "GptOssForCausalLM:window", "BertForMaskedLM"],
    ],
)
def test_the_main_families_are_sped_up_and_get_the_plain_gradient(name, padding):
    result = judge(name, padding)
    assert (result.verdict, result.speedups) == (RIGHT, ("Distinct tokens", "Needed logits")), result


def test_an_objective_with_an_adapter_and_a_reference_gains_too():
    def objective(model, batch, state=None):
        with torch.no_grad(), model.disable_adapter():
            reference = preference_loss(model, batch)
        return preference_loss(model, batch) * reference

    model = peft.get_peft_model(language_model(), peft.LoraConfig(r=2, target_modules="all-linear"))
    said = trained_as_by_hand(model, chat_batches(), objective)
    assert ON in said
    assert "Needed logits: on" in said


@pytest.mark.parametrize("attention", ["eager", "sdpa", "whole rows"])
def test_a_window_that_only_a_later_batch_exceeds_is_kept(attention):
    hf.AttentionInterface.register("whole rows", sdpa_attention_forward)
    hf.AttentionMaskInterface.register("whole rows", sdpa_mask)
    model = language_model("MistralForCausalLM", sliding_window=14, attn_implementation=attention)
    said = trained_as_by_hand(model, [chat_batch(), chat_batch(1, (30, 5, 25, 20))])
    assert ON in said
    assert "ran plain" not in said


def test_a_key_left_in_an_old_config_does_not_turn_it_off():
    model = language_model()
    model.config.output_past = True
    assert ON in trained_as_by_hand(model, [chat_batch()])


def test_rows_that_are_padded_on_the_left_share_a_prefix_if_their_positions_agree():
    batches = chat_batches(left=True)
    batches = [batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(0)} for batch in batches]
    model = language_model("GPT2LMHeadModel")
    assert f"{1 - DISTINCT / 48:.0%} of the tokens" in trained_as_by_hand(model, batches)


def test_full_rows_share_a_prefix_with_no_mask():
    batches = [{"input_ids": batch["input_ids"], "labels": batch["labels"]} for batch in chat_batches(lengths=[8] * 4)]
    seen = rows_seen((model := language_model()).model.layers[1].mlp.up_proj)
    trained_as_by_hand(model, batches)
    prefixes = {tuple(row[:end]) for row in batches[-1]["input_ids"].tolist() for end in range(1, 9)}
    assert seen[-1] == len(prefixes) < 24


def test_padding_is_left_out_only_once_a_trial_has_had_some():
    model = language_model()
    seen = rows_seen(model.model.layers[1].mlp.up_proj)
    trained_as_by_hand(model, [*chat_batches(2, lengths=[8] * 4), *chat_batches(2)])
    assert 48 in seen[2 + 2 :]  # After the plain loop's two.
    assert seen[-1] == DISTINCT


class WeakConvolution(nn.Module):
    """Its link between tokens starts at zero, so that no comparison of results could find it."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.gain = inner, nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, hidden):
        return self.inner(hidden + self.gain * hidden.roll(1, 1))


def test_a_block_that_links_tokens_outside_attention_runs_plain():
    model = language_model()
    model.model.layers[1].mlp = WeakConvolution(model.model.layers[1].mlp)
    assert "LlamaDecoderLayer mixes tokens outside attention" in trained_as_by_hand(model, chat_batches())


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"]}, "Lfm2DecoderLayer"),
        ("MixtralForCausalLM", {"output_router_logits": True, "router_aux_loss_coef": 1.0}, "output_router_logits"),
        ("Llama4ForCausalLM", {"no_rope_layers": [1, 0], "intermediate_size_mlp": 8}, "numbers the tokens itself"),
    ],
)
def test_a_model_that_needs_its_rows_runs_plain(name, settings, reason):
    said = trained_as_by_hand(language_model(name, **settings), chat_batches())
    assert "Distinct tokens: off" in said
    assert reason in said


def test_a_decoder_that_attends_both_ways_shares_no_prefix():
    model = language_model("Gemma3ForCausalLM", use_bidirectional_attention=True)
    assert f"{ON}. {1 - 33 / 48:.0%}" in trained_as_by_hand(model, chat_batches())


def test_a_batch_with_labels_on_padding_runs_plain():
    batches = chat_batches()
    batches[2]["labels"][1, 5] = 2  # The last real token predicts it.
    assert "there are labels on padded places" in trained_as_by_hand(language_model(), batches)


def pooled_without_a_mask(model, batch, state=None):
    outputs = model(**batch, output_hidden_states=True)
    return outputs.loss + 1e-6 * outputs.hidden_states[1].mean()


def test_a_loss_that_reads_padding_however_faintly_runs_plain():
    said = trained_as_by_hand(language_model(), chat_batches(), pooled_without_a_mask)
    assert "the loss reads the outputs at padded places" in said


def test_hidden_states_are_the_plain_ones_at_real_places():
    def objective(model, batch, state=None):
        outputs = model(**batch, output_hidden_states=True)
        return outputs.loss + outputs.hidden_states[1][batch["attention_mask"].bool()].square().mean()

    assert ON in trained_as_by_hand(language_model(), chat_batches(), objective)


def test_an_objective_that_uses_the_cache_keeps_it():
    def objective(model, batch, state=None):
        ids, mask = batch["input_ids"], batch["attention_mask"]
        cache = model(input_ids=ids[:, :4], attention_mask=mask[:, :4]).get("cache")
        later = {"attention_mask": mask if cache is not None else mask[:, 4:], "labels": batch["labels"][:, 4:]}
        return model(input_ids=ids[:, 4:], cache=cache, **later).loss

    assert "Distinct tokens: off" in trained_as_by_hand(language_model(), chat_batches(), objective)


def test_a_hook_sees_the_usual_activations_from_the_step_in_which_it_is_added():
    model, shapes = language_model(), []

    def add_hook(state):
        if state.step == 2:
            model.model.layers[0].mlp.register_forward_hook(lambda *call: shapes.append(call[2].shape[:2]))

    said = trained_as_by_hand(model, chat_batches(), callbacks=Watch(Event.BATCH_START, add_hook))
    assert shapes == [(4, 12)]
    assert "would see other activations" in said


def test_noise_for_each_row_turns_it_off():
    trainer = trainer_for(language_model(), chat_batches(), algorithms=StochasticDepth(0.5, branches="*.mlp"))
    trainer.fit()
    assert "has been replaced" in trainer.explain()


def last_logits(state):
    return state.outputs.logits.detach()


def test_a_callback_that_reads_the_outputs_gets_the_plain_ones():
    model, batches = language_model(), chat_batches(1)
    expected, watch = logits_of(model, batches[0]), Watch(Event.AFTER_STEP, last_logits)
    assert "Watch reads the model's outputs" in trained_as_by_hand(model, batches, callbacks=watch)
    torch.testing.assert_close(watch.seen[0], expected.detach())


def test_a_callback_that_gets_at_the_outputs_unseen_is_told_what_to_pass():
    class Indirect(Callback):
        field = "OUTPUTS"

        def after_step(self, state, logger):
            getattr(state, self.field.lower())

    with pytest.raises(StateAccessError, match="Pass speedups=False"):
        trainer_for(language_model(), chat_batches(), callbacks=Indirect()).fit()


def test_a_plug_ins_own_call_of_the_model_is_plain():
    model, batches = language_model(), chat_batches(1)
    watch = Watch(Event.BEFORE_FORWARD, lambda state: logits_of(state.model, state.batch).detach())
    expected = logits_of(model, batches[0]).detach()
    assert ON in trained_as_by_hand(model, batches, callbacks=watch)
    assert torch.equal(watch.seen[0], expected)


def test_the_model_and_transformers_are_left_as_they_were():
    model = language_model()
    attributes = [set(vars(module)) for module in model.modules()]
    watch = Watch(Event.BEFORE_STEP, lambda state: pickle.loads(pickle.dumps(copy.deepcopy(state.model))))
    trainer_for(model, chat_batches(), callbacks=watch).fit()
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert "get_interface" not in vars(ALL_ATTENTION_FUNCTIONS)
    assert logits_of(watch.seen[0], chat_batch()).shape == logits_of(model, chat_batch()).shape == (4, 12, 24)


def test_a_trial_whose_padded_row_has_no_target_proves_nothing():
    """A span's start is a softmax over the whole row. The shortest row's answer is out of range, and so is ignored."""
    model = language_model("BertForQuestionAnswering")
    spans = dict.fromkeys(["start_positions", "end_positions"], torch.tensor([1, 99, 2, 3]))
    batches = [{name: batch[name] for name in ("input_ids", "attention_mask")} | spans for batch in chat_batches()]
    trained_as_by_hand(model, batches)
    found = trainer_for(model, None).evaluate(batches[:1])["eval/loss"]
    assert found == pytest.approx(model.eval()(**batches[0]).loss.item(), rel=1e-6)


def test_a_callback_that_reads_the_outputs_only_in_evaluation_leaves_training_fast():
    class Collector(Callback):
        def batch_end(self, state, logger):
            logger.log_metrics({"seen": state.step})

        def eval_batch_end(self, state, logger):
            self.keep(state)

        def keep(self, state):
            self.logits = last_logits(state)

    model, batches, collector = language_model(), chat_batches(1), Collector()
    assert ON in trained_as_by_hand(model, batches, eval_dataloader=batches, callbacks=collector)
    torch.testing.assert_close(collector.logits, logits_of(model, batches[0]).detach())


def test_a_model_that_changes_between_two_fits_is_tried_again():
    model = language_model()
    stopper = Watch(Event.BATCH_END, lambda state: state.request_stop())
    trainer = trainer_for(model, chat_batches(), callbacks=stopper)
    trainer.fit()
    model.model.layers[1].mlp = WeakConvolution(model.model.layers[1].mlp)
    trainer.fit()
    assert "mixes tokens outside attention" in trainer.explain()


def test_a_hook_is_shown_nothing_of_the_trial_and_the_trial_waits_for_it_to_go():
    model, seen = language_model(), []
    hook = model.model.layers[0].mlp.register_forward_hook(lambda *call: seen.append(call[2]))
    trainer = trainer_for(model, chat_batches(), callbacks=Watch(Event.BATCH_END, stop_after_one))
    trainer.fit()
    assert all(output.shape[1] == 12 and output.isfinite().all() for output in seen)
    hook.remove()
    trainer.fit()
    assert ON in trainer.explain()


def stop_after_one(state):
    if state.step == 1:
        state.request_stop()


def test_copies_of_a_row_get_their_own_dropout():
    gaps = []

    def objective(model, batch, state):
        first, second = logits_of(model, {name: field.repeat(2, 1) for name, field in batch.items()})[:, :5].chunk(2)
        gaps.append((first - second).abs().amax(-1))
        return first.square().mean() + gaps[-1].mean()

    trainer = trainer_for(language_model("GPT2LMHeadModel", resid_pdrop=0.2), chat_batches(1), objective=objective)
    trainer.fit()
    assert ON in trainer.explain()
    assert gaps[-1].all()


def sharing_only_later():
    return [chat_batch(lengths=(5, 12, 9, 7), prompt=0), *chat_batches(2)]


def test_a_call_that_makes_a_decoder_attend_both_ways_shares_no_prefix():
    def objective(model, batch, state=None):
        loss = model(**batch).loss
        encoded = model.model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], is_causal=False)
        return loss + encoded.last_hidden_state[:, :5, 0].square().mean()

    assert ON in trained_as_by_hand(language_model(), sharing_only_later(), objective)


class WithRowMean(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids):
        return self.inner(ids) + self.inner(ids).mean(1, keepdim=True)


def test_an_embedding_of_the_users_shares_no_prefix():
    model = language_model()
    model.model.embed_tokens = WithRowMean(model.model.embed_tokens)
    assert ON in trained_as_by_hand(model, sharing_only_later())


def test_a_cache_that_was_not_asked_for_is_never_silently_empty():
    def objective(model, batch, state=None, **options):
        ids = batch["input_ids"]
        if ids.shape[1] == 12:
            return model(**batch).loss
        cache = model(input_ids=ids[:, :4], **options).cache
        return model(input_ids=ids[:, 4:], cache=cache, labels=ids[:, 4:]).loss

    batches = [chat_batch(), chat_batch(1, [8] * 4)]
    with pytest.raises((ConfigError, AttributeError), match="Pass use_cache=True"):
        trainer_for(language_model(), batches, objective=objective).fit()
    assert ON in trained_as_by_hand(language_model(), batches, partial(objective, use_cache=True))
    trained_as_by_hand(language_model(), batches[::-1], objective)
