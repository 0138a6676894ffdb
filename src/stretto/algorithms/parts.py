"""For algorithms that take `module=`, to act on one part of the model."""

from torch import nn

from stretto import Algorithm, ConfigError, ConflictError, State
from stretto.core.modules import submodule


def restrict(algorithm: Algorithm, module: str | None) -> str | None:
    """Check `module`, and name the algorithm after it, so that a run can have one for each part."""
    if module is None:
        return None
    if not isinstance(module, str) or not module:
        given = f"a {type(module).__name__}" if isinstance(module, nn.Module) else repr(module)
        raise ConfigError(f"{algorithm.name}'s module is a submodule's name, such as \"critic\", not {given}.")
    algorithm.name = f"{algorithm.name}[{module}]"
    return module


def check_part(algorithm: Algorithm, kind: type, state: State) -> None:
    """Refuse a `module` that has no parameters, or shares some with that of another algorithm of this `kind`."""
    module = getattr(algorithm, "module", None)
    if module is None:
        return
    own = set(submodule(state.model, module).parameters())
    if not own:
        raise ConfigError(f"{module} has no parameters, so {algorithm.name} would do nothing. Name another module.")
    for other in state.algorithms:
        if other is not algorithm and isinstance(other, kind):
            theirs = submodule(state.model, getattr(other, "module", None))
            if shared := next((name for name, weight in theirs.named_parameters() if weight in own), None):
                raise ConflictError(
                    f"{algorithm.name} and {other.name} both act on the parameter {shared}.\n"
                    "Give them modules that share none."
                )
