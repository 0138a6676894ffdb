"""How many terms each part of a loss is a mean of: as the user says, or as was observed. Nothing is guessed.

A part that adds up means with different counts is taken apart into *pieces*, one for each count. The first piece has
the part's own key.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from stretto.core.trees import CombinedBatch, children, tensors_in
from stretto.data import batch as batches
from stretto.data.spec import BatchSpec, Count, count_targets, is_integer
from stretto.data.targets import weighted_targets, with_plain_targets
from stretto.errors import ConfigError
from stretto.mean import Mean, checked_count
from stretto.models import Models
from stretto.objective.forms import Average, CrossEntropy, Form, by_way_of
from stretto.objective.labels import Labels, labels_of
from stretto.objective.parts import WHOLE, check_total, described, items_of, parts_of, trained_parts, value_of
from stretto.objective.watching import Watch
from stretto.parallel import Channel


class UncountedError(ConfigError):
    """A call of the loss returned something that the counts gathered for this step can't weight.

    Attributes:
        why: The cause, as a clause for a message.
    """

    def __init__(self, why: str) -> None:
        super().__init__(
            f"The microbatches can't be weighted by their counts, because {why}. Return the same parts from the loss "
            "every time, each as a stretto.Mean. One that is not yet wanted can have count=0, or a schedule for its "
            "weight."
        )
        self.why = why

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.why,)


class Piece(NamedTuple):
    """A mean within one call of a loss. Over several calls, its value is `sum(value * divisor) / sum(terms)`.

    Attributes:
        part: The key of the part that it belongs to.
        divisor: The same as `terms`, except that a sum over no terms is divided by 1.
        source: Where the count comes from: the `Mean` itself, "stated" by `count_terms`, a "rule" that reads the batch,
            or the "call" of the loss.
        is_safe: Whether its gradient is known to be finite when it has no terms.
    """

    part: str
    value: Tensor
    terms: Count
    divisor: Count
    source: Mean | str
    is_safe: bool = False


@dataclass(frozen=True)
class _LabelRule:
    """The rule of a cross-entropy: its labels, less those that are ignored, each at its class's weight."""

    labels: Labels
    ignore_index: int
    weights: Callable[[], Tensor] | None

    def count(self, batch: Any) -> Count | None:
        """None for a batch that lacks those labels."""
        for key in self.labels.path:
            batch = (
                batch[key] if type(batch) in (tuple, list) and key < len(batch) else (children(batch) or {}).get(key)
            )
        if not isinstance(batch, Tensor):
            return None
        labels = batch if is_integer(batch) else batch.long()
        labels = labels[..., 1:] if self.labels.skips_first else labels
        return count_targets(labels, self.ignore_index, None if self.weights is None else self.weights())


class _PiecePlan(NamedTuple):
    """The key of the piece that each mean in a part goes to, in order, and that of the piece that takes the rest."""

    means: tuple[str, ...]
    rest: str

    @property
    def pieces(self) -> list[str]:
        return sorted({*self.means, self.rest})


