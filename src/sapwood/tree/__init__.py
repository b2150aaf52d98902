"""Trees of tensors: move, reshape, ravel, route and inspect any batch."""

from sapwood.tree.maps import items, leaves, map, map_tensors
from sapwood.tree.paths import get, replace

__all__ = ["get", "items", "leaves", "map", "map_tensors", "replace"]
