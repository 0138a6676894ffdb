"""Methods that run the model again within a step, to choose its samples, its inputs or its gradient."""

import torch
from torch import Tensor

from stretto import Access, Algorithm, ConflictError, Event, State, arguments
from stretto.functional import select_by_loss
from stretto.functional.extra_passes import adversarial_inputs, ascended_weights, checked_attack
from stretto.optim.gate import held_by
from stretto.state import Logger
from stretto.time import TimeLike, parse_span


class SelectiveBackprop(Algorithm):
    """Trains on only a part of each batch, chosen at random with a preference for samples that have a high loss.

    An extra forward pass, without gradients, finds each sample's loss.

    From Jiang et al., "Accelerating Deep Learning by Focusing on the Biggest Losers", 2019.

    Args:
        keep: The fraction of each batch to train on.
        start: When selection begins.
        until: When it ends.
    """

    access = {
        Event.FIT_START: Access(),
        Event.AFTER_DATALOADER: Access(
            reads={"parameters"},
            writes={"batch"},
            preserves={"inputs:floats", "inputs:images", "inputs:tokens", "targets:classes", "targets:indices"},
        ),
    }
    role = "select"

    def __init__(self, keep: float = 0.5, *, start: TimeLike = "0.5dur", until: TimeLike = "0.9dur") -> None:
        self.keep = arguments.portion(keep, "SelectiveBackprop's keep")
        self.start, self.until = parse_span(start, until, "SelectiveBackprop")

    def match(self, event: Event, state: State) -> bool:
        return event is Event.FIT_START or (state.clock.reached(self.start) and not state.clock.reached(self.until))

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.FIT_START:
            if state.settings["loss_over"] == "batch":
                raise ConflictError(
                    'SelectiveBackprop ranks samples by their losses, but under loss_over="batch" they have only one '
                    "together.\nRemove one of them."
                )
            state.clock.check(self.start, "SelectiveBackprop's start", continuous=False)
            state.clock.check(self.until, "SelectiveBackprop's until", continuous=False)
        else:
            losses = state.compute_sample_losses(state.batch)
            state.batch = select_by_loss(state.batch, losses, self.keep, generator=state.rng)


class AdversarialTraining(Algorithm):
    """Trains on adversarial examples: inputs that have been changed slightly in the direction that raises the loss.

    With `steps=1` this is FGSM, from Goodfellow, Shlens and Szegedy, "Explaining and Harnessing Adversarial Examples",
    2015. With more steps and `random_start` it is PGD, from Madry et al., "Towards Deep Learning Models Resistant to
    Adversarial Attacks", 2018.

    Args:
        epsilon: The largest change to any element of the inputs.
        steps: The number of gradient steps on the inputs. Each costs an extra forward and backward pass.
        step_size: How far each step moves an element. By default it is `epsilon * min(1, 2.5 / steps)`.
        random_start: Whether to start from a random point within `epsilon` of the inputs.
        input_range: The lowest and the highest valid input, such as `(0, 1)` for pixels.
    """

    # Each microbatch is attacked just before its own pass: after all augmentation, and in no more memory than it takes.
    access = {
        Event.BEFORE_FORWARD: Access(
            reads={"batch", "parameters"},
            writes={"inputs"},
            requires={"inputs:floats"},
            preserves={"inputs:floats", "inputs:images"},
        )
    }
    role = "smooth"

    def __init__(
        self,
        epsilon: float,
        *,
        steps: int = 1,
        step_size: float | None = None,
        random_start: bool = False,
        input_range: tuple[float, float] | None = None,
    ) -> None:
        checked = checked_attack("AdversarialTraining", epsilon, steps, step_size, input_range)
        self.epsilon, self.steps, self.step_size, self.input_range = checked
        self.random_start = arguments.flag(random_start, "AdversarialTraining's random_start")

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        # Unscaled, fp16 gradients would underflow to 0. This is the scale of the training pass, which the scaler tunes.
        scale = state.scaler.factor[0] / state.grad_accum
        devices = [] if state.device.type == "cpu" else [state.device]

        def loss(inputs: Tensor) -> Tensor:
            state.inputs = inputs
            # Dropout is rewound, so the attack meets the very network that is about to be trained.
            with torch.random.fork_rng(devices, device_type=state.device.type):
                return state.compute_loss(state.batch) * scale

        state.inputs = adversarial_inputs(
            loss,
            state.inputs,
            self.epsilon,
            steps=self.steps,
            step_size=self.step_size,
            input_range=self.input_range,
            generator=state.rng if self.random_start else None,
        )


class SAM(Algorithm):
    """Sharpness-aware minimization: updates the weights with the gradient from a nearby point where the loss is higher.

    That point is `w + rho * g / |g|`, where `g` is the whole global batch's gradient at the weights `w`. Each step
    costs a second forward and backward pass, with the same dropout masks. The logged loss and BatchNorm's running
    statistics come from the first pass.

    From Foret, Kleiner, Mobahi and Neyshabur, "Sharpness-Aware Minimization for Efficiently Improving Generalization",
    2021.

    Args:
        rho: The distance to the nearby point.
    """

    # The parameters are not written: they are back, to the bit, before anyone else can look.
    access = {Event.BEFORE_STEP: Access(reads={"batch", "parameters", "optimizer.state"}, writes={"gradients"})}
    role = "augment"

    def __init__(self, rho: float = 0.05) -> None:
        self.rho = arguments.positive(rho, "SAM's rho")

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        # The norm counts what the optimizers hold, which may be less than the model, or more.
        parameters = dict.fromkeys(held_by(*state.optimizers))
        with ascended_weights(parameters, self.rho, norm=state.gradient_norm):
            state.recompute_gradients()
