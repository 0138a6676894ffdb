"""FSDP and meshes: replicas of a model, each sharded by torch's FSDP2, whose layers may be split as well."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from stretto.core.modules import entry_points
from stretto.errors import ConfigError
from stretto.integrations.blocks import STACKS, find_blocks, is_in_stack
from stretto.parallel.channel import Channel
from stretto.parallel.devices import allocate
from stretto.parallel.gathering import GatheringMethod, gathered, is_gathered
from stretto.parallel.groups import device_group, process_count
from stretto.parallel.options import Blocks, Mesh, mesh_shape
from stretto.parallel.shards import is_sharded
from stretto.parallel.strategy import Grouped, Topology
from stretto.parallel.tensor_parallel import SplitLayers, check_gradients, check_outputs, choose_styles, split
from stretto.parallel.usage import ParameterUsage
from stretto.torch_private.fsdp import GatherPrecision, end_forward, is_in_backward, passes_ended
from stretto.torch_private.modules import own_buffers

_CHOOSE = 'Pass parallel=FSDP(blocks=...) with only modules that {}, or use "ddp".'


class _BlockOrderChannel(Channel):
    """Sends with each exchange a checksum of the blocks that have run, and raises if the ranks disagree.

    An all-gather doesn't say which block it is for. Ranks that run different blocks of the same size would get each
    other's rows, and no error.
    """

    _block_order = 0

    def note_block(self, block: int, module: nn.Module, *_: object) -> None:
        if not is_gathered(module):
            self._block_order = (self._block_order * 1_000_003 + block + 1) % (2**31 - 1)

    def exchange(self, numbers: Sequence[float]) -> list[list[float]]:
        own_order, self._block_order = self._block_order, 0
        *answers, orders = super().exchange([*numbers, own_order])
        if len(set(orders)) > 1:
            raise ConfigError(
                "The processes ran different FSDP blocks, as with experts or layers that are skipped at random, so "
                f"they mixed up their weights. {_CHOOSE.format('every pass runs')}"
            )
        return answers


class Sharded(Grouped):
    """The strategy for `FSDP` and `Mesh`: every rank holds a shard of each parameter."""

    sharded = lockstep = True
    channel: _BlockOrderChannel
    _channel_type = _BlockOrderChannel

    def __init__(self, device: torch.device, options: Mesh) -> None:
        self.mesh_shape = mesh_shape(options, process_count())
        super().__init__(device, options.patience)
        rank, size, peers = self.channel.rank, self.channel.size, options.tensor
        self.topology = Topology(rank, size, data_rank=rank // peers, data_size=size // peers)
        self._options = options
        self._sizes = {name: size for name, size in self.mesh_shape.items() if size > 1 or name == "shard"}
        self._split: SplitLayers = {}
        self._unsplit: dict[str, Tensor] = {}
        self._steps = 0
        self._units: list[Any] = []
        self._hooks: list[Any] = []
        self._whole: list[Tensor] = []
        self._accumulates = False
        self.gradient_factor = self.topology.data_size

    def place(self, modules: Mapping[str, nn.Module]) -> dict[Tensor, Tensor]:
        before = _named_parameters(modules)
        _check_can_shard(before, modules.get("<loss>"), self._sizes)
        self._mesh = self._make_mesh()
        self._broadcast_weights(modules)
        for prefix, module in modules.items():
            if prefix == "<loss>":
                super().place({prefix: module})
            else:
                self._shard(module, prefix)
        self._units = [unit for root in modules.values() for unit in root.modules() if isinstance(unit, FSDPModule)]
        self.release()
        after = _named_parameters(modules)
        self._whole = [parameter for parameter in after.values() if not is_sharded(parameter)]
        if self.topology.peers > 1:
            self._unsplit = {name: weight for name, weight in after.items() if "tensor" not in _mesh_sizes(weight)}
        self._usage = ParameterUsage(after, self._units)
        return {parameter: after[name] for name, parameter in before.items() if after[name] is not parameter}

    def _make_mesh(self) -> DeviceMesh:
        ranks = torch.arange(self.channel.size, device="cpu").view(*self._sizes.values())
        teams = [ranks.movedim(dim, -1).reshape(-1, size).tolist() for dim, size in enumerate(ranks.shape)]
        groups = [device_group(self.device, self._options.patience, team) for team in teams]
        self._across_shares = self.group
        if (peers := self.topology.peers) > 1:
            self._across_shares = device_group(self.device, self._options.patience, ranks.view(-1, peers).T.tolist())
        self._failures.add([*groups, self._across_shares] if self.device.type == "cpu" else [])
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=tuple(self._sizes))

    def _shard(self, model: nn.Module, prefix: str) -> None:
        """Apply tensor parallelism and FSDP. Each module that can be called from outside becomes an FSDP root."""
        mesh, is_main = self._mesh, not prefix
        roots, blocks = list(dict.fromkeys(entry_points(model))), choose_blocks(model, self._options.blocks, is_main)
        if (peers := self.topology.peers) > 1:
            if not any(map(is_sharded, model.parameters())):
                styles = choose_styles(model, self._options.plan, peers, is_main)
                split(model, styles, mesh["tensor"], self.device, blocks)
                for name, style in styles.items():
                    self._split[f"{prefix}.{name}".lstrip(".")] = model.get_submodule(name), style
            mesh = mesh[tuple(self._sizes)[:-1]]
        holders = Counter(parameter for root in roots for parameter in root.parameters())
        # A scalar has no rows to cut, and no one root could gather what belongs to none or to several.
        whole = {parameter for parameter in model.parameters() if not parameter.ndim or holders[parameter] != 1}
        allocate(model, self.device, whole.__contains__)
        for parameter in whole:
            parameter.data = parameter.data.to(self.device)
        for root in roots:
            if not isinstance(root, FSDPModule):  # Otherwise the user, or an earlier Trainer, has done it.
                inner = [module for module in root.modules() if module in blocks and module is not root]
                units = [module for module in (*reversed(inner), root) if not isinstance(module, FSDPModule)]
                for unit in units:
                    fully_shard(unit, mesh=mesh, ignored_params=whole)
                GatherPrecision(root, units, mesh)
            if callable(getattr(root, "generate", None)):
                root.generate = GatheringMethod(root, "generate")  # type: ignore[assignment]
        allocate(model, self.device)
        for module in model.modules():  # FSDP has moved only those inside a root.
            for name, buffer in module.named_buffers(recurse=False):
                own_buffers(module)[name] = buffer.to(self.device)

    def before_microbatch(self, last: bool) -> None:
        self._wait_for_pass()
        self._accumulates |= not last
        self._usage.watch()

    @contextmanager
    def filling(self) -> Iterator[None]:
        self._usage.filling = True
        try:
            yield
        finally:
            self._usage.filling = False

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        # In a backward pass FSDP frees nothing after a block's forward, so the whole model would end up gathered.
        with ExitStack() as hooks:
            for unit in self._units:
                hooks.enter_context(unit.register_forward_pre_hook(torch.compiler.disable(_unshard), prepend=True))
                hooks.enter_context(unit.register_forward_hook(torch.compiler.disable(_reshard_until_backward)))
            yield

    def total_over_shares(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.device, copy=True)
        dist.all_reduce(tensor, group=self._across_shares)
        return tensor

    def finish_gradients(self) -> None:
        self._wait_for_pass()
        self._accumulates = False
        self.release()  # A root that no gradient has reached, such as a teacher, is still gathered.
        self._usage.check_all_were_sent()
        self._steps += 1
        if self._unsplit and self._steps.bit_count() == 1:  # In steps 1, 2, 4 and so on.
            check_gradients(self._unsplit, self.channel, self.topology.peers)
        self._average_whole_gradients()
        self._usage.drop_unused(self.total, self.device)

    def _wait_for_pass(self) -> None:
        """A precaution. Over NCCL, steps of several passes have given wrong weights, and the cause is not known.

        Runs with `CUDA_LAUNCH_BLOCKING=1` were right, so the host waits for the device after each pass of such a step.
        """
        if self._accumulates:
            torch.get_device_module(self.device).synchronize(self.device)

    def check_plan(self, run_pass: Callable[[], None]) -> None:
        if self._split:
            check_outputs(self._split, self._mesh["tensor"], self.device, self.channel, run_pass)

    def _average_whole_gradients(self) -> None:
        """Do for the parameters that every process holds whole what FSDP does for the rest."""
        if trained := [parameter for parameter in self._whole if parameter.requires_grad]:
            own = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in trained]
            means = self.total(torch.cat([parameter.flatten() for parameter in own])) / self.gradient_factor
            sizes = [parameter.numel() for parameter in trained]
            for parameter, gradient, mean in zip(trained, own, means.split(sizes), strict=True):
                parameter.grad = gradient.copy_(mean.view_as(gradient))

    def release(self) -> None:
        # The root stays gathered after a forward pass, and until then `model.parameters()` gives temporary copies.
        for unit in self._units:
            end_forward(unit)
            unit.reshard()
        passes_ended(self._units)

    def gathered(self, modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
        return gathered(modules)

    def close(self) -> None:
        self._usage.close()
        self.release()

    @contextmanager
    def reporting_failures(self) -> Iterator[None]:
        watched = [] if self._hooks else self._units  # The calls nest, and the outermost does the watching.
        for number, unit in enumerate(watched):
            self._hooks.append(
                unit.register_forward_pre_hook(torch.compiler.disable(partial(self.channel.note_block, number)))
            )
        with super().reporting_failures():
            try:
                yield
            except RuntimeError as error:
                if "DTensor" in str(error):
                    error.add_note(
                        "Under FSDP a block's parameters are whole only inside its own forward. Hold the parts that an "
                        "objective calls by themselves in a ModuleDict. "
                        + _CHOOSE.format("keep their parameters to themselves")
                    )
                raise
            finally:
                while watched and self._hooks:
                    self._hooks.pop().remove()


def _unshard(unit: Any, *_: object) -> None:
    unit.unshard()


def _reshard_until_backward(unit: Any, *_: object) -> None:
    if not is_in_backward(unit):
        unit.reshard()


def _named_parameters(modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    names = {
        parameter: name
        for prefix, root in reversed(list(modules.items()))
        for name, parameter in root.named_parameters(prefix)
    }
    return {name: parameter for parameter, name in names.items()}


def _mesh_sizes(parameter: Any) -> dict[str, int]:
    mesh = parameter.device_mesh if is_sharded(parameter) else None
    return dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False)) if mesh is not None else {}


def _lies_on(parameter: Any, sizes: Mapping[str, int]) -> bool:
    """Whether a parameter that the user or an earlier Trainer has sharded is sharded as this run would do it."""
    if len(sizes) == 1:
        return parameter.device_mesh.shape == (sizes["shard"],) and bool(parameter.placements[0].is_shard(0))
    return _mesh_sizes(parameter) in (sizes, {name: size for name, size in sizes.items() if name != "tensor"})


def _check_can_shard(parameters: Mapping[str, Tensor], loss: nn.Module | None, sizes: Mapping[str, int]) -> None:
    for name, parameter in parameters.items():
        if is_sharded(parameter) and not _lies_on(parameter, sizes):
            wanted = f"by rows over all {sizes['shard']} processes" if len(sizes) == 1 else f"over the mesh {sizes}"
            raise ConfigError(
                f"{name} is already sharded, but not {wanted}. Leave it to the Trainer or, under FSDP, call "
                "fully_shard with its default mesh and placement."
            )
        if not torch.nn.parameter.is_lazy(parameter) and not parameter.is_contiguous():
            raise ConfigError(f'FSDP can\'t cut {name} into rows, because it is not contiguous. Mend it, or use "ddp".')
    if loss is not None and any(parameter.ndim for parameter in loss.parameters()):
        raise ConfigError('FSDP can\'t shard the parameters of a loss module. Keep it as model.loss, or use "ddp".')


def choose_blocks(model: nn.Module, blocks: Blocks | None, must_match: bool = True) -> list[nn.Module]:
    """The modules to shard apart from the root. One that shares a parameter with the outside is left to the root."""
    if blocks is None:
        chosen = _default_blocks(model)
    elif callable(blocks) and not isinstance(blocks, type):
        chosen = [module for module in model.modules() if blocks(module)]
    else:
        kinds = (blocks,) if isinstance(blocks, type) else tuple(blocks)
        if not all(isinstance(kind, type) for kind in kinds):
            raise ConfigError(f"FSDP(blocks={blocks!r}) takes module classes, or a function module -> bool.")
        chosen = [module for module in model.modules() if isinstance(module, kinds)]
    if not chosen and not must_match:  # A companion may be of another kind than the model.
        chosen = _default_blocks(model)
    elif blocks is not None and not chosen:
        raise ConfigError(f"FSDP(blocks={blocks!r}) matches no module of the model. Name one of its layer classes.")
    everywhere = _uses(model)
    return [
        module
        for module in dict.fromkeys(chosen)
        if module is not model and (uses := _uses(module)) and all(everywhere[key] == n for key, n in uses.items())
    ]


def _default_blocks(model: nn.Module) -> list[nn.Module]:
    # Writing to a block's output can undo FSDP's hook on it.
    overwritten = {
        member
        for stack in model.modules()
        if isinstance(stack, STACKS)
        for member, following in pairwise(stack.children())
        if getattr(following, "inplace", False)
    }
    return [block for block in find_blocks(model, is_in_stack) if block not in overwritten]


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
