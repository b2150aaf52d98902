import copy
import itertools
import pickle
import random
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

from sapwood.data import MultiProcessSampler
from tests.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
N = 46


class Indices(data.IterableDataset):
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        yield from self.sampler


class Custom(data.Sampler):
    """Draws from every global generator as it goes, and from its own, and shuffles its list in place."""

    def __init__(self, size):
        self.indices, self.rng, self.python = list(range(size)), np.random.default_rng(), random.Random()

    def __iter__(self):
        self.rng.shuffle(self.indices)
        self.python.shuffle(self.indices)
        left = list(self.indices)
        while left:
            yield left.pop((random.getrandbits(9) + np.random.randint(99) + int(torch.randint(99, ()))) % len(left))

    def __len__(self):
        return len(self.indices)


SHUFFLERS = {
    "random": lambda: data.RandomSampler(range(N)),
    "generator": lambda: data.RandomSampler(range(N), generator=torch.Generator().manual_seed(3)),
    "subset": lambda: data.SubsetRandomSampler(range(N)),
    "weighted": lambda: data.WeightedRandomSampler([1.0] * N, N, replacement=False),
    "distributed": lambda: data.DistributedSampler(range(N), num_replicas=1, rank=0),
    "custom": lambda: Custom(N),
}


def loader(sampler, workers=0, **options):
    return data.DataLoader(Indices(sampler), sampler.batch_size, num_workers=workers, collate_fn=list, **options)


def flat(batches):
    return [index for batch in batches for index in batch]


@pytest.mark.parametrize("name", SHUFFLERS)
def test_workers_give_the_batches_of_one_process(name):
    sampler = MultiProcessSampler(SHUFFLERS[name](), batch_size=8)
    orders = []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        alone = list(loader(sampler))
        assert list(loader(sampler, 3)) == alone
        assert sorted(flat(alone)) == list(range(N)) != flat(alone)
        orders.append(alone)
    assert orders[0] != orders[1]


def test_drop_last_drops_one_batch():
    batches = list(loader(MultiProcessSampler(range(N), batch_size=8), 3, drop_last=True))
    assert len(batches) == 5
    assert flat(batches) == list(range(40))


@pytest.mark.parametrize(("method", "workers"), [("fork", 3), ("spawn", 2)])
def test_set_epoch_reaches_persistent_workers_and_resumes(method, workers):
    reference = MultiProcessSampler(SHUFFLERS["generator"](), batch_size=8)
    sampler = copy.deepcopy(reference)
    batches = loader(sampler, workers, persistent_workers=True, multiprocessing_context=method)
    for epoch, skip in [(0, 0), (1, 1), (1, 5), (2, 6), (2, 9), (3, 0)]:
        reference.set_epoch(epoch)
        sampler.set_epoch(epoch, skip_batches=skip)
        expected = list(loader(reference))[skip:]
        assert list(batches) == expected
        assert len(sampler) == len(flat(expected))


@pytest.mark.parametrize("name", SHUFFLERS)
def test_global_generators_are_neither_moved_nor_used(name):
    def draws(seed, between):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        return [(random.random(), np.random.rand(), float(torch.rand(()))) for _ in between()]

    inner, orders = SHUFFLERS[name](), []

    def indices():
        orders.append([])
        for index in MultiProcessSampler(inner, seed=7):
            yield orders[-1].append(index)

    for seed in 1, 2:
        assert draws(seed, indices) == draws(seed, lambda: range(N))
    assert orders[0] == orders[1]
    has_own_seed = name == "distributed"
    assert (list(MultiProcessSampler(inner, seed=8)) == orders[0]) == has_own_seed


def test_a_resumed_run_ends_with_the_same_weights():
    def train(steps, saved=None):
        torch.manual_seed(0)
        weight, step = torch.zeros(N), 0
        if saved:
            weight, step = saved[0].clone(), saved[1]
            torch.set_rng_state(saved[2])
        sampler = MultiProcessSampler(SHUFFLERS["random"](), batch_size=8)
        batches = loader(sampler, 2 if saved else 0, generator=torch.Generator())
        while True:
            sampler.set_epoch(*divmod(step, 6))
            for batch in batches:
                weight[batch] += torch.rand(len(batch))
                step += 1
                if step == steps:
                    return weight, step, torch.get_rng_state()

    assert torch.equal(train(15, saved=train(8))[0], train(15)[0])


