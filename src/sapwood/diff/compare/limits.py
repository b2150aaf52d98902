"""Measures how far apart two runs are in one step, and sets the limit of what rounding explains.

That limit is measured too. A twin is a run of one side with errors of the size of rounding added at each step. The
limit for each pair of parameters is a few times the distance from that side to its twins.

A twin has more noise than real code, so it is usually the first to drift off for good, as when a ReLU flips. While the
two sides still keep together, their own distance so far gives a tighter limit. A step that goes over only that one is
in doubt, and needs a new twin that begins there.
"""

import math
import statistics
from typing import Literal, NamedTuple

from sapwood.diff.compare.bits import shared_buffers
from sapwood.diff.compare.distance import distance
from sapwood.diff.compare.pairing import Pair, pair_up
from sapwood.diff.digest import Digest
from sapwood.diff.records import FLOAT32_ROUNDING, Step

Side = Literal["a", "b"]
SIDES: tuple[Side, Side] = ("a", "b")
What = Literal["before", "gradient", "after", "buffer"]

MARGIN = 4
"""The limit is so many times the twin's distance. A sketch can be off by a factor of 2 in each direction."""
_GROWN = 100
"""Once the twin is so many roundings away, noise grows by leaps, and the other side's may leap first. From then on a
difference must also be sudden."""
_LOST = 10
"""A twin is no longer a guide once its limit is so many times the one that the two sides' own distance gives."""
_NEGLIGIBLE = 1e-4
"""A gradient this much smaller than is typical holds only rounding, as that of a bias before a BatchNorm does."""
_FAINT = 0.1
"""Errors in a gradient are measured against at least this share of a typical one, from which they come."""
_QUIET = 20
"""A limit that rests on one parameter's noise alone is at least so many roundings."""


class _Precision(NamedTuple):
    too_noisy: float
    """With a typical limit above this, a step says nothing, since unrelated tensors are only 0.2 apart."""
    sudden: float
    """A distance is sudden if it is so many times the largest before it."""
    least_leap: float
    """No smaller distance counts as a leap. Adam alone makes those, from a gradient element that is nearly 0."""
    unrepeated: float
    """The first limit, if the twin is far off and its side does not repeat itself, which may be the reason."""


_FULL = _Precision(too_noisy=0.03, sudden=10, least_leap=3e-4, unrepeated=3e-3)
_REDUCED = _Precision(too_noisy=0.12, sudden=4, least_leap=0.05, unrepeated=0.08)


class Yardstick(NamedTuple):
    """How the twins were made."""

    side: Side
    side_repeats: bool
    rounding: float
    """That of the coarsest dtype of either side."""
    start: int
    """The first step that was shaken."""
    can_restart: bool
    allows_tentative: bool


class Gap(NamedTuple):
    """How far apart the two sides are in one pair of parameters, or in one buffer."""

    what: What
    a: tuple[str, ...]
    b: tuple[str, ...]
    distance: float
    limit: float
    tight_limit: float
    """Lower than `limit` once the twin has drifted off. Going over it calls for a new twin."""
    is_tentative: bool = False
    """Whether it counts only if a trace finds a cause in the forward pass."""

    @property
    def excess(self) -> float:
        return self.distance / self.limit


class _Measured(NamedTuple):
    a: tuple[str, ...]
    b: tuple[str, ...]
    distance: float
    noise: float
    size: float


class _Past:
    """What one pair's earlier steps have shown."""

    noise = 0.0
    """The twins' largest distance, since a twin may be quiet in one step by chance."""
    distance = 0.0
    """The largest between the two sides."""


