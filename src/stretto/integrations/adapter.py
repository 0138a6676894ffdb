"""`ModelAdapter`: what Stretto needs to know of one library's models."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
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


class UnknownModelError(CheckpointError):
    """A checkpoint's description is not enough to write the model's folder."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The model can't be rebuilt without your script: {reason}. Call Trainer.export there, or export all the "
            "weights, unmerged, to a path that ends in .safetensors."
        )


class ModelAdapter:
    """Serves any model that has `save_pretrained`. Each library's subclass adds what is particular to it."""

    library = "other"

    def accepts(self, model: nn.Module) -> bool:
        return is_pretrained(model)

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
            # A loader chooses the types. It has widened what it changed, so casting back is exact.
            found = loaded.state_dict().items()
            compare(weights, {name: tensor.to(weights.get(name, tensor).dtype) for name, tensor in found})

    def save(self, twin: Any, folder: Path) -> None:
        """Call the library's own way to save. It may change `twin`."""
        twin.save_pretrained(str(folder))

    def load(self, model: nn.Module, folder: Path) -> nn.Module | None:
        """What the library's own loader makes of a folder that `model` was saved to. None if it has no loader."""
        loader = getattr(own_class(model), "from_pretrained", None)
        return None if loader is None else loader(str(folder))

    def describe(self, model: Any) -> Description:
        """What each checkpoint records of the model."""
        return {"library": self.library}

    def lasting_files(self, model: nn.Module) -> dict[str, bytes]:
        """What `export_described` needs that is too large for each checkpoint. The run's folder holds it once."""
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
    return callable(getattr(model, "save_pretrained", None))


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
    for name in sorted(written.keys() | read.keys()):
        if name not in written or name not in read or not _same(written[name], read[name]):
            raise misread(name)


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
