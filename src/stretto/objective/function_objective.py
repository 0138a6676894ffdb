"""The objective of `objective=` and of a `Phase`: a function that calls the model itself and returns the loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from stretto.data import batch as batches
from stretto.data.spec import count_targets
from stretto.data.targets import WeightedTargets, weighted_targets, with_plain_targets
from stretto.errors import ConfigError
from stretto.objective.objective import Objective
from stretto.objective.soft_targets import SoftLoss, smoothed
from stretto.state import State


class FunctionObjective(Objective):
    """Calls the user's function as its forward pass, so its outputs are already the loss."""

    def __init__(self, function: Callable[..., Any], plain: Objective, view: State) -> None:
        super().__init__(plain.model, None, plain.spec, plain.device, plain.loss_over, plain.models.companions, True)
        self.function, self.in_forward = None, True
        self._is_plain_cross_entropy = self._is_torchs_own = False
        self._call, self._view = function, view

    @property
    def code(self) -> object:
        return self._call

    def forward(self, batch: Any) -> Any:
        targets = weighted_targets(batch)
        if targets is None:
            return self._call(self.model, batch, self._view)
        if len(targets.shares) == 1:
            with smoothed(targets.smoothing):
                return self.forward(with_plain_targets(batch))
        with _MixedCrossEntropy():
            return self._call(self.model, batch, self._view)

    def loss(self, outputs: Any, batch: Any) -> Any:
        if outputs is None:
            raise ConfigError("The objective returned None. Return a mean, or a tuple or dict of means.")
        return outputs

    def explain_call(self, batch: Any) -> str:
        if weighted_targets(batch) is None:
            return f"The objective is given the whole batch: {batches.describe(batch)}."
        return (
            "The objective is given mixed targets, as WeightedTargets. Hand them straight to cross_entropy or "
            "nll_loss, or use their probabilities(classes)."
        )


class _MixedCrossEntropy(TorchFunctionMode):
    """Lets `cross_entropy` and `nll_loss` take `WeightedTargets`, so that the model need run only once."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if (func is not F.cross_entropy and func is not F.nll_loss) or type(args[1]) is not WeightedTargets:
            return func(*args, **options)
        (scores, targets), ignored = args, options["ignore_index"]

        def loss(indices: Tensor) -> Any:
            return func(scores, indices, **options)

        if options["reduction"] != "mean":
            with smoothed(targets.smoothing):
                return sum(loss(share.indices) * share.weight for share in targets.shares)
        terms = [count_targets(share.indices, ignored, options["weight"]) * share.weight for share in targets.shares]
        return SoftLoss(ignored)(loss, None, targets, terms)
