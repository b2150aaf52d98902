"""`make gpu`: the tests of tests/device and the guard's and the watch's benchmarks on a CUDA device, as one table."""

import importlib.util
import subprocess
import sys

from benchmarks.__main__ import HEADER, markdown

NEEDED = ["torch", "pytest"]
FROM_TRANSFORMERS = ("GPT-2", "ResNet-18")
MOST_SECONDS_FOR_TESTS = 420


def why_not():
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        return f"{sys.executable} lacks {', '.join(missing)}; run pip install . pytest there, or set PYTHON="
    import torch

    if not torch.cuda.is_available():
        why = "sees no CUDA device" if torch.version.cuda else "was built without CUDA"
        return f"there is no GPU to run on: torch {torch.__version__} in {sys.executable} {why}"
    return None


def run_tests(device):
    """Whether they have passed, and pytest's last line. The details of a failure are printed."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/device", "--device", device]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=MOST_SECONDS_FOR_TESTS)
    except subprocess.TimeoutExpired:
        return False, f"stopped after {MOST_SECONDS_FOR_TESTS} s"
    if done.returncode:
        print(done.stdout, done.stderr)
    return not done.returncode, done.stdout.strip().rpartition("\n")[2]


def table(device, outcome_of_tests):
    from benchmarks import bench_guard, bench_watch

    yield HEADER
    yield f"| The tests of tests/device | | | | | {outcome_of_tests} |"
    for name in bench_guard.WORKLOADS:
        if name in FROM_TRANSFORMERS and importlib.util.find_spec("transformers") is None:
            yield f"| {name} | | | | | left out, since transformers is not installed |"
            continue
        yield markdown(bench_watch.time_row(name, device))
        yield from map(markdown, bench_guard.healthy(name, device))
        yield markdown(bench_guard.fault_time(name, device))


if __name__ == "__main__":
    if reason := why_not():
        sys.exit(f"Nothing was run, since {reason}.")
    import torch

    passed, outcome = run_tests("cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA {torch.version.cuda}\n")
    for line in table("cuda", outcome):
        print(line, flush=True)
    sys.exit(not passed)
