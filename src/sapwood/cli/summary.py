"""The last lines of a watched process: the pages of its cores, and what was found."""

import contextlib
import os
import sys

from sapwood import _files
from sapwood._text import counted
from sapwood.guard import Core, Finding
from sapwood.guard.history import divergence
from sapwood.watching import Watch


def sum_up(watch: Watch, rank: int, has_raised: bool) -> None:
    """`rank` is that of a process which never trained with others."""
    known = watch.loop.members.rank
    rank, own = rank if known is None else known, [each for each in watch.guard.findings if known in (None, each.rank)]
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
    own = f"the script's own guard watched {counted(watch.own_steps, 'step')}" * bool(watch.own_steps)
    if not (loop.updates or loop.backward_passes or guard.findings or loop.gave_up):
        return f"{own or 'saw no training: the main thread made no backward pass and no update'}."
    steps = {"fault": [each.step for each in guard.findings], "spike": [each.step for each in guard.spikes]}
    found = [
        f"{counted(len(at), noun)} ({'the last ' * (len(at) > 1)}at step {at[-1]})" for noun, at in steps.items() if at
    ]
    found += ["a loss that ends far above its earlier level"] * has_risen
    parts = [f"watched {counted(loop.updates, 'update')}", f"found {' and '.join(found) or 'no fault'}", own]
    return "; ".join(filter(None, [*parts, loop.gave_up and f"then stopped watching: {loop.gave_up}"])) + "."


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
