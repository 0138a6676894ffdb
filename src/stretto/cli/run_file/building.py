"""Makes the objects that a checked run file names, and the Trainer from them."""

import copy
import random
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from stretto import ConfigError, ConflictError, DataError, StrettoError, Trainer
from stretto.cli.run_file.annotations import NO_FIT, Expected
from stretto.cli.run_file.checking import FAILED, Call, Group, Optimizers, check, is_built_in
from stretto.cli.run_file.document import ANCHORS_PREFIX, Document
from stretto.cli.run_file.names import Reference
from stretto.cli.run_file.parsing import Scalar
from stretto.cli.run_file.problems import Problems, RunFileError, Where, arose_in_users_code
from stretto.cli.run_file.shared_draws import drawn_apart
from stretto.core.seeding import GlobalGenerators, derive_seed
from stretto.errors import safe_message
from stretto.run.settings import checked_seed, instance_of

_LOADERS = ("train_dataloader", "eval_dataloader")


class Builder:
    """Builds a run file's objects. The constructor imports the user's modules, checks the file and raises problems."""

    def __init__(self, document: Document, problems: Problems) -> None:
        self.document, self._root, self._problems = document, document.root, problems
        self._seed = self._read_seed()
        self._built: dict[str, Any] = {}
        sys.path.insert(0, str(document.modules))  # For good, as for a script: loader workers import from it too.
        self._drew: set[str] = set()  # The keys that drew random numbers as they were built.
        self._uses: dict[str, set[str]] = {}  # For each key, those that it refers to, directly or through another.
        self._followed: set[str] = set()
        self._reseed(self._seed)
        self._arguments = check(document, problems)
        if problems:
            self.arguments()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Builder":
        """A trial run copies the means to make optimizers, which must refer to its own modules. No data is copied."""
        twin = memo[id(self)] = copy.copy(self)
        modules = {name: value for name, value in self._built.items() if isinstance(value, nn.Module)}
        twin._built = self._built | copy.deepcopy(modules, memo)
        return twin

    def arguments(self) -> dict[str, Any]:
        """Builds the Trainer's arguments. Each starts from the same seed, so none depends on the file's other keys."""
        for name, given in self._arguments.items():
            if name not in self._built:
                self._built[name] = self._build_key(name, given)
                if name in _LOADERS and all(key in self._built for key in _LOADERS):
                    self._draw_evaluation_apart()
        self._problems.raise_any()
        arguments = {name: value for name, value in self._built.items() if not name.startswith(ANCHORS_PREFIX)}
        if arguments.get("seed") is None:  # The file's own, although the code that it names may have set another.
            arguments["seed"] = self._seed
        return arguments

    def trainer(self, arguments: Mapping[str, Any]) -> Trainer:
        try:
            return Trainer(**arguments)
        except (ConfigError, ConflictError, DataError) as error:
            if isinstance(error, RunFileError) or arose_in_users_code(error):
                raise
            self._problems.add(self._subject_of(error), str(error))
            raise self._problems.error() from None

    def _build_key(self, name: str, given: Any) -> Any:
        """Each named evaluation loader starts from the seed too, or a second random split would overlap the first."""
        if name == "eval_dataloader" and _names_loaders(given):
            built = {key: self._build_key(f"{name}.{key}", loader) for key, loader in given.values.items()}
            return FAILED if any(loader is FAILED for loader in built.values()) else built
        self._reseed(self._seed)
        self._followed = set()
        built = self._build(given)
        self._uses[name] = self._followed.union(*(self._uses.get(key, ()) for key in self._followed))
        if name.startswith((*_LOADERS, ANCHORS_PREFIX)) and self._has_drawn():
            self._drew.add(name)
        return built

    def _build(self, given: Any, model: nn.Module | None = None) -> Any:
        if isinstance(given, Group):
            values = self._build_all(given.values, model)
            return values if values is FAILED or given.kind is dict else given.kind(values.values())
        if isinstance(given, Reference):
            return self._follow(given)
        if isinstance(given, Optimizers):
            # One that exists already is passed as it is, for the Trainer to point at the sharded parameters.
            exists = any(isinstance(item, Reference) for item in given.items)
            return self._optimizers_now(given) if exists else partial(self._make_optimizers, given)
        if isinstance(given, Call) and given.meta:
            with torch.device("meta"):
                return self._call(given, model)
        return self._call(given, model) if isinstance(given, Call) else given

    def _call(self, call: Call, model: nn.Module | None) -> Any:
        target = self._build(call.target)
        args, kwargs = self._build_all(dict(enumerate(call.args))), self._build_all(call.kwargs)
        # Once the file is known to be wrong, no data is loaded. Built-ins are cheap, and check their own arguments.
        if args is FAILED or kwargs is FAILED or (self._problems and not is_built_in(target)):
            return FAILED
        if call.partial:
            return partial(target, *args.values(), **kwargs) if args or kwargs else target
        return self._attempt(call.where, lambda: target(*self._first(call, model), *args.values(), **kwargs))

    def _follow(self, reference: Reference) -> Any:
        self._followed.add(reference.key)
        if (found := self._built.get(reference.key, FAILED)) is FAILED:
            return FAILED
        if reference.key == "optimizers":
            found = self._runs_optimizers()
            found = found[0] if len(found) == 1 and not "".join(reference.steps[:1]).isdecimal() else found
        return self._attempt(reference.where, lambda: reference.follow(found))

    def _build_all(self, given: Mapping[Any, Any], model: nn.Module | None = None) -> Any:
        """In sorted order, so that moving a key in the file moves no random draw."""
        order = sorted(given, key=lambda key: (not isinstance(key, int), key if isinstance(key, int) else str(key)))
        built = {key: self._build(given[key], model) for key in order}
        return FAILED if any(value is FAILED for value in built.values()) else {key: built[key] for key in given}

    def _attempt(self, where: Where, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except RunFileError:
            raise
        except Exception as error:
            if arose_in_users_code(error):
                error.add_note(safe_message(f"Raised while building {where}"))
                raise
            self._problems.add(where, str(error) if isinstance(error, StrettoError) else _one_line(error))
            return FAILED

    def _first(self, call: Call, model: nn.Module | None) -> list[Any]:
        if call.first == "optimizer":
            return [self._only_optimizer()]
        if call.first is None or model is None:
            return []
        return [model.parameters() if call.first == "parameters" else model]

    def _only_optimizer(self) -> Any:
        if len(optimizers := self._runs_optimizers()) != 1:
            raise ConfigError(
                "A torch scheduler in a run file needs exactly one optimizer. Use stretto's schedules, or give it "
                "optimizer: {_ref_: ...}."
            )
        return optimizers[0]

    def _runs_optimizers(self) -> Any:
        """Makes the run's optimizers early, for something that refers to them. The Trainer then gets these objects."""
        if not isinstance(given := self._arguments.get("optimizers"), Optimizers):
            return []
        if not isinstance(self._built.get("optimizers"), list):
            self._built["optimizers"] = self._optimizers_now(given)
        return self._built["optimizers"]

    def _optimizers_now(self, given: Optimizers) -> list[Any]:
        self._problems.raise_any()
        return self._make_optimizers(given, instance_of(nn.Module, self._built.get("model"), "model"))

    def _make_optimizers(self, given: Optimizers, model: nn.Module) -> list[Any]:
        optimizers: list[Any] = []
        for item in given.items:
            made = self._build(item, model)
            made = made(model) if callable(made) else made
            optimizers += made if isinstance(made, Sequence) else [made]
        self._problems.raise_any()
        return optimizers

    def _read_seed(self) -> int:
        """Reads the seed before the check, because the user's modules may draw random numbers when imported."""
        if (node := self._root.fields.get("seed")) is None:
            return 0
        seed = Expected.of(int).scalar(node, "seed") if isinstance(node, Scalar) else NO_FIT
        checked = FAILED if seed is NO_FIT else self._attempt(node.where, lambda: checked_seed(seed))
        return 0 if checked is FAILED else checked

    def _reseed(self, seed: int) -> None:
        GlobalGenerators().seed(seed)
        torch.manual_seed(seed)  # The accelerators' too.

    def _has_drawn(self) -> bool:
        """Whether the global generators have moved on from the file's seed."""
        now = _draw()
        self._reseed(self._seed)
        return now != _draw()

    def _draw_evaluation_apart(self) -> None:
        if self._problems:
            return
        given, name = self._arguments["eval_dataloader"], "eval_dataloader"
        others = {"train_dataloader": self._built["train_dataloader"]}
        if not _names_loaders(given):
            self._built[name] = self._apart(others, self._built[name], name, given)
            return
        for key in sorted(loaders := self._built[name], key=str):
            loaders[key] = self._apart(others, loaders[key], f"{name}.{key}", given.values[key])
            others[f"{name}.{key}"] = loaders[key]

    def _apart(self, others: Mapping[str, Any], loader: Any, name: str, given: Any) -> Any:
        """What both loaders refer to is one object, as the data under a split is, so it is never drawn again."""
        first = loader
        for other_name, other in others.items():
            own = self._uses[name] - self._uses[other_name]
            if self._drew & {name, *own} and self._drew & {other_name, *self._uses[other_name]}:
                loader = drawn_apart(other, loader, partial(self._build_again, name, given, own))
        if loader is not first:
            self._uses[name] = set()  # It holds copies of its own now.
        return loader

    def _build_again(self, name: str, given: Any, own: set[str]) -> Any:
        """A loader from another seed, on new copies of the `own` keys that it refers to."""
        kept, self._built = self._built, dict(self._built)
        try:
            for key, value in self._arguments.items():
                if key in own and key.startswith(ANCHORS_PREFIX):
                    self._reseed(derive_seed(self._seed, key))
                    self._built[key] = self._build(value)
            self._reseed(derive_seed(self._seed, name))
            built = self._build(given)
        finally:
            self._built = kept
        self._problems.raise_any()
        return built

    def _subject_of(self, error: StrettoError) -> Where:
        """The Trainer's errors name their argument, and the first key that one mentions is taken to be it."""
        fields = self._root.fields
        words = ["algorithms"] * isinstance(error, ConflictError) + re.findall(r"\w+", str(error).lower())
        return next((fields[word].where for word in words if word in fields), Where(self._root.where.source))


def _names_loaders(given: Any) -> bool:
    return isinstance(given, Group) and given.kind is dict


def _draw() -> tuple[float, ...]:
    return torch.rand((), dtype=torch.float64, device="cpu").item(), np.random.random(), random.random()


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
