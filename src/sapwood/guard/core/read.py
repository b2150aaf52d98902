"""A core: one file with everything that a failed step needs to fail again."""

import copy
import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood import _random, _torch, tree
from sapwood._files import PathLike
from sapwood._state import encoding, shards
from sapwood._state import file as stored
from sapwood._state import objects as states
from sapwood._text import listed, printable
from sapwood.guard.core import contents, devices
from sapwood.guard.core.rerun import NoKernel, rerun
from sapwood.guard.finding import Finding
from sapwood.guard.history import steps
from sapwood.guard.step.index import parameters_of
from sapwood.guard.step.inputs import Arguments
from sapwood.guard.step.snapshots import put_back
from sapwood.guard.step.training import Training
from sapwood.program import Program
from sapwood.tree.paths import dotted
from sapwood.tree.walk import flatten

_READS_FILES = {"from_file"}


@dataclass(frozen=True, repr=False)
class Core:
    """A failed step, read from its file onto the CPU. Reading runs no code and needs none of the user's.

    `program` is the traced step, empty if there was no trace, and `way` has the positions of its operators from the
    origin to the damage. `sources` has the lines around the finding's, by file and number.
    """

    path: str
    finding: Finding
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    program: Program
    way: tuple[int, ...]
    sources: dict[str, dict[int, str]]
    versions: dict[str, str]
    contents: dict[str, Any] = field(compare=False)
    """All that the file holds, by the keys of its format."""

    @staticmethod
    def load(path: PathLike) -> "Core":
        """Read a core. A foreign, damaged or newer file is a ValueError."""
        name = os.fspath(path)
        content = stored.read(path, contents.KIND, contents.VERSION)
        try:
            content = contents.DEFAULTS | encoding.decode(content)
            known = {f.name for f in dataclasses.fields(Finding)}
            finding = Finding(
                **{k: v for k, v in content["finding"].items() if k in known}, core_path=contents.location(name)
            )
            program = Program.from_json(content["program"])
            parts = tuple(content["way"]), content["sources"], content["versions"], content
            return Core(name, finding, tuple(content["args"]), dict(content["kwargs"]), program, *parts)
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            raise ValueError(f"{printable(name)} is damaged: a core's part is missing or wrong ({error!r})") from error

    def __repr__(self) -> str:
        return f"<Core {self.path}: {self.finding.headline}>"

    @property
    def operator(self) -> str | None:
        """The operator that made the value, as torch names it: `aten.div.Tensor` in the backward of sqrt."""
        return (self.contents["origin"] or {}).get("operator")

    @property
    def origin_inputs(self) -> dict[str, Any]:
        """That operator's arguments by name, as they were before it ran."""
        return dict((self.contents["origin"] or {}).get("named", {}))

    @property
    def forward_inputs(self) -> dict[str, Any]:
        """For an origin in the backward pass, the input of the forward call, if autograd kept it."""
        return dict(self.contents["forward_inputs"])

    @property
    def history(self) -> list[steps.Step]:
        """The steps that led up to this one, as `guard.history` had them."""
        try:
            return steps.from_text(self.contents["history"])
        except (KeyError, TypeError, IndexError, ValueError) as error:
            raise ValueError(f"{printable(self.path)} is damaged: its history cannot be read ({error!r})") from error

    def restore(
        self, model: nn.Module | Sequence[nn.Module], optimizer: Optimizer | Sequence[Optimizer] | None = None
    ) -> None:
        """Load the weights, buffers, optimizer state and random state with which the step failed."""
        restore_into(self, Training.of(model, optimizer))

    def rerun_op(self) -> Any:
        """Run the origin alone, on copies of its recorded inputs, and return its outputs.

        It runs on the device that it ran on, if this machine has one, and otherwise on the CPU.
        What it writes in place and does not return, such as BatchNorm's statistics, comes after them.
        """
        if self.operator is None:
            raise ValueError(
                f"{printable(self.path)} has no operator to run again, since no operator computed the bad value; "
                "replay the whole step with guard.replay(core, step)"
            )
        operator = _pure_operator(self.operator, self.path)
        try:
            return rerun(operator, self.contents["origin"])
        except NoKernel as error:
            raise ValueError(
                f"{printable(self.path)} names {self.operator}, which ran on {printable(str(error))} and has no kernel "
                "for the CPU; open the core on such a machine, or replay the whole step with guard.replay(core, step)"
            ) from error


