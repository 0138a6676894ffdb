"""The loss of a few samples, which a checkpoint records so that a resume can tell an edited loss or model."""

import math
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto import cuda
from stretto.core.callers import is_users
from stretto.core.copies import Fields
from stretto.core.seeding import GlobalGenerators
from stretto.core.trees import map_tensors
from stretto.data.batch import find, host_copy, move, own_copy
from stretto.data.reachable import referents
from stretto.data.spec import is_integer
from stretto.integrations.packing import documents_apart
from stretto.mean import Mean
from stretto.objective.parts import parts_of, trained_parts, value_of
from stretto.parallel import Precision, on_device
from stretto.run.changed_parts import mark_contents
from stretto.run.description import writable_settings
from stretto.run.run import Run
from stretto.step.phases import StepPhase
from stretto.step.trials import attempt
from stretto.torch_private.compiler import is_compiler_loaded

_SAMPLES = 2
_TOKENS = 16
_DEPTH = 4
_MOST_VALUES = 4096
_LIBRARIES = ("torch", "stretto")
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class ExampleLoss:
    """Takes each phase's loss on one small batch, in eval mode, and leaves no trace. All processes must call it."""

    def __init__(self, run: Run, batch: Any) -> None:
        self._as_built, channel = dict(_plain_state(run)), run.parallel.channel
        own = [] if batch is None or channel.rank else attempt(partial(_cut_down, run, batch))
        # Under FSDP a pass holds collectives. With one batch for all, a pass that fails does so on every process.
        self._batches: list[Any] = channel.broadcast([] if isinstance(own, Exception) else own, 0)

    def record(self, run: Run) -> dict[str, Any] | None:
        """What a checkpoint stores, or None if a resume could not expect the same loss."""
        losses = self._measure(run)
        return {"losses": losses, "conditions": _conditions(run)} if losses else None

    def compare(self, run: Run, stored: dict[str, Any] | None) -> dict[str, tuple[float, float]] | None:
        """Each phase's loss that differs, as it was and as it is. None if the two can't be compared."""
        if stored is None or not run.parallel.channel.broadcast(stored["conditions"] == _conditions(run), 0):
            return None
        losses = self._measure(run)
        pairs = {name: (before, losses[name]) for name, before in stored["losses"].items() if name in losses}
        return {name: pair for name, pair in pairs.items() if not _is_close(run, *pair)} if pairs else None

    def _measure(self, run: Run) -> dict[str, float]:
        """By phase, the first process's losses that came out the same twice."""
        if not self._batches:
            return {}
        channel, now, found = run.parallel.channel, dict(_plain_state(run)), {}
        # A callback may have moved a weight of the loss that the script keeps in a variable. No resume restores that.
        has_moved = any(now.get(path) != value for path, value in self._as_built.items())
        is_lazy_yet = any(map(is_lazy, run.saved.models.parameter_names()))  # A pass would initialise it.
        if any(channel.exchange([has_moved or is_lazy_yet])[0]):
            return {}
        for phase in run.step.phases:
            for batch in self._batches:
                losses = attempt(partial(_twice, run, phase, batch))
                if not any(channel.exchange([isinstance(losses, Exception)])[0]):
                    assert not isinstance(losses, Exception)
                    if math.isfinite(losses[0]) and _is_close(run, *losses):
                        found[phase.name or ""] = losses[0]
                    break
        return channel.broadcast(found, 0)


