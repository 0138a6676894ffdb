"""Makes the default process group from the launcher's environment, however often the job has been restarted."""

import atexit
import sys
import time
import uuid
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from stretto.errors import ConfigError

_POLL_SECONDS = 0.01


def make_default_group(device: torch.device, timeout: timedelta) -> None:
    try:
        store, rank, size = next(rendezvous("env://", timeout=timeout))
        # torchrun's store outlives a restart, and would hand out the addresses of the processes that have died. Its
        # restart count can't tell the attempts apart, since each host keeps its own.
        attempt = _ask_for_name(store, rank, timeout) if rank else _hand_out_name(store, size, timeout)
    except ValueError as error:
        raise ConfigError(f"WORLD_SIZE asks for several processes, but: {error}. Launch with torchrun.") from error
    except (dist.DistError, TimeoutError) as error:
        raise ConfigError(
            f"The processes did not all meet within {timeout.total_seconds():.0f} seconds ({error}). Check that each "
            "has started and builds a Trainer, and that every host can reach MASTER_ADDR and MASTER_PORT."
        ) from error
    store = dist.PrefixStore(f"stretto/{attempt}", store)  # type: ignore[attr-defined]
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(_close_default_group)  # Not sooner: later Trainers join it, and a sharded model needs it.


def _ask_for_name(store: Any, rank: int, timeout: timedelta) -> str:
    """This attempt's name. The question is new, so the answer can't be one that an earlier attempt left."""
    question = uuid.uuid4().hex
    store.set(f"stretto/question/{rank}", question)
    store.wait([f"stretto/answer/{question}"], timeout)
    name: str = store.get(f"stretto/answer/{question}").decode()
    store.add(f"stretto/{name}/heard", 1)
    return name


def _hand_out_name(store: Any, size: int, timeout: timedelta) -> str:
    """Answer the questions, old ones too, until every other process has heard."""
    name, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    answered: set[bytes] = set()
    while (heard := store.add(f"stretto/{name}/heard", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{heard + 1} of {size} came")
        for question in set(store.multi_get([f"stretto/question/{rank}" for rank in range(1, size)])) - answered:
            store.set(f"stretto/answer/{question.decode()}", name)
            answered.add(question)
        time.sleep(_POLL_SECONDS)
    return name


def _close_default_group() -> None:
    # After an uncaught error, closing would wait for collectives that will never finish.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
