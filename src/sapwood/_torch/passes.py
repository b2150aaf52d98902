"""What a data loader's iterator goes through, and how far it has come."""

from typing import Any

from sapwood._torch.loaders import _drawn


def dataset_of(iterator: Any) -> Any:
    return iterator._dataset


def samplers_of(iterator: Any) -> list[Any]:
    """List the sampler that gives an iterator its indices, and then each one that it wraps."""
    samplers = [iterator._index_sampler]
    while True:
        attributes = getattr(samplers[-1], "__dict__", {})
        inner = attributes.get("batch_sampler", attributes.get("sampler"))
        if inner is None or any(inner is outer for outer in samplers):
            return samplers
        samplers.append(inner)


def is_first_batch(iterator: Any) -> bool:
    """Tell whether a pass has just begun. With persistent workers, one iterator makes all the passes."""
    return bool(iterator._num_yielded == 1)


def latest_indices(iterator: Any) -> list[int]:
    """Give the indices of the latest batch, if they are known. Unlike `yielded_indices`, leave them for others."""
    indices = _drawn.get(iterator, {}).get(getattr(iterator, "_rcvd_idx", 1) - 1)
    if not getattr(iterator, "_in_order", True) or not isinstance(indices, list):
        return []
    return indices if all(isinstance(index, int) for index in indices) else []
