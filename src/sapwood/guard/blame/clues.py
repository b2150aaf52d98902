"""What a run did before a value was born, which the origin's own inputs no longer show."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sapwood._observe.calls import Call, tensors_in
from sapwood._observe.sites import Site
from sapwood._tensors import floating_values

_TAKES_EPS = {"add", "clamp", "clamp_min", "foreach_add"}
_SMALLEST_HALF = 2.0**-25
"""Half of the smallest float16. Anything below rounds to 0."""
_REACH = {"lost_eps": 8, "ignored_label": 16}
"""For how many calls each clue holds."""


class Clues(NamedTuple):
    input_made_at: Site | None = None
    """The latest other line that the origin's inputs came through."""
    lost_eps: float | None = None
    """An eps that rounded to 0 a few calls before."""
    ignored_label: int | None = None
    """The `ignore_index` that was every label of a loss a few calls before."""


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
        self._input_line: _Line | None = None

    def note(self, call: Call, outputs: list[Tensor]) -> None:
        self._input_line = self._line_before(call)
        line, earlier = _Line(call.index, call.site), self._input_line if call.site.phase == "forward" else None
        for values in outputs:
            is_new = not call.schema.written or self.has_made(values)
            self._made[values.untyped_storage()] = _Made(line, earlier, is_new)
        if outputs and outputs[0].dtype is torch.float16:
            for name, value in call.named().items():
                is_added = (call.site.op in _TAKES_EPS and name != "alpha") or name == "eps"
                if is_added and isinstance(value, float) and 0 < value < _SMALLEST_HALF:
                    self._recent["lost_eps"] = call.index, value
        if call.schema.name in ("nll_loss_forward", "nll_loss2d_forward"):
            named = call.named()
            if named["target"].numel() and bool((named["target"] == named["ignore_index"]).all()):
                self._recent["ignored_label"] = call.index, named["ignore_index"]

    def has_made(self, values: Tensor) -> bool:
        made = self._made.get(values.untyped_storage())
        return made is not None and made.is_new

    def clues(self, call: Call) -> Clues:
        recent = {name: value for name, (index, value) in self._recent.items() if call.index - index <= _REACH[name]}
        return Clues(self._input_line and self._input_line.site, **recent)

    def _line_before(self, call: Call) -> _Line | None:
        found = []
        for tensor in tensors_in(call.args):
            if (values := floating_values(tensor)) is not None and (made := self._made.get(values.untyped_storage())):
                found.append(made.earlier if made.line.site.place == call.site.place else made.line)
        return max(filter(None, found), default=None, key=lambda line: line.order)
