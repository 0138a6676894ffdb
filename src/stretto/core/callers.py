"""Tells the user's code from Python's, torch's and Stretto's, so that a message can name the user's line."""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import TypeVar

import torch

T = TypeVar("T")

_STANDARD = sysconfig.get_path("stdlib")
_OWN = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"


def is_users(file: str) -> bool:
    """Whether code is neither Python's, torch's nor Stretto's. A model's library counts as the user's."""
    is_standard = file.startswith("<frozen") or (file.startswith(_STANDARD) and "-packages" not in file)
    return not is_standard and not file.startswith(_OWN)


def names_in(code: CodeType) -> Iterator[str]:
    """The names of the globals and the attributes that the code may use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # As given to getattr.
            yield constant


def call_users(work: Callable[[], T]) -> T:
    """The search for a line ends here. Above it is only the script's call of `fit`."""
    return work()


def line_of(frame: FrameType | None) -> str:
    """Words that name the innermost line of the user's. Empty if there is none."""
    while frame is not None and frame.f_code is not call_users.__code__:
        if is_users(frame.f_code.co_filename):
            return f", at {frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def users_line() -> str:
    return line_of(sys._getframe(1))
