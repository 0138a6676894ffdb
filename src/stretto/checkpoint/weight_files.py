"""Reads the weights that `weights_from` names: a checkpoint's, an export, or another library's files."""

import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn

from stretto.checkpoint import codec
from stretto.checkpoint.base_origin import changed_by, inherit_base, name_base
from stretto.checkpoint.base_weights import check_adapters_need_no_base, is_only_base, under_both_names, with_adapters
from stretto.checkpoint.export import OTHER_VALUES, SUFFIX
from stretto.checkpoint.reader import Checkpoint, fetched_together, open_tensors
from stretto.checkpoint.torch_file import read_torch_file, weights_among
from stretto.checkpoint.weights import check_weights, load_weights
from stretto.core.modules import plain_weights
from stretto.errors import CheckpointError, listed
from stretto.integrations import adapter_for
from stretto.integrations.peft import ADAPTER_FILE
from stretto.integrations.peft_layers import adapter_configs, needs_no_base
from stretto.integrations.saved_adapter import adapter_under_model_names
from stretto.parallel import Channel, shards
from stretto.storage import Place

_ADAPTER_FILES = (ADAPTER_FILE, "adapter_model.bin")
_ADAPTER_CONFIG = "adapter_config.json"
_FOR_RENAMING = ("config.json", f"model{SUFFIX}.index.json", "pytorch_model.bin.index.json")
_WHOLE_MODEL = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors")
_PICKLED = re.compile(r"pytorch_model(-[0-9]+-of-[0-9]+)?\.bin")
_TRAINER_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")


def load_checkpoint_weights(checkpoint: Checkpoint, model: nn.Module, empty: Collection[Tensor]) -> set[str]:
    """Load the evaluation weights. The arguments and the result are as for `load_weight_files`."""
    weights = checkpoint.read(checkpoint.evaluation_part, under_both_names(model), empty)
    if is_only_base(model, weights):
        check_adapters_need_no_base(model, empty, checkpoint.place)
        _load_base(model, weights, checkpoint.place)
        return set()
    load_weights(model, check_weights(model, weights, checkpoint.place))
    return inherit_base(model, checkpoint.pretrained() or {})


def load_weight_files(source: Place, model: nn.Module, channel: Channel, empty: Collection[Tensor]) -> set[str]:
    """Load the weights of the model, of its adapter, or of the base under that. The `empty` tensors have no values yet.

    Returns the names of the parameters that may now differ from the base which the model's adapters name.
    """
    has_adapter = any(map(adapter_configs, model.modules()))
    with source.explaining(f"'{source}' can't be read"):
        folder, names = channel.on_first(lambda: _weight_files(source, has_adapter))
    if names[0] in _ADAPTER_FILES:
        return _load_adapter(folder, names[0], model, channel, empty)
    weights = _read(source, folder, names, model, channel, empty)
    if not is_only_base(model, weights):
        return _load_whole(model, weights, source, channel, empty)
    check_adapters_need_no_base(model, empty, source)
    is_named_by_folder = _WHOLE_MODEL.fullmatch(names[0]) or _PICKLED.fullmatch(names[0]) or len(names) > 1
    _load_base(model, weights, folder if is_named_by_folder else folder / names[0])
    return set()


def _load_base(model: nn.Module, weights: dict[str, Any], source: Place) -> None:
    load_weights(model, check_weights(model, with_adapters(model, weights), source))
    name_base(model, source)


def _load_whole(
    model: nn.Module, weights: dict[str, Any], source: Place, channel: Channel, empty: Collection[Tensor]
) -> set[str]:
    weights = check_weights(model, weights, source)
    changed = changed_by(model, weights, empty, channel)
    load_weights(model, weights)
    return changed


def _weight_files(source: Place, has_adapter: bool) -> tuple[Place, list[str]]:
    if source.is_file():
        return source.parent, [source.name]
    names = source.names()
    adapter = next((name for name in _ADAPTER_FILES if name in names), None)
    if has_adapter and adapter and any(map(_WHOLE_MODEL.fullmatch, names)):
        raise CheckpointError(
            f"'{source}' holds both an adapter and a whole model, which may be its base or have it merged in. To load "
            f"the adapter onto the script's base, name '{source / adapter}'. To put a new adapter on the whole model, "
            "move the saved one to another folder."
        )
    for name in (f"model{SUFFIX}", *_ADAPTER_FILES):  # As from_pretrained does: any others are not part of this export.
        if name in names:
            return source, [name]
    if found := [name for name in names if name.endswith(SUFFIX)] or list(filter(_PICKLED.fullmatch, names)):
        return source, found
    if steps := {int(match[1]): name for name in names if (match := _TRAINER_CHECKPOINT.fullmatch(name))}:
        return _weight_files(source / steps[max(steps)], has_adapter)
    raise CheckpointError(
        f"There is no checkpoint and no {SUFFIX} file at '{source}'. Name a checkpoint folder, a run_dir, an export "
        "or a Hugging Face folder. For a file of Lightning or torch.save, name the file itself."
    )


