"""Checkpoints that survive a kill and resume exactly."""

import contextlib
import functools
import numbers
import operator
import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, SupportsFloat, SupportsIndex

import torch

from sapwood import _random, _ranks
from sapwood._files import PathLike, pinned
from sapwood._messages import logger
from sapwood._state import shards
from sapwood._state.encoding import decode, encode
from sapwood._state.file import DamagedError
from sapwood._state.mismatch import MismatchError
from sapwood._state.objects import capture, check, restoring
from sapwood._state.storages import Staging
from sapwood._text import printable
from sapwood.run.checkpoints import finite
from sapwood.run.checkpoints.directory import CheckpointFile, Directory, best_of, new_shards_name
from sapwood.run.checkpoints.replicas import collect, on_first, together
from sapwood.tree.paths import quoted


class Checkpoints:
    """Saves `objects` and all random state to `directory`, a path or an fsspec URL, and restores them.

    An object is anything with `state_dict` and `load_state_dict`, a dict of values, or a random generator. The newest
    `keep` checkpoints stay (all, with None), and so does the one whose metric is the `best`, `"min"` or `"max"`.
    Under torch.distributed, every rank makes each call.
    """

    def __init__(
        self,
        directory: PathLike,
        objects: Mapping[str, Any],
        *,
        keep: int | None = 3,
        best: Literal["min", "max"] | None = "min",
    ) -> None:
        if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
            raise TypeError(
                f"objects: expected a dict by name, such as {{'model': model}}, found {printable(repr(objects), 60)}"
            )
        check(objects)
        if best not in ("min", "max", None):
            raise ValueError(f"best: expected 'min', 'max' or None, found {best!r}")
        self.directory = pinned(directory)
        self.objects = dict(objects)
        self.keep = None if keep is None else _whole_number("keep", keep, least=1)
        self.best = best
        self._at_start = finite.at_start(objects)
        self._files = Directory(self.directory)
        self._damaged: set[CheckpointFile] = set()
        self._staging = Staging()
        self._writing: Future[None] | None = None

    def save(self, step: SupportsIndex, *, metric: SupportsFloat | None = None, wait: bool = True) -> None:
        """Write a checkpoint, then delete those that are no longer wanted.

        With `wait=False`, return as soon as the state is copied. The next call raises a failure of that write.
        """
        self.wait()
        number, rating = together(lambda: (_whole_number("step", step, least=0), _metric(metric)))
        write = self._prepare(number, rating, copy=not wait)
        if wait:
            together(write)
        else:
            self._writing = _in_background(write, f"saving step {number} to {printable(self.directory)}")

    def restore(self, which: Literal["latest", "best"] | SupportsIndex = "latest") -> int | None:
        """Load a checkpoint into the objects and the random generators, and return its step; None if there is none.

        `which` is `"latest"`, `"best"` or a step. `"latest"` passes over damaged checkpoints and those with non-finite
        weights, with a warning. After an error, nothing has changed.
        """
        if isinstance(which, str) and which not in ("latest", "best"):
            raise ValueError(f"which: expected 'latest', 'best' or a step, found {which!r}")
        wanted = which if isinstance(which, str) else _whole_number("which", which, least=0)
        self.wait()
        found = on_first(self._files.entries)
        if not found and isinstance(wanted, str):
            return None
        if wanted == "latest":
            entry, content = self._latest(found)
        else:
            entry = self._best(found) if wanted == "best" else self._of_step(found, int(wanted))
            content = self._read(entry)
        self._load(entry, content)
        return int(content["step"])

    def wait(self) -> None:
        """Wait for a write in the background, and raise its failure if it had one."""
        if self._writing is not None:
            self._writing.exception()  # waits; after Ctrl-C the write is still ours to wait for
            ended, self._writing = self._writing, None
            together(ended.result)

    def __repr__(self) -> str:
        return f"<Checkpoints of {quoted(list(self.objects))} in {printable(self.directory)}>"

    def _prepare(self, step: int, metric: float | None, copy: bool) -> Callable[[], None]:
        """Take all that needs the objects or the other ranks, and return the work that is left."""
        first = _ranks.rank() == 0
        self._staging.recycle()

        def take() -> tuple[Any, Any, dict[str, torch.Tensor], list[str]]:
            states = capture(self.objects)
            whole, sharded = shards.take_out(states)
            encoded = encode(whole, copy=copy and first and self._staging)
            return encoded, encode(_random.capture()), sharded, finite.non_finite(self.objects, states, self._at_start)

        objects, random, sharded, spoilt = together(take)
        reports = _ranks.gather((spoilt, list(sharded)))
        spoilt = list(dict.fromkeys(name for names, _ in reports for name in names))
        in_shards = list(dict.fromkeys(name for _, names in reports for name in names))
        if spoilt and first:
            logger.warning(
                "step %d has NaN or Inf in %s; its checkpoint will replace no good one", step, quoted(spoilt)
            )
        content = {"objects": objects, "non_finite": spoilt, "in_shards": in_shards, "ranks": collect(objects, random)}
        folder = writer = None
        if in_shards:
            from sapwood.run.checkpoints import dcp

            folder = on_first(lambda: new_shards_name(step))
            writer = dcp.Writer(self._files / folder, sharded, copy)

        def write() -> None:
            checksums = writer.write() if writer else {}
            if first and checksums is not None:
                self._files.write(step, metric, folder, content | {"shard_checksums": checksums})
                self._prune()

        return write

    def _prune(self) -> None:
        try:
            self._files.prune(self.keep, self.best, self._damaged)
        except OSError as error:  # the new checkpoint is safe, and the next save prunes again
            logger.warning("cannot prune %s: %s", printable(self.directory), error)

    def _latest(self, found: list[CheckpointFile]) -> tuple[CheckpointFile, dict[str, Any]]:
        errors: dict[CheckpointFile, DamagedError] = {}
        for entry in sorted(found, key=lambda entry: not entry.finite):
            try:
                content = self._read(entry)
            except DamagedError as error:
                errors[entry] = error
                continue
            passed = [e for e in found[: found.index(entry)] if e not in errors]
            reasons = [*map(str, errors.values()), *(f"step {e.step} has non-finite weights" for e in passed)]
            if not entry.finite:
                reasons.append("no checkpoint has finite weights")
            if reasons:
                warnings.warn(f"{'; '.join(reasons)}; restoring step {entry.step}", RuntimeWarning, stacklevel=3)
            return entry, content
        raise DamagedError(
            f"no checkpoint can be restored: {'; '.join(map(str, errors.values()))}; to start afresh, move them away"
        )

    def _best(self, found: list[CheckpointFile]) -> CheckpointFile:
        entry = best_of(found, self.best)
        unknown = [e.name for e in found if e.serial is None]
        doubt = f"{quoted(unknown)} may be damaged, and cannot be rated"
        if entry is None:
            raise ValueError(
                f"no checkpoint in {printable(self.directory)} is the best: "
                + (doubt if unknown else "that takes finite weights, save(step, metric=...) and best='min' or 'max'")
            )
        if unknown:
            warnings.warn(f"{doubt}; the best of the others is step {entry.step}", RuntimeWarning, stacklevel=3)
        return entry

    def _of_step(self, found: list[CheckpointFile], step: int) -> CheckpointFile:
        if alike := [entry for entry in found if entry.step == step]:
            return min(alike, key=lambda entry: not entry.finite)
        steps = sorted({entry.step for entry in found}, reverse=True)
        raise FileNotFoundError(
            f"no checkpoint of step {step} is in {printable(self.directory)}; it has {quoted(steps) or 'none'}"
        )

    def _read(self, entry: CheckpointFile) -> dict[str, Any]:
        def read() -> tuple[dict[str, Any], DamagedError | None]:
            try:
                return self._files.read(entry.name), None
            except DamagedError as error:
                return {}, error

        content, damage = together(read)  # any other error comes first, so that no rank falls back alone
        if damage := next(filter(None, _ranks.gather(damage)), None):
            self._damaged.add(entry)  # so that it does not count as one that is kept
            raise damage
        self._damaged.discard(entry)
        return content

    def _load(self, entry: CheckpointFile, content: dict[str, Any]) -> None:
        rank, ranks = _ranks.rank(), content["ranks"]
        own = ranks[rank] if rank < len(ranks) else {"objects": {}, "random": None}
        read = None
        if content["shards"]:
            from sapwood.run.checkpoints import dcp

            read = functools.partial(dcp.read, self._files / content["shards"])

        def load() -> None:
            states = decode(content["objects"] | own["objects"])
            wanted = {name: states[name] for name in self.objects if name in states}
            states |= shards.put_back(wanted, self.objects, read, set(content["in_shards"]))
            undo.enter_context(restoring(self.objects, states))

        try:
            with contextlib.ExitStack() as undo:
                together(load)
        except MismatchError as error:
            raise MismatchError(f"{printable(self._files / entry.name)}: {error}") from error.__cause__
        if own["random"] is not None:
            _random.restore(decode(own["random"]))
        if len(ranks) != _ranks.world_size() and rank == 0:
            logger.warning(
                "step %d was saved by %d ranks and is restored on %d; random numbers and data will differ from here",
                *(entry.step, len(ranks), _ranks.world_size()),
            )


def _whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name}: expected an integer, found {printable(repr(value), 60)}")
    if operator.index(value) < least:
        raise ValueError(f"{name}: expected {least} or more, found {value}")
    return operator.index(value)


def _metric(metric: Any) -> float | None:
    if metric is None:
        return None
    if isinstance(metric, numbers.Real):
        return float(metric)
    with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
        return float(metric.item())
    raise TypeError(f"metric: expected one number, found {printable(repr(metric), 60)}")


def _in_background(write: Callable[[], None], what: str) -> Future[None]:
    """Start `write` in a thread that the interpreter waits for at exit."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            write()
            future.set_result(None)
        except BaseException as error:
            error.add_note(f"raised in the background, while {what}")
            try:
                logger.error("%s failed: %s", what, error)  # there may be no next call to raise it
            finally:
                future.set_exception(error)

    threading.Thread(target=run, name="sapwood", daemon=False).start()
    return future
