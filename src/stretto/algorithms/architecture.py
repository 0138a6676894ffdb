"""Changing the model's layers once, at `INIT`. Each class calls its function in `stretto.functional`."""

from stretto import Access, Algorithm, ConfigError, Event, State, arguments
from stretto.functional import (
    apply_activation_checkpointing,
    apply_blur_pool,
    apply_channels_last,
    apply_ghost_batch_norm,
    apply_onednn_linear,
    apply_squeeze_excite,
    apply_stochastic_depth,
)
from stretto.functional.chunked_loss import apply_chunked_loss
from stretto.functional.layers import checked_size
from stretto.functional.wrapping import Selection, checked
from stretto.state import Logger


class ChannelsLast(Algorithm):
    """Stores the weights of 2D and 3D convolutions in channels-last memory format, which is faster on many devices.

    Shapes and values stay the same. It is refused under FSDP, which shards only contiguous parameters.
    """

    access = {Event.INIT: Access(writes={"architecture"})}
    role = "smooth"
    needs_whole_parameters = True

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        apply_channels_last(state.model, state.optimizers)


class OneDNNLinear(Algorithm):
    """Runs fp32 `Linear` layers on the CPU with oneDNN in place of the BLAS library.

    The results differ only in rounding. Which library is faster depends on the processor.

    Args:
        modules: The modules to look for layers in. It is a class, a pattern for module names such as `"blocks.*"`, or a
            list of these. By default it is the whole model.
    """

    access = {Event.INIT: Access(writes={"architecture"})}
    role = "smooth"

    def __init__(self, modules: Selection | None = None) -> None:
        self.modules = checked(modules)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        apply_onednn_linear(state.model, self.modules)


class BlurPool(Algorithm):
    """Blurs the feature maps wherever a strided `MaxPool2d` or `Conv2d` subsamples them, to reduce aliasing.

    From Zhang, "Making Convolutional Networks Shift-Invariant Again", 2019.

    Args:
        min_channels: A convolution with fewer input channels is left alone, so that the input image is not blurred.
        modules: The modules to look for layers in. It is a class, a pattern for module names such as `"blocks.*"`, or a
            list of these. By default it is the whole model.
    """

    access = {Event.INIT: Access(writes={"architecture"})}
    role = "augment"

    def __init__(self, min_channels: int = 4, modules: Selection | None = None) -> None:
        self.min_channels = arguments.count(min_channels, "BlurPool's min_channels")
        self.modules = checked(modules)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        apply_blur_pool(state.model, self.min_channels, self.modules)


class SqueezeExcite(Algorithm):
    """Adds a squeeze-and-excitation gate, which rescales the channels, to the end of each residual branch.

    In a model without residual branches, a gate is added after each `Conv2d`. The gates' parameters are added to the
    optimizers.

    From Hu et al., "Squeeze-and-Excitation Networks", 2018.

    Args:
        reduction: The ratio of a gate's channels to its hidden units. A gate has at least 8 hidden units.
        min_channels: A layer with fewer output channels gets no gate.
        modules: The `Conv2d` or `BatchNorm2d` layers to add gates to, or the modules to look for them in. It is a
            class, a pattern for module names such as `"blocks.*"`, or a list of these. By default it is the whole
            model.
    """

    access = {Event.INIT: Access(writes={"architecture"})}
    role = "augment"

    def __init__(self, reduction: int = 16, min_channels: int = 8, modules: Selection | None = None) -> None:
        self.reduction = arguments.count(reduction, "SqueezeExcite's reduction")
        self.min_channels = arguments.count(min_channels, "SqueezeExcite's min_channels")
        self.modules = checked(modules)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        apply_squeeze_excite(state.model, state.optimizers, self.reduction, self.min_channels, self.modules, state.rng)


