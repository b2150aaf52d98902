"""Checkpoints, meters and logs on real ranks. Ranks are slow to start, so each pair does several things."""

import logging
import math
import os
import pickle
import resource
import shutil
import zlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sapwood as sw
from sapwood._state.file import DamagedError
from sapwood.run.checkpoints.directory import Directory
from sapwood.run.checkpoints.summary import summarise
from tests.processes import forked
from tests.ranks import on_ranks
from tests.run.checkpoints.training import network, train, weights


def shard(model):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model[0])
    return fully_shard(model)


def seeded_apart(wrap):
    def wrapped(model):
        sw.set_seed(torch.initial_seed() + dist.get_rank())
        return wrap(model)

    return wrapped


def failure(call):
    with pytest.raises(Exception) as caught:
        call()
    return f"{type(caught.value).__name__}: {caught.value}"


def load(directory, wrap):
    model = wrap(network())
    optimizer = torch.optim.AdamW(model.parameters())
    step = sw.Checkpoints(directory, {"model": model, "optimizer": optimizer}).restore()
    moments = [state["exp_avg"] for state in optimizer.state.values()]
    found = step, weights(model), [(t.full_tensor() if hasattr(t, "full_tensor") else t).tolist() for t in moments]
    model(torch.rand(4, 3)).sum().backward()
    optimizer.step()
    return found


def on_two(rank, folder):
    found = {}
    for name, wrap in {"ddp": DistributedDataParallel, "fsdp": shard}.items():
        options = {"wrap": seeded_apart(wrap), "shuffle": "epoch"}
        found[name] = train(folder / name, 7, **options)
        train(folder / f"{name} resumed", 4, wait=False, **options)
        found[f"{name} resumed"] = train(folder / f"{name} resumed", 7, seed=99, **options)
    found["loaded"] = load(folder / "fsdp", shard)
    found["loaded from one"] = load(folder / "one", shard)

    torch.manual_seed(0)
    sw.Checkpoints(folder / "large", {"model": DistributedDataParallel(nn.Linear(500, 500))}).save(1)

    model, values = shard(network()), {"hook": print} if rank else {}
    checkpoints = sw.Checkpoints(folder / "faults", {"model": model, "values": values}, keep=1)
    found["refused"] = failure(lambda: checkpoints.save(1))
    values.clear()
    checkpoints.save(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]) if rank else limits)
    checkpoints.save(2, wait=False)
    found["full"] = failure(checkpoints.wait)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    if rank:
        model[0].weight.detach().to_local().fill_(math.nan)
    checkpoints.save(3)
    other = shard(network())
    before = weights(other)
    unfit = sw.Checkpoints(folder / "faults", {"model": other, "values": nn.Linear(1, 1) if rank else {}})
    found["mismatch"] = failure(lambda: unfit.restore(1)), weights(other) == before
    with pytest.warns(RuntimeWarning, match="step 3 has non-finite weights"):
        found["fallback"] = checkpoints.restore()

    def read(directory, name):
        raise MemoryError("none left") if rank else DamagedError("a shard is damaged")

    with mock.patch.object(Directory, "read", read):
        found["damage and no memory"] = failure(checkpoints.restore)

    meter, group = sw.AverageMeter("loss"), sw.AverageMeterGroup()
    meter.update(torch.tensor(1.0 + rank), n=1 + 2 * rank)
    meter.sync(), meter.sync()
    found["synced"] = meter.avg, meter.count
    meter.update(10.0, n=rank)
    meter.sync()
    found["synced again"] = meter.sum, meter.count
    group.update({"b": 1, "a": 10} if rank else {"a": 20, "b": 3, "c": 5})
    group.sync(), group.sync()
    found["group"] = {name: (group[name].avg, group[name].count) for name in group}

    with sw.run.log_to(folder / "train.log"):
        logging.info("from %d", rank)
    # The process group is destroyed before this write ends.
    sw.Checkpoints(folder / "last", {"model": model}).save(5, wait=False)
    return found


