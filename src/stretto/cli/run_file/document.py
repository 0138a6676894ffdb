"""A whole run file: read with its overrides, and written back as one that stands alone."""

import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events

from stretto.cli.run_file.nodes import Fields, Items, Node, Scalar, Value, describe, referred_keys, unquoted_value
from stretto.cli.run_file.overrides import ANCHORS_PREFIX, apply_override
from stretto.cli.run_file.parsing import MOST_BYTES, parse
from stretto.cli.run_file.problems import Problems, Where, shorten
from stretto.cli.run_file.secrets import left_out_secrets, without_secrets
from stretto.cli.text_file import read_text
from stretto.storage import Place

RESOLVED = "resolved.yaml"

_MODULES = "_modules_"


@dataclass(frozen=True)
class Document:
    """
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
        header = f"# Written by `stretto train`, in {shorten(os.getcwd(), 4096)}\n"
        whole, public = ((header + to_yaml(tree)).encode() for tree in (root, without_secrets(root)))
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
    for override in overrides:
        apply_override(root, override, problems)
    fields = _in_use(root)
    for scalar in left_out_secrets(Fields(where, fields)):
        problems.add(scalar.where, f"A secret was left out here. Give it as an override: {scalar.where.key}=...")
    modules = path.resolve().parent
    if (given := fields.pop(_MODULES, None)) is not None:
        if isinstance(given, Scalar) and os.path.isdir(folder := modules / os.path.expanduser(given.text)):
            modules = folder.resolve()
        elif not isinstance(given, Scalar) or not os.path.isabs(given.text):
            # An absolute one is passed over: a run that was moved to another machine finds its modules beside it.
            problems.add(given.where, f"{describe(given)} is no folder. Name the one that holds your modules.")
    return Document(Fields(root.where, fields), modules)


def _in_use(root: Fields) -> dict[Value, Node]:
    """Every key, less those that only hold anchors."""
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
        yield events.SequenceStartEvent(None, None, True, flow_style=all(type(each) is Scalar for each in node.items))
        for item in node.items:
            yield from _events(item)
        yield events.SequenceEndEvent()
    else:
        yield _scalar("null" if node.value is None else node.text, node.quoted)


def _scalar(text: str, quoted: bool) -> Any:
    style = '"' if quoted or not text.isprintable() else None
    return events.ScalarEvent(None, None, (True, True, True), text, style=style)
