"""Runs `sapwood diff` with forked processes in the place of new interpreters, which takes a twentieth of the time."""

import dataclasses
import itertools
import os
import runpy
import sys
import tempfile

from sapwood.diff import inquiry, runs
from sapwood.diff.command import Command
from sapwood.diff.probe import process
from tests.processes import forked


def _run_script(command, plan):
    import torch

    os.chdir(command.folder)
    os.environ.update(runs.environment(command, plan), GLOO_SOCKET_IFNAME="lo")
    output = os.open(runs.output_file(plan.folder), os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    torch.set_num_threads(1)
    sys.argv = command.words[1:]
    process.attach()
    runpy.run_path(sys.argv[0], run_name="__main__")


class Runner:
    def __init__(self, folder):
        self.folder, self.numbers, self.purposes = folder, itertools.count(), []

    def __call__(self, command, plan, purpose):
        plan = dataclasses.replace(plan, folder=os.path.join(self.folder, str(next(self.numbers))))
        os.mkdir(plan.folder)
        self.purposes.append(purpose)
        child = forked.Process(target=_run_script, args=(command, plan))
        child.start()
        child.join()
        return runs.Run(plan, child.exitcode)


def diff(a, b=None, steps=20):
    with tempfile.TemporaryDirectory() as folder:
        return inquiry.compare(Command.parse(a), Command.parse(b or a), steps, Runner(folder))
