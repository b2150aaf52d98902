"""Trees against optree, accelerate and torch, on one thread."""

from collections import namedtuple
from collections.abc import Iterator
from functools import partial

import optree
import torch
from accelerate.utils import send_to_device
from optree.integrations.torch import tree_ravel

import sapwood as sw
from benchmarks.harness import Row, compare

Record = namedtuple("Record", "state action reward done")
SHAPES = [(4, 4), (4,), (2, 3, 3), (8,), ()]


def layers(shapes: list[tuple[int, ...]]) -> dict[str, object]:
    """1,000 small leaves in 200 dicts and 200 lists."""

    def layer() -> dict[str, object]:
        weight, bias, *rest = (torch.randn(shape) for shape in shapes)
        return {"weight": weight, "bias": bias, "state": rest}

    return {f"layer{index}": layer() for index in range(200)}


def identity(leaf: object) -> object:
    return leaf


def round_trip(ravel, tree) -> object:
    flat, unravel = ravel(tree)
    return unravel(flat)


def five_reductions(x: torch.Tensor) -> object:
    return x.min(), x.max(), x.mean(), x.median(), x.std()


def rows() -> Iterator[Row]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tree = layers(SHAPES)
    records = [Record(*torch.randn(4, 2)) for _ in range(250)]
    for case, mapped in (("dicts and lists", tree), ("250 namedtuples", records)):
        ours, theirs = partial(sw.tree.map, identity, mapped), partial(optree.tree_map, identity, mapped)
        yield compare(f"`map`, 1,000 leaves, {case}", ours, "`optree.tree_map`", theirs, limit=1.3, repeat=10)

    for device, case in (("cpu", "already there"), ("meta", "CPU to meta")):
        ours, theirs = partial(sw.to_device, tree, device), partial(send_to_device, tree, device)
        work = f"`to_device`, 1,000 leaves, {case}"
        yield compare(work, ours, "accelerate's `send_to_device`", theirs, limit=0.75, repeat=3)

    matrices = [(4, 4), (2, 3), (3, 5), (8, 2), (1, 7)]
    cases = {"one shape": layers([(4, 4)] * 5), "ranks 0 to 3": tree, "matrices of five shapes": layers(matrices)}
    cases["500 weights and biases"] = [{"weight": torch.randn(8, 8), "bias": torch.randn(8)} for _ in range(500)]
    cases["shapes in no order"] = [torch.randn(torch.randint(1, 9, (2,)).tolist()) for _ in range(1000)]
    for case, small in cases.items():
        ours, theirs = partial(round_trip, sw.tree.ravel, small), partial(round_trip, tree_ravel, small)
        yield compare(
            f"`ravel` then `unravel`, 1,000 small leaves, {case}", ours, "optree", theirs, limit=0.67, repeat=2
        )

    large = {f"layer{index}": {"weight": torch.randn(500, 999), "bias": torch.randn(500)} for index in range(28)}
    ours = partial(sw.tree.ravel, large, out=torch.empty(14_000_000))
    yield compare("`ravel(out=)`, 14M values", ours, "optree", partial(tree_ravel, large), limit=0.25)

    x = torch.randn(10_000_000)
    peer = "torch's min, max, mean, median and std"
    yield compare("`stats`, 10M float32", partial(sw.stats, x), peer, partial(five_reductions, x), limit=0.25, pairs=10)
