"""Takes the secrets out of a run file's tree, and finds where a file has had them taken out."""

from collections.abc import Iterator
from typing import Any

from stretto.cli.run_file.nodes import Fields, Items, Node, Scalar
from stretto.redaction import REDACTED, redact


def without_secrets(root: Node) -> Node:
    return _with_values(root, redact(_values(root)))


def left_out_secrets(root: Node) -> Iterator[Scalar]:
    """The values that hold the mark of a redaction in the place of a secret. Elsewhere it is ordinary text."""

    def walk(node: Node, redacted: Any) -> Iterator[Scalar]:
        if not isinstance(node, Scalar):
            pairs = (node.fields.values(), redacted.values()) if isinstance(node, Fields) else (node.items, redacted)
            for child, redacted_child in zip(*pairs, strict=True):
                yield from walk(child, redacted_child)
        elif REDACTED in node.text and redacted == node.text:
            yield node

    # With something that is secret in any place put for each mark, redacting brings back the marks that stood for one.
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