def restore_into(core: Core, training: Training) -> None:
    """Load the core's state into as much as `training` has of it."""
    content = core.contents
    objects, index = contents.stateful_objects(training), training.index()
    for noun, given in (("model", training.models), ("optimizer", training.optimizers)):
        count = sum(name.startswith(f"{noun} ") for name in content["states"])
        if given and len(given) != count:
            names = f" ({printable(', '.join(content['models']))})" if noun == "model" and content["models"] else ""
            raise ValueError(f"{printable(core.path)} holds {count} {noun}(s){names}, and {len(given)} were given")
    objects = {name: value for name, value in objects.items() if content["states"].get(name) is not None}
    states.restore(objects, shards.put_back({n: _with_frozen(core, n, objects[n]) for n in objects}, objects, None, ()))
    for prefix, module in dataclasses.replace(training, names=None).named_modules():
        module.training = content["training"].get(prefix, module.training)
        for name, saved in content["carried"].get(prefix, {}).items():
            device = next(iter(tree.leaves(getattr(module, name, None))), None)
            device = getattr(device, "device", None) or next((p.device for p in module.parameters()), index.device)
            setattr(module, name, tree.map_tensors(lambda t, to=device: t.detach().to(to, copy=True), saved))
    for optimizer, loose in zip(training.optimizers, content["loose"], strict=False):
        for position, saved in loose.items():
            put_back(parameters_of(optimizer)[position], saved)
    _random.restore(devices.moved_random_state(content["random"], devices.moves(content, index)))


def arguments_for(core: Core, training: Training) -> Arguments:
    """The step's arguments where the model now is, with the objects of `training` where such were passed."""
    live = {contents.stand_in(name): value for name, value in contents.stateful_objects(training).items()}
    leaves, spec = flatten((core.args, core.kwargs), sort=False)
    moves = devices.moves(core.contents, training.index())
    for index, path in enumerate(spec.paths()):
        leaf = leaves[index]
        if isinstance(leaf, Tensor):
            leaves[index] = leaf.to(moves.get(core.contents["devices"].get(dotted(path)), leaf.device))
        elif isinstance(leaf, str) and leaf in core.contents["stand_ins"]:
            if leaf not in live:
                raise ValueError(
                    f"{printable(core.path)} lacks the argument {printable(dotted(path[1:]))}, which is {leaf}; "
                    "call core.restore(model, optimizer), then the step itself with that argument filled in"
                )
            leaves[index] = live[leaf]
    arguments: Arguments = spec.unflatten(leaves)
    return arguments


def _with_frozen(core: Core, name: str, model: Any) -> Any:
    """A state in the core, with the model's own values where the core has only their checksums."""
    state, checksums = core.contents["states"][name], core.contents["frozen"].get(name)
    if not checksums:
        return state
    live = states.capture({name: model})[name]
    if wrong := [key for key, known in checksums.items() if key in live and contents.checksum(live[key]) != known]:
        raise ValueError(
            f"{printable(core.path)} holds only checksums of the frozen weights, and the model's differ from them: "
            f"{listed(wrong, 3, printable)}; load the weights that the run began with first"
        )
    filled = copy.copy(state)
    filled.update({key: live[key] for key in checksums if key in live})
    return filled


def _pure_operator(name: object, path: str) -> Any:
    """The operator `name`, if it is one of torch's own that takes and gives tensors and does nothing else."""
    match = re.fullmatch(r"aten\.(\w+)\.(\w+)", str(name))
    operator = match and getattr(getattr(torch.ops.aten, match[1], None), match[2], None)
    if _torch.is_dispatched(operator):
        schema = _torch.schema(operator)
        if schema.gives_tensors and schema.name not in _READS_FILES:
            return operator
    raise ValueError(
        f"{printable(path)} names {printable(str(name), 80)}, which is not one of torch's pure tensor operators, so "
        "it is not run; replay the whole step with guard.replay(core, step)"
    )
