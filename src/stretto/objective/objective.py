"""How a model is called, how its loss is taken, and how its batches are counted and cut."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stretto.core.trees import MASK_NAMES, CombinedBatch, children, in_fp32
from stretto.data import batch as batches
from stretto.data.graphs import is_graph
from stretto.data.rows import count_samples, samples_of_parts, split_batch
from stretto.data.samples import Collated
from stretto.data.spec import BatchSpec, Count, count_targets, count_tokens, is_integer, targets_of
from stretto.data.targets import WeightedTargets, weighted_targets, with_plain_targets
from stretto.errors import ConfigError, DataError
from stretto.integrations.padding import holds_causal_model, ignore_labels_after_padding, predicts_next_token
from stretto.mean import checked_count
from stretto.models import Models
from stretto.objective.counting import Counting
from stretto.objective.parts import WHOLE, parts_of, trained_parts, value_of, weight_of
from stretto.objective.soft_targets import SoftLoss, smoothed
from stretto.objective.watching import Watch, watching
from stretto.parallel.devices import Precision, caller_in
from stretto.time import Clock
from stretto.torch_private.modules import uncompiled

Method = Literal["terms", "batch", "microbatch"]
LossOver = Literal["auto", Method]


class ForwardAndLoss(Protocol):
    """The two halves of a pass. An `Objective` has both, and the step may use compiled or watched ones."""

    @property
    def forward(self) -> Callable[[Any], Any]: ...

    @property
    def loss(self) -> Callable[[Any, Any], Any]: ...


class Halves(NamedTuple):
    """A `ForwardAndLoss` made of two functions. Without a `loss`, only the model is called."""

    forward: Callable[[Any], Any]
    loss: Callable[[Any, Any], Any] = lambda outputs, batch: None


class _Arguments(NamedTuple):
    """The named arguments of a model's `forward`, how many have no default, and whether it takes no others."""

    names: tuple[str, ...]
    required: int
    are_all: bool

    @classmethod
    def of(cls, model: nn.Module) -> "_Arguments":
        try:
            parameters = inspect.signature(uncompiled(model).forward).parameters.values()
        except ValueError:  # TorchScript hides them.
            return cls((), 0, False)
        named = [given for given in parameters if given.kind not in (given.VAR_POSITIONAL, given.VAR_KEYWORD)]
        required = sum(given.default is given.empty for given in named)
        return cls(tuple(given.name for given in named), required, len(named) == len(parameters))


