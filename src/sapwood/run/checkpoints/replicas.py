"""Ranks acting as one: failing together, and storing once what they all hold."""

import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sapwood import _ranks
from sapwood._state import checksums
from sapwood.tree.paths import Path
from sapwood.tree.walk import Spec, flatten

T = TypeVar("T")


def together(work: Callable[[], T]) -> T:
    """`work()` on every rank. If it raises on one, it raises on all, so that none is left waiting."""
    if _ranks.world_size() == 1:
        return work()
    try:
        result = work()
    except Exception as error:
        _ranks.gather(_portable(error))
        raise
    for rank, theirs in enumerate(_ranks.gather(None)):
        if theirs is not None:
            theirs.add_note(f"raised on rank {rank}")
            raise theirs
    return result


def on_first(work: Callable[[], T]) -> T:
    """The result or the error of `work()` on rank 0, for every rank."""
    result: Any = together(lambda: work() if _ranks.rank() == 0 else None)
    first: T = _ranks.gather(result)[0]
    return first


def collect(objects: dict[str, Any], random: Any) -> list[dict[str, Any]]:
    """On rank 0, each rank's random state and those of its encoded `objects` that differ from rank 0's.

    Only tensors that differ are sent. For the others the result refers to rank 0's, so that a file holds them once.
    """
    if _ranks.world_size() == 1:
        return [{"random": random, "objects": {}}]
    opened = {name: _open(state) for name, state in objects.items()}
    marks = {name: {path: _mark(leaf) for path, leaf in leaves.items()} for name, (leaves, _) in opened.items()}
    first_marks = on_first(lambda: marks)
    differing = {}
    for name, (leaves, spec) in opened.items():
        if marks[name] != first_marks.get(name):
            shared = {path for path in leaves if marks[name][path] == first_marks.get(name, {}).get(path)}
            own = spec.unflatten([None if path in shared else leaf for path, leaf in leaves.items()])
            differing[name] = own, list(shared)
    buffer = io.BytesIO()
    torch.save((random, differing), buffer)
    sent: list[Any] = [None] * _ranks.world_size() if _ranks.rank() == 0 else []
    dist.gather_object(buffer.getvalue(), sent or None, dst=0)

    collected = []
    for data in sent:
        their_random, theirs = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        filled = {name: _fill(own, shared, opened[name][0] if shared else {}) for name, (own, shared) in theirs.items()}
        collected.append({"random": their_random, "objects": filled})
    return collected


def _open(state: Any) -> tuple[dict[Path, Any], Spec]:
    leaves, spec = flatten(state, none_is_leaf=True, sort=False)
    return dict(zip(spec.paths(), leaves, strict=True)), spec


def _fill(state: Any, shared: list[Path], first: dict[Path, Any]) -> Any:
    leaves, spec = _open(state)
    return spec.unflatten((leaves | {path: first[path] for path in shared}).values())


def _mark(leaf: Any) -> object:
    """A small value that tells whether two ranks hold the same leaf."""
    if not isinstance(leaf, torch.Tensor) or leaf.is_meta:
        return repr(leaf)
    if leaf.layout != torch.strided or leaf.is_quantized or leaf.is_nested:
        return _ranks.rank()  # rare enough to keep for each rank
    return checksums.of_tensor(leaf)


def _portable(error: Exception) -> Any:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
