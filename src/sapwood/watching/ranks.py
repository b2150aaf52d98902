"""The other ranks of a watched loop. Nobody has promised that they call the same things, and a lone collective hangs.

Ranks agree on one thing only: a backward pass that reduces gradients is made by all of them. So that is the only place
where the watch adds a collective, and it adds one only where it must: for a sharded model, whose ranks each see a part
of the gradients, or for an option that acts on the loss. Under DDP with the default options it adds none.

To explain a fault together, the ranks first meet at the store. One that waits there in vain goes on alone.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sapwood import _ranks, _signals, _torch
from sapwood._loop.events import Backward, Event, Listener
from sapwood._loop.index import ModelIndex
from sapwood._loop.training import Training
from sapwood._ranks import Group
from sapwood.guard.driver import Driver
from sapwood.guard.step.readings import Shared

PATIENCE = 5.0
"""How many seconds a rank waits at a meeting. They have just left a collective together, and the others may be waiting
in the script's next one, so this stays far below any timeout of a process group."""
_MOST_MISSED = 3
"""After this many meetings in a row that not all came to, a rank goes to no more."""


class WatchedRanks(Listener):
    """A listener of its own, so that it goes on with its collective whatever becomes of the rest of the watch."""

    wants = (Backward,)

    def __init__(self, driver: Driver, *, needs_agreement: bool) -> None:
        self._driver, self._needs_agreement = driver, needs_agreement
        self.rank: int | None = None
        """This process's, once it is known to train with others."""
        self.is_sharing = False
        self._team: _Team | None = None
        self._count_before: int | None = None
        self._pass: int | None = None
        """The count of collectives after the open step's latest reducing pass. It is the same on all ranks."""
        self._shared: Tensor | None = None
        self._meetings: dict[str, Group | None] = {}
        self._missed = 0

    def follow(self, training: Training, index: ModelIndex) -> None:
        """Find the ranks that train these members. The first that are found stay, for as long as their group does."""
        if self._team is not None and self._team.is_alive():
            self._team.add(index)
        elif (group := training.group(index)) is not None and (team := _Team.of(group, index)) is not None:
            self._team, self.rank, self.is_sharing = team, _ranks.rank(), False

    def begin_step(self) -> None:
        self._pass = self._shared = None

    def before(self, event: Event) -> None:
        if self._team is not None and type(event) is Backward and event.trains:
            self._count_before = self._team.collectives()

    def after(self, event: Event, result: Any) -> None:
        team = self._team
        if team is None or type(event) is not Backward or not event.trains:
            return
        count = team.collectives()
        if count is None or self._count_before is None or count == self._count_before:
            self._shared = None
            return
        self._pass, self._meetings = count, {}
        if not team.has_asked and (self._needs_agreement or team.is_sharded):
            team.has_asked = True
            self.is_sharing = self._all_come(team, "all watched")
        if self.is_sharing:
            group = team.group()
            self._shared = group.all_reduce(self._own_numbers(group.device))

    def failed(self, error: Exception) -> None:
        """Forget the pass. What has failed is the store or the group, and the script will hear of that by itself."""
        self.begin_step()

    def shared_numbers(self) -> Tensor | None:
        return self._shared

    def meet(self, point: str) -> Group | None:
        team = self._team
        if team is None or self._pass is None or self._missed >= _MOST_MISSED:
            return None
        if point not in self._meetings:
            have_all_come = self._all_come(team, point)
            self._missed = 0 if have_all_come else self._missed + 1
            self._meetings[point] = team.group() if have_all_come else None
        return self._meetings[point]

    def stop_meeting(self) -> None:
        """Go to no meeting over the open step, since the loop has ended on this rank."""
        self.begin_step()

    def _own_numbers(self, device: torch.device) -> Tensor:
        """Give this rank's part of the sums. The others count on it, so zeros stand in if there is no step to ask."""
        with _signals.errors_ignored(), _torch.unwatched():
            if (numbers := self._driver.numbers_to_share(device)) is not None:
                return numbers
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        return torch.zeros(len(Shared._fields), dtype=dtype, device=device)

    def _all_come(self, team: "_Team", point: str) -> bool:
        """Wait for all ranks at a point after the latest reducing pass. The first that knows the answer gives it."""
        store, key = _torch.default_store(), f"sapwood/meeting/{team.name}/{self._pass}/{point}"
        is_last = store.add(f"{key}/count", 1) == team.group().size
        if not is_last:
            _ranks.wait_until_set(key, PATIENCE)
        answer: bytes = store.compare_set(key, "", str(is_last))
        return answer == b"True"


class _Team:
    """The process group of a parallel model. It is held weakly, so that the script can destroy it."""

    def __init__(self, group: Group, reducing: list[Any], *, is_sharded: bool) -> None:
        process_group: Any = group.process_group or dist.group.WORLD
        self.name = f"{process_group.group_name}-{min(dist.get_process_group_ranks(process_group))}"
        self.is_sharded = is_sharded
        self.has_asked = False
        """Whether the ranks have found out if all of them are watched."""
        self._process_group, self._device = weakref.ref(process_group), group.device
        self._reducing = [weakref.ref(each) for each in reducing]
        self._replicated: weakref.WeakSet[Any] = weakref.WeakSet()

    @classmethod
    def of(cls, group: Group, index: ModelIndex) -> "_Team | None":
        """Give None for a mesh that leaves some ranks out, since no one group has all of its ranks."""
        reducing = [group.process_group or dist.group.WORLD]
        meshes = [p.device_mesh for p in index.parameters if _torch.is_sharded(p)]  # type: ignore[attr-defined]
        if group.process_group is None and meshes:
            if meshes[0].size() != _ranks.world_size():
                return None
            reducing = meshes[0].get_all_groups()
        team = cls(group, reducing, is_sharded=bool(meshes))
        team.add(index)
        return team

    def add(self, index: ModelIndex) -> None:
        self._replicated.update(index.replicated)

    def is_alive(self) -> bool:
        process_group = self._process_group()
        return process_group is not None and _torch.is_in_use(process_group)

    def group(self) -> Group:
        return Group(self._process_group(), self._device)

    def collectives(self) -> int | None:
        """Count those that the script has made on the groups that reduce. None if the ranks may not be in step."""
        if not self.is_alive() or any(map(_torch.is_joining, self._replicated)):
            return None
        counts = [_torch.collectives_so_far(each()) for each in self._reducing]
        known = [count for count in counts if count is not None]
        return sum(known) if len(known) == len(counts) else None
