"""Hugging Face models and PEFT adapters, in the folders that `from_pretrained` loads."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from stretto.modules import plain_name, uncompiled

ADAPTER_FILE = "adapter_model.safetensors"

_Weights = dict[str, Tensor]
_PEFT_PREFIX = "base_model.model."


def is_pretrained(model: object) -> bool:
    return callable(getattr(model, "save_pretrained", None))


def has_adapter(model: object) -> bool:
    return is_pretrained(model) and bool(getattr(model, "peft_config", None))


def configs_of(model: Any) -> dict[str, str]:
    """By name, the files that make a folder of all of `model`'s weights one that `from_pretrained` loads."""
    if is_pretrained(model) and not has_adapter(model):
        # A run must not lose its checkpoints over a config that isn't the usual kind, or that JSON can't hold.
        with suppress(AttributeError, TypeError, ValueError):
            facts = {"architectures": [_own_class(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
            configs = {"config.json": json.dumps(json.loads(model.config.to_json_string()) | facts, indent=2) + "\n"}
            if model.can_generate():
                configs["generation_config.json"] = model.generation_config.to_json_string()
            return configs
    return {}


def load_pretrained(folder: Path, model: nn.Module, strict: bool = False) -> _Weights:
    """The weights that `from_pretrained` gives a model of this class. If `strict`, it may not make up or drop any."""
    # It casts all to one type, which for a model of several must be one that rounds none of them.
    tensors = [each for each in model.state_dict().values() if isinstance(each, Tensor) and each.is_floating_point()]
    types = {each.dtype for each in tensors if each.element_size() > 1}
    options = {"dtype": reduce(torch.promote_types, types)} if len(types) > 1 else {}
    load = partial(_own_class(model).from_pretrained, folder, **options)
    with torch.random.fork_rng(devices=[]):
        if not strict:
            return dict(load().state_dict())
        loaded, report = load(use_safetensors=True, output_loading_info=True)
    if any(report.values()):
        raise ValueError(report)
    return dict(loaded.state_dict())


def save_adapters(folder: Path, weights: _Weights, model: Any) -> tuple[_Weights, _Weights]:
    """Write the adapters without their base. Returns what the folder should hold, and what it does."""
    from peft import PeftModel, get_peft_model_state_dict

    meant = {}
    with _prompts_from(weights, model):
        model.save_pretrained(folder, state_dict=dict(weights))
        for adapter in model.peft_config if isinstance(model, PeftModel) else model.active_adapters():
            tensors = get_peft_model_state_dict(model, dict(weights), adapter, save_embedding_layers=False)
            meant[adapter] = {_unwrapped(name): tensor for name, tensor in tensors.items()}
    expected: _Weights = {}
    found: _Weights = {}
    base = {_unwrapped(name): tensor for name, tensor in weights.items()}
    for adapter, tensors in meant.items():
        file = next(path for path in (folder / adapter / ADAPTER_FILE, folder / ADAPTER_FILE) if path.is_file())
        stored = {_unwrapped(name): tensor for name, tensor in load_file(file).items()}
        # PEFT may add the base's embeddings.
        tensors = {name: base[name] for name in stored if name in base} | tensors
        expected |= {f"{adapter}/{name}": tensor for name, tensor in tensors.items()}
        found |= {f"{adapter}/{name}": tensor for name, tensor in stored.items()}
    _warn_of_lost_training(model, {name.partition("/")[2] for name in found})
    return expected, found


@contextmanager
def _prompts_from(weights: _Weights, model: Any) -> Iterator[None]:
    """PEFT gets a learnt prompt by running the model's prompt encoder, whatever state_dict it is given."""
    own = getattr(model, "prompt_encoder", None)
    if not isinstance(own, nn.ModuleDict):
        yield
        return
    model.prompt_encoder = _twin(own, weights, "prompt_encoder").eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.prompt_encoder = own


def _twin(module: nn.Module, weights: _Weights, path: str) -> nn.Module:
    """`module` with other weights and none of its hooks, since those of FSDP would wait for the other processes."""
    twin: nn.Module = object.__new__(_own_class(module))
    nn.Module.__init__(twin)
    vars(twin).update({name: value for name, value in vars(module).items() if not hasattr(twin, name)})
    for name, parameter in module._parameters.items():
        setattr(twin, name, None if parameter is None else nn.Parameter(weights[f"{path}.{name}"], False))
    for name, buffer in module.named_buffers(recurse=False):
        twin.register_buffer(name, weights.get(f"{path}.{name}", buffer).cpu())
    for name, child in module.named_children():
        twin.add_module(name, _twin(child, weights, f"{path}.{name}"))
    return twin


def _warn_of_lost_training(model: Any, kept: set[str]) -> None:
    trainable = [plain_name(name) for name, parameter in model.named_parameters() if parameter.requires_grad]
    lost = [name for name in trainable if _unwrapped(name) not in kept and not _is_of(model.peft_config, name)]
    if lost:
        warnings.warn(
            f"The export holds only the adapter, so it lacks the training of {', '.join(lost[:6])}"
            f"{' and more' * (len(lost) > 6)}. Name their layers in the adapter's modules_to_save, or export all the "
            "weights to a .safetensors file.",
            RuntimeWarning,
            stacklevel=1,
        )


def _is_of(adapters: Mapping[str, Any], name: str) -> bool:
    return not adapters.keys().isdisjoint(name.split("."))


def _unwrapped(name: str) -> str:
    return name.removeprefix(_PEFT_PREFIX)


def _own_class(module: nn.Module) -> Any:
    """The module's class, under the wrapper of torch.compile and the subclass that FSDP gives it."""
    return next(kind for kind in type(uncompiled(module)).__mro__ if "FSDP" not in kind.__name__)
