"""Collects what a core holds, and has it written."""

import contextlib
import dataclasses
import linecache
import logging
import platform
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood import _torch, tree
from sapwood._loop.index import parameters_of
from sapwood._loop.training import Training, plain_attributes
from sapwood._observe.calls import Call
from sapwood._ranks import Group, on_any
from sapwood._state import encoding
from sapwood._state import objects as states
from sapwood._state.names import plain_name
from sapwood._text import listed, printable
from sapwood._version import __version__
from sapwood.guard.blame.taint import OriginCall
from sapwood.guard.blame.trace import Trace
from sapwood.guard.core import contents
from sapwood.guard.core.folder import Folder
from sapwood.guard.finding import Finding, noted
from sapwood.guard.options import CoreWeights
from sapwood.guard.replay.replayer import Replayer
from sapwood.guard.step.record import StepRecord
from sapwood.program.formats import saved
from sapwood.program.record import Block, Record
from sapwood.tree.paths import Path, dotted
from sapwood.tree.walk import flatten

_logger = logging.getLogger("sapwood")

_SMALL_BYTES = 4096
"""A frozen parameter of up to this size is stored, since its checksum would save next to nothing."""

_CONTEXT = 8
"""How many source lines are kept on each side of one that the finding names."""


class Evidence(NamedTuple):
    """What was found. `whole` is from `gather`."""

    trace: Trace
    origin: OriginCall | None
    refused: Call | None
    whole: dict[str, Any]


class CoreDirectory:
    """Writes the cores of one guard into `path`, and warns at once if it will not be able to.

    The first core and the newest `keep` stay. `weights` says which they hold, and `history` gives the run's history in
    its stored form.
    """

    def __init__(self, path: str, keep: int, weights: CoreWeights, history: Callable[[], str] = str) -> None:
        self.path = path
        self._weights = weights
        self._history = history
        self._folder = Folder(path, keep)
        try:
            self._folder.check()
        except Exception as error:  # each store has its own errors, and a healthy run needs no core
            reason = getattr(error, "strerror", None) or error
            _logger.warning(
                "Sapwood: cores cannot be written to %s (%s). A fault will be explained but not saved; "
                "choose another folder with core_dir= or --core-dir.",
                printable(path),
                printable(str(reason)),
            )

    def write(self, name: str, finding: Finding, record: StepRecord, evidence: Evidence) -> Finding:
        """Write a core, and give `finding` with its path or with the reason why there is none.

        A core that `finding` already has is replaced.
        """
        try:
            replayer = Replayer.of(record)
            with replayer.rewound():
                content, lost = _content(replayer, finding, evidence, self._weights)
                if lost:
                    finding = noted(finding, f"the core lacks what cannot be stored: {listed(lost, 4)}")
                content["history"] = self._history()
                content["finding"] = _stored_finding(finding)
                if finding.core_path is not None:
                    self._folder.replace(finding.core_path, content)
                    return finding
                location = self._folder.add(name, content)
        except Exception as error:  # whatever goes wrong here, the finding matters more
            if finding.core_path:
                return noted(finding, f"the core could not be updated: {error}")
            return noted(finding, f"no core was written to {self.path}: {error}")
        return dataclasses.replace(finding, core_path=location)

    def gather(self, training: Training, group: Group, *, mine: bool) -> dict[str, Any]:
        """Make the states' sharded tensors whole, by their paths. Every rank calls this; one gets them.

        A rank that fails says so before the next collective. The core then lacks the rest.
        """
        whole: dict[str, Any] = {}
        shards, failed = [], True
        with contextlib.suppress(Exception):
            shards = [(dotted(path), leaf) for path, leaf in tree.items(_states(training)) if _torch.is_sharded(leaf)]
            failed = False
        if len(set(group.gather(None if failed else len(shards)))) > 1:
            return whole
        for path, leaf in shards:
            try:
                torch.empty((2, *leaf.shape), dtype=leaf.dtype, device=leaf.device)  # what gathering will take
                room = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu") if mine else None
            except (RuntimeError, MemoryError):
                failed = True
            if on_any(group, failed)[0]:
                break
            full = leaf.detach().full_tensor()
            if room is not None:
                whole[path] = room.copy_(full)
        return whole


def _states(training: Training) -> dict[str, Any]:
    """Capture each object's state, or None if it will not give one."""
    held: dict[str, Any] = {}
    for name, value in contents.stateful_objects(training).items():
        held[name] = None
        with contextlib.suppress(Exception):  # ZeroRedundancyOptimizer, for one, must be consolidated first
            held |= states.capture({name: value})
    return held


