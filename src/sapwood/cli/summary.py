"""The last lines of a watched process: the pages of its cores, and what was found."""

import contextlib
import os
import sys

from sapwood import _files
from sapwood._text import counted, plural
from sapwood.guard import Core, Finding
from sapwood.guard.history import divergence
from sapwood.watching import Watch


def sum_up(watch: Watch, rank: int, has_raised: bool) -> None:
    """Draw the pages and print the last lines. `rank` is that of a process which never trained with others."""
    own = watch.guard.findings
    if (known := watch.loop.peers.rank) is not None:
        rank, own = known, [finding for finding in own if finding.rank == known]
    with contextlib.suppress(ValueError, OSError):  # the script may have closed either stream
        sys.stdout.flush()
        for finding in own:
            if finding.core_path is not None and (page := _page(finding)):
                print(f"sapwood: {page}", file=sys.stderr)
        if rank == 0 or own:
            is_told = any(finding.diverged_since is not None for finding in watch.guard.findings[-1:])
            if rise := [] if is_told else divergence.at_the_end(watch.guard.history, has_raised):
                print(f"sapwood: {'; '.join(rise)}.", file=sys.stderr)
            print(f"sapwood: {_summary(watch, bool(rise))}", file=sys.stderr)


def _summary(watch: Watch, has_risen: bool) -> str:
    guard, loop = watch.guard, watch.loop
    parts = []
    if loop.updates or loop.backward_passes or guard.findings or loop.gave_up:
        parts = [f"watched {counted(loop.updates, 'update')}", f"found {_found(watch, has_risen)}"]
    if loop.steps_of_others:
        parts.append(f"the script's own guard watched {counted(loop.steps_of_others, 'step')}")
    parts += [f"left some steps alone: {reason}" for reason in loop.missed]
    if loop.gave_up:
        parts.append(f"then stopped watching: {loop.gave_up}")
    return "; ".join(parts or ["saw no training: the main thread made no backward pass and no update"]) + "."


def _found(watch: Watch, has_risen: bool) -> str:
    guard, found = watch.guard, []
    if stopped := [finding.step for finding in guard.findings if not finding.survived]:
        found.append(_count_with_step(stopped, "fault"))
    if survived := guard.driver.survivals.count:
        explained = [str(finding.step) for finding in guard.findings if finding.survived]
        where = f" (explained at {plural(len(explained), 'step')} {', '.join(explained)})" if explained else ""
        found.append(f"{counted(survived, 'fault')} that the run went on from{where}")
    if guard.spikes:
        found.append(_count_with_step([spike.step for spike in guard.spikes], "spike"))
    if has_risen:
        found.append("a loss that ends far above its earlier level")
    return " and ".join(found) or "no fault"


def _count_with_step(steps: list[int], noun: str) -> str:
    which = "the last at" if len(steps) > 1 else "at"
    return f"{counted(len(steps), noun)} ({which} step {steps[-1]})"


def _page(finding: Finding) -> str | None:
    from sapwood.guard import page

    path = os.fspath(finding.core_path or "")
    try:
        if not _files.exists(path):  # newer ones have taken its place
            return None
        page.draw(Core.load(path), f"{path}.html")
    except (ImportError, OSError, ValueError) as error:
        return f"no page was drawn for {path}: {error}"
    return f"open {path}.html to see step {finding.step} on its graph."
