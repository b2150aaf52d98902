"""What a front end has seen of a step, beyond what it takes to replay it."""

import inspect
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from sapwood import _torch, tree
from sapwood._observe.sites import Site
from sapwood.guard.explain.evidence.names import Name, names_in_frames, users_frames
from sapwood.guard.step.inputs import Arguments, Rerun, Source, Step
from sapwood.tree.paths import Path, dotted


class BatchTensor(NamedTuple):
    """One tensor of a step's batch."""

    keys: tuple[Hashable, ...]
    """What it is known by from step to step, the most exact first."""
    tensor: Tensor
    indices: Sequence[int] = ()
    """The dataset's index of each sample, where that is known."""


class Start(NamedTuple):
    """What is known of a tensor that a replay starts from."""

    name: Name | None = None
    site: Site | None = None
    """The call that made it."""
    node: int | None = None
    """The number of its autograd node in the live step. A replay is given it with no graph."""
    is_loaded: bool = False
    """Whether a data loader gave it."""


class Retake(NamedTuple):
    """A step to replay, and what is known of its arguments by their paths in `(args, kwargs)`."""

    rerun: Rerun
    starts: dict[Path, Start]
    spans_steps: bool = False
    """Whether it makes again a part of a graph that the loop made before its latest update."""


class Witness:
    """Knows a step that is a function. `live` has that with its own arguments. The watch has a witness of its own."""

    def __init__(self, source: Source | None = None, live: tuple[Step, Arguments] | None = None) -> None:
        self._source = source
        self._live = live

    def batches(self) -> list[list[BatchTensor]]:
        """Give the batches that the step's models were given, the latest first."""
        if not isinstance(self._source, Rerun):
            return []
        items = tree.items(self._source.inputs.kept())
        return [[BatchTensor((path,), leaf) for path, leaf in items if isinstance(leaf, Tensor)]]

    def retake(self, error: BaseException) -> Retake | None:
        """Give the step that raised `error`, from as far back as it can be run."""
        if self._source is None:
            return None
        rerun = self._source.rerun()
        step, arguments = self._live or (rerun.step, rerun.inputs.kept())
        known = names_in_frames(users_frames(error))
        starts = {}
        for path, leaf in tree.items(arguments):
            if isinstance(leaf, Tensor):
                node = None if leaf.grad_fn is None else _torch.node_number(leaf.grad_fn)
                starts[path] = Start(known.get(id(leaf)) or Name(_name_of_argument(step, path)), node=node)
        return Retake(rerun, starts)

    def note_healthy_step(self) -> None:
        """Remember what a later step may need to know of this one. It is called for few steps."""

    def escapes(self) -> list[Site]:
        """Give the lines that took a Python value from a tensor with a graph, where a replay does not run them."""
        return []

    def steps_of(self, optimizer: Optimizer) -> list[Site]:
        """Give the lines at which earlier steps were seen to step `optimizer`."""
        return []

    def backward_passes(self) -> list[Site]:
        """Give the lines at which earlier steps were seen to run a backward pass."""
        return []


def _name_of_argument(step: Step, path: Path) -> str:
    """Name a leaf of `(args, kwargs)` by the step's parameter, as in `batch.labels`."""
    _, key, *inner = path
    if isinstance(key, int):
        names = inspect.getfullargspec(step).args if inspect.isfunction(step) else []
        key = names[key] if key < len(names) else f"argument {key}"
    return ".".join(filter(None, (str(key), dotted(tuple(inner)))))
