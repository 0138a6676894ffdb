"""Puts what a run trains in training mode, wherever that sits in the model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from stretto.core.modules import keeps_statistics
from stretto.core.trees import flatten
from stretto.objective.parts import autograd_nodes, parts_of
from stretto.objective.splitting import Splitter
from stretto.optim.gate import held_by
from stretto.state import RunState
from stretto.step.batches import BatchSource
from stretto.step.gradient_passes import hooked
from stretto.step.phases import SinglePhase, StepPhase
from stretto.step.preparing import initialise_lazy_modules
from stretto.step.trials import Trials, attempt
from stretto.torch_private.autograd import in_custom_forward


class TrainMode:
    """Calls `train()` on each part that is in eval mode and holds a trained parameter, as a loaded backbone does.

    Args:
        algorithms_set_modes: Whether an algorithm writes "trainable". After the first step, the modes are then its own.

    Attributes:
        undecided: The parts that may be teachers, which an optimizer holds but no gradient reaches.
    """

    def __init__(
        self,
        saved: RunState,
        source: BatchSource,
        trials: Trials,
        switcher: SinglePhase,
        phases: Sequence[StepPhase],
        algorithms_set_modes: bool,
    ) -> None:
        self._saved, self._source, self._trials = saved, source, trials
        self._switcher, self._phases, self._algorithms_set_modes = switcher, phases, algorithms_set_modes
        self.undecided: list[nn.Module] = []
        self._with_frozen_norms: list[nn.Module] = []

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Surrounds training.

        A part whose frozen norms stayed in eval mode goes back to eval mode afterwards. Otherwise, once they are
        unfrozen, the next `fit` would take them for layers that the script had singled out.
        """
        models, trained = self._saved.models, self._trained()
        parts = [] if models.main.training else [models.main]
        if not (self._algorithms_set_modes and self._saved.clock.timer.counts.batch):
            parts += [part for root in models.values() for part in _trained_in_eval_mode(root, trained)]
            parts = list(dict.fromkeys(parts))
        certain = [part for part in parts if part is models.main or trained.issubset(part.parameters())]
        self.undecided = [part for part in parts if part not in certain]
        self._with_frozen_norms = [part for part in certain if _set_training(part, trained)]
        try:
            yield
        finally:
            for part in () if self._algorithms_set_modes else self._with_frozen_norms:
                part.eval()

    def decide(self, batch: Any) -> None:
        """Try each phase's loss. An undecided part stays in eval mode only if it runs and gets no gradient from any."""
        exchange, trained = self._trials.parallel.channel.exchange, self._trained()
        if not any(exchange([batch is not None])[0]):
            return
        parts, self.undecided = self.undecided, []
        learns: dict[nn.Module, bool] = {}
        for phase in self._phases:
            with self._switcher.active(phase):
                for part, has_gradient in self._try(phase, batch, parts, trained).items():
                    learns[part] = learns.get(part, False) or has_gradient
        for part in parts:
            has_run, has_gradient = map(any, exchange([part in learns, learns.get(part, False)]))
            if (has_gradient or not has_run) and _set_training(part, trained):
                self._with_frozen_norms.append(part)

    def _try(self, phase: StepPhase, batch: Any, parts: list[nn.Module], trained: set[Tensor]) -> dict[nn.Module, bool]:
        """For each part that one microbatch runs, whether the loss has a gradient for what it returns."""
        trials, objective = self._trials, phase.objective
        nodes: dict[nn.Module, set[Node | None]] = {}

        def note(part: nn.Module, _module: nn.Module, _inputs: Any, outputs: Any) -> None:
            if not in_custom_forward():  # A reentrant checkpoint makes its graph only in the backward pass.
                leaves = flatten(outputs)[0]
                nodes.setdefault(part, set()).update(leaf.grad_fn for leaf in leaves if isinstance(leaf, Tensor))

        def graph_of_loss(microbatch: Any) -> set[Node]:
            return autograd_nodes(parts_of(trials.loss(objective, microbatch)[0]).values())

        if batch is not None:
            initialise_lazy_modules(objective, batch)
        with ExitStack() as held:
            held.enter_context(trials.traceless(seed=0))
            held.enter_context(torch.enable_grad())
            held.enter_context(torch.compiler.set_stance("force_eager"))  # Compiled code would skip the hooks.
            for part in parts:
                _set_training(part, trained)
                held.enter_context(hooked(part.modules(), partial(note, part)))
            batches = [] if batch is None else [self._first_microbatch(phase, batch)]
            # A real fault comes up again in the step, with its notes.
            look = lambda microbatch: attempt(partial(graph_of_loss, microbatch))  # noqa: E731
            graph = next(iter(trials.on_each(batches, look, look)), None)
        return {part: not graph.isdisjoint(made) for part, made in nodes.items()} if isinstance(graph, set) else {}

    def _first_microbatch(self, phase: StepPhase, batch: Any) -> Any:
        split = Splitter(phase.objective, self._source.feed.collate, self._trials.parallel.device)
        portions = attempt(partial(split, self._source.portion(batch, phase.objective), self._saved.grad_accum))
        return batch if isinstance(portions, Exception) else portions[0].batch

    def _trained(self) -> set[Tensor]:
        return {parameter for parameter in held_by(*self._saved.optimizers) if parameter.requires_grad}


def _trained_in_eval_mode(module: nn.Module, trained: set[Tensor]) -> Iterator[nn.Module]:
    """The outermost modules in eval mode that hold a trained parameter. A single norm in eval mode was meant so."""
    if module.training:
        for child in module.children():
            yield from _trained_in_eval_mode(child, trained)
    elif not keeps_statistics(module) and not trained.isdisjoint(module.parameters()):
        yield module


def _set_training(part: nn.Module, trained: set[Tensor]) -> bool:
    """Put all but its frozen norms in training mode. Returns whether any of those was left in eval mode."""
    kept = [norm for norm in _frozen_norms(part, trained) if not norm.training]
    part.train()
    for norm in kept:
        norm.eval()
    return bool(kept)


def _frozen_norms(module: nn.Module, trained: set[Tensor], is_frozen: bool = False) -> Iterator[nn.Module]:
    """A norm with no parameters of its own is frozen if the block around it is."""
    if parameters := list(module.parameters()):
        is_frozen = trained.isdisjoint(parameters)
    if is_frozen and keeps_statistics(module):
        yield module
    for child in module.children():
        yield from _frozen_norms(child, trained, is_frozen)
