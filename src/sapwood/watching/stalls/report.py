"""Words the whereabouts of all ranks as one short report, and names the cause where they show it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from sapwood._text import listed, plural, printable
from sapwood.watching.stalls.whereabouts import POINT_TO_POINT, Whereabouts

K = TypeVar("K", bound=Hashable)

_MOST_PLACES = 8
_MOST_RANGES = 6
_MOST_VALUES = 4
_MOST_WORKERS = 4
"""These four keep a report on one screen, whatever the number of ranks."""

_OF_EQUAL_SHAPES = ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "reduce")
"""The collectives in which all ranks have to give the same shapes. In `all_to_all`, for one, they need not."""


def ranks_named(ranks: Iterable[int]) -> str:
    """Name ranks by their ranges.

    >>> ranks_named([3]), ranks_named([0, 1, 2, 3, 7, 9, 10])
    ('rank 3', 'ranks 0-3, 7, 9, 10')
    >>> ranks_named(range(0, 1000, 2))
    '500 ranks (0, 2, 4, 6, 8, 10, ...)'
    """
    ordered = sorted(ranks)
    ranges: list[str] = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        if len(run) > 2:
            ranges.append(f"{run[0]}-{run[-1]}")
        else:
            ranges += map(str, run)
    if len(ranges) > _MOST_RANGES:
        return f"{len(ordered):,} ranks ({', '.join(ranges[:_MOST_RANGES])}, ...)"
    return f"{plural(len(ordered), 'rank')} {', '.join(ranges)}"


def describe(answers: Sequence[Whereabouts], world_size: int, *, has_store: bool = True) -> str:
    """Give the body of a report. Without a store, nothing is known of the ranks that are not among `answers`."""
    silent = set(range(world_size)) - {answer.rank for answer in answers}
    where = list(_places(answers, world_size))
    if silent and has_store:
        where.append(f"{ranks_named(silent)}: no answer (ended, killed, frozen, or not watched)")
    elif silent:
        where.append(f"{ranks_named(silent)}: unknown, since the store does not answer")
    causes = list(_causes(answers, silent if has_store else ()))
    sections = {"where": where, "because": causes}
    return "\n".join(
        f"  {'' if position else label:9}{printable(line)}"
        for label, lines in sections.items()
        for position, line in enumerate(lines)
    )


def _grouped(answers: Iterable[Whereabouts], key: Callable[[Whereabouts], K]) -> dict[K, list[Whereabouts]]:
    """Group ranks, the smallest group first: the odd one out is what the reader looks for."""
    groups = defaultdict(list)
    for answer in sorted(answers, key=lambda answer: answer.rank):
        groups[key(answer)].append(answer)
    return dict(sorted(groups.items(), key=lambda item: len(item[1])))


def _named(answers: Iterable[Whereabouts]) -> str:
    return ranks_named(answer.rank for answer in answers)


def _compared(groups: dict[K, list[Whereabouts]]) -> str:
    return listed(groups.items(), _MOST_VALUES, lambda item: f"{item[0]} on {_named(item[1])}")


def _places(answers: Sequence[Whereabouts], world_size: int) -> Iterator[str]:
    groups = list(_grouped(answers, _place).items())
    shown = groups
    if len(groups) > _MOST_PLACES:
        shown = [*groups[: _MOST_PLACES - 1], groups[-1]]
    for place, members in shown:
        yield f"{_named(members)}: {place}" if world_size > 1 else place
        for line in members[0].loading[:_MOST_WORKERS]:
            yield f"  on rank {members[0].rank}, {line}" if len(members) > 1 else f"  {line}"
    if others := [answer for _, members in groups[len(shown) - 1 : -1] for answer in members]:
        yield f"{_named(others)}: in {len(groups) - len(shown)} other places"


def _place(answer: Whereabouts) -> str:
    text = _activity(answer)
    if answer.lines:
        text += f" at {', from '.join(answer.lines)}"
    if answer.begun_at and answer.begun_at != answer.lines:
        text += f"; it was started at {answer.begun_at[0]}"
    return text


def _activity(answer: Whereabouts) -> str:
    if answer.ended is not None and not answer.has_lost_contact:
        return answer.ended
    if answer.left > 0 and answer.collective is None:
        return f"{answer.chore or 'still running'},"
    if answer.collective is not None and answer.in_backward:
        return f"waiting in {answer.collective} in backward()"
    if answer.collective is not None and answer.has_lost_contact and answer.shapes:
        return f"failed in {answer.collective} of {answer.shapes}"
    if answer.collective is not None:
        return f"waiting in {answer.collective}"
    if answer.in_backward:
        return "in backward()"
    if answer.in_loader:
        return "waiting for a batch"
    return answer.chore or "stopped"


def _causes(answers: Sequence[Whereabouts], silent: Collection[int]) -> Iterator[str]:
    present = [answer for answer in answers if answer.ended is None or answer.has_lost_contact]
    waiting = [answer for answer in present if answer.collective is not None or answer.in_backward]
    if not waiting:
        return
    causes = [*_unequal_batches(answers), *_mismatches(waiting)]
    yield from causes
    if gone := [answer for answer in answers if answer.ended is not None and not answer.has_lost_contact]:
        yield f"{_named(gone)} exited while other ranks still needed a collective"
    elsewhere = {answer.rank for answer in present} - {answer.rank for answer in waiting}
    in_collective = [answer for answer in waiting if answer.collective is not None]
    is_waiting = not any(answer.has_lost_contact for answer in answers)
    if in_collective and is_waiting and (absent := elsewhere.union(silent)):
        yield f"{ranks_named(absent)} did not show up in any collective, while the others wait in one"
    counts = _grouped((answer for answer in answers if answer.begun is not None), lambda answer: answer.begun)
    if len(counts) > 1 and not causes and not in_collective:
        yield f"the ranks have started unequal numbers of collectives: {_compared(counts)}"


def _unequal_batches(answers: Sequence[Whereabouts]) -> Iterator[str]:
    """Loaders of unequal lengths are the cause only once one of them has run out."""
    spent = [answer for answer in answers if answer.is_loader_spent]
    if not spent:
        return
    shortest = min(spent, key=lambda answer: answer.drawn)
    alike = [answer for answer in answers if answer.loader_line == shortest.loader_line]
    if all(answer.drawn <= shortest.drawn for answer in alike):
        return
    sizes = _grouped(alike, lambda answer: str(answer.batches or f"at least {answer.drawn}"))
    place = f" at {shortest.loader_line}" if shortest.loader_line else ""
    yield f"the loader{place} has unequal numbers of batches: {_compared(sizes)}"


def _mismatches(waiting: Sequence[Whereabouts]) -> Iterator[str]:
    """Compare the ranks that are in the same collective of one group. In a mismatch their numbers are equal."""
    comparable = [answer for answer in waiting if answer.collective not in POINT_TO_POINT]
    recorded = [answer for answer in comparable if answer.number is not None]
    found = []
    for members in _grouped(recorded, lambda answer: (answer.group, answer.number)).values():
        calls = _grouped(members, _call)
        shapes = _grouped(members, lambda answer: answer.shapes)
        if len(calls) > 1:
            found.append(f"the ranks call different collectives: {_compared(calls)}")
        elif len(shapes) > 1 and members[0].collective in _OF_EQUAL_SHAPES:
            found.append(f"the ranks call {members[0].collective} with unequal shapes: {_compared(shapes)}")
    yield from found[:_MOST_VALUES]
    if found:
        return
    if len({answer.group for answer in recorded}) > 1:
        groups = _grouped(recorded, lambda answer: f"group {answer.group}")
        yield f"the ranks wait on different process groups: {_compared(groups)}"
    passes = _grouped(waiting, lambda answer: answer.backward_passes)
    if len(passes) > 1 and not any(answer.is_loader_spent for answer in waiting):
        yield f"the ranks have started unequal numbers of backward passes: {_compared(passes)}"


def _call(answer: Whereabouts) -> str:
    return f"{answer.collective} in backward()" if answer.in_backward else str(answer.collective)
