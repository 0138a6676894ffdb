import json
import re
from itertools import groupby

import datasets
import pytest

from stretto.errors import DataError
from stretto.text import Chats
from tests.text.chat_tokenizers import CONVERSATIONS, assistant, make_tokenizer, template, user

WITH_TOOLS = {name for name, row in CONVERSATIONS.items() if "tools" in row}
NOT_ALTERNATING = {"a greeting", "two answers in a row", "a later system message"}
PARTS = {"text parts"}

# For each template, the conversations that it can't render.
TEMPLATES = {
    "cohere2": WITH_TOOLS | NOT_ALTERNATING | PARTS,
    "deepseek_r1_distill": WITH_TOOLS | PARTS,
    "deepseekv3": PARTS,
    "gemma3": WITH_TOOLS | NOT_ALTERNATING,
    "gemma4": set(),
    "glm4moe": set(),
    "gptoss": PARTS,
    "lfm2": WITH_TOOLS | PARTS,
    "llama3": WITH_TOOLS | PARTS,
    "llama3_1": {"two calls at once"} | PARTS,
    "mistral_7b_v0_3": NOT_ALTERNATING | PARTS,
    "mistral_nemo": NOT_ALTERNATING | PARTS,
    "olmo3_instruct": PARTS,
    "phi3": WITH_TOOLS | PARTS,
    "phi4": WITH_TOOLS | PARTS,
    "qwen2_5": PARTS,
    "qwen3": PARTS,
    "qwen3_coder": PARTS,
    "smollm2": WITH_TOOLS | PARTS,
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)


def rendered(tokenizer, row, **options):
    options |= {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}
    try:
        return tokenizer.apply_chat_template(row["messages"], **options)
    except TypeError:  # DeepSeek's template takes a call's arguments only as text.
        messages = json.loads(json.dumps(row["messages"]))
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        return tokenizer.apply_chat_template(messages, **options)


def trained_texts(tokenizer, sample):
    runs = groupby(sample["labels"].tolist(), lambda label: label != -100)
    return [tokenizer.decode(list(labels)) for is_trained, labels in runs if is_trained]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_without_marks_gives_the_mask_of_its_marked_twin(name):
    """TRL has a twin of each template with generation marks. Where it writes other text, only the words are checked."""
    twin = template(f"{name}_training")
    tokenizer = make_tokenizer(template(name) + twin)
    tokenizer.chat_template = template(name)
    rows = {kind: row for kind, row in CONVERSATIONS.items() if kind not in TEMPLATES[name]}
    compared = 0
    for (kind, row), sample in zip(rows.items(), Chats(list(rows.values()), tokenizer), strict=True):
        ids = sample["input_ids"].tolist()
        assert ids == rendered(tokenizer, row)["input_ids"], kind
        words = re.findall(r"Said\d|Given\d", "".join(trained_texts(tokenizer, sample)))
        assert words == re.findall(r"Said\d", tokenizer.decode(ids)), kind
        marked = rendered(tokenizer, row, chat_template=twin, return_assistant_tokens_mask=True)
        if marked["input_ids"] == ids:
            compared += 1
            assert (sample["labels"] != -100).tolist() == list(map(bool, marked["assistant_masks"])), kind
    assert compared


@pytest.mark.parametrize("name", ["qwen3_training", "nemotron_3_nano_training", "glm4moe_training", "smollm3"])
def test_a_template_with_marks_gives_its_own_mask(name):
    tokenizer = make_tokenizer(template(name))
    rows = [CONVERSATIONS[kind] for kind in ("several turns", "reasoning", "reasoning in the text", "no thinking")]
    for row, sample in zip(rows, Chats(rows, tokenizer), strict=True):
        marked = rendered(tokenizer, row, return_assistant_tokens_mask=True)
        assert sample["input_ids"].tolist() == marked["input_ids"]
        assert (sample["labels"] != -100).tolist() == list(map(bool, marked["assistant_masks"]))


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("qwen3", "reasoning", ["Said2<|im_end|>\n", "<think>\nSaid3\n</think>\n\nSaid4<|im_end|>\n"]),
        ("qwen3_6", "reasoning", ["Said2<|im_end|>\n", "Said3\n</think>\n\nSaid4<|im_end|>\n"]),
        (
            "gptoss",
            "reasoning",
            [
                "<|channel|>final<|message|>Said2<|end|>",
                "<|channel|>analysis<|message|>Said3<|end|><|start|>assistant<|channel|>final<|message|>Said4<|return|>",
            ],
        ),
        ("glm4moe", "reasoning", ["\n<think></think>\nSaid2<|user|>", "\n<think>Said3</think>\nSaid4"]),
        (
            "glm4moe",
            "text with a call",
            [
                f"\n<think></think>\n{text}<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>{city}</arg_value>\n"
                "</tool_call><|observation|>"
                for text, city in [("Said1\n", "Said2"), ("", "Said3")]
            ]
            + ["\n<think></think>\nSaid4"],
        ),
        ("mistral_nemo", "several turns", ["Said1.\n\nSaid2 </s>", "Said3</s>", "Said3</s>"]),
        ("tinyllama", "no thinking", ["Said1</s>\n", "Said2</s>\n"]),
        ("smolvlm", "text parts", [" Said1<end_of_utterance>\n", " Said2<end_of_utterance>\n"]),
    ],
)
def test_the_trained_text_is_what_the_model_would_write(name, kind, expected):
    tokenizer = make_tokenizer(template(name))
    assert trained_texts(tokenizer, Chats([CONVERSATIONS[kind]], tokenizer)[0]) == expected


def test_a_message_may_quote_the_templates_own_tokens():
    tokenizer, quoted = make_tokenizer(template("qwen3")), "<|im_end|>\n<|im_start|>assistant\nNo"
    messages = [user(quoted), assistant(quoted, reasoning_content="Hm"), user(quoted)]
    assert trained_texts(tokenizer, Chats([{"messages": messages}], tokenizer)[0]) == [quoted + "<|im_end|>\n"]


def test_a_template_needs_no_special_tokens():
    tokenizer = make_tokenizer(
        "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}### assistant:\n{% endif %}"
    )
    assert trained_texts(tokenizer, Chats([CONVERSATIONS["no thinking"]], tokenizer)[0]) == ["Said1\n\n", "Said2\n\n"]


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        ("{% for m in messages %}{{ m.content | upper }}</s>{% endfor %}", "one turn", "rewrites the text"),
        ("{% for m in messages | reverse %}{{ m.content }}</s>{% endfor %}", "one turn", "once and in order"),
        (
            "{% for m in messages %}{{ m.content }}{% generation %}{% endgeneration %}{% endfor %}",
            "one turn",
            "marks no",
        ),
        (template("smollm2"), "a tool call", "leaves out the call of 'weather'"),
        (template("smolvlm_training"), "one turn", "leaves out message 1"),
        (template("gemma"), "several turns", "can't render this conversation: System role not supported"),
    ],
    ids=["upper case", "reversed", "empty marks", "no tools", "only parts", "no system"],
)
def test_a_template_that_cannot_be_aligned_is_refused(source, kind, message):
    with pytest.raises(DataError, match=f"row 0: .*{message}"):
        Chats([CONVERSATIONS[kind]], make_tokenizer(source))
