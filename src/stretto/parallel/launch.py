"""Chooses the strategy for the way that the script was launched."""

import torch

from stretto.parallel.groups import process_count
from stretto.parallel.options import DDP, FSDP, Mesh
from stretto.parallel.replicated import Replicated
from stretto.parallel.strategy import Strategy


def make_strategy(options: DDP | FSDP | Mesh, device: torch.device) -> Strategy:
    if process_count() == 1:
        return Strategy(device)
    if isinstance(options, DDP):
        return Replicated(device, options.patience)
    from stretto.parallel.sharded import Sharded  # FSDP takes a while to import.

    if isinstance(options, FSDP):
        options = Mesh(blocks=options.blocks, timeout=options.timeout)
    return Sharded(device, options)
