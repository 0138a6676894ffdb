"""A sample of scripts/sweep_transformers.py, with a case or more of each kind."""

import pytest

from tests.hugging_face.zoo import CASES, FALSE_ALARM, KINDS, RIGHT, SILENTLY_WRONG, WARNED, judge, verdict

SAMPLE = {
    "LlamaForCausalLM": RIGHT,
    "BartForCausalLM": RIGHT,
    "MixtralForCausalLM": RIGHT,
    "BertForMaskedLM": RIGHT,
    "T5ForConditionalGeneration": RIGHT,
    "GPT2ForSequenceClassification": RIGHT,
    "BertForTokenClassification": RIGHT,
    "RobertaForSequenceClassification": RIGHT,
    "BertForMultipleChoice": RIGHT,
    "BertForQuestionAnswering:all-answered": RIGHT,
    "ViTForImageClassification": RIGHT,
    "SegformerForSemanticSegmentation": RIGHT,
    "Wav2Vec2ForCTC": RIGHT,
    "CLIPModel": WARNED,
}


@pytest.mark.parametrize("name", SAMPLE)
def test_a_split_batch_gives_the_unsplit_gradient_or_a_warning(name):
    result = judge(name)
    assert result.verdict == SAMPLE[name], f"The error is {result.error:.1e}. {result.detail}"


def test_the_sample_has_every_kind_and_the_sweep_has_seventy_classes():
    assert {CASES[name][0] for name in SAMPLE} == set(KINDS)
    assert len(CASES) == sum(map(len, KINDS.values()))
    assert len({name.partition(":")[0] for name in CASES}) >= 70


def test_only_a_wrong_gradient_may_have_a_warning_and_it_must():
    assert [verdict(9e-5, warned) for warned in (False, True)] == [RIGHT, FALSE_ALARM]
    for error in (2e-4, float("nan")):
        assert [verdict(error, warned) for warned in (False, True)] == [SILENTLY_WRONG, WARNED]
