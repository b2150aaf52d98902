"""Stored forms of the leaves that `torch.load(weights_only=True)` does not read as they are."""

import datetime
import decimal
import enum
import fractions
import pathlib
import random
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import EllipsisType
from typing import Any

import numpy as np
import torch

from sapwood._state.classes import class_name, imported_class


@dataclass(frozen=True)
class Form:
    """`pack` takes a value of `types` to simpler ones, which are encoded in turn; `unpack` takes them back."""

    types: type | tuple[type, ...]
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]


def _pack_array(array: np.ndarray[Any, Any]) -> Any:
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("its mask would be lost")
    array = np.asarray(array)
    if array.dtype.kind in "OT":
        return {"dtype": array.dtype.kind, "shape": array.shape, "items": array.ravel().tolist()}
    if array.dtype.hasobject:
        raise TypeError("its fields hold Python objects")
    own = np.array(array, order="C")
    try:
        return torch.from_numpy(own)
    except (TypeError, ValueError):  # text, dates, records, the other byte order
        raw = torch.from_numpy(np.frombuffer(own.tobytes(), np.uint8).copy())
        return {"dtype": np.lib.format.dtype_to_descr(own.dtype), "shape": own.shape, "bytes": raw}


def _unpack_array(stored: Any) -> Any:
    if isinstance(stored, torch.Tensor):
        return stored.numpy()
    if "bytes" in stored:
        dtype = np.lib.format.descr_to_dtype(stored["dtype"])
        return np.frombuffer(stored["bytes"].numpy(), dtype).reshape(stored["shape"])  # NumPy refuses object dtypes
    array = np.empty(len(stored["items"]), stored["dtype"])
    for index, item in enumerate(stored["items"]):
        array[index] = item
    return array.reshape(stored["shape"])


def _pack_scalar(scalar: np.generic) -> Any:
    if scalar.dtype.kind in "biufcU" and not isinstance(scalar.item(), np.generic):
        return scalar.dtype.char, scalar.item()
    return None, np.asarray(scalar)


def _unpack_scalar(stored: Any) -> Any:
    code, value = stored
    return value[()] if code is None else np.dtype(code).type(value)


def _unpack_enum(stored: Any) -> Any:
    name, member, value = stored
    cls = imported_class(name)
    if cls is None or not issubclass(cls, enum.Enum):
        return value
    if member in cls.__members__:
        return cls.__members__[member]
    return cls(value) if issubclass(cls, enum.Flag) else value


def _pack_enum(member: enum.Enum) -> Any:
    value = member.value if isinstance(member.value, int | float | str | None) else member.name
    return class_name(type(member)), member.name, value


def generator_state(generator: Any) -> Any:
    """The state of a random generator of Python, NumPy or torch."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False) if isinstance(generator, np.random.RandomState) else generator.get_state()


def with_state(generator: Any, state: Any) -> Any:
    """`generator`, set to what `generator_state` gave."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
    return generator


def _unpack_torch_generator(stored: Any) -> Any:
    device, state = stored
    try:
        return torch.Generator(device).set_state(state)
    except RuntimeError:  # no such device here
        return torch.Generator()


def _with_bits(cls: type, state: dict[str, Any]) -> Any:
    """One of NumPy's two kinds of generator, around the bit generator that `state` names."""
    name = state["bit_generator"]
    if name not in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"):
        raise TypeError(f"{name} is not one of NumPy's own bit generators")
    return with_state(cls(getattr(np.random, name)(0)), state)


def _unpack_memory_format(name: str) -> Any:
    formats = torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d
    return next(found for found in formats if str(found) == name)


FORMS = {
    # Order matters: an IntEnum is an int, a float64 is a float, and a datetime is a date.
    "enum": Form(enum.Enum, _pack_enum, _unpack_enum),
    "numpy scalar": Form(np.generic, _pack_scalar, _unpack_scalar),
    "numpy array": Form(np.ndarray, _pack_array, _unpack_array),
    "numpy dtype": Form(np.dtype, np.lib.format.dtype_to_descr, np.lib.format.descr_to_dtype),
    "numpy generator": Form(np.random.Generator, generator_state, partial(_with_bits, np.random.Generator)),
    "numpy random state": Form(np.random.RandomState, generator_state, partial(_with_bits, np.random.RandomState)),
    "python generator": Form(random.Random, generator_state, lambda state: with_state(random.Random(), state)),
    "torch generator": Form(torch.Generator, lambda g: (str(g.device), g.get_state()), _unpack_torch_generator),
    "memory format": Form(torch.memory_format, str, _unpack_memory_format),
    "path": Form(pathlib.Path, str, pathlib.Path),
    "windows path": Form(pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    "posix path": Form(pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    "set": Form(set, list, set),
    "frozenset": Form(frozenset, list, frozenset),
    "bytes": Form(bytes, bytes.hex, bytes.fromhex),
    "bytearray": Form(bytearray, bytearray.hex, bytearray.fromhex),
    "range": Form(range, lambda r: (r.start, r.stop, r.step), lambda parts: range(*parts)),
    "slice": Form(slice, lambda s: (s.start, s.stop, s.step), lambda parts: slice(*parts)),
    "ellipsis": Form(EllipsisType, lambda _: None, lambda _: ...),
    "datetime": Form(datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": Form(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": Form(datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": Form(
        datetime.timedelta, lambda t: (t.days, t.seconds, t.microseconds), lambda parts: datetime.timedelta(*parts)
    ),
    "decimal": Form(decimal.Decimal, str, decimal.Decimal),
    "fraction": Form(fractions.Fraction, lambda f: f.as_integer_ratio(), lambda parts: fractions.Fraction(*parts)),
    "uuid": Form(uuid.UUID, str, uuid.UUID),
    # Subclasses, as YAML readers make them, and integers too long for torch's reader.
    "int": Form(int, hex, lambda digits: int(digits, 16)),
    "float": Form(float, float.__float__, float),
    "str": Form(str, str.__str__, str),
}
