"""A guard for a loop that belongs to a framework, opened and closed from its callbacks."""

from typing import Any

from sapwood.guard import Guard
from sapwood.guard.batch import Caption
from sapwood.guard.live import Live
from sapwood.guard.replay import Step
from sapwood.guard.subject import Subject


class LoopGuard(Guard):
    """A `Guard` whose call spans several callbacks, and that learns of its model when training begins.

    The framework's loop cannot be unwound. Bad gradients are dropped before the update, which then runs on none, and
    the finding comes when the call is closed.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__([], **options)
        self._live: Live | None = None

    def attach(self, model: Any, optimizer: Any, scaler: Any) -> None:
        self._subject = Subject.of(model, optimizer, scaler or self._subject.scaler, self._subject.state)
        self._weights_read = False

    def open(self, step: Step, batch: Any, number: int, caption: Caption | None = None) -> None:
        """Begin a call. `step(batch)` does what the framework is about to do, for a replay."""
        self.abort(None)
        self._live = self._begin(step, ((batch,), {}), number, unwind=False, caption=caption).__enter__()

    def close(self, result: Any) -> bool:
        """End the open call, if there is one. False if it is skipped."""
        live = self._leave()
        return live is None or self._end(live, result)

    def abort(self, error: BaseException | None) -> None:
        """End the open call, if there is one, with no verdict."""
        if (live := self._leave()) is not None:
            self._abandon(live, error)

    def _leave(self) -> Live | None:
        live, self._live = self._live, None
        if live is not None:
            live.__exit__(None, None, None)
        return live
