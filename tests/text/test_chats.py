import csv
import json
import pickle

import datasets
import pytest
import torch
import transformers
import trl
from torch.utils.data import ConcatDataset, Subset

from stretto import Loader, Trainer
from stretto.data import Mixture, Packed
from stretto.errors import ConfigError, DataError
from stretto.text import Chats, Preferences, tokenizing
from tests.processes import run_on
from tests.text.chat_tokenizers import TOOLS, assistant, make_tokenizer, template, user

SYSTEM = {"role": "system", "content": "Be brief."}
SKY = [user("What colour is the sky?"), assistant("It is blue.")]
ASKED = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nSky?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def tokenizer():
    return make_tokenizer(template("qwen2_5"), adds_start=True)


def questions(count):
    return [{"messages": [user(f"Question {row}"), assistant("the sky " * (row % 4 + 1))]} for row in range(count)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" if row else "\n" for row in rows))
    return path


def tiny_model(tokenizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))


def test_every_form_of_a_conversation_gives_the_same_sample(tokenizer):
    messages = [SYSTEM, user("Sky?"), assistant("Blue.")]
    shared = [{"from": "human", "value": "Sky?"}, {"from": "gpt", "value": "Blue."}]
    rows = [
        {"messages": messages, "id": 3},
        {"messages": json.dumps(messages)},
        {"messages": messages[1:], "system": "Be brief."},
        {"conversations": [{"from": "system", "value": "Be brief."}, *shared]},
        {"prompt": messages[:2], "completion": messages[2:]},
        {"prompt": messages[:2], "completion": "Blue."},
        {"instruction": "Sky?", "input": "", "output": "Blue.", "system": "Be brief.", "text": "Rendered elsewhere"},
    ]
    chats = Chats(rows, tokenizer)
    assert [chats.show(row) for row in range(len(rows))] == [ASKED + "⟦Blue.<|im_end|>\n⟧"] * len(rows)
    assert chats[-1]["input_ids"].tolist() == tokenizer.apply_chat_template(messages)["input_ids"]


def test_alpacas_input_follows_the_instruction_and_its_history_is_not_trained(tokenizer):
    row = {"instruction": "Add.", "input": "1 2", "output": 3, "history": [["Hi", "Hello"]]}
    assert (
        Chats([row], tokenizer)
        .show()
        .endswith(
            "Hi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"
            "<|im_start|>user\nAdd.\n\n1 2<|im_end|>\n<|im_start|>assistant\n⟦3<|im_end|>\n⟧"
        )
    )


