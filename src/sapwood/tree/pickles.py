"""Reading a `torch.save` file that names classes, without importing or calling any of them.

It takes two passes. In the first, every name stands for a class that only records what the pickle does with it. The
second makes tensors, arrays and plain values of those records, and marks the rest as unread.
"""

import contextlib
import itertools
import pickle
import pickletools
import re
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any, BinaryIO, Self

import numpy as np
import torch

from sapwood import _torch

_PLAIN_CLASSES = {
    *("collections.OrderedDict", "collections.defaultdict", "collections.deque"),
    *("argparse.Namespace", "types.SimpleNamespace"),
}
"""Classes whose items or fields are all that there is to them."""


class Unread:
    """A leaf in the place of an object that only its own code could build."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"<unread {self.name.rpartition('.')[2]}>"


def load(source: str | BinaryIO, mmap: bool) -> Any:
    """The tree in the file. An unknown object that holds items or tensors is a dict of them, with an `Unread` in it."""
    module = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=lambda file, **_: _Unpickler(file).load())
    recorded = torch.load(source, map_location="cpu", pickle_module=module, weights_only=False, mmap=mmap)
    tree = _Builder().build(recorded)
    _torch.validate_loaded_tensors()
    return tree


class _Record:
    """What a pickle did with one name: called it with `args`, and gave the result a state, entries or elements."""

    name = ""
    dtype = torch.uint8  # torch asks this of the class of an untyped storage
    args: tuple[Any, ...]
    state: Any
    entries: list[tuple[Any, Any]]
    elements: list[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        record = super().__new__(cls)
        record.args, record.state, record.entries, record.elements = args, None, [], []
        return record

    def __call__(self, *args: Any) -> Self:
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, **options: Any) -> None:
        start = file.tell()
        for count, (opcode, slot, _) in enumerate(pickletools.genops(file)):
            if opcode.name.endswith("PUT") and (slot or 0) > count:  # pickle would make room for all the slots below
                raise ValueError("it is damaged; copy or save it again")
        file.seek(start)
        super().__init__(file, encoding="latin1")

    def find_class(self, module: str, name: str) -> type[_Record]:
        return type("Record", (_Record,), {"name": f"{module.replace('__builtin__', 'builtins')}.{name}"})


class _Builder:
    def __init__(self) -> None:
        self.done: dict[int, tuple[Any, Any, bool]] = {}  # the original, what it became, and whether it holds tensors
        self.tensors_met = 0

    def build(self, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, _Record):
            constant = vars(torch).get(value.name.removeprefix("torch.")) if value.name.startswith("torch.") else None
            return constant if isinstance(constant, torch.dtype | torch.qscheme) else Unread(value.name)
        if not isinstance(value, _Record | dict | list | tuple | set | frozenset):
            return value
        if id(value) not in self.done:
            self.done[id(value)] = value, "<a container around this>", False
            before = self.tensors_met
            built = self.of_record(value) if isinstance(value, _Record) else self.of_container(value)
            self.done[id(value)] = value, built, self.tensors_met > before or isinstance(built, torch.Tensor)
        _, built, holds_tensors = self.done[id(value)]
        self.tensors_met += holds_tensors
        return built

    def of_container(self, value: Any) -> Any:
        if isinstance(value, dict):
            return self.of_entries(value.items())
        return (tuple if isinstance(value, tuple) else list)(map(self.build, value))

    def of_entries(self, entries: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        built = {}
        for index, (stored_key, value) in enumerate(entries):
            key = self.build(stored_key)
            parts = key if isinstance(key, tuple) else [key]
            is_plain = all(isinstance(part, str | bytes | int | float | np.generic | None) for part in parts)
            built[key if is_plain else f"<key {index}>"] = self.build(value)
        return built

    def of_record(self, record: _Record) -> Any:
        before = self.tensors_met
        if record.name == _torch.SUBCLASS_BUILDER:  # its values, without its class
            return self.build(record.args[0](*record.args[2]))
        args, state = self.build(record.args), self.build(record.state)
        if maker := _MAKERS.get(re.sub(r"^(numpy)\._?core\.\w+|^(pathlib)\._local", r"\1\2", record.name)):
            with contextlib.suppress(TypeError, ValueError):  # such as an array of objects
                return maker(*args) if state is None else maker(*args, state=state)
        fields = _named_fields(state)
        items = self.of_entries(record.entries) or dict(enumerate(self.build(record.elements)))
        if record.name in _PLAIN_CLASSES:
            return list(items.values()) if record.elements else items or fields
        is_generic = record.name.endswith(("._reconstruct", "._reconstructor"))  # it is given the class
        unread = args[0] if is_generic else Unread(record.name)
        if not items and self.tensors_met == before:
            return unread
        return {"(class)": unread} | (_torch.stored_members(fields) or dict(enumerate(args)) | fields | items)


def _named_fields(state: Any) -> dict[Any, Any]:
    """An object's attributes. A class with slots stores a pair of dicts, and one with `__getstate__` anything."""
    parts = state if isinstance(state, tuple) else [state]
    if all(isinstance(part, dict | None) for part in parts):
        return dict(itertools.chain.from_iterable(part.items() for part in parts if part))
    return {"state": state}


def _dtype(code: str, *flags: Any, state: Any) -> np.dtype[Any]:
    if not re.fullmatch(r"[<>|=][biufcSU]\d+", spelling := f"{state[1]}{code}"):
        raise TypeError("no type of numbers or text")
    return np.dtype(spelling)


def _array(data: Any, dtype: Any, shape: Any = (), order: Any = "C") -> Any:
    if not isinstance(dtype, np.dtype):
        raise TypeError("an unread type")
    data = data.encode("latin1") if isinstance(data, str) else data  # as Python 2 stored bytes
    return np.frombuffer(data, dtype).reshape(shape, order=order).astype(dtype.newbyteorder("="))


_MAKERS: dict[str, Callable[..., Any]] = {
    **_torch.TENSOR_BUILDERS,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "numpy.dtype": _dtype,
    "numpy.scalar": lambda dtype, data: _array(data, dtype)[()],
    "numpy._reconstruct": lambda *_, state: _array(state[4], state[2], state[1], "F" if state[3] else "C"),
    "numpy._frombuffer": _array,
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin1"),  # how pickle's protocol 2 stores bytes
    "builtins.bytes": lambda: b"",
    "builtins.complex": complex,
    "builtins.set": list,
    "builtins.frozenset": list,
    "collections.Counter": dict,
    **dict.fromkeys(["pathlib.Path", "pathlib.PosixPath", "pathlib.PurePosixPath"], PurePosixPath),
    **dict.fromkeys(["pathlib.WindowsPath", "pathlib.PureWindowsPath"], PureWindowsPath),
}
"""What makes a value of a record. Each is given data alone: nothing that it could call."""
