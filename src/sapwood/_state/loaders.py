"""What a StatefulDataLoader needs, beyond its own state, to resume exactly.

It applies a loaded state only when it next starts an iterator, and then draws a seed from the global generator: one
draw more than a run that never stopped. So it is started while the state is restored, which takes the epoch that the
user's loop would set a moment later.
"""

from collections.abc import Mapping
from typing import Any

_EPOCHS = "sapwood_epochs"


def state_of(loader: Any) -> Any:
    epochs = [getattr(part, "epoch", None) for part in _parts_with_epoch(loader)]
    return {**loader.state_dict(), _EPOCHS: epochs} if epochs else loader.state_dict()


def load(loader: Any, state: Mapping[str, Any]) -> None:
    parts = _parts_with_epoch(loader)
    for part, epoch in zip(parts, state.get(_EPOCHS, ()), strict=False):
        if epoch is not None:
            part.set_epoch(epoch)
    loader.load_state_dict({key: value for key, value in state.items() if key != _EPOCHS})
    if all(hasattr(part, "epoch") for part in parts):  # if not, the right order is worth more than the draw
        loader.state_dict()  # starts the iterator


def _parts_with_epoch(loader: Any) -> list[Any]:
    """The samplers and data sets that shuffle by `set_epoch`, also where one is held by another."""
    outer = [loader.sampler, loader.batch_sampler, loader.dataset]
    inner = [value for part in outer for value in getattr(part, "__dict__", {}).values()]
    return list({id(part): part for part in outer + inner if hasattr(type(part), "set_epoch")}.values())
