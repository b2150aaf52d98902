"""Run a function on real gloo ranks."""

import datetime
import gc
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from tests.processes import forked


def _main(rank, world_size, folder, fn, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.seed()  # forks would share their random states, and so agree by luck
    np.random.seed()
    gc.freeze()  # as in conftest.py; each diagnosis walks the heap too
    for name in {"record_event", "wait_event"} - set(dir(torch.cpu.Stream)):  # FSDP2 calls them; torch 2.6 lacks them
        setattr(torch.cpu.Stream, name, lambda *_: None)
    try:
        dist.init_process_group(
            "gloo", f"file://{folder}/rendezvous", datetime.timedelta(seconds=90), world_size=world_size, rank=rank
        )
        outcome = True, fn(rank, *args)
        dist.barrier()
        dist.destroy_process_group()
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))


def on_ranks(fn, *args, world_size=2, timeout=240, context=forked):
    """What the module-level `fn(rank, *args)` returns on each rank. A failure or a hang fails the test."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=_main, args=(r, world_size, folder, fn, args)) for r in range(world_size)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
        files = [Path(folder, str(r)) for r in range(world_size)]
        outcomes = [pickle.loads(f.read_bytes()) if f.exists() else (False, "hung or crashed") for f in files]
    failures = [f"rank {r}: {value}" for r, (ok, value) in enumerate(outcomes) if not ok]
    assert not failures, "\n".join(failures)
    return [value for _, value in outcomes]


def torchrun(folder, monkeypatch):
    """Python's arguments for two ranks under torchrun, which meet in a file and so listen on no port."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={folder}/agent", "--rdzv-conf=store_type=file"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting]
