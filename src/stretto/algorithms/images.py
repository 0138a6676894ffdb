"""Augmenting a batch of images: hiding, dropping, recolouring and resizing its pixels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from stretto import Access, Algorithm, Event, State, arguments
from stretto.functional import colout, cutout, resize_images
from stretto.functional.randaugment import ByChannel, check_policy, rand_augment
from stretto.state import Logger
from stretto.time import TimeLike, parse_span


def _moves_pixels(*requires: str) -> Access:
    return Access(
        writes={"batch"},
        requires={"inputs:images", *requires},
        preserves={"inputs:floats", "inputs:images", "targets:classes", "targets:indices"},
    )


def _move_pixels(state: State, function: Callable[[Tensor, Any], tuple[Tensor, Any]]) -> None:
    """Apply `function` to the images and to all the rest of the batch, since a mask need not be its targets."""
    images, state.inputs = state.inputs, None
    images, state.batch = function(images, state.batch)
    state.inputs = images


class CutOut(Algorithm):
    """Fills random rectangles of each image with one value. The targets are left as they are.

    From DeVries and Taylor, "Improved Regularization of Convolutional Neural Networks with Cutout", 2017.

    Args:
        size: The height and width of a rectangle, as a fraction of the image's.
        holes: How many rectangles each image gets.
        fill: The value to fill them with. The default, 0, is the mean of normalised images, and black for others.
    """

    access = {
        Event.AFTER_DATALOADER: Access(
            writes={"inputs"}, requires={"inputs:images"}, preserves={"inputs:floats", "inputs:images"}
        )
    }
    role = "augment"

    def __init__(self, size: float = 0.5, *, holes: int = 1, fill: float = 0.0) -> None:
        self.size = arguments.portion(size, "CutOut's size")
        self.holes = arguments.count(holes, "CutOut's holes")
        self.fill = arguments.finite(fill, "CutOut's fill")

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        state.inputs = cutout(state.inputs, self.size, holes=self.holes, fill=self.fill, generator=state.rng)


class ColOut(Algorithm):
    """Removes random rows and columns of pixels from each image. The model must accept the smaller images.

    From MosaicML's Composer library.

    Args:
        rows: The fraction of the rows to remove.
        columns: The fraction of the columns to remove.
    """

    access = {Event.AFTER_DATALOADER: _moves_pixels()}
    role = "augment"

    def __init__(self, rows: float = 0.15, columns: float = 0.15) -> None:
        self.rows = arguments.share(rows, "ColOut's rows")
        self.columns = arguments.share(columns, "ColOut's columns")

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        _move_pixels(state, partial(colout, rows=self.rows, columns=self.columns, generator=state.rng))


class RandAugment(Algorithm):
    """Applies a few random colour and geometric operations to each image, on the device.

    Per-pixel targets, such as segmentation masks, are moved along with the images.

    From Cubuk et al., "RandAugment: Practical Automated Data Augmentation with a Reduced Search Space", 2020.

    Args:
        depth: How many operations each image gets. This is the paper's N.
        magnitude: The strength of the operations, from 0 to 30. This is the paper's M. In timm the scale ends at 10.
        operations: The names of the operations to choose from, which `stretto.functional.rand_augment` lists. By
            default they are the paper's fourteen.
        mean: The mean that the images were normalised with: one number, or one for each channel. Without it, a batch
            with values outside [0, 1] is assumed to run from black to white in each channel.
        std: The standard deviation that they were normalised with. Give both `mean` and `std`, or neither.
    """

    access = {Event.AFTER_DATALOADER: _moves_pixels("inputs:floats")}
    role = "augment"

    def __init__(
        self,
        depth: int = 2,
        magnitude: float = 9,
        *,
        operations: Sequence[str] | None = None,
        mean: ByChannel = None,
        std: ByChannel = None,
    ) -> None:
        check_policy("RandAugment", depth, magnitude, operations, mean, std)
        self.depth, self.magnitude, self.operations, self.mean, self.std = depth, magnitude, operations, mean, std

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        policy = partial(rand_augment, depth=self.depth, magnitude=self.magnitude, operations=self.operations)
        _move_pixels(state, partial(policy, mean=self.mean, std=self.std, generator=state.rng))


class ProgressiveResizing(Algorithm):
    """Trains on smaller images at first, and grows them linearly to full size. The model must accept any size.

    The current height is logged as `image_height`.

    From Tan and Le, "EfficientNetV2: Smaller Models and Faster Training", 2021.

    Args:
        initial: The height and width at the start, as a fraction of the full size.
        start: When the images begin to grow.
        until: When they reach full size.
        multiple: The smaller heights and widths are rounded to a multiple of this, so that kernels are tuned or
            compiled for only a few sizes.
    """

    access = {Event.FIT_START: Access(), Event.AFTER_DATALOADER: _moves_pixels("inputs:floats")}
    role = "augment"

    def __init__(
        self, initial: float = 0.5, *, start: TimeLike = "0ba", until: TimeLike = "0.8dur", multiple: int = 4
    ) -> None:
        self.initial = arguments.portion(initial, "ProgressiveResizing's initial")
        self.start, self.until = parse_span(start, until, "ProgressiveResizing")
        self.multiple = arguments.count(multiple, "ProgressiveResizing's multiple")

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.FIT_START:
            state.clock.check_span(self.start, self.until, "ProgressiveResizing's start or until")
            return
        scale = 1 - (1 - self.initial) * (1 - state.clock.fraction(self.start, self.until))
        _move_pixels(state, partial(resize_images, scale=scale, multiple=self.multiple))
        logger.log_metrics({"image_height": state.inputs.shape[2]})
