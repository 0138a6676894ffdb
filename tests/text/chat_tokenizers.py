"""Small tokenizers for real chat templates, which are read from the installed trl package."""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
_CONTROL_TOKEN = re.compile(r"<[|/\uff5c]?[A-Za-z][\w\u2581:\"]*[|\uff5c]?>|\[/?[A-Z_]{4,}\]")
_CORPUS = ["the user asks and the assistant answers.\n\nWhat colour is the sky? It is blue. It is green. system tool"]


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text("utf-8")


def make_tokenizer(chat_template=None, adds_start=False):
    """Byte-level BPE, in which each control token of the template is one token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<pad>", "<s>", "</s>"]
    special += sorted(set(_CONTROL_TOKEN.findall(chat_template or "")) - set(special))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(_CORPUS, trainer)
    if adds_start:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def _call(city, identifier):
    return {"type": "function", "id": identifier, "function": {"name": "weather", "arguments": {"city": city}}}


def _result(content, identifier):
    return {"role": "tool", "name": "weather", "tool_call_id": identifier, "content": content}


_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks it up", "parameters": _CITY}}]
_SYSTEM = {"role": "system", "content": "Given0 be brief."}

# What the assistant writes has the word Said, and what it is given has the word Given.
CONVERSATIONS = {
    "one turn": {"messages": [user("Given1?"), assistant("Said1.")]},
    "several turns": {
        "messages": [
            _SYSTEM,
            *(user(" Given1?\n"), assistant("Said1.\n\nSaid2 ")),
            *(user("Given2"), assistant("Said3")),
            *(user("Given2"), assistant("Said3")),
        ]
    },
    "a question at the end": {"messages": [user("Given1"), assistant("Said1"), user("Given2")]},
    "reasoning": {
        "messages": [
            *(user("Given1"), assistant("Said2", reasoning_content="Said1")),
            *(user("Given2"), assistant("Said4", reasoning_content="Said3")),
        ]
    },
    "reasoning in the text": {
        "messages": [
            *(user("Given1"), assistant("<think>\nSaid1\n</think>\n\nSaid2")),
            *(user("Given2"), assistant("<think>\nSaid3\n</think>\n\nSaid4")),
        ]
    },
    "a tool call": {
        "messages": [_SYSTEM, user("Given1"), assistant("", tool_calls=[_call("Said1", "call00001")])],
        "tools": TOOLS,
    },
    "tool results": {
        "messages": [
            _SYSTEM,
            user("Given1"),
            assistant("", reasoning_content="Said0", tool_calls=[_call("Said1", "call00001")]),
            *(_result("Given2", "call00001"), assistant("Said2")),
            *(user("Given3"), assistant("Said3")),
        ],
        "tools": TOOLS,
    },
    "two calls at once": {
        "messages": [
            user("Given1"),
            assistant("", tool_calls=[_call("Said1", "call00001"), _call("Said2", "call00002")]),
            *(_result("Given2", "call00001"), _result("Given3", "call00002"), assistant("Said3")),
        ],
        "tools": TOOLS,
    },
    "text with a call": {
        "messages": [
            *(user("Given1"), assistant("Said1", tool_calls=[_call("Said2", "call00001")])),
            *(_result("Given2", "call00001"), assistant("", tool_calls=[_call("Said3", "call00002")])),
            *(_result("", "call00002"), assistant("Said4")),
        ],
        "tools": TOOLS,
    },
    "a greeting": {"messages": [assistant("Said1"), user("Given1"), assistant("Said2")]},
    "two answers in a row": {"messages": [user("Given1"), assistant("Said1"), assistant("Said2"), user("Given2")]},
    "a later system message": {
        "messages": [user("Given1"), assistant("Said1"), _SYSTEM, user("Given2"), assistant("Said2")]
    },
    "a result in a question": {
        "messages": [
            *(user("Given1"), assistant("Said2", reasoning_content="Said1")),
            *(user("<tool_response>Given2</tool_response>"), assistant("Said3")),
        ]
    },
    "text parts": {
        "messages": [
            speaker([{"type": "text", "text": text}])
            for speaker, text in [(user, "Given1"), (assistant, "Said1"), (user, "Given2"), (assistant, "Said2")]
        ]
    },
    "no thinking": {
        "messages": [user("Given1"), assistant("Said1"), user("Given2"), assistant("Said2")],
        "chat_template_kwargs": {"enable_thinking": False},
    },
}
