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
TWO_SIDED = {"vocab_size": 11, "d_model": 8, "init_std": 1.0} | {
    f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
}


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


def scored(model, prompts, tokenizer=None, **options):
    """The texts and the samples that the score is given."""
    calls = []
    evaluator = Generate(prompts, tokenizer or words(), lambda *given: calls.append(given) or 0, **OPTIONS | options)
    Trainer(model=model, evaluators={"texts": evaluator}, device="cpu").evaluate()
    return calls[0]


def decoded(tokens):
    return words().batch_decode(tokens, skip_special_tokens=True)


def test_chats_get_the_tokens_of_their_template_and_lose_their_last_answer():
    model, tokenizer = talkative("causal").eval(), words()
    tokenizer.bos_token = "[CLS]"
    tokenizer.chat_template = "[CLS] {% for m in messages %}{{ m.content }} {% endfor %}{{'f' * add_generation_prompt}}"
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(PROMPTS)]
    chats, expected = [turns[:1], turns[:3], turns[4:5]], []
    for chat in chats:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        expected += decoded(model.generate(**inputs, **OPTIONS)[:, inputs["input_ids"].shape[1] :])
    rendered = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    answered = [{"messages": [*chat, turns[1]]} for chat in chats]
    for rows in (chats, rendered, [{"prompt": chat} for chat in chats], answered):
        texts, samples = scored(model, Loader(rows, 3), tokenizer)
        assert texts == expected
    assert [sample["completion"] for sample in samples] == ["e"] * 3


def test_the_tokenizers_end_token_stops_generation():
    model, tokenizer = talkative("causal"), words()
    texts = one_at_a_time(model)
    end = next(text.split()[0] for text in texts if len(set(text.split())) > 1)
    tokenizer.eos_token = end
    assert scored(model, Loader(SAMPLES, 4), tokenizer)[0] == [text.split(end)[0].strip() for text in texts]


def test_training_rows_are_cut_before_their_answers():
    model, rows = talkative("causal"), []
    for prompt in PROMPTS:
        ids = words().encode(prompt)
        rows.append({"input_ids": [*ids, 5, 6], "labels": [-100] * len(ids) + [5, 6]})
    texts, samples = scored(model, Loader(rows, 4, collate_fn=hf.DataCollatorForSeq2Seq(words())))
    assert texts == one_at_a_time(model)
    assert [(sample["prompt"], sample["completion"]) for sample in samples] == [(text, "a b") for text in PROMPTS]
    with pytest.raises(DataError, match="labels from its first token"):
        scored(model, [{"input_ids": torch.tensor([[5, 6]]), "labels": torch.tensor([[5, 6]])}])


def test_a_decoder_gets_its_prompt_but_not_its_labels():
    torch.manual_seed(0)  # BART's decoder starts with the end token.
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 1, "forced_eos_token_id": None}
    model = hf.BartForConditionalGeneration(hf.BartConfig(**TWO_SIDED, **tokens)).eval()
    ids = torch.tensor([[5, 6, 7], [8, 9, 10]])
    prompt, labels = torch.tensor([[1, 9, 8], [1, 5, 7]]), torch.tensor([[9, 8, 1], [5, 7, 1]])
    options = {"no_repeat_ngram_size": 1}  # So that the text is sure to depend on the decoder's prompt.
    prompted = decoded(model.generate(ids, decoder_input_ids=prompt, **OPTIONS, **options)[:, 3:])
    plain = decoded(model.generate(ids, **OPTIONS, **options))
    assert prompted != plain
    assert scored(model, [{"input_ids": ids, "decoder_input_ids": prompt}], **options)[0] == prompted
    assert scored(model, [{"input_ids": ids, "decoder_input_ids": prompt, "labels": labels}], **options)[0] == plain


def test_whisper_hears_its_audio():
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 3}
    torch.manual_seed(0)
    config = hf.WhisperConfig(**TWO_SIDED, **tokens, num_mel_bins=4, max_source_positions=3, begin_suppress_tokens=None)
    model, audio = hf.WhisperForConditionalGeneration(config).eval(), 5 * torch.randn(8, 4, 6)
    expected = decoded(model.generate(audio, **OPTIONS))
    assert len(set(expected)) > 1
    assert scored(model, Loader([{"input_features": clip, "answer": "a"} for clip in audio], 8))[0] == expected


def test_a_captioning_model_needs_no_text():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = sizes | {"image_size": 4, "patch_size": 4}
    torch.manual_seed(0)
    config = hf.GitConfig(
        vision_config=vision, **sizes, vocab_size=11, bos_token_id=3, eos_token_id=1, initializer_range=1.0
    )
    model, pixels = hf.GitForCausalLM(config).eval(), torch.randn(8, 3, 4, 4)
    expected = decoded(model.generate(pixel_values=pixels, **OPTIONS))
    seen = []
    model.git.image_encoder.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    assert scored(model, Loader([{"pixel_values": image} for image in pixels], 8))[0] == expected
    assert torch.equal(seen[0], pixels)


def test_a_vision_model_sees_its_images():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    vision = hf.CLIPVisionConfig(**sizes, image_size=4, patch_size=4)
    text = hf.LlamaConfig(**sizes, vocab_size=11, eos_token_id=1, initializer_range=1.0)
    torch.manual_seed(0)
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=4, image_seq_length=1)
    model, pixels = hf.LlavaForConditionalGeneration(config).eval(), torch.randint(256, (8, 3, 4, 4), dtype=torch.uint8)
    images = hf.CLIPImageProcessor(size={"shortest_edge": 4}, crop_size=4)
    processor = hf.LlavaProcessor(images, words(), patch_size=4, image_token="[MASK]")
    inputs = processor(text=["[MASK] a"] * 8, images=list(pixels), return_tensors="pt")
    expected = decoded(model.generate(**inputs, **OPTIONS)[:, 4:])
    assert len(set(expected)) > 1
    assert scored(model, [inputs])[0] == expected
    rows = [{"prompt": "[MASK] a", "image": image} for image in pixels]
    assert scored(model, Loader(rows, 8), processor)[0] == expected
