"""Tensor parallelism: splits layers over ranks by a plan of torch's parallel styles, and checks the result."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from stretto import cuda
from stretto.errors import ConfigError
from stretto.integrations import adapter_for
from stretto.integrations.peft import base_layer
from stretto.integrations.peft_layers import adapter_configs, copies_in, is_plain_lora, is_wrapper
from stretto.parallel.channel import Channel
from stretto.parallel.gathering import splitting
from stretto.parallel.shards import local
from stretto.torch_private.modules import own_parameters, plain_name
from stretto.torch_private.tensors import tree_map_only

_STYLES: dict[str, Callable[[], ParallelStyle]] = {  # Under the names that transformers gives them.
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
    # A norm of each head. Each process has other rows for it, as it would of a sequence.
    "replicated_with_grad_allreduce": partial(SequenceParallel, sequence_dim=0, use_local_output=True),
}
_REMEDY = "Pass Mesh(plan=...) without it, or use tensor=1."
_TOLERANCE = 0.02

Styles = dict[str, Any]
"""A `ParallelStyle` for each module, by its name in the model."""

SplitLayers = dict[str, tuple[nn.Module, Any]]
"""Each layer and its style, by name."""


def choose_styles(model: nn.Module, plan: Mapping[str, Any] | None, size: int, is_main: bool = True) -> Styles:
    """Resolve and check a plan. A companion that `plan` doesn't fit follows its own, or stays unsplit."""
    unmatched = [pattern for pattern in plan or () if not any(_matches(model, pattern))]
    if unmatched and is_main:
        raise ConfigError(
            f"Mesh's plan has {unmatched[0]!r}, which matches no module. Write names as named_modules() gives them, "
            "with * for one part, as in 'blocks.*.mlp_in'."
        )
    if plan is None or unmatched:
        chosen = dict(_own_plan(model))
    else:
        chosen = {name: style for pattern, style in plan.items() for name in _matches(model, pattern)}
    if is_main and not chosen:
        raise ConfigError(
            f"Mesh(tensor={size}) needs a plan, and {type(model).__name__} has no tp_plan of its own. Pass one such as "
            "plan={'blocks.*.up': 'colwise', 'blocks.*.down': 'rowwise'}."
        )
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        raise ConfigError(f"SyncBatchNorm would count each sample {size} times. Use another norm, or tensor=1.")
    if is_main and any(config.peft_type == "PREFIX_TUNING" for config in adapter_configs(model).values()):
        raise ConfigError("Prefix tuning gives keys and values for all heads, so they can't be split. Use tensor=1.")
    styles = {part: _as_style(name, style) for name, style in chosen.items() for part in _versions(model, name)}
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for name, style in styles.items():
        if isinstance(style, (ColwiseParallel, RowwiseParallel)):
            _check_layer(model, name, style, size, uses)
    if any(map(splits_output, styles.values())) and not any(map(takes_split_input, styles.values())):
        first = next(name for name, style in styles.items() if splits_output(style))
        raise ConfigError(
            f"The plan leaves each process a part of {first}'s output, and no "
            "layer joins them. Make the next layer 'rowwise', or this one 'colwise_gather_output'."
        )
    return styles


def _matches(model: nn.Module, pattern: str) -> Iterator[str]:
    wanted = pattern.split(".")
    for name, _ in model.named_modules():
        parts = plain_name(f"{name}.").split(".")[:-1]
        if name and len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted)):
            yield name


def _versions(model: nn.Module, name: str) -> list[str]:
    """The layer itself or, if PEFT's `modules_to_save` has copied it, the original and the copies."""
    copies = copies_in(model.get_submodule(name))
    return [f"{name}.{part}" for part in ("original_module", *copies)] if copies else [name]


