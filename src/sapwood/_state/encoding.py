"""Any tree to what `torch.load(weights_only=True)` reads without Sapwood, and back.

Plain things stay as they are. Anything else becomes a dict that names its form under `TAG`.
"""

import argparse
import functools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from sapwood._state import classes, storages
from sapwood._state.forms import FORMS
from sapwood.tree.containers import state_of
from sapwood.tree.nodes import open_node
from sapwood.tree.paths import Path, where

TAG = "__sapwood__"
MAX_DEPTH = 100
"""The most containers that may lie one inside another. Pickling recurses several times for each."""

Refused = Callable[[Path, Any], Any]

_PLAIN = {type(None), bool, float, complex, str, torch.dtype, torch.device, torch.layout, torch.qscheme, torch.Size}
_LONGEST_INT = 2000  # bits; torch's reader lacks the opcode for integers of more than 255 bytes


class UnstorableError(TypeError):
    """A tree holds something that no file could give back without running code."""


def encode(tree: Any, *, refused: Refused | None = None, copy: bool | storages.Staging = False) -> Any:
    """`tree` in its stored form. It shares tensors' memory with `tree`; with `copy` it has its own, on the CPU.

    What cannot be stored is a TypeError that names its path, or is replaced by `refused(path, value)`.

    >>> encode({"step": 3, "seen": {7}})
    {'step': 3, 'seen': {'__sapwood__': 'set', 'value': [7]}}
    >>> encode({"hook": print}, refused=lambda path, value: f"<{path[-1]}>")
    {'hook': '<hook>'}
    """
    encoder = _Encoder(refused, bool(copy))
    encoded = encoder.encode(tree, ())
    storages.settle(encoder.dense, storages.Staging() if copy is True else copy or None)
    return encoded


def decode(encoded: Any) -> Any:
    """The tree that was encoded. Imports nothing, and calls no code that `encoded` names.

    A container comes back in its own class if that is already imported. If not, it is a list, a namedtuple, or a
    dict whose items are attributes too.

    >>> decode(encode({"step": 3, "seen": {7}}))
    {'step': 3, 'seen': {7}}
    """
    return _Decoder().decode(encoded)


