"""Seconds and presentation timestamps (pts), and the layout of frames."""

import functools
import math
import numbers
import sys
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal, TypeVar, overload

import numpy as np
import torch
from numpy.typing import NDArray

Array = TypeVar("Array", torch.Tensor, NDArray[Any])
Number = float | Fraction | Decimal
RoundMode = Literal["floor", "ceil"]

# What counts as float error: that of a few float64 operations, and that left in the difference of two times
# in the first hour.
_RELATIVE_ERROR = 4 * sys.float_info.epsilon
_ERROR_SECONDS = 5e-13


@overload
def secs_to_pts(
    seconds: Array, time_base: Number, start_pts: int | None = 0, round_mode: RoundMode = "floor"
) -> Array: ...
@overload
def secs_to_pts(
    seconds: Number | timedelta, time_base: Number, start_pts: int | None = 0, round_mode: RoundMode = "floor"
) -> int: ...
def secs_to_pts(seconds: Any, time_base: Number, start_pts: int | None = 0, round_mode: RoundMode = "floor") -> Any:
    """The timestamp that lies `seconds` after `start_pts`, in ticks of `time_base` seconds.

    A time within float error of a tick is that tick; any other is rounded by `round_mode`. An infinity stays
    one, so an array or tensor comes back as int64 unless it holds one, and then as float64.

    >>> secs_to_pts(1.001, 1 / 30000)
    30030
    >>> secs_to_pts(torch.tensor([0.5, 0.51]), Fraction(1, 30), start_pts=100, round_mode="ceil")
    tensor([115, 116])
    """
    if round_mode not in ("floor", "ceil"):
        raise ValueError(f"round_mode must be 'floor' or 'ceil', found {round_mode!r}")
    tick, start = _tick(time_base), _start(start_pts)
    if isinstance(seconds, timedelta):
        seconds = Fraction(seconds // timedelta(microseconds=1), 10**6)
    if _is_array(seconds):
        return _like(seconds, _array_to_pts(seconds, tick, start, round_mode))
    if not _is_finite(seconds, "seconds"):
        return float(seconds)
    ticks = _exact(seconds) / tick
    if isinstance(seconds, float | np.floating) and abs(ticks - round(ticks)) <= _error(seconds, float(ticks), tick):
        return start + round(ticks)
    return start + (math.floor(ticks) if round_mode == "floor" else math.ceil(ticks))


@overload
def pts_to_secs(pts: Array, time_base: Number, start_pts: int | None = 0) -> Array: ...
@overload
def pts_to_secs(pts: float, time_base: Number, start_pts: int | None = 0) -> float: ...
def pts_to_secs(pts: Any, time_base: Number, start_pts: int | None = 0) -> Any:
    """The seconds from `start_pts` to `pts`: a float, or float64 for an array or tensor.

    >>> pts_to_secs(30030, Fraction(1, 30000))
    1.001
    """
    tick, start = _tick(time_base), _start(start_pts)
    if _is_array(pts):
        ticks = _numbers(pts, "pts") - start
        return _like(pts, ticks * float(tick.numerator) / float(tick.denominator))
    return float((_exact(pts) - start) * tick) if _is_finite(pts, "pts") else float(pts)


def thwc_to_cthw(frames: Array) -> Array:
    """A view of `(..., time, height, width, channels)` frames as `(..., channels, time, height, width)`.

    >>> thwc_to_cthw(torch.zeros(2, 8, 32, 48, 3)).shape
    torch.Size([2, 3, 8, 32, 48])
    """
    if frames.ndim < 4:
        raise ValueError(
            f"expected at least 4 dimensions (..., time, height, width, channels), found shape {tuple(frames.shape)}; "
            "for a single frame, pass frame[None]"
        )
    return frames.movedim(-1, -4) if isinstance(frames, torch.Tensor) else np.moveaxis(frames, -1, -4)


def _array_to_pts(seconds: Any, tick: Fraction, start: int, round_mode: RoundMode) -> NDArray[Any]:
    ticks = _numbers(seconds, "seconds").astype(np.float64) * float(tick.denominator) / float(tick.numerator)
    finite, nearest = np.isfinite(ticks), np.rint(ticks)
    with np.errstate(invalid="ignore"):  # inf - inf
        on_tick = abs(ticks - nearest) <= _error(seconds, ticks, tick)
    ticks = np.where(on_tick, nearest, np.floor(ticks) if round_mode == "floor" else np.ceil(ticks))
    if (abs(ticks[finite]) + abs(start) >= 2.0**63).any():
        raise ValueError("a time is too large for a 64-bit timestamp; use inf for a clip with no end")
    return (ticks.astype(np.int64) if finite.all() else ticks) + start


def _error(seconds: Any, ticks: Any, tick: Fraction) -> Any:
    """How many ticks `seconds` may be off through float error alone."""
    return abs(ticks) * max(_RELATIVE_ERROR, _epsilon(seconds)) + _ERROR_SECONDS / float(tick)


def _epsilon(value: Any) -> float:
    if isinstance(value, torch.Tensor):
        return torch.finfo(value.dtype).eps if value.is_floating_point() else 0.0
    dtype = np.asarray(value).dtype
    return float(np.finfo(dtype).eps) if dtype.kind == "f" else 0.0


def _tick(time_base: Any) -> Fraction:
    if not _is_finite(time_base, "time_base") or time_base <= 0:
        raise ValueError(f"time_base must be a positive number of seconds, such as 1 / 30000, found {time_base}")
    return _meant_fraction(time_base) if isinstance(time_base, float | np.floating) else _exact(time_base)


@functools.lru_cache(maxsize=64, typed=True)
def _meant_fraction(time_base: float) -> Fraction:
    """The simple fraction that a float stands for: containers store a time base as two 32-bit integers."""
    exact = _exact(time_base)
    simple = (exact.limit_denominator(10**digits) for digits in range(11))
    return next((s for s in simple if abs(s - exact) <= exact * _epsilon(time_base)), exact)


def _start(start_pts: int | None) -> int:
    if start_pts is not None and start_pts % 1:
        raise ValueError(f"start_pts must be a whole number of ticks or None, found {start_pts}")
    return int(start_pts or 0)


def _is_finite(number: Any, name: str) -> bool:
    if not isinstance(number, numbers.Real | Decimal):
        raise TypeError(f"{name} must be a number, found {type(number).__name__}")
    if math.isnan(number):
        raise ValueError(f"{name} must be a number, found NaN")
    return math.isfinite(number)


def _exact(number: Any) -> Fraction:
    return Fraction(number.item() if isinstance(number, np.generic) else number)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | list | tuple | range)


def _numbers(array: Any, name: str) -> NDArray[Any]:
    """`array` in NumPy, as int64 or float64."""
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu()
        array = (array.double() if array.is_floating_point() else array).numpy()
    array = np.asarray(array)
    wide: NDArray[Any] = array.astype(np.int64 if array.dtype.kind in "iu" else np.float64)
    if np.isnan(wide).any():
        raise ValueError(f"{name} must hold numbers, found NaN or None at {np.argwhere(np.isnan(wide))[0].tolist()}")
    return wide


def _like(original: Any, result: NDArray[Any]) -> Any:
    result = np.asarray(result)
    return torch.as_tensor(result, device=original.device) if isinstance(original, torch.Tensor) else result
