"""Methods that scale the output of each residual branch: stochastic depth, and squeeze-and-excitation gates.

They are from Huang et al., "Deep Networks with Stochastic Depth", 2016, and Hu et al., "Squeeze-and-Excitation
Networks", 2018.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stretto import ConfigError, arguments
from stretto.functional.residuals import branch_ends
from stretto.functional.surgery import replace_modules
from stretto.functional.wrapping import Level, Selection, Wrapper, report, select, wrap


def apply_stochastic_depth(
    model: nn.Module,
    drop_rate: float = 0.2,
    per_sample: bool = True,
    modules: Selection | None = None,
    branches: Selection | None = None,
) -> list[str]:
    """Makes the model drop residual branches at random in training mode.

    Branch `l` of `L` is set to zero with probability `p = drop_rate * l / L`, and is otherwise divided by `1 - p`. So
    the model is unchanged in eval mode. Like dropout, it draws from torch's global generator, which activation
    checkpointing and `torch.compile` know how to replay.

    Args:
        model: The model, which is changed in place.
        drop_rate: The probability of dropping the last branch.
        per_sample: Whether to decide separately for each sample. With False, a branch is dropped for the whole batch,
            as in the paper. That is also done in any block that holds a layer with `batch_first=False`.
        modules: The modules to look for residual blocks in. It is a class, a pattern for module names such as
            `"blocks.*"`, or a list of these. By default it is the whole model.
        branches: The modules whose outputs are added to a shortcut, in the same form as `modules`. Give these in place
            of `modules` if the search does not find your residual blocks.

    Returns:
        The names of the modules whose outputs are dropped.
    """
    arguments.share(drop_rate, "StochasticDepth's drop_rate")
    if branches is not None and modules is not None:
        raise ConfigError("StochasticDepth takes modules (where to search) or branches (what to drop). Pass only one.")
    if branches is None:
        ends = branch_ends(model, select(model, modules))
    else:
        ends = dict.fromkeys(select(model, branches), model)
    for index, (end, block) in enumerate(ends.items(), start=1):
        batch_first = all(getattr(module, "batch_first", True) for module in block.modules())
        wrap(end, _Dropped(drop_rate * index / len(ends), per_sample and batch_first))
    return report(
        model,
        ends,
        "StochasticDepth found nothing to drop: no forward pass could be shown to compute x + F(x). If the model has "
        'residual blocks, name the last module of each F, as in StochasticDepth(branches="blocks.*.mlp").',
    )


class _Dropped(Wrapper):
    """The branch still runs, so every process takes the same course and nothing is read from the device."""

    level = Level.DROP

    def __init__(self, rate: float, per_sample: bool) -> None:
        self.rate, self.per_sample = rate, per_sample

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self.inner(*args, **kwargs)
        if not self.module.training or not self.rate:
            return outputs
        if isinstance(outputs, Tensor):
            return self._drop(outputs)
        if type(outputs) not in (tuple, list):
            raise ConfigError(
                f"StochasticDepth can't drop the {type(outputs).__name__} that {type(self.module).__name__} returns. "
                "Pass branches=... with modules that return a tensor, or a tuple that starts with one."
            )
        return type(outputs)([self._drop(outputs[0]), *outputs[1:]])

    def _drop(self, branch: Tensor) -> Tensor:
        shape = (branch.shape[0], *[1] * (branch.ndim - 1)) if self.per_sample else ()
        kept = torch.rand(shape, device=branch.device) >= self.rate
        # The factor stays a number: rounded to bf16 it would bias the branch by up to 0.4%.
        return (branch * kept).div_(1 - self.rate)


_MIN_HIDDEN = 8


def apply_squeeze_excite(
    model: nn.Module,
    optimizers: Optimizer | Iterable[Optimizer] = (),
    reduction: int = 16,
    min_channels: int = 8,
    modules: Selection | None = None,
    generator: torch.Generator | None = None,
) -> list[str]:
    """Adds a squeeze-and-excitation gate to the end of each residual branch, or after each `Conv2d` if there are none.

    A gate multiplies the channels by `sigmoid(W2 relu(W1 m + b1) + b2)`, where `m` holds each channel's mean over the
    image. It becomes the layer's submodule `squeeze_excite`, so the model's own weights keep their names.

    Args:
        model: The model, which is changed in place. A layer that already has a gate keeps it.
        optimizers: The optimizers to add the new parameters to. A new weight joins the parameter group of the nearest
            weight, and a new bias that of the nearest one-dimensional parameter.
        reduction: The ratio of a gate's channels to its hidden units. A gate has at least 8 hidden units.
        min_channels: A layer with fewer output channels gets no gate.
        modules: The `Conv2d` or `BatchNorm2d` layers to add gates to, or the modules to look for them in. It is a
            class, a pattern for module names such as `"blocks.*"`, or a list of these. By default it is the whole
            model.
        generator: The CPU generator for the gates' initial weights. By default it is torch's global one.

    Returns:
        The names of the layers that have gates.
    """
    arguments.count(reduction, "SqueezeExcite's reduction")
    arguments.count(min_channels, "SqueezeExcite's min_channels")
    layers = [
        site for scope in select(model, modules) for site in _sites(model, scope) if _channels(site) >= min_channels
    ]
    gates: dict[nn.Module, nn.Module] = {}
    for layer in layers:
        if not hasattr(layer, "squeeze_excite"):
            relatives = _nearest_parameters(model, layer)
            gate = _Gate(_channels(layer), max(_channels(layer) // reduction, _MIN_HIDDEN), generator)
            # `replace_modules` puts new parameters in the groups of those that the replaced module holds.
            layer.squeeze_excite = placeholder = nn.ParameterList(relatives)
            gates[placeholder] = gate.to(relatives[0].device, relatives[0].dtype).train(layer.training)
            wrap(layer, _Gated())
    replace_modules(model, gates, optimizers)
    return report(
        model,
        layers,
        f"SqueezeExcite found nothing to change. It needs an nn.Conv2d with at least {min_channels} output channels.",
    )


def _sites(model: nn.Module, scope: nn.Module) -> list[nn.Module]:
    if _channels(scope):
        return [scope]
    ends = [end for end in branch_ends(model, [scope]) if _channels(end)]
    return ends or [module for module in scope.modules() if isinstance(module, nn.Conv2d)]


def _channels(layer: nn.Module) -> int:
    if isinstance(layer, nn.Conv2d):
        return layer.out_channels
    is_norm = isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm)
    return layer.num_features if is_norm else 0  # type: ignore[return-value]


def _nearest_parameters(model: nn.Module, layer: nn.Module) -> list[nn.Parameter]:
    """A trainable matrix and vector from the layer or else from around it. In a frozen model, any parameter."""
    around = [module for module in model.modules() if any(member is layer for member in module.modules())]
    nearest: dict[bool, nn.Parameter] = {}
    for parameter in chain.from_iterable(module.parameters() for module in reversed(around)):
        if parameter.requires_grad:
            nearest.setdefault(parameter.ndim > 1, parameter)
    return list(nearest.values()) or [next(model.parameters())]


class _Gate(nn.Module):
    def __init__(self, channels: int, hidden: int, generator: torch.Generator | None) -> None:
        super().__init__()
        self.squeeze = _linear(channels, hidden, generator)
        self.excite = _linear(hidden, channels, generator)

    def forward(self, images: Tensor) -> Tensor:
        weights: Tensor = self.excite(self.squeeze(images.mean((-2, -1))).relu()).sigmoid()
        return images * weights[..., None, None]


def _linear(inputs: int, outputs: int, generator: torch.Generator | None) -> nn.Linear:
    """A layer with torch's usual initial weights, drawn from `generator`."""
    layer = nn.Linear(inputs, outputs, device="meta").to_empty(device="cpu")
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -(inputs**-0.5), inputs**-0.5, generator)
    return layer


class _Gated(Wrapper):
    level = Level.GATE

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.squeeze_excite(self.inner(*args, **kwargs))
