"""Programs: one plain record of a training step or a model file, with its listing and drawing."""

from sapwood.program import record
from sapwood.program.program import Program, trace
from sapwood.program.record import Block, Operator, Variable

__all__ = ["Block", "Operator", "Program", "Variable", "trace"]

record.Program = Program  # type: ignore[attr-defined]  # the name by which older pickles ask for it