def test_every_form_of_a_tool_call_gives_the_same_sample(tokenizer):
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    as_text = {**function, "arguments": '{"city":"Oslo"}'}
    result, turns = (
        {"role": "tool", "content": '{"degrees": 3}'},
        [("human", "Sky?"), ("function_call", json.dumps(function))],
    )
    turns.append(("observation", result["content"]))
    rows = [
        {"messages": [user("Sky?"), assistant("", tool_calls=[{"function": function}]), result], "tools": TOOLS},
        {
            "messages": [
                user("Sky?"),
                assistant(None, tool_calls=[{"function": as_text}]),
                {"role": "tool", "content": {"degrees": 3}},
            ],
            "tools": TOOLS,
        },
        {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": json.dumps(TOOLS)},
    ]
    expected = tokenizer.apply_chat_template(rows[0]["messages"], tools=TOOLS)["input_ids"]
    assert [sample["input_ids"].tolist() for sample in Chats(rows, tokenizer)] == [expected] * 3


def test_plain_text_has_one_start_token_and_one_end_token(tokenizer):
    rows = [{"text": "the sky"}, {"text": "<s>the sky</s>"}, {"prompt": "the", "completion": " sky"}]
    chats = Chats(rows, tokenizer)
    assert [chats.show(row) for row in range(3)] == ["⟦<s>the sky</s>⟧", "⟦<s>the sky</s>⟧", "<s>the⟦ sky</s>⟧"]


@pytest.mark.parametrize("name", ["smollm2", "smollm2_training"])
def test_train_on_and_weights_choose_the_answers(name):
    tokenizer, messages = (
        make_tokenizer(template(name)),
        [SYSTEM, user("Sky?"), assistant("A"), user("B"), assistant("C")],
    )
    last = ASKED + "A<|im_end|>\n<|im_start|>user\nB<|im_end|>\n<|im_start|>assistant\n⟦C<|im_end|>\n⟧"
    assert Chats([{"messages": messages}], tokenizer, train_on="last").show() == last
    assert Chats([{"prompt": messages[:4], "completion": messages[4:]}], tokenizer).show() == last
    whole = Chats([{"messages": messages}], tokenizer, train_on="all")[0]
    assert torch.equal(whole["labels"], whole["input_ids"])
    messages[2]["weight"] = 0
    assert Chats([{"messages": messages}], tokenizer).show() == last


def test_a_csv_file_is_read_under_other_names(tokenizer, tmp_path):
    with open(tmp_path / "sums.csv", "w", newline="") as file:
        csv.writer(file).writerows([["system", "question", "answer"], ["Be brief.", "Sky?", "007"]])
    chats = Chats(tmp_path / "sums.csv", tokenizer, columns={"instruction": "question", "output": "answer"})
    assert chats.show() == ASKED + "⟦007<|im_end|>\n⟧"


def test_show_keeps_escapes_from_the_terminal(tokenizer):
    assert Chats([{"text": "a\x1b[2J"}], tokenizer).show() == "⟦<s>a\\x1b[2J</s>⟧"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Sky?"}, "has question, but needs messages"),
        ({"prompt": "Sky?", "completion": None}, "has prompt, but needs"),
        ({"messages": []}, "one or more messages"),
        ({"messages": "Hello"}, "not valid JSON"),
        ({"messages": [user("Sky?")]}, "no assistant message"),
        ({"messages": [user("Sky?"), assistant(None)]}, "Message 2 of messages needs"),
        ({"messages": ["Sky?"]}, "Message 1 of messages needs"),
        ({"messages": [{"role": "User", "content": "Sky?"}]}, "the role 'User'"),
        ({"messages": [user([{"type": "image"}]), assistant("Blue")]}, "text parts"),
        ({"messages": [user("Sky?"), assistant("", tool_calls=[{}])]}, "no function name"),
        ({"messages": [user("Sky?"), assistant("", tool_calls=3)]}, "no function name"),
        ({"messages": [{"role": "narrator", "content": "Dusk"}, *SKY]}, "leaves out message 1"),
        ({"messages": SKY, "tools": "weather"}, "tools is text"),
        ({"text": ["Sky"]}, "text must be text"),
    ],
)
def test_a_bad_row_is_named_by_its_file_and_line(tokenizer, tmp_path, row, message):
    with pytest.raises(DataError, match=rf"chats.jsonl, line 3: .*{message}"):
        Chats(write(tmp_path / "chats.jsonl", [{"messages": SKY}, None, row]), tokenizer)


def test_conversations_need_a_template():
    with pytest.raises(ConfigError, match="no chat template"):
        Chats([{"messages": SKY}], make_tokenizer())


def test_long_rows_are_refused_dropped_or_cut(tokenizer, tmp_path):
    texts = [("the", " sky"), ("the", " sky" * 9), ("the" + " sky" * 4, " is")]
    path = write(tmp_path / "rows.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in texts])
    with pytest.raises(DataError, match="line 2: The row has 12 tokens.*2 of 3 rows"):
        Chats(path, tokenizer, max_length=6)
    with pytest.warns(UserWarning, match="leaves out 2 of 3 rows.*line 2"):
        assert len(Chats(path, tokenizer, max_length=6, too_long="drop")) == 1
    with pytest.warns(UserWarning, match="leaves out 1 of 3 rows.*line 3"):
        assert Chats(path, tokenizer, max_length=6, too_long="truncate").show(-1) == "<s>the⟦ sky sky sky sky⟧"


def test_a_dataset_with_nothing_to_train_on_is_an_error(tokenizer):
    with pytest.raises(DataError, match="token to train on. Raise max_length"):
        Chats(questions(3), tokenizer, max_length=8, too_long="truncate")
    with pytest.raises(DataError, match="token to train on. Every text is blank"):
        Chats([{"text": " "}, {"text": ""}], tokenizer)


def test_held_out_rows_share_no_prompt_with_the_rest_in_any_order(tokenizer):
    rows = [{"messages": [user(f"Q{row % 20}"), assistant(f"A{row}")]} for row in range(40)]
    rows += [{"messages": [user("Hi"), assistant(f"A{row}")]} for row in range(20)]

    def prompts(part):
        return {part.show(row).split("⟦")[0] for row in range(len(part))}

    chats, backwards = Chats(rows, tokenizer, held_out=0.1), Chats(rows[::-1], tokenizer, held_out=6)
    assert (len(chats), len(chats.held_out)) == (54, 6)
    assert not prompts(chats) & prompts(chats.held_out)
    assert prompts(chats.held_out) == prompts(backwards.held_out)
    with pytest.raises(DataError, match="leaves nothing to train on"):
        Chats(rows[40:], tokenizer, held_out=0.1)


def test_rows_are_tokenized_again_only_if_their_tokens_may_differ(tokenizer, tmp_path, monkeypatch):
    calls, encode = [], tokenizing._Encoder.encode
    monkeypatch.setattr(tokenizing._Encoder, "encode", lambda self: calls.append(1) or encode(self))
    path = write(tmp_path / "chats.jsonl", questions(3))
    Chats(path, tokenizer)
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=2)
    Chats(write(tmp_path / "copy.jsonl", questions(3)), tokenizer, max_length=500, held_out=1)
    assert len(calls) == 1
    Chats(path, tokenizer, train_on="all")
    Chats(write(path, questions(4)), tokenizer)
    tokenizer.add_tokens(["Question"])
    Chats(path, tokenizer)
    tokenizer.chat_template = template("smollm2")
    assert "SmolLM" in Chats(path, tokenizer).show()
    assert len(calls) == 5


