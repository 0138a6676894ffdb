"""What torch keeps private about torch.compile: the tools that it needs, its limits and its state."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import torch
import torch.utils.checkpoint

from stretto import cuda
from stretto.errors import ConfigError


def check_compiler(device: torch.device) -> None:
    """Raise now, in plain words, what the first step would raise from deep inside the compiler."""
    from torch._inductor import cpp_builder, exc
    from torch.utils._triton import has_triton

    if cuda.is_gpu(device) and not has_triton():
        raise ConfigError(
            "compile=True needs Triton on a GPU, and it is missing or doesn't support this one. "
            "Install the Triton that goes with your torch, or pass compile=False."
        )
    try:
        if device.type == "cpu":
            cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, RuntimeError):
        raise ConfigError(
            "compile=True needs a C++ compiler, and none was found. Install one (`apt install g++`, or "
            "`xcode-select --install`), name it in the variable CXX, or pass compile=False."
        ) from None


def compile_apart(function: Any, *, cuda_graphs: bool) -> Callable[..., Any]:
    """`function` compiled for fixed shapes, with a cache of its own.

    torch keeps graphs by code object, and stops compiling one that has had eight. A copy of the code keeps other
    shapes and other Trainers from using those up.
    """
    copy = FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    # Choosing kernels by timing them would round differently from one process to the next, and spoil exact resume.
    options: dict[str, Any] = {"deterministic": True, "triton.cudagraphs": cuda_graphs}
    return torch.compile(copy, dynamic=False, options=options)


def with_room_for(users: int) -> AbstractContextManager[Any]:
    """Inside it, a compiled function that so many share can have as many graphs as they would have had apart."""
    config = torch._dynamo.config
    limit = config.recompile_limit * max(users, 1)
    total = max(limit, config.accumulated_recompile_limit)
    return config.patch(recompile_limit=limit, accumulated_recompile_limit=total)  # type: ignore[no-any-return]


def is_compiler_at_work() -> bool:
    """Whether this thread is inside the compiler, from its checks before tracing to the making of kernels."""
    return torch._guards.CompileContext.try_get() is not None


def detached(outputs: Any) -> Any:
    """`outputs` cut from their graph, in a way that can be traced."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)


def is_compiler_loaded() -> bool:
    """Whether anything can have been compiled. Importing the compiler takes seconds, so ask this before using it."""
    return "torch._dynamo" in sys.modules


def ends_recomputation(error: Exception) -> bool:
    """Whether this is how activation checkpointing stops a second forward pass, once it has what it needs."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)
