"""The loss scaler, and the update that a non-finite step cannot pass."""

from stretto.optim.gate import Gate as Gate
from stretto.optim.scaler import LossScaleOptions, LossScaler, LossScaleState

__all__ = ["LossScaleOptions", "LossScaleState", "LossScaler"]