def tokenize_and_count(path, cache):
    datasets.config.HF_DATASETS_CACHE = cache
    calls, encode = [], tokenizing._Encoder.encode
    tokenizing._Encoder.encode = lambda self: calls.append(1) or encode(self)
    return Chats(path, make_tokenizer(template("smollm2"))).show(-1), len(calls)


@pytest.mark.slow
def test_one_of_several_processes_tokenizes(tmp_path, cache):
    shown, calls = zip(
        *run_on(2, tokenize_and_count, write(tmp_path / "chats.jsonl", questions(600)), cache), strict=True
    )
    assert shown[0] == shown[1] and "Question 599" in shown[0]
    assert sum(calls) == 1


def test_the_tokens_stay_on_disk(tokenizer):
    few, many = (len(pickle.dumps(Chats([{"text": "the sky " * words}] * 20, tokenizer))) for words in (1, 1000))
    assert many - few < 100


def test_a_loader_pads_with_the_datasets_own_collate(tokenizer):
    chats, other = Chats(questions(2), tokenizer), Chats(questions(3), tokenizer)
    expected = tokenizer.pad([{"input_ids": sample["input_ids"]} for sample in chats], return_tensors="pt")
    for dataset in (chats, Subset(other, [0, 1]), ConcatDataset([Subset(chats, [0]), Subset(other, [1])])):
        (batch,) = Loader(dataset, 2)
        assert all(torch.equal(batch[name], expected[name]) for name in ("input_ids", "attention_mask"))
        assert batch["labels"][0].tolist() == [*chats[0]["labels"].tolist(), -100, -100][: batch["labels"].shape[1]]
    mixed = next(iter(Loader(Mixture({"a": chats, "b": other}, {"a": 1, "b": 1}), 4)))
    assert mixed["attention_mask"].shape[0] == 4 and not mixed["attention_mask"].all()
    assert list(Loader(chats, 2, collate_fn=len)) == [2]
    with pytest.raises(ConfigError, match="same collate"):
        next(iter(Loader(ConcatDataset([chats, Packed(other, 200)]), 2)))


def test_packed_chats_have_the_loss_of_padded_chats(tokenizer):
    chats, model = Chats(questions(5), tokenizer), tiny_model(tokenizer)
    (padded,), (packed,) = Loader(chats, 5), Loader(Packed(chats, 400), 5)
    assert len(packed["labels"]) < 5
    torch.testing.assert_close(model(**packed, use_cache=False).loss, model(**padded).loss)


def test_training_keeps_both_speedups_and_gives_a_plain_loops_weights(tokenizer):
    chats, model, plain = Chats(questions(8), tokenizer), tiny_model(tokenizer), tiny_model(tokenizer)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.5)
    for batch in Loader(chats, 4):
        optimizer.zero_grad()
        plain(**batch).loss.backward()
        optimizer.step()
    trainer = Trainer(
        model=model,
        optimizers=torch.optim.SGD(model.parameters(), lr=0.5),
        train_dataloader=Loader(chats, 4, num_workers=1),
        max_duration="1ep",
        grad_accum=2,
    )
    trainer.fit()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert "Distinct tokens: on" in trainer.explain() and "Needed logits: on" in trainer.explain()


