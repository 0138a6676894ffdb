"""Finds a model's weights in a file that `torch.save` wrote, without running any code that the file names."""

import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stretto.errors import CheckpointError, listed
from stretto.torch_private.modules import EXTRA_STATE, plain_name

_SAVE_ALONE = 'torch.save(model.state_dict(), "weights.pt")'
_DEEPEST = 4


def read_torch_file(path: Path, source: object) -> dict[str, Any]:
    """The values in the file's nested dicts, by their keys joined with dots. `source` names the file in messages."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle can raise anything.
        if isinstance(error, pickle.UnpicklingError) and (kind := re.search(r"GLOBAL ([\w.]+)", str(error))):
            raise CheckpointError(
                f"'{source}' holds a Python object ({kind[1]}), and unpickling that could run any code. If you trust "
                f"the file, load it yourself, and save its weights alone: {_SAVE_ALONE}."
            ) from None
        raise CheckpointError(
            f"'{source}' is damaged, or holds no weights that torch.load(weights_only=True) can read. Name a "
            f".safetensors file, or one that was written as by {_SAVE_ALONE}."
        ) from error
    if isinstance(content, Mapping) and "pytorch-lightning_version" in content:
        content = content.get("state_dict")  # Its callbacks may keep other copies, which Lightning doesn't load either.
    entries = dict(_entries(content, "", _DEEPEST)) if isinstance(content, Mapping) else {}
    if not any(isinstance(value, Tensor) for value in entries.values()):
        raise CheckpointError(f"'{source}' holds no state_dict. Write one as by {_SAVE_ALONE}.")
    return entries


def _entries(content: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if depth and isinstance(value, Mapping) and not str(key).endswith(EXTRA_STATE):
            yield from _entries(value, f"{prefix}{key}.", depth - 1)
        else:
            yield plain_name(f"{prefix}{key}"), value


def weights_among(entries: Mapping[str, Any], wanted: Mapping[str, Any], source: object) -> dict[str, Any]:
    """The entries under the prefix that gives the most `wanted` names, such as `state_dict.model.`, without it."""

    def under(prefix: str) -> dict[str, Any]:
        found = {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}
        return {
            name: value
            for name, value in found.items()
            if isinstance(value, Tensor) or (name in wanted and not isinstance(wanted[name], Tensor))
        }

    matches = Counter(
        key[:start]
        for key in entries
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[start:] in wanted
    )
    most = max(matches.values(), default=0)
    prefixes = [prefix for prefix, count in matches.items() if count == most] or [""]
    fitting = [prefix for prefix in prefixes if _have_same_shapes(under(prefix), wanted)]
    if len(fitting) > 1:
        raise CheckpointError(
            f"'{source}' holds several sets of weights with the model's names, under "
            f"{listed([repr(prefix.rstrip('.')) for prefix in fitting])}. Load the one that you mean into the model, "
            f"or save it alone: {_SAVE_ALONE}."
        )
    return under((fitting or prefixes)[0])


def _have_same_shapes(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Other names beside the wanted ones don't rule a set out, since the model's own may lie beside a copy of it."""
    pairs = ((found[name], wanted[name]) for name in found.keys() & wanted.keys())
    return all(not isinstance(own, Tensor) or is_lazy(own) or saved.shape == own.shape for saved, own in pairs)
