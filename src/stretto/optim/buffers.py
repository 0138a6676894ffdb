"""Keeps a step's changes to buffers, such as BatchNorm statistics, undoable on the device."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto.core.copies import identical, is_writable
from stretto.torch_private.modules import own_buffers, unsaved_buffers
from stretto.torch_private.tensors import foreach_copy_


class _FlatCopy:
    """Flat copies of the buffers of one dtype and device, so that a few kernels serve however many they are."""

    def __init__(self, names: list[str], buffers: list[Tensor], is_saved: bool) -> None:
        self.names, self.buffers, self._is_saved = names, buffers, is_saved
        self._shapes = [buffer.shape for buffer in buffers]
        self._sizes = [buffer.numel() for buffer in buffers]
        self._before, self._after = (buffers[0].new_empty(sum(self._sizes)) for _ in range(2))
        self.before, self._after_views = (
            [part.view(buffer.shape) for part, buffer in zip(flat.split(self._sizes), buffers, strict=True)]
            for flat in (self._before, self._after)
        )
        inexact = self._before.is_floating_point() or self._before.is_complex()
        self._non_finite = torch.zeros_like(self._before, dtype=torch.bool) if inexact else None

    def fits(self) -> bool:
        """False after a buffer was resized in place, as quantization observers do on their first batch."""
        return [buffer.shape for buffer in self.buffers] == self._shapes

    def save(self) -> None:
        foreach_copy_(self.before, self.buffers)

    def screen(self) -> Tensor | None:
        """Whether an element has become non-finite. One that already was, as in an attention mask, doesn't count."""
        if self._non_finite is None:
            return None
        before, after = self._before, self._after
        foreach_copy_(self._after_views, self.buffers)
        non_finite = (after - after).ne(0) & (after != before) & (before == before)
        self._non_finite |= non_finite
        return non_finite.any()

    def keep_if(self, finite: Tensor, share: Callable[[Tensor], None] | None) -> None:
        foreach_copy_(self._after_views, self.buffers)
        torch.where(finite.to(self._after.device), self._after, self._before, out=self._after)
        if share is not None and self._is_saved:  # The others are constants, or caches whose size may differ.
            share(self._after)
        foreach_copy_(self.buffers, self._after_views)

    def share(self, share: Callable[[Tensor], None]) -> None:
        if self._is_saved:
            foreach_copy_(self._after_views, self.buffers)
            share(self._after)
            foreach_copy_(self.buffers, self._after_views)

    def take_non_finite(self) -> list[str]:
        if self._non_finite is None:
            return []
        flags = torch.stack([part.any() for part in self._non_finite.split(self._sizes)]).tolist()
        self._non_finite.zero_()
        return [name for name, flag in zip(self.names, flags, strict=True) if flag]


class _ScriptBuffers:
    """A TorchScript module's buffers, which lack a dict's `get`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def get(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setitem__(self, name: str, buffer: Tensor | None) -> None:
        setattr(self._module, name, buffer)


class BufferGuard:
    """Saves the buffers of some modules before a step, screens them after it, and restores them if it is discarded.

    A buffer that a step creates or gives another shape, such as a cache that grows, is left as it is.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.places = _places(modules)
        self._unsaved = {key for key, (module, name) in _owners(modules) if name in unsaved_buffers(module)}
        self._seen: list[Tensor | None] = []
        self.blocks: list[_FlatCopy] = []

    def __bool__(self) -> bool:
        return bool(self.places)

    @torch.no_grad()
    def save(self) -> None:
        self._track_reassigned(in_step=False)
        for block in self.blocks:
            block.save()

    @torch.no_grad()
    def screen(self, finite: Tensor) -> Tensor:
        """`finite`, made false if the step has made a buffer non-finite."""
        self._track_reassigned()
        for block in self.blocks:
            if (non_finite := block.screen()) is not None:
                finite = finite & ~non_finite.to(finite.device)
        return finite

    @torch.no_grad()
    def keep_if(self, finite: Tensor, share: Callable[[Tensor], None] | None = None) -> None:
        """Undo the step's changes unless `finite`. `share` then makes the persistent buffers equal on all processes."""
        self._track_reassigned()
        for block in self.blocks:
            block.keep_if(finite, share)

    @torch.no_grad()
    def share(self, share: Callable[[Tensor], None]) -> None:
        """Make the persistent buffers equal on all processes, if `keep_if` was not asked to."""
        self._track_reassigned()
        for block in self.blocks:
            block.share(share)

    def take_non_finite(self) -> list[str]:
        """The buffers that have become non-finite since the last call. It reads the device."""
        return [name for block in self.blocks for name in block.take_non_finite()]

    def _track_reassigned(self, in_step: bool = True) -> None:
        """Track buffers that were assigned anew, as in `self.mean = 0.9 * self.mean + ...`, or have just been made."""
        now = [holder.get(name) for holder, name in self.places.values()]
        if identical(now, self._seen) and all(map(_FlatCopy.fits, self.blocks)):
            return
        if in_step and self._seen:
            now = self._copy_reassigned(now)
        self._seen = [None if buffer is None or is_lazy(buffer) else buffer for buffer in now]
        kinds: dict[object, dict[str, Tensor]] = {}
        for name, buffer in zip(self.places, self._seen, strict=True):
            if buffer is not None and is_writable(buffer):
                kinds.setdefault((buffer.dtype, buffer.device, name in self._unsaved), {})[name] = buffer
        known = {(tuple(block.names), _layout(block.before)): block for block in self.blocks}
        saved = {name: copy for block in self.blocks for name, copy in zip(block.names, block.before, strict=True)}
        self.blocks = []
        for named in kinds.values():
            names, buffers = list(named), list(named.values())
            block = known.get((tuple(names), _layout(buffers)))
            if block is None:
                block = _FlatCopy(names, buffers, is_saved=names[0] not in self._unsaved)
                for name, buffer, copy in zip(names, buffers, block.before, strict=True):
                    earlier = saved.get(name, buffer)
                    copy.copy_(earlier if earlier.shape == buffer.shape else buffer)
            block.buffers = buffers
            self.blocks.append(block)

    def _copy_reassigned(self, now: list[Tensor | None]) -> list[Tensor | None]:
        """Give reassigned buffers memory of their own: after `self.last = x`, restoring would overwrite the batch."""
        copies: dict[int, Tensor] = {}
        for (holder, name), buffer, earlier in zip(self.places.values(), now, self._seen, strict=True):
            if buffer is not None and buffer is not earlier and not is_lazy(buffer) and is_writable(buffer):
                if id(buffer) not in copies:
                    copies[id(buffer)] = buffer.clone()
                holder[name] = copies[id(buffer)]
        return [holder.get(name) for holder, name in self.places.values()]


def _owners(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, tuple[nn.Module, str]]]:
    for prefix, root in modules.items():
        for path, module in root.named_modules(prefix=prefix):
            for name in own_buffers(module).keys():  # noqa: SIM118 (TorchScript's can't be iterated)
                yield f"{path}.{name}".lstrip("."), (module, name)


def _places(modules: Mapping[str, nn.Module]) -> dict[str, tuple[dict[str, Tensor | None] | _ScriptBuffers, str]]:
    """For each buffer's full name, what holds it and its name there."""
    return {
        key: (own_buffers(module) if isinstance(own_buffers(module), dict) else _ScriptBuffers(module), name)
        for key, (module, name) in _owners(modules)
    }


def _layout(tensors: list[Tensor]) -> tuple[object, ...]:
    return tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)
