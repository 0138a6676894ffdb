"""Devices, precision, and runs of several processes. `DDP`, `FSDP` and `Mesh` are for `Trainer(parallel=...)`."""

from stretto.parallel.channel import Channel as Channel
from stretto.parallel.devices import Precision
from stretto.parallel.devices import as_precision as as_precision
from stretto.parallel.devices import autocast as autocast
from stretto.parallel.devices import choose_device as choose_device
from stretto.parallel.devices import matrix_products as matrix_products
from stretto.parallel.devices import on_device as on_device
from stretto.parallel.devices import resolve_precision as resolve_precision
from stretto.parallel.options import DDP, FSDP, Mesh
from stretto.parallel.strategy import Strategy as Strategy
from stretto.parallel.strategy import Topology as Topology

__all__ = ["DDP", "FSDP", "Mesh", "Precision"]
