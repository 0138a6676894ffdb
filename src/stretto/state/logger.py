"""The logger that plug-ins are handed."""

from collections.abc import Mapping
from numbers import Real

from torch import Tensor

from stretto.errors import ConfigError
from stretto.time.units import COUNTERS


class Logger:
    """What a plug-in is handed to log with. The next metrics line gets the latest value of each name."""

    def __init__(self) -> None:
        self.pending: dict[str, float | Tensor] = {}

    def log_metrics(self, metrics: Mapping[str, float | Tensor]) -> None:
        """Log numbers or one-element tensors. A tensor stays on its device until the line is written."""
        for name, value in metrics.items():
            if not isinstance(name, str) or name in COUNTERS:
                raise ConfigError(f"A metric can't be called {name!r}. Use a string other than {', '.join(COUNTERS)}.")
            if isinstance(value, Tensor) and value.numel() == 1:
                self.pending[name] = value.detach().reshape(()).clone()  # Its owner may write to it before the flush.
            elif isinstance(value, (int, float)):
                self.pending[name] = value
            elif isinstance(value, Real):
                self.pending[name] = float(value)
            else:
                found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
                raise ConfigError(f"The metric {name!r} is {found}. Log a number or a one-element tensor.")
