"""Writing cores into a folder, and keeping the newest."""

import contextlib
import dataclasses
import itertools
import linecache
import os
import platform
import posixpath
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood import _files, _torch, tree
from sapwood._state import encoding
from sapwood._state import file as stored
from sapwood._state import objects as states
from sapwood._version import __version__
from sapwood.guard import core
from sapwood.guard.finding import Finding, noted
from sapwood.guard.replay import Outcome, Stage
from sapwood.guard.subject import Subject, parameters_of, plain_attributes
from sapwood.program.formats import saved
from sapwood.program.record import Block, Record
from sapwood.tree.paths import Path, dotted

_NAME = re.compile(r"step-(\d+)(?:-rank-\d+)?(?:-(\d+))?")
_CONTEXT = 8
"""How many source lines are kept on each side of one that the finding names."""


@dataclass(frozen=True)
class Folder:
    """Where cores go, and how many stay."""

    path: str
    keep: int

    def dump(self, stage: Stage, finding: Finding, outcome: Outcome, held: dict[str, Any], name: str) -> Finding:
        """`finding` with the path of its core, or with the reason why there is none. `held` is from `gather`."""
        try:
            content, lost = _content(stage, finding, outcome, held)
            if lost:
                note = f"the core lacks what cannot be stored: {', '.join(lost[:4])}{', ...' * (len(lost) > 4)}"
                finding = noted(finding, note)
            content["finding"] = {k: v for k, v in vars(finding).items() if k != "core_path"}
            path = self._write(content, name)
        except Exception as error:  # whatever goes wrong here, the finding matters more
            note = f"no core was written to {self.path}: {error}"
            return noted(finding, note)
        with contextlib.suppress(OSError):
            self._prune(posixpath.basename(path))
        return dataclasses.replace(finding, core_path=core.location(path))

    def _write(self, content: dict[str, Any], name: str) -> str:
        fs, folder = _files.resolve(self.path)
        for count in itertools.count(1):
            base = name if count == 1 else f"{name}-{count}"
            if not fs.exists(posixpath.join(folder, base)):
                path = posixpath.join(self.path, base)
                try:
                    stored.write(path, core.KIND, core.VERSION, content, overwrite=False)
                    return path
                except FileExistsError:
                    if not fs.exists(posixpath.join(folder, base)):  # it is the folder's name that a file has
                        raise
        raise AssertionError("unreachable")

    def _prune(self, newest: str) -> None:
        fs, folder = _files.resolve(self.path)
        _files.remove_dead_partials(self.path, _NAME)
        older = []
        for file in fs.ls(folder, detail=False):
            base = posixpath.basename(file)
            match = _NAME.fullmatch(base)
            if match and base != newest and stored.kind_of(posixpath.join(self.path, base)) == core.KIND:
                older.append((_modified(fs, file), int(match[1]), int(match[2] or 0), file))
        for *_, file in sorted(older, reverse=True)[self.keep - 1 :]:
            fs.rm_file(file)


def gather(subject: Subject, *, mine: bool | None) -> dict[str, Any]:
    """The states for a core; None for an object that will not give its state.

    To make sharded tensors whole, every rank calls this, and says whether the core is `mine`. With None, no other
    rank takes part and they stay as they are.
    """

    def whole(leaf: Any) -> Any:
        if not _torch.is_sharded(leaf):
            return leaf
        full = leaf.detach().full_tensor()
        return full.cpu() if mine else None

    held: dict[str, Any] = {}
    for name, value in core.stateful_objects(subject).items():
        held[name] = None
        with contextlib.suppress(Exception):  # ZeroRedundancyOptimizer, for one, must be consolidated first
            held |= states.capture({name: value})
    return dict(tree.map(whole, held)) if mine is not None and any(map(_torch.is_sharded, tree.leaves(held))) else held


def _content(stage: Stage, finding: Finding, outcome: Outcome, held: dict[str, Any]) -> tuple[Any, list[str]]:
    """The core, encoded, and the paths of what it lacks."""
    subject = stage.subject
    args, kwargs = stage.inputs.kept()
    birth = outcome.hop.origin.birth if outcome.hop and finding.reproduced else None
    names = {id(parameter): name for name, parameter in subject.named_parameters()}
    in_models = {id(parameter) for model in subject.models for parameter in model.parameters()}
    content = {
        "args": args,
        "kwargs": kwargs,
        "devices": {dotted(p): str(t.device) for p, t in tree.items((args, kwargs)) if isinstance(t, Tensor)},
        "states": held,
        "random": stage.entry.random,
        "training": {prefix: module.training for prefix, module in subject.named_modules()},
        "carried": {prefix: found for prefix, module in subject.named_modules() if (found := _carried(module))},
        "loose": [
            {index: p for index, p in enumerate(parameters_of(optimizer)) if id(p) not in in_models}
            for optimizer in subject.optimizers
        ],
        "defaults": [optimizer.defaults for optimizer in subject.optimizers],
        "gradients": {names[id(p)]: gradient for p, gradient in stage.gradients if not _torch.is_sharded(gradient)},
        "overflowed": stage.overflowed,
        "origin": birth
        and {"operator": str(birth.operator), "args": birth.args, "kwargs": birth.kwargs, "named": birth.named},
        "program": saved.write(outcome.program or Record((Block(0),), "trace")),
        "way": outcome.way if finding.reproduced else [],
        "sources": _sources(finding, outcome),
        "versions": {
            "sapwood": __version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
    }
    roles = {id(value): name for name, value in core.stateful_objects(subject).items()}
    stand_ins, lost = [], [f"the state of {name}" for name, state in held.items() if state is None]

    def refused(path: Path, value: Any) -> str:
        stand_ins.append(core.stand_in(roles.get(id(value), type(value).__name__)))
        if id(value) not in roles:
            lost.append(f"{dotted(path)} ({type(value).__name__})")
        return stand_ins[-1]

    return encoding.encode(content, refused=refused) | {"stand_ins": stand_ins}, lost


def _carried(module: torch.nn.Module) -> dict[str, Any]:
    """A module's own tensors that its `state_dict` leaves out."""
    buffers = _torch.members(module)[2]
    return {name: buffers[name] for name in _torch.unsaved_buffers(module) if name in buffers} | plain_attributes(
        module
    )


def _sources(finding: Finding, outcome: Outcome) -> dict[str, dict[int, str]]:
    places = [(finding.file, finding.line)]
    site = outcome.hop and outcome.hop.origin.site
    if site and site.inner:
        places.append((site.inner.file, site.inner.line))
    sources: dict[str, dict[int, str]] = {}
    for file, line in places:
        if file and line:
            around = {n: linecache.getline(file, n) for n in range(max(1, line - _CONTEXT), line + _CONTEXT + 1)}
            sources.setdefault(file, {}).update({n: text.rstrip() for n, text in around.items() if text})
    return sources


def _modified(fs: Any, file: str) -> float:
    if "file" in fs.protocol:
        return os.stat(file).st_mtime_ns
    try:
        return float(fs.modified(file).timestamp())
    except NotImplementedError:
        return 0  # the step numbers decide
