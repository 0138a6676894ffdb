"""Weights for use outside the run: writing an export, and checking it."""

import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor, nn

from stretto.checkpoint import codec
from stretto.checkpoint.reader import Checkpoint, open_tensors
from stretto.checkpoint.saved_folder import replacing, stored_files
from stretto.checkpoint.tensor_file import check_storable, safetensors_chunks
from stretto.checkpoint.weights import count_non_finite, inexact_values
from stretto.errors import CheckpointError, ConfigError, NonFiniteError, listed
from stretto.integrations import ADAPTERS, exporter_for
from stretto.integrations.adapter import Description, ModelAdapter, UnknownModelError, compare, write_files
from stretto.integrations.peft import merged, no_adapter
from stretto.models import companion_prefix
from stretto.storage import Place
from stretto.torch_private.modules import plain_name, uncompiled

SUFFIX = ".safetensors"
OTHER_VALUES = "stretto.values"
"""The key of a file's metadata that describes what is no dense tensor: sparse tensors, and modules' extra state."""


_WriteFolder = Callable[[dict[str, Tensor], Path], None]


def tokenizer_folder(run_dir: Place) -> Place:
    return run_dir / "tokenizer"


def model_files_folder(run_dir: Place, module: str, companion: str | None = None) -> Place:
    """Where a run keeps the `lasting_files` of the model or a companion, or of one of their submodules."""
    root = "model" if companion is None else f"companion-{quote(companion, safe='')}"
    return run_dir / "model-files" / f"{root}.{module}".rstrip(".")


