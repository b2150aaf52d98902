"""The watch of one whole process under `sapwood run`: its console, its pages, its trackers and its last lines."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from sapwood import _files, _messages, _ranks, _signals
from sapwood.cli import shadows, summary, trackers
from sapwood.guard import Core, Finding
from sapwood.watching import watch


class WatchedProcess:
    """`options` are those of `watch`, and `report_to`. `rank` is that of a process which never trains with others."""

    def __init__(self, options: dict[str, Any], rank: int) -> None:
        options = dict(options)
        tracker = options.pop("report_to", None)
        self.watch = watch(**options)
        self.has_delegated = False
        """Whether the script has started other processes that are watched."""
        self._rank, self._pid = rank, os.getpid()
        self._tracker = None if tracker is None else trackers.named(tracker)
        self._pages: list[_Page] = []
        self.watch.job.is_whole_process = True
        self.watch.guard.driver.findings.readers.append(self._draw_page)
        if self._tracker is not None:
            self.watch.job.record.outlets.append(self._tracker)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with _messages.on_the_console(), self.watch:
            yield

    def delegate(self) -> None:
        self.has_delegated = True
        self.watch.job.delegate()

    def sum_up(self) -> None:
        """Print the last lines, unless this is a fork, or a parent whose children have spoken for it."""
        if os.getpid() != self._pid:
            return
        if self._tracker is not None:
            with _signals.errors_ignored():
                self._tracker.close()
        if self.has_delegated and not self.watch.loop.updates and self.watch.job.ending.is_normal:
            return
        with contextlib.suppress(ValueError, OSError):  # the script may have closed it
            sys.stdout.flush()
        pages = [str(page) for page in self._pages if _is_there(page.pinned_core)]
        _messages.say_last(pages + summary.last_lines(self.watch, self._rank, has_delegated=self.has_delegated))

    def _draw_page(self, finding: Finding) -> None:
        """Draw the page of a core that has just been written, since the job may not live to its end."""
        is_own = self.watch.loop.peers.rank is None or finding.rank == _ranks.rank()
        if finding.core_path is None or not is_own:
            return
        from sapwood.guard import page

        path = os.fspath(finding.core_path)
        failure = None
        try:
            with shadows.folder_last():
                page.draw(Core.load(path), f"{path}.html")
        except (ImportError, OSError, ValueError) as error:
            if _signals.came_from_a_handler(error):
                raise
            failure = str(error)
        self._pages.append(_Page(path, _files.pinned(path), finding.step, failure))


class _Page(NamedTuple):
    core: str
    pinned_core: str
    step: int
    failure: str | None

    def __str__(self) -> str:
        path = self.core
        if not _is_there(path):  # the script has changed folder since
            path = self.pinned_core
        if self.failure is not None:
            return f"no page was drawn for {path}: {self.failure}"
        return f"open {path}.html to see step {self.step} on its graph."


def _is_there(core: str) -> bool:
    """Tell whether a core has been kept. Newer ones may have taken its place."""
    with _signals.errors_ignored():
        return _files.exists(core)
    return False
