"""What a replay shows of how its arguments are laid out, so that a time step or a feature is not taken for a sample."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

_SAMPLE_DIMS = {nn.Linear: 1, nn.Conv1d: 2, nn.Conv2d: 3, nn.Conv3d: 4}


@dataclass
class Layouts:
    sequences: set[tuple[int | None, int]] = field(default_factory=set)
    """The lengths of time and of the batch, as recurrent and attention modules were given them."""
    samples: set[tuple[int, ...]] = field(default_factory=set)
    """The shapes of what modules took as one whole sample."""
    sizes: set[int] = field(default_factory=set)
    """The first dimensions of the batches that modules took."""
    backward_passes: int = 0

    def note(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not args or not isinstance(args[0], Tensor) or args[0].is_nested:
            return
        shape = tuple(args[0].shape)
        self.sizes.update(shape[:1] if len(shape) > 1 else ())
        if isinstance(module, nn.RNNBase | nn.MultiheadAttention) and len(shape) == 3:
            self.sequences.add((shape[1], shape[0]) if module.batch_first else (shape[0], shape[1]))
        elif isinstance(module, nn.RNNBase | nn.MultiheadAttention):
            self.samples.add(shape)
        elif isinstance(module, nn.RNNCellBase) and len(shape) == 2:
            self.sequences.add((None, shape[0]))
        else:
            dims = next((dims for kind, dims in _SAMPLE_DIMS.items() if isinstance(module, kind)), 0)
            if dims and shape[:-dims] in ((), (1,)) and shape[-dims:] != (1,):
                self.samples.add(shape[-dims:])