class _Encoder:
    def __init__(self, refused: Refused | None, copy: bool) -> None:
        self.refused = refused
        self.copy = copy
        self.dense: list[torch.Tensor] = []
        self.done: dict[int, tuple[Any, Any]] = {}  # holds each original too, so that its id is not used again
        self.open: set[int] = set()

    def encode(self, value: Any, path: Path) -> Any:
        if _is_plain(value):
            return value
        if id(value) in self.done:
            return self.done[id(value)][1]
        if id(value) in self.open:
            return self.refuse(value, path, "it contains itself")
        if len(self.open) > MAX_DEPTH:
            return self.refuse(value, path, f"it lies deeper than {MAX_DEPTH} levels")
        self.open.add(id(value))
        try:
            encoded = self.tensor(value, path) if isinstance(value, torch.Tensor) else self.other(value, path)
        finally:
            self.open.remove(id(value))
        self.done[id(value)] = value, encoded
        return encoded

    def refuse(self, value: Any, path: Path, reason: str) -> Any:
        if self.refused is None:
            raise UnstorableError(f"cannot store the {type(value).__name__} at {where(path)}: {reason}")
        return encode(self.refused(path, value), copy=self.copy)

    def each(self, keys: Iterable[Any], values: Iterable[Any], path: Path) -> list[Any]:
        return [self.encode(value, (*path, key)) for key, value in zip(keys, values, strict=True)]

    def other(self, value: Any, path: Path) -> Any:
        cls = type(value)
        if cls in (list, tuple):
            return cls(self.each(range(len(value)), value, path))
        if cls in (dict, OrderedDict, Counter) and TAG not in value and all(map(_is_plain_key, value)):
            encoded = cls(dict(zip(value, self.each(value, value.values(), path), strict=True)))
            if cls is OrderedDict:  # a state dict's `_metadata`
                vars(encoded).update(self.attributes(value, path))
            return encoded
        if isinstance(value, argparse.Namespace):
            return self.container(value, list(vars(value)), list(vars(value).values()), path)
        if node := open_node(value):
            return self.container(value, node.keys, node.children, path)
        for name, form in FORMS.items():
            if isinstance(value, form.types):
                try:
                    packed = form.pack(value)
                except (TypeError, NotImplementedError) as error:
                    return self.refuse(value, path, str(error) or "it has no state to read")
                return {TAG: name, "value": self.encode(packed, path)}
        advice = (
            "name it as an object of its own, or store its state_dict()"
            if hasattr(value, "state_dict")
            else "reading it back would run code; store tensors, numbers, text and containers of these instead"
        )
        return self.refuse(value, path, advice)

    def container(self, value: Any, keys: Any, children: Any, path: Path) -> dict[str, Any]:
        family = classes.family(type(value))
        if isinstance(value, dict):  # as it is, even if it is registered to show less
            base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
            keys, children = list(base.keys(value)), list(base.values(value))
        parts: dict[str, Any] = {
            TAG: "container",
            "class": classes.class_name(type(value)),
            "family": family,
            "keys": None if isinstance(keys, range) else self.each(keys, keys, path),
            "values": self.each(keys, children, path),
            "attributes": None if getattr(value, "__dict__", None) is value else self.attributes(value, path),
        }
        if isinstance(value, deque):
            parts["maxlen"] = value.maxlen
        if isinstance(value, defaultdict):
            factory = value.default_factory
            parts["factory"] = next((name for name, known in classes.FACTORIES.items() if known is factory), None)
            if factory is not None and parts["factory"] is None:
                self.refuse(factory, (*path, "default_factory"), "use a built-in type as the factory, or a plain dict")
        return parts

    def attributes(self, container: Any, path: Path) -> dict[str, Any]:
        """What a container holds besides, or around, its children. These are encoded already, and are not again."""
        found = {}
        for name, value in state_of(container).items():
            private = name.startswith("_")
            refused, self.refused = self.refused, None if private else self.refused
            try:
                found[name] = self.encode(value, (*path, name))
            except UnstorableError:
                if not private:
                    raise
                found[name] = None  # a cache or a handle, such as a tokenizer's own record of a batch
            finally:
                self.refused = refused
        return found

    def tensor(self, tensor: torch.Tensor, path: Path) -> Any:
        cls = type(tensor)
        if nn.parameter.is_lazy(tensor):
            return self.refuse(tensor, path, "it has no values yet; run the model once first")
        if tensor.layout == torch.jagged:
            jagged: Any = tensor
            ragged = next(dim for dim, size in enumerate(tensor.shape) if not isinstance(size, int))
            parts = jagged.values(), jagged.offsets(), jagged.lengths(), ragged
            return {TAG: "jagged tensor", "value": self.encode(parts, path)}
        if classes.keeps_own_values(cls):
            return self.refuse(tensor, path, "its values are kept by its class; store a plain tensor of them")
        alias = tensor.detach()
        alias = alias if type(alias) is torch.Tensor else alias.as_subclass(torch.Tensor)
        alias = alias.to_dense() if alias.is_mkldnn else alias
        dense = alias.layout == torch.strided and not (alias.is_nested or alias.is_quantized or alias.is_meta)
        if dense:
            alias = alias.resolve_conj().resolve_neg()
        elif self.copy and not alias.is_meta:
            alias = alias.to("cpu", copy=True)
        if alias.is_inference():  # such a tensor cannot be pointed at other memory
            with torch.inference_mode(False):
                alias = alias.clone()
        if isinstance(tensor, nn.Parameter):
            alias = nn.Parameter(alias, tensor.requires_grad)
        elif tensor.requires_grad:
            alias.requires_grad_()
        if dense:
            self.dense.append(alias)
        if cls is torch.Tensor or isinstance(tensor, nn.Parameter):
            return alias
        return {TAG: "tensor subclass", "value": (classes.class_name(cls), alias, self.attributes(tensor, path))}


class _Decoder:
    def __init__(self) -> None:
        self.done: dict[int, Any] = {}
        self.imported = functools.cache(classes.imported_class)

    def decode(self, value: Any) -> Any:
        if type(value) not in (list, tuple, dict, OrderedDict, Counter):
            return value
        if id(value) not in self.done:
            self.done[id(value)] = self.container(value)
        return self.done[id(value)]

    def container(self, value: Any) -> Any:
        cls = type(value)
        if not isinstance(value, Mapping):
            return cls([self.decode(item) for item in value])
        parts = {key: self.decode(item) for key, item in value.items()}
        form = parts.get(TAG)
        if form is None:
            decoded = cls(parts)
            if cls is OrderedDict:
                vars(decoded).update({name: self.decode(item) for name, item in vars(value).items()})
            return decoded
        if form == "container":
            return classes.rebuild(self.imported(parts["class"]), parts)
        if form == "jagged tensor":
            values, offsets, lengths, ragged = parts["value"]
            return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, ragged)
        if form == "tensor subclass":
            name, tensor, attributes = parts["value"]
            return classes.as_subclass(tensor, self.imported(name), attributes)
        if form not in FORMS:
            raise ValueError(f"a value is stored in the unknown form {form!r}; upgrade Sapwood")
        return FORMS[form].unpack(parts["value"])


def _is_plain(value: Any) -> bool:
    return type(value) in _PLAIN or (type(value) is int and value.bit_length() <= _LONGEST_INT)


def _is_plain_key(key: Any) -> bool:
    return _is_plain(key) or (type(key) is tuple and all(map(_is_plain_key, key)))
