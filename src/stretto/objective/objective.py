"""How a model is called, how its loss is taken, and how many terms that loss is a mean of."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from stretto.data import batch as batches
from stretto.data.spec import BatchSpec, Count, count_samples, count_targets, count_tokens, is_integer, split_batch
from stretto.data.targets import WeightedTargets
from stretto.errors import ConfigError, DataError
from stretto.objective.hugging_face import hugging_face_model, skips_first_label
from stretto.objective.smoothing import smoothed
from stretto.objective.soft_targets import SoftLoss
from stretto.objective.weighting import differentiable

_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_CLASS_FUNCTIONS = (F.cross_entropy, F.nll_loss)


class Objective:
    """The model's calling convention, and the counts that make split batches add up.

    Attributes:
        function: The loss as `function(outputs, targets)`, if it is given that way.
        in_forward: Whether the model computes its loss in the forward pass, as Hugging Face models do.
        safe_when_empty: Whether the loss is known to give a gradient of zero, not NaN, when it has no terms.
    """

    def __init__(self, model: nn.Module, loss: Callable[..., Any] | None, spec: BatchSpec) -> None:
        own = getattr(model, "loss", None)
        if loss is not None and (not callable(loss) or isinstance(loss, type)):
            fix = f"loss={loss.__name__}()" if isinstance(loss, type) else "loss=F.cross_entropy"
            raise ConfigError(f"loss must be a function of (outputs, targets), but got {loss!r}. Write, say, {fix}.")
        self.model, self.spec = model, spec
        self.function = own if loss is None and isinstance(own, nn.Module) else loss
        self._method = own if self.function is None and callable(own) else None
        self.in_forward = self.function is None and self._method is None

        reduction = _option(self.function, "reduction", "mean")
        if reduction in ("sum", "none"):
            raise ConfigError(
                f'The loss has reduction="{reduction}", but microbatches and processes are weighted as means. '
                'Use reduction="mean".'
            )
        self.ignore_index: int = _option(self.function, "ignore_index", -100)
        inner = self.function.func if isinstance(self.function, partial) else self.function
        by_class = isinstance(inner, _CLASS_LOSSES) or inner in _CLASS_FUNCTIONS
        weights = _option(self.function, "weight", None) if by_class else None
        self._class_weights = None if weights is None else weights.detach().float().cpu()
        self._shifts = self.in_forward and skips_first_label(model)
        self.safe_when_empty = by_class or (self.in_forward and hugging_face_model(model) is not None)
        is_cross_entropy = inner is F.cross_entropy or type(inner) is nn.CrossEntropyLoss
        self._is_plain_cross_entropy = is_cross_entropy and weights is None
        self._soft_loss = SoftLoss(self.ignore_index)

    def forward(self, batch: Any) -> Any:
        if self._method is not None:
            return self.model(batch)
        if batches.is_pair(batch):
            return self.model(batch[0])
        if not isinstance(batch, Mapping):
            inputs = batches.find(batch, "inputs")
            if inputs is None or (inputs is not batch and isinstance(batch, (tuple, list)) and len(batch) > 2):
                raise DataError(
                    f"The batch is {batches.describe(batch)}, so it is unclear what the model takes. Load "
                    "(inputs, targets) pairs, or give the model a loss(outputs, batch) method to get the whole batch."
                )
            return self.model(inputs)
        if self.in_forward:
            return self._forward_with_loss(batch)
        targets = batches.key_of(batch, "targets")
        fields = {key: value for key, value in batch.items() if key != targets}
        return self.model(*fields.values()) if len(fields) == 1 else self.model(**fields)

    def explain_call(self, batch: Any) -> str:
        """What `forward` gives the model, for one that could not take it."""
        if self._method is not None:
            return f"The model has a loss method, so it is given the whole batch: {batches.describe(batch)}."
        if isinstance(batch, Mapping):
            targets = None if self.in_forward else batches.key_of(batch, "targets")
            given = ", ".join(f"{key} ({batches.describe(value)})" for key, value in batch.items() if key != targets)
        else:
            given = f"only the inputs ({batches.describe(batches.find(batch, 'inputs'))})"
        return (
            f"The model is given {given}. Load just what it takes, as tensors, or give it a loss(outputs, batch) "
            "method, and its forward gets the whole batch."
        )

    def loss(self, outputs: Any, batch: Any) -> Any:
        """A mean, or a tuple or dict of means."""
        targets = batches.find(batch, "targets")
        if type(targets) is WeightedTargets and not self.in_forward:
            return self._soft_loss(
                lambda plain: self.loss(outputs, batches.replace(batch, "targets", plain)),
                outputs,
                targets,
                self._terms_by_share(batch, targets),
            )
        if self.function is not None:
            return self.function(outputs, self.targets(batch))
        if self._method is not None:
            return self._method(outputs, batch)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
        if loss is None:
            raise ConfigError(
                f'There is no loss: the model returned {batches.describe(outputs)}, with no "loss" in it. Pass '
                "loss=fn, give the model a loss(outputs, batch) method or, for a Hugging Face model, load labels."
            )
        return loss

    def unreduced_loss(self, outputs: Any, batch: Any) -> Tensor | None:
        """Each sample's loss in one call, if the loss is plain cross-entropy on one class for each. Else None."""
        targets = batches.find(batch, "targets")
        if self._is_plain_cross_entropy and is_integer(targets) and targets.ndim == 1:
            smoothing = _option(self.function, "label_smoothing", 0.0)
            return F.cross_entropy(
                outputs, targets, reduction="none", ignore_index=self.ignore_index, label_smoothing=smoothing
            )
        return None

    def targets(self, batch: Any) -> Any:
        targets = batches.find(batch, "targets")
        if targets is None:
            raise batches.missing(batch, "targets")
        return targets

    def count_samples(self, batch: Any) -> int:
        if self.spec.count_samples is not None:
            return int(_checked_count(self.spec.count_samples(batch), "count_samples"))
        try:
            return count_samples(batch)
        except DataError:
            if self.spec.count_terms is None:
                raise
            return int(self.count_terms(batch))  # The only measure there is of a batch that can't be looked into.

    def count_tokens(self, batch: Any) -> int | None:
        if self.spec.count_tokens is None:
            return count_tokens(batch)
        return int(_checked_count(self.spec.count_tokens(batch), "count_tokens"))

    def count_terms(self, batch: Any, weighted: bool = True) -> Count:
        """How many terms the loss of `batch` is a mean of. Unless `weighted`, class weights are left out."""
        targets = batches.find(batch, "targets")
        if type(targets) is WeightedTargets:
            first, *rest = self._terms_by_share(batch, targets)
            return sum(rest, first)
        if self.spec.count_terms is not None:
            return _checked_count(self.spec.count_terms(batch), "count_terms")
        if isinstance(targets, PackedSequence):
            targets = targets.data
        if not is_integer(targets):
            return self.count_samples(batch)
        if self._shifts:
            shifted = batch.get("shift_labels") if isinstance(batch, Mapping) else None
            targets = targets[..., 1:] if shifted is None else shifted
        return count_targets(targets, self.ignore_index, self._class_weights if weighted else None)

    def split(self, batch: Any, parts: int) -> list[Any]:
        if parts == 1:
            return [batch]
        if self.spec.split is None:
            return split_batch(batch, parts, self.count_samples(batch))
        microbatches = list(self.spec.split(batch, parts))
        if not microbatches:
            raise DataError("BatchSpec.split returned no microbatch. Return at least one: the whole batch, if need be.")
        return microbatches

    def silence_if_empty(self, outputs: Any, terms: Count) -> None:
        """Stop the 0/0 of a masked mean from reaching the model, when only the device knows that `terms` is 0."""
        if isinstance(terms, Tensor) and not self.safe_when_empty:
            empty = terms == 0
            for output in differentiable(outputs):
                output.register_hook(lambda gradient: None if gradient is None else gradient.masked_fill(empty, 0))

    def _forward_with_loss(self, batch: Any) -> Any:
        targets = batches.find(batch, "targets")
        if type(targets) is not WeightedTargets:
            return self.model(**batch)
        if len(targets.shares) > 1:
            raise ConfigError(
                "The targets are mixed, but the model computes its loss in the forward pass, on one class for each "
                "sample. Pass the loss apart from the model, such as "
                "loss=lambda outputs, labels: F.cross_entropy(outputs.logits, labels)"
            )
        with smoothed(targets.smoothing):
            return self.model(**batches.replace(batch, "targets", targets.shares[0].indices))

    def _terms_by_share(self, batch: Any, targets: WeightedTargets) -> list[Count]:
        return [
            self.count_terms(batches.replace(batch, "targets", share.indices)) * share.weight
            for share in targets.shares
        ]


def _checked_count(count: Any, function: str) -> Count:
    if isinstance(count, Tensor) and count.numel() == 1:
        count = count.detach().reshape(())
        if not count.is_cpu or type(count) is not Tensor:
            return count  # type: ignore[no-any-return]
    elif getattr(count, "ndim", 0) or not hasattr(count, "__float__"):
        raise ConfigError(f"BatchSpec.{function} returned {batches.describe(count)}. Return one number.")
    if not 0 <= float(count) < math.inf:
        raise ConfigError(f"BatchSpec.{function} returned {count}. Return a finite number that is not negative.")
    return float(count)


def _option(loss: Any, name: str, default: Any) -> Any:
    """A setting of a loss module, or of a `functools.partial` over a loss function."""
    return loss.keywords.get(name, default) if isinstance(loss, partial) else getattr(loss, name, default)
