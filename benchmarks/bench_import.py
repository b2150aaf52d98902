"""What importing Sapwood adds to importing torch, in new processes."""

import compileall
import statistics
import subprocess
import sys

import sapwood
from benchmarks.harness import Row

TIMED = """
from time import perf_counter
start = perf_counter()
import torch
middle = perf_counter()
{}
print(middle - start, perf_counter() - middle)
"""


def rows():
    compileall.compile_dir(sapwood.__path__[0], quiet=1)  # as an installation does
    for statement in ("import sapwood", "from sapwood import Guard", "from sapwood import *"):
        runs = [subprocess.check_output([sys.executable, "-c", TIMED.format(statement)]).split() for _ in range(9)]
        torch, added = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
        limit = round(1 + 0.15 / torch, 3) if statement == "import sapwood" else None
        yield Row(
            f"`{statement}`", "`import torch`", 1 + added / torch, None, limit, f"adds {added:.3f} s to {torch:.2f} s"
        )
