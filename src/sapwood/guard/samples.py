"""Adds the guilty samples to a finding. Ranks that share the step replay each part of the batch together."""

import dataclasses
import functools
import pickle
from typing import Any

import numpy as np
from torch import Tensor

from sapwood import _ranks, tree
from sapwood.guard.batch import Batch
from sapwood.guard.damage import Damage
from sapwood.guard.finding import Finding
from sapwood.guard.inputs import Arguments
from sapwood.guard.live import Live
from sapwood.guard.replay import Stage
from sapwood.guard.rows import BUDGET, Search, Verdict
from sapwood.guard.taint import Origin
from sapwood.tree.walk import flatten

_READINGS = 2
"""How many ways of reading the arguments as rows are tried."""


def with_samples(finding: Finding, live: Live, stage: Stage, origin: Origin, damage: list[Damage]) -> Finding:
    """`finding` with its rows and their description, on the rank at fault. Every other rank must `assist`."""
    try:
        batch, verdict = _search(live, stage, origin, damage)
        samples = batch.describe(verdict.rows, live.caption) if batch and verdict.rows else []
    except Exception as error:  # arguments of a kind that cannot be taken apart
        verdict, samples = Verdict(None, f"not known, since the search raised {error!r}"), []
    if live.attempt.shared:
        _ranks.gather(None)
    return dataclasses.replace(finding, rows=verdict.rows, samples=(*samples, *filter(None, [verdict.note])))


def assist(live: Live, stage: Stage, rank: int) -> None:
    """Replay the parts that `rank` replays. With the same data, all make the same collectives, or raise alike."""
    while (part := _ranks.gather(None)[rank]) is not None:
        stage.replay([], arguments=_unpacked(part, live.inputs.kept()), blame=False)


def _search(live: Live, stage: Stage, origin: Origin, damage: list[Damage]) -> tuple[Batch | None, Verdict]:
    budget, first = BUDGET, None

    def fails(batch: Batch, rows: list[int], exactly: bool) -> bool | None:
        part = batch.take(rows)
        if live.attempt.shared:
            _ranks.gather(_packed(part))
        outcome = stage.replay(damage, arguments=part, blame=exactly)
        if outcome.error:
            return None
        if not exactly or outcome.hop is None:
            return bool(outcome.damage)
        found = outcome.hop.origin  # in a list of samples, an input's path changes with its place
        return (found.phase, found.site) == (origin.phase, origin.site)

    for batch in Batch.readings(live.inputs.kept())[:_READINGS]:
        suspects = batch.bad_rows(origin.leaf or "", masks=origin.deliberate) if origin.phase == "input" else None
        if origin.phase == "input" and not suspects:
            break
        if live.every_op:  # such a step is not run again
            return batch, Verdict(suspects)
        search = Search(batch.size, functools.partial(fails, batch), budget)
        verdict = search.run(suspects)
        if verdict.rows:
            return batch, verdict
        budget, first = budget - search.spent, first or verdict
        if not verdict.everywhere:  # else the guilty sample may lie in a part that was left whole
            break
    return None, first or Verdict()


def _packed(arguments: Arguments) -> bytes:
    """The arguments for another rank: data as it is, and a gap for anything else, such as the model."""

    def pack(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to("cpu", copy=True).requires_grad_(leaf.requires_grad)
        return leaf if isinstance(leaf, str | bytes | int | float | np.ndarray | np.generic) else Ellipsis

    return pickle.dumps(tree.map(pack, arguments))


def _unpacked(part: bytes, own: Arguments) -> Arguments:
    """What `_packed` made on another rank of this job, with this rank's devices and its own objects in the gaps."""
    mine = dict(tree.items(own))
    anywhere = next((leaf for leaf in mine.values() if isinstance(leaf, Tensor)), None)
    leaves, spec = flatten(pickle.loads(part))
    for index, (path, leaf) in enumerate(zip(spec.paths(), leaves, strict=True)):
        if leaf is Ellipsis:
            leaves[index] = mine.get(path)
        elif isinstance(leaf, Tensor):
            leaves[index] = leaf.to(getattr(mine.get(path, anywhere), "device", "cpu"))
    arguments: Arguments = spec.unflatten(leaves)
    return arguments
