"""Runs entries again, as a step function of the inputs that `inputs.py` has named."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sapwood import _random, _torch, tree
from sapwood._finite import exact
from sapwood._loop.index import gradients_of
from sapwood._observe.calls import tensors_in
from sapwood.tree.paths import Path
from sapwood.watching.tape.arguments import decoded
from sapwood.watching.tape.conditions import Raising
from sapwood.watching.tape.entries import Entry, tensors_of
from sapwood.watching.tape.slots import NodeOutput, Slot

_WHY_GONE = "an input was overwritten, or the script freed it and it was too large to keep"


@dataclass
class Remainder:
    """Says of a step that only some of its backward passes are left, and what shows that the fault is in these."""

    last_backward: Entry
    parameters: list[Tensor]
    has_failed: bool = False

    def check(self, losses: list[Tensor]) -> None:
        """Raise if the first replay is finite, which must not pass for a fault that does not come twice."""
        if self.has_failed:
            return
        with _torch.unwatched():
            self.has_failed = any(exact.find([*gradients_of(self.parameters), *losses]))
        if not self.has_failed:
            raise LookupError(f"a part of the step could not be replayed, and the rest is finite: {_WHY_GONE}")


@dataclass
class Player:
    entries: list[Entry]
    paths: dict[Slot, Path]
    lone: str | None
    """The name of the input that is passed by position, if there is one."""
    state: dict[Slot, Tensor]
    """The models' own tensors, which are used as they are."""
    result: dict[str, list[Slot]]
    ending: Raising | None
    remainder: Remainder | None

    def run(self, /, *batch: Any, **inputs: Any) -> dict[str, Any]:
        """Make the calls. Each value is dropped after its last use, so that a replay takes the live step's memory."""
        if self.lone is not None:
            inputs = {self.lone: batch[0]}
        values = self.state | {slot: tree.get(inputs, *path) for slot, path in self.paths.items()}
        last_uses = self._last_uses()
        for entry in self.entries:
            try:
                _play(entry, values)
            except Exception as error:
                if self.ending is not None:
                    self.ending.raise_in_place_of(error)
                raise
            if self.remainder is not None and entry is self.remainder.last_backward:
                self.remainder.check([values[slot] for slot in self.result.get("loss", ()) if slot in values])
            for slot in (*entry.outputs, *entry.inputs):
                if last_uses.get(slot) is entry:
                    values.pop(slot, None)
        if self.ending is not None and self.ending.conditions:
            self.ending.raise_if_met([values[each.slot] for each in self.ending.conditions])
        return self._returned(values)

    def _last_uses(self) -> dict[Slot, Entry]:
        """Give the last entry that needs each slot, leaving out those that are needed after all of them."""
        last_uses = {slot: entry for entry in self.entries for slot in (*entry.outputs, *entry.inputs)}
        needed = [slot for slots in self.result.values() for slot in slots]
        if self.ending is not None:
            needed += [each.slot for each in self.ending.conditions]
        for slot in needed:
            last_uses.pop(slot, None)
        return last_uses

    def _returned(self, values: dict[Slot, Any]) -> dict[str, Any]:
        returned: dict[str, Any] = {name: [values[slot] for slot in slots] for name, slots in self.result.items()}
        losses = returned.pop("loss", None)
        if losses:
            returned["loss"] = sum(loss.detach().reshape(()) for loss in losses) / len(losses)
        return returned


def refuse(*batch: Any, **inputs: Any) -> None:
    """Stands for a step whose inputs are gone. The finding quotes its error."""
    raise LookupError(f"the step could not be replayed: {_WHY_GONE}")


def _play(entry: Entry, values: dict[Slot, Any]) -> None:
    # A replay begins with no gradients, so it leaves out what the loop did to those of the step before.
    if any(slot.role == "gradient" and slot not in values for slot in entry.inputs):
        return
    if entry.random is not None:
        with _torch.unwatched():
            _random.restore(entry.random)
    with _as_recorded(entry, values):
        args = decoded(entry.encoded_args, values)
        kwargs = decoded(entry.encoded_kwargs, values)
        result = entry.place.call(entry.module(), entry.function, args, kwargs)
    values.update(zip(entry.outputs, tensors_of(result), strict=False))


@contextlib.contextmanager
def _as_recorded(entry: Entry, values: dict[Slot, Any]) -> Iterator[None]:
    """Set the modes that `entry` ran under, and catch the outputs that it does not return."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(entry.grad_enabled))
        for device, _ in _torch.autocast_state():
            stack.enter_context(torch.autocast(device, enabled=False))
        for device, dtype in entry.autocast:
            stack.enter_context(torch.autocast(device, dtype))
        if entry.detects_anomaly:
            stack.enter_context(torch.autograd.set_detect_anomaly(True))
        if entry.unreturned:
            stack.enter_context(_Catcher(entry.unreturned, values))
        yield


class _Catcher(TorchFunctionMode):
    """Gives the `wanted` slots their values as a call makes them."""

    def __init__(self, wanted: dict[NodeOutput, Slot], values: dict[Slot, Any]) -> None:
        super().__init__()
        self._wanted = wanted
        self._values = values
        self._first_node = _torch.next_node_number()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        for tensor in tensors_in((args, result)):  # what a custom Function returns is seen only when it is used
            output = NodeOutput.of(tensor, self._first_node)
            if output in self._wanted:
                self._values[self._wanted[output]] = tensor
        return result
