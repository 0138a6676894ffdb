"""Parses YAML into a tree of nodes that know their lines.

A scalar keeps its text, so that `run_dir: 1.10` is still "1.10" where text is wanted. The tree is built from the YAML
parser's events, so that a file which passes a size limit is refused before the work is done.
"""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from stretto.cli.run_file.problems import Problems, Where, closest, shorten
from stretto.redaction import redact

MOST_BYTES = 256 * 1024
MOST_VALUES = 10_000
DEEPEST = 32

_CORE = "tag:yaml.org,2002:"
_TEXT_TAGS = ("!", f"{_CORE}str")
_TAGS = (*_TEXT_TAGS, *(_CORE + name for name in ("int", "float", "bool", "null", "seq", "map")))
_MERGE = "<<"

# YAML 1.2's core schema, with Python's underscores between digits.
_DIGITS = r"[0-9](?:_?[0-9]){0,99}"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_OTHER_BASE = re.compile(r"0o[0-7]{1,99}|0x[0-9a-fA-F]{1,99}")
_FLOAT = re.compile(rf"[-+]?(\.{_DIGITS}|{_DIGITS}(\.({_DIGITS})?)?)([eE][-+]?{_DIGITS})?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}

REF = "_ref_"

Value = str | int | float | bool | None


@dataclass
class Scalar:
    where: Where
    text: str
    quoted: bool = False

    @property
    def value(self) -> Value:
        return self.text if self.quoted else unquoted_value(self.text)


@dataclass
class Items:
    where: Where
    items: list["Node"]


@dataclass
class Fields:
    where: Where
    fields: dict[Value, "Node"]


Node = Scalar | Items | Fields


def referred_keys(node: Node) -> Iterator[str]:
    """The top-level key that each reference in `node` starts from."""
    if isinstance(node, Fields) and isinstance(path := node.fields.get(REF), Scalar):
        yield path.text.partition(".")[0]
    elif not isinstance(node, Scalar):
        for child in node.fields.values() if isinstance(node, Fields) else node.items:
            yield from referred_keys(child)


def unquoted_value(text: str) -> Value:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _OTHER_BASE.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return _WORDS.get(text, text)


def describe(node: Node) -> str:
    if isinstance(node, Scalar):
        return "null" if node.value is None else f"'{shorten(redact(node.text, node.where.key))}'"
    return f"a list of {len(node.items)}" if isinstance(node, Items) else "a mapping"


def likely_mistake(scalar: Scalar) -> str | None:
    """Why a scalar that is valid YAML is almost surely not what its author meant."""
    text = scalar.text
    if re.match(r"[A-Za-z]:[\x00-\x1f]", text):
        return "In double quotes a backslash starts an escape. Put a Windows path in single quotes."
    if scalar.quoted:
        return None
    if text == "None":
        return 'YAML reads None as text. Write null, or "None" for the word.'
    if "${" in text:
        return "Run files have no ${...} interpolation. Use an anchor or an override, or quote it to keep it as text."
    if text.startswith(tuple("\u201c\u201d\u201e\u2018\u2019")):
        return "It has typographic quotes, which YAML takes as part of the text. Use \" or '."
    if text != text.strip() or "\u200b" in text or "\ufeff" in text:
        return f"{describe(scalar)} has an invisible character, which YAML takes as part of the text. Delete it."
    return None


def parse(text: str, where: Where, problems: Problems, depth: int = 0) -> Node:
    """Returns the tree of `text`, with aliases and merges expanded. Invalid YAML raises all the problems so far."""
    with warnings.catch_warnings(action="ignore"):  # The library warns of YAML 1.1's habits, which don't apply.
        return _Parser(text, where, problems).document(depth)


class _Parser:
    def __init__(self, text: str, start: Where, problems: Problems) -> None:
        self._text, self._start, self._problems = text, start, problems
        self._events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self._anchors: dict[str, Node] = {}
        self._values = self._characters = self._line = 0

    def document(self, depth: int) -> Node:
        found: Node = Scalar(self._start, "")
        while not isinstance(event := self._next(self._start), events.StreamEndEvent):
            if isinstance(event, events.NodeEvent) and not (isinstance(event, events.ScalarEvent) and not event.value):
                where = self._here(self._start)
                if found != Scalar(self._start, ""):
                    self._stop(where, "A second document starts here. Keep one run in a file, and delete the '---'.")
                found = self._node(event, where, depth)
        return found

    def _node(self, event: Any, where: Where, depth: int) -> Node:
        if isinstance(event, events.AliasEvent):
            return self._alias(event.anchor, where, depth)
        if event.tag is not None and event.tag not in _TAGS:
            tag = shorten(event.tag.replace(_CORE, "!!"))
            self._problems.add(where, f"The tag {tag} is not supported. Delete it; _target_ makes an object.")
        node: Node
        self._count(where, depth, getattr(event, "value", ""))
        if isinstance(event, events.ScalarEvent):
            node = Scalar(where, event.value, event.tag in _TEXT_TAGS if event.tag else bool(event.style))
            if mistake := likely_mistake(node):
                self._problems.add(where, mistake)
        elif isinstance(event, events.SequenceStartEvent):
            node = self._items(where, depth + 1)
        else:
            node = self._fields(where, depth + 1)
        if event.anchor is not None:
            self._anchors[event.anchor] = node
        return node

    def _items(self, where: Where, depth: int) -> Items:
        items: list[Node] = []
        while not isinstance(event := self._next(where), events.SequenceEndEvent):
            items.append(self._node(event, self._here(where / len(items)), depth))
        return Items(where, items)

    def _fields(self, where: Where, depth: int) -> Fields:
        fields: dict[Value, Node] = {}
        while not isinstance(event := self._next(where), events.MappingEndEvent):
            name = self._node(event, self._here(where), depth)
            if not isinstance(name, Scalar):
                self._stop(name.where, "A key must be a word or a number. Quote a value that starts with { or [.")
            key, inner = name.value, name.where / name.text
            if key in fields:
                first = "" if inner.line is None else f", first on line {fields[key].where.line}"
                self._problems.add(inner, f"This key is given twice{first}. Keep one.")
            # What is merged belongs to this mapping, so it is filed under this mapping's key.
            fields[key] = self._node(self._next(inner), name.where if key == _MERGE else inner, depth)
        merged = self._merged(fields.pop(_MERGE), where) if _MERGE in fields else {}
        return Fields(where, merged | fields)

    def _merged(self, node: Node, where: Where) -> dict[Value, Node]:
        merged: dict[Value, Node] = {}
        for source in reversed(node.items) if isinstance(node, Items) else [node]:
            if isinstance(source, Fields):
                merged |= {key: _refiled(field, where / key) for key, field in source.fields.items()}
            else:
                self._problems.add(node.where, "<< merges mappings, as in <<: *defaults.")
        return merged

    def _alias(self, anchor: str, where: Where, depth: int) -> Node:
        if anchor not in self._anchors:
            near = closest(anchor, self._anchors)
            fix = f"Did you mean *{near}?" if near else "Define it above, or quote text that starts with *."
            self._stop(where, f"*{shorten(anchor)} refers to no complete anchor. {fix}")
        self._count_all(self._anchors[anchor], where, depth)
        return replace(_refiled(self._anchors[anchor], where), where=where)

    def _count_all(self, node: Node, where: Where, depth: int) -> None:
        self._count(where, depth, node.text if isinstance(node, Scalar) else "")
        if isinstance(node, Items):
            for item in node.items:
                self._count_all(item, where, depth + 1)
        elif isinstance(node, Fields):
            for key, field in node.fields.items():
                self._count(where, depth + 1, str(key))
                self._count_all(field, where, depth + 1)

    def _count(self, where: Where, depth: int, text: str) -> None:
        self._values += 1
        self._characters += len(text)
        if depth > DEEPEST:
            self._stop(where, f"This is nested more than {DEEPEST} deep, which is the limit. Build it in Python.")
        if self._values > MOST_VALUES or self._characters > MOST_BYTES:
            limit = f"{MOST_VALUES:,} keys and values" if self._values > MOST_VALUES else f"{MOST_BYTES:,} characters"
            self._stop(where, f"With aliases expanded, the file passes the limit of {limit}. Build this in Python.")

    def _next(self, where: Where) -> Any:
        try:
            event = next(self._events)
        except (YAMLError, ValueError, AssertionError, OverflowError) as error:  # The rest: bad escapes and directives.
            self._syntax_error(error, where)
        self._line = event.start_mark.line
        return event

    def _syntax_error(self, error: Exception, where: Where) -> NoReturn:
        mark, context = getattr(error, "problem_mark", None), getattr(error, "context_mark", None)
        if mark is not None:
            self._line = mark.line
        elif hasattr(error, "position"):
            self._line = self._text.count("\n", 0, error.position)
        problem = shorten(getattr(error, "problem", None) or str(error).partition("\n")[0], 120)
        if where.line is not None and context is not None and context.line != self._line:
            problem += f", {getattr(error, 'context', 'after')} that starts on line {context.line + 1}"
        # A fault is often noticed only on the line after its own.
        lines = "\n".join(self._text.split("\n")[max(self._line - 1, 0) : self._line + 1])
        self._stop(self._here(where), f"This is not valid YAML: {problem}. {_syntax_fix(lines)}")

    def _here(self, where: Where) -> Where:
        return where if where.line is None else replace(where, line=self._line + 1)

    def _stop(self, where: Where, message: str) -> NoReturn:
        self._problems.add(where, message)
        raise self._problems.error() from None


def _refiled(node: Node, where: Where) -> Node:
    """A copy under the key of `where`, which keeps its own lines."""
    where = replace(node.where, key=where.key)
    if isinstance(node, Items):
        return Items(where, [_refiled(item, where / index) for index, item in enumerate(node.items)])
    if isinstance(node, Fields):
        return Fields(where, {key: _refiled(field, where / key) for key, field in node.fields.items()})
    return replace(node, where=where)


def _syntax_fix(lines: str) -> str:
    if "```" in lines:
        return "Delete the ``` lines, which belong to Markdown."
    if "\t" in lines:
        return "Use spaces, not tabs."
    if "\xa0" in lines:
        return "Replace the no-break spaces with plain ones."
    if "\\" in lines:
        return "Put text that has a backslash in single quotes."
    return "Check the indentation, that a space follows each colon, and that quotes and brackets are closed."
