"""Finding the modules that a user names."""

import warnings
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from torch import nn

from stretto import ConfigError
from stretto.torch_private.modules import plain_name

Selection = type[nn.Module] | str | Collection[type[nn.Module] | str]


def checked(selection: Selection | None) -> Selection | None:
    """`selection` itself, unless it is malformed."""
    if selection is not None:
        _selectors(selection)
    return selection


def _selectors(selection: Selection) -> list[type[nn.Module] | str]:
    given = list(selection) if isinstance(selection, list | tuple | set | frozenset) else [selection]
    valid = [e for e in given if isinstance(e, str) or (isinstance(e, type) and issubclass(e, nn.Module))]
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
    inner = {each for module in named for each in module.modules() if each is not module}
    return [module for module in names if module in named and module not in inner]


def inside(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """`modules` and all that they hold, each once."""
    return list(dict.fromkeys(each for module in modules for each in module.modules()))


def report(model: nn.Module, changed: Collection[nn.Module], if_none: str) -> list[str]:
    """The names of the `changed` modules. If there are none, it warns the caller of the public function."""
    if not changed:
        warnings.warn(if_none, stacklevel=3)
    changed = set(changed)
    return [name for module, name in _names(model).items() if module in changed]


def _names(model: nn.Module) -> dict[nn.Module, str]:
    return {module: plain_name(name) for name, module in model.named_modules()}


def _matches(selector: type[nn.Module] | str, module: nn.Module, name: str) -> bool:
    if isinstance(selector, type):
        return isinstance(module, selector)
    return bool(name and fnmatchcase(name, selector)) or any(kind.__name__ == selector for kind in type(module).__mro__)
