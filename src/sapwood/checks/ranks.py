"""What shows only between the ranks of a DDP model: copies that drift apart, and data or noise that they all share."""

import gc
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from sapwood._observe.calls import Call
from sapwood._text import counted, listed
from sapwood.checks.evidence import stack
from sapwood.checks.evidence.marks import checksum, sampled_rows, tensors_of
from sapwood.checks.evidence.stack import Place
from sapwood.checks.problem import Problem
from sapwood.checks.run import ENOUGH, BackwardPass, Check, NotMade, Run, WeightUpdate

_MOST_UPDATES = 64
"""Only so many are compared, which bounds what a rank sends."""
_NOISE = ("randn", "randn_like", "normal")
"""Masks are left out. Ranks with one seed share those of dropout, to no harm (test_masks_from_one_seed)."""


class RankCheck(Check):
    """Gathers `facts` on each rank. Rank 0 asks for its problems, once `others` holds the other ranks' facts."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.others: dict[int, Any] = {}
        self.replicas: list[DistributedDataParallel] = []
        self.group: list[int] = []
        """The ranks with which this one shares its first DDP model."""
        self.place = Place()
        self._has_looked = False

    def update(self, update: WeightUpdate) -> None:
        self.place = update.place
        if self._has_looked or not distributed.is_available() or not distributed.is_initialized():
            return
        self._has_looked = True
        # A wrapper that is never called is found too, since that is the commonest cause of a drift.
        alive = [thing for thing in gc.get_objects() if issubclass(type(thing), DistributedDataParallel)]
        stepped = set(map(id, update.parameters))
        self.replicas = [ddp for ddp in alive if not stepped.isdisjoint(map(id, ddp.parameters()))][:1]
        for ddp in self.replicas:
            self.group = distributed.get_process_group_ranks(ddp.process_group)

    def facts(self) -> Any:
        """Give what rank 0 needs from this rank, in a form that JSON keeps."""
        raise NotImplementedError

    def peers(self) -> dict[int, Any]:
        """Give the facts of the other ranks that hold copies of this rank's model."""
        self.need_updates()
        if len(self.group) < 2:
            raise NotMade("no DDP model trained on several ranks")
        peers = {rank: facts for rank, facts in self.others.items() if rank in self.group and facts is not None}
        if not peers:
            raise NotMade("no other rank sent its report")
        return peers


class RanksDiverge(RankCheck):
    """Compares a checksum of each weight before each update."""

    kind = "ranks-diverge"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._checksums: list[dict[str, int]] = []
        self._is_local = False
        self._was_called = False

    def returned(self, module: nn.Module, arguments: Any, result: Any) -> None:
        self._was_called |= isinstance(module, DistributedDataParallel)

    def before_backward(self, backward: BackwardPass) -> None:
        """Note a wrapper that is still running, as Lightning's is around a whole step."""
        self._was_called |= any(isinstance(module, DistributedDataParallel) for module in self.run.running)

    def update(self, update: WeightUpdate) -> None:
        super().update(update)
        for ddp in self.replicas:
            self._is_local |= _averages_later(ddp, update)
            if len(self._checksums) < min(self.run.updates, _MOST_UPDATES):
                shared = [
                    (name, p) for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore
                ]
                self._checksums.append({name: checksum(p) for name, p in shared if p.requires_grad})

    def facts(self) -> Any:
        return self._checksums

    def problems(self) -> Iterator[Problem]:
        peers = self.peers()
        if self._is_local:
            raise NotMade("the ranks update on their own, as in local SGD")
        for rank, theirs in peers.items():
            pairs = list(zip(self._checksums, theirs, strict=False))
            agree = [ours == other for ours, other in pairs]
            # Copies that meet again are averaged by the script (test_weights_that_the_script_averages).
            if len(pairs) < ENOUGH or any(agree[-2:]) or agree != sorted(agree, reverse=True):
                continue
            ours, other = pairs[-1]
            names = [name for name in ours if ours[name] != other.get(name)]
            message = f"The copies on ranks 0 and {rank} have differed since update {agree.count(True)}, in "
            message += f"{counted(len(names), 'parameter')}: {listed(names, 3)}."
            fix = "Change the weights and the averaged gradients in the same way on all ranks."
            if not self._was_called:
                fix = "Call the DDP model itself, and not its .module: only that call averages the gradients."
            yield self.problem(None, self.place, message, fix)
            return


