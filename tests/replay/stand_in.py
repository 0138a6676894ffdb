"""A CUDA graph's stand-in for the CPU. It notes operations with their very tensors and numbers, and runs them again
into the same memory with no Python of the step in between. So it goes stale exactly where a graph does."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from stretto.step.replay.graphs import Graphs

aten = torch.ops.aten


def frozen(tensor):
    """The same memory, whatever later becomes of the tensor's shape or its `.data`."""
    return torch.empty(0, dtype=tensor.dtype).set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def whole(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class StandIn(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts, self.steps, self.found, self.made, self.draws = counts, [], {}, {}, []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def record(self, work):
        self.draws.append(torch.get_rng_state())
        try:
            with self:
                result = work()
            self.last_draw = self._draw()
            return result
        finally:  # A capture runs nothing.
            for memory, before in self.found.values():
                memory.copy_(before)
            for memory in self.made.values():
                memory.fill_(255)
            torch.set_rng_state(self.draws[0])

    def replay(self):
        self.counts["replays"] += 1
        draws = [torch.get_rng_state()]
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, places, draw in self.steps:
                if draw is not None:  # A graph keeps offsets, so a pass that is recomputed draws the same again.
                    torch.set_rng_state(draws[draw])
                # Some kernels leave out a result when nothing will ask for gradients.
                with torch.set_grad_enabled(func is aten.mkldnn_rnn_layer.default):
                    results = func(*args, **kwargs)
                for place, result in zip(places, tree_leaves(results), strict=False):
                    if place is not None:
                        place.copy_(result)
                if draw is not None:
                    draws.append(torch.get_rng_state())
        torch.set_rng_state(draws[self.last_draw])

    def _draw(self):
        now = torch.get_rng_state()
        return next(index for index, state in enumerate(self.draws) if torch.equal(state, now))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "profiler" or kwargs.get("device") == torch.device("meta"):
            return func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags or func in (aten.nonzero.default, aten.masked_select.default):
            raise AssertionError(f"{func} has reached a capture")
        if func is aten.lift_fresh.default:
            self.counts["uploads"] += 1
            self.made[args[0].untyped_storage().data_ptr()] = whole(args[0])
            self.steps.append((Tensor.clone, (args[0].clone(),), {}, [frozen(args[0])], None))
            return func(*args)
        given = {
            each.untyped_storage().data_ptr(): each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)
        }
        for address, each in given.items():
            if address not in self.made and address not in self.found:
                self.found[address] = whole(each), whole(each).clone()
        draw = self._draw() if torch.Tag.nondeterministic_seeded in func.tags else None
        kept = tree_map_only(Tensor, frozen, (args, kwargs))
        results = func(*args, **kwargs)
        if draw is not None:
            self.draws.append(torch.get_rng_state())
        places = [
            frozen(each) if isinstance(each, Tensor) and each.untyped_storage().data_ptr() not in given else None
            for each in tree_leaves(results)
        ]
        self.made |= {each.untyped_storage().data_ptr(): whole(each) for each in places if each is not None}
        if torch.Tag.inplace_view not in func.tags:
            self.steps.append((func, *kept, places, draw))
        return results


class StandIns(Graphs):
    def __init__(self, device, counts):
        super().__init__(device)
        self.counts = counts

    def pool(self):
        return lambda: StandIn(self.counts)


def install(patch, counts):
    """Give the CPU graphs. Inside the step its tensors are then counted as a device's are, with or without replay."""
    from stretto.data import spec
    from stretto.step.replay import graphs
    from stretto.step.replay.replayer import Replayer
    from stretto.step.step import Step

    inside, numpy_view = [], spec.numpy_view

    def on_device(method):
        def called(*arguments):
            inside.append(True)
            try:
                return method(*arguments)
            finally:
                inside.pop()

        return called

    patch.setattr(graphs, "graphs_on", lambda device: StandIns(device, counts))
    patch.setattr(Step, "learn", on_device(Step.learn))
    patch.setattr(Replayer, "verify", on_device(Replayer.verify))
    patch.setattr(spec, "numpy_view", lambda tensor: None if inside else numpy_view(tensor))
