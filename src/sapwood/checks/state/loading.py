"""Calls of `load_state_dict` that do not give the model the weights that were meant."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sapwood._observe.calls import Call
from sapwood._text import counted
from sapwood.checks.evidence import stack
from sapwood.checks.evidence.marks import Marks, checksum, storage
from sapwood.checks.evidence.stack import Place
from sapwood.checks.problem import Problem
from sapwood.checks.run import ENOUGH, BackwardPass, Check, NotMade, Run, StateLoad, WeightUpdate

_NO_LOAD = "load_state_dict was not called"
_MOST_UNFILLED = 0.5
"""The share of a model that may stay unfilled beside leftovers of its shapes (test_a_renamed_head)."""
_MOST_REDRAWN = 0.9
"""The share of the loaded matrices that may be initialised again (test_top_layers_that_are_initialised_again)."""


@dataclass(eq=False)
class _Load:
    """A load, from when it was made until the next backward pass."""

    module: nn.Module
    place: Place
    unfilled: dict[str, tuple[Tensor, int]]
    """The parameters for which a tensor of their shape was left over, each with its checksum."""
    leftover: str
    matrices: list[Tensor]
    """Those that were filled."""
    redrawn: dict[int, Place] = field(default_factory=dict)


class WeightsLost(Check):
    """Judges a load when training goes on from it, since a second load may fill what the first has not."""

    kind = "weights-lost"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._has_loaded = False
        self._waiting: list[_Load] = []
        self._filled_by = Marks[tuple[_Load, Tensor]]()
        self._found: list[tuple[nn.Module, Place, str, str]] = []

    def loaded(self, load: StateLoad) -> None:
        self._has_loaded = True
        parameters = _parameters(load.module)
        leftovers = {key: load.state[key] for key in load.unexpected if isinstance(load.state.get(key), Tensor)}
        shapes = Counter(tensor.shape for tensor in leftovers.values())
        values = set(map(checksum, leftovers.values()))
        unfilled = {}
        for name in load.missing:
            parameter = parameters.get(name)
            if parameter is not None and shapes[parameter.shape] and checksum(parameter) not in values:
                shapes[parameter.shape] -= 1
                unfilled[name] = parameter, checksum(parameter)
        matrices = [p for name, p in parameters.items() if p.ndim > 1 and name in load.state]
        record = _Load(load.module, load.place, unfilled, next(iter(leftovers), ""), matrices)
        self._waiting = [*self._waiting[-15:], record]
        for earlier in self._waiting:
            for matrix in matrices:
                earlier.redrawn.pop(id(matrix), None)
        for matrix in matrices:
            self._filled_by.set(matrix, (record, matrix))

    def after(self, call: Call, result: Any) -> None:
        if self._waiting and call.site.op in ("normal", "uniform"):
            for load, matrix in self._filled_by.on(call.written()):
                load.redrawn[id(matrix)] = stack.here()

    def before_backward(self, backward: BackwardPass) -> None:
        for load in self._waiting:
            if any(id(parameter) in self.run.owners for parameter in load.module.parameters()):
                self._judge_unfilled(load)
                self._judge_redrawn(load)
        self._waiting = []

    def _judge_unfilled(self, load: _Load) -> None:
        still = {name: p for name, (p, then) in load.unfilled.items() if checksum(p) == then}
        if _size(still.values()) > _MOST_UNFILLED * _size(_parameters(load.module).values()):
            message = (
                f"Training began with {counted(len(still), 'parameter')} not loaded, such as {next(iter(still))}, "
            )
            message += f"while tensors of the same shapes were left over, such as {load.leftover}."
            fix = "Rename the keys to match the model's, and load with strict=True or read what the call returns."
            self._found.append((load.module, load.place, message, fix))

    def _judge_redrawn(self, load: _Load) -> None:
        redrawn = [matrix for matrix in load.matrices if id(matrix) in load.redrawn]
        if len(redrawn) > 1 and _size(redrawn) > _MOST_REDRAWN * _size(load.matrices):
            message = f"{len(redrawn)} of the {len(load.matrices)} weights that line {load.place.line} had loaded were "
            message += "randomly initialised again before training began."
            self._found.append((load.module, load.redrawn[id(redrawn[0])], message, "Initialise first, and then load."))

    def problems(self) -> Iterator[Problem]:
        if not self._has_loaded:
            raise NotMade(_NO_LOAD)
        return (self.problem(*found) for found in self._found)


class SelfCopy(Check):
    """Finds weights that are loaded from, or averaged with, their own memory.

    Healthy code loads a model's own state when it has just taken it to change a part (test_a_state_that_is_edited).
    So each alias is noted with the update at which it was taken.
    """

    kind = "self-copy"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._has_copied = False
        self._taken_at = WeakIdKeyDictionary()
        self._trained = Marks[Tensor]()
        self._stepped_at: dict[int, int] = {}
        self._edited: set[int] = set()
        """The parameters that the script has written to since their last update."""
        self._blended: set[int] = set()
        self._idle = Counter[tuple[nn.Module | None, Place]]()
        self._found: list[tuple[nn.Module, Place, str, str]] = []

    def after(self, call: Call, result: Any) -> None:
        if call.site.op == "detach" and isinstance(call.args[0], nn.Parameter):
            self._taken_at[result] = self.run.updates
        elif call.site.op == "detach" and call.args[0] in self._taken_at:  # torch 2.6 detaches the result again
            self._taken_at[result] = self._taken_at[call.args[0]]
        if not call.schema.written or call.site.phase != "forward":
            return
        sources = call.args[1] if len(call.args) > 1 else None
        sources = sources if isinstance(sources, list | tuple) else [sources]
        for target, source in zip(call.written(), sources, strict=False):
            if (parameter := self._trained.get(target)) is None:
                continue
            self._has_copied = True
            if not _is_same_memory(target, source):
                self._edited.add(id(parameter))
            elif call.site.op.removeprefix("foreach_") in ("add", "lerp"):
                self._note_blend(parameter)

    def _note_blend(self, parameter: Tensor) -> None:
        """Count an average once it has gone over all weights. A part may be shared (test_a_shared_encoder)."""
        self._blended.add(id(parameter))
        if self._blended >= self._stepped_at.keys():
            self._idle[None, stack.here()] += 1
            self._blended = set()

    def update(self, update: WeightUpdate) -> None:
        self._edited, self._blended = set(), set()
        for parameter in update.parameters:
            if parameter.grad is not None:
                self._stepped_at[id(parameter)] = self.run.updates
                self._trained.set(parameter, parameter)

    def loaded(self, load: StateLoad) -> None:
        self._has_copied = True
        trained = {name: p for name, p in _parameters(load.module).items() if id(p) in self._stepped_at}
        if not trained or not all(_is_same_memory(p, load.state.get(name)) for name, p in trained.items()):
            return
        if not self._edited.isdisjoint(map(id, trained.values())):
            return
        taken = max(self._taken_at.get(load.state[name], self.run.updates) for name in trained)
        if taken < max(self._stepped_at[id(parameter)] for parameter in trained.values()):
            message = f"The state that is loaded after update {self.run.updates} was taken after update {taken}, but "
            message += "it shares the model's memory: it holds the latest weights, and the load changes nothing."
            self._found.append((load.module, load.place, message, "Keep copy.deepcopy(model.state_dict())."))
        else:
            self._idle[load.module, load.place] += 1

    def problems(self) -> Iterator[Problem]:
        if not self._has_copied:
            raise NotMade(_NO_LOAD)
        yield from (self.problem(*found) for found in self._found)
        for (module, place), count in self._idle.items():
            if count >= ENOUGH:
                message = f"All the weights that train were copied or averaged onto themselves, {count} times."
                yield self.problem(
                    module, place, message, "Create the target network or EMA with copy.deepcopy(model)."
                )


def _parameters(module: nn.Module) -> Mapping[str, Tensor]:
    return {name: p for name, p in module.named_parameters() if storage(p) is not None}


def _size(tensors: Any) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _is_same_memory(tensor: Tensor, other: object) -> bool:
    if not isinstance(other, Tensor) or storage(tensor) is None or storage(tensor) is not storage(other):
        return False
    return (tensor.storage_offset(), tensor.stride()) == (other.storage_offset(), other.stride())
