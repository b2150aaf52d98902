"""Explains the errors that tell of a lost worker, a lost rank, or a parameter that DDP has waited for in vain."""

import re
import signal
import time
import traceback
from collections.abc import Iterator

from torch import nn

from sapwood import _ranks, _stacks, _torch
from sapwood._observe.frames import variables_of
from sapwood._text import listed, printable
from sapwood.watching.stalls import report, roll, whereabouts
from sapwood.watching.stalls.progress import Activity
from sapwood.watching.stalls.roll import Roll
from sapwood.watching.stalls.whereabouts import Whereabouts
from sapwood.watching.stalls.workers import Worker, Workers

_DEAD_WORKERS = re.compile(r"DataLoader worker \(pid(?:\(s\))? ([\d, ]+)\) (?:is killed by signal: ([^.]+))?")
_SLOW_WORKERS = "DataLoader timed out"
_UNUSED = re.compile(r"Parameter indices which did not receive grad for rank \d+:([\d ]+)(\.\.\.)?")
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|(Read|Write|writev) (error )?\[.*\]:\d+|Broken pipe")
_TIMED_OUT = re.compile(r"Timed out waiting \d+ms for")
"""These two are gloo's wordings."""

_MOST_NAMES = 12
_DYING = 0.5
"""Seconds for a worker to end, whose connection has broken already."""


def of_workers(error: BaseException, workers: Workers) -> str | None:
    """Say what the workers were loading, if `error` comes of their death or of the loader's timeout."""
    if str(error).startswith(_SLOW_WORKERS):
        return "; ".join(workers.at_work()) or None
    deaths: dict[int | None, str] = {}
    for each in _chain(error):
        if found := _DEAD_WORKERS.search(str(each)):
            how = f"was killed by a signal ({found[2]})" if found[2] else "died"
            deaths.update(dict.fromkeys(map(int, found[1].split(",")), how))
    is_cut_off = isinstance(error, OSError | EOFError) and _stacks.is_in_loader(_stacks.stack_of_error(error))
    lines = []
    for worker in workers.started:
        if worker.pid in deaths or is_cut_off:
            death = _death_of(worker) or deaths.get(worker.pid)
            if death is not None:
                doing = worker.slot.doing() or "between two batches"
                lines.append(f"the loader's worker {worker.number} (pid {worker.pid}) {death} while it was {doing}")
    return "; ".join(lines) or None


def _death_of(worker: Worker) -> str | None:
    process = worker.process()
    if process is None:
        return None
    process.join(_DYING)
    if not process.exitcode:
        return None
    if process.exitcode > 0:
        return f"exited with status {process.exitcode}"
    return f"was killed by {signal.Signals(-process.exitcode).name}"


def of_unused_parameters(error: BaseException) -> str | None:
    """Name the parameters that DDP's error only numbers."""
    found = _UNUSED.search(str(error))
    if found is None:
        return None
    selves = [variables_of(frame).get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    ddp = next((each for each in reversed(selves) if isinstance(each, nn.parallel.DistributedDataParallel)), None)
    if ddp is None:
        return None
    names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
    parameters = _torch.reduced_parameters(ddp)
    unused = [names[id(parameters[int(number)])] for number in found[1].split()]
    return (
        f"on rank {_ranks.rank()}, these parameters got no gradient after the last forward pass, and DDP waits for "
        f"them: {listed(unused, _MOST_NAMES, printable)}. Use them in the loss, freeze them before DDP wraps the "
        "model, or pass find_unused_parameters=True"
    )


def tells_of_another_rank(error: BaseException | None) -> bool:
    """Tell whether `error` is that of a collective whose peer has gone, or has not come in time."""
    if not isinstance(error, RuntimeError) or "gloo" not in str(error).lower():
        return False
    return bool(_LOST_PEER.search(str(error)) or _TIMED_OUT.search(str(error)))


def of_ranks(error: BaseException | None, ended: str, progress: Activity) -> str | None:
    """Leave word of how this rank has ended. If `error` only tells of another rank, find out which, and say so."""
    if _ranks.world_size() == 1:
        return None
    if error is None and roll.is_hosted_by_rank_0():
        return None  # rank 0 may have ended too, and torch would print the failed request
    stack = [] if error is None else _stacks.stack_of_error(error)
    has_lost_contact = tells_of_another_rank(error)
    has_timed_out = has_lost_contact and bool(_TIMED_OUT.search(str(error)))
    own = whereabouts.of_this_rank(stack, progress, ended=ended, has_lost_contact=has_lost_contact)
    ranks = Roll()
    try:
        ranks.sign_off(own)
        return _inquest(ranks, has_timed_out) if has_lost_contact else None
    except OSError:
        if has_lost_contact and roll.is_hosted_by_rank_0():
            return "another rank was lost, which caused this error. The store, hosted by rank 0, is unreachable too"
        return None


def _inquest(ranks: Roll, has_timed_out: bool) -> str | None:
    """Have the first rank that comes here call the roll, and the others wait for what it finds."""
    size = _ranks.world_size()
    pause = roll.interval(size)
    seconds = 2 * pause + 3  # two looks of a rank that still waits in its collective
    if not ranks.is_first("inquest"):
        end = time.monotonic() + 2 * seconds
        while (verdict := ranks.posted("verdict")) is None and time.monotonic() < end:
            time.sleep(pause / 2)
    else:
        latest = ranks.latest()
        call = ranks.open(latest) or roll.RollCall(latest.number + 1)
        verdict = _verdict(ranks.collect(call, size, seconds, time.sleep), size, has_timed_out)
        ranks.post("verdict", verdict.partition("\n")[0])
    if _ranks.rank() == 0 and roll.is_hosted_by_rank_0():
        time.sleep(pause)  # for the others to read it
    return verdict


def _verdict(answers: list[Whereabouts], size: int, has_timed_out: bool) -> str:
    silent = set(range(size)) - {answer.rank for answer in answers}
    gone = [answer for answer in answers if answer.ended is not None and not answer.has_lost_contact]
    if gone:
        place = f" at {gone[0].lines[0]}" if gone[0].lines else ""
        headline = f"rank {gone[0].rank} {gone[0].ended}{place}, which caused this error"
    elif has_timed_out:
        headline = "a collective has timed out"
    elif len(silent) == 1:
        headline = f"{report.ranks_named(silent)} died without reporting an error, which caused this error"
    elif silent:
        headline = f"{report.ranks_named(silent)} do not answer; the loss of one or more of them caused this error"
    else:
        headline = "the ranks have lost contact, though all of them are alive"
    return f"{headline}\n\n{report.describe(answers, size)}"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
