"""How many terms each part of a loss is a mean of: as the user says, as was observed, or else as is inferred."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from stretto.core.trees import children
from stretto.data import batch as batches
from stretto.data.spec import BatchSpec, Count, count_targets, is_integer, targets_of
from stretto.data.targets import weighted_targets, with_plain_targets
from stretto.mean import Mean, checked_count
from stretto.models import Models
from stretto.objective.parts import TOTAL, WHOLE, parts_of, stands_apart, trained_parts
from stretto.objective.watching import Average, CrossEntropy, Labels, Watch
from stretto.parallel import Channel


@dataclass(slots=True)
class Terms:
    """A mean's count. One that is not `stated` by the user may be wrong, so it never cancels a finite loss."""

    count: Count
    stated: bool = False


@dataclass(frozen=True)
class _Scored:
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


_SAMPLES, _INFERRED = "samples", "inferred"
_Rule = _Scored | str


class Counting:
    """What has been learnt of one loss, by watching it be called.

    Attributes:
        settled: Whether there is no need to watch again.
        keys: The parts that `count` gives a count for, in an order that all processes share. The first is `WHOLE`,
            which also serves any part that is not known.
        trained: Those that are trained.
        means: Those that are `Mean`s with a count of their own.
        unseen: Those that are cross-entropies whose targets can be counted only by running the loss.
        stated: Those whose counts `count_terms` gives: by name, or as one number for all that are bare.
        has_total: Whether a part called "loss" is the total of the others.
        has_unchecked_total: Whether the step must find that out, because the loss is never watched.
    """

    def __init__(self, spec: BatchSpec, ignore_index: int, models: Models, has_total: bool = True) -> None:
        self._spec, self._ignore_index, self._models = spec, ignore_index, models
        self._rules: dict[str, _Rule] = {WHOLE: _INFERRED}
        self.settled, self.has_total, self.uses_means = False, has_total, False
        self.has_unchecked_total = False
        self.keys, self.trained = [WHOLE], [WHOLE]
        self.means: set[str] = set()
        self.unseen: set[str] = set()
        self.stated = frozenset[str]()

    def fresh(self) -> "Counting":
        """One that has seen nothing, for the same loss on other data or in another mode."""
        return Counting(self._spec, self._ignore_index, self._models, self.has_total)

    @property
    def labels(self) -> Labels | None:
        """What the main cross-entropy scores, if there is one."""
        rule = self._rules[WHOLE]
        return rule.labels if isinstance(rule, _Scored) else None

    @property
    def safe_when_empty(self) -> bool:
        """Whether the loss is known to give a gradient of zero, not NaN, when it has no terms."""
        return all(isinstance(rule, _Scored) and rule.weights is None for rule in self._rules.values())

    def reads_inputs(self, batch: Any) -> bool:
        """Whether the counts may depend on more of `batch` than its targets."""
        paths = [rule.labels.path[:1] for rule in self._rules.values() if isinstance(rule, _Scored)]
        is_custom = self._spec.count_terms is not None or self._spec.targets is not None
        return is_custom or any(path != (batches.key_of(batch, "targets"),) for path in paths)

    def learn(self, watch: Watch, loss: Any, batch: Any, samples: int) -> None:
        """Take the rules from one call. One on a batch with no terms may take a short cut, and settles nothing."""
        parts = parts_of(loss)
        self.check_total(parts)
        self.trained = list(trained_parts(parts, self.has_total)) or [WHOLE]
        self.uses_means = any(isinstance(part, Mean) for part in parts.values())
        self.means = {key for key, part in parts.items() if isinstance(part, Mean) and part.count is not None}
        found = {key: watch.reduction_of(part) for key, part in parts.items() if not isinstance(part, Mean)}
        entropies = {key: reduction for key, reduction in found.items() if isinstance(reduction, CrossEntropy)}
        self.unseen = {key for key, entropy in entropies.items() if entropy.labels is None}
        rules = {key: self._rule(reduction, batch, samples) for key, reduction in found.items()}
        self._rules = {WHOLE: rules.get(self.trained[0], _INFERRED if found else _SAMPLES), **rules}
        stated = set(self._stated(batch))
        self.keys = sorted({WHOLE, *parts, *stated})
        self.stated = frozenset(set(self.keys) - self.means if WHOLE in stated else stated)
        whole = self.count(batch, samples)[WHOLE].count
        self.settled = bool(entropies) or self.uses_means or (isinstance(whole, Tensor) or whole > 0)

    def check_total(self, parts: Mapping[str, Tensor]) -> None:
        """Find out from the graph whether a part called "loss" was made from the others."""
        if TOTAL not in parts or not parts[TOTAL].requires_grad:
            return
        self.has_unchecked_total = False
        if self.has_total and (apart := stands_apart(parts)):
            self.has_total = False
            warnings.warn(
                f'The loss returned a part called "loss" beside {", ".join(map(repr, apart))}, from which it was not '
                'computed, so all of them are added up and trained. If that is meant, give "loss" another name. If the '
                "others are only to be logged, detach them.",
                stacklevel=2,
            )

    def agree(self, channel: Channel) -> None:
        """Give all processes the same parts. One that has had no data yet has seen none."""
        own = self.settled, self.has_total, self.keys, self.trained, self.means, self.unseen, self.stated
        settled, has_total, keys, trained, means, unseen, stated = zip(*channel.gather(own), strict=True)
        self.stated = frozenset().union(*stated)
        self.settled, self.has_total = all(settled), all(has_total)
        self.keys = sorted(set().union(*keys))
        self.trained = list(dict.fromkeys(key for share_keys in trained for key in share_keys if key != WHOLE)) or [
            WHOLE
        ]
        self.means, self.unseen = set().union(*means), set().union(*unseen)

    def count(self, batch: Any, samples: int) -> dict[str, Terms]:
        """The terms of each of `keys`, as far as the batch tells them. Mixed targets count each share at its weight."""
        targets = weighted_targets(batch)
        if targets is not None:
            shares = [
                (self.count(batches.replace(batch, "targets", share.indices), samples), share.weight)
                for share in targets.shares
            ]
            mixed = {key: [share_terms[key].count * weight for share_terms, weight in shares] for key in self.keys}
            return {key: Terms(sum(counts[1:], counts[0]), shares[0][0][key].stated) for key, counts in mixed.items()}
        stated = {} if self._spec.count_terms is None else self._stated(batch)
        if not stated and self.keys == [WHOLE]:
            return {WHOLE: Terms(self._count_by(self._rules[WHOLE], batch, samples))}
        by_rule: dict[_Rule, Terms] = {}
        terms = {}
        for key in self.keys:
            rule = self._rules.get(key) or self._rules[WHOLE]
            if key in stated or WHOLE in stated:
                terms[key] = Terms(stated[key if key in stated else WHOLE], stated=True)
            else:
                terms[key] = by_rule[rule] = by_rule.get(rule) or Terms(self._count_by(rule, batch, samples))
        return terms

    def unweighted(self, batch: Any, samples: int) -> Count:
        """The main part's terms, with each class counting alike."""
        rule = self._rules[WHOLE]
        if self._spec.count_terms is None and isinstance(rule, _Scored) and rule.weights is not None:
            return self._count_by(replace(rule, weights=None), batch, samples)
        return self.count(batch, samples)[WHOLE].count

    def measure(self, loss: Any, batch: Any, samples: int, watch: Watch | None) -> dict[str, tuple[Tensor, Terms]]:
        """Each part of a loss that has been taken, with its terms."""
        counted, stated, measured = self.count(batch, samples), self.stated, {}
        for key, part in parts_of(loss).items():
            terms = counted.get(key, counted[WHOLE])
            if isinstance(part, Mean) and (key not in stated or part.count is None):
                terms = Terms(samples if part.count is None else part.count, stated=True)
            elif key in self.unseen and key not in stated and watch and (found := watch.reduction_of(part)):
                terms = Terms(found.count)
            measured[key] = part, terms
        return measured

    def _stated(self, batch: Any) -> Mapping[str, Count]:
        if self._spec.count_terms is None:
            return {}
        given = self._spec.count_terms(with_plain_targets(batch))
        named = given.items() if isinstance(given, Mapping) else [(WHOLE, given)]
        return {str(key): checked_count(count, "BatchSpec.count_terms returned") for key, count in named}

    def _count_by(self, rule: _Rule, batch: Any, samples: int) -> Count:
        if isinstance(rule, _Scored) and (count := rule.count(batch)) is not None:
            return count
        targets = None if rule == _SAMPLES else self._targets(batch)
        return count_targets(targets, self._ignore_index) if is_integer(targets) else samples

    def _targets(self, batch: Any) -> Any:
        targets = targets_of(batch, self._spec)
        return targets.data if isinstance(targets, PackedSequence) else targets

    def _rule(self, found: CrossEntropy | Average | None, batch: Any, samples: int) -> _Rule:
        if isinstance(found, CrossEntropy) and found.labels is not None:
            return _Scored(found.labels, found.ignore_index, self._class_weights(found.weights))
        if isinstance(found, Average) and not isinstance(found.count, Tensor) and found.count == samples:
            if found.of_samples:
                return _SAMPLES
            # With one label for each sample, such a mean may be of the labelled ones, which were all of them by chance.
            targets = self._targets(batch)
            if is_integer(targets) and targets.numel() != samples:
                labelled = count_targets(targets, self._ignore_index)
                return _INFERRED if isinstance(labelled, Tensor) or labelled == samples else _SAMPLES
        return _INFERRED

    def _class_weights(self, weights: Tensor | None) -> Callable[[], Tensor] | None:
        """How to find them as they are then. A buffer is looked up each time, since the one seen may be a copy."""
        for root in self._models.values():
            for module in root.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    if buffer is weights:
                        return partial(getattr, module, name)
        return None if weights is None else lambda: weights
