"""Reads the forms that a row of training text may have, and checks them. A bad row raises a `DataError`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from stretto.arguments import is_number
from stretto.errors import DataError, listed
from stretto.text.templates import Message

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}


@dataclass(frozen=True)
class Document:
    """Plain text or messages. The first `prompt_length` characters or messages are the prompt."""

    content: str | list[Message]
    prompt_length: int = 0


def chat_of(row: Mapping[str, Any]) -> Document:
    if "messages" in row or "conversations" in row:
        return Document(_with_system(row, _messages(row, "messages" if "messages" in row else "conversations")))
    if "prompt" in row and "completion" in row:
        return _joined(row, _text_or_messages(row, "prompt"), _text_or_messages(row, "completion"))
    if "instruction" in row and "output" in row:
        return _joined(row, _instruction(row), _text(row, "output"))
    if "text" in row and "prompt" not in row and "completion" not in row:
        return Document(_text(row, "text"))
    raise DataError(
        f"The row has {listed(list(row)) or 'no values'}, but needs messages, conversations, prompt and completion, "
        "instruction and output, or text. To rename columns, pass "
        'columns={"instruction": "question", "output": "answer"}.'
    )


def pair_of(row: Mapping[str, Any]) -> list[Document]:
    if "chosen" not in row or "rejected" not in row:
        raise DataError(
            f"The row has {listed(list(row)) or 'no values'}, but needs chosen and rejected. "
            'To rename columns, pass columns={"chosen": "good", "rejected": "bad"}.'
        )
    chosen, rejected = _text_or_messages(row, "chosen"), _text_or_messages(row, "rejected")
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen[0]["role"] != "assistant":
        chosen, rejected = _with_system(row, chosen), _with_system(row, rejected)
        sides = zip(chosen[:-1], rejected[:-1], strict=False)
        length = [*(first == second for first, second in sides), False].index(False)
        return [Document(chosen, length), Document(rejected, length)]
    if name := next((name for name in ("prompt", "conversations", "messages", "instruction") if name in row), None):
        prompt = _instruction(row) if name == "instruction" else _text_or_messages(row, name)
        return [_joined(row, prompt, chosen), _joined(row, prompt, rejected)]
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071
        # Two answers often start alike, so a sentence in another column is more likely to be the prompt.
        others = [value for name, value in row.items() if name not in ("chosen", "rejected") and isinstance(value, str)]
        if shared.strip() and all(" " not in other.strip() or other.strip() in chosen for other in others):
            return [Document(chosen, len(shared)), Document(rejected, len(shared))]
    raise DataError(
        f"The row has {listed(list(row))}, but no prompt. To rename a column, pass "
        'columns={"prompt": "question"}. If chosen and rejected both start with the prompt, remove the other columns.'
    )


def template_options(row: Mapping[str, Any]) -> dict[str, Any]:
    """What the row gives to the chat template beside its messages."""
    tools, variables = _decoded(row, "tools") or None, _decoded(row, "chat_template_kwargs") or {}
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise DataError(f"tools must be a list of JSON schemas, but is {tools!r:.80}.")
    if not isinstance(variables, dict):
        raise DataError(f"chat_template_kwargs must be a dict, but is {variables!r:.80}.")
    return {"tools": tools, **variables}


def _joined(row: Mapping[str, Any], prompt: str | list[Message], answer: str | list[Message]) -> Document:
    if isinstance(prompt, str) and isinstance(answer, str):
        return Document(prompt + answer, len(prompt))
    asked = _with_system(row, [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
    answered = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
    return Document(asked + answered, len(asked))


def _instruction(row: Mapping[str, Any]) -> list[Message]:
    """Alpaca's fields as the messages before the answer."""
    history = _decoded(row, "history") or []
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise DataError(f"history must be a list of [question, answer] pairs, but is {history!r:.80}.")
    question = "\n\n".join(filter(None, (_text(row, name) for name in ("instruction", "input") if name in row)))
    texts = [*(text for turn in history for text in turn), question]
    turns = [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]
    return _messages({"history": turns}, "history")


def _text(row: Mapping[str, Any], name: str) -> str:
    if not isinstance(row[name], str) and not is_number(row[name]):
        raise DataError(f"{name} must be text, but is {row[name]!r:.80}.")
    return str(row[name])


def _text_or_messages(row: Mapping[str, Any], name: str) -> str | list[Message]:
    value = row[name]
    if isinstance(value, str) and value.startswith("[") and name not in ("conversations", "messages"):
        try:  # A cell of a CSV file holds its messages as JSON.
            return _messages(row, name)
        except DataError:
            return value
    is_messages = isinstance(value, list | dict) or name in ("conversations", "messages")
    return _messages(row, name) if is_messages else _text(row, name)


def _decoded(row: Mapping[str, Any], name: str) -> Any:
    value = row.get(name)
    try:
        return json.loads(value) if value and isinstance(value, str) else value
    except ValueError as error:
        raise DataError(f"{name} is text that is not valid JSON ({error}): {value!r:.80}") from None


def _messages(row: Mapping[str, Any], name: str) -> list[Message]:
    given = _decoded(row, name)
    given = [given] if isinstance(given, dict) else given
    if not isinstance(given, list) or not given:
        raise DataError(f"{name} must be a list of one or more messages, but is {given!r:.80}.")
    return [_message(message, f"Message {number} of {name}") for number, message in enumerate(given, 1)]


def _with_system(row: Mapping[str, Any], messages: list[Message]) -> list[Message]:
    if not row.get("system") or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": _text(row, "system")}, *messages]


def _message(given: Any, name: str) -> Message:
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    if isinstance(message.get("from"), str) and "value" in message:
        role, content = message.pop("from"), message.pop("value")
        if role == "function_call":
            calls = _decoded({name: content}, name)
            calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
            message |= {"role": "assistant", "tool_calls": calls}
        else:
            message |= {"role": _SHAREGPT_ROLES.get(role, role), "content": content}
    if calls := message.pop("tool_calls", None):
        calls = calls if isinstance(calls, list) else [calls]
        functions = [call.get("function", call) if isinstance(call, dict) else None for call in calls]
        if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
            raise DataError(f"{name} has a tool call with no function name: {calls!r:.80}")
        message = {"content": "", **message, "tool_calls": calls}
    if not isinstance(message.get("role"), str) or "content" not in message:
        raise DataError(f'{name} needs a "role" and a "content", but is {given!r:.80}.')
    if message["role"] != message["role"].strip().lower() or message["role"] in ("human", "gpt", "bot", "model"):
        raise DataError(f"{name} has the role {message['role']!r}. Use system, user, assistant or tool.")
    content = message["content"]
    if is_number(content) or (message["role"] == "tool" and not isinstance(content, str) and not _is_parts(content)):
        message["content"] = json.dumps(content, ensure_ascii=False)
    elif not isinstance(content, str) and not _is_parts(content):
        raise DataError(f"{name} must have text or a list of text parts as its content, but has {content!r:.80}.")
    return message


def _is_parts(content: Any) -> bool:
    parts = content if isinstance(content, list) else []
    return bool(parts) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts)
