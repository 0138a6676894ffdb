"""The table of a run's modules that `Trainer.summary` returns."""

from collections.abc import Collection, Iterator, Sequence

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stretto.models import Models
from stretto.optim.gate import held_by
from stretto.terminal import printable
from stretto.torch_private.modules import uncompiled

_HEADINGS = ("Module", "Class", "Parameters", "Trained", "Types", "Mode")


def summary(models: Models, optimizers: Sequence[Optimizer], depth: int) -> str:
    """A row for each module down to `depth`, which counts its submodules too. A tied parameter counts once in a row."""
    trained = {parameter for parameter in held_by(*optimizers) if parameter.requires_grad}
    rows = [_HEADINGS]
    for prefix, model in models.items():
        rows += [_row(name, module, trained) for name, module in _modules(prefix.strip("<>") or "model", model, depth)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>><<", widths, strict=True))
        for row in rows
    )
    return "\n".join(printable(line.rstrip()) for line in lines)


def _modules(name: str, module: nn.Module, depth: int) -> Iterator[tuple[str, nn.Module]]:
    yield name, (module := uncompiled(module))
    for child_name, child in module.named_children() if depth else ():
        for inner_name, inner in _modules(child_name, child, depth - 1):
            yield f"  {inner_name}", inner


def _row(name: str, module: nn.Module, trained: Collection[Tensor]) -> tuple[str, str, str, str, str, str]:
    parameters = [parameter for parameter in module.parameters() if not is_lazy(parameter)]
    total = sum(parameter.numel() for parameter in parameters)
    learnt = sum(parameter.numel() for parameter in parameters if parameter in trained)
    size = f"{total:,}" + " + lazy" * any(map(is_lazy, module.parameters()))
    types = sorted({str(parameter.dtype).removeprefix("torch.") for parameter in parameters})
    modes = {"train" if inner.training else "eval" for inner in module.modules()}
    mode = modes.pop() if len(modes) == 1 else "mixed"
    return name, type(module).__name__, size, _share(learnt, total), ", ".join(types), mode


def _share(part: int, total: int) -> str:
    """Only none is 0%, and only all is 100%."""
    if part in (0, total):
        return f"{part / total:.0%}" if total else ""
    return f"{min(max(part / total, 0.0001), 0.9999):.2%}"
