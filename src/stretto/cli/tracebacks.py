"""Tells a mistake in the input, which gets a message, from a fault in the user's code, which keeps its traceback."""

import sys
import traceback

_LIBRARIES = frozenset({"stretto", "torch", "typer", "click", *sys.stdlib_module_names})


def arose_in_users_code(error: BaseException) -> bool:
    """Whether any frame between the handler and the error belongs to neither Stretto, torch nor Python."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.partition(".")[0] not in _LIBRARIES for module in modules)
