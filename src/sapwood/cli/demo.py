"""Run an ordinary script into a NaN under `sapwood run`, and check a fix on its core."""

import argparse
import os
import re
import shlex
import subprocess
import sys

_SCRIPT = os.path.join(os.path.dirname(__file__), "demo_model.py")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--core-dir", default="cores", help="where the core and its page go (default: cores)")


def run(args: argparse.Namespace) -> int:
    words = ["sapwood", "run", "--core-dir", args.core_dir, _SCRIPT]
    print("This script learns whether two waveforms have the same pitch. It has no line of Sapwood in it.")
    print(f"\n$ {shlex.join(words)}", flush=True)
    output = ""
    with subprocess.Popen(
        [sys.executable, "-m", *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as script:
        for line in script.stdout or ():
            print(line, end="", flush=True)
            output += line
    if script.returncode == 0:
        return 0
    if (shown := re.search(r"sapwood show (.+)", output)) is None:
        raise OSError(f"no core was written to {args.core_dir}; choose another folder with --core-dir")
    _check_a_fix(shlex.split(shown[1])[0])
    return 0


def _check_a_fix(core: str) -> None:
    import torch

    from sapwood import Guard
    from sapwood.cli.demo_model import Siamese

    model = Siamese()
    guard = Guard(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
    print("\nThe core holds the weights and the batch, so a fix can be tried on that one step.")
    for label, eps in (("as it was", 0.0), ("with squared.clamp_min(1e-12)", 1e-12)):
        model.head.distance.eps = eps
        finding = guard.replay(core, lambda batch: model(batch).backward())
        print(f"  {label + ':':32}{'the fault is gone' if finding is None else f'fails again at the {finding.origin}'}")
