"""The models, key-value caches and tokenizers of Hugging Face transformers."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial, reduce
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from stretto.integrations.adapter import (
    Description,
    ModelAdapter,
    UnknownModelError,
    Weights,
    compare,
    derives_from,
    rebuilding,
    saved_files,
)
from stretto.integrations.packing import forward_arguments
from stretto.integrations.twin import own_class

_CONFIG, _GENERATION_CONFIG = "config.json", "generation_config.json"


class Transformers(ModelAdapter):
    library = "transformers"

    def accepts(self, model: nn.Module) -> bool:
        return derives_from(model, "transformers", "PreTrainedModel")

    def makes_cache(self, model: nn.Module) -> bool:
        return "use_cache" in forward_arguments(model)

    def has_loss_function(self, model: Any) -> bool:
        if not hasattr(type(model), "loss_function") or self.head(model) is None:
            return False
        return not isinstance(model.loss_function, nn.Module)

    @contextmanager
    def wrapping_loss(self, model: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
        assigned = vars(model).get("_loss_function")
        model.loss_function = partial(wrapper, model.loss_function)
        try:
            yield
        finally:
            if assigned is None:
                del model._loss_function
            else:
                model.loss_function = assigned

    def load(self, model: nn.Module, folder: Path) -> Any:
        return _load_pretrained(folder, model)[0]

    def renames_weights(self, model: nn.Module) -> bool:
        """transformers saves some architectures under the names of its earlier versions."""
        return True

    def read_weights(self, model: nn.Module, folder: Path) -> Weights | None:
        try:
            loaded, mismatches = _load_pretrained(folder, model)
        except (OSError, RuntimeError, TypeError, ValueError):  # The caller reports which names differ.
            return None
        return None if any(mismatches.values()) else loaded.state_dict()

    def describe(self, model: Any) -> Description:
        kind, config = own_class(model), deepcopy(model.config)
        config.architectures, config.dtype = [kind.__name__], str(model.dtype).removeprefix("torch.")
        configs = {_CONFIG: config.to_json_string()}
        if model.can_generate():
            configs[_GENERATION_CONFIG] = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
        described = {"library": self.library, "configs": configs, "name_or_path": str(config.name_or_path)}
        if kind.__module__.startswith("transformers."):
            return described
        unsaved = [*getattr(model, "all_tied_weights_keys", ()), *(model._keys_to_ignore_on_save or ())]
        return described | {"own_class": True, "saves_code": model._auto_class is not None, "unsaved": unsaved}

    def rebuild(self, description: Description, kind: Any = None) -> Any:
        import transformers

        configs = description["configs"]
        if (kind := kind or _library_class(description)) is None:
            raise UnknownModelError("its base is of a class that transformers doesn't have")
        # An implementation can be the name of a kernel to download and run. A saved config never has one.
        settings = json.loads(configs[_CONFIG], object_hook=_without_implementations)
        config = kind.config_class.from_dict(kind.config_class._decode_special_floats(settings))
        config.name_or_path = description.get("name_or_path", "")
        model = kind(config)
        if _GENERATION_CONFIG in configs:
            model.generation_config = transformers.GenerationConfig(**json.loads(configs[_GENERATION_CONFIG]))
        return model

    def export_described(
        self, description: Description, files: Mapping[str, bytes], weights: Weights, folder: Path
    ) -> None:
        with rebuilding():
            is_known = _library_class(description) is not None
        if is_known:
            super().export_described(description, files, weights, folder)
            return
        # A class of the user's can't be built here, but its folder is only its configs and its weights.
        if description.get("saves_code"):
            raise UnknownModelError("its folder holds the code of its class")
        for name in description["configs"].keys() & {_CONFIG, _GENERATION_CONFIG}:
            (folder / name).write_text(description["configs"][name], encoding="utf-8")
        unsaved = set(description.get("unsaved", ()))
        kept = {name: tensor.contiguous().clone() for name, tensor in weights.items() if name not in unsaved}
        save_file(kept, folder / "model.safetensors", {"format": "pt"})
        compare(kept, load_file(folder / "model.safetensors"))


def is_cache(value: Any) -> bool:
    """Whether it is a cache of keys and values."""
    return hasattr(value, "get_seq_length")


def has_history(cache: Any, block: nn.Module) -> bool:
    """Whether the cache already holds keys and values for the attention layer in `block`."""
    indices = (getattr(module, "layer_idx", None) for module in block.modules())
    return bool(cache.get_seq_length(next((index for index in indices if index is not None), 0)))


def _load_pretrained(folder: Path, model: nn.Module) -> tuple[nn.Module, dict[str, Any]]:
    """What `from_pretrained` gives for a model of this class, and its report of the weights it made up or dropped."""
    # It casts all to one type, which for a model of several must be one that rounds none of them.
    tensors = [value for value in model.state_dict().values() if isinstance(value, Tensor)]
    types = {tensor.dtype for tensor in tensors if tensor.is_floating_point() and tensor.element_size() > 1}
    options = {"dtype": reduce(torch.promote_types, types)} if len(types) > 1 else {}
    with torch.random.fork_rng(devices=[]):
        loaded, report = own_class(model).from_pretrained(
            folder,
            use_safetensors=any(folder.glob("*.safetensors")),
            weights_only=True,
            output_loading_info=True,
            **options,
        )
    return loaded, report


def _library_class(description: Description) -> Any:
    import transformers

    name = json.loads(description["configs"].get(_CONFIG, "{}")).get("architectures", ["None"])[0]
    kind = None if description.get("own_class") else getattr(transformers, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def _without_implementations(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in settings if "attn_impl" not in key and "experts_impl" not in key}


class Tokenizer(Protocol):
    """A Hugging Face tokenizer or processor."""

    def save_pretrained(self, save_directory: str, /) -> object: ...


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    return saved_files(lambda folder: without_call_state(tokenizer).save_pretrained(str(folder)))


def without_call_state(tokenizer: Any) -> Any:
    """A fast tokenizer keeps the padding and truncation of its last call, and would save them. This copy has none."""
    backend = _backend(tokenizer)
    if backend is None or (backend.padding is None and backend.truncation is None):
        return tokenizer
    backend = _backend(tokenizer := deepcopy(tokenizer))
    backend.no_padding()
    backend.no_truncation()
    return tokenizer


def _backend(tokenizer: Any) -> Any:
    return getattr(getattr(tokenizer, "tokenizer", tokenizer), "backend_tokenizer", None)
