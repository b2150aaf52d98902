"""What the probe is to do in one run of a script. It travels in an environment variable."""

import dataclasses
import json
import zlib
from dataclasses import dataclass, field

VARIABLE = "SAPWOOD_DIFF_PLAN"

HASHES, TORCH, NUMPY, PYTHON = "hashes", "torch", "numpy", "python"
"""The sources of randomness that every script has. A generator that the script makes is named by its `file:line`."""


@dataclass(frozen=True)
class Plan:
    """Steps are numbered from 0, within this run."""

    steps: int
    """The script is stopped once it has made so many."""
    seed: int
    """Stands in for the system's entropy wherever the script sets no seed, so that its next run can repeat this one."""
    other_seeds: dict[str, int] = field(default_factory=dict)
    """The sources of randomness that get another seed, to find out whether they matter."""
    sketch_from: int | None = None
    """From this step on, tensors get a sketch as well as a hash. That takes several times as long."""
    shake: int = 0
    """1 or -1 for a twin, whose weights and gradients are shaken. The two go opposite ways."""
    shake_from: int = 0
    shake_by: float = 0.0
    """How hard, relative to the values."""
    trace_after: int | None = None
    """The last step's operators are recorded, from the moment at which the run has passed so many marks."""
    without_autocast: bool = False
    folder: str = ""
    """Where the records go."""

    def seed_for(self, source: str, *more: object) -> int:
        """Give the 32-bit seed of a source of randomness. `more` tells apart its uses, such as those of two ranks."""
        seed = self.other_seeds.get(source, self.seed)
        return zlib.crc32(repr((seed, source, more)).encode())

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        return cls(**json.loads(text))