def _own_plan(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost `tp_plan`s, without embeddings and the head. Those are often tied, and a loss needs all logits."""
    adapter = adapter_for(module)
    if plan := adapter.tensor_parallel_plan(module):
        head = adapter.head(module)
        for pattern, style in plan.items():
            for name in _matches(module, pattern):
                layer = module.get_submodule(name)
                if layer is not head and not isinstance(base_layer(layer), nn.Embedding):
                    yield prefix + name, style
    else:
        for name, child in module.named_children():
            yield from _own_plan(child, f"{prefix}{name}.")


def _as_style(name: str, style: Any) -> ParallelStyle:
    if isinstance(style, ParallelStyle):
        return style
    if isinstance(style, str) and style in _STYLES:
        return _STYLES[style]()
    raise ConfigError(
        f"The plan gives {name} the style {style!r}, which is neither one of torch's ParallelStyles nor among "
        f"{', '.join(_STYLES)}. {_REMEDY}"
    )


def _check_layer(model: nn.Module, name: str, style: Any, size: int, uses: Mapping[Any, int]) -> None:
    layer = model.get_submodule(name)
    if is_plain_lora(layer):
        layer = base_layer(layer)
    elif is_wrapper(layer):
        raise ConfigError(
            f"The plan splits {name}, but the only adapter that can be split is a plain LoRA on an unquantized Linear. "
            "Use that, without DoRA or another variant, or use tensor=1."
        )
    is_plain = "weight" in own_parameters(layer) and not any(layer.children())
    if not isinstance(layer, (nn.Linear, nn.Embedding)) or not is_plain:
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        raise ConfigError(f"The plan splits {name}, a {kind}, but only a plain Linear or Embedding can be. {_REMEDY}")
    if any(uses[parameter] > 1 for parameter in layer.parameters()):
        raise ConfigError(f"The plan splits {name}, whose weight is tied to another's. {_REMEDY}")
    if not (splits_output(style) or takes_split_input(style)):
        return
    width = layer.weight.shape[0 if isinstance(layer, nn.Linear) and splits_output(style) else 1]
    parent = re.sub(r"\.(original_module|modules_to_save\.[^.]+)$", "", name).rpartition(".")[0]
    head = getattr(model.get_submodule(parent), "head_dim", None)
    count, what = (width // head, "head(s)") if isinstance(head, int) and not width % head else (width, "features")
    if count % size:
        raise ConfigError(f"{name} has {count} {what}, which {size} processes can't share. Choose a tensor= that can.")


def splits_output(style: Any) -> bool:
    """Whether each process goes on with its own part of the layer's output features."""
    return isinstance(style, ColwiseParallel) and style.use_local_output and style.output_layouts[0].is_shard()


def takes_split_input(style: Any) -> bool:
    """Whether the layer expects each rank to hold only its own part of the input features."""
    return isinstance(style, RowwiseParallel) and style.input_layouts[0].is_shard()


def split(
    model: nn.Module, styles: Styles, mesh: DeviceMesh, device: torch.device, blocks: Container[nn.Module]
) -> None:
    """Apply `styles` to the model's layers. The ranks must hold the same weights already."""
    draws = _PerRankRandomness(mesh.get_local_rank(), device)
    ends = [name for name, style in styles.items() if takes_split_input(style)]
    enter, leave = torch.compiler.disable(draws.enter), torch.compiler.disable(draws.leave)
    with splitting(model):
        for name, style in styles.items():
            layer = model.get_submodule(name)
            trained = [parameter.requires_grad for parameter in layer.parameters()]
            for part in _split_parts(layer, style):
                parallelize_module(part, mesh, style, src_data_rank=None)
            for parameter, was_trained in zip(layer.parameters(), trained, strict=True):  # Some styles thaw them.
                parameter.requires_grad_(was_trained)
            # A LoRA has dropout on the layer's input, so its masks must differ between the ranks only if that is split.
            if is_plain_lora(layer) and takes_split_input(style):
                layer.register_forward_pre_hook(enter)
                layer.register_forward_hook(leave, always_call=True)
            elif is_plain_lora(layer) or takes_split_input(style):
                layer.register_forward_pre_hook(leave)
            if splits_output(style):
                layer.register_forward_hook(enter)
            if layer in blocks:  # Its output is a view, from which FSDP's hook is easily lost.
                layer.register_forward_hook(lambda _layer, _inputs, output: tree_map_only(Tensor, Tensor.clone, output))
        # A pass can end between the two layers: by an error, or as activation checkpointing stops early.
        for holder in {_holder(model, name, ends) for name in styles if splits_output(styles[name])}:
            holder.register_forward_hook(leave, always_call=True)


def _split_parts(layer: Any, style: Any) -> list[nn.Module]:
    """The modules that take the layer's style.

    Of a LoRA's two matrices, the one that has the split features is split like the base layer. The other stays whole.
    Every rank gets its whole gradient, because the style adds up the ranks' terms between the two.
    """
    if not (is_plain_lora(layer) and isinstance(style, (ColwiseParallel, RowwiseParallel))):
        return [layer]
    return [base_layer(layer), *(layer.lora_B if isinstance(style, ColwiseParallel) else layer.lora_A).values()]


def _holder(model: nn.Module, name: str, ends: list[str]) -> nn.Module:
    """The nearest module with a forward pass that holds both `name` and one of `ends`."""
    while name := name.rpartition(".")[0]:
        module = model.get_submodule(name)
        if type(module).forward is not nn.Module.forward and any(end.startswith(f"{name}.") for end in ends):
            return module
    return model


class _PerRankRandomness:
    """Gives each process random numbers of its own, from a column-wise layer to the row-wise one after it.

    Elsewhere the processes hold the same activations, and must drop the same. In between they hold different heads or
    features, whose masks must be independent. All seeds follow from the shared state, so a repeated pass draws alike.
    """

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._generator = rank, generator_of(device)
        self._states: tuple[Tensor, Tensor] | None = None

    def enter(self, *_: object) -> None:
        if self._states is None:
            shared = self._generator.get_state()
            self._states = shared, self._generator.manual_seed(_seed(shared, self._rank + 1)).get_state()

    def leave(self, *_: object) -> None:
        if self._states is not None:
            (shared, own), self._states = self._states, None
            if self._generator.get_state().numpy().tobytes() == own.numpy().tobytes():
                self._generator.set_state(shared)
            else:  # Move on, or the next such stretch would draw the same.
                self._generator.manual_seed(_seed(shared, 0))


def generator_of(device: torch.device) -> torch.Generator:
    return cuda.runtime.default_generators[device.index] if cuda.is_gpu(device) else torch.default_generator


def _seed(state: Tensor, stream: int) -> int:
    digest = hashlib.blake2b(state.numpy().tobytes(), digest_size=7, salt=stream.to_bytes(4, "little")).digest()
    return int.from_bytes(digest, "little")


def check_outputs(
    layers: SplitLayers, mesh: DeviceMesh, device: torch.device, channel: Channel, run_pass: Callable[[], None]
) -> None:
    """Raise if the split model computes something else than the whole one. A wrong plan often raises nothing.

    It runs the model twice. In the second run the column-wise layers gather all their features, and the row-wise layers
    must still get the same inputs.
    """
    if not any(takes_split_input(style) for _, style in layers.values()):
        return
    apart, joined = (_RowwiseInputs(mesh, device, joins).of(layers, run_pass) for joins in (False, True))
    wrong = [name for name in apart if name in joined and _differ_beyond_rounding(apart[name], joined[name])]
    for name in (name for names in channel.gather(wrong) for name in names):
        raise ConfigError(
            f"Split by Mesh's plan, the model computes something else: the input of {name} is not what it is with "
            "whole layers. What comes after a 'colwise' layer must treat its features, or its heads, one by one. Give "
            "a layer whose output is cut up or normalised, such as a fused qkv, the style 'colwise_gather_output', and "
            "the layer after it 'rowwise_split_input'."
        )


def _differ_beyond_rounding(first: Tensor, second: Tensor) -> bool:
    return first.shape != second.shape or bool((first - second).norm() > _TOLERANCE * second.norm())


class _RowwiseInputs:
    """Records this rank's part of the input to each kind of row-wise layer.

    It stops at the first random draw between two split layers, because such a draw depends on the split.
    """

    def __init__(self, mesh: DeviceMesh, device: torch.device, joins: bool) -> None:
        self._mesh, self._generator, self._joins = mesh, generator_of(device), joins
        self._seen: dict[str, tuple[str, Tensor]] = {}
        self._opened_at: Tensor | None = None
        self._has_drawn = False

    def of(self, layers: SplitLayers, run_pass: Callable[[], None]) -> dict[str, Tensor]:
        with ExitStack() as hooks:
            for name, (layer, style) in layers.items():
                if splits_output(style):
                    hooks.enter_context(layer.register_forward_hook(partial(self._after, style)))
                elif takes_split_input(style):
                    before = partial(self._before, name, style)
                    hooks.enter_context(layer.register_forward_pre_hook(before, prepend=True))
            run_pass()
        return dict(self._seen.values())

    def _after(self, style: Any, _layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        if self._opened_at is None:
            self._opened_at = self._generator.get_state()
        return DTensor.from_local(output, self._mesh, style.output_layouts).full_tensor() if self._joins else output

    def _before(self, name: str, style: Any, _layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        own, opened_at, self._opened_at = inputs[0], self._opened_at, None
        if opened_at is None:  # The model, or a style of another kind, has cut it.
            return inputs
        if self._joins:
            own = own.chunk(self._mesh.size(), style.input_layouts[0].dim)[self._mesh.get_local_rank()].contiguous()
        self._has_drawn |= not torch.equal(opened_at, self._generator.get_state())
        if not self._has_drawn and (kind := re.sub(r"\.\d+\.", ".", name)) not in self._seen:
            self._seen[kind] = name, local(own).detach().to(torch.float32, copy=True)
        return own, *inputs[1:]


def check_gradients(unsplit: Mapping[str, Tensor], channel: Channel, peers: int) -> None:
    """Raise if ranks with the same data got different gradients for an unsplit parameter, whose copies would drift."""
    gradients = [None if parameter.grad is None else local(parameter.grad) for parameter in unsplit.values()]
    norms = channel.exchange([0 if gradient is None else gradient.float().norm().item() for gradient in gradients])
    # A gradient that is zero but for rounding may differ by any factor.
    noise = 1e-6 * max(filter(math.isfinite, (0, *map(max, norms))))
    for name, row in zip(unsplit, norms, strict=True):
        for rank, norm in enumerate(row):
            if 0.01 * norm + noise < abs(norm - row[rank - rank % peers]) < math.inf:
                raise ConfigError(
                    f"{name} is not split, but processes that take the same data got different gradients for it. If it "
                    "works on a 'colwise' layer's output, give it the style 'replicated_with_grad_allreduce' in Mesh's "
                    "plan. Otherwise, look for code that depends on the rank or on a generator of its own."
                )
