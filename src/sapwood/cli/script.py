"""Runs a user's script or module as `python` would, inside a block of Sapwood's."""

import argparse
import builtins
import contextlib
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType, TracebackType
from typing import Any

from sapwood._imports import AfterImport
from sapwood.cli import shadows

_SAPWOOD = os.path.dirname(os.path.dirname(__file__)) + os.sep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `SCRIPT|-m MODULE [ARGS...]`. All that follows the script is the script's, even a flag of `parser`."""
    parser.allow_abbrev = False  # or the script's `--s` would be refused as short for two flags of ours
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module's name, as in python -m")
    parser.add_argument("script", metavar="SCRIPT", nargs=argparse.PARSER, help="the script, and then its arguments")


def pass_on(args: argparse.Namespace, words: list[str]) -> None:
    """Make `words` the script's first arguments."""
    target, *arguments = _script_and_arguments(args)
    args.script = [target, *words, *arguments]


def run(args: argparse.Namespace, block: contextlib.AbstractContextManager[Any]) -> int:
    """Run the script inside `block`, and return its exit status. The script keeps this process's `__main__`.

    The block is entered once the script has imported torch, since it may first set variables, such as
    OMP_NUM_THREADS, that torch reads as it loads. So give a `@contextmanager` that does its imports inside. An error on
    entering is raised from here. After Ctrl-C, so is a KeyboardInterrupt, by which Python then dies of the signal.
    """
    target, *arguments = _script_and_arguments(args)
    if not args.module and not os.path.exists(target) and pkgutil.get_importer(target) is None:
        print(f"sapwood: can't open file {target!r}: no such file or folder", file=sys.stderr)
        return 2
    return _status_of(target, arguments, args.module, block)


def _status_of(
    target: str, arguments: list[str], is_module: bool, block: contextlib.AbstractContextManager[Any]
) -> int:
    """Run the script, and turn the way it ends into an exit status as `python` does."""
    try:
        with _entered_after_torch(block):
            _execute(target, arguments, is_module)
    except _NotEntered as failure:
        raise failure.args[0] from None
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return leaving.code or 0
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException as error:
        uncaught = error
    else:
        return 0
    _trim(uncaught, set())
    if _is_under_a_debugger():
        raise ForTheDebugger(uncaught)
    sys.excepthook(type(uncaught), uncaught, uncaught.__traceback__)
    if isinstance(uncaught, KeyboardInterrupt):  # a shell ends its loop for that death, and not for a status of 130
        sys.excepthook = lambda *_: None
        raise KeyboardInterrupt
    return 1


class ForTheDebugger(BaseException):
    """Carries the script's exception past the command's own handling of errors, to a debugger's post-mortem."""


def _is_under_a_debugger() -> bool:
    """Tell whether `python -m pdb`, or another debugger made from `bdb`, has started the command."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "bdb":
        frame = frame.f_back
    return frame is not None


def _script_and_arguments(args: argparse.Namespace) -> list[str]:
    words: list[str] = args.script
    if words[0] == "--":
        return words[1:]
    return words


def _execute(target: str, arguments: list[str], is_module: bool) -> None:
    """Run the script. Unlike `runpy.run_path`, leave `__main__` and `sys.argv` for atexit, threads and pickle."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv = ["-m" if is_module else target, *arguments]
    path = os.path.join(os.getcwd(), target)
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]  # what the interpreter itself calls
    if is_module:
        _import_first_from(os.getcwd())
        run_as_main(target)
    elif pkgutil.get_importer(path) is not None:  # a folder or a zip file
        _import_first_from(path, even_if_safe=True)
        run_as_main("__main__", alter_argv=False)
    else:
        _import_first_from(os.path.dirname(os.path.realpath(path)))
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _import_first_from(folder: str, *, even_if_safe: bool = False) -> None:
    """Put `folder` on `sys.path` in the place of the command's own. Under `python -P` neither is there."""
    if not sys.flags.safe_path:
        sys.path[:1] = [folder]
    elif even_if_safe:
        sys.path.insert(0, folder)
    else:
        return
    shadows.keep_apart(folder)


class _NotEntered(BaseException):
    """Carries an error of the block's past any `except Exception` around the script's import of torch."""


@contextlib.contextmanager
def _entered_after_torch(block: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    def enter() -> None:
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)
            try:
                stack.enter_context(block)
            except Exception as error:
                raise _NotEntered(error) from None

    finder = AfterImport("torch", enter, idle="sapwood")
    sys.meta_path.insert(0, finder)
    with contextlib.ExitStack() as stack:
        if "torch" in sys.modules:
            enter()
        try:
            yield
        finally:
            enter()  # around nothing, if the script never imported torch: the block still has its say


def _trim(error: BaseException | None, seen: set[int]) -> None:
    """Take Sapwood's frames, and those that started the script, out of an error and the errors that it holds."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        starting = not kept and entry.tb_frame.f_globals.get("__name__") in ("runpy", "contextlib")
        if not starting and not file.startswith(_SAPWOOD):
            kept.append(entry)
        entry = entry.tb_next
    error.__traceback__ = None
    for entry in reversed(kept):
        error.__traceback__ = TracebackType(error.__traceback__, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    for other in (error.__cause__, error.__context__, *(error.exceptions if isinstance(error, ExceptionGroup) else ())):
        _trim(other, seen)


def count_of_steps(text: str) -> int:
    """Read the value of `--steps`."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, found {text!r}")
    return int(text)
