"""The time of `sapwood diff` on GPT-2 small, over one plain run of the script. Each row is a single measurement."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import Row

SCRIPT = str(Path(__file__).with_name("diff_script.py"))


def timed(*words):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    return time.perf_counter() - start, done.stdout


def rows():
    plain = [timed(SCRIPT)[0]]
    for work, step, limit in (("the same bits", None, 3), ("a difference in step 0", 0, 10), ("in step 15", 15, 10)):
        other = SCRIPT if step is None else f"{SCRIPT} {step}"
        seconds, printed = timed("-m", "sapwood", "diff", "--json", SCRIPT, other)
        verdict = json.loads(printed)
        assert (verdict["verdict"], verdict["step"]) == ("same" if step is None else "differ", step), verdict
        plain.append(timed(SCRIPT)[0])
        peer = statistics.mean(plain[-2:])
        note = f"peer {peer:.0f} s" + (f"; found at {verdict['name']}" if verdict["name"] else "")
        yield Row(f"GPT-2 small, 20 steps: {work}", "one plain run", seconds / peer, None, limit, note)