class Counting:
    """What has been learnt of one loss, by watching it be called.

    Attributes:
        settled: Whether there is no need to learn again.
        keys: The pieces that `count` gives a count for, in an order that all processes share. The first is `WHOLE`,
            which has the count of the main piece.
        trained: The pieces that are trained.
        means: Those that are `Mean`s with a count of their own.
        unseen: Those that can be counted only by watching the loss run.
        stated: Those whose counts `count_terms` gives: by name, or as one number for all that are bare.
        uncounted: The parts that are no sums of means, each with the reason.
        always_watched: Whether each call in a split step must be watched, to find its pieces or its path.
        watches_model: Whether such a watch must cover the model's forward pass, because a mean is taken in there.
        branches: Whether the loss takes decisions on the targets, so that it may skip a mean with no terms.
        scores_next_labels: Whether the loss scores each position against the next one's label.
        safe_when_empty: Whether the loss is known to give a gradient of zero, not NaN, when it has no terms.
        has_unchecked_total: Whether the step must call `check_total`, because the loss is never watched.
        reductions: For each part, the reductions that it was made of in the first step that showed any.
    """

    def __init__(self, spec: BatchSpec, ignore_index: int, models: Models) -> None:
        self._spec, self._ignore_index, self._models = spec, ignore_index, models
        self._rules: dict[str, _LabelRule] = {}  # A piece with no rule counts the samples.
        self._plans: dict[str, _PiecePlan] = {}
        self.settled = self.uses_means = self.has_unchecked_total = self.scores_next_labels = False
        self.always_watched = self.watches_model = self.branches = self.safe_when_empty = False
        self.keys, self.trained = [WHOLE], [WHOLE]
        self.means: set[str] = set()
        self.unseen: set[str] = set()
        self.stated = frozenset[str]()
        self.uncounted: dict[str, str] = {}
        self.reductions: dict[str, Counter[str]] = {}

    def fresh(self) -> "Counting":
        """One that has seen nothing, for the same loss on other data or in another mode."""
        return Counting(self._spec, self._ignore_index, self._models)

    @property
    def why_uncounted(self) -> str | None:
        """Why the microbatches' losses can't be weighted by counts, as a clause for a message. None if they can."""
        return next((f"{described(key)} {why}" for key, why in self.uncounted.items() if key in self.trained), None)

    @property
    def is_expanded(self) -> bool:
        """Whether a trained part has several pieces."""
        return any(len(plan.pieces) > 1 for key, plan in self._plans.items() if key in self.trained)

    @property
    def has_pieces(self) -> bool:
        """Whether the loss is more than one bare mean, whose count the batch tells."""
        return self.keys != [WHOLE] or self.uses_means or self.always_watched or self.is_expanded

    def reads_inputs(self, batch: Any) -> bool:
        """Whether the counts may depend on more of `batch` than its targets."""
        paths = [rule.labels.path[:1] for rule in self._rules.values()]
        is_custom = self._spec.count_terms is not None or self._spec.targets is not None
        return is_custom or any(path != (batches.key_of(batch, "targets"),) for path in paths)

    def learn(self, watch: Watch, loss: Any, batch: Any, samples: int) -> None:
        """Take the rules from one call. One on a batch with no terms may take a short cut, and settles nothing."""
        parts, items, stated = parts_of(loss), items_of(loss), set(self._stated(batch))
        check_total(parts)
        trained = list(trained_parts(parts)) or [WHOLE]
        self.uses_means = any(isinstance(part, Mean) for part in parts.values())
        self.scores_next_labels = watch.scores_next_labels
        self.means = {key for key, part in parts.items() if isinstance(part, Mean) and part.count is not None}
        self.stated = frozenset({WHOLE, *parts, *stated} - self.means if WHOLE in stated else stated)
        self._rules, self._plans, self.unseen, self.uncounted = {}, {}, set(), {}
        if type(batch) is CombinedBatch:
            bare = [key for key, part in parts.items() if isinstance(part, Mean) and part.count is None]
            self.uncounted = dict.fromkeys(bare, "is a Mean with no count, and each loader has its own samples")
        watched: dict[str, Form] = {}
        for key in [key for key, part in parts.items() if not isinstance(part, Mean)]:
            found = watch.form_of(items[key]) if isinstance(items[key], Tensor) else Form()
            if key in self.stated:  # Its labels still tell how the outputs line up with them.
                if isinstance(found, Form) and found.means and (rule := self._rule(found.means[0])):
                    self._rules[key] = rule
            elif isinstance(found := _of_samples(found, batch, samples), str):
                self.uncounted[key] = found
            else:
                self._plans[key] = self._plan(key, found, batch, samples)
                if key in trained:
                    watched[key] = found
        if trained[0] in self._rules:
            self._rules[WHOLE] = self._rules[trained[0]]
        self._list_pieces({*parts, *stated}, trained)
        means = [mean for form in watched.values() for mean in form.means]
        in_model = {id(module) for module in self._models.main.modules()}
        self.watches_model = any(mean.callers & in_model for mean in means)
        self.branches = watch.branches and bool(watched)
        self.always_watched = (self.branches and not self.watches_model) or any(
            piece in self.unseen and isinstance(mean, Average)
            for key, form in watched.items()
            for mean, piece in zip(form.means, self._plans[key].means, strict=True)
        )
        self.safe_when_empty = (
            all(key in self._rules and self._rules[key].weights is None for key in self.trained)
            and not any(form.trains_factor for form in watched.values())
            and not self.uses_means
        )
        self.settled = bool(means) or not self.branches or self.uses_means or self.why_uncounted is not None

    def agree(self, channel: Channel) -> None:
        """Give all processes the same pieces. One that has had no data yet has seen none."""
        shared = ("keys", "trained", "means", "unseen", "stated", "uncounted", "_plans")
        flags = ("always_watched", "watches_model", "branches")
        shares = channel.gather({name: getattr(self, name) for name in ("settled", *shared, *flags)})
        self.settled = all(share["settled"] for share in shares)
        for name in flags:
            setattr(self, name, any(share[name] for share in shares))
        self.stated = frozenset().union(*(share["stated"] for share in shares))
        self.means, self.unseen = (set().union(*(share[name] for share in shares)) for name in ("means", "unseen"))
        self.uncounted = {key: why for share in shares for key, why in share["uncounted"].items()}
        for key in sorted({key for share in shares for key in share["_plans"]}):
            plans = [share["_plans"][key] for share in shares if key in share["_plans"]]
            self._plans[key] = fullest = max(plans, key=lambda plan: len(plan.means))
            if any(plan.means and plan != fullest for plan in plans):
                self.uncounted[key] = "takes other means in one process than in another"
            elif any(plan != fullest for plan in plans):  # One took a short cut, and so has learnt no rule.
                self.unseen.update(fullest.means)
                self.always_watched = True
        self._plans = {key: plan for key, plan in self._plans.items() if key not in self.uncounted}
        trained = dict.fromkeys(key for share in shares if share["keys"] != [WHOLE] for key in share["trained"])
        self.keys = sorted({key for share in shares for key in share["keys"]})
        self.trained = list(trained) or [WHOLE]

    def count(self, batch: Any, samples: int) -> dict[str, Count]:
        """The terms of each of `keys`, as far as the batch tells them. Mixed targets count each share at its weight."""
        targets = weighted_targets(batch)
        if targets is not None:
            shares = [(self.count_share(batch, share.indices, samples), share.weight) for share in targets.shares]
            mixed = {key: [share_terms[key] * weight for share_terms, weight in shares] for key in self.keys}
            return {key: sum(counts[1:], counts[0]) for key, counts in mixed.items()}
        stated = {} if self._spec.count_terms is None else self._stated(batch)
        if not stated and self.keys == [WHOLE]:
            return {WHOLE: _count_by(self._rules.get(WHOLE), batch, samples)}
        by_rule: dict[_LabelRule | None, Count] = {}
        terms = {}
        for key in self.keys:
            if key in stated or WHOLE in stated:
                terms[key] = stated[key if key in stated else WHOLE]
                continue
            if (rule := self._rules.get(key)) not in by_rule:
                by_rule[rule] = _count_by(rule, batch, samples)
            terms[key] = by_rule[rule]
        return terms

    def count_share(self, batch: Any, indices: Tensor, samples: int) -> dict[str, Count]:
        """`count` for one set of a batch's mixed targets. By default its terms are the targets that aren't ignored."""
        counts_itself = self.uses_means and not (self._plans or self.uncounted)  # A Mean may be of unlabelled ones.
        if self._rules or counts_itself or self._spec.count_terms is not None:
            return self.count(batches.replace(batch, "targets", indices), samples)
        return dict.fromkeys(self.keys, count_targets(indices, self._ignore_index))

    def pieces(
        self, loss: Any, batch: Any, samples: int, watch: Watch | None, terms: Mapping[str, Count] | None = None
    ) -> dict[str, Piece]:
        """The pieces of all the parts of a loss that has been taken. `weighting.add_up` joins those of several calls.

        Args:
            watch: What saw the loss being taken. Without one, each part is one piece, with its first piece's count.
            terms: What `count` gives for the batch, if that is at hand.

        Raises:
            UncountedError: If the watch shows that a trained part is no longer made of the means that were learnt.
        """
        terms, items, pieces = terms or self.count(batch, samples), items_of(loss), {}
        for key, part in parts_of(loss).items():
            count = terms.get(key, terms[WHOLE])
            if isinstance(part, Mean):
                if key not in self.stated or part.count is None:
                    count = samples if part.count is None else part.count
                pieces[key] = Piece(key, part.value, count, count, part, part._safe_when_empty)
                continue
            source = "stated" if key in self.stated or WHOLE in self.stated else "rule"
            pieces[key] = Piece(key, value_of(part), count, count, source, self.safe_when_empty)
            if watch is None or (plan := self._plans.get(key)) is None:
                continue
            is_ruled = len(plan.pieces) == 1 and key not in self.unseen
            if is_ruled and weighted_targets(batch) is not None:  # Then it is the sum of a call for each share.
                continue
            found = watch.form_of(items[key]) if isinstance(items[key], Tensor) else Form(rest=part)
            if (why := self._misfit(found, plan, terms)) is not None:
                if key in self.trained:
                    raise UncountedError(f"{described(key)} {why}")
            elif not is_ruled:
                assert isinstance(found, Form)
                pieces |= self._expanded(key, part, found, plan, terms)
        return pieces

    def _misfit(self, found: Form | str, plan: _PiecePlan, terms: Mapping[str, Count]) -> str | None:
        """How a part differs from the means that were learnt, as a clause for a message. None if it doesn't."""
        if isinstance(found, str):
            return found
        counts = [terms[piece] for piece in plan.means if piece not in self.unseen]
        is_short_cut = not found.means and not any(not isinstance(count, Tensor) and count for count in counts)
        if len(found.means) != len(plan.means) and not is_short_cut:
            return f"was a sum of {len(plan.means)} mean(s) at first, and is now one of {len(found.means)}"
        for mean, piece in zip(found.means, plan.means, strict=False):
            is_ruled = isinstance(mean, CrossEntropy) and piece in self._rules
            if piece not in self.unseen and not (is_ruled or (isinstance(mean, Average) and mean.has_fixed_shape)):
                return "now takes a mean of other terms than it did at first"
        return None

    def _expanded(
        self, key: str, part: Tensor, form: Form, plan: _PiecePlan, terms: Mapping[str, Count]
    ) -> dict[str, Piece]:
        pieces = {}
        for name in plan.pieces:
            means = [mean for mean, piece in zip(form.means, plan.means, strict=False) if piece == name]
            values, count, divisor = [form.pieces[mean] for mean in means], terms[name], None
            if name in self.unseen:
                count, divisor = (means[0].count, means[0].divisor) if means else (0, None)
            if name == plan.rest and form.has_rest:
                values.append(form.rest if divisor is None else form.rest * (count / divisor))
            value = sum(values, part.new_zeros(()))
            if self.watches_model and part.requires_grad:
                value = by_way_of(value, part)
            source = "call" if name in self.unseen else "rule"
            pieces[name] = Piece(key, value, count, count if divisor is None else divisor, source, divisor is not None)
        return pieces

    def _plan(self, key: str, form: Form, batch: Any, samples: int) -> _PiecePlan:
        """Gather a part's means into pieces. Those that one rule counts share a piece, and a cross-entropy's leads."""
        rules: dict[Average | CrossEntropy, object] = {}
        for mean in form.means:
            if isinstance(mean, CrossEntropy):
                rules[mean] = self._rule(mean) or mean
            elif type(batch) is CombinedBatch:  # The sizes of its parts need not stay in proportion.
                rules[mean] = mean
            else:
                follows_samples = mean.has_fixed_shape and (mean.count == samples or _has_rows(batch, samples))
                rules[mean] = None if follows_samples else mean
        order = list(dict.fromkeys(sorted(rules.values(), key=lambda rule: not isinstance(rule, _LabelRule)))) or [None]
        if form.trains_rest and None not in order and isinstance(order[0], Average):
            order.append(None)  # So that it is trained even when the whole batch has no terms.
        names = {rule: f"{key}#{index}" if index else key for index, rule in enumerate(order)}
        self._rules |= {name: rule for rule, name in names.items() if isinstance(rule, _LabelRule)}
        self.unseen |= {name for rule, name in names.items() if isinstance(rule, Average | CrossEntropy)}
        return _PiecePlan(tuple(names[rule] for rule in rules.values()), names.get(None, key))

    def _list_pieces(self, parts: set[str], trained: list[str]) -> None:
        self.keys = sorted({WHOLE, *parts}.union(*(plan.pieces for plan in self._plans.values())))
        self.trained = [name for key in trained for name in (self._plans[key].pieces if key in self._plans else [key])]

    def _stated(self, batch: Any) -> Mapping[str, Count]:
        if self._spec.count_terms is None:
            return {}
        given = self._spec.count_terms(with_plain_targets(batch))
        named = given.items() if isinstance(given, Mapping) else [(WHOLE, given)]
        return {str(key): checked_count(count, "BatchSpec.count_terms returned") for key, count in named}

    def _rule(self, mean: Average | CrossEntropy) -> _LabelRule | None:
        """How to count a cross-entropy from the batch alone, if that can be done."""
        if not isinstance(mean, CrossEntropy) or mean.origin is None:
            return None
        labels = labels_of(mean.origin, mean.targets, mean.ignore_index)
        return None if labels is None else _LabelRule(labels, mean.ignore_index, self._class_weights(mean.weights))

    def _class_weights(self, weights: Tensor | None) -> Callable[[], Tensor] | None:
        """How to find them as they are then. A buffer is looked up each time, since the one seen may be a copy."""
        for root in self._models.values():
            for module in root.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    if buffer is weights:
                        return partial(getattr, module, name)
        return None if weights is None else lambda: weights


def _has_rows(batch: Any, samples: int) -> bool:
    """Whether each of the batch's tensors has one row for each sample."""
    tensors = [] if type(batch) is CombinedBatch else [tensor for tensor in tensors_in(batch) if tensor.ndim]
    return bool(tensors) and all(not tensor.is_nested and len(tensor) == samples for tensor in tensors)


def _of_samples(found: Form | str, batch: Any, samples: int) -> Form | str:
    """`found`, or a reason if it has a mean whose count comes from a shape that may not grow with the samples."""
    for mean in [] if isinstance(found, str) else found.means:
        is_fixed = isinstance(mean, Average) and mean.has_fixed_shape and _has_rows(batch, samples)
        if is_fixed and 2 * mean.count % (samples or 1):  # Two rows may share a term, as [chosen; rejected] ones do.
            return f"takes a mean of {mean.count} numbers, which {samples} samples can't share equally"
    return found


def _count_by(rule: _LabelRule | None, batch: Any, samples: int) -> Count:
    count = None if rule is None else rule.count(batch)
    return samples if count is None else count
