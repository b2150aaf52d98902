"""Finds the sources of randomness that a script does not seed, by running it with other seeds for them."""

import math
from dataclasses import dataclass

from sapwood.diff.compare.bits import Bits, first_unequal
from sapwood.diff.plan import HASHES, NUMPY, PYTHON, TORCH
from sapwood.diff.records import Place
from sapwood.diff.runs import Run
from sapwood.diff.sides import Script

_GLOBAL = {
    TORCH: "uses torch's global generator without a seed; call torch.manual_seed first",
    NUMPY: "uses NumPy's global generator without a seed; call np.random.seed first",
    PYTHON: "uses Python's random module without a seed; call random.seed first",
    HASHES: "depends on the hashes of strings, as the order of a set does; sort it, or set PYTHONHASHSEED",
}
_MOST_GENERATORS = 6
_LOSS_TOLERANCE = 1e-4
"""Two runs' losses are this close if only the order of a kernel's sums has changed."""


@dataclass(frozen=True)
class Unseeded:
    """Why a side does not repeat itself. `text` follows the side's name."""

    text: str
    place: Place | None = None


def find_unseeded(script: Script, other_seed: int, end: int) -> list[Unseeded]:
    """Look at the steps before `end`. The other side's seed is tried, since that is known to matter if any does."""
    assert script.second is not None
    if not script.repeats and not _are_alike(script, script.second, end):
        return [_beyond_our_seeds(script)]

    def run_with(sources: list[str], purpose: str) -> Run:
        return script.run(end, purpose, other_seeds=dict.fromkeys(sources, other_seed))

    generators = {note.text: note.place for note in script.first.notes("unseeded")}
    if _are_alike(script, run_with([*_GLOBAL, *generators], "with other entropy"), end):
        return []
    found = []
    for source in [*list(generators)[-_MOST_GENERATORS:], *_GLOBAL]:
        run = run_with([source], "with one other seed")
        if _are_alike(script, run, end):
            continue
        if source in generators:
            found.append(Unseeded("makes a generator without a seed; give it one", generators[source]))
        else:
            found.append(Unseeded(_GLOBAL[source], next((note.place for note in run.notes("first draw")), None)))
    return found or [Unseeded("uses some generator without a seed")]


def _are_alike(script: Script, run: Run, end: int) -> bool:
    """Tell whether a run has gone as the first did: bit for bit, or in its losses if its kernels forbid that."""
    if script.repeats:
        return first_unequal(script.first.steps(), run.steps()) is None
    if Bits.of(script.first.step(0)).before != Bits.of(run.step(0)).before:
        return False
    for _, ours, theirs in zip(range(script.offset + end), script.first.steps(), run.steps(), strict=False):
        if not math.isclose(sum(ours.losses), sum(theirs.losses), rel_tol=_LOSS_TOLERANCE):
            return False
    return True


def _beyond_our_seeds(script: Script) -> Unseeded:
    """Explain a script that does not repeat itself even though all its generators have had the same seeds."""
    assert script.second is not None
    later = script.second.notes("seed")
    for note in script.first.notes("seed"):
        if note.text == "None":
            return Unseeded("sets a seed of None, which takes one from the system", note.place)
        if note not in later:
            return Unseeded("sets another seed in each run", note.place)
    return Unseeded(
        "does not repeat itself even with every seed fixed; look for the clock, os.urandom, torch.seed(), threads, "
        "or files that change"
    )
