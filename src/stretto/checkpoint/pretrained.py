"""Hugging Face models and PEFT adapters, in the folders that `from_pretrained` loads."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from stretto.errors import listed
from stretto.modules import plain_name, uncompiled

ADAPTER_FILE = "adapter_model.safetensors"

_Weights = dict[str, Tensor]
_CONFIGURATIONS = ("config", "generation_config", "peft_config")
_PEFT_PREFIX = "base_model.model."


def is_pretrained(model: object) -> bool:
    return callable(getattr(model, "save_pretrained", None))


def has_adapter(model: object) -> bool:
    return is_pretrained(model) and bool(getattr(model, "peft_config", None))


def configs_of(model: Any) -> dict[str, str]:
    """By name, the files that make a folder of all of `model`'s weights one that `from_pretrained` loads."""
    return {} if has_adapter(model) else model_configs(model)


def model_configs(model: Any) -> dict[str, str]:
    # A run must not lose its checkpoints over a config that isn't the usual kind, or that JSON can't hold.
    with suppress(AttributeError, TypeError, ValueError):
        if is_pretrained(model):
            facts = {"architectures": [own_class(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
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
    load = partial(own_class(model).from_pretrained, folder, **options)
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
    model.prompt_encoder = twin_of(own, weights, "prompt_encoder.").eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.prompt_encoder = own


def twin_of(module: nn.Module, weights: _Weights, prefix: str = "", made: dict[int, Any] | None = None) -> nn.Module:
    """`module` with other weights and none of its hooks, since those of FSDP would wait for the other processes.

    What was tied is tied, and what is done to the twin or its configuration leaves `module` as it is.
    """
    module, made = uncompiled(module), {} if made is None else made
    if id(module) in made:
        return made[id(module)]  # type: ignore[no-any-return]
    twin: Any = object.__new__(own_class(module))
    made[id(module)] = twin
    nn.Module.__init__(twin)
    for name in vars(module).keys() - {*vars(twin), "forward"}:  # A wrapped forward is bound to `module`.
        value = vars(module)[name]
        if name in _CONFIGURATIONS:
            value = deepcopy(value, made)
        vars(twin)[name] = value.copy() if type(value) in (list, dict, set) else value
    twin._non_persistent_buffers_set = set(module._non_persistent_buffers_set)
    for name, each in module._parameters.items():
        if each is not None and id(each) not in made:
            made[id(each)] = nn.Parameter(weights[prefix + name], requires_grad=False)
        twin._parameters[name] = None if each is None else made[id(each)]
    for name, buffer in module._buffers.items():
        twin._buffers[name] = weights.get(prefix + name, buffer if buffer is None or buffer.is_meta else buffer.cpu())
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else twin_of(child, weights, f"{prefix}{name}.", made)
    return twin  # type: ignore[no-any-return]


def _warn_of_lost_training(model: Any, kept: set[str]) -> None:
    trainable = [plain_name(name) for name, parameter in model.named_parameters() if parameter.requires_grad]
    lost = [name for name in trainable if _unwrapped(name) not in kept and not _is_of(model.peft_config, name)]
    if lost:
        warnings.warn(
            f"The export holds only the adapter, so it lacks the training of {listed(lost)}. Name their layers in "
            "the adapter's modules_to_save, or export all the weights to a .safetensors file.",
            RuntimeWarning,
            stacklevel=1,
        )


def _is_of(adapters: Mapping[str, Any], name: str) -> bool:
    return not adapters.keys().isdisjoint(name.split("."))


def _unwrapped(name: str) -> str:
    return name.removeprefix(_PEFT_PREFIX)


def own_class(module: nn.Module) -> Any:
    """The module's class, under the wrapper of torch.compile and the subclass that FSDP gives it."""
    return next(kind for kind in type(uncompiled(module)).__mro__ if "FSDP" not in kind.__name__)
