"""Processes that start in milliseconds, as forks of one that has imported torch. They share its seed for hashes."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

forked = multiprocessing.get_context("forkserver")
forked.set_forkserver_preload(["torch._dynamo", "pytest", "sapwood.run"])


def in_a_process(fn, *args):
    """What the module-level `fn(*args)` returns or raises in a process of its own."""
    with ProcessPoolExecutor(1, forked) as pool:
        return pool.submit(fn, *args).result()
