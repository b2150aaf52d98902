"""A tree as one flat vector, and back."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch

from sapwood._tensors import unwrapped
from sapwood.tree.nodes import imported_optree
from sapwood.tree.paths import kind, where
from sapwood.tree.walk import IsLeaf, Spec, flatten


def ravel(
    tree: Any,
    *,
    is_leaf: IsLeaf | None = None,
    none_is_leaf: bool = False,
    namespace: str = "",
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, Callable[[torch.Tensor], Any]]:
    """All the values of `tree` in one vector of their promoted dtype, and a function that turns such a vector back.

    A module stands for its parameters, and comes back as a dict for `torch.func.functional_call`. `out` is a
    buffer to fill and return; no gradient flows through it. `namespace` adds the types registered there with optree.

    >>> flat, unravel = ravel({"b": torch.tensor(3.0), "a": torch.tensor([1.0, 2.0])})
    >>> flat
    tensor([1., 2., 3.])
    >>> unravel(flat * 10)
    {'b': tensor(30.), 'a': tensor([10., 20.])}
    """
    leaves, spec = _tensors(tree, is_leaf, none_is_leaf, namespace)
    dtypes = [leaf.dtype for leaf in leaves]
    mixed = len(set(dtypes)) > 1
    try:
        shapes = [leaf.shape for leaf in leaves]
        promoted = _promoted(leaves, spec) if mixed else leaves
        flat = _join(promoted, shapes) if out is None else _fill(out, promoted)
    except RuntimeError as error:
        raise _blame(leaves, spec) or error from None
    return flat, _Unravel(spec, shapes, dtypes if mixed else None, flat.dtype)


@dataclass(frozen=True, repr=False)
class _Unravel:
    """`dtypes` are those to restore from `dtype`; None if the tree had only one, and any will do."""

    spec: Spec
    shapes: list[torch.Size]
    dtypes: list[torch.dtype] | None
    dtype: torch.dtype

    def __call__(self, flat: torch.Tensor) -> Any:
        if not isinstance(flat, torch.Tensor):
            raise ValueError(f"unravel expected a tensor, found {kind(type(flat))}")
        sizes = [shape.numel() for shape in self.shapes]
        if flat.shape != (sum(sizes),):
            raise ValueError(f"unravel expected a tensor of shape {(sum(sizes),)}, found shape {tuple(flat.shape)}")
        if self.dtypes is not None and flat.dtype != self.dtype:
            raise ValueError(
                f"unravel expected dtype {self.dtype}, as the tree has several dtypes to restore, found {flat.dtype}"
            )
        leaves = _split(flat, self.shapes, sizes)
        if self.dtypes is not None:
            leaves = [_restored(leaf, dtype) for leaf, dtype in zip(leaves, self.dtypes, strict=True)]
        return self.spec.unflatten(leaves)


def _period(shapes: list[torch.Size]) -> int | None:
    """After how many leaves the shapes repeat, as those of like layers do; None if they do not do so eight times."""
    count = len(shapes)
    periods = (period for period in range(1, min(count // 8, 32) + 1) if count % period == 0)
    return next((p for p in periods if shapes[p] == shapes[0] and shapes[p:] == shapes[:-p]), None)


def _split(flat: torch.Tensor, shapes: list[torch.Size], sizes: list[int]) -> list[torch.Tensor]:
    if period := _period(shapes):  # then one call of torch gives the same leaf of every layer
        leaves, layers = [flat] * len(shapes), len(shapes) // period
        columns = flat.view(layers, len(flat) // layers).split_with_sizes(sizes[:period], dim=1)
        for place, column in enumerate(columns):
            leaves[place::period] = column.view(layers, *shapes[place]).unbind()
        return leaves
    # torch can loop in C++, given a tensor of each shape. But it loses the shape of an empty leaf, its backward
    # takes a whole vector for each leaf, and it has no rule for vmap.
    if not flat.requires_grad and all(sizes) and 8 * len(distinct := set(shapes)) < len(shapes):
        like = {shape: torch.empty(shape, device="meta") for shape in distinct}
        with contextlib.suppress(RuntimeError):
            return list(torch.ops.aten.unflatten_dense_tensors(flat, [like[shape] for shape in shapes]))
    pieces = zip(flat.split_with_sizes(sizes), shapes, strict=True)
    # torch reads sizes as separate arguments in a third of the time that it takes for a torch.Size.
    return [piece if len(shape) == 1 else piece.view(*shape or [()]) for piece, shape in pieces]


def _restored(leaf: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (leaf.real if leaf.is_complex() and not dtype.is_complex else leaf).to(dtype)


def _tensors(tree: Any, is_leaf: IsLeaf | None, none_is_leaf: bool, namespace: str) -> tuple[list[torch.Tensor], Spec]:
    optree = imported_optree()
    # `optree.dict_insertion_ordered` can turn sorting off for a namespace.
    sort = not optree or optree.tree_leaves({1: 1, 0: 0}, namespace=namespace) == [0, 1]
    flattened = functools.partial(flatten, is_leaf=is_leaf, none_is_leaf=none_is_leaf, namespace=namespace, sort=sort)
    leaves, spec = flattened(tree)
    classes = set(map(type, leaves))
    if any(issubclass(cls, torch.nn.Module) for cls in classes):
        opened = (OrderedDict(x.named_parameters()) if isinstance(x, torch.nn.Module) else x for x in leaves)
        leaves, spec = flattened(spec.unflatten(opened))
        classes = set(map(type, leaves))
    if not all(issubclass(cls, torch.Tensor) for cls in classes):
        path, leaf = next(item for item in zip(spec.paths(), leaves, strict=True) if not torch.is_tensor(item[1]))
        raise ValueError(f"all leaves must be tensors, but {where(path)} is {kind(type(leaf))}; convert or remove it")
    return leaves, spec


def _promoted(leaves: list[torch.Tensor], spec: Spec) -> list[torch.Tensor]:
    dtype = leaves[0].dtype
    for index, leaf in enumerate(leaves):
        try:
            dtype = dtype if leaf.dtype is dtype else torch.promote_types(dtype, leaf.dtype)
        except RuntimeError:
            raise ValueError(
                f"cannot ravel {where(spec.paths()[index])}: torch has no common dtype for its {leaf.dtype} "
                f"and the {dtype} before it; convert one of them"
            ) from None
    for index, leaf in enumerate(leaves):
        if (value := _changed_integer(leaf, dtype)) is not None:
            raise ValueError(
                f"cannot ravel {where(spec.paths()[index])}: the promoted dtype {dtype} would change its integer "
                f"{value}; leave it out, or give the floating leaves a wider dtype"
            )
    return [leaf if leaf.dtype is dtype else leaf.to(dtype) for leaf in leaves]


def _changed_integer(leaf: torch.Tensor, dtype: torch.dtype) -> int | None:
    """A value of `leaf` that `dtype` cannot hold, if `leaf` has integers."""
    inexact = dtype.is_floating_point or dtype.is_complex
    if not inexact or leaf.is_floating_point() or leaf.is_complex() or leaf.dtype is torch.bool or leaf.is_meta:
        return None
    rounded = leaf.to(dtype.to_real())
    # A float past the integer's range converts back to anything, even to the integer that it came from.
    changed = (rounded.to(leaf.dtype) != leaf) | rounded.isinf() | (rounded >= float(torch.iinfo(leaf.dtype).max + 1))
    changed = unwrapped(changed)  # under vmap, one answer for all samples
    if not changed.any():
        return None
    return int(unwrapped(leaf)[changed][0])


def _join(leaves: list[torch.Tensor], shapes: list[torch.Size]) -> torch.Tensor:
    if len(leaves) == 1 or _period(shapes) == 1:  # of one leaf, the call below would give a view
        return torch.stack(leaves).ravel()
    if not leaves:
        return torch.zeros(0)
    try:
        return cast(torch.Tensor, torch.ops.aten.flatten_dense_tensors(leaves))  # the line below, but looping in C++
    except RuntimeError:  # it has no rule for vmap
        return torch.cat([leaf.ravel() for leaf in leaves])


def _fill(out: torch.Tensor, leaves: list[torch.Tensor]) -> torch.Tensor:
    pieces = [leaf.ravel() for leaf in leaves]
    if not isinstance(out, torch.Tensor):
        raise ValueError(f"expected a tensor as `out`, found {kind(type(out))}")
    first = pieces[0] if pieces else out
    expected = (sum(map(torch.numel, pieces)),), first.dtype, first.device
    if (found := (tuple(out.shape), out.dtype, out.device)) != expected:
        raise ValueError(
            "expected `out` of shape {} and {} on {}, found shape {} and {} on {}".format(*expected, *found)
        )
    storage = out.untyped_storage().data_ptr()
    with torch.no_grad():
        if any(piece.untyped_storage().data_ptr() == storage for piece in pieces):  # the tree came from unravel(out)
            return out.copy_(torch.cat(pieces))
        return torch.cat(pieces, out=out) if pieces else out


def _blame(leaves: list[torch.Tensor], spec: Spec) -> ValueError | None:
    """Why torch would not join `leaves`, if one of them is the cause."""
    paths = spec.paths()
    for path, leaf in zip(paths, leaves, strict=True):
        if torch.nn.parameter.is_lazy(leaf):
            return ValueError(f"cannot ravel {where(path)}: it has no values yet; run its lazy module once")
        if leaf.layout is not torch.strided or leaf.is_nested:
            return ValueError(f"cannot ravel {where(path)}: expected a dense tensor, found a sparse or nested one")
        if leaf.device != leaves[0].device:
            return ValueError(
                f"cannot ravel {where(path)}: it is on {leaf.device}, and {where(paths[0])} is on {leaves[0].device}; "
                "move the tree with sapwood.to_device"
            )
    return None
