"""Autograd's nodes, what they have saved, and the frames of its engine."""

import contextlib
import functools
from types import FrameType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from sapwood import _signals

CUSTOM_BACKWARD_CODES = [f.__code__ for name, f in vars(BackwardCFunction).items() if name in ("apply", "apply_boxed")]
MODULE_CALL_CODE = nn.Module._call_impl.__code__
ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__
RUN_ENGINE = "_engine_run_backward"
"""In `torch.autograd`, what both `backward` and `grad` call."""

_MOST_TO_SQUARE = 1 << 20  # bytes, since explaining a fault must fit in little more memory than the step
_VIEW_NODES = {"T", "Transpose", "Permute", "View", "Expand", "Slice", "Select", "Squeeze", "Unsqueeze", "AsStrided"}


class EngineCall(NamedTuple):
    """What `RUN_ENGINE` was asked to do."""

    roots: Any
    inputs: Any
    keeps_graph: bool
    accumulates: bool
    is_seeded: bool
    """Whether the user has given the gradients of the roots, as in `output.backward(gradient)`."""


def engine_call(args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> EngineCall:
    """Read a call of `RUN_ENGINE`. By then torch has made up the seeds that were not given, so its caller is asked."""
    roots, _, retains_graph, creates_graph, inputs = args[:5]
    accumulates = bool(kwargs.get("accumulate_grad"))
    seeds = caller.f_locals.get("grad_tensors" if accumulates else "grad_outputs")
    is_seeded = any(seed is not None for seed in seeds) if isinstance(seeds, list | tuple) else seeds is not None
    return EngineCall(roots, inputs, bool(retains_graph or creates_graph), accumulates, is_seeded)


def running_node() -> Node | None:
    """The autograd node that this thread is running."""
    node: Node | None = torch._C._current_autograd_node()
    return node


def node_number(node: Node) -> int:
    """A node's place in the order in which its thread made nodes."""
    return node._sequence_nr()


def next_node_number() -> int:
    """The number that this thread's next node will get. An operator's own node is made before it is dispatched."""
    return torch._C._autograd._get_sequence_nr()


def saved_input(node: Node) -> Tensor | None:
    """The first argument of a node's forward call, if the node kept it and reading it has no side effect."""
    with contextlib.suppress(Exception):  # torch 2.6 does not show a hook, which may refuse a second reading
        if node.name() != "SqrtBackward0":
            return cast(Tensor | None, saved(node, "self"))
        root: Tensor = saved(node, "result").detach()  # which keeps only its result
        return None if root.nbytes > _MOST_TO_SQUARE or root.isnan().any() else root.square()
    return None


def saved(node: Node, name: str) -> Any:
    """What a node kept under `name` for the backward pass; None where reading it would have a side effect, or fail."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    try:
        return getattr(node, f"_saved_{name}", None)
    except RuntimeError:  # it has been freed, or written to
        return None


def count_gradient_hooks(leaf: Tensor) -> int:
    """How many hooks run as soon as a leaf has its gradient."""
    return len(leaf._post_accumulate_grad_hooks or ())


def roots_in_engine(frame: FrameType) -> Any:
    """The tensors that a frame of `ENGINE_CODE` began its backward pass from."""
    return frame.f_locals.get(ENGINE_CODE.co_varnames[0])


def saved_by(node: Node) -> tuple[list[Tensor], set[str]]:
    """The tensors that a node holds for the backward pass, and whether others are "freed" or "stale" after a write.

    What was saved through a hook, as in a checkpoint, is left out, since reading it would run the hook.
    """
    tensors: list[Tensor] = []
    faults = set()
    for name in _saved_names(type(node)):
        try:
            raw = getattr(node, f"_raw_saved_{name}")
            if any(getattr(each, "unpack_hook", None) for each in (raw if isinstance(raw, tuple) else [raw])):
                continue
            value = getattr(node, "saved_tensors" if isinstance(node, BackwardCFunction) else f"_saved_{name}")
        except RuntimeError as error:
            if "inplace" in str(error) or "second time" in str(error):
                faults.add("stale" if "inplace" in str(error) else "freed")
            elif _signals.came_from_a_handler(error):
                raise
            continue
        tensors += [each for each in (value if isinstance(value, tuple) else [value]) if isinstance(each, Tensor)]
    return tensors, faults


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_")]


def is_view_node(node: Node) -> bool:
    """Whether a node is that of a call which only rearranges one tensor."""
    return node.name().partition("Backward")[0] in _VIEW_NODES
