"""A run file as a tree. A scalar keeps its text, so that `run_dir: 1.10` is still "1.10" where text is wanted."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from stretto.cli.run_file.problems import Where, shorten
from stretto.redaction import redact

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
