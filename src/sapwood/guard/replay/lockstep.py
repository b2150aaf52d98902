"""Keeps the ranks' replays in step, so that whatever becomes of one, no other is left waiting."""

import zlib

from sapwood import _ranks
from sapwood._observe.calls import Call, Observer, tensors_in
from sapwood._ranks import Group

COLLECTIVES = ("c10d", "_c10d_functional")


class Abandoned(BaseException):
    """Ends a replay at a collective that the other ranks will not make."""


class Lockstep(Observer):
    """Before each collective of one replay, the ranks ask each other whether all are about to make it.

    A rank whose replay has ended, for any reason, answers no, and that ends the others'. With no `group`, the other
    ranks are not replaying at all.
    """

    def __init__(self, group: Group | None) -> None:
        self.group = group
        self.saw_collective = False
        self._over = group is None

    def before(self, call: Call) -> None:
        name = call.schema.name
        if call.schema.namespace not in COLLECTIVES or "wait" in name or "wrap" in name or _ranks.world_size() == 1:
            return
        self.saw_collective = True
        if name.startswith(("send", "recv", "isend", "irecv", "batch_p2p")):
            raise Abandoned(
                "send and recv, as in pipeline parallelism, are not replayed; the guard only detects the fault"
            )
        if self.group is not None and not self._over:
            size = 0 if "all_to_all" in name or "alltoall" in name else next(tensors_in(call.args)).numel()
            mark = zlib.crc32(f"{name} {size}".encode()) % 65536
            ended, marks, squares = self.group.total(0, mark, mark * mark)
            self._over = ended > 0 or self.group.size * squares != marks * marks
        if self._over:
            raise Abandoned("it needs the other ranks, which did not reach this point")

    def end(self) -> None:
        if self.group is not None and not self._over:
            self._over = True
            self.group.total(1, 0, 0)
