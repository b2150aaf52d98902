"""Running weighted means that cost a training step next to nothing."""

import copy
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, SupportsFloat

import numpy as np
import torch

from sapwood import _ranks
from sapwood._text import printable
from sapwood.tree.paths import quoted

_SLOTS = 256


class _Waiting:
    """Values on one device that are not summed yet. A copy into a ready slot is the cheapest that torch can do."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.values = torch.zeros(
                _SLOTS, dtype=torch.float32 if device.type == "mps" else torch.float64, device=device
            )
            self.slots = self.values.unbind()
        self.weights: list[float] = []

    def take(self) -> torch.Tensor:
        """The weighted sum, which frees the slots."""
        weights = torch.from_numpy(np.array(self.weights, np.float64))
        values, self.weights = _double(self.values[: len(weights)]), []
        return (values * weights.to(values.device, non_blocking=True)).sum()


class AverageMeter:
    """The latest value and the weighted mean of a series of numbers or one-element tensors.

    Tensors stay on their device until the meter is read, and are summed in float64.

    >>> meter = AverageMeter("loss", ":.2f")
    >>> meter.update(1.0, n=3)
    >>> meter.update(torch.tensor(3.0))
    >>> str(meter), meter.summary()
    ('loss 3.00 (1.50)', 'loss: 1.50')
    """

    def __init__(self, name: str, fmt: str = ":f") -> None:
        try:
            format(0.0, fmt.removeprefix(":"))
        except (AttributeError, ValueError):
            raise ValueError(f"meter {name!r}: expected a format for floats, such as ':.3f', found {fmt!r}") from None
        self.name = name
        self.fmt = fmt
        self._waiting: dict[torch.device, _Waiting] = {}  # in the count, but not yet in the sum
        self.reset()

    def reset(self) -> None:
        """Forget every value."""
        # Each of these three is a number, or a tensor that has not been read yet.
        self._val: Any = math.nan
        self._sum: Any = 0.0
        self._count: Any = 0
        self._synced_sum = self._synced_count = 0.0  # the part that all ranks have already shared
        for waiting in self._waiting.values():
            waiting.weights = []

    def update(self, value: SupportsFloat, n: float | torch.Tensor = 1) -> None:
        """Add `value` with the weight `n`, usually the number of samples that it is the mean of."""
        if type(n) is not int or n <= 0:
            if isinstance(n, torch.Tensor):
                return self._update_on_device(value, n)
            if not (n := self._weight(n)):
                return
        if isinstance(value, torch.Tensor):
            if value.ndim or value.is_complex():
                value = self._scalar(value, "value")
            device = value.device
            waiting = self._waiting.get(device) or self._waiting.setdefault(device, _Waiting(device))
            if len(waiting.weights) == _SLOTS:
                self._sum = self._sum + waiting.take()
            # `.data` leaves the graph behind in half the time of `detach()`.
            value = waiting.slots[len(waiting.weights)].copy_(value.data if value.requires_grad else value)
            waiting.weights.append(n)
        else:
            value = self._number(value, "value")
            self._sum = self._sum + value * n
        self._val = value
        self._count = self._count + n

    @property
    def val(self) -> float:
        """The latest value on this rank; NaN before the first."""
        self._read()
        return float(self._val)

    @property
    def sum(self) -> float:
        """The sum of each value times its weight."""
        self._read()
        return float(self._sum + self._synced_sum)

    @property
    def count(self) -> float:
        """The sum of the weights; an int if it is whole."""
        self._read()
        count = float(self._count + self._synced_count)
        return int(count) if count.is_integer() else count

    @property
    def avg(self) -> float:
        """The weighted mean; NaN if there are no values, or one of them was NaN."""
        return self.sum / self.count if self.count else math.nan

    def summary(self) -> str:
        """`name: avg`"""
        return f"{printable(str(self.name))}: {self._format(self.avg)}"

    def sync(self) -> None:
        """Add what the other ranks have seen since the last sync. All ranks must call it."""
        self._take_synced(*_ranks.total(self._unsynced()))

    def state_dict(self) -> dict[str, float]:
        total, count = self._unsynced()
        synced = {"synced_sum": self._synced_sum, "synced_count": self._synced_count}
        return {"val": self.val, "sum": total, "count": count, **synced}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        keys = ["val", "sum", "count", "synced_sum", "synced_count"]
        if set(state) != set(keys):
            raise ValueError(f"meter {self.name!r}: expected the keys {quoted(keys)}, found {quoted(list(state))}")
        loaded = [float(state[key]) for key in keys]
        self.reset()
        self._val, self._sum, self._count, self._synced_sum, self._synced_count = loaded

    def __str__(self) -> str:
        return f"{printable(str(self.name))} {self._format(self.val)} ({self._format(self.avg)})"

    def __repr__(self) -> str:
        return f"<AverageMeter {self}>"

    def __getstate__(self) -> dict[str, Any]:
        self._read()
        return {**vars(self), "_waiting": {}}

    def _format(self, value: float) -> str:
        return format(value, self.fmt.removeprefix(":"))

    def _number(self, value: object, role: str) -> float:
        if type(value) is float:
            return value
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, np.ndarray):
            raise self._not_single(role, value.shape)
        if not isinstance(value, SupportsFloat):
            raise TypeError(f"meter {self.name!r}: expected a real number as {role}, found {type(value).__name__}")
        return float(value)

    def _weight(self, n: object) -> float:
        weight = self._number(n, "n")
        if not 0 <= weight < math.inf:
            raise ValueError(f"meter {self.name!r}: expected a finite n of 0 or more, found {n}")
        return weight

    def _scalar(self, tensor: torch.Tensor, role: str) -> torch.Tensor:
        """`tensor` with no dimensions and no graph."""
        if tensor.ndim:
            if tensor.numel() != 1:
                raise self._not_single(role, tensor.shape)
            tensor = tensor.reshape(())
        if tensor.dtype.is_complex:
            raise TypeError(f"meter {self.name!r}: expected a real number as {role}, found {tensor.dtype}")
        return tensor.detach()

    def _not_single(self, role: str, shape: tuple[int, ...]) -> ValueError:
        return ValueError(
            f"meter {self.name!r}: expected one number as {role}, found the shape {list(shape)}; "
            "pass the mean of the values, with n for how many they are"
        )

    def _update_on_device(self, value: SupportsFloat, n: torch.Tensor) -> None:
        """Whether a weight that is a tensor is 0 cannot be known without waiting for it."""
        weight = _double(self._scalar(n, "n"))
        number = (
            _double(self._scalar(value, "value")) if isinstance(value, torch.Tensor) else self._number(value, "value")
        )
        previous = _double(self._val) if isinstance(self._val, torch.Tensor) else self._val
        self._sum = self._sum + torch.where(weight == 0, 0.0, weight * number)
        self._val = torch.where(weight == 0, previous, torch.zeros_like(weight) + number)
        self._count = self._count + weight

    def _read(self) -> None:
        for waiting in self._waiting.values():
            if waiting.weights:
                self._sum = self._sum + waiting.take()
        self._val, self._sum, self._count = float(self._val), float(self._sum), float(self._count)

    def _unsynced(self) -> list[float]:
        self._read()
        return [self._sum, self._count]

    def _take_synced(self, total: float, count: float) -> None:
        self._synced_sum += total
        self._synced_count += count
        self._sum, self._count = 0.0, 0


class AverageMeterGroup:
    """Meters by name, each made at its first update.

    >>> meters = AverageMeterGroup()
    >>> meters.update({"loss": 0.5, "accuracy": 0.75}, n=32)
    >>> meters.summary()
    'loss: 0.500000  accuracy: 0.750000'
    >>> meters.loss.count, meters["accuracy"].avg
    (32, 0.75)
    """

    def __init__(self) -> None:
        self._meters: dict[str, AverageMeter] = {}

    def update(self, values: Mapping[str, SupportsFloat], n: float | torch.Tensor = 1) -> None:
        """Update the meter of each name, all with the weight `n`."""
        if not hasattr(values, "items"):
            raise TypeError(
                f"expected a dict of names and values, such as {{'loss': 0.5}}, found {type(values).__name__}"
            )
        if isinstance(n, numbers.Real) and n == 0:
            return
        for name, value in values.items():
            meter = self._meters.get(name) or AverageMeter(name)
            meter.update(value, n)
            self._meters[name] = meter

    def reset(self) -> None:
        """Reset every meter."""
        for meter in self._meters.values():
            meter.reset()

    def summary(self) -> str:
        """Each meter's `name: avg`, on one line."""
        return "  ".join(meter.summary() for meter in self._meters.values())

    def sync(self) -> None:
        """Sync every meter, also those that only some ranks have. All ranks must call it."""
        everyone = _ranks.gather({name: meter._unsynced() for name, meter in self._meters.items()})
        for theirs in everyone:
            for name, unsynced in theirs.items():
                self._meters.setdefault(name, AverageMeter(name))._take_synced(*unsynced)

    def state_dict(self) -> dict[str, dict[str, float]]:
        return {name: meter.state_dict() for name, meter in self._meters.items()}

    def load_state_dict(self, state: Mapping[str, Mapping[str, float]]) -> None:
        meters = {name: self._meters.get(name) or AverageMeter(name) for name in state}
        for name, meter in meters.items():
            meter.load_state_dict(state[name])
        self._meters = meters

    def __getitem__(self, name: str) -> AverageMeter:
        if name not in self._meters:
            raise KeyError(self._no_such(name))
        return self._meters[name]

    def __getattr__(self, name: str) -> AverageMeter:
        if name == "_meters":  # while unpickling
            raise AttributeError(name)
        if name not in self._meters:
            raise AttributeError(self._no_such(name))
        return self._meters[name]

    def __contains__(self, name: object) -> bool:
        return name in self._meters

    def __iter__(self) -> Iterator[str]:
        return iter(self._meters)

    def __len__(self) -> int:
        return len(self._meters)

    def __str__(self) -> str:
        return "  ".join(map(str, self._meters.values()))

    def __repr__(self) -> str:
        return f"<AverageMeterGroup {self}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_meters": {name: copy.copy(meter) for name, meter in self._meters.items()}}

    def _no_such(self, name: str) -> str:
        return f"no meter is named {name!r}; this group has {quoted(list(self._meters)) or 'none yet'}"


def _double(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()  # Apple's GPUs have no float64
