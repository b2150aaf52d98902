"""What the probe writes about a run. These files last only as long as the command, so they have no version."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from typing import Literal

from sapwood.diff.digest import Digest, total

FLOAT32_ROUNDING = 2.0**-20
"""The rounding error that is assumed of float32 and float64. It is 16 times that of one operation, as errors add up."""

Role = Literal["trained", "no gradient", "frozen", "not in the optimizer"]
Setting = bool | float | list[float]


@dataclass(frozen=True, slots=True)
class Place:
    file: str
    line: int


@dataclass(frozen=True, slots=True)
class Parameter:
    """One parameter in one step. Unless it was trained, it has no `gradient`, and `after` is `before`."""

    serial: int
    """Numbers the tensors of a run, so it changes when the script builds its model anew."""
    name: str
    role: Role
    before: Digest
    after: Digest
    gradient: Digest
    group: int | None = None
    """Its position in the step's `groups`."""
    is_shard: bool = False


@dataclass(frozen=True, slots=True)
class Group:
    """An optimizer's parameter group."""

    optimizer: str
    settings: dict[str, Setting]
    place: Place | None
    """The line that steps the optimizer."""
    updates_before: int
    """How many updates the optimizer's state says that it has made. It is 0 if the state does not count them."""


@dataclass(frozen=True, slots=True)
class Buffer:
    digest: Digest
    has_changed: bool
    """Whether it has done so since the model's first call."""


@dataclass(frozen=True, slots=True)
class Clipping:
    by: str
    limit: float
    place: Place | None


@dataclass(frozen=True, slots=True)
class Step:
    """One or more backward passes, and the updates that follow them."""

    marks: int
    """How many backward passes and updates the run had finished by the end of this step."""
    parameters: list[Parameter]
    groups: list[Group]
    buffers: dict[str, Buffer]
    losses: list[float]
    """One for each backward pass on each rank."""
    clipping: Clipping | None
    random: dict[str, int]
    """A hash of each global generator's state at the update."""
    stored_rounding: float
    """The rounding error of the coarsest dtype that the weights have."""
    autocast_rounding: float
    """That of autocast's dtype, or 0."""
    has_loaded: bool
    """Whether the script has called `load_state_dict` since the step before."""
    skipped_updates: int
    """How many a GradScaler has left out so far."""
    ranks: int = 1

    def total_of(self, positions: tuple[int, ...], what: str) -> Digest:
        """Add up the digests called `what` of some parameters."""
        return total(getattr(self.parameters[at], what) for at in positions)


Origin = Literal["computed", "weight", "data", "constant", "draw", "old gradient"]


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor of the traced step. It is "computed" if it depends on a weight, or belongs to a backward pass."""

    parents: list[int]
    """The positions of the values that it was made from."""
    origin: Origin
    digest: Digest | None
    """A value that is not computed has one only if a computed one uses it, or it is an input or a draw."""
    part: int = 0
    """Counts the micro-batches of the step."""
    op: str = ""
    """The name that a user knows, such as "sqrt" for every operator in the backward of sqrt."""
    operator: str = ""
    arguments: str = ""
    """Those that are no tensors and no sizes, as "eps=1e-05"."""
    place: Place | None = None
    inner: Place | None = None
    """The line inside a custom Function's `backward`."""
    views: list[Place] = field(default_factory=list)
    """The last lines that have transposed, reshaped or otherwise rearranged it."""
    module: str | None = None
    name: str = ""
    """A parameter's or a buffer's."""
    phase: str = "forward"
    follows_backward: bool = False
    """Whether it is made in, or from, the backward pass that trains."""
    given_by: Literal["", "loader", "caller"] = ""
    """Whether a data loader has yielded it, or the loop has passed it to a model."""
    is_drawn: bool = False
    dtype: str = "float32"
    number: float | None = None
    """Its value, if it has one element."""

    @property
    def is_discrete(self) -> bool:
        return not self.dtype.startswith(("float", "bfloat", "complex"))


@dataclass(frozen=True, slots=True)
class Draw:
    """A use of torch's global generator."""

    operator: str
    count: int
    place: Place | None


@dataclass(frozen=True, slots=True)
class Loaded:
    """A batch that a data loader has yielded."""

    indices: list[int] | None
    has_own_generator: bool
    place: Place | None


@dataclass(frozen=True, slots=True)
class Trace:
    """The values that one rank's losses and gradients depend on, in the order in which they were made."""

    values: list[Value]
    losses: list[int]
    gradients: dict[str, int]
    """By the parameter's name."""
    writes: dict[str, list[Place]]
    """For each parameter and buffer, the lines that last wrote and that made it, if the trace has seen them."""
    draws: list[Draw]
    batches: list[Loaded]
    in_eval_mode: list[str] = field(default_factory=list)
    was_compiled: bool = False


@dataclass(frozen=True, slots=True)
class Note:
    """Something that any process of a run has met."""

    kind: Literal["unseeded", "first draw", "seed", "failure"]
    text: str = ""
    place: Place | None = None


def steps_file(folder: str, rank: int) -> str:
    return os.path.join(folder, f"steps-{rank}.jsonl")


def trace_file(folder: str, rank: int) -> str:
    return os.path.join(folder, f"trace-{rank}.jsonl")


def notes_file(folder: str) -> str:
    return os.path.join(folder, "notes.jsonl")


def append(path: str, record: Step | Trace | Note) -> None:
    """Add a line to a file. It is one write, so the lines of several processes do not mix."""
    line = json.dumps(record, default=_as_dict) + "\n"
    with open(path, "ab", buffering=0) as file:
        file.write(line.encode())


def _as_dict(record: object) -> dict[str, object]:
    assert dataclasses.is_dataclass(record)
    return {each.name: getattr(record, each.name) for each in dataclasses.fields(record)}