class Judge:
    """Is given each step in turn, from the first whose bits differ."""

    def __init__(self, yardstick: Yardstick, first: int) -> None:
        self._yardstick, self._rounding = yardstick, yardstick.rounding
        self._is_reduced = yardstick.rounding > FLOAT32_ROUNDING
        self._precision = _REDUCED if self._is_reduced else _FULL
        self._first = self._number = first
        self._pairs: dict[tuple[tuple[int, str], ...], list[Pair]] = {}
        self._past: dict[tuple[What, tuple[str, ...]], _Past] = {}
        self._only_rounding: set[tuple[str, ...]] = set()
        self._serials: set[tuple[Side, int]] = set()
        self.drift = 0.0
        """How far apart the two sides' weights have come so far, at most."""

    def is_too_noisy(self, limit: float) -> bool:
        return limit > self._precision.too_noisy

    def pairs(self, a: Step, b: Step) -> list[Pair]:
        """Pair the parameters when they first appear, since they drift apart later."""
        key = tuple((each.serial, each.role) for each in (*a.parameters, *b.parameters))
        if key not in self._pairs:
            if len(self._pairs) > 16:  # a script may make new parameters in each step
                self._pairs.clear()
            tolerance = MARGIN * max(a.stored_rounding, b.stored_rounding, self.drift)
            self._pairs[key] = pair_up(a.parameters, b.parameters, tolerance)
        return self._pairs[key]

    def gaps(self, a: Step, b: Step, twins: list[Step]) -> list[Gap]:
        pairs = [pair for pair in self.pairs(a, b) if _is_trained(a, pair.a) or _is_trained(b, pair.b)]
        sizes = [max(_rms(a.total_of(pair.a, "gradient")), _rms(b.total_of(pair.b, "gradient"))) for pair in pairs]
        typical = median(sizes)
        for pair, size in zip(pairs, sizes, strict=True):
            if 0 < size < _NEGLIGIBLE * typical:
                self._only_rounding.add(_names(a, pair.a))
        new = [self._measure("before", a, b, twins, pair) for pair in self._new_pairs(a, b, pairs)]
        gradients = [self._measure("gradient", a, b, twins, pair, _FAINT * typical) for pair in pairs]
        # Adam makes a whole step of a gradient that is only rounding, so such weights part for no reason.
        telling = [pair for pair in pairs if _names(a, pair.a) not in self._only_rounding]
        weights = [self._measure("after", a, b, twins, pair) for pair in telling]
        buffers = [self._measure_buffer(name, a, b, twins) for name in shared_buffers(a, b)]

        gaps = [self._first_weights_gap(each) for each in new if each.a not in self._only_rounding or not self.drift]
        gaps += self._with_limits("gradient", gradients)
        if self._number == self._first:
            gaps += self._tentative_gaps(gradients)
        gaps += self._with_limits("after", weights) + self._with_limits("buffer", buffers)
        self._note_drift(weights)
        self._number += 1
        return gaps

    def _new_pairs(self, a: Step, b: Step, pairs: list[Pair]) -> list[Pair]:
        """Pick the pairs whose weights do not come from the step before: they are new, or have just been loaded."""
        new = []
        for pair in pairs:
            serials: set[tuple[Side, int]] = {("a", a.parameters[at].serial) for at in pair.a}
            serials |= {("b", b.parameters[at].serial) for at in pair.b}
            if a.has_loaded or b.has_loaded or not serials <= self._serials:
                new.append(pair)
            self._serials |= serials
        return new

    def _first_weights_gap(self, measured: _Measured) -> Gap:
        earlier = self._past.get(("after", measured.a), _Past()).distance
        limit = max(MARGIN * max(measured.noise, self._rounding), self._precision.sudden * max(earlier, self.drift))
        if not self._yardstick.side_repeats and not self.drift:
            limit = MARGIN * self._rounding
        return Gap("before", measured.a, measured.b, measured.distance, limit, limit)

    def _note_drift(self, weights: list[_Measured]) -> None:
        """A tensor of small values, such as a bias that began at 0, counts for less."""
        typical = median([each.size for each in weights])
        for each in weights:
            share = each.size / typical if each.size < typical else 1.0
            self.drift = max(self.drift, min(each.distance, 1.0) * share)

    def _measure(
        self, what: What, a: Step, b: Step, twins: list[Step], pair: Pair, least_rms: float = 0.0
    ) -> _Measured:
        ours, theirs = a.total_of(pair.a, what), b.total_of(pair.b, what)
        least_size = least_rms * math.sqrt(max(ours.count, theirs.count))
        step, own, positions = (a, ours, pair.a) if self._yardstick.side == "a" else (b, theirs, pair.b)
        noise = 0.0
        for twin in twins:
            is_alike = len(twin.parameters) == len(step.parameters)
            noise = max(noise, distance(own, twin.total_of(positions, what), least_size) if is_alike else 1.0)
        # NaN is left out of a sketch, so it would pass for a small difference.
        apart = distance(ours, theirs, least_size) if bool(ours.left_out) == bool(theirs.left_out) else math.inf
        return _Measured(_names(a, pair.a), _names(b, pair.b), apart, noise, ours.norm)

    def _measure_buffer(self, name: str, a: Step, b: Step, twins: list[Step]) -> _Measured:
        ours, theirs = a.buffers[name].digest, b.buffers[name].digest
        own = ours if self._yardstick.side == "a" else theirs
        noise = max((distance(own, twin.buffers[name].digest) for twin in twins if name in twin.buffers), default=0)
        return _Measured((name,), (name,), distance(ours, theirs), noise, ours.norm)

    def _tentative_gaps(self, gradients: list[_Measured]) -> list[Gap]:
        """Judge each gradient by its own noise, if a twin's ReLUs have flipped at once and raised the typical noise.

        The gradients of the last layers pass through no ReLU, so they still show a faint fault of the forward pass.
        """
        if median([each.noise for each in gradients]) < _QUIET * self._rounding:
            return []
        gaps = []
        for each in gradients:
            limit = max(MARGIN * each.noise, _QUIET * self._rounding)
            gaps.append(Gap("gradient", each.a, each.b, each.distance, limit, limit, is_tentative=True))
        return gaps

    def _with_limits(self, what: What, measured: list[_Measured]) -> list[Gap]:
        pasts = [self._past.setdefault((what, each.a), _Past()) for each in measured]
        for each, past in zip(measured, pasts, strict=True):
            past.noise = max(past.noise, each.noise)
        least_noise = median([past.noise for past in pasts])
        if self._is_reduced and what != "gradient":
            # In 16 bits some gradients have another sign, and Adam turns each of those into a whole step.
            least_noise = max((past.noise for past in pasts), default=0.0)
        gaps = []
        for each, past in zip(measured, pasts, strict=True):
            gaps.append(Gap(what, each.a, each.b, each.distance, *self._limits(past, least_noise)))
            past.distance = max(past.distance, each.distance)
        return gaps

    def _limits(self, past: _Past, least_noise: float) -> tuple[float, float]:
        """Give one pair's limit, and its tight one."""
        precision = self._precision
        limit = MARGIN * max(past.noise, least_noise) + self._rounding
        if self._number == self._first:
            if not self._yardstick.side_repeats and self.is_too_noisy(MARGIN * least_noise):
                limit = precision.unrepeated
            return limit, limit
        leap = max(precision.least_leap, precision.sudden * max(past.distance, self.drift))
        if self._yardstick.start > self._first:  # a new twin lacks the drift that the two sides have
            limit = max(limit, leap)
        elif least_noise > _GROWN * self._rounding:
            limit = max(limit, precision.sudden * past.distance)
        is_twin_lost = limit > _LOST * leap or (limit > leap and self.is_too_noisy(limit))
        if is_twin_lost and self._yardstick.can_restart and self._number > self._yardstick.start:
            return limit, leap
        return limit, limit


def _names(step: Step, positions: tuple[int, ...]) -> tuple[str, ...]:
    return tuple(step.parameters[at].name for at in positions)


def _is_trained(step: Step, positions: tuple[int, ...]) -> bool:
    return any(step.parameters[at].role == "trained" for at in positions)


def _rms(digest: Digest) -> float:
    return digest.norm / math.sqrt(digest.count or 1)


def median(numbers: list[float]) -> float:
    return statistics.median(numbers) if numbers else 0.0
