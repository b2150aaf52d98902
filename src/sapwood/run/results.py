"""Writing results and settings as JSON."""

import json
from typing import Any

from sapwood._files import PathLike, atomic_write
from sapwood.tree.plain import to_json


def write_json(path: PathLike, tree: Any) -> None:
    """Write `tree` to `path` as JSON that any parser reads, whole or not at all.

    Tensors and arrays become lists, NaN and Inf become null, and a complex number becomes `[real, imaginary]`.
    """
    text = json.dumps(to_json(tree), indent=2, ensure_ascii=False, allow_nan=False)
    with atomic_write(path) as file:
        file.write(f"{text}\n".encode(errors="backslashreplace"))