class GhostBatchNorm(Algorithm):
    """Makes each BatchNorm layer normalise small groups of samples separately during training.

    From Hoffer et al., "Train longer, generalize better", 2017.

    Args:
        ghost_batch_size: The largest size of a group. A batch is cut into as few groups as possible, of nearly equal
            size.
        modules: The modules to look for layers in. It is a class, a pattern for module names such as `"blocks.*"`, or a
            list of these. By default it is the whole model.
    """

    access = {Event.INIT: Access(writes={"architecture"})}
    role = "augment"

    def __init__(self, ghost_batch_size: int = 32, modules: Selection | None = None) -> None:
        self.ghost_batch_size = checked_size(ghost_batch_size)
        self.modules = checked(modules)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        apply_ghost_batch_norm(state.model, self.ghost_batch_size, self.modules)


class StochasticDepth(Algorithm):
    """Drops residual branches at random during training, and later branches more often than earlier ones.

    From Huang et al., "Deep Networks with Stochastic Depth", 2016.

    Args:
        drop_rate: The probability of dropping the last branch. Branch `l` of `L` is dropped with probability
            `drop_rate * l / L`.
        per_sample: Whether to decide separately for each sample. With False, a branch is dropped for the whole batch,
            as in the paper.
        modules: The modules to look for residual blocks in. It is a class, a pattern for module names such as
            `"blocks.*"`, or a list of these. By default it is the whole model.
        branches: The modules whose outputs are added to a shortcut, in the same form as `modules`. Give these in place
            of `modules` if the search does not find your residual blocks.
    """

    access = {Event.INIT: Access(writes={"architecture"})}
    role = "mix"

    def __init__(
        self,
        drop_rate: float = 0.2,
        per_sample: bool = True,
        modules: Selection | None = None,
        branches: Selection | None = None,
    ) -> None:
        self.drop_rate = arguments.share(drop_rate, "StochasticDepth's drop_rate")
        self.per_sample = arguments.flag(per_sample, "StochasticDepth's per_sample")
        self.modules, self.branches = checked(modules), checked(branches)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        apply_stochastic_depth(state.model, self.drop_rate, self.per_sample, self.modules, self.branches)


class ActivationCheckpointing(Algorithm):
    """Saves memory by computing each block's activations again in the backward pass, in place of storing them.

    From Chen et al., "Training Deep Nets with Sublinear Memory Cost", 2016.

    Args:
        modules: Which blocks to recompute. It is a class, a pattern for module names such as `"blocks.*"`, or a list of
            these. By default they are the model's repeated blocks, and a `Sequential` of `n` single layers is cut into
            about `sqrt(n)` segments.
    """

    access = {Event.INIT: Access(writes={"architecture"})}
    role = "smooth"

    def __init__(self, modules: Selection | None = None) -> None:
        self.modules = checked(modules)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        apply_activation_checkpointing(state.model, self.modules)


class ChunkedLoss(Algorithm):
    """Computes a model's output layer and its cross-entropy a few rows at a time, so the logits take less memory.

    The Trainer's speed-ups already do this for transformers language models. Those need this algorithm only with
    `compile`, `replay` or `speedups=False`.

    If a plug-in reads the logits, they are computed at that moment. So after the optimizer step they come from the
    updated layer.

    Args:
        head: The name of the output layer, such as `"lm_head"`. By default it is a Hugging Face model's output
            embeddings.
        chunks: How many chunks the rows are cut into. The logits' memory is divided by this number.
    """

    access = {Event.INIT: Access(writes={"architecture"})}
    role = "smooth"

    def __init__(self, head: str | None = None, chunks: int = 8) -> None:
        if head is not None and not isinstance(head, str):
            raise ConfigError(
                f"ChunkedLoss's head is a layer's name, such as \"lm_head\", not a {type(head).__name__}."
            )
        self.head, self.chunks = head, arguments.count(chunks, "ChunkedLoss's chunks")

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        apply_chunked_loss(state.model, self.head, self.chunks)
