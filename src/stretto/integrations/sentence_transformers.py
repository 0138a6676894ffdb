"""Models of sentence-transformers: a transformers backbone with its tokenizer, and small modules after it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from stretto.core.modules import plain_weights
from stretto.integrations.adapter import (
    Description,
    ModelAdapter,
    UnknownModelError,
    Weights,
    compare,
    derives_from,
    rebuilding,
    saved_files,
    write_files,
)
from stretto.integrations.transformers import Transformers, without_call_state
from stretto.integrations.twin import own_class, twin_of
from stretto.torch_private.modules import plain_name, uncompiled

_BACKBONES = Transformers()
_MODELS = ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "BaseModel")


class SentenceTransformers(ModelAdapter):
    library = "sentence_transformers"

    def accepts(self, model: nn.Module) -> bool:
        return any(derives_from(model, self.library, name) for name in _MODELS)

    def save(self, twin: Any, folder: Path) -> None:
        for module in twin.modules():
            for name in vars(module).keys() & {"tokenizer", "processor"}:
                vars(module)[name] = without_call_state(vars(module)[name])
        # The card would be the base model's, or one that is made by running the model in training.
        twin.save_pretrained(str(folder), create_model_card=False)

    def load(self, model: nn.Module, folder: Path) -> Any:
        kind = next(kind for kind in own_class(model).__mro__ if kind.__module__.startswith(f"{self.library}."))
        # The only code that this folder names is that of the model's own modules, which is running already.
        return kind(str(folder), device="cpu", trust_remote_code=True)

    def describe(self, model: Any) -> Description:
        backbones = {
            f"{name}.{plain_name(inner_name)}": _BACKBONES.describe(inner)
            for name, module in uncompiled(model).named_children()
            for inner_name, inner in uncompiled(module).named_children()
            if _BACKBONES.accepts(inner)
        }
        return {"library": self.library, "backbones": backbones}

    def lasting_files(self, model: nn.Module) -> dict[str, bytes]:
        """The model's folder, with no backbone, and with empty tensors for the other modules' weights."""
        twin = twin_of(model, {name: torch.empty(0) for name in plain_weights(model)})
        for module in filter(_BACKBONES.accepts, twin.modules()):
            vars(module)["save_pretrained"] = lambda *_, **__: None
        return saved_files(lambda folder: self.save(twin, folder))

    def export_described(
        self, description: Description, files: Mapping[str, bytes], weights: Weights, folder: Path
    ) -> None:
        """The library's loader imports whatever class a folder names, so here each module's files are checked alone."""
        if "modules.json" not in files:
            raise UnknownModelError("the run's folder lacks the files of its modules")
        write_files(files, folder)
        with rebuilding():
            paths = {entry["name"]: folder / Path(entry["path"]).name for entry in json.loads(files["modules.json"])}
        if not all(path.resolve().is_relative_to(folder.resolve()) for path in paths.values()):
            raise UnknownModelError("its modules.json names a folder outside the export")
        left = dict(weights)
        for name, backbone in description["backbones"].items():
            own = _taken(left, f"{name}.")
            _BACKBONES.export_described({**backbone, "trained": ()}, {}, own, paths[name.partition(".")[0]])
        for name, path in paths.items():
            if own := _taken(left, f"{name}."):
                _fill(path / "model.safetensors", own)


def _taken(weights: dict[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): weights.pop(name) for name in list(weights) if name.startswith(prefix)}


def _fill(file: Path, weights: Weights) -> None:
    if not file.is_file() or load_file(file).keys() != weights.keys():
        raise UnknownModelError("one of its modules saves its weights in a way of its own")
    with safe_open(file, framework="pt") as opened:
        metadata = opened.metadata()
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, file, metadata)
    compare(weights, load_file(file))
