"""`key.path=value`, from the command line."""

import re
from dataclasses import replace

from stretto.cli.run_file.nodes import Fields, Node, Scalar, describe, likely_mistake, referred_keys
from stretto.cli.run_file.parsing import DEEPEST, parse
from stretto.cli.run_file.problems import Problems, RunFileError, Where, shorten
from stretto.redaction import REDACTED, names_secret

ANCHORS_PREFIX = "x-"
"""A top-level key that starts with this is no argument. It holds anchors, or an object to refer to."""

_STEP = r"\w[\w/-]{0,199}"
_PATH = re.compile(rf"{_STEP}(\.{_STEP}|\[[0-9]{{1,9}}\])*")
_KEY = re.compile(r"(?<![\w-])([\w-]+)['\"]? *[:=]")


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
