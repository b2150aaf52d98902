"""Runs jobs that may never end, in processes of their own, and reads what they print."""

import contextlib
import datetime
import inspect
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

import sapwood as sw
from tests.processes import forked


def line_of(function, mark):
    """The place of the line of `function` that has `mark`, as a report names it."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = [at for at, line in enumerate(lines) if mark in line]
    return f"{Path(inspect.getfile(function)).name}:{first + offset}"


def _main(work, rank, size, folder, hang_after, timeout):
    os.setsid()
    os.chdir(folder)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    os.dup2(os.open(f"{rank}.log", os.O_WRONLY | os.O_APPEND), 2)
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # which imports much, and would be a pause
    block = sw.watch(hang_after=hang_after)
    block.job.is_whole_process = True
    if size > 1:
        dist.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=size, rank=rank)
        dist.barrier()
        if timeout is not None:  # only now, since the ranks may be slow to start
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=timeout))
    try:
        with block:
            work(rank)
    except Exception:
        traceback.print_exc()
    print("left", file=sys.stderr, flush=True)


def printed_by(work, *, until=None, size=1, hang_after=1.0, timeout=None, linger=0.0):
    """What the ranks of `work(rank)` print, up to their end, or up to `linger` seconds after the text `until`."""
    logs = [Path(f"{rank}.log") for rank in range(size)]
    for log in logs:
        log.touch()
    ranks = [forked.Process(target=_main, args=(work, r, size, os.getcwd(), hang_after, timeout)) for r in range(size)]

    def printed():
        return "".join(log.read_text() for log in logs)

    try:
        for process in ranks:
            process.start()
        deadline = time.monotonic() + 90
        while any(process.is_alive() for process in ranks) and not (until and until in printed()):
            assert time.monotonic() < deadline, printed()
            time.sleep(0.1)
        time.sleep(linger)
        print(printed())
        return printed()
    finally:
        for process in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
