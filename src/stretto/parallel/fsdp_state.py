"""What FSDP keeps about a unit, and has no public call for."""

from typing import Any


def parameter_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.11


def end_forward(unit: Any) -> None:
    """After an error in a forward pass, FSDP takes it to be still running, and won't shard a root again."""
    state = unit._get_fsdp_state()
    if (stage := state._training_state).name == "FORWARD":
        state._state_ctx.iter_forward_root = None
        for each in (state, *parameter_groups(unit)):
            each._training_state = type(stage).IDLE
