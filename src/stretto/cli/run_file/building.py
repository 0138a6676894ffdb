"""Makes the objects that a checked run file names, and the Trainer from them."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from stretto import ConfigError, ConflictError, DataError, StrettoError, Trainer
from stretto.cli.run_file.annotations import NO_FIT, Wanted
from stretto.cli.run_file.checking import FAILED, Call, Group, check
from stretto.cli.run_file.document import Document
from stretto.cli.run_file.nodes import Scalar
from stretto.cli.run_file.problems import Problems, RunFileError, Where
from stretto.cli.tracebacks import arose_in_users_code
from stretto.run.settings import checked_seed, instance_of
from stretto.seeding import GlobalGenerators


class Builder:
    """Making one imports the user's modules and checks the file. It raises the problems, the earlier ones too."""

    def __init__(self, document: Document, problems: Problems) -> None:
        self._root, self._problems = document.root, problems
        self._seed = self._read_seed()
        self._built: dict[str, Any] = {}
        sys.path.insert(0, str(document.modules))  # For good, as for a script: loader workers import from it too.
        self._reseed()
        self._arguments = check(document, problems)
        if problems:
            self.arguments()

    def arguments(self) -> dict[str, Any]:
        """The Trainer's arguments. Each starts from the seed, so none depends on which others the file has."""
        for name in sorted(self._arguments, key=lambda name: (name != "model", name == "optimizers", name)):
            if name not in self._built:
                self._reseed()
                given = self._arguments[name]
                # The Trainer makes the optimizers, once algorithms have changed the model and it has been sharded.
                self._built[name] = self._make_optimizers if name == "optimizers" else self._build(given)
        self._problems.raise_any()
        return dict(self._built)

    def trainer(self, arguments: Mapping[str, Any]) -> Trainer:
        try:
            return Trainer(**arguments)
        except (ConfigError, ConflictError, DataError) as error:
            if isinstance(error, RunFileError) or arose_in_users_code(error):
                raise
            self._problems.add(self._subject_of(error), str(error))
            raise self._problems.error() from None

    def _build(self, given: Any, model: nn.Module | None = None) -> Any:
        if isinstance(given, Group):
            values = self._build_each(given.values, model)
            return values if values is FAILED or given.kind is dict else given.kind(values.values())
        if not isinstance(given, Call):
            return given
        args, kwargs = self._build_each(dict(enumerate(given.args))), self._build_each(given.kwargs)
        # Once the file is known to be wrong, no data is loaded. Built-ins are cheap, and check their own arguments.
        is_built_in = str(getattr(given.target, "__module__", "")).startswith("stretto.")
        if args is FAILED or kwargs is FAILED or (self._problems and not is_built_in):
            return FAILED
        if given.partial:
            return partial(given.target, *args.values(), **kwargs) if args or kwargs else given.target
        return self._attempt(given.where, lambda: given.target(*self._first(given, model), *args.values(), **kwargs))

    def _build_each(self, given: Mapping[Any, Any], model: nn.Module | None = None) -> Any:
        """In sorted order, so that moving a key in the file moves no random draw."""
        order = sorted(given, key=lambda key: (not isinstance(key, int), key if isinstance(key, int) else str(key)))
        built = {key: self._build(given[key], model) for key in order}
        return FAILED if any(each is FAILED for each in built.values()) else {key: built[key] for key in given}

    def _attempt(self, where: Where, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except RunFileError:
            raise
        except Exception as error:
            if arose_in_users_code(error):
                error.add_note(f"Raised while building {where}")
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
        """A torch scheduler needs it now, so the Trainer gets the optimizer and not the means to make it."""
        if "optimizers" not in self._built:
            self._built["optimizers"] = self._make_optimizers(instance_of(nn.Module, self._built["model"], "model"))
        if len(optimizers := self._built["optimizers"]) != 1:
            raise ConfigError("A torch scheduler in a run file needs exactly one optimizer. Use stretto's schedules.")
        return optimizers[0]

    def _make_optimizers(self, model: nn.Module) -> list[Any]:
        given = self._arguments["optimizers"]
        optimizers: list[Any] = []
        for each in given.values.values() if isinstance(given, Group) else [given]:
            made = each(model) if callable(each) else self._build(each, model)
            optimizers += made if isinstance(made, Sequence) else [made]
        self._problems.raise_any()
        return optimizers

    def _read_seed(self) -> int:
        """Ahead of the check, because the user's modules may draw as they are imported."""
        if (node := self._root.fields.get("seed")) is None:
            return 0
        seed = Wanted.of(int).scalar(node, "seed") if isinstance(node, Scalar) else NO_FIT
        checked = FAILED if seed is NO_FIT else self._attempt(node.where, lambda: checked_seed(seed))
        return 0 if checked is FAILED else checked

    def _reseed(self) -> None:
        GlobalGenerators().seed(self._seed)
        torch.manual_seed(self._seed)  # The accelerators' too.

    def _subject_of(self, error: StrettoError) -> Where:
        """The Trainer's errors name their argument, and the first key that one mentions is taken to be it."""
        fields = self._root.fields
        words = ["algorithms"] * isinstance(error, ConflictError) + re.findall(r"\w+", str(error).lower())
        return next((fields[word].where for word in words if word in fields), Where(self._root.where.source))


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
