"""Programs: one plain record of a training step or a model file, with its listing and drawing."""

from sapwood.program.record import Block, Operator, Program, Variable
from sapwood.program.tracing.recorder import trace

__all__ = ["Block", "Operator", "Program", "Variable", "trace"]