def _take_frozen(training: Training, held: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Take out of `held` the large parameters that are not trained, and give their checksums."""
    frozen: dict[str, dict[str, str]] = {}
    owned = {id(parameter) for optimizer in training.optimizers for parameter in optimizer.state}
    for index, model in enumerate(training.models):
        state, module = held[f"model {index}"], _torch.unwrap(model)
        if not state:
            continue
        for key, p in module.named_parameters(remove_duplicate=False):
            key = plain_name(key, module)
            is_large = p.nbytes > _SMALL_BYTES and type(state.get(key)) is Tensor and p.layout is torch.strided
            if is_large and not p.requires_grad and id(p) not in owned and not p.is_meta:
                frozen.setdefault(f"model {index}", {})[key] = contents.checksum(state.pop(key))
    return frozen


def _content(replayer: Replayer, finding: Finding, evidence: Evidence, weights: CoreWeights) -> tuple[Any, list[str]]:
    """Collect and encode a core. Give it with the paths of what it lacks."""
    training, trace = dataclasses.replace(replayer.training, names=None), evidence.trace
    args, kwargs = replayer.rerun.inputs.kept()
    held = _states(training)
    if evidence.whole:
        leaves, spec = flatten(held, sort=False)
        held = spec.unflatten(map(evidence.whole.get, map(dotted, spec.paths()), leaves))
    frozen = _take_frozen(training, held) if weights == "trainable" else {}
    call, origin = evidence.origin or evidence.refused, None
    if call is not None and call.schema.namespace != "unseen":  # a kernel that no mode sees cannot be run again
        origin = {"operator": str(call.operator), "args": call.args, "kwargs": call.kwargs, "named": call.named()}
        origin["devices"] = [str(tensor.device) for tensor in call.tensors()]
    forward_input = evidence.origin.forward_input if evidence.origin else None
    names = {id(parameter): name for name, parameter in training.named_parameters()}
    in_models = {id(parameter) for model in training.models for parameter in model.parameters()}
    content = {
        "args": args,
        "kwargs": kwargs,
        "devices": {dotted(p): str(t.device) for p, t in tree.items((args, kwargs)) if isinstance(t, Tensor)},
        "model_devices": [str(device) for device in training.index().devices],
        "states": held,
        "random": replayer.start.random,
        "training": {prefix: module.training for prefix, module in training.named_modules()},
        "carried": {prefix: found for prefix, module in training.named_modules() if (found := _carried(module))},
        "loose": [
            {index: p for index, p in enumerate(parameters_of(optimizer)) if id(p) not in in_models}
            for optimizer in training.optimizers
        ],
        "defaults": [optimizer.defaults for optimizer in training.optimizers],
        "gradients": {names[id(p)]: gradient for p, gradient in replayer.gradients if not _torch.is_sharded(gradient)},
        "overflowed": replayer.overflowed,
        "origin": origin,
        "forward_inputs": {} if forward_input is None else {"self": forward_input},
        "frozen": frozen,
        "iterators": list(replayer.rerun.iterators),
        "models": replayer.training.names or [],
        "program": saved.write(trace.program or Record((Block(0),), "trace")),
        "way": trace.way if finding.reproduced else [],
        "sources": _sources(finding, trace),
        "versions": {
            "sapwood": __version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
    }
    roles = {id(value): name for name, value in contents.stateful_objects(training).items()}
    stand_ins, lost = [], [f"the state of {name}" for name, state in held.items() if state is None]

    def refused(path: Path, value: Any) -> str:
        stand_ins.append(contents.stand_in(roles.get(id(value), type(value).__name__)))
        if id(value) not in roles:
            lost.append(f"{dotted(path)} ({type(value).__name__})")
        return stand_ins[-1]

    return encoding.encode(content, refused=refused) | {"stand_ins": stand_ins}, lost


def _carried(module: torch.nn.Module) -> dict[str, Any]:
    """Collect a module's own tensors that its `state_dict` leaves out."""
    buffers = _torch.members(module)[2]
    unsaved = {name: buffers[name] for name in _torch.unsaved_buffers(module) if name in buffers}
    return unsaved | plain_attributes(module)


def _sources(finding: Finding, trace: Trace) -> dict[str, dict[int, str]]:
    """Read the lines around the finding's, with their credentials masked."""
    places = [(finding.file, finding.line)]
    site = trace.link and trace.link.origin.site
    if site and site.inner:
        places.append((site.inner.file, site.inner.line))
    sources: dict[str, dict[int, str]] = {}
    for file, line in places:
        if file and line:
            around = {n: linecache.getline(file, n) for n in range(max(1, line - _CONTEXT), line + _CONTEXT + 1)}
            sources.setdefault(file, {}).update({n: text.rstrip() for n, text in around.items() if text})
    return {file: contents.masked_lines(lines) for file, lines in sources.items()}


def _stored_finding(finding: Finding) -> dict[str, Any]:
    fields = vars(contents.masked_finding(finding))
    return {name: value for name, value in fields.items() if name != "core_path"}
