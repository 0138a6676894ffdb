"""Callbacks that work out, in plain torch, what a run's gradients and training metrics must be."""

import copy
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from stretto import Callback, Mean
from stretto.algorithms import MixUp
from stretto.data.targets import with_plain_targets
from tests.support import assert_same_bits
from tests.together import building
from tests.together.building import parts_of
from tests.together.configurations import LANGUAGE
from tests.together.scores import expected_scores, logged_numbers, per_sample


def assert_scores(names, lines, scored):
    """`scored` has, for each step that was applied, `per_sample` of its microbatches."""
    for earlier, line in zip([{"batch": 0}, *lines], lines, strict=False):
        covered = [own for step in range(earlier["batch"] + 1, line["batch"] + 1) for own in scored.get(step, ())]
        expected = expected_scores(names, covered)
        found = logged_numbers(line, expected)
        assert found == pytest.approx(expected, rel=1e-3, abs=2e-5, nan_ok=True), (line["batch"], found, expected)


class Outputs(Callback):
    """Scores the outputs of a run's own forward passes, whatever dropout and the algorithms have done to them."""

    def __init__(self, c):
        self.scored, self._c, self._unmixed = defaultdict(list), c, None

    def noting_unmixed_targets(self):
        """Metrics get the targets as loaded, but those that are no classes can't be told from what MixUp leaves."""
        mix, drops_rows = MixUp.apply, "SelectiveBackprop" in self._c.names

        def apply(algorithm, event, state, logger):
            self._unmixed = None if drops_rows else state.targets.clone()
            mix(algorithm, event, state, logger)

        return mock.patch.object(MixUp, "apply", apply) if self._c.task == "regression" else nullcontext()

    def state_dict(self):
        return {}

    def batch_start(self, state, logger):
        self.scored[state.step + 1] = []  # It may have rolled back.

    def after_forward(self, state, logger):
        targets = parts_of(with_plain_targets(state.batch))[1]
        if self._unmixed is not None:
            first = sum(len(values) for values, _ in self.scored[state.step + 1])
            targets = self._unmixed[first : first + len(targets)]
        with torch.no_grad():
            self.scored[state.step + 1].append(per_sample(state.outputs, targets))

    def batch_end(self, state, logger):
        if not state.step_applied:
            del self.scored[state.step]


class PlainLoop(Callback):
    """Keeps each batch of a run whose rate is 0, and afterwards takes its gradient on another copy of the model."""

    def __init__(self, c):
        self._c, self._taken = c, []

    def state_dict(self):
        return {}

    def after_dataloader(self, state, logger):
        self._batch = copy.deepcopy(state.batch)

    def before_step(self, state, logger):
        facts = {name: getattr(state, name) for name in ("step", "epoch", "batch_idx", "phase")}
        self._taken.append(SimpleNamespace(batch=self._batch, clock=copy.deepcopy(state.clock), **facts))

    def compare(self, gradients, lines):
        c, scored = self._c, {}
        model, way = building.model_and_way(c)
        companions = {name: module.eval() for name, module in way.get("companions", {}).items()}
        if c.task == "packed":  # With a cache, transformers would let each document see the ones before it.
            model.config.use_cache = False
        if c.task in LANGUAGE and "objective" in way:
            way["objective"] = building.language().by_hand(way["objective"])
        for state, found in zip(self._taken, gradients, strict=True):
            state.companions = companions
            loss = self._loss(way, model, state)
            weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
            expected = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
            expected = {name: gradient.to_dense() for name, gradient in zip(weights, expected, strict=True)}
            if not all(gradient.isfinite().all() for gradient in expected.values()):
                assert not found, f"Step {state.step + 1} has no finite gradient, but was applied."
            elif found or loss.isfinite():  # A mean of no terms is NaN, though its gradient is 0.
                owned = [
                    name for name in weights if not state.phase or (name == "head.bias") == (state.phase == "bias")
                ]
                torch.testing.assert_close(found, {name: expected[name] for name in owned}, rtol=1e-3, atol=2e-5)
            if found and c.train_metrics:
                with torch.no_grad():
                    outputs = building.outputs_of(model, state.batch)
                scored[state.step + 1] = [per_sample(outputs, parts_of(state.batch)[1])]
        assert_scores(c.train_metrics, lines, scored)
        if c.combined and not c.noise:  # The second loader starts again with each epoch, and whenever it has ended.
            side = list(building.side_loader(c))
            for state in self._taken:
                assert_same_bits(parts_of(state.batch["side"]), parts_of(side[state.batch_idx % len(side)]))

    def _loss(self, way, model, state):
        if state.phase == "bias":
            return building.supervised(model, state.batch, state)
        has_loaders = self._c.combined and self._c.convention != "method"
        loss = (building.on_each_loader if has_loaders else building.loss_of)(way, model, state.batch, state)
        return sum(_weighted(part, state.clock) for part in (loss.values() if type(loss) is dict else [loss]))


def _weighted(part, clock):
    if not isinstance(part, Mean):
        return part
    return part.value * (part.weight(clock) if callable(part.weight) else part.weight)
