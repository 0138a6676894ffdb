"""Reads a run file with its `key.path=value` overrides, and writes it back as `resolved.yaml`."""

import io
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events

from stretto.cli.run_file.parsing import (
    DEEPEST,
    MOST_BYTES,
    Fields,
    Items,
    Node,
    Scalar,
    Value,
    describe,
    likely_mistake,
    parse,
    referred_keys,
    unquoted_value,
)
from stretto.cli.run_file.problems import Problems, RunFileError, Where, shorten
from stretto.cli.text_file import read_text
from stretto.redaction import REDACTED, names_secret, redact
from stretto.storage import Place

RESOLVED = "resolved.yaml"
ANCHORS_PREFIX = "x-"
"""A top-level key that starts with this is no argument. It holds anchors, or an object to refer to."""

_MODULES = "_modules_"
_STEP = r"\w[\w/-]{0,199}"
_PATH = re.compile(rf"{_STEP}(\.{_STEP}|\[[0-9]{{1,9}}\])*")
_KEY = re.compile(r"(?<![\w-])([\w-]+)['\"]? *[:=]")


@dataclass(frozen=True)
class Document:
    """A run file, with its overrides applied.

    Attributes:
        root: The Trainer's arguments, and the `x-` keys that they refer to.
        modules: The folder that the user's modules are imported from.
    """

    root: Fields
    modules: Path

    def save_resolved(self, folder: Place) -> None:
        """Write a run file for this same run, with no alias left and no override needed.

        Secrets stay in a local file, which then only its owner can read. A remote file has none.
        """
        where, is_local = self.root.where, folder.remote is None
        fields: dict[Value, Node] = {_MODULES: Scalar(where, str(self.modules), quoted=True), **self.root.fields}
        if is_local:  # A URL stays as it was typed, with its host and any protocols that are chained to it.
            fields["run_dir"] = Scalar(where, folder.path, quoted=True)
        root = Fields(where, fields)
        header = f"# Written by Stretto, in {shorten(os.getcwd(), 4096)}\n"
        whole, public = ((header + to_yaml(tree)).encode() for tree in (root, _without_secrets(root)))
        if not is_local or whole == public:
            (folder / RESOLVED).replace(public)
            return
        descriptor, path = tempfile.mkstemp(prefix=f".{RESOLVED}-", dir=folder.path)  # Its mode is 0600 from the start.
        os.close(descriptor)
        Place(path).create([whole])
        Place(path).move_to(folder / RESOLVED)


def read_document(path: Path, overrides: Sequence[str], problems: Problems) -> Document:
    where = Where(str(path), 1)
    root = parse(read_text(path, most_bytes=MOST_BYTES), where, problems)
    if not isinstance(root, Fields):
        problems.add(where, f"This is {describe(root)}. A run file has a line `key: value` for each Trainer argument.")
        raise problems.error()
    return _overridden(root, path.resolve().parent, overrides, problems)


def document_of(values: Mapping[str, Any], source: str, overrides: Sequence[str], problems: Problems) -> Document:
    """The run file that holds these plain values, as if it were in the working directory."""
    root = _node_of(values, Where(source))
    assert isinstance(root, Fields)
    return _overridden(root, Path.cwd(), overrides, problems)


def _node_of(value: Any, where: Where) -> Node:
    if isinstance(value, Mapping):
        return Fields(where, {key: _node_of(field, where / key) for key, field in value.items()})
    if isinstance(value, list):
        return Items(where, [_node_of(item, where / index) for index, item in enumerate(value)])
    if not isinstance(value, str):
        return Scalar(where, json.dumps(value))
    return Scalar(where, value, quoted=not _PATH.fullmatch(value) or unquoted_value(value) != value or value == "None")


def _overridden(root: Fields, modules: Path, overrides: Sequence[str], problems: Problems) -> Document:
    for override in overrides:
        apply_override(root, override, problems)
    fields = _in_use(root)
    for scalar in _left_out_secrets(Fields(root.where, fields)):
        problems.add(scalar.where, f"A secret was left out here. Give it as an override: {scalar.where.key}=...")
    if (given := fields.pop(_MODULES, None)) is not None:
        if isinstance(given, Scalar) and os.path.isdir(folder := modules / os.path.expanduser(given.text)):
            modules = folder.resolve()
        elif not isinstance(given, Scalar) or not os.path.isabs(given.text):
            # An absolute one is passed over: a run that was moved to another machine finds its modules beside it.
            problems.add(given.where, f"{describe(given)} is no folder. Name the one that holds your modules.")
    return Document(Fields(root.where, fields), modules)


def _in_use(root: Fields) -> dict[Value, Node]:
    """The top-level keys, without the `x-` keys that no reference leads to. Those only hold anchors."""
    used = [key for key in root.fields if not str(key).startswith(ANCHORS_PREFIX)]
    for key in used:
        used += {*referred_keys(root.fields[key])}.intersection(root.fields).difference(used)
    return {key: node for key, node in root.fields.items() if key in used}


def to_yaml(root: Node) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.width = MOST_BYTES
    yaml.indent(mapping=2, sequence=4, offset=2)
    start = events.StreamStartEvent(), events.DocumentStartEvent(explicit=False)
    yaml.emit([*start, *_events(root), events.DocumentEndEvent(explicit=False), events.StreamEndEvent()], text)
    return text.getvalue()


