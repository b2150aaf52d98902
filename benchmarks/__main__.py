"""`python -m benchmarks [NAME ...]` runs each `bench_NAME.py` in a process of its own and prints one table."""

import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import Row

HEADER = "| Work | Peer | Ratio | 95% interval | Limit | Note |\n|---|---|---|---|---|---|"


def measure(name: str) -> list[Row]:
    return list(importlib.import_module(f"benchmarks.bench_{name}").rows())


def markdown(row: Row) -> str:
    interval = "{:.3f} to {:.3f}".format(*row.interval) if row.interval else ""
    limit = "" if row.limit is None else f"{row.limit:g}" + ("" if row.ratio <= row.limit else " missed")
    return f"| {row.work} | {row.peer} | {row.ratio:.3f} | {interval} | {limit} | {row.note} |"


if __name__ == "__main__":
    known = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"no benchmark named {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    print(HEADER, flush=True)
    for name in sys.argv[1:] or known:
        # Imported by name, so that the new process finds it.
        task = importlib.import_module("benchmarks.__main__").measure
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(*map(markdown, pool.submit(task, name).result()), sep="\n", flush=True)
