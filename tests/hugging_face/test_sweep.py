"""A sample of scripts/sweep_transformers.py, with a case or more of each kind."""

import pytest

from tests.hugging_face.zoo import CASES, KINDS, RIGHT, WARNED, WRONG, judge, judge_on, verdict

SAMPLE = [
    "LlamaForCausalLM",
    "BartForCausalLM",
    "MixtralForCausalLM",
    "BertForMaskedLM",
    "T5ForConditionalGeneration",
    "GPT2ForSequenceClassification",
    "BertForTokenClassification",
    "RobertaForSequenceClassification",
    "BertForMultipleChoice",
    "BertForQuestionAnswering:all-answered",
    "ViTForImageClassification",
    "SegformerForSemanticSegmentation",
    "Wav2Vec2ForCTC",
    "CLIPModel",
    "MixtralForCausalLM:router",
    "BertForQuestionAnswering",
]


@pytest.mark.parametrize("name", SAMPLE)
def test_a_split_batch_gives_the_unsplit_gradient(name):
    result = judge(name)
    assert result.verdict == RIGHT, f"The error is {result.error:.1e}. {result.detail}"


def test_the_sample_has_every_kind_and_the_sweep_has_seventy_classes():
    assert {CASES[name][0] for name in SAMPLE} == set(KINDS)
    assert len(CASES) == sum(map(len, KINDS.values()))
    assert len({name.partition(":")[0] for name in CASES}) >= 70


def test_two_processes_give_the_unsplit_gradient():
    results = judge_on(2, ["LlamaForCausalLM", "MixtralForCausalLM:router", "CLIPModel"])
    assert [result.verdict for result in results] == [RIGHT] * 3, results


def test_a_wrong_gradient_and_a_warning_both_fail():
    assert [verdict(9e-5, warned) for warned in (False, True)] == [RIGHT, WARNED]
    for error in (2e-4, float("nan")):
        assert [verdict(error, warned) for warned in (False, True)] == [WRONG, WRONG]
