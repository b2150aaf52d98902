"""A roll call of the ranks, through the key-value store at which they have met. It makes no collective.

One key holds the latest call, such as "3 open". A rank that has stalled raises that number, and of many that try, the
store lets one win. Each other rank sees the new call when it next looks, and appends one line to that call's key. The
caller alone reads the lines, so a call costs the store a few requests for each rank. When the caller has printed a
report it sets the key to "3 told", which keeps the others from printing theirs.
"""

import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from sapwood import _threads, _torch
from sapwood.watching.stalls.whereabouts import Whereabouts

T = TypeVar("T")

_PATIENCE = 3.0
"""Seconds for one request. A store whose host is frozen never answers."""
_LOOKS_A_SECOND = 100
"""How often all the ranks together may look for a call."""


class RollCall(NamedTuple):
    number: int
    is_told: bool = False

    def __str__(self) -> str:
        return f"{self.number} {'told' if self.is_told else 'open'}"

    @classmethod
    def read(cls, stored: bytes) -> "RollCall":
        number, state = stored.decode().split()
        return cls(int(number), state == "told")


def interval(world_size: int) -> float:
    """Give the seconds between two looks of a rank that is waiting."""
    return max(1.0, world_size / _LOOKS_A_SECOND)


def is_hosted_by_rank_0() -> bool:
    """Tell whether the store ends with rank 0. Under torchrun the launcher has it."""
    is_tcp = isinstance(_torch.innermost_store(_torch.default_store()), dist.TCPStore)
    return is_tcp and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


class Roll:
    """One rank's end. Each method raises OSError if the store fails, or does not answer in time.

    `store` gives the store for each request, since holding on to it would keep its port open after the group is gone.
    """

    def __init__(self, store: Callable[[], Any] = _torch.default_store) -> None:
        self._store = store
        self._own_connection: Any = None
        self._prefix = f"sapwood/roll/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"

    def latest(self) -> RollCall:
        return RollCall.read(self._ask(lambda store: store.compare_set(f"{self._prefix}/call", "", str(RollCall(0)))))

    def open(self, latest: RollCall) -> RollCall | None:
        """Begin the call after `latest`. None if another rank has been quicker."""
        call = RollCall(latest.number + 1)
        if not self.is_first(f"{call.number}/caller"):
            return None
        self._ask(lambda store: store.set(f"{self._prefix}/call", str(call)))
        return call

    def close(self, call: RollCall) -> None:
        """Let the others know that the stall has been reported."""
        told = call._replace(is_told=True)
        self._ask(lambda store: store.compare_set(f"{self._prefix}/call", str(call), str(told)))

    def answer(self, call: RollCall, whereabouts: Whereabouts) -> None:
        self._append(str(call.number), whereabouts)

    def sign_off(self, whereabouts: Whereabouts) -> None:
        """Leave the answer to all later calls."""
        self._append("ended", whereabouts)

    def collect(
        self, call: RollCall, world_size: int, seconds: float, wait: Callable[[float], object]
    ) -> list[Whereabouts]:
        """Give the answers once all have come, or `seconds` have passed, or `wait` has returned True."""
        end = time.monotonic() + seconds
        names = ("ended", str(call.number))
        found: list[Whereabouts] = []
        counted = None
        while True:
            count = sum(map(self._count, names))
            is_over = time.monotonic() > end
            if count != counted and (count >= world_size or is_over):
                # A later line of one rank replaces its earlier one.
                found = list({answer.rank: answer for name in names for answer in self._read(name)}.values())
                counted = count
            if len(found) >= world_size or is_over or wait(interval(world_size) / 5):
                self._ask(lambda store: store.set(f"{self._prefix}/{call.number}/lines", ""))
                return found

    def is_first(self, name: str) -> bool:
        """Tell whether no rank has asked this of `name` before."""
        return bool(self._ask(lambda store: store.add(f"{self._prefix}/{name}", 1)) == 1)

    def post(self, name: str, text: str) -> None:
        self._ask(lambda store: store.set(f"{self._prefix}/{name}", text))

    def posted(self, name: str) -> str | None:
        key = f"{self._prefix}/{name}"
        return self._ask(lambda store: store.get(key).decode() if store.check([key]) else None)

    def _append(self, name: str, whereabouts: Whereabouts) -> None:
        self._ask(lambda store: store.append(f"{self._prefix}/{name}/lines", whereabouts.to_line()))
        self._ask(lambda store: store.add(f"{self._prefix}/{name}/count", 1))

    def _count(self, name: str) -> int:
        return int(self._ask(lambda store: store.add(f"{self._prefix}/{name}/count", 0)))

    def _read(self, name: str) -> list[Whereabouts]:
        return [Whereabouts.from_line(line) for line in (self.posted(f"{name}/lines") or "").splitlines()]

    def _ask(self, request: Callable[[Any], T]) -> T:
        """Make a request. A TCP store's client serves one at a time, so if the script waits in it, connect again."""
        if self._own_connection is None:
            try:
                return _threads.within(_PATIENCE, lambda: request(self._store()))
            except TimeoutError:
                self._own_connection = _threads.within(_PATIENCE, self._connect)
            if self._own_connection is None:
                raise TimeoutError("the store is busy")
        return _threads.within(_PATIENCE, lambda: request(self._own_connection))

    def _connect(self) -> Any:
        store = self._store()
        if isinstance(_torch.innermost_store(store), dist.TCPStore) and hasattr(store, "clone"):  # not in torch 2.6
            return store.clone()
        return None
