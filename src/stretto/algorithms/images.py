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
    """Fills random boxes of each image with one value. The targets stay as they are.

    DeVries and Taylor, "Improved Regularization of Convolutional Neural Networks with Cutout", 2017.

    Args:
        size: A box's share of the height and of the width.
        holes: How many boxes each image gets.
        fill: The default is the mean of normalised images, and black for others.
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
    """Drops these shares of each image's rows and columns, at random. The model must take the smaller images.

    MosaicML, "ColOut", a method of the Composer library.
    """

    access = {Event.AFTER_DATALOADER: _moves_pixels()}
    role = "augment"

    def __init__(self, rows: float = 0.15, columns: float = 0.15) -> None:
        self.rows = arguments.share(rows, "ColOut's rows")
        self.columns = arguments.share(columns, "ColOut's columns")

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        _move_pixels(state, partial(colout, rows=self.rows, columns=self.columns, generator=state.rng))


class RandAugment(Algorithm):
    """Applies `depth` random operations to each image, at a `magnitude` that runs to 30, where timm's runs to 10.

    `rand_augment` explains the arguments.

    Cubuk et al., "RandAugment: Practical Automated Data Augmentation with a Reduced Search Space", 2020.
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
    """Trains on shrunken images, whose sides grow linearly to their loaded size. The model must take any size.

    The height is logged as `image_height`.

    Tan and Le, "EfficientNetV2: Smaller Models and Faster Training", 2021.

    Args:
        initial: The first images' share of each side.
        start: When they begin to grow.
        until: When they are whole.
        multiple: Shrunken sides are rounded to this, so that there are few sizes to tune or compile kernels for.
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
