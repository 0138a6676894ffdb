"""The layout of a trial, which finds out whether a loss depends on padded places."""

from typing import Literal

import torch
from torch import Tensor

from stretto.data.batch import Upload
from stretto.speedups.choice import Record
from stretto.speedups.layout import TokenLayout
from stretto.speedups.prefix_tree import PrefixTree

Trial = Literal["examining", "as usual", "garbled padding", "garbled padded rows"]
"""A trial's passes. The first leaves the calls plain, and the others use a layout even if it saves nothing."""


class TrialLayout(TokenLayout):
    """It may put other values at some places, and it notes in `record` where the gradient has come from."""

    def __init__(self, tree: PrefixTree, is_causal: bool, upload: Upload, trial: Trial, record: Record) -> None:
        super().__init__(tree, is_causal, upload)
        self._trial, self._record = trial, record
        self._has_seen_gradient = False

    def unpack(self, packed: Tensor) -> Tensor:
        padded = super().unpack(packed)
        if self._trial == "as usual":
            return padded
        where = self.is_padding() if self._trial == "garbled padding" else self.is_padding().any(1, keepdim=True)
        return torch.where(where.view(*where.shape, *[1] * (padded.ndim - 2)), 1 - padded.flip(-1), padded)

    def check_padding(self, is_read: Tensor, gradient: Tensor) -> None:
        self._record.read_padding |= bool(is_read)
        if not self._has_seen_gradient:  # Only in the last block is a row's gradient its own.
            self._record.read_padded_row |= bool(gradient[self.is_padding().any(1)].any())
        self._has_seen_gradient = True
