"""Which modules `fit` puts in train mode. `from_pretrained` leaves a model in eval mode, and so may the user."""

from collections.abc import Collection, Iterator

from torch import Tensor, nn

from stretto.errors import warn
from stretto.integrations import adapter_for
from stretto.integrations.adapter import is_pretrained
from stretto.modules import dropouts, is_batch_norm
from stretto.torch_private.modules import plain_name


def wake_loaded(model: nn.Module, trained: Collection[Tensor]) -> None:
    """Put a loaded model in train mode if it holds all that is trained, as under PEFT, and so can be no teacher.

    Its frozen BatchNorm layers and the frozen models in it stay as they are. Where a BatchNorm layer trains, only the
    user knows whether its statistics should.
    """
    learning = {parameter for parameter in trained if parameter.requires_grad}.intersection(model.parameters())
    for _, loaded in _sleeping(model):
        if not (learning and adapter_for(loaded).was_loaded(loaded) and learning.issubset(loaded.parameters())):
            continue
        asleep = [module for module in loaded.modules() if not module.training]
        if not any(is_batch_norm(module) and learning.intersection(module.parameters()) for module in asleep):
            loaded.train()
            for module in asleep:
                if (is_batch_norm(module) or is_pretrained(module)) and learning.isdisjoint(module.parameters()):
                    module.eval()


def warn_of_training_in_eval_mode(model: nn.Module) -> None:
    """Call it after a step, whose gradients tell a backbone that learns from a teacher that doesn't."""
    for name, loaded in _sleeping(model):
        if all(parameter.grad is None for parameter in loaded.parameters()):
            continue
        if any(not module.training and (dropouts(module) or is_batch_norm(module)) for module in loaded.modules()):
            path = f"model.{plain_name(name)}"
            warn(
                f"{path} is trained in eval mode, as from_pretrained leaves it, so any dropout in it is off and any "
                f"BatchNorm statistics stand still. Call {path}.train() before fit, and then eval() on the layers "
                "that are meant to stay so.",
            )


def _sleeping(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost pretrained models inside `module` that are in eval mode."""
    for name, child in module.named_children():
        if is_pretrained(child) and not child.training:
            yield path + name, child
        else:
            yield from _sleeping(child, f"{path}{name}.")
