"""Compares a run file with the signatures of what it names, and lists the calls to make. It calls nothing itself."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stretto import ConfigError, Trainer
from stretto.cli.run_file.annotations import ANYTHING, NO_FIT, Expected
from stretto.cli.run_file.document import ANCHORS_PREFIX, Document
from stretto.cli.run_file.names import Reference, UnknownNameError, building_order, find, is_name
from stretto.cli.run_file.parsing import REF, Fields, Items, Node, Scalar, Value, describe, referred_keys
from stretto.cli.run_file.problems import Problems, Where, closest

FAILED: Any = object()
"""Stands for a value whose problem has been noted."""

_TARGET, _ARGS, _PARTIAL, _META = _RESERVED = ("_target_", "_args_", "_partial_", "_meta_")
_NEEDED_TO_FIT = ("optimizers", "train_dataloader", "max_duration")
# Where the Trainer's annotation says less than a run file needs to know.
_NARROWER = dict.fromkeys(("metrics", "train_metrics"), Expected.of(Mapping[str, Callable[..., Any]], None))
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class Call:
    """A mapping with a `_target_`, checked and ready to be called.

    Attributes:
        partial: Whether the result is the function with these arguments bound, and not what it returns.
        first: What the run passes as the first argument: the "model", its "parameters" or the "optimizer".
        meta: Whether it and its arguments are built on the meta device.
    """

    where: Where
    target: Callable[..., Any] | Reference
    args: list[Any]
    kwargs: dict[str, Any]
    partial: bool = False
    first: str | None = None
    meta: bool = False


@dataclass(frozen=True)
class Group:
    """A list, tuple, set or dict, some of whose values may be calls."""

    kind: type
    values: dict[Any, Any]


@dataclass(frozen=True)
class Optimizers:
    """The optimizers of the run or of a phase. They are made after algorithms and sharding have changed the model."""

    items: list[Any]


def check(document: Document, problems: Problems) -> dict[str, Any]:
    """Returns what each top-level key is made from, in building order. A key that has a problem is FAILED."""
    checker = _Checker(document, problems)
    checked = checker.trainer()
    keys = sorted(checked, key=lambda key: (key != "model", key != "optimizers", key))
    return {key: checked.get(key, FAILED) for key in building_order(keys, checker.references, problems)}


class _Checker:
    def __init__(self, document: Document, problems: Problems) -> None:
        self._root, self._modules, self._problems = document.root, document.modules, problems
        self.references: list[Reference] = []

    def trainer(self) -> dict[str, Any]:
        parameters, fields = dict(inspect.signature(Trainer).parameters), dict(self._root.fields)
        for name in _NEEDED_TO_FIT:
            if name != "optimizers" or "phases" not in fields:
                parameters[name] = parameters[name].replace(default=Parameter.empty)
        shared = [key for key in fields if isinstance(key, str) and key.startswith(ANCHORS_PREFIX)]
        checked = {key: self._value(fields.pop(key), ANYTHING) for key in shared}
        return checked | self._keywords(Trainer, list(parameters.values()), fields, self._root.where, ())

    def _argument(self, target: Any, parameter: Parameter, node: Node) -> Any:
        expected = (_NARROWER.get(parameter.name) if target is Trainer else None) or Expected.by(parameter, target)
        is_null = isinstance(node, Scalar) and node.value is None
        if parameter.name != "optimizers" or not is_built_in(target) or is_null:
            return self._value(node, expected)
        items = [self._optimizer(item, expected) for item in (node.items if isinstance(node, Items) else [node])]
        return FAILED if any(item is FAILED for item in items) else Optimizers(items)

    def _optimizer(self, node: Node, expected: Expected) -> Any:
        if not isinstance(node, Fields) or _TARGET not in node.fields:
            return self._value(node, expected)
        target = self._target(node.fields[_TARGET])
        if isinstance(target, Reference):  # A method of the model needs no model.
            return self._call(node, target)
        return self._call(node, target, "parameters" if _is_a(target, Optimizer) else "model")

    def _reference(self, node: Fields) -> Any:
        path = node.fields[REF]
        if len(node.fields) > 1:
            return self._fail(node.where, f"{REF} stands alone. To call it, write {_TARGET}: {{{REF}: ...}}.")
        if not isinstance(path, Scalar):
            return self._fail(path.where, f"Expected a path, such as model.critic, but got {describe(path)}.")
        try:
            reference = Reference.parse(path.text, path.where)
        except ConfigError as error:
            return self._fail(path.where, str(error))
        if reference.key not in self._root.fields:
            near = closest(reference.key, map(str, self._root.fields))
            fix = f"Did you mean {near}?" if near else "A reference starts with one, as in model.critic."
            return self._fail(path.where, f"The file has no top-level key '{reference.key}'. {fix}")
        self.references.append(reference)
        return reference

    def _value(self, node: Node, expected: Expected) -> Any:
        if isinstance(node, Scalar):
            return self._scalar(node, expected)
        if isinstance(node, Items):
            if (fit := expected.items(len(node.items))) is None:
                return self._mismatch(node, expected)
            return Group(fit[0], dict(enumerate(map(self._value, node.items, fit[1]))))
        if REF in node.fields:
            return self._reference(node)
        if _TARGET in node.fields:
            return self._call(node, self._target(node.fields[_TARGET]))
        values = expected.values()
        options = getattr(expected.options_class, "__dataclass_fields__", ())
        for key, field in node.fields.items():
            near = None if key in options else closest(key, [_TARGET, REF])
            if near and (values is None or str(key).startswith("_")):
                return self._fail(field.where, f"Unknown key. Did you mean {near}?")
        if expected.options_class is not None:
            return self._call(node, expected.options_class)
        if values is None or any(key in node.fields for key in _RESERVED):
            return self._mismatch(node, expected, f" with no {_TARGET}")
        return Group(dict, {key: self._value(field, values) for key, field in node.fields.items()})

    def _scalar(self, node: Scalar, expected: Expected) -> Any:
        try:
            value = expected.scalar(node, node.where.key.rpartition(".")[2])
        except ConfigError as error:
            return self._fail(node.where, str(error))
        may_name_function = isinstance(value, str) and expected.takes_function and "." in value and is_name(value)
        if value is not NO_FIT and not may_name_function:
            return value
        if not isinstance(node.value, str) or not is_name(node.text):
            return self._mismatch(node, expected)
        try:
            found = find(node.text, self._modules)
        except UnknownNameError as error:
            is_meant_as_name = "." in node.text or expected.takes_function
            return self._fail(node.where, str(error)) if is_meant_as_name else self._mismatch(node, expected)
        if expected.accepts(found):
            return found
        if callable(found):
            return self._fail(node.where, f"This only names {node.text}. To call it, write {{{_TARGET}: {node.text}}}.")
        return self._mismatch(node, expected)

    def _target(self, node: Node) -> Any:
        if isinstance(node, Fields) and REF in node.fields:
            return self._reference(node)
        if not isinstance(node, Scalar) or node.value is None:
            return self._fail(node.where, f"Expected the name of a class or a function, but got {describe(node)}.")
        try:
            found = find(node.text, self._modules)
        except UnknownNameError as error:
            return self._fail(node.where, str(error))
        return found if callable(found) else self._fail(node.where, f"{node.text} is no class and no function.")

    def _call(self, node: Fields, target: Any, first: str | None = None) -> Any:
        parameters, first = _parameters(target), "optimizer" if _is_a(target, LRScheduler) else first
        fields = {key: field for key, field in node.fields.items() if key not in _RESERVED}
        partial = _PARTIAL in node.fields and self._value(node.fields[_PARTIAL], Expected.of(bool))
        meta = _META in node.fields and self._value(node.fields[_META], Expected.of(bool))
        positional = node.fields.get(_ARGS, Items(node.where, []))
        if not isinstance(positional, Items):
            return self._mismatch(positional, Expected.of(list))
        slots = [slot for slot in parameters if slot.kind in _POSITIONAL]
        if first is not None and slots:
            chosen = [fields[slots[0].name]] if slots[0].name in fields else positional.items[: first != "model"]
            if any(key for given in chosen for key in referred_keys(given)):
                first, partial = None, False
            elif (given := fields.pop(slots[0].name, None)) is not None:
                fix = f" To choose some, write {{{REF}: model.head.parameters()}}." * (first == "parameters")
                self._fail(given.where, f"The run passes the {first} itself. Delete this key.{fix}")
        skipped = int(first is not None)
        args = self._positional(target, parameters, slots[skipped:], positional)
        taken = [slot.name for slot in slots[: skipped + len(args)]]
        kwargs = self._keywords(target, parameters, fields, node.where, taken, complete=not partial or bool(first))
        if FAILED in (target, partial, meta):
            return FAILED
        return Call(node.where, target, args, kwargs, partial and first is None, first, meta)

    def _positional(self, target: Any, parameters: list[Parameter], slots: list[Parameter], node: Items) -> list[Any]:
        slots = slots + [slot for slot in parameters if slot.kind is Parameter.VAR_POSITIONAL] * len(node.items)
        if len(node.items) > len(slots):
            return [self._fail(node.where, f"{_name(target)} takes at most {len(slots)} by position.")]
        return [self._argument(target, slot, item) for item, slot in zip(node.items, slots, strict=False)]

    def _keywords(
        self,
        target: Any,
        parameters: list[Parameter],
        fields: Mapping[Value, Node],
        where: Where,
        taken: Collection[str],
        complete: bool = True,
    ) -> dict[str, Any]:
        """`taken` names the parameters that were given by position. Unless `complete`, any may be left out."""
        named = {slot.name: slot for slot in parameters if slot.kind in _NAMED}
        others = next((slot for slot in parameters if slot.kind is Parameter.VAR_KEYWORD), None)
        kwargs = {}
        for key, field in fields.items():
            name = str(key)
            if name in taken and name in named:
                kwargs[name] = self._fail(field.where, f"This is also given in {_ARGS}. Keep one.")
            elif (parameter := named.get(name, None if name.startswith("_") else others)) is not None:
                kwargs[name] = self._argument(target, parameter, field)
            else:
                kwargs[self._unknown(target, name, field, [known for known in named if known not in taken])] = FAILED
        needed = [slot.name for slot in parameters if slot.default is slot.empty and slot.kind in _POSITIONAL + _NAMED]
        if complete and (absent := [name for name in needed if name not in (*kwargs, *taken)]):
            fix = "" if isinstance(target, type) else f" To pass the function itself, add {_PARTIAL}: true."
            kwargs[absent[0]] = self._fail(where, f"{_name(target)} needs {' and '.join(absent)}.{fix}")
        return kwargs

    def _unknown(self, target: Any, key: str, field: Node, known: list[str]) -> str:
        """Returns the key that was probably meant, which then isn't reported as missing too."""
        near = closest(key, [*known, *_RESERVED * (target is not Trainer)])
        listed = f"It takes {', '.join(known)}." if known else f"Arguments with no name go in {_ARGS}."
        self._fail(field.where, f"{_name(target)} has no such argument. {f'Did you mean {near}?' if near else listed}")
        self._value(field, ANYTHING)
        return near or key

    def _mismatch(self, node: Node, expected: Expected, detail: str = "") -> Any:
        near = isinstance(node, Scalar) and closest(node.text, map(str, expected.choices))
        hint = f" Did you mean {near}?" if near else ""
        return self._fail(node.where, f"Expected {expected}, but got {describe(node)}{detail}.{hint}")

    def _fail(self, where: Where, message: str) -> Any:
        self._problems.add(where, message)
        return FAILED


def _parameters(target: Any) -> list[Parameter]:
    try:
        return list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):  # It is written in C, or it wasn't found. Its arguments are still worth checking.
        return [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]


def is_built_in(target: Any) -> bool:
    return not isinstance(target, Reference) and str(getattr(target, "__module__", "")).startswith("stretto.")


def _is_a(target: Any, kind: type) -> bool:
    return isinstance(target, type) and issubclass(target, kind)


def _name(target: Any) -> str:
    return getattr(target, "__name__", "It")