def _events(node: Node) -> Iterator[Any]:
    if isinstance(node, Fields):
        yield events.MappingStartEvent(None, None, True, flow_style=False)
        for key, field in node.fields.items():
            text = "null" if key is None else str(key)
            yield _scalar(text, quoted=isinstance(key, str) and not (key.isidentifier() and unquoted_value(key) == key))
            yield from _events(field)
        yield events.MappingEndEvent()
    elif isinstance(node, Items):
        yield events.SequenceStartEvent(None, None, True, flow_style=all(type(item) is Scalar for item in node.items))
        for item in node.items:
            yield from _events(item)
        yield events.SequenceEndEvent()
    else:
        yield _scalar("null" if node.value is None else node.text, node.quoted)


def _scalar(text: str, quoted: bool) -> Any:
    style = '"' if quoted or not text.isprintable() else None
    return events.ScalarEvent(None, None, (True, True, True), text, style=style)


def apply_override(root: Fields, override: str, problems: Problems) -> None:
    """Set one value in the tree, making the mappings on the way to it."""
    path, equals, text = (part.strip() for part in override.partition("="))
    has_secret = any(map(names_secret, _KEY.findall(override)))
    where = Where(f"override '{shorten(f'{path}={REDACTED}' if equals and has_secret else override)}'")
    steps = re.findall(_STEP, path)
    if not equals or not _PATH.fullmatch(path):
        problems.add(where, "Write key.path=value, such as optimizers.lr=3e-4 or algorithms.0.max_norm=2.")
    elif not text:  # An unset shell variable must not pass for null.
        problems.add(where, "It has no value. Write null for none.")
    elif len(steps) > DEEPEST:
        problems.add(where, f"This is nested more than {DEEPEST} deep, which is the limit.")
    elif path.startswith(ANCHORS_PREFIX) and steps[0] not in referred_keys(root):
        problems.add(where, "Aliases are expanded before overrides, so this would change nothing. Set each use.")
    else:
        try:
            value = _value(text, replace(where, key=".".join(steps)), problems, len(steps))
        except RunFileError:  # It is among the problems, and the other overrides can still be read.
            return
        _set(root, steps, value, where, problems)


def _value(text: str, where: Where, problems: Problems, depth: int) -> Node:
    if text[0] in "[{\"'":
        return parse(text, where, problems, depth)
    scalar = Scalar(where, text)  # Taken whole, so that a path may hold a colon, a # or a *.
    if mistake := likely_mistake(scalar):
        problems.add(where, mistake)
    return scalar


def _set(node: Node, steps: list[str], value: Node, where: Where, problems: Problems) -> None:
    step, rest = steps[0], steps[1:]
    if isinstance(node, Fields):
        key = next((key for key in node.fields if str(key) == step), step)
        child = node.fields[key] = _container(node.fields.get(key), where / step) if rest else value
    elif isinstance(node, Scalar):
        problems.add(where, f"This is {describe(node)}, which has no key '{step}'. Set it as a whole.")
        return
    elif re.fullmatch("[0-9]+", step) and (index := int(step)) <= len(node.items):
        child = _container(next(iter(node.items[index:]), None), where / step) if rest else value
        node.items[index : index + 1] = [child]
    else:
        problems.add(where, f"This is {describe(node)}. Give an index from 0, or {len(node.items)} to append.")
        return
    if rest:
        _set(child, rest, value, where / step, problems)


def _container(node: Node | None, where: Where) -> Node:
    return Fields(where, {}) if node is None or (isinstance(node, Scalar) and node.value is None) else node


def _without_secrets(root: Node) -> Node:
    return _with_values(root, redact(_values(root)))


def _left_out_secrets(root: Node) -> Iterator[Scalar]:
    """The values whose secret was replaced by `REDACTED`. Where no secret belongs, that word is ordinary text."""

    def walk(node: Node, redacted: Any) -> Iterator[Scalar]:
        if not isinstance(node, Scalar):
            pairs = (node.fields.values(), redacted.values()) if isinstance(node, Fields) else (node.items, redacted)
            for child, redacted_child in zip(*pairs, strict=True):
                yield from walk(child, redacted_child)
        elif REDACTED in node.text and redacted == node.text:
            yield node

    # Put a dummy secret in the place of each mark, and redact again. The marks that come back stood for secrets.
    return walk(root, redact(_values(root, mark_as="sig=x:x")))


def _values(node: Node, mark_as: str = REDACTED) -> Any:
    if isinstance(node, Fields):
        return {key: _values(field, mark_as) for key, field in node.fields.items()}
    if isinstance(node, Items):
        return [_values(item, mark_as) for item in node.items]
    return node.text.replace(REDACTED, mark_as) if isinstance(node.value, str) else node.value


def _with_values(node: Node, values: Any) -> Node:
    if isinstance(node, Fields):
        fields = map(_with_values, node.fields.values(), values.values())
        return Fields(node.where, dict(zip(values, fields, strict=True)))
    if isinstance(node, Items):
        return Items(node.where, list(map(_with_values, node.items, values)))
    return Scalar(node.where, values, quoted=True) if isinstance(values, str) and values != node.text else node
