"""Reads the weights, gradients and settings of one step, and makes its record."""

import itertools
import numbers
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from sapwood import _random, _torch
from sapwood.diff.digest import Digest
from sapwood.diff.probe.digests import digest_of
from sapwood.diff.probe.journal import current_place
from sapwood.diff.probe.models import Models
from sapwood.diff.records import Buffer, Clipping, Group, Parameter, Role, Setting


class _Reading(NamedTuple):
    digest: Digest
    is_sketched: bool


class Weights:
    """The latest digest of each weight. What one step leaves is what the next begins with, so it is read only once."""

    def __init__(self) -> None:
        self._serials = WeakIdKeyDictionary()
        self._latest = WeakIdKeyDictionary()
        self._first_bits = WeakIdKeyDictionary()
        self._count = itertools.count()

    def serial(self, weight: Tensor) -> int:
        if weight not in self._serials:
            self._serials[weight] = next(self._count)
        return int(self._serials[weight])

    def latest(self, weight: Tensor, *, sketched: bool) -> Digest:
        reading: _Reading | None = self._latest.get(weight)
        if reading is None or (sketched and not reading.is_sketched):
            return self.read(weight, sketched=sketched)
        return reading.digest

    def read(self, weight: Tensor, *, sketched: bool) -> Digest:
        digest = read_share(weight, sketched=sketched)
        self._latest[weight] = _Reading(digest, sketched)
        return digest

    def forget(self) -> None:
        """Drop all digests, since the script has loaded other weights."""
        self._latest.clear()

    def read_buffer(self, buffer: Tensor, *, sketched: bool) -> Buffer:
        digest = read_share(buffer, sketched=sketched)
        return Buffer(digest, has_changed=digest.bits != self._first_bits.setdefault(buffer, digest.bits))


def read_share(tensor: Tensor, *, sketched: bool, scale: float = 1.0) -> Digest:
    """Digest this rank's share of a tensor. Of the ranks that hold the same shard, only the first counts it."""
    if _torch.is_sharded(tensor):
        sharded: Any = tensor
        coordinates = sharded.device_mesh.get_coordinate() or ()
        if any(at and placement.is_replicate() for at, placement in zip(coordinates, sharded.placements, strict=False)):
            return Digest()
    return digest_of(tensor, sketched=sketched, scale=scale)


class _Updated(NamedTuple):
    weight: Tensor
    before: Digest
    gradient: Digest
    group: int | None


@dataclass
class StepReadings:
    """What has been read of the present step. It holds its weights, since they are read again when it ends."""

    weights: Weights
    is_sketched: bool
    losses: list[float] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    clipping: Clipping | None = None
    buffers: dict[str, Buffer] = field(default_factory=dict)
    random: dict[str, int] = field(default_factory=dict)
    names: dict[int, tuple[str, Tensor]] = field(default_factory=dict)
    """The parameters of the step's models and optimizers, by id."""
    in_optimizer: set[int] = field(default_factory=set)
    updated: dict[int, _Updated] = field(default_factory=dict)

    def read_optimizer(self, optimizer: Optimizer) -> None:
        """Read the settings and the final gradients of an optimizer that is about to update its weights."""
        scale = 1 / float(getattr(optimizer, "grad_scale", None) or 1)  # a fused optimizer unscales by itself
        place = current_place()
        for group in optimizer.param_groups:
            self.in_optimizer.update(map(id, group["params"]))
            for weight in group["params"]:
                if weight.grad is not None:
                    self.read_gradient(weight, weight.grad, len(self.groups), scale)
            count = _updates_before(optimizer, group["params"])
            self.groups.append(Group(type(optimizer).__name__, _settings(group), place, count))

    def read_gradient(self, weight: Tensor, gradient: Tensor, group: int | None = None, scale: float = 1.0) -> None:
        before = self.weights.latest(weight, sketched=self.is_sketched)
        digest = read_share(gradient, sketched=self.is_sketched, scale=scale)
        self.updated[id(weight)] = _Updated(weight, before, digest, group)

    def read_models(self, models: Models, parameters: list[Tensor]) -> None:
        """Name the parameters of the models that hold `parameters`, and read the state that goes with them."""
        unnamed = [parameter for parameter in parameters if id(parameter) not in self.names]
        for named in models.holding(unnamed):
            for name, parameter in models.named_parameters(named):
                self.names.setdefault(id(parameter), (name, parameter))
            for name, buffer in models.named_buffers(named):
                self.buffers[name] = self.weights.read_buffer(buffer, sketched=self.is_sketched)
        for parameter in unnamed:
            name = f"parameter {self.weights.serial(parameter)}"
            self.names.setdefault(id(parameter), (name, parameter))
        if not self.random:
            self.random = _random_state()

    def has_moved(self) -> bool:
        """Tell whether any weight that has a gradient has changed since that was read."""
        return any(read_share(each.weight, sketched=False).bits != each.before.bits for each in self.updated.values())

    def read_parameters(self) -> list[Parameter]:
        """Read the weights that the step has left."""
        parameters = []
        for key, (name, weight) in self.names.items():
            serial, is_shard = self.weights.serial(weight), _torch.is_sharded(weight)
            if (updated := self.updated.get(key)) is None:
                same = self.weights.latest(weight, sketched=self.is_sketched)
                parameter = Parameter(serial, name, self._idle_role(weight), same, same, Digest(), is_shard=is_shard)
            else:
                parameter = Parameter(
                    serial=serial,
                    name=name,
                    role="trained",
                    before=updated.before,
                    after=self.weights.read(weight, sketched=self.is_sketched),
                    gradient=updated.gradient,
                    group=updated.group,
                    is_shard=is_shard,
                )
            parameters.append(parameter)
        return parameters

    def _idle_role(self, weight: Tensor) -> Role:
        if not weight.requires_grad:
            return "frozen"
        if self.groups and id(weight) not in self.in_optimizer:
            return "not in the optimizer"
        return "no gradient"


def _settings(group: Mapping[str, Any]) -> dict[str, Setting]:
    settings: dict[str, Setting] = {}
    for name, value in group.items():
        if name == "params":
            continue
        if isinstance(value, bool):
            settings[name] = value
        elif _is_number(value):
            settings[name] = float(value)
        elif isinstance(value, tuple | list) and value and all(map(_is_number, value)):
            settings[name] = [float(each) for each in value]
    return settings


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, numbers.Real)


def _updates_before(optimizer: Optimizer, weights: Iterable[Tensor]) -> int:
    counts = (optimizer.state.get(weight, {}).get("step") for weight in weights)
    return int(next(filter(_is_number, counts), 0))


def _random_state() -> dict[str, int]:
    hashes = {}
    for name, state in _random.capture_torchs().items():
        hashes[name] = zlib.crc32(state.to(torch.uint8).numpy().tobytes())
    return hashes
