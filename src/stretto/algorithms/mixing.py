"""Soft targets: label smoothing, and the mixing of samples."""

from stretto import Access, Algorithm, Event, State, arguments
from stretto.functional import cutmix, mixup, smooth_labels
from stretto.state import Logger


class LabelSmoothing(Algorithm):
    """Softens class labels to `(1 - smoothing) * one_hot + smoothing / classes`. Your loss function is still used.

    From Szegedy et al., "Rethinking the Inception Architecture for Computer Vision", 2016.

    Args:
        smoothing: The fraction of each label's probability that is spread evenly over all the classes.
    """

    access = {
        Event.AFTER_DATALOADER: Access(writes={"targets"}, requires={"targets:classes"}, preserves={"targets:classes"})
    }
    role = "smooth"

    def __init__(self, smoothing: float = 0.1) -> None:
        self.smoothing = arguments.share(smoothing, "LabelSmoothing's smoothing")

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        state.targets = smooth_labels(state.targets, self.smoothing)


class MixUp(Algorithm):
    """Blends each sample with another from its batch, and blends their targets in the same proportion.

    From Zhang et al., "mixup: Beyond Empirical Risk Minimization", 2018.

    Args:
        alpha: The proportion is drawn from Beta(alpha, alpha), once for each batch. A larger value mixes more strongly.
    """

    access = {
        Event.AFTER_DATALOADER: Access(
            writes={"inputs", "targets"},
            requires={"inputs:floats"},
            preserves={"inputs:floats", "inputs:images", "targets:classes"},
        )
    }
    role = "mix"

    def __init__(self, alpha: float = 0.2) -> None:
        self.alpha = arguments.positive(alpha, "MixUp's alpha")

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        state.inputs, state.targets = mixup(state.inputs, state.targets, self.alpha, generator=state.rng)


class CutMix(Algorithm):
    """Pastes a rectangle from another image of the batch into each image, and weights their targets by area.

    Per-pixel targets, such as segmentation masks, are pasted in the same way as the images.

    From Yun et al., "CutMix: Regularization Strategy to Train Strong Classifiers with Localizable Features", 2019.

    Args:
        alpha: The rectangle's fraction of the area is drawn from Beta(alpha, alpha), once for each batch.
    """

    access = {
        Event.AFTER_DATALOADER: Access(
            writes={"inputs", "targets"},
            requires={"inputs:images"},
            preserves={"inputs:floats", "inputs:images", "targets:classes"},
        )
    }
    role = "mix"

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = arguments.positive(alpha, "CutMix's alpha")

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        state.inputs, state.targets = cutmix(state.inputs, state.targets, self.alpha, generator=state.rng)
