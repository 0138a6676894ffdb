"""Notices a loss that talks to the other processes itself, as DINO's and DETR's do."""

import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from stretto.torch_private.dispatch import COLLECTIVE_NAMESPACES, TorchDispatchMode
from stretto.torch_private.distributed import PARALLEL_LAYERS

_NOT_THE_USERS = (*PARALLEL_LAYERS, "stretto.parallel.", "stretto.torch_private.fsdp")


class OwnCollectives(TorchDispatchMode):
    """Stops a pass at the first collective that the user's code calls, because not every process may be in that pass.

    Those of FSDP, tensor parallelism and SyncBatchNorm go through.
    """

    happened = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        # Waiting for a result is left to whatever code first uses it, so that shows nothing.
        if func.namespace in COLLECTIVE_NAMESPACES and "wait" not in func.__name__ and _is_called_by_user():
            self.happened = True
            raise RuntimeError(f"{func} was called in a trial pass, which the other processes may not be in.")
        return func(*args, **kwargs or {})


def _is_called_by_user() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_NOT_THE_USERS):
            return False
        if module.partition(".")[0] not in ("torch", "stretto", "contextlib"):
            return True
        frame = frame.f_back
    return False