class Objective:
    """The model's calling convention, and the counts that make split batches add up.

    Attributes:
        function: The loss as `function(outputs, targets)`, if it is given that way.
        in_forward: Whether the model computes its loss in the forward pass, as Hugging Face models do.
        loss_over: The method that the user asked for, or "auto".
        method: How the gradient of a split batch is found. It may change from "terms" to "batch" during a run.
        reason: Why "auto" has chosen that method, as a clause. It is None until a batch has been split.
        calls_collectives: Whether the loss has been seen to talk to other processes, so that all must call it alike.
        counting: What has been learnt of the loss's terms in training.
        shifts_labels: Whether the model's own loss is known to score each position against the next one's label.
        widens_batches: Whether a batch's half-precision tensors are cast to fp32, as the model's weights were.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Any] | None,
        spec: BatchSpec,
        device: torch.device,
        loss_over: LossOver,
        companions: Mapping[str, nn.Module] | None = None,
        has_objectives: bool = False,
    ) -> None:
        own = getattr(model, "loss", None)
        if loss is not None and (not callable(loss) or isinstance(loss, type)):
            fix = f"loss={loss.__name__}()" if isinstance(loss, type) else "loss=F.cross_entropy"
            raise ConfigError(f"loss must be a function of (outputs, targets), but got {loss!r}. Write, say, {fix}.")
        self.model, self.spec, self._has_objectives = model, spec, has_objectives
        self.loss_over = loss_over
        self.method: Method = "terms" if loss_over == "auto" else loss_over
        self.reason: str | None = None
        self.calls_collectives = self.widens_batches = False
        self.device = device
        self.function = own if loss is None and isinstance(own, nn.Module) else loss
        self._method = own if self.function is None and callable(own) else None
        self.in_forward = self.function is None and self._method is None
        self._arguments = _Arguments.of(model)
        self._takes_mask = not (self._arguments.are_all and set(MASK_NAMES).isdisjoint(self._arguments.names))
        self._is_causal = holds_causal_model(model)
        self.shifts_labels = self.in_forward and not has_objectives and predicts_next_token(model)
        self.ignore_index: int = _option(self.function, "ignore_index", -100)
        self.models = Models(model, self.function, companions)
        self.counting = Counting(spec, self.ignore_index, self.models)
        self.counting.settled = self.counting.has_unchecked_total = self.over_batch  # Its terms are never weighted.
        inner = self.function.func if isinstance(self.function, partial) else self.function
        is_cross_entropy = inner is F.cross_entropy or type(inner) is nn.CrossEntropyLoss
        self._is_plain_cross_entropy = is_cross_entropy and _option(self.function, "weight", None) is None
        self._is_torchs_own = (getattr(inner, "__module__", None) or "").startswith("torch.")
        self._soft_loss = SoftLoss(self.ignore_index)

    @property
    def may_grow(self) -> bool:
        """Whether a term that the loss gains in mid-run must be noticed, so that the method can change."""
        return self.loss_over == "auto" and self.method == "terms" and not self._is_torchs_own

    @property
    def over_batch(self) -> bool:
        """Whether the loss must see the whole global batch."""
        return self.method == "batch"

    @property
    def code(self) -> object:
        """The user's functions that it calls, apart from the model. A replayed step watches what they refer to."""
        return self.function, self._method, self.spec.targets, self.spec.count_terms

    def __call__(
        self,
        batch: Any,
        precision: Precision,
        halves: ForwardAndLoss | None = None,
        between: Callable[[Any], tuple[Any, Any]] | None = None,
    ) -> tuple[Any, Any]:
        """The outputs and the loss of `batch`. No other code calls the model or the loss under autocast.

        Args:
            halves: What to call in place of this objective's own `forward` and `loss`.
            between: Takes the outputs, outside autocast, and returns the outputs and the batch for the loss.
        """
        call, halves = caller_in(precision, self.device), halves or self
        if self.widens_batches:
            batch = in_fp32(batch)
        outputs = call(halves.forward, batch)
        if between is not None:
            outputs, batch = between(outputs)
            if self.widens_batches:
                batch = in_fp32(batch)
        return outputs, call(halves.loss, outputs, batch)

    def outputs(self, batch: Any, precision: Precision) -> Any:
        """The model's outputs, with no loss."""
        return self(batch, precision, Halves(self.forward))[0]

    def forward(self, batch: Any) -> Any:
        if self._method is not None:
            return self.model(batch)
        if batches.is_pair(batch):
            return self.model(batch[0])
        if not isinstance(batch, Mapping):
            return self._forward_unnamed(batch)
        if self.in_forward and not (self._has_objectives and self._refuses_targets(batch)):
            return self._forward_with_loss(batch)
        fields = self._model_fields(batch)
        if len(fields) == 1:
            return self.model(*fields.values())
        if len(fields) == len(batch) and self._arguments.are_all and self.spec.targets is None:
            # With no targets in sight, a field that the model doesn't take is likely to hold them.
            spare = [key for key in batch if key not in self._arguments.names]
            if (type(batch) is CombinedBatch and spare) or any(isinstance(batch[key], Tensor) for key in spare):
                raise batches.missing(batch, "targets", self._arguments.names)
        return self.model(**fields)

    def _forward_unnamed(self, batch: Any) -> Any:
        """For a batch that is neither a pair nor a mapping."""
        inputs, (names, required, _) = batches.find(batch, "inputs"), self._arguments
        if required > 1 and is_graph(batch) and all(name in batch for name in names[:required]):
            return self.model(**{name: batch[name] for name in names if name in batch})
        has_more = inputs is not batch and isinstance(batch, (tuple, list)) and len(batch) > 2
        if inputs is None or (has_more and self.spec.targets is None):
            place = min(max(required, 1), len(batch) - 1) if has_more else None
            spec = (
                f"If the model takes the first {f'{place} items' if place != 1 else 'item'} and batch[{place}] holds "
                f"the targets, pass batch_spec=BatchSpec(targets={place}). Or load"
            )
            raise DataError(
                f"The batch is {batches.describe(batch)}, so it is unclear what the model takes. "
                f"{spec if has_more else 'Load'} (inputs, targets) pairs, or give the model a loss(outputs, batch) "
                "method to get the whole batch."
            )
        if has_more and required > 1:
            targets = targets_of(batch, self.spec)
            return self.model(*[item for item in batch if item is not targets][:required])
        return self.model(inputs)

    def explain_call(self, batch: Any) -> str:
        """What `forward` gives the model, for one that could not take it."""
        if self._method is not None:
            return f"The model has a loss method, so it is given the whole batch: {batches.describe(batch)}."
        if isinstance(batch, Mapping):
            fields = batch if self.in_forward else self._model_fields(batch)
            given = ", ".join(f"{key} ({batches.describe(value)})" for key, value in fields.items())
        else:
            given = f"only the inputs ({batches.describe(batches.find(batch, 'inputs'))})"
        return (
            f"The model is given {given}. Load just what it takes, as tensors, or give it a loss(outputs, batch) "
            "method, and its forward gets the whole batch."
        ) + (f" {self._spec_for_mask(batch)}" if self._is_mask_an_input(batch) and not self.in_forward else "")

    def loss(self, outputs: Any, batch: Any) -> Any:
        """A mean, or a tuple or dict of means."""
        targets = weighted_targets(batch)
        if targets is not None and not self.in_forward:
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
        if (loss := loss_in(outputs)) is None:
            raise ConfigError(
                f'There is no loss: the model returned {batches.describe(outputs)}, with no "loss" in it. Pass '
                "loss=fn, give the model a loss(outputs, batch) method or, for a Hugging Face model, load labels. "
                "To evaluate without a loss, pass eval_loss=False."
            )
        return loss

    def loss_of_whole(self, outputs: Any, targets: Any, precision: Precision) -> Any:
        """Under `loss_over="batch"`, the loss of outputs and targets that have been joined."""
        return self(targets, precision, Halves(lambda _: outputs, self._loss_of_targets))[1]

    def _loss_of_targets(self, outputs: Any, targets: Any) -> Any:
        assert self.function is not None
        if type(targets) is not WeightedTargets:
            return self.function(outputs, targets)
        terms = [count_targets(share.indices, self.ignore_index) * share.weight for share in targets.shares]
        return self._soft_loss(partial(self.function, outputs), outputs, targets, terms)

    def unreduced_loss(self, outputs: Any, batch: Any) -> Tensor | None:
        """Each sample's loss in one call, if the loss is plain cross-entropy on one class for each. Else None."""
        targets = targets_of(batch, self.spec)
        if self._is_plain_cross_entropy and is_integer(targets) and targets.ndim == 1:
            smoothing = _option(self.function, "label_smoothing", 0.0)
            return F.cross_entropy(
                outputs, targets, reduction="none", ignore_index=self.ignore_index, label_smoothing=smoothing
            )
        return None

    def total(self, loss: Any, clock: Clock) -> Tensor:
        """The weighted sum of a loss's trained parts."""
        parts = trained_parts(parts_of(loss)).values()
        weighted = [(value_of(part), weight_of(part, clock)) for part in parts]
        first, *rest = [value if weight == 1 else value * weight for value, weight in weighted]
        return sum(rest, first)

    def scorable(self, batch: Any) -> Any:
        """A batch that has just been collated, less the labels that a causal model would predict from padding."""
        if not self._is_causal:
            return batch
        if type(batch) is Collated:
            return Collated(self.scorable(batch.batch), batch.samples, batch.seed)
        if type(batch) is CombinedBatch:
            return CombinedBatch({name: self.scorable(part) for name, part in batch.items()})
        return ignore_labels_after_padding(batch, self.ignore_index, self.shifts_labels)

    def targets(self, batch: Any) -> Any:
        targets = targets_of(batch, self.spec)
        if targets is None and self.spec.targets is None and not self.over_batch:
            raise batches.missing(batch, "targets")
        if targets is None and isinstance(self.spec.targets, str | int):
            raise DataError(
                f"BatchSpec(targets={self.spec.targets!r}) finds nothing in the batch, which is "
                f"{batches.describe(batch)}. Give the key or the index of the targets."
            )
        if self._takes_mask and self._is_mask_an_input(batch) and not self.over_batch:
            raise DataError(
                "The batch's only targets would be its mask, but the model takes that as an argument. "
                f'{self._spec_for_mask(batch)} Otherwise load the targets as "labels".'
            )
        return targets

    def count_samples(self, batch: Any) -> int:
        if self.spec.count_samples is not None:
            return int(checked_count(self.spec.count_samples(batch), "BatchSpec.count_samples returned"))
        try:
            return count_samples(batch)
        except DataError:
            if self.spec.count_terms is None:
                raise
            return int(self.count_terms(batch, 0))  # The only measure there is of a batch that can't be looked into.

    def loaded_samples(self, batch: Any) -> int:
        """What the batch adds to the clock. For a combined batch, that is more than the rows that it is split by."""
        has_parts = type(batch) is CombinedBatch and self.spec.count_samples is None
        return samples_of_parts(batch) if has_parts else self.count_samples(batch)

    def count_tokens(self, batch: Any) -> int | None:
        if self.spec.count_tokens is None:
            return count_tokens(batch)
        return int(checked_count(self.spec.count_tokens(batch), "BatchSpec.count_tokens returned"))

    def count_terms(self, batch: Any, samples: int) -> Count:
        """How many terms the main part of the loss of `batch` is a mean of."""
        return self.counting.count(batch, samples)[WHOLE]

    def split(self, batch: Any, parts: int) -> list[Any]:
        """At most `parts` microbatches, cut from a batch that is already collated."""
        if parts == 1:
            return [batch]
        if not callable(self.spec.split):
            return split_batch(batch, parts, self.count_samples(batch))
        microbatches = list(self.spec.split(batch, parts))
        if not microbatches:
            raise DataError("BatchSpec.split returned no microbatch. Return at least one: the whole batch, if need be.")
        return microbatches

    def _model_fields(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """All but the targets. A model that has room for only one argument gets the inputs."""
        inputs, (names, _, are_all) = batches.key_of(batch, "inputs"), self._arguments
        if inputs is not None and are_all and len(names) == 1 and (names[0] == inputs or names[0] not in batch):
            return {inputs: batch[inputs]}
        if self.spec.targets is None:
            targets = None if self._is_mask_an_input(batch) else batches.key_of(batch, "targets")
            return {key: value for key, value in batch.items() if key != targets}
        found = targets_of(batch, self.spec)
        taken = {id(field) for field in (found, *(children(found) or {}).values()) if field is not None}
        # The inputs may be the targets too, as in an autoencoder.
        return {key: value for key, value in batch.items() if id(value) not in taken or key == inputs}

    def _is_mask_an_input(self, batch: Any) -> bool:
        """Whether the batch has a mask in place of targets, which the model may take, as in inpainting."""
        key, (names, _, are_all) = batches.key_of(batch, "targets") if self._takes_mask else None, self._arguments
        return self.spec.targets is None and key in MASK_NAMES and (key in names or not are_all)

    def _spec_for_mask(self, batch: Any) -> str:
        key = batches.key_of(batch, "targets")
        if key in self._arguments.names:
            return f'If the mask is both, pass batch_spec=BatchSpec(targets=lambda batch: batch["{key}"].clone()).'
        return f'If the mask is the targets, pass batch_spec=BatchSpec(targets="{key}").'

    def _refuses_targets(self, batch: Mapping[str, Any]) -> bool:
        """Whether `forward` can't take all the batch's fields. If an objective takes the loss, it need not."""
        try:
            inspect.signature(uncompiled(self.model).forward).bind(**batch)
        except TypeError:
            return True
        return False

    def _forward_with_loss(self, batch: Any) -> Any:
        targets = weighted_targets(batch)
        if targets is None:
            return self.model(**batch)
        if len(targets.shares) > 1:
            raise ConfigError(
                "The targets are mixed, but the model computes its loss in the forward pass, on one class for each "
                "sample. Pass the loss apart from the model, such as "
                "loss=lambda outputs, labels: F.cross_entropy(outputs.logits, labels)"
            )
        with smoothed(targets.smoothing):
            return self.model(**with_plain_targets(batch))

    def _terms_by_share(self, batch: Any, targets: WeightedTargets) -> list[Count]:
        samples = len(targets.shares[0].indices)
        return [
            self.counting.count_share(batch, share.indices, samples)[WHOLE] * share.weight for share in targets.shares
        ]


def watched(halves: ForwardAndLoss, objective: Objective, batch: Any) -> tuple[Halves, Watch]:
    """The same halves, with a watch on as much of them as holds the means that the objective's counting has learnt."""
    watch, sees_model = Watch(batch), objective.counting.watches_model

    def forward(batch: Any) -> Any:
        if not (sees_model or objective.in_forward):
            return halves.forward(batch)
        with watching(watch) if sees_model else watch:
            return halves.forward(batch)

    def loss(outputs: Any, batch: Any) -> Any:
        watch.follow((outputs, batch), scalars=False)
        with watching(watch):
            return halves.loss(outputs, batch)

    return Halves(forward, loss), watch


def loss_in(outputs: Any) -> Any:
    """The loss that a model has computed in its forward pass, or None."""
    return outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)


def _option(loss: Any, name: str, default: Any) -> Any:
    """A setting of a loss module, or of a `functools.partial` over a loss function."""
    return loss.keywords.get(name, default) if isinstance(loss, partial) else getattr(loss, name, default)