def check_companion(name: object, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        raise ConfigError(f"The run has no companion {name!r:.60}. Its companions are: {', '.join(known) or 'none'}.")


def refuse_runs_own_folder(target: Place, run_dir: Place | None) -> None:
    """An export there would replace the files that later exports need."""
    if run_dir is None:
        return
    for folder in (tokenizer_folder(run_dir), model_files_folder(run_dir, "").parent):
        inner, outer = (
            os.path.realpath(place.path) if place.remote is None else place.path for place in (target, folder)
        )
        if f"{inner}/".startswith(f"{outer}/") and (target.remote is None) == (folder.remote is None):
            raise ConfigError(
                f"The run keeps its own files in '{folder}', so an export can't go there. Choose another path, such "
                f"as '{run_dir / 'export'}'. An exported folder includes the tokenizer."
            )


def export_model(
    target: Place,
    weights: Mapping[str, Any],
    model: nn.Module,
    trained: Collection[str],
    tokenizer: Mapping[str, bytes],
    merge: bool,
) -> None:
    """Write `weights` as the library of `model` would, with the files of a `tokenizer` beside them."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        if merge:
            weights, model = merged(model, weights)
        adapter = exporter_for(model)
        write = None if adapter is None else lambda tensors, draft: adapter.export(model, tensors, trained, draft)
        _write(target, weights, tokenizer, write)


def export_described(
    target: Place,
    weights: Mapping[str, Any],
    descriptions: Mapping[str, Description] | None,
    run_dir: Place,
    module: str,
    companion: str | None,
    merge: bool,
) -> None:
    """Write what `export_model` would, from what a run has recorded. `descriptions` are by module name."""
    if target.name.endswith(SUFFIX) and not merge:
        _write(target, weights, {}, None)
        return
    if descriptions is None:
        raise UnknownModelError("the release that saved this checkpoint did not describe companions")
    adapted = [name for name, described in descriptions.items() if "adapters" in described]
    if merge and module not in adapted:
        raise no_adapter(adapted[0] if adapted else None)
    with run_dir.explaining(f"'{run_dir}' can't be read"):
        tokenizer = stored_files(tokenizer_folder(run_dir))
        files = stored_files(model_files_folder(run_dir, module, companion))
    if (description := descriptions.get(module)) is None:
        _write(target, weights, tokenizer, None)
        return
    if (adapter := ADAPTERS.get(description["library"])) is None:
        raise UnknownModelError(f"this version of Stretto doesn't know the library {description['library']!r}")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        if merge:
            export_model(target, weights, adapter.rebuilt_for(description, weights), (), tokenizer, merge)
        else:
            _write(target, weights, tokenizer, partial(adapter.export_described, description, files))


def _write(
    target: Place, weights: Mapping[str, Any], tokenizer: Mapping[str, bytes], write: _WriteFolder | None
) -> None:
    """Write one file, or a folder. Nothing at `target` changes until what was written has been read back."""
    tensors, others = _as_tensors(weights)
    with target.explaining(f"The export to '{target}' failed", "Mend that, or choose another path."):
        if target.name.endswith(SUFFIX):
            with target.parent.drafted() as draft:
                _write_file(draft / target.name, tensors, others)
            return
        for name in others if write else ():
            raise CheckpointError(
                f"{name} is no dense tensor, so from_pretrained couldn't load it. Export to a {SUFFIX} file."
            )
        with replacing(target) as draft:
            write_files(tokenizer, draft)
            if write is None:
                _write_file(draft / f"model{SUFFIX}", tensors, others)
            else:
                write(tensors, draft)


def _write_file(path: Path, tensors: dict[str, Tensor], others: dict[str, Any]) -> None:
    # Each name of a tied weight gets its own copy, so that a strict load_state_dict finds them all.
    Place(str(path)).create(safetensors_chunks(tensors, {OTHER_VALUES: json.dumps(others)} if others else {}))
    with open_tensors([path]) as stored:
        compare(tensors, {key: stored.get(key) for key in stored.shapes})


def exportable_weights(checkpoint: Checkpoint, module: str | None = None, companion: str | None = None) -> Any:
    """The checkpoint's evaluation weights or a companion's weights, or those of one submodule.

    If the run did not check them when it saved, a NaN is refused here. Infinities pass, because masks hold them.
    """
    if companion is None:
        weights = checkpoint.read(checkpoint.evaluation_part)
    else:
        check_companion(companion, checkpoint.companions)
        weights = checkpoint.read_module(companion_prefix(companion), {})
    weights = _of_module(weights, plain_name(module)) if module else weights
    unchecked = inexact_values(weights) if checkpoint.non_finite is None else {}
    if spoilt := [name for name, values in unchecked.items() if count_non_finite(values)[0]]:
        raise NonFiniteError(
            f"'{checkpoint.place}' has NaN in {listed(spoilt)}, so nothing was exported. Build a Trainer with "
            "Checkpoints(weights_from=...) on an earlier checkpoint, or on this one if the NaN is a buffer's "
            "placeholder, and call its export."
        )
    return weights


def _of_module(weights: Mapping[str, Any], module: str) -> dict[str, Any]:
    prefix = f"{module}."
    if own := {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}:
        return own
    parts = ", ".join(dict.fromkeys(name.partition(".")[0] for name in weights if "." in name)) or "none"
    raise ConfigError(f"The checkpoint has no weights of a module {module!r}. Its submodules are: {parts}.")


def _as_tensors(weights: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The dense tensors to write, and the other values as JSON that refers to some of them."""
    tensors = {
        name: weight.detach()
        for name, weight in weights.items()
        if isinstance(weight, Tensor) and weight.layout is torch.strided
    }
    rest = {name: weight for name, weight in weights.items() if name not in tensors}

    def put(path: codec.KeyPath, tensor: Tensor) -> str:
        key = "/".join(path)
        while key in tensors or key in weights:
            key += "'"
        tensors[key] = tensor.detach()
        return key

    others = {name: codec.encode(value, put, (name,)) for name, value in rest.items()}
    for name, tensor in tensors.items():
        check_storable(tensor, name)
    return tensors, others


def library_models(model: nn.Module) -> Iterator[tuple[str, nn.Module, ModelAdapter]]:
    """Each module that a library would save, with its name. The whole model's name is empty."""
    for name, module in model.named_modules(remove_duplicate=False):
        if uncompiled(module) is module and (adapter := exporter_for(module)) is not None:
            yield plain_name(name), module, adapter


def describe_pretrained(model: nn.Module, trained: Collection[str]) -> dict[str, str]:
    """The part `pretrained` of a checkpoint: by module name, a `Description` as JSON text."""
    found = {}
    for name, module, adapter in library_models(model):
        try:
            description = dict(adapter.describe(module))
            if "adapters" in description:  # Any other folder holds all the weights.
                description["trained"] = within(name, trained)
            found[name] = json.dumps(description, default=sorted)
        except (AttributeError, TypeError, ValueError):
            # A run must not lose its checkpoints over a config that isn't the usual kind, or that JSON can't hold.
            found[name] = json.dumps(ModelAdapter().describe(module))
    return found


def within(module: str, names: Collection[str]) -> list[str]:
    """The tensor names that belong to this submodule, without the submodule's prefix."""
    prefix = f"{module}." if module else ""
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