TEXT_PAIRS = [
    ("What colour is the sky?", " It is blue.", " Green"),
    ("It is ", "blue", "?"),
    ("the sk", "y</s>", " is"),
]
CHAT_PAIRS = [
    ([SYSTEM, SKY[0]], [SKY[1]], [assistant("It is green, and the sky is green.")]),
    ([*SKY, user("Why?")], [assistant("\nthe sky")], [assistant("<think>\nHm\n</think>\n\nNo")]),
]


def prepared_by(trainer, config, rows, tokenizer, folder, **arguments):
    return trainer(
        model=tiny_model(tokenizer),
        args=config(str(folder), use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        **arguments,
    ).train_dataset


@pytest.mark.parametrize(("name", "pairs"), [("smollm2", TEXT_PAIRS), ("llama3", CHAT_PAIRS), ("qwen3", CHAT_PAIRS)])
def test_prompts_with_answers_have_trls_ids_and_labels(name, pairs, tmp_path):
    tokenizer = make_tokenizer(template(name), adds_start=True)
    rows = [{"prompt": prompt, "completion": chosen} for prompt, chosen, _ in pairs]
    expected = prepared_by(trl.SFTTrainer, trl.SFTConfig, rows, tokenizer, tmp_path)
    for sample, theirs in zip(Chats(rows, tokenizer), expected, strict=True):
        assert (sample["input_ids"].tolist(), sample["labels"].tolist()) == (theirs["input_ids"], theirs["labels"])

    rows = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs]
    expected = prepared_by(trl.DPOTrainer, trl.DPOConfig, rows, tokenizer, tmp_path, ref_model=tiny_model(tokenizer))
    (batch,) = Loader(Preferences(rows, tokenizer), len(rows))
    for row, theirs in enumerate(expected):
        for side, answer in enumerate((theirs["chosen_ids"], theirs["rejected_ids"])):
            ids, labels, mask = (batch[key][row, side] for key in ("input_ids", "labels", "attention_mask"))
            assert ids[mask == 1].tolist() == theirs["prompt_ids"] + answer
            assert labels.tolist() == [-100] * len(theirs["prompt_ids"]) + answer + [-100] * int((mask == 0).sum())


def test_every_form_of_a_preference_gives_the_same_pair(tokenizer):
    prompt, chosen, rejected = [SYSTEM, user("Sky?")], [assistant("Blue.")], [assistant("Red.")]
    whole = {"chosen": prompt + chosen, "rejected": prompt + rejected}
    shared = {"chosen": {"from": "gpt", "value": "Blue."}, "rejected": {"from": "gpt", "value": "Red."}}
    rows = [
        {"prompt": prompt, "chosen": chosen, "rejected": rejected},
        {"prompt": prompt, "chosen": "Blue.", "rejected": "Red."},
        {"prompt": "Sky?", "system": "Be brief.", "chosen": chosen, "rejected": rejected},
        {"instruction": "Sky?", "system": "Be brief.", "chosen": "Blue.", "rejected": "Red."},
        {"conversations": [{"from": "human", "value": "Sky?"}], "system": "Be brief.", **shared},
        whole,
        {"prompt": "Sky?", **whole},
        {"system": "Be brief.", "chosen": prompt[1:] + chosen, "rejected": prompt[1:] + rejected},
    ]
    pairs = Preferences(rows, tokenizer)
    expected = f"Chosen:\n{ASKED}⟦Blue.<|im_end|>\n⟧\n\nRejected:\n{ASKED}⟦Red.<|im_end|>\n⟧"
    assert [pairs.show(row) for row in range(len(rows))] == [expected] * len(rows)


def test_the_start_that_two_texts_share_is_their_prompt(tokenizer):
    pairs = Preferences([{"chosen": "It is blue", "rejected": "It is green"}], tokenizer)
    assert pairs.show() == "Chosen:\n<s>It is⟦ blue</s>⟧\n\nRejected:\n<s>It is⟦ green</s>⟧"


def test_a_pair_whose_question_column_has_another_name_is_refused(tokenizer):
    with pytest.raises(DataError, match="row 0: The row has question, chosen, rejected, but no prompt"):
        Preferences([{"question": "The sky?", "chosen": "It is blue", "rejected": "It is green"}], tokenizer)


def test_a_tokenizers_unset_limit_may_be_the_max_length(tokenizer):
    assert tokenizer.model_max_length > 2**64
    assert Chats([{"text": "the sky"}], tokenizer, max_length=tokenizer.model_max_length).show() == "⟦<s>the sky</s>⟧"
