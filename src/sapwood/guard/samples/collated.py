"""A step's arguments for other choices of a loader's samples, made by the loader's own `collate_fn`.

That needs no idea of how a batch is laid out. So it finds the sample in a list of images, in pairs that were stacked,
in targets that were concatenated, and in a batch of graphs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.guard.samples.draws import Draw
from sapwood.guard.step.inputs import Arguments
from sapwood.tree.walk import flatten


@dataclass(frozen=True)
class Collated:
    arguments: Arguments
    draw: Draw
    places: dict[int, int]
    """For each leaf of the arguments that the loader gave, its position among the batch's tensors."""

    @classmethod
    def of(cls, arguments: Arguments, draw: Draw) -> "Collated | None":
        """None unless collating the samples again gives the very tensors that the step had."""
        if draw.is_stacked or len(draw.indices) < 2:
            return None
        places = draw.places_among(flatten(arguments, sort=False)[0])
        return None if places is None else cls(arguments, draw, places)

    def take(self, positions: Sequence[int]) -> Arguments | None:
        """Give the arguments for the samples at these positions, or None if they make a batch of another form."""
        tensors = self.draw.collated(positions)
        if len(tensors) != len(self.draw.whole):
            return None
        leaves, spec = flatten(self.arguments, sort=False)
        for number, place in self.places.items():
            live = leaves[number]
            leaves[number] = tensors[place].detach().to(live.device, live.dtype).requires_grad_(live.requires_grad)
        arguments: Arguments = spec.unflatten(leaves)
        return arguments
