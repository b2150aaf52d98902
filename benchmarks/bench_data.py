"""Reading a manifest: beside csv.DictReader with pydantic, and at ten times the rows."""

import csv
import multiprocessing
import random
import resource
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, make_dataclass, replace
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks.harness import Row, compare
from sapwood.data import DataclassFieldCaster, read_csv

ROWS = 200_000
PEER = "csv.DictReader + pydantic TypeAdapter"


@dataclass
class Clip:
    label: str
    video_id: str
    start: float
    frames: int
    split: str
    is_cc: bool


FIELDS = list(Clip.__annotations__.items())
FrozenClip = make_dataclass("FrozenClip", FIELDS, frozen=True)
CastingClip = make_dataclass("CastingClip", FIELDS, bases=(DataclassFieldCaster,), frozen=True)


def with_pydantic(path: Path, adapter: TypeAdapter) -> list[object]:
    with path.open(newline="") as file:
        return adapter.validate_python(csv.DictReader(file))


def manifest(path: Path, count: int) -> Path:
    rng = random.Random(0)
    with path.open("w") as file:
        file.write("label,video_id,start,frames,split,is_cc\n")
        for _ in range(count):
            file.write(
                f"action {rng.randrange(400)},{rng.getrandbits(44):011x},{rng.uniform(0, 600):.3f},"
                f"{rng.randrange(3000)},{rng.choice(['train', 'val'])},{rng.getrandbits(1)}\n"
            )
    return path


def peak_bytes(path: Path) -> int:
    """How far the memory of a forked process rises above where it began. Tracing allocations would take minutes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_rise, path).result()


def _rise(path: Path) -> int:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    read_csv(path, Clip)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * (1 if sys.platform == "darwin" else 1024)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        small, large = manifest(Path(folder, "small.csv"), ROWS), manifest(Path(folder, "large.csv"), 10 * ROWS)
        small_peak, peak = peak_bytes(small), peak_bytes(large)  # first, while there is no freed memory to reuse

        # pydantic does its own casting, so it gets a class that does none.
        cases = ("", Clip, Clip), (", frozen", FrozenClip, FrozenClip), (", frozen caster", CastingClip, FrozenClip)
        for case, row_type, peers_type in cases:
            ours = partial(read_csv, small, row_type)
            theirs = partial(with_pydantic, small, TypeAdapter(list[peers_type]))
            assert list(map(vars, ours())) == list(map(vars, theirs()))
            yield compare(f"read_csv, 200,000 rows of six columns{case}", ours, PEER, theirs, limit=0.9, pairs=12)

        # The ten results are kept, so that both sides ask the system for as much memory.
        growth = compare(
            "read_csv, 2 million rows: time",
            lambda: read_csv(large, Clip),
            "200,000 rows, ten times",
            lambda: [read_csv(small, Clip) for _ in range(10)],
            limit=1.25,
            pairs=2,
        )
        yield replace(growth, interval=None)  # too few pairs for one

        yield Row(
            "read_csv, 2 million rows: peak memory",
            "ten times that of 200,000 rows",
            peak / (10 * small_peak),
            limit=1.1,
            note=f"{peak / (10 * ROWS):.0f} bytes a row",
        )
