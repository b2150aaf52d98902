"""Finds the call that raised in a replay, and the value that it refused."""

import sys
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sapwood import _torch
from sapwood._observe.calls import Call, Observer, tensors_in
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import Locator, Site, is_sapwoods, is_torchs
from sapwood._tensors import dense_values
from sapwood.guard.blame import tracebacks
from sapwood.guard.blame.taint import Link
from sapwood.guard.blame.tracker import Blame
from sapwood.guard.replay.limits import Refusal, Refused, refused, refused_by_distribution, refused_by_function
from sapwood.guard.replay.replayer import Replayer

MOST_SUSPECTS = 8
"""How many origins are tested as the cause of an exception. Each costs up to two replays."""


class LastCalls(Observer):
    """Remembers where a run got to, and the latest non-finite values that went where blame cannot follow them.

    That is into integers and booleans, as for a check, or into a call that raised.
    """

    def __init__(self, blame: Blame) -> None:
        self.refusal = Refusal(Site("forward", ""), -1)
        self.links: list[Link] = []
        self.count = 0
        self.is_matrix_bad = False
        """Whether the latest operator of `linalg` was given such a value."""
        self._blame = blame

    def after(self, call: Call, result: Any) -> None:
        self.count = call.index
        tensors = list(tensors_in(result))
        is_floating = all(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)
        if not (tensors and is_floating) or "linalg" in call.schema.name:
            self._look_at(call)
        # On the line of a check, the comparison says more than the `all` and the `item` that follow it.
        at_same_line = self.refusal.site.place == call.site.place
        if any(tensor.dim() for tensor in tensors) or not at_same_line:
            self.refusal = Refusal(call.site, call.index)

    def raised(self, call: Call, error: Exception) -> None:
        self.count = call.index
        self._look_at(call)
        kept = call.with_tensors(_copy)
        self.refusal = Refusal(call.site, call.index, kept, refused(kept))

    def _look_at(self, call: Call) -> None:
        links = [link for tensor in tensors_in(call.args) for link in self._blame.links_of(tensor, call.site)]
        self.links = [*links, *self.links[:MOST_SUSPECTS]]
        if "linalg" in call.schema.name and "check_errors" not in call.schema.name:
            self.is_matrix_bad = bool(links)


def refused_in_python(error: BaseException) -> Refused | None:
    """What `torch.distributions` found outside a constraint, from the variables of its check, or of a tape's."""
    *_, first = tracebacks.chain(error)
    entry = tracebacks.innermost(first)
    if entry is None or not (is_torchs(entry.tb_frame.f_code) or is_sapwoods(entry.tb_frame.f_code)):
        return None
    return refused_by_distribution(variables_of(entry.tb_frame))


def refusing_function(replayer: Replayer) -> Refusal | None:
    """Replay to find a function that checks its arguments before any operator runs, as `one_hot` does."""
    functions = _Functions(replayer)
    with replayer.run(around=functions) as outcome:
        if any(id(error) == functions.error_id for error in tracebacks.chain(outcome.error)):
            return functions.refusal
    return None


class _Functions(TorchFunctionMode):
    """Remembers the last of torch's functions that raised, and the id of its exception."""

    def __init__(self, replayer: Replayer) -> None:
        super().__init__()
        self.refusal: Refusal | None = None
        self.error_id: int | None = None
        self._locator = Locator(replayer.training.roots)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            return function(*args, **kwargs)
        except Exception as error:
            name = function.__name__
            if name in ("__getitem__", "__setitem__"):
                name = "select"
            site = self._locator.locate(sys._getframe(), _torch.Schema("torch", name))
            self.refusal = Refusal(site, -1, None, refused_by_function(name, args, kwargs))
            self.error_id = id(error)
            raise


def _copy(tensor: Tensor) -> Tensor:
    """A copy of an operator's input, unless it is a weight, which may be large and stays as it is."""
    if isinstance(tensor, nn.Parameter) or dense_values(tensor) is None:
        return tensor.detach()
    return tensor.detach().clone()