def test_the_default_seed_is_that_of_the_run_whenever_the_sampler_is_made():
    def order(seed, draws):
        torch.manual_seed(seed)
        torch.rand(draws)
        return list(MultiProcessSampler(SHUFFLERS["random"]()))

    assert order(1, 0) == order(1, 50) != order(2, 0)


def test_an_epoch_set_on_the_wrapped_sampler_counts():
    inner = SHUFFLERS["distributed"]()
    inner.set_epoch(4)
    assert list(MultiProcessSampler(inner)) == list(inner)


class Warnings(Indices):
    def __iter__(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(self.sampler)
        yield from (str(warning.message) for warning in caught)


def test_more_workers_than_batches_is_one_warning():
    def messages(size, skip):
        sampler = MultiProcessSampler(range(size), batch_size=8)
        sampler.set_epoch(0, skip)
        return list(data.DataLoader(Warnings(sampler), None, num_workers=3))

    assert messages(8, 0) == ["More workers (3) than batches (1): some stay idle. Lower num_workers."]
    assert messages(17, 2) == []


def test_no_list_of_indices_is_kept():
    tracemalloc.start()
    sampler = MultiProcessSampler(data.SequentialSampler(range(10**12)), batch_size=1000)
    sampler.set_epoch(0, skip_batches=50)
    first = list(itertools.islice(sampler, 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert first == [50_000, 50_001]
    assert peak < 10**6


def split_on_rank(rank, made_early):
    torch.manual_seed(rank)
    results = {}
    for mode, size in itertools.product(["exact", "pad", "drop", None], [1, 11, 12]):
        sampler = MultiProcessSampler(data.RandomSampler(range(size)), batch_size=2, ranks=mode)
        sampler.set_epoch(1)
        results[mode, size] = list(sampler)
        assert len(sampler) == len(results[mode, size])
        if size == 11:
            sampler.set_epoch(1, skip_batches=1)
            assert flat(loader(sampler, 2, multiprocessing_context="fork")) == results[mode, size][2:]
    early = pickle.loads(made_early)
    results["early"] = flat(loader(early, 1, multiprocessing_context="spawn" if rank else "fork"))
    return results


def test_two_ranks():
    zero, one = on_ranks(split_on_rank, pickle.dumps(MultiProcessSampler(range(5), ranks="exact")))
    assert (zero["early"], one["early"]) == ([0, 2, 4], [1, 3])
    for size in 1, 11, 12:
        assert sorted(zero["exact", size] + one["exact", size]) == list(range(size))
        assert len(zero["pad", size]) == len(one["pad", size]) == (size + 1) // 2
        assert set(zero["pad", size] + one["pad", size]) == set(range(size))
        assert len(zero["drop", size]) == len(one["drop", size]) == size // 2
        assert len(set(zero["drop", size] + one["drop", size])) == size // 2 * 2
        assert sorted(zero[None, size]) == sorted(one[None, size]) == list(range(size))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MultiProcessSampler(iter([1])), "iterated once an epoch, found list_iterator"),
        (lambda: MultiProcessSampler([1], batch_size=0), "batch_size must be an integer of at least 1, found 0"),
        (lambda: MultiProcessSampler([1], ranks="all"), "'exact', 'pad', 'drop' or None, found 'all'"),
        (lambda: MultiProcessSampler(SHUFFLERS["distributed"](), ranks="pad"), "already splits across ranks"),
        (lambda: MultiProcessSampler(Indices([1]), ranks="pad"), "needs a sampler with a length"),
        (lambda: MultiProcessSampler([1]).set_epoch(0, -1), "skip_batches must be an integer of at least 0"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_the_epoch_can_be_read_back():
    sampler = MultiProcessSampler(range(3))
    assert sampler.epoch is None
    sampler.set_epoch(4, skip_batches=1)
    assert sampler.epoch == 4