def on_three(rank, folder):
    torch.seed()  # a fork has the seed of its siblings
    return load(folder / "fsdp", shard), load(folder / "ddp", DistributedDataParallel), torch.rand(1).item()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def two(folder):
    train(folder / "one", 2)
    return on_ranks(on_two, folder)


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_each_rank_resumes_bit_identically(two, name):
    assert two[0][name][1] != two[1][name][1]
    for found in two:
        assert found[f"{name} resumed"] == found[name]


def test_replicated_weights_are_written_once(two, folder):
    [file] = (folder / "large").iterdir()
    assert 1_000_000 < file.stat().st_size < 1_100_000
    assert list(torch.load(file, weights_only=True)["objects"]["model"]) == ["weight", "bias"]


def test_shards_restore_at_other_world_sizes(two, folder):
    assert two[0]["loaded"][:2] == (7, two[0]["fsdp"][0])
    assert load(folder / "fsdp", lambda model: model) == two[0]["loaded"]
    assert load(folder / "one", lambda model: model) == two[1]["loaded from one"]
    three = on_ranks(on_three, folder, world_size=3, context=forked)
    assert three[0][0] == three[2][0] == two[0]["loaded"]
    assert three[2][1][:2] == (7, two[0]["ddp"][0])
    assert len({found[2] for found in three}) == 3


def test_torch_reads_the_shards_and_old_ones_are_pruned(two, folder):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    shards = sorted((folder / "fsdp").glob("*.shards"))
    assert [path.name[:13] for path in shards] == [path.stem for path in sorted((folder / "fsdp").glob("*.pt"))]
    assert sorted(os.listdir(shards[-1])) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    dcp_to_torch_save(shards[-1], folder / "whole.pt")
    assert torch.load(folder / "whole.pt")["model.0.weight"].tolist() == two[0]["fsdp"][0][0]
    assert summarise(shards[-1]) == summarise(folder / "fsdp" / "step-00000007.pt")
    assert "of 2 ranks" in summarise(shards[-1])


def test_a_fault_on_one_rank_reaches_all(two, folder):
    for found in two:
        assert "at 'values.hook'" in found["refused"]
        assert found["full"].startswith("OSError")
        assert "'values' is missing saved values for weight" in found["mismatch"][0]
        assert found["mismatch"][1]
        assert found["fallback"] == 1
        assert found["damage and no memory"] == "MemoryError: none left"
    assert [name[:13] for name in sorted(os.listdir(folder / "faults"))] == ["step-00000001"] * 2 + [
        "step-00000003"
    ] * 2


def test_a_write_outlives_the_process_group(two, folder):
    assert sw.Checkpoints(folder / "last", {"model": network()}).restore(5) == 5


@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_bytes(path.read_bytes()[:-1] + b"!")])
def test_a_damaged_shard_is_noticed(two, folder, tmp_path, damage):
    shutil.copytree(folder / "fsdp", tmp_path, dirs_exist_ok=True)
    damage(next(tmp_path.glob("step-00000007.*/__1_0.distcp")))
    with pytest.warns(RuntimeWarning, match=r"__1_0\.distcp is .*; restoring step 6"):
        assert load(tmp_path, lambda model: model)[0] == 6


def test_metadata_runs_no_code(two, folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    shutil.copytree(folder / "fsdp", tmp_path, dirs_exist_ok=True)
    content = torch.load(tmp_path / "step-00000007.pt")
    data = pickle.dumps(Payload())
    (tmp_path / content["shards"] / ".metadata").write_bytes(data)
    content["shard_checksums"][".metadata"] = zlib.crc32(data)
    torch.save(content, tmp_path / "step-00000007.pt")
    with pytest.raises(ValueError, match=r"it names posix\.mkdir"):
        load(tmp_path, lambda model: model)
    assert not (tmp_path / "ran").exists()


def test_meters_count_each_value_once(two):
    for found in two:
        assert found["synced"] == (1.75, 4)
        assert found["synced again"] == (17, 5)
        assert found["group"] == {"a": (15, 2), "b": (2, 2), "c": (5, 1)}


def test_ranks_share_no_log(two, folder):
    for name, message in {"train.log": "from 0", "train.rank1.log": "from 1"}.items():
        [line] = (folder / name).read_text().splitlines()
        assert line.endswith(message)
