"""Trees of tensors: move, reshape, ravel, route and inspect any batch."""

from sapwood.tree.batches import stack, transpose, unstack
from sapwood.tree.display import show
from sapwood.tree.maps import items, leaves, map, map_tensors, unique
from sapwood.tree.paths import get, replace
from sapwood.tree.plain import to_list
from sapwood.tree.routing import AS_KWARGS, NO_ARGS, extractor
from sapwood.tree.summary import Stats, stats
from sapwood.tree.tensors import expand_right, to_device, unsqueeze_right
from sapwood.tree.vectors import ravel

__all__ = [
    "AS_KWARGS",
    "NO_ARGS",
    "Stats",
    "expand_right",
    "extractor",
    "get",
    "items",
    "leaves",
    "map",
    "map_tensors",
    "ravel",
    "replace",
    "show",
    "stack",
    "stats",
    "to_device",
    "to_list",
    "transpose",
    "unique",
    "unsqueeze_right",
    "unstack",
]
