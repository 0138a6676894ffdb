"""The options that change a run's speed and not its meaning, and how each is written."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from stretto import Precision, State, algorithms, cuda
from stretto.run.trial import listed_plugins


@dataclass(frozen=True)
class Option:
    """A value for one of the Trainer's arguments. For `algorithms`, the name of a built-in to add."""

    argument: str
    value: Any

    def __str__(self) -> str:
        if self.argument == "algorithms":
            return f"{self.value}()"
        return f"{self.argument}={json.dumps(self.value) if isinstance(self.value, str) else self.value}"

    def on_top_of(self, options: Sequence["Option"]) -> tuple["Option", ...]:
        """It takes the place of another value for its argument."""
        return (
            *(option for option in options if option.argument != self.argument or option.argument == "algorithms"),
            self,
        )


OPTIONS = {
    "replay": Option("replay", True),
    "compile": Option("compile", True),
    "blocks": Option("compile", "blocks"),
    "tf32": Option("precision", "tf32"),
    "bf16": Option("precision", "bf16"),
    **{name: Option("algorithms", name) for name in ("ChannelsLast", "OneDNNLinear", "ChunkedLoss")},
}


def worth_trying(state: State, given: Mapping[str, Any]) -> list[str]:
    """The names of the options that suit this run's device and model, less those that it has already."""
    modules = list(state.model.modules())
    on_cuda, on_cpu = cuda.is_gpu(state.device), state.device.type == "cpu"
    in_fp32 = state.precision is Precision.FP32
    suits = {
        "replay": on_cuda,
        "compile": True,
        "blocks": on_cuda,
        "tf32": on_cuda and in_fp32,
        "bf16": state.precision in (Precision.FP32, Precision.TF32),
        "ChannelsLast": any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in modules),
        "OneDNNLinear": on_cpu and in_fp32 and any(isinstance(module, nn.Linear) for module in modules),
        "ChunkedLoss": on_cuda and any(hasattr(module, "lm_head") for module in modules),
    }
    present = {Option("algorithms", type(algorithm).__name__) for algorithm in state.algorithms}
    present |= {Option(name, given.get(name)) for name in ("replay", "compile")}
    return [name for name, option in OPTIONS.items() if suits[name] and option not in present]


def as_arguments(options: Iterable[Option], given: Mapping[str, Any]) -> dict[str, Any]:
    """The Trainer's arguments that `options` change. New algorithms come after the `given` ones."""
    changed: dict[str, Any] = {}
    for option in options:
        if option.argument == "algorithms":
            changed.setdefault("algorithms", listed_plugins(given, "algorithms")).append(
                getattr(algorithms, option.value)()
            )
        else:
            changed[option.argument] = option.value
    return changed


def as_python(options: Sequence[Option], has_algorithms: bool) -> list[str]:
    lines = [f"{option}," for option in options if option.argument != "algorithms"]
    if added := [str(option) for option in options if option.argument == "algorithms"]:
        lines.append(f"algorithms=[{', '.join(['...'] * has_algorithms + added)}],  # From stretto.algorithms")
    return lines


def as_run_file(options: Sequence[Option], has_algorithms: bool) -> list[str]:
    lines = [f"{option.argument}: {str(option.value).lower()}" for option in options if option.argument != "algorithms"]
    if added := [f"  - {{_target_: {option.value}}}" for option in options if option.argument == "algorithms"]:
        lines += ["algorithms:" + "  # Beside those that you have" * has_algorithms, *added]
    return lines
