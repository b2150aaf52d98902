"""What a run did before a value was born, which the origin's own inputs no longer show.

In `x / (norm + 1e-8)` in float16, the division sees only a divisor of 0. That an eps was added, and rounded to 0, was
to be seen one call earlier.
"""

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
"""For how many calls each clue holds: from the eps to the division in `adam_eps_underflow_fp16`, from a summed loss to
the division by its count, and from `slogdet` to the NaN of `logdet` in `flow_with_a_negative_determinant`."""


class Clues(NamedTuple):
    """What led up to an origin, for the words of the report."""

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
        """Note that this is one of the step's arguments."""
        self._data.add(argument.untyped_storage())

    def note(self, call: Call, outputs: list[Tensor]) -> None:
        """Note that `call` has written `outputs`."""
        inputs = [values.untyped_storage() for values in map(floating_values, call.tensors()) if values is not None]
        self._input_line = self._latest_other_line(call, inputs)
        self._is_data = all(storage in self._data for storage in inputs)
        line = _Line(call.index, call.site)
        earlier = self._input_line if call.site.phase == "forward" else None
        for values in outputs:
            storage = values.untyped_storage()
            self._made[storage] = _Made(line, earlier, is_new=not call.schema.written or self.has_made(values))
            if self._is_data:
                self._data.add(storage)
            else:
                self._data.discard(storage)
        self._note_lost_eps(call, outputs)
        self._note_ignored_label(call)
        self._note_mirrored(call, outputs)

    def has_made(self, values: Tensor) -> bool:
        """Whether a call of this run has allocated the storage of `values`."""
        made = self._made.get(values.untyped_storage())
        return made is not None and made.is_new

    def last_write(self, values: Tensor) -> tuple[int, Site] | None:
        """The index and the site of the latest call that wrote the storage of `values`."""
        made = self._made.get(values.untyped_storage())
        return None if made is None else made.line

    def clues(self, call: Call) -> Clues:
        """The clues to `call`, which is the latest that was noted."""
        recent = {name: value for name, (index, value) in self._recent.items() if call.index - index <= _REACH[name]}
        made_at = self._input_line.site if self._input_line else None
        return Clues(input_made_at=made_at, is_data=self._is_data, **recent)

    def _latest_other_line(self, call: Call, inputs: list[Any]) -> _Line | None:
        """Of the lines that the storages `inputs` came through, the latest that is not the call's own."""
        lines = []
        for storage in inputs:
            if (made := self._made.get(storage)) is None:
                continue
            if made.line.site.place != call.site.place:
                lines.append(made.line)
            elif made.earlier is not None:
                lines.append(made.earlier)
        return max(lines, default=None, key=lambda line: line.order)

    def _note_lost_eps(self, call: Call, outputs: list[Tensor]) -> None:
        if not outputs or outputs[0].dtype is not torch.float16:
            return
        for name, value in call.named().items():
            is_added = (call.site.op in _TAKES_EPS and name != "alpha") or name == "eps"
            if is_added and isinstance(value, float) and 0 < value < _SMALLEST_HALF:
                self._recent["lost_eps"] = call.index, value

    def _note_ignored_label(self, call: Call) -> None:
        if call.schema.name not in ("nll_loss_forward", "nll_loss2d_forward"):
            return
        named = call.named()
        if named["target"].numel() and bool((named["target"] == named["ignore_index"]).all()):
            self._recent["ignored_label"] = call.index, named["ignore_index"]

    def _note_mirrored(self, call: Call, outputs: list[Tensor]) -> None:
        if call.schema.name != "_linalg_slogdet" or not outputs:
            return
        is_negative = outputs[0] == -1
        if is_negative.any():
            self._recent["mirrored"] = call.index, is_negative
