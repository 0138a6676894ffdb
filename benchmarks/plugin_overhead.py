"""What ten idle plug-ins add to the step of step_time.py's MLP, and what a view costs beside the State."""

import argparse
import tempfile
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import contenders
import torch
from side_by_side import hardware, print_ratios, race, spread
from workloads import Workload, mlp, mlp_ready

from stretto import Access, Algorithm, Callback, Event, State, Trainer

IN_STEP = (Event.BATCH_START, Event.AFTER_DATALOADER, Event.AFTER_LOSS, Event.BEFORE_STEP, Event.AFTER_STEP)


class IdleAlgorithm(Algorithm):
    def __init__(self, event: Event) -> None:
        self.name, self.access = f"Idle at {event.name}", {event: Access(reads={"parameters"})}

    def apply(self, event: Event, state: State, logger: Any) -> None:
        pass


class IdleCallback(Callback):
    def __init__(self, event: Event) -> None:
        setattr(self, event.value, lambda state, logger: None)


class KeepView(Algorithm):
    access = {Event.INIT: Access(reads={"parameters"})}

    def apply(self, event: Event, state: State, logger: Any) -> None:
        self.view = state


def with_plugins(work: Workload, device: str, folder: str, watched: Sequence[Event]) -> Callable[[], object]:
    algorithms, callbacks = list(map(IdleAlgorithm, IN_STEP if watched else ())), map(IdleCallback, watched)
    # The default audit checks each handler's first three calls, which a run this short would not amortise.
    return contenders.stretto(work, device, folder, algorithms, callbacks=callbacks, audit="off")[1]


def print_attribute_costs() -> None:
    checkpointer = KeepView()
    trainer = Trainer(model=mlp(), loss=torch.nn.functional.cross_entropy, algorithms=checkpointer, device="cpu")
    print(f"\n{'Reading state.model':<34}{'ns':>10}")
    for name, state in (("on the State", trainer.state), ("on a view", checkpointer.view)):
        seconds = min(timeit.repeat("state.model", globals={"state": state}, number=100_000, repeat=20))
        print(f"{name:<34}{seconds * 1e4:>10.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(hardware(options.device))
    work = mlp_ready()
    with tempfile.TemporaryDirectory() as folder:
        setting = (work, options.device, folder)
        field = {
            "no plug-ins": partial(with_plugins, *setting, []),
            "ten, callbacks at batch_end": partial(with_plugins, *setting, [Event.BATCH_END] * 5),
            "ten, callbacks at five events": partial(with_plugins, *setting, IN_STEP),
        }
        seconds = race(field, options.rounds)
    print_ratios("Five idle algorithms and five idle callbacks", seconds, work.steps)
    print("\nAdded, in us a step (quartiles). The target is at most 30.")
    bare = seconds.pop("no plug-ins")
    for name, times in seconds.items():
        added = [(own - base) / work.steps * 1e6 for own, base in zip(times, bare, strict=True)]
        print(f"{name:<34}{spread(added, 0)}")
    print_attribute_costs()


if __name__ == "__main__":
    main()
