"""What the files of `torch.save` and of a distributed checkpoint may name."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

TENSOR_BUILDERS: dict[str, Callable[..., Any]] = {
    **{
        f"torch._utils._rebuild_{kind}": getattr(torch._utils, f"_rebuild_{kind}")
        for kind in ("tensor", "tensor_v2", "tensor_v3", "sparse_tensor", "qtensor", "meta_tensor_no_storage")
    },
    "torch._utils._rebuild_parameter": lambda values, *_: values,
    "torch._utils._rebuild_parameter_with_state": lambda values, *_: values,
    "torch.serialization._get_layout": torch.serialization._get_layout,
}
"""The functions by which a `torch.save` file makes its tensors, by the names that it gives them."""

SUBCLASS_BUILDER = "torch._tensor._rebuild_from_type_v2"
"""Its arguments are one of those functions, a class, that function's arguments, and attributes."""

_DCP = "torch.distributed.checkpoint"
SHARD_RECORDS = {
    f"{_DCP}.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    f"{_DCP}.filesystem": {"_StorageInfo"},
    f"{_DCP}.storage": {"WriteResult"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
}
"""All that the metadata of a folder of shards may name, by module."""

validate_loaded_tensors = torch._utils._validate_loaded_sparse_tensors


def stored_members(fields: Mapping[Any, Any]) -> dict[Any, Any]:
    """The parameters, buffers, submodules and other tensors among a pickled module's attributes, if it is a module."""
    tables = [fields.get(name) for name in ("_parameters", "_buffers", "_modules")]
    named = {name: value for table in tables if isinstance(table, dict) for name, value in table.items()}
    others = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
    return {name: value for name, value in (named | others).items() if value is not None} if named else {}
