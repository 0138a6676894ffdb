"""`ModelAdapter`: what Stretto needs to know of one library's models."""

import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stretto.errors import CheckpointError
from stretto.integrations.quantized import quantized_names
from stretto.integrations.twin import own_class, twin_of
from stretto.torch_private.modules import uncompiled

Weights = Mapping[str, Tensor]
Description = Mapping[str, Any]
"""JSON values from which a model's folder can be written without the script. `library` names the adapter."""


# These say where a model came from, and how it is run or exported. They don't change what it computes.
_INCIDENTAL_SETTINGS = {
    *("transformers_version", "architectures", "dtype", "torch_dtype", "use_cache", "name_or_path"),
    *("peft_version", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "runtime_config"),
}


class UnknownModelError(CheckpointError):
    """A checkpoint's description is not enough to write the model's folder."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The model can't be rebuilt without your script: {reason}. Call Trainer.export there, or export all the "
            "weights, unmerged, to a path that ends in .safetensors."
        )


class ModelAdapter:
    """Answers Stretto's questions about one library's models, and exports them. It holds no state.

    This class gives the default answers, which suit a plain PyTorch module and any model that follows Hugging Face's
    conventions. It exports any model that has `save_pretrained`. A library's subclass overrides what differs.
    """

    library = "other"

    def accepts(self, model: nn.Module) -> bool:
        """Whether `model` is one of this library's."""
        return is_pretrained(model)

    # What training asks about a model.

    def head(self, model: Any) -> nn.Module | None:
        """The layer that gives a language model's logits, if the model names one."""
        return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None

    def initialiser(self, model: Any) -> Callable[[nn.Module], object] | None:
        """The function that draws the weights of each module inside `model`, after that module's own reset."""
        return model._init_weights if is_pretrained(model) and hasattr(type(model), "_init_weights") else None

    def configs(self, module: nn.Module) -> dict[str, Any]:
        """The config objects that `module` itself holds. Its main config has the empty name.

        The others are those of PEFT adapters, which can be injected into a module of any library.
        """
        adapters = vars(module).get("peft_config")
        held = {"": vars(module).get("config"), **(adapters if isinstance(adapters, dict) else {})}
        return {name: config for name, config in held.items() if is_pretrained(config)}

    def tensor_parallel_plan(self, model: nn.Module) -> Mapping[str, Any]:
        """The model's own parallel styles, by patterns over the names of its modules. It may be empty."""
        return getattr(model, "tp_plan", None) or {}

    def makes_cache(self, model: nn.Module) -> bool:
        """Whether a call of the model may fill a key-value cache unless it is given `use_cache=False`."""
        return False

    def has_loss_function(self, model: nn.Module) -> bool:
        """Whether the model's own `forward` computes its loss in a function that `wrapping_loss` can wrap."""
        return False

    def wrapping_loss(self, model: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
        """Inside it, the model calls `wrapper(loss_function, ...)` in place of `loss_function(...)`."""
        return nullcontext()

    # Exporting a model.

    def export(self, model: nn.Module, weights: Weights, trained: Collection[str], folder: Path) -> None:
        """Write the folder that the library would save if `model` held `weights`, and check it. `model` is unchanged.

        `trained` names the parameters that training may have changed.
        """
        twin = twin_of(model, weights)
        self.save(twin, folder)
        try:
            loaded = self.load(twin, folder)
        except (RuntimeError, TypeError, ValueError) as error:
            raise misread(f"the model ({error})") from error
        if loaded is not None:
            compare_loaded(weights, loaded)

    def save(self, twin: Any, folder: Path) -> None:
        """Call the library's own way to save. It may change `twin`."""
        twin.save_pretrained(str(folder))

    def load(self, model: nn.Module, folder: Path) -> nn.Module | None:
        """Load a folder that `model` was saved to, with the library's own loader. Returns None if it has none."""
        loader = getattr(own_class(model), "from_pretrained", None)
        return None if loader is None else loader(str(folder))

    def renames_weights(self, model: nn.Module) -> bool:
        """Whether the library may save this model's weights under other names than they have in the model."""
        return False

    def read_weights(self, model: nn.Module, folder: Path) -> Weights | None:
        """If it `renames_weights`: a folder's weights under the model's names, or None if they don't fit the model."""
        return None

    def describe(self, model: Any) -> Description:
        """The description of the model that each checkpoint stores."""
        return {"library": self.library}

    def lasting_files(self, model: nn.Module) -> dict[str, bytes]:
        """Files for `export_described` that are too large for every checkpoint. The run's folder stores them once."""
        return {}

    def rebuild(self, description: Description, kind: type | None = None) -> nn.Module:
        """A model with the described layers. Its class is `kind`, or else one of the library's own."""
        raise UnknownModelError("its class is not one of transformers, diffusers or timm")

    def export_described(
        self, description: Description, files: Mapping[str, bytes], weights: Weights, folder: Path
    ) -> None:
        """Write what `export` would, from a description and the `lasting_files`, running none of the user's code."""
        self.export(self.rebuilt_for(description, weights), weights, description["trained"], folder)

    def rebuilt_for(self, description: Description, weights: Weights, kind: type | None = None) -> nn.Module:
        """The model that `weights` belong to, on the meta device. Quantized layers come as ordinary ones."""
        with rebuilding(), torch.device("meta"):
            model = self.rebuild(description, kind)
        quantized = quantized_names(weights)
        built, saved = (
            {name: tensor.shape for name, tensor in tensors.items() if name not in quantized}
            for tensors in (model.state_dict(), weights)
        )
        if built != saved:
            raise UnknownModelError("its layers are not those that its configuration describes")
        return model


def is_pretrained(model: object) -> bool:
    """Whether it saves itself in Hugging Face's way, as that library's models and configs do."""
    return callable(getattr(model, "save_pretrained", None))


def defining_settings(config: Any) -> Any:
    """A config's `to_dict()` with only the settings that decide what the model computes."""
    if not isinstance(config, dict):
        return config
    kept = (key for key in config if not key.startswith("_") and key not in _INCIDENTAL_SETTINGS)
    return {key: defining_settings(config[key]) for key in kept}


def derives_from(model: nn.Module, library: str, class_name: str) -> bool:
    """`isinstance`, without importing the library."""
    kinds = type(uncompiled(model)).__mro__
    return any(kind.__name__ == class_name and kind.__module__.startswith(f"{library}.") for kind in kinds)


@contextmanager
def rebuilding() -> Iterator[None]:
    """Explain why a description could not be acted on."""
    try:
        yield
    except ImportError as error:
        raise CheckpointError(f"Exporting this model needs a library that is missing: {error}. Install it.") from None
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, CheckpointError):
            raise
        raise UnknownModelError(f"rebuilding it gave {type(error).__name__}: {error}") from error