def _read(
    source: Place, folder: Place, names: list[str], model: nn.Module, channel: Channel, into: Collection[Tensor]
) -> dict[str, Any]:
    """The weights in these files, sharded like those of `model`. Tensors in `into` may be overwritten in place."""
    tensors, adapter = under_both_names(model), adapter_for(model)
    may_be_renamed = folder != source.parent and adapter.renames_weights(model)
    wanted = [*names, *_FOR_RENAMING] if may_be_renamed else names
    with ExitStack() as held:
        with source.explaining(f"'{source}' can't be read"):
            local = held.enter_context(fetched_together(folder, wanted, channel)).folder
            stored = held.enter_context(open_tensors([local / name for name in names if name.endswith(SUFFIX)], into))
        if names[0].endswith(SUFFIX):
            weights = {key: stored.get(key, tensors.get(key)) for key in stored.shapes}
            for name in names:
                weights |= _other_values(local / name, weights)
        else:
            files = [read_torch_file(local / name, folder / name) for name in names]
            entries = {key: value for file in files for key, value in file.items()}
            weights = _sharded_like(tensors, weights_among(entries, tensors, source))
        if may_be_renamed and weights.keys() - tensors.keys():
            weights = _sharded_like(tensors, renamed) if (renamed := adapter.read_weights(model, local)) else weights
    return weights


def _load_adapter(folder: Place, name: str, model: nn.Module, channel: Channel, empty: Collection[Tensor]) -> set[str]:
    """The base keeps the script's weights. One that has none gets them from the folder that the adapter names."""
    with ExitStack() as held, folder.explaining(f"'{folder}' can't be read"):
        local = held.enter_context(fetched_together(folder, [name, _ADAPTER_CONFIG], channel)).folder
        try:
            config = dict(json.loads((local / _ADAPTER_CONFIG).read_bytes()))
        except (FileNotFoundError, TypeError, ValueError):
            raise CheckpointError(f"'{folder / _ADAPTER_CONFIG}' is missing or damaged. Restore it.") from None
        if name.endswith(SUFFIX):
            with open_tensors([local / name]) as stored:
                saved = {key: stored.get(key) for key in stored.shapes}
        else:
            saved = read_torch_file(local / name, folder / name)
        tensors = plain_weights(model)
        adapter = _sharded_like(tensors, adapter_under_model_names(model, saved, config, folder))
    blank = set(map(id, empty))
    if lacking := [key for key, tensor in tensors.items() if id(tensor) in blank and key not in adapter]:
        if not all(needs_no_base(own) for module in model.modules() for own in adapter_configs(module).values()):
            raise CheckpointError(
                f"The adapter in '{folder}' depends on its base's weights, as DoRA and PiSSA do, so it can't go onto a "
                "base on the meta device. Load the base on the CPU with from_pretrained. The Trainer still shards it."
            )
        base = Place(os.path.abspath(str(config.get("base_model_name_or_path"))))  # A file never sends us to a URL.
        if not (names := channel.on_first(lambda: list(filter(_WHOLE_MODEL.fullmatch, base.names())))):
            raise CheckpointError(
                f"'{folder}' holds only an adapter, so nothing fills {listed(lacking, 2)} on the meta device. Load "
                f"the base with from_pretrained, or set base_model_name_or_path in its {_ADAPTER_CONFIG} to a local "
                "folder that holds the base."
            )
        _load_base(model, _read(base, base, names, model, channel, empty), base)
    return _load_whole(model, plain_weights(model) | adapter, folder, channel, ())


def _other_values(file: Path, tensors: dict[str, Any]) -> Any:
    """The file's sparse tensors and extra state. The dense tensors that they are made of are taken out of `tensors`."""
    with safe_open(file, framework="pt") as opened:
        text = (opened.metadata() or {}).get(OTHER_VALUES, "{}")
    try:
        return {name: codec.decode(tree, lambda _, key: tensors.pop(key)) for name, tree in json.loads(text).items()}
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"The metadata of {file.name} is malformed ({error!r:.200}). Export it again.") from error


def _sharded_like(tensors: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    """Copies that outlast the mapped files. A tensor of another shape than the model's stays whole, to be refused."""

    def copied(like: Any, weight: Tensor) -> Tensor:
        fits = shards.is_sharded(like) and like.shape == weight.shape
        return shards.shard_like(like, weight.detach()) if fits else weight.detach().clone()

    return {
        name: copied(tensors.get(name), weight) if isinstance(weight, Tensor) else weight
        for name, weight in weights.items()
    }
