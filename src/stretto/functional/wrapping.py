"""Selects the modules that a user names, and wraps their `forward`.

A wrapped module keeps its class, its attributes, its hooks and its names in the state dict.
"""

from collections.abc import Callable, Collection, Iterable
from enum import IntEnum, auto
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from torch import nn

from stretto import ConfigError
from stretto.errors import warn
from stretto.torch_private.modules import plain_name

Selection = type[nn.Module] | str | Collection[type[nn.Module] | str]


def checked(selection: Selection | None) -> Selection | None:
    """Return `selection`, or raise a `ConfigError` if it is malformed."""
    if selection is not None:
        _selectors(selection)
    return selection


def _selectors(selection: Selection) -> list[type[nn.Module] | str]:
    given = list(selection) if isinstance(selection, list | tuple | set | frozenset) else [selection]
    valid = [
        item for item in given if isinstance(item, str) or (isinstance(item, type) and issubclass(item, nn.Module))
    ]
    if not valid or len(valid) < len(given):
        found = f"a {type(selection).__name__} instance" if isinstance(selection, nn.Module) else repr(selection)
        raise ConfigError(
            f'Name modules by a class, a class\'s name, a pattern such as "layer3.*", or a list of those, not {found}.'
        )
    return valid


def select(model: nn.Module, selection: Selection | None) -> list[nn.Module]:
    """The outermost modules that `selection` names, in the model's order. None names the model itself."""
    if selection is None:
        return [model]
    names = _names(model)
    named: set[nn.Module] = set()
    for selector in _selectors(selection):
        if not (found := [module for module, name in names.items() if _matches(selector, module, name)]):
            examples = ", ".join(f"{name} ({type(module).__name__})" for module, name in list(names.items())[1:7])
            raise ConfigError(
                f"{getattr(selector, '__name__', selector)!r} matches no module of the model. Use a class, or a "
                f"pattern over the names in model.named_modules(), which begin: {examples}."
            )
        named.update(found)
    inner = {member for module in named for member in module.modules() if member is not module}
    return [module for module in names if module in named and module not in inner]


def inside(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """`modules` and all their submodules, with no repeats."""
    return list(dict.fromkeys(member for module in modules for member in module.modules()))


def report(model: nn.Module, changed: Collection[nn.Module], if_none: str) -> list[str]:
    """The names of the `changed` modules. If there are none, it warns the caller of the public function."""
    if not changed:
        warn(if_none, stacklevel=3)
    changed = set(changed)
    return [name for module, name in _names(model).items() if module in changed]


def _names(model: nn.Module) -> dict[nn.Module, str]:
    return {module: plain_name(name) for name, module in model.named_modules()}


def _matches(selector: type[nn.Module] | str, module: nn.Module, name: str) -> bool:
    if isinstance(selector, type):
        return isinstance(module, selector)
    return bool(name and fnmatchcase(name, selector)) or any(kind.__name__ == selector for kind in type(module).__mro__)


class Level(IntEnum):
    """The order of the wrappers on one module, innermost first, whatever the order in which they were added."""

    SEGMENTS = auto()
    VIEWS = auto()
    LAYER = auto()
    DEFER = auto()
    GATE = auto()
    DROP = auto()
    CHECKPOINT = auto()
    MODEL = auto()


class Wrapper:
    """Stands in for one module's `forward`. Not a closure, so that a copy of the model gets its own."""

    level: ClassVar[Level]
    changes_predictions: ClassVar[bool] = False
    """Whether the module computes something else in eval mode too, so that its weights alone are not the model."""
    treats_tokens_alone: ClassVar[bool] = False
    """Whether it computes what the module does however the rows are laid out, so that speed-ups can stay on."""
    module: Any
    inner: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lets `inspect.signature` see the original arguments, from which Hugging Face decides what to pass."""
        return self.inner


def wrap(module: nn.Module, wrapper: Wrapper) -> None:
    """Put `wrapper` around `module.forward`, in place of any earlier one of its level."""
    forward, wrappers = module.forward, {}
    while isinstance(forward, Wrapper):
        wrappers[forward.level], forward = forward, forward.inner
    wrappers[wrapper.level] = wrapper
    for level in sorted(wrappers):
        wrappers[level].module, wrappers[level].inner = module, forward
        forward = wrappers[level]
    module.forward = forward


def runs(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether the module's forward pass, under any wrappers, is the one that `kind` defines."""
    forward = getattr(module, "forward", None)
    while isinstance(forward, Wrapper):
        forward = forward.inner
    return isinstance(module, kind) and getattr(forward, "__func__", None) is kind.forward
