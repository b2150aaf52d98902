"""A step between `Driver.begin` and its end."""

import contextlib
from dataclasses import dataclass
from typing import Any

from sapwood._loop.listeners import Subscription
from sapwood.guard.blame.trace import Tracing
from sapwood.guard.step.client import Client
from sapwood.guard.step.inputs import Arguments, Step
from sapwood.guard.step.open import OpenStep


@dataclass(slots=True)
class Running:
    """A thread's step that has begun, with what has to be taken down when it ends."""

    step: OpenStep
    client: Client
    began_damaged: bool
    live: tuple[Step, Arguments] | None = None
    subscription: Subscription | None = None
    tracing: Tracing | None = None
    blocks: contextlib.ExitStack | None = None
    """What the step runs inside: the live trace, or a backward pass that has to stay on this thread."""

    def enter(self, block: contextlib.AbstractContextManager[Any]) -> None:
        self.blocks = self.blocks or contextlib.ExitStack()
        self.blocks.enter_context(block)
