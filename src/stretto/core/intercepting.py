"""Stands in for a method of some objects for a while, such as the `forward` of modules."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


class Intercepted:
    """Not a closure, so that a module can be copied or pickled while it holds one."""

    def __init__(self, function: Callable[..., Any], inner: Callable[..., Any]) -> None:
        self.function, self.inner = function, inner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.inner, *args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lets `inspect.signature` see the original arguments."""
        return self.inner


def intercepting(method: str, functions: Iterable[tuple[Any, Callable[..., Any]]]) -> AbstractContextManager[None]:
    """Inside it, calling that method of an owner calls the owner's function, with the method as its first argument."""
    return replacing(method, ((owner, Intercepted(function, getattr(owner, method))) for owner, function in functions))


@contextmanager
def replacing(method: str, functions: Iterable[tuple[Any, Callable[..., Any]]]) -> Iterator[None]:
    """Inside it, each owner has its function in place of that method."""
    earlier = []
    try:
        for owner, function in functions:
            earlier.append((vars(owner), vars(owner).get(method)))
            vars(owner)[method] = function
        yield
    finally:
        for attributes, own in reversed(earlier):
            if own is None:
                del attributes[method]
            else:
                attributes[method] = own
