"""Sapwood shows what is inside a PyTorch training run and keeps the run alive.

Names are imported on first use, so that `sapwood --help` does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING

from sapwood._version import __version__ as __version__

if TYPE_CHECKING:
    from sapwood import data, run, space, tree
    from sapwood.checks import check
    from sapwood.guard import Core, Finding, Guard, NonFiniteError, Spike
    from sapwood.program import Program, trace
    from sapwood.run import AverageMeter, AverageMeterGroup, Checkpoints, set_seed
    from sapwood.tree import Stats, show, stats, to_device
    from sapwood.watching import watch

__all__ = [
    "AverageMeter",
    "AverageMeterGroup",
    "Checkpoints",
    "Core",
    "Finding",
    "Guard",
    "NonFiniteError",
    "Program",
    "Spike",
    "Stats",
    "check",
    "data",
    "run",
    "set_seed",
    "show",
    "space",
    "stats",
    "to_device",
    "trace",
    "tree",
    "watch",
]

_EXPORTS = {
    "checks": ("check",),
    "data": (),
    "guard": ("Core", "Finding", "Guard", "NonFiniteError", "Spike"),
    "program": ("Program", "trace"),
    "run": ("AverageMeter", "AverageMeterGroup", "Checkpoints", "set_seed"),
    "space": (),
    "tree": ("Stats", "show", "stats", "to_device"),
    "watching": ("watch",),
}


def load_ipython_extension(shell: object) -> None:
    """Watch each later cell of a notebook. IPython calls this for `%load_ext sapwood`."""
    importlib.import_module("sapwood.watching.notebook").load(shell)


def unload_ipython_extension(shell: object) -> None:
    importlib.import_module("sapwood.watching.notebook").unload(shell)


if not TYPE_CHECKING:  # a type checker would take any misspelt name for valid

    def __getattr__(name: str) -> object:
        for package, names in _EXPORTS.items():
            if name == package or name in names:
                module = importlib.import_module(f"sapwood.{package}")
                globals()[name] = module if name == package else getattr(module, name)
                return globals()[name]
        raise AttributeError(f"module 'sapwood' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__all__, *globals()})