def compare(written: Weights, read: Weights) -> None:
    """Raise a `CheckpointError` unless the weights that were read back have the bits of those that were written."""
    for name in sorted(written.keys() | read.keys()):
        if name not in written or name not in read or not _same(written[name], read[name]):
            raise misread(name)


def compare_loaded(written: Weights, loaded: nn.Module) -> None:
    """Like `compare`, for a loader that chooses the types. It has widened what it changed, so casting back is exact."""
    found = loaded.state_dict().items()
    compare(written, {name: tensor.to(written.get(name, tensor).dtype) for name, tensor in found})


def _same(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    flat = (tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,)) for tensor in (first, second))
    return torch.equal(*(tensor.view(torch.uint8) for tensor in flat))


def misread(name: str) -> CheckpointError:
    return CheckpointError(
        f"The export was read back and {name} differs, so it was not kept. Check the disk. Or, if an algorithm changed "
        "the layers of a Hugging Face model, which from_pretrained can't rebuild, export to a .safetensors file."
    )


def saved_files(save: Callable[[Path], object]) -> dict[str, bytes]:
    """What `save` writes into an empty folder, by path within it."""
    with tempfile.TemporaryDirectory(prefix="stretto-") as folder:
        save(Path(folder))
        return {name: Path(folder, name).read_bytes() for name in files_in(Path(folder))}


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
