"""Copies nested values into the dicts and lists of strict JSON, for records that people read.

A checkpoint has to give every value back as it was, so it has an encoding of its own, in `checkpoint/codec.py`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any


def as_json(value: Any, convert: Callable[[Any, str], Any], path: str = "") -> Any:
    """A copy of `value` in which keys are strings, tuples are lists, and a NaN or an infinity is spelt as text.

    Args:
        convert: Gets each value first, with its path for messages. It replaces or refuses those that JSON can't hold,
            and returns the others as they are.
        path: The name of `value` itself.
    """
    value = convert(value, path)
    if isinstance(value, Mapping):
        return {str(key): as_json(item, convert, f"{path}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, convert, f"{path}[{index}]") for index, item in enumerate(value)]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
