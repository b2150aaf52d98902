"""Gives a seed to each generator that the script leaves without one, and notes the seeds that the script sets.

The seeds come from the plan, and are as random as those that the system would have given. Each side keeps its own, so
unseeded code still makes the two sides differ. But each side now repeats itself, which all later runs rely on.
"""

import collections
import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sapwood._patches import Patch
from sapwood.diff.plan import NUMPY, PYTHON, TORCH, Plan
from sapwood.diff.probe.journal import Journal, current_place, is_standard
from sapwood.diff.records import Note

Function = Callable[..., Any]

_MOST_SEEDS = 16
"""How many calls that set a seed are noted. A dataset may make one for each sample."""


class Entropy:
    """Each `pin_` method is called as soon as its module has been imported, before the script can use that."""

    def __init__(self, plan: Plan, journal: Journal) -> None:
        self._plan, self._journal = plan, journal
        self._uses: collections.Counter[str] = collections.Counter()
        self._seeds_noted = 0

    def pin_torch(self) -> None:
        torch = sys.modules["torch"]
        torch.manual_seed(self._next_seed(TORCH))
        Patch(torch, "manual_seed", self._noting_seed).apply()

    def pin_python(self) -> None:
        random = sys.modules["random"]
        random.seed(self._next_seed(PYTHON))
        self._note_first_draw(PYTHON, random)
        Patch(random, "seed", self._noting_seed).apply()
        Patch(random.Random, "seed", self._seeding_instance).apply()

    def pin_numpy(self) -> None:
        random = sys.modules["numpy.random"]
        random.seed(self._next_seed(NUMPY))
        self._note_first_draw(NUMPY, random)
        Patch(random, "seed", self._noting_seed).apply()
        # `default_rng()` and `RandomState()` get their entropy from this function.
        Patch(random.bit_generator, "randbits", lambda _: self._seed_of_new_generator).apply()

    def _next_seed(self, source: str) -> int:
        """Give a seed that differs from use to use, and between ranks and workers, but not from run to run."""
        self._uses[source] += 1
        return self._plan.seed_for(source, self._uses[source], os.environ.get("RANK"), _worker_id())

    def _seed_of_new_generator(self, *_: object) -> int:
        place = current_place()
        source = "a library" if place is None else f"{place.file}:{place.line}"
        self._journal.write_note(Note("unseeded", source, place))
        return self._next_seed(source)

    def _seeding_instance(self, seed: Function) -> Function:
        @functools.wraps(seed)
        def wrapper(generator: Any, a: Any = None, version: int = 2) -> None:
            caller = sys._getframe(1)
            if caller.f_globals.get("__name__") == "random" and caller.f_back is not None:
                caller = caller.f_back
            if a is None and not is_standard(caller):  # `tempfile` needs new names in each run
                a = self._seed_of_new_generator()
            seed(generator, a, version)

        return wrapper

    def _noting_seed(self, seed: Function) -> Function:
        @functools.wraps(seed)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            given = next(iter((*args, *kwargs.values())), None)
            if self._seeds_noted < _MOST_SEEDS and not _is_called_by_torch():
                self._seeds_noted += 1
                self._journal.write_note(Note("seed", str(given)[:40], current_place()))
            return seed(*args, **kwargs)

        return wrapper

    def _note_first_draw(self, source: str, module: ModuleType) -> None:
        """In a run that tries another seed for a global generator, note the line that first draws from it."""
        if source not in self._plan.other_seeds:
            return
        has_drawn = False

        def noting(draw: Function) -> Function:
            @functools.wraps(draw)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                nonlocal has_drawn
                if not has_drawn and not is_standard(sys._getframe(1)):
                    has_drawn = True
                    self._journal.write_note(Note("first draw", source, current_place()))
                return draw(*args, **kwargs)

            return wrapper

        generator = module.shuffle.__self__
        for name, value in list(vars(module).items()):
            is_method = inspect.isroutine(value) and getattr(value, "__self__", None) is generator
            if is_method and name != "seed" and "state" not in name:
                Patch(module, name, noting).apply()


def _worker_id() -> int | None:
    """Give the number of the loader's worker that this process is, if it is one."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    worker = None if get_worker_info is None else get_worker_info()
    return None if worker is None else int(worker.id)


def _is_called_by_torch() -> bool:
    """In a wrapper, tell whether torch has called it, as it does to seed a loader's worker."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("torch.")
