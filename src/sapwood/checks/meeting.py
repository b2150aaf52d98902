"""Brings the ranks' reports together on rank 0.

It uses the store through which the ranks met, and no collective. So it works after the script has destroyed its process
group, and a rank that has failed, or that is not being checked, costs the others only a wait.
"""

import contextlib
import json
import time
from collections.abc import Iterable
from typing import Any

from torch import distributed

from sapwood import _torch

_PATIENCE = 60.0
"""The seconds to wait for a rank that is being checked."""


class Meeting:
    """Joins the ranks that give the same `name`. One that has not joined after `grace` seconds is left out."""

    def __init__(self, name: str, grace: float = _PATIENCE) -> None:
        self._name, self._grace = name, grace
        self._store: distributed.Store | None = None
        self.rank, self._size = 0, 1
        self.is_reported_by_first = False
        """Whether rank 0 has taken this rank's problems into its own report."""

    @property
    def is_open(self) -> bool:
        return self._store is not None

    def join(self) -> None:
        """Tell the others that this rank is being checked, if it has others by now."""
        if self.is_open or not distributed.is_available() or not distributed.is_initialized():
            return
        if distributed.get_world_size() == 1 or distributed.get_backend() == "fake":
            return
        rank, store = distributed.get_rank(), _torch.default_store()
        try:
            number = store.add(f"sapwood/check/{self._name}/count/{rank}", 1)
        except RuntimeError:  # the store has gone with its process
            return
        self.rank, self._size = rank, distributed.get_world_size()
        self._store = distributed.PrefixStore(f"sapwood/check/{self._name}/{number}", store)
        self._put(f"joined/{self.rank}", True)

    def gather(self) -> dict[int, Any]:
        """On rank 0: give what each other rank has sent."""
        joined = self._wait_for("joined", range(1, self._size), self._grace)
        sent = self._wait_for("sent", joined, _PATIENCE)
        return {rank: message for rank, message in sent.items() if message is not None}

    def answer(self, ranks: Iterable[int], answer: Any) -> None:
        """On rank 0: answer `ranks`, and stay until they have read it, since the store may live in this process."""
        ranks = list(ranks)
        self._put("answer/0", {"ranks": ranks, "answer": answer})
        self._wait_for("left", ranks, _PATIENCE)

    def ask(self, message: Any) -> Any:
        """On any other rank: send `message` to rank 0, and give its answer, or None if there is none."""
        self._put(f"sent/{self.rank}", message)
        joined = self._wait_for("joined", [0], self._grace)
        reply = self._wait_for("answer", joined, _PATIENCE).get(0)
        self._put(f"left/{self.rank}", True)
        if reply is None or self.rank not in reply["ranks"]:
            return None
        self.is_reported_by_first = True
        return reply["answer"]

    def excuse(self) -> None:
        """Leave at once, so that an error of the script's is not held up, and no rank waits for this one."""
        if self.rank == 0:
            self.answer([], None)
        else:
            self._put(f"sent/{self.rank}", None)

    def _put(self, key: str, value: Any) -> None:
        if self._store is not None:
            with contextlib.suppress(RuntimeError):  # the store has gone with its process
                self._store.set(key, json.dumps(value))

    def _wait_for(self, topic: str, ranks: Iterable[int], seconds: float) -> dict[int, Any]:
        """Give the values that `ranks` put under `topic` in time. The store's own `wait` would log a timeout."""
        values: dict[int, Any] = {}
        if self._store is None:
            return values
        deadline = time.monotonic() + seconds
        with contextlib.suppress(RuntimeError):
            for rank in ranks:
                key = f"{topic}/{rank}"
                while not self._store.check([key]) and time.monotonic() < deadline:
                    time.sleep(0.01)
                if self._store.check([key]):
                    values[rank] = json.loads(self._store.get(key))
        return values
