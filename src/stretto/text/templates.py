"""Renders a conversation with a tokenizer's chat template, and finds the assistant's turns in the text.

Rendering a growing prefix of the conversation is not enough, because templates rewrite earlier turns: they drop old
reasoning, move the tools and end the last turn differently. So each message of the other roles is given a marker, which
shows where it lands in the whole text. An assistant's turn lies between two markers. It starts where the generation
prompt stops, and it ends with the token that ends the turn.
"""

import copy
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from os.path import commonprefix
from typing import Any

from stretto.errors import DataError

Message = dict[str, Any]
Span = tuple[int, int]

_MARKER = re.compile(r"zQ7marker(\d+)Qz")  # Letters and digits, which no template escapes or trims.
_GENERATION_MARK = re.compile(r"\{%-?\s*generation\s*-?%\}")


@dataclass(frozen=True)
class _Delimiters:
    """What a template writes around a plain answer.

    Attributes:
        header: The text that opens an assistant's turn.
        closer: The text that ends a turn which the user answers.
        trailer: Any text that follows the last turn and is no part of it.
        ends_turns: False if a turn has no end of its own, so that the model stops by writing the next role's token.
    """

    header: str
    closer: str
    trailer: str
    ends_turns: bool


class ChatTemplate:
    """A tokenizer's chat template. Its methods raise a `DataError` for a conversation that it can't render or align."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}

    def render(
        self, messages: list[Message], trained: Collection[int], options: Mapping[str, Any]
    ) -> tuple[str, list[Span]]:
        """The whole conversation's text, and the ranges of characters of the assistant messages numbered `trained`."""
        messages, text = self._with_readable_calls(messages, options)
        for call in _calls(messages):
            if call["name"] not in text:
                raise DataError(f"The chat template leaves out the call of {call['name']!r}. Use one that has tools.")
        if getattr(self._tokenizer, "sanitize_control_tokens", False):
            ids = self._tokenizer.apply_chat_template(messages, return_dict=False, **options)
            if ids != self._tokenizer.encode(text, add_special_tokens=False):
                raise DataError("A message holds one of the chat template's own tokens. Remove that token.")
        marked, places = self._locate(messages, text, options)
        if not trained:
            return text, []
        template = self._tokenizer.get_chat_template(tools=options.get("tools"))
        answers = sum(message["role"] == "assistant" for message in messages)
        if len(trained) == answers and _GENERATION_MARK.search(template):
            return text, self._marked_spans(messages, template, options)
        if places is None:
            raise _unaligned("it rewrites the text of the messages")
        return text, list(self._turns(marked, places, text, trained, options))

    def _text(self, messages: list[Message], options: Mapping[str, Any], prompt: bool = False) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt, **options)
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise DataError(f"The chat template can't render this conversation: {error}") from error

    def _with_readable_calls(self, messages: list[Message], options: Mapping[str, Any]) -> tuple[list[Message], str]:
        """A call's arguments may be a dict or JSON text. A template fails on one of them, or quotes the text again."""
        arguments = [call.get("arguments") for call in _calls(messages)]
        encoded = [value for value in arguments if isinstance(value, str)]
        try:
            text = self._text(messages, options)
            if all(value in text and json.dumps(value) not in text for value in encoded):
                return messages, text
        except DataError:
            if not arguments:
                raise
        messages = copy.deepcopy(messages)
        for call, value in zip(_calls(messages), arguments, strict=True):
            try:
                if not encoded:
                    call["arguments"] = json.dumps(value or {}, ensure_ascii=False)
                elif isinstance(value, str):
                    call["arguments"] = json.loads(value or "{}")
            except ValueError as error:
                raise DataError(f"The arguments of the call of {call['name']!r} are not JSON: {error}") from None
        return messages, self._text(messages, options)

    def _marked_spans(self, messages: list[Message], template: str, options: Mapping[str, Any]) -> list[Span]:
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = {**self._tokenizer.special_tokens_map, **options}
        rendered: Any = render_jinja_template(
            [messages], chat_template=template, return_assistant_tokens_mask=True, **variables
        )
        return list(rendered[1][0])

    def _turns(
        self,
        marked: list[Message],
        places: Mapping[int, int],
        text: str,
        trained: Collection[int],
        options: Mapping[str, Any],
    ) -> Iterator[Span]:
        for is_assistant, group in groupby(range(len(marked)), lambda index: marked[index]["role"] == "assistant"):
            run = list(group)
            if not is_assistant or not any(index in trained for index in run):
                continue
            # A template may move a system message, so the nearest markers are found by place and not by number.
            anchor = max((index for index in places if index < run[0]), key=places.__getitem__, default=None)
            after = 0 if anchor is None else places[anchor]
            before = min((place for place in places.values() if place > after), default=len(text))
            gap = text[after:before]
            prompt = _after(anchor, self._text(marked[: run[0]], options, prompt=True)) if run[0] else None
            start = self._start(gap, prompt)
            if before == len(text):
                end = len(gap.removesuffix(self._delimiters.trailer))
            else:
                end = self._end(gap, start, _after(anchor, self._text(marked[: run[-1] + 1], options)))
            if end < start:
                raise _unaligned("an answer is not written after its prompt")
            header = self._delimiters.header
            turns = gap[start:end].split(header) if len(run) > 1 and header else [gap[start:end]]
            if len(turns) != len(run):  # The template has joined the messages into one turn.
                if not all(index in trained for index in run):
                    raise _unaligned("it joins an answer that is trained on with one that is not")
                turns = [gap[start:end]]
            for index, turn in zip(run, turns, strict=False):
                if index in trained:
                    yield after + start, after + start + len(turn)
                start += len(turn) + len(header)
            if run[-1] in trained and "tool_calls" in marked[run[-1]]:
                yield from self._text_after_results(marked, places, text, run[-1], options)

    def _text_after_results(
        self, marked: list[Message], places: Mapping[int, int], text: str, index: int, options: Mapping[str, Any]
    ) -> Iterator[Span]:
        """The text of a message with tool calls, if the template writes it after their results, as Gemma's does."""
        content, last = marked[index]["content"], index
        said = (content if isinstance(content, str) else "".join(part["text"].strip() for part in content)).strip()
        while last + 1 < len(marked) and marked[last + 1]["role"] == "tool":
            last += 1
        if not said or last == index:
            return
        tail = _after(last, self._text(marked[: last + 1], options))
        body = tail.rstrip().removesuffix(self._delimiters.closer)
        silent = [*marked[:index], {**marked[index], "content": ""}, *marked[index + 1 : last + 1]]
        if body.endswith(said) and not _after(last, self._text(silent, options)).startswith(body):
            written = self._shared(tail, text[places[last] :])
            yield places[last] + len(body) - len(said), places[last] + len(written)

    def _locate(
        self, messages: list[Message], text: str, options: Mapping[str, Any]
    ) -> tuple[list[Message], dict[int, int] | None]:
        """The messages with their markers, and where in `text` each marker would be, by the number of its message.

        The places are None if the markers change the rest of the text.
        """
        for in_middle in (False, True):  # Some templates look at how a message starts.
            marked = [_with_marker(message, index, in_middle) for index, message in enumerate(messages)]
            pieces = _MARKER.split(self._text(marked, options))
            if "".join(pieces[::2]) == text:
                break
        else:
            return marked, None
        places, place = {}, 0
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            places[int(number)] = place = place + len(piece)
        for index, message in enumerate(messages):
            if index not in places and message["role"] not in ("assistant", "system", "developer"):
                raise DataError(
                    f"The chat template leaves out message {index + 1}, whose role is {message['role']!r}. "
                    "Use a role and a form of content that the template knows, or another template."
                )
        return marked, places

    def _start(self, gap: str, prompt: str | None) -> int:
        """Where the answer starts in `gap`. `prompt` is the same text when it ends in a generation prompt."""
        header = self._delimiters.header
        prompt = header if prompt is None else prompt
        shared, header_at = len(self._shared(prompt, gap)), prompt.rfind(header)
        if prompt and (not header or header_at < 0 or shared >= header_at + len(header)):
            return shared
        found = gap.find(header, max(shared - len(header), 0))
        if found < 0 or not header:
            raise _unaligned("an answer does not start with its generation prompt")
        return found + len(self._shared(prompt[header_at:], gap[found:]))

    def _end(self, gap: str, start: int, alone: str) -> int:
        """Where the answer ends in `gap`. `alone` is the same stretch of text when the answer is the last message."""
        delimiters = self._delimiters
        alone = alone.removesuffix(delimiters.trailer).rstrip()
        if gap.startswith(alone):
            end = max(len(alone), start)
        else:
            last = self._tokens(alone[-200:])[-1].strip()
            closers = {delimiters.closer, last if last in self._added else ""} - {""}
            ends = [gap.rindex(closer) + len(closer) for closer in closers if closer in gap[start:]]
            if not ends:
                raise _unaligned("no token ends an answer")
            end = max(ends)
        if delimiters.ends_turns:
            return len(gap) - len(gap[end:].lstrip("\n"))
        if not (delimiters.closer and gap.endswith(delimiters.closer, start, end)):
            role = self._leading_token(gap[end:])
            end = gap.index(role, end) + len(role)
        return end

    @cached_property
    def _delimiters(self) -> _Delimiters:
        roles = ("user", "assistant", "user", "assistant")
        probe: list[Message] = [{"role": role, "content": _marker(index)} for index, role in enumerate(roles)]
        probe[-1]["reasoning_content"] = "Because."  # The header is what answers with and without reasoning share.
        try:
            needs_parts = _marker(0) not in self._text(probe[:1], {})
        except DataError:
            needs_parts = True
        if needs_parts:
            probe = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in probe]
        pieces = _MARKER.split(self._text(probe, {}))
        if pieces[1::2] != ["0", "1", "2", "3"]:
            raise _unaligned("it does not write each message once and in order")
        between, last = pieces[4], pieces[8]
        question, prompt = (_after(0, self._text(probe[:1], {}, prompt)) for prompt in (False, True))
        opening = self._shared(self._shared(prompt, pieces[2]), pieces[6])
        header, trailer = opening[len(self._shared(prompt, question)) :], ""
        if question == prompt:  # The template may end every conversation with a generation prompt.
            always = prompt.lstrip().removeprefix(self._leading_token(prompt)).lstrip("\n")
            if always.strip() and last.endswith(always):
                header, trailer, last = opening[len(prompt) - len(always) :], always, last.removesuffix(always)
        closer = self._shared(last, between).strip() or self._leading_token(between)
        return _Delimiters(header, closer, trailer, ends_turns=bool(last.strip()) or not closer)

    def _tokens(self, text: str) -> list[str]:
        """`text`, cut where its tokens start."""
        offsets = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts = sorted({0, len(text), *(start for start, _ in offsets["offset_mapping"])})
        return [text[start:end] for start, end in pairwise(starts)]

    def _leading_token(self, text: str) -> str:
        """The added token that `text` starts with, after any white space, or else ""."""
        first = "".join(self._tokens(text.lstrip()[:200])[:1]).strip()
        return first if first in self._added else ""

    def _shared(self, text: str, other: str) -> str:
        """The start that both have, in whole tokens of `text`, since special tokens start alike."""
        if other.startswith(text):
            return text
        length = len(commonprefix([text, other]))  # noqa: RUF071
        end = max(length - 200, 0)
        for token in self._tokens(text[end : length + 200]):
            if end + len(token) > length:
                break
            end += len(token)
        return text[:end]


def _calls(messages: list[Message]) -> list[dict[str, Any]]:
    return [call.get("function", call) for message in messages for call in message.get("tool_calls", ())]


def _marker(index: int) -> str:
    return f"zQ7marker{index}Qz"


def _with_marker(message: Message, index: int, in_middle: bool = False) -> Message:
    def marked(text: str) -> str:
        body = text.strip()
        place = text.index(body) + (len(body) // 2 if in_middle else 0)
        return text[:place] + _marker(index) + text[place:]

    content = message["content"]
    if message["role"] == "assistant":
        return message
    if isinstance(content, str):
        return {**message, "content": marked(content)}
    return {**message, "content": [{**content[0], "text": marked(content[0]["text"])}, *content[1:]]}


def _after(anchor: int | None, text: str) -> str:
    """What follows the marker of the message numbered `anchor`, without other markers."""
    return _MARKER.sub("", text if anchor is None else text.rpartition(_marker(anchor))[2])


def _unaligned(reason: str) -> DataError:
    return DataError(
        f"The assistant's tokens can't be found with this chat template, because {reason}. Put {{% generation %}} and "
        '{% endgeneration %} around the answers in tokenizer.chat_template, or pass train_on="all".'
    )
