"""Work that goes on beside training."""

import logging
import threading
from collections.abc import Callable

logger = logging.getLogger("sapwood")


class Background:
    """Runs `work` in a thread that the interpreter waits for at exit."""

    def __init__(self, what: str, work: Callable[[], None]) -> None:
        self._error: BaseException | None = None
        self._done = threading.Event()
        threading.Thread(target=self._run, args=(what, work), name="sapwood", daemon=False).start()

    def join(self) -> BaseException | None:
        """Wait for the end, and return the error if there was one."""
        self._done.wait()  # an interrupted Thread.join() would mark the thread as ended, and exit would not wait
        return self._error

    def _run(self, what: str, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            error.add_note(f"raised in the background, while {what}")
            self._error = error
            logger.error("%s failed: %s", what, error)  # there may be no next call to raise it
        finally:
            self._done.set()
