import json

import pytest
import torch
import transformers as hf
from torch import nn

from stretto import Checkpoints, ConfigError, DataError, Loader, Trainer
from stretto.data import Mixture
from stretto.evaluators import Generate
from tests.hugging_face.tiny import build, trainer_for
from tests.processes import rank
from tests.support import metrics_lines

PROMPTS = ["a b c d", "e", "f a", "b b e", "c", "d f a b c", "e e"]
SAMPLES = [{"prompt": prompt, "answers": [f"{index}", "x"]} for index, prompt in enumerate(PROMPTS)]
OPTIONS = {"max_new_tokens": 4, "suppress_tokens": [0, 2, 3, 4]}


def words():
    tokens = ["[PAD]", "[SEP]", "[UNK]", "[CLS]", "[MASK]", *"abcdef"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return hf.BertTokenizer(vocab=vocabulary, model_input_names=["input_ids", "attention_mask"])


def talkative(task):
    """With weights large enough that the answer depends on the prompt."""
    return build(task, **{"initializer_range": 1.0} if task == "causal" else {"initializer_factor": 5.0}, seed=1)


def one_at_a_time(model):
    tokenizer, texts = words(), []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        (tokens,) = model.eval().generate(**inputs, **OPTIONS)
        start = 0 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
        texts.append(tokenizer.decode(tokens[start:], skip_special_tokens=True))
    assert len(set(texts)) > 1
    return texts


def lengths(texts, samples):
    return [len(text) for text in texts]


def padded(side):
    return lambda rows: words()([row["prompt"] for row in rows], padding=True, padding_side=side, return_tensors="pt")


def evaluated(model, prompts, score=lengths, parallel="auto", **options):
    evaluators = {"texts": Generate(prompts, words(), score, **OPTIONS | options)}
    return Trainer(model=model, evaluators=evaluators, device="cpu", parallel=parallel).evaluate()


def check_each_prompt_is_scored_once(task, prompts, parallel="auto"):
    calls, texts = [], one_at_a_time(talkative(task))

    def score(texts, samples):
        calls.append((texts, samples))
        return {"length": torch.tensor(lengths(texts, samples)), "distinct": len(set(texts))}

    results = evaluated(talkative(task), prompts, score, parallel)
    assert calls == [(texts, SAMPLES)] * (rank() == 0)
    assert results == {"eval/texts/length": sum(map(len, texts)) / 7, "eval/texts/distinct": len(set(texts))}


LOADERS = {
    "text": Loader(SAMPLES, 2),
    "tokens": Loader(SAMPLES, 3, collate_fn=padded("left")),
    "columns": [{key: [each[key] for each in part] for key in SAMPLES[0]} for part in (SAMPLES[:4], SAMPLES[4:])],
}


def check_all(layouts):
    for parallel in layouts:
        for task in ("causal", "seq2seq"):
            for prompts in LOADERS.values():
                check_each_prompt_is_scored_once(task, prompts, parallel)


def test_the_texts_are_those_of_one_prompt_at_a_time():
    check_all(["auto"])


def test_the_score_chooses_the_best_checkpoint_and_samples_are_logged(tmp_path):
    evaluators = {"length": Generate(Loader(SAMPLES, 4), words(), lengths, rows=3, **OPTIONS)}
    policy = Checkpoints(best="eval/length", mode="max")
    options = {"eval_interval": "1ba", "run_dir": tmp_path, "checkpoints": policy}
    trainer = trainer_for(talkative("causal"), "causal", evaluators=evaluators, **options)
    trainer.fit()
    lines = metrics_lines(tmp_path)
    assert trainer.evaluate(weights="best")["eval/length"] == max(line["eval/length"] for line in lines)
    table = json.loads((tmp_path / lines[-1]["media_files"][0]["file"]).read_text())
    texts = one_at_a_time(trainer.state.model)
    assert table == [SAMPLES[row] | {"generated": texts[row], "score": len(texts[row])} for row in range(3)]


def test_several_texts_for_each_prompt_from_a_part_of_the_model():
    def prompts_match(texts, samples):
        return [sample["prompt"] for sample in samples] == [prompt for prompt in PROMPTS for _ in range(2)]

    options = {"module": "policy", "do_sample": True, "num_return_sequences": 2}
    model = nn.ModuleDict({"policy": talkative("causal")})
    assert evaluated(model, Loader(PROMPTS, 3), prompts_match, **options) == {"eval/texts": 1}


@pytest.mark.parametrize(
    ("prompts", "score", "error", "message"),
    [
        (Loader(SAMPLES, 3, collate_fn=padded("right")), lengths, DataError, "padded on the right"),
        ([{"input_ids": torch.tensor([[0, 5]])}], lengths, DataError, "no attention_mask"),
        (Loader([{"question": "a"}], 1), lengths, DataError, "can't find the prompts"),
        (PROMPTS, lengths, DataError, "can't find the prompts"),
        ([], lengths, DataError, "is an empty list"),
        (iter([PROMPTS]), lengths, ConfigError, "got an iterator"),
        (Loader(Mixture({"all": PROMPTS}, {"all": 1}), 3), lengths, ConfigError, "endless"),
        ([PROMPTS], lambda texts, samples: [1], ConfigError, r"gave \[1\] for 7 texts"),
    ],
)
def test_what_would_give_a_wrong_score_is_refused(prompts, score, error, message):
    with pytest.raises(error, match=message):
        evaluated(talkative("causal"), prompts, score)
