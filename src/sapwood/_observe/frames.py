"""Reading a running frame's variables without keeping them alive."""

import inspect
import sys
from types import FrameType
from typing import Any


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A copy of `frame.f_locals`.

    Before Python 3.13 a function's frame keeps the dict that it gives, so a `del model` there would free nothing. It
    is emptied again here, unless the function has it too, from `locals()`.
    """
    snapshot = frame.f_locals
    variables = dict(snapshot)
    is_functions_dict = type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_functions_dict and sys.getrefcount(snapshot) <= 3:  # the frame's, ours, and the argument of this call
        snapshot.clear()
    return variables