def _cut_down(run: Run, batch: Any) -> list[Any]:
    """A few samples of the batch, first shortened, and then at their full length for a model that needs all of it."""
    objective = run.objective
    batch = objective.scorable(batch)
    if (parts := objective.count_samples(batch) // _SAMPLES) > 1:
        batch = objective.split(batch, parts)[0]
    batches = [host_copy(batch) for batch in (_shortened(batch), batch) if batch is not None]
    if run.parallel.channel.size > 1:
        pickle.dumps(batches)  # To fail here, and not while the other processes wait for them.
    return batches


def _conditions(run: Run) -> dict[str, Any]:
    """All that may change the loss of one experiment. There is no bound on how far rounding moves a small loss."""
    device, topology = run.parallel.device, run.parallel.topology
    is_gpu = cuda.is_gpu(device)
    return {
        "torch": str(torch.__version__),
        "device": device.type,
        "hardware": cuda.runtime.get_device_name(device) if is_gpu else torch.backends.cpu.get_cpu_capability(),
        "precision": str(run.saved.precision),
        "dtypes": sorted({str(parameter.dtype) for parameter in run.saved.models.parameter_names()}),
        "processes": [topology.size, topology.peers],
        # A script may divide its loss by these.
        "batch": [run.context.description["train_batch_size"], run.context.description["grad_accum"]],
        # An objective is given the State, and may read these.
        "settings": writable_settings(run.saved, run.context.eval_feeds) if run.settings.objectives else None,
    }


def _is_close(run: Run, first: float, second: float) -> bool:
    dtypes = {parameter.dtype for parameter in run.saved.models.parameter_names()}
    is_exact = run.parallel.device.type == "cpu" and run.saved.precision is Precision.FP32
    relative, absolute = (1e-4, 1e-6) if is_exact and dtypes <= {torch.float32, torch.float64} else (2e-2, 1e-3)
    return math.isclose(first, second, rel_tol=relative, abs_tol=absolute)


def _twice(run: Run, phase: StepPhase, batch: Any) -> list[float]:
    """Nothing is undone between the two passes, so a loss with a memory or a generator of its own differs."""
    device, losses = run.parallel.device, list[float]()
    with _quietly(run):
        run.current.phase, run.current.objective = phase.name, phase.objective
        for _ in range(2):
            GlobalGenerators(device).seed(0)
            run.current.batch = move(own_copy(batch), device)
            parts = trained_parts(parts_of(phase.objective(run.current.batch, run.saved.precision)[1]))
            losses.append(sum(float(value_of(part)) * _fixed_weight(part) for part in parts.values()))
            run.parallel.release()
    return losses


@contextmanager
def _quietly(run: Run) -> Iterator[None]:
    with ExitStack() as held:
        held.enter_context(on_device(run.parallel.device))
        held.callback(Fields(run.current, "phase", "objective").restore)
        held.enter_context(documents_apart(run.saved.models.values()))
        held.enter_context(run.step.prepare.trials.traceless(shaped=False))
        held.enter_context(torch.no_grad())
        if is_compiler_loaded():  # A new shape would be compiled, and could change how the training shapes are.
            held.enter_context(torch.compiler.set_stance("force_eager"))
        # Not eval(), because a module's own may change its weights, as one that merges an adapter does.
        for module in {module for module in run.saved.models.modules() if module.training}:
            held.callback(setattr, module, "training", True)
            module.training = False
        held.callback(mark_contents(run))
        yield


def _fixed_weight(part: Tensor) -> float:
    """A weight that follows a schedule is left out, because a longer run stretches it."""
    return part.weight if isinstance(part, Mean) and not callable(part.weight) else 1


def _shortened(batch: Any) -> Any:
    """A batch of token sequences with only the few positions up to its first row's last label. Else None."""
    tokens, labels = find(batch, "inputs"), find(batch, "targets")
    if not is_integer(tokens) or tokens.ndim != 2 or tokens.shape[1] <= _TOKENS:
        return None
    end = _TOKENS
    if is_integer(labels) and labels.shape == tokens.shape:
        end = max([end, *((labels[0] >= 0).nonzero()[-1:, 0] + 1).tolist()])
    return map_tensors(lambda tensor: tensor[:, end - _TOKENS : end] if tensor.shape == tokens.shape else tensor, batch)


def _plain_state(run: Run) -> Iterator[tuple[str, Any]]:
    """The plain values that the modules hold, and those that the loss and the `forward` methods can reach."""
    level: list[tuple[str, Any]] = [("loss", run.settings.loss), ("objectives", list(run.settings.objectives))]
    seen: dict[int, object] = {}
    for prefix, root in run.saved.models.items():
        for name, module in root.named_modules(prefix=prefix):
            level.append((name, module))
            level += [(f"{name}.{method}", getattr(type(module), method, None)) for method in ("forward", "loss")]
    for _ in range(_DEPTH):
        inner: list[tuple[str, Any]] = []
        for path, value in level:
            if value is None or isinstance(value, int | float | str):
                yield path, repr(value)
            elif type(value) is Tensor:
                if value.numel() <= _MOST_VALUES and not value.requires_grad and value.layout is torch.strided:
                    yield path, None if value.is_meta else repr(value.tolist())
            else:
                yield path, getattr(value, "__qualname__", "") if isinstance(value, FunctionType) else type(value)
                if id(value) not in seen:
                    seen[id(value)] = value
                    inner += [(f"{path}.{name}", held) for name, held in _reached_from(value)]
        level = inner


def _reached_from(value: Any) -> list[tuple[int | str, Any]]:
    if isinstance(value, nn.Module):
        own = vars(value)
        hooks = [hook for held in own.values() if isinstance(held, dict) for hook in held.values()]
        files = [code.co_filename for hook in hooks if isinstance(code := getattr(hook, "__code__", None), CodeType)]
        users = sum(map(is_users, files))
        # The dicts of torch's own hold the weights, the buffers and the submodules, and those are restored.
        return [("hooks", users), *((name, held) for name, held in own.items() if name not in _OF_EVERY_MODULE)]
    return [] if isinstance(value, type | ModuleType) or _is_of_library(value) else list(referents(value))


def _is_of_library(value: object) -> bool:
    owner = value if isinstance(value, FunctionType | MethodType) else type(value)
    return str(getattr(owner, "__module__", "")).partition(".")[0] in _LIBRARIES
