"""The training methods as plain functions, for any loop."""

from stretto.functional.activation_checkpointing import apply_activation_checkpointing
from stretto.functional.averaging import averaged_weights, update_average
from stretto.functional.branches import apply_squeeze_excite, apply_stochastic_depth
from stretto.functional.channels_last import apply_channels_last
from stretto.functional.extra_passes import adversarial_inputs, ascended_weights, select_by_loss
from stretto.functional.gradients import clip_gradient_values, clip_gradients_adaptively
from stretto.functional.images import colout, cutout, resize_images
from stretto.functional.layers import apply_blur_pool, apply_ghost_batch_norm, apply_onednn_linear
from stretto.functional.mixing import cutmix, mixup, smooth_labels
from stretto.functional.randaugment import rand_augment
from stretto.functional.sequences import truncate_sequences
from stretto.functional.surgery import replace_modules

__all__ = [
    "adversarial_inputs",
    "apply_activation_checkpointing",
    "apply_blur_pool",
    "apply_channels_last",
    "apply_ghost_batch_norm",
    "apply_onednn_linear",
    "apply_squeeze_excite",
    "apply_stochastic_depth",
    "ascended_weights",
    "averaged_weights",
    "clip_gradient_values",
    "clip_gradients_adaptively",
    "colout",
    "cutmix",
    "cutout",
    "mixup",
    "rand_augment",
    "replace_modules",
    "resize_images",
    "select_by_loss",
    "smooth_labels",
    "truncate_sequences",
    "update_average",
]
