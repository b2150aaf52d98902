"""`%load_ext sapwood`: watches each cell of a notebook, as if it stood in `with sapwood.watch():`."""

import sys
from collections.abc import Callable
from typing import Any

from sapwood import _messages
from sapwood._patches import Patch
from sapwood.guard.finding import Finding, NonFiniteError, noted
from sapwood.watching.session import Watch, watch

_loaded: dict[Any, "_Cells"] = {}


def load(shell: Any) -> None:
    if shell not in _loaded:
        cells = _loaded[shell] = _Cells(shell)
        cells.showing.apply()
        shell.events.register("pre_run_cell", cells.begin)
        shell.events.register("post_run_cell", cells.end)


def unload(shell: Any) -> None:
    cells = _loaded.pop(shell, None)
    if cells is not None:
        shell.events.unregister("pre_run_cell", cells.begin)
        shell.events.unregister("post_run_cell", cells.end)
        cells.showing.undo()
        cells.close(None)


class _Cells:
    """Opens a watch before a cell, and closes it after. A cell that runs another, as `%%capture` does, has one."""

    def __init__(self, shell: Any) -> None:
        self.showing = Patch(shell, "showtraceback", self._closing_first)
        self._compiler = shell.compile
        self._watch: Watch | None = None
        self._depth = 0

    def begin(self, info: Any) -> None:
        if self._watch is None:
            block = watch(core_weights="trainable")
            block.guard.driver.findings.editors.append(self._with_cell)
            block.__enter__()
            self._watch, self._depth = block, 0
        self._depth += 1

    def end(self, result: Any) -> None:
        self._depth -= 1
        if self._depth <= 0:
            self.close(getattr(result, "error_in_exec", None))

    def _closing_first(self, show: Callable[..., None]) -> Callable[..., None]:
        """End the watch before a cell's traceback is shown, which then has its notes and none of our frames."""

        def closing(*args: Any, **kwargs: Any) -> None:
            if kwargs.get("running_compiled_code"):  # as IPython says for an exception that has ended a cell
                self.close(sys.exception())
            show(*args, **kwargs)

        return closing

    def close(self, error: BaseException | None) -> None:
        block, self._watch = self._watch, None
        if block is None:
            return
        try:
            block.__exit__(type(error), error, None)
        except NonFiniteError as found:
            _messages.say(str(found.finding))

    def _with_cell(self, finding: Finding) -> Finding:
        """Name the cell, whose file has only a made-up name."""
        label = self._compiler.format_code_name(finding.file)
        if label is None:
            return finding
        return noted(finding, f"the origin is in {' '.join(label)}, line {finding.line}")
