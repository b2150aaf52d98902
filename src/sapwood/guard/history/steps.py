"""The numbers of the latest steps, and their stored form."""

import base64
import json
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from sapwood._text import listed, printable
from sapwood.guard.history.series import What

Outcome = Literal["ok", "overflow", "skipped", "failed", "undone"]

_LATELY = 32


class Gradients(NamedTuple):
    """Those of one update: their norm, and each one's module and sum of squares, packed as float32."""

    norm: float
    modules: tuple[str, ...]
    squares: bytes

    def by_module(self) -> dict[str, float]:
        """Give the norm of each module's gradients. One that is not known is left out."""
        squares = np.frombuffer(self.squares, "<f4").tolist()
        total, sums = sum(squares), dict.fromkeys(self.modules, 0.0)
        for module, square in zip(self.modules, squares, strict=True):
            sums[module] += square
        if not (math.isfinite(self.norm) and math.isfinite(total)):
            # There are no shares of an Inf. Clipping by it leaves zeros, which say nothing.
            return {module: math.sqrt(square) for module, square in sums.items() if square}
        # The squares were read after any clipping and under any loss scale, so only their shares count.
        return {module: self.norm * math.sqrt(square / total) if total else 0.0 for module, square in sums.items()}


class Step(NamedTuple):
    """One step of a guard's history. A number that the step did not show is None."""

    step: int
    loss: float | None = None
    grad_norm: float | None = None
    """Unscaled, and from before any clipping where that can be had."""
    lr: float | None = None
    scale: float | None = None
    outcome: Outcome = "ok"
    optimizer: int = 0
    """The number of the optimizer that updated last, or -1 if that is not known."""
    gradients: tuple[Gradients, ...] = ()
    rates: tuple[float, ...] = ()
    """The learning rate of each parameter group, if there are several. `lr` is the first."""

    @property
    def module_norms(self) -> dict[str, float]:
        """The norm of the gradients of each module's own parameters."""
        norms = {module: norm for part in self.gradients for module, norm in part.by_module().items()}
        if self.scale is not None and not math.isfinite(self.grad_norm or 0.0):  # the finite ones may still be scaled
            return {module: norm for module, norm in norms.items() if not math.isfinite(norm)}
        return norms

    def rate(self, group: int) -> float | None:
        """Give the learning rate of a parameter group, if the optimizer had that group then."""
        if group == 0:
            return self.lr
        return self.rates[group] if group < len(self.rates) else None

    def value(self, what: What) -> float | None:
        return self.loss if what == "loss" else self.grad_norm

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in zip(self._fields[:6], self, strict=False))
        return f"Step({shown})"


def by_optimizer(history: Sequence[Step]) -> dict[str, list[Step]]:
    """The steps of each optimizer that has updated lately, the latest first. Several are told apart by their models.

    >>> step = Step(0, gradients=(Gradients(1.0, ("critic.0", "critic.2"), b""),))
    >>> list(by_optimizer([step])), list(by_optimizer([step, Step(1, optimizer=1)]))
    ([''], [' of optimizer 1', ' of critic'])
    """
    numbers = dict.fromkeys(step.optimizer for step in reversed(history[-_LATELY:]) if step.optimizer >= 0)
    found: dict[str, list[Step]] = {}
    for number in numbers:
        steps = [step for step in history if step.optimizer == number]
        modules = [module for step in steps[-2:] for part in step.gradients for module in part.modules]
        models = dict.fromkeys(module.partition(".")[0] for module in modules if ".param_groups." not in module)
        name = f" of {listed(models, 2, printable)}" if models and all(map(str.isidentifier, models)) else ""
        name = name if name and name not in found else f" of optimizer {number}"
        found[name * (len(numbers) > 1)] = steps
    return found


def to_text(steps: Iterable[Step]) -> str:
    """As JSON, in which each list of modules stands once."""
    modules: dict[tuple[str, ...], int] = {}

    def stored(part: Gradients) -> tuple[float, int, str]:
        return part.norm, modules.setdefault(part.modules, len(modules)), base64.b64encode(part.squares).decode()

    rows = [step._asdict() | {"gradients": [*map(stored, step.gradients)]} for step in steps]
    return json.dumps({"steps": rows, "modules": list(modules)})


def from_text(text: str) -> list[Step]:
    """The steps that `to_text` was given. An empty text has none."""
    if not text:
        return []
    stored = json.loads(text)
    modules = [tuple(names) for names in stored["modules"]]
    steps = []
    for row in stored["steps"]:
        parts = tuple(Gradients(norm, modules[at], base64.b64decode(data)) for norm, at, data in row["gradients"])
        step = Step(**{name: row[name] for name in Step._fields if name in row})
        steps.append(step._replace(gradients=parts, rates=tuple(step.rates)))
    return steps
