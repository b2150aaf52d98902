"""What a run did before a value was born, which the origin's own inputs no longer show."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sapwood._observe.calls import Call
from sapwood._observe.sites import Site
from sapwood._tensors import floating_values

_TAKES_EPS = {"add", "clamp", "clamp_min", "foreach_add"}
_SMALLEST_HALF = 2.0**-25
"""Half of the smallest float16. Anything below rounds to 0."""
_REACH = {"lost_eps": 8, "ignored_label": 16, "mirrored": 3}
"""For how many calls each clue holds."""


class Clues(NamedTuple):
    input_made_at: Site | None = None
    """The latest other line that the origin's inputs came through."""
    is_data: bool = False
    """Whether they come from the step's arguments alone, and from no weight or other state."""
    lost_eps: float | None = None
    """An eps that rounded to 0 a few calls before."""
    ignored_label: int | None = None
    """The `ignore_index` that was every label of a loss a few calls before."""
    mirrored: Tensor | None = None
    """Which matrices had a negative determinant just before."""


class _Line(NamedTuple):
    order: int
    site: Site


class _Made(NamedTuple):
    """The line that last wrote a storage, the one before that, and whether the run has allocated it."""

    line: _Line
    earlier: _Line | None
    is_new: bool


class Past:
    """Is shown each call that computes something, and gives the clues to the latest."""

    def __init__(self) -> None:
        self._made: weakref.WeakKeyDictionary[Any, _Made] = weakref.WeakKeyDictionary()
        self._recent: dict[str, tuple[int, Any]] = {}
        self._data: weakref.WeakSet[Any] = weakref.WeakSet()
        self._input_line: _Line | None = None
        self._is_data = False

    def admit(self, argument: Tensor) -> None:
        self._data.add(argument.untyped_storage())

    def note(self, call: Call, outputs: list[Tensor]) -> None:
        inputs = [values.untyped_storage() for t in call.tensors() if (values := floating_values(t)) is not None]
        made = filter(None, map(self._made.get, inputs))
        lines = [each.earlier if each.line.site.place == call.site.place else each.line for each in made]
        self._input_line = max(filter(None, lines), default=None, key=lambda line: line.order)
        self._is_data = all(storage in self._data for storage in inputs)
        line, earlier = _Line(call.index, call.site), self._input_line if call.site.phase == "forward" else None
        for values in outputs:
            storage = values.untyped_storage()
            self._made[storage] = _Made(line, earlier, not call.schema.written or self.has_made(values))
            (self._data.add if self._is_data else self._data.discard)(storage)
        self._note_recent(call, outputs)

    def has_made(self, values: Tensor) -> bool:
        made = self._made.get(values.untyped_storage())
        return made is not None and made.is_new

    def last_write(self, values: Tensor) -> tuple[int, Site] | None:
        """The index and the site of the latest call that wrote the storage of `values`."""
        made = self._made.get(values.untyped_storage())
        return None if made is None else made.line

    def clues(self, call: Call) -> Clues:
        recent = {name: value for name, (index, value) in self._recent.items() if call.index - index <= _REACH[name]}
        return Clues(self._input_line.site if self._input_line else None, self._is_data, **recent)

    def _note_recent(self, call: Call, outputs: list[Tensor]) -> None:
        if outputs and outputs[0].dtype is torch.float16:
            for name, value in call.named().items():
                is_added = (call.site.op in _TAKES_EPS and name != "alpha") or name == "eps"
                if is_added and isinstance(value, float) and 0 < value < _SMALLEST_HALF:
                    self._recent["lost_eps"] = call.index, value
        if call.schema.name in ("nll_loss_forward", "nll_loss2d_forward"):
            named = call.named()
            if named["target"].numel() and bool((named["target"] == named["ignore_index"]).all()):
                self._recent["ignored_label"] = call.index, named["ignore_index"]
        if call.schema.name == "_linalg_slogdet" and outputs and bool((outputs[0] == -1).any()):
            self._recent["mirrored"] = call.index, outputs[0] == -1
