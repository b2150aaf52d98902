"""The dataset behind a data loader's iterator."""

from typing import Any


def dataset_of(iterator: Any) -> Any:
    """Give the dataset that a loader's iterator reads."""
    return iterator._dataset
