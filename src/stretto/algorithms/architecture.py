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
    """Stores convolutions' weights, and so their outputs, with each pixel's channels side by side.

    Shapes and values stay as they are. It is refused under FSDP, which shards only contiguous parameters.
    """

    access = {Event.INIT: Access(writes={"architecture"})}
    role = "smooth"
    needs_whole_parameters = True

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        apply_channels_last(state.model, state.optimizers)


class OneDNNLinear(Algorithm):
    """Runs fp32 Linear layers on the CPU with oneDNN. The argument is `apply_onednn_linear`'s."""

    access = {Event.INIT: Access(writes={"architecture"})}
    role = "smooth"

    def __init__(self, modules: Selection | None = None) -> None:
        self.modules = checked(modules)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        apply_onednn_linear(state.model, self.modules)


class BlurPool(Algorithm):
    """Blurs before each strided `MaxPool2d` and `Conv2d` subsamples. The arguments are `apply_blur_pool`'s.

    Zhang, "Making Convolutional Networks Shift-Invariant Again", 2019.
    """

    access = {Event.INIT: Access(writes={"architecture"})}
    role = "augment"

    def __init__(self, min_channels: int = 4, modules: Selection | None = None) -> None:
        self.min_channels = arguments.count(min_channels, "BlurPool's min_channels")
        self.modules = checked(modules)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        apply_blur_pool(state.model, self.min_channels, self.modules)


class SqueezeExcite(Algorithm):
    """Gates the channels of each residual branch, or else of each `Conv2d`. The arguments are `apply_squeeze_excite`'s.

    Hu et al., "Squeeze-and-Excitation Networks", 2018.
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
    """Has BatchNorm normalise every `ghost_batch_size` samples apart. The arguments are `apply_ghost_batch_norm`'s.

    Hoffer et al., "Train longer, generalize better", 2017.
    """

    access = {Event.INIT: Access(writes={"architecture"})}
    role = "augment"

    def __init__(self, ghost_batch_size: int = 32, modules: Selection | None = None) -> None:
        self.ghost_batch_size = checked_size(ghost_batch_size)
        self.modules = checked(modules)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        apply_ghost_batch_norm(state.model, self.ghost_batch_size, self.modules)


class StochasticDepth(Algorithm):
    """Drops residual branches at random, later ones more often. The arguments are `apply_stochastic_depth`'s.

    Huang et al., "Deep Networks with Stochastic Depth", 2016.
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
    """Recomputes each block's activations in the backward pass. The argument is `apply_activation_checkpointing`'s.

    Chen et al., "Training Deep Nets with Sublinear Memory Cost", 2016.
    """

    access = {Event.INIT: Access(writes={"architecture"})}
    role = "smooth"

    def __init__(self, modules: Selection | None = None) -> None:
        self.modules = checked(modules)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        apply_activation_checkpointing(state.model, self.modules)


class ChunkedLoss(Algorithm):
    """Names a model's head, which then runs with the cross-entropy on a few rows at a time.

    The heads of transformers' models need it only under `compile` or `replay`, or with `speedups=False`. Logits that
    a plug-in reads are computed then, so after the update they are those of the updated head.

    Args:
        head: The layer's name. By default, a Hugging Face model's output embeddings.
        chunks: How many parts the rows are cut into. The logits' memory falls in proportion.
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
