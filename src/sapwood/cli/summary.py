"""The last lines of a watched process: how the script ended, and what was found."""

from sapwood._text import counted, plural
from sapwood.guard import NonFiniteError
from sapwood.guard.history import divergence
from sapwood.watching import Watch

_LEAST_SHARE_OF_WAITING = 1 / 3
"""Waiting for data is reported when it takes more than this share of the loop's time."""
_LEAST_WAITING = 1.0
"""Seconds. A shorter wait is not worth a word, whatever its share."""


def last_lines(watch: Watch, rank: int, *, has_delegated: bool) -> list[str]:
    """Give nothing for a rank after the first that has nothing of its own to say."""
    job, findings = watch.job, watch.guard.findings
    own = list(findings)
    if (known := watch.loop.peers.rank) is not None:
        rank, own = known, [finding for finding in findings if finding.rank == known]
    has_own_ending = not job.ending.is_normal and job.ending.words != f"raised {NonFiniteError.__name__}"
    if rank != 0 and not (own or job.stalls or has_own_ending):
        return []
    subject = f"rank {rank}" if rank or known is not None else "the script"
    if has_delegated and not watch.loop.updates:
        return [f"{subject} {job.ending.words}; the processes that it started were watched separately."]
    rise = []
    if not findings or findings[-1].diverged_since is None:
        rise = divergence.at_the_end(watch.guard.history, job.ending.has_raised)
    lines = [f"{'; '.join(rise)}."] if rise else []
    return [*lines, "; ".join(_summary(watch, subject, bool(rise))) + "."]


def _summary(watch: Watch, subject: str, has_risen: bool) -> list[str]:
    loop, job = watch.loop, watch.job
    found = _found(watch, has_risen)
    has_trained = loop.updates or loop.backward_passes
    parts = []
    if has_trained or found or loop.gave_up:
        parts.append(f"watched {counted(loop.updates, 'update')}")
        if found or job.ending.is_normal:
            parts.append(f"found {found or 'no fault'}")
    if loop.steps_of_others:
        parts.append(f"the script's own guard watched {counted(loop.steps_of_others, 'step')}")
    parts += [f"did not watch some steps: {reason}" for reason in loop.missed]
    if loop.gave_up:
        parts.append(f"then stopped watching: {loop.gave_up}")
    if not parts and job.ending.is_normal:
        return ["saw no training: the main thread made no backward pass and no update"]
    if not parts and not job.progress.events:
        return ["saw no training", f"{subject} {job.ending.words}"]
    if not job.ending.is_normal:
        parts.insert(0, f"{subject} {job.ending.words} at {job.step_named(job.step)}")
    elif job.step_named(job.step) != f"step {job.step}":
        parts.insert(0, f"{subject} ended at {job.step_named(job.step)}")
    waited, looped = job.progress.waited, job.progress.looped
    if loop.updates and waited > max(_LEAST_WAITING, _LEAST_SHARE_OF_WAITING * looped):
        parts.append(f"the loop spent {waited / looped:.0%} of its time waiting for data")
    return parts


def _found(watch: Watch, has_risen: bool) -> str:
    guard, found = watch.guard, []
    if stopped := [finding.step for finding in guard.findings if not finding.survived]:
        found.append(_count_with_step(watch, stopped, "fault"))
    if survived := guard.driver.survivals.count:
        explained = [str(finding.step) for finding in guard.findings if finding.survived]
        where = f" (explained at {plural(len(explained), 'step')} {', '.join(explained)})" if explained else ""
        found.append(f"{counted(survived, 'fault')} that did not stop the run{where}")
    if guard.spikes:
        found.append(_count_with_step(watch, [spike.step for spike in guard.spikes], "spike"))
    if watch.job.stalls:
        found.append(_count_with_step(watch, watch.job.stalls, "stall"))
    if has_risen:
        found.append("a loss that ends far above its earlier level")
    return " and ".join(found)


def _count_with_step(watch: Watch, steps: list[int], noun: str) -> str:
    which = "the last at" if len(steps) > 1 else "at"
    return f"{counted(len(steps), noun)} ({which} {watch.job.step_named(steps[-1])})"