def _averages_later(ddp: DistributedDataParallel, update: WeightUpdate) -> bool:
    """Tell whether this update is meant to be a rank's own (test_local_sgd)."""
    return not ddp.require_backward_grad_sync or hasattr(update.optimizer, "averager")


class RanksRepeat(RankCheck):
    """Compares the ranks' batches, their samplers' seeds, and the noise that they draw for their samples."""

    kind = "ranks-repeat"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._drawn: list[tuple[Place, int, int]] = []
        """Since the last backward pass: the place, rows and checksum of each draw."""
        self._rows: set[int] = set()
        self._noise = defaultdict[Place, dict[int, int]](dict)
        self._has_other_groups = False

    def after(self, call: Call, result: Any) -> None:
        if call.site.op not in _NOISE or call.site.phase != "forward" or result.ndim < 2:
            return
        if self.replicas and self.run.updates < _MOST_UPDATES:
            self._drawn.append((stack.here(), len(result), hash(tuple(sampled_rows(result[:1]).flatten().tolist()))))

    def returned(self, module: nn.Module, arguments: Any, result: Any) -> None:
        if self.replicas and torch.is_grad_enabled() and module is self.replicas[0].module:
            self._rows.update(tensor.size(0) for tensor in tensors_of(arguments)[:1] if tensor.ndim)

    def before_backward(self, backward: BackwardPass) -> None:
        for place, rows, digest in self._drawn:
            if rows in self._rows:  # else each rank may take its part of it (test_noise_that_the_ranks_share_out)
                self._noise[place].setdefault(self.run.updates, digest)
        self._drawn, self._rows = [], set()

    def update(self, update: WeightUpdate) -> None:
        super().update(update)
        if self.replicas and distributed.is_initialized():
            is_everyone = len(self.group) == distributed.get_world_size()
            self._has_other_groups = is_everyone and distributed.get_pg_count() > 1

    def facts(self) -> Any:
        facts: dict[str, Any] = {"batches": [], "sampler": None}
        facts["noise"] = {str(place.line): list(draws.values()) for place, draws in self._noise.items()}
        passes = self.run.passes.training()
        batches = itertools.chain.from_iterable(each.batches for each in passes)
        facts["batches"] = [hash(tuple(batch)) for batch in itertools.islice(batches, _MOST_UPDATES) if batch]
        for first in passes[:1]:
            sampler = first.samplers[-1]
            if type(sampler) is DistributedSampler and sampler.shuffle and sampler.num_replicas > 1:
                facts["sampler"] = {"seed": int(sampler.seed), "size": sampler.total_size}
        return facts

    def problems(self) -> Iterator[Problem]:
        peers = self.peers()
        if self._has_other_groups:  # test_ranks_that_split_each_sample
            raise NotMade("there are other process groups, whose ranks may share a batch on purpose")
        ours, found = self.facts(), dict[str, Problem]()
        for rank, theirs in peers.items():
            for problem in self._compare(ours, theirs, rank):
                found.setdefault(problem.fix, problem)
        return iter(found.values())

    def _compare(self, ours: Any, theirs: Any, rank: int) -> Iterator[Problem]:
        loop = next((each.place for each in self.run.passes.training()), self.place)
        if _are_the_same(ours["batches"], theirs["batches"]):
            message = f"Ranks 0 and {rank} trained on the same batches, in the same order."
            yield self.problem(None, loop, message, "Give the loader a DistributedSampler that knows the rank.")
            return
        first, second = ours["sampler"], theirs["sampler"]
        if first and second and first["size"] == second["size"] and first["seed"] != second["seed"]:
            message = f"The DistributedSamplers of ranks 0 and {rank} have the seeds {first['seed']} and "
            message += f"{second['seed']}. They shuffle differently, so their shares overlap."
            yield self.problem(None, loop, message, "Give the sampler the same seed on all ranks.")
        for place, draws in self._noise.items():
            if _are_the_same(list(draws.values()), theirs["noise"].get(str(place.line), [])):
                message = f"Ranks 0 and {rank} drew the same random numbers for their samples in {len(draws)} updates."
                yield self.problem(None, place, message, "Add the rank to the seed, after the model is created.")


def _are_the_same(ours: list[int], theirs: list[int]) -> bool:
    """Tell whether two series of digests agree. One that is constant is a dummy (test_one_dummy_batch_on_all_ranks)."""
    shared = min(len(ours), len(theirs))
    return len(set(ours[:shared])) >= ENOUGH and ours[:shared] == theirs[:shared]
