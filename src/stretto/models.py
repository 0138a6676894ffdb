"""The modules of a run (the model, a loss module and companions), and copies of their weights."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn

from stretto.core.modules import plain_weights
from stretto.parallel import shards


def companion_prefix(name: str) -> str:
    return f"<companion {name}>"


class Models(Mapping[str, nn.Module]):
    """A run's modules by the prefix of their tensors' names.

    Attributes:
        main: The user's model. Its prefix is empty.
        companions: Those that the loss uses and nothing trains, by the user's names.
    """

    def __init__(
        self, model: nn.Module, loss: object = None, companions: Mapping[str, nn.Module] | None = None
    ) -> None:
        self.main, self._by_prefix = model, {"": model}
        self.companions = MappingProxyType(dict(companions or {}))
        if isinstance(loss, nn.Module) and all(loss is not module for module in model.modules()):
            self._by_prefix["<loss>"] = loss
        self.companions_by_prefix = {companion_prefix(name): module for name, module in self.companions.items()}
        self._by_prefix |= self.companions_by_prefix

    def __getitem__(self, prefix: str) -> nn.Module:
        return self._by_prefix[prefix]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_prefix)

    def __len__(self) -> int:
        return len(self._by_prefix)

    def modules(self) -> list[nn.Module]:
        """All of them, with every module inside them."""
        return [module for root in self.values() for module in root.modules()]

    def parameter_names(self) -> dict[Tensor, str]:
        """Every parameter, under the first name that it has."""
        names: dict[Tensor, str] = {}
        for prefix, module in self.items():
            for name, parameter in module.named_parameters(prefix):
                names.setdefault(parameter, name)
        return names


def all_weights(models: Mapping[str, nn.Module]) -> dict[str, Any]:
    """The `plain_weights` of every module, after its prefix."""
    return {prefix + name: value for prefix, module in models.items() for name, value in plain_weights(module).items()}


def whole_weights(model: nn.Module, keep: bool = True) -> dict[str, Any]:
    """A copy of `plain_weights` on the CPU, in which tied weights stay tied.

    Shards are gathered one tensor at a time, by all processes together. One that needs no copy passes `keep=False`.
    """
    weights = plain_weights(model)
    copies: dict[object, Tensor | None] = {}
    for tensor in weights.values():
        if isinstance(tensor, Tensor) and (identity := shards.identity(tensor)) not in copies:
            gathered = shards.whole(tensor)
            copies[identity] = gathered.to("cpu", copy=True) if keep else None
    return {
        name: copies[shards.identity(value)] if isinstance(value, Tensor) else value for name, value in weights.items()
    }
