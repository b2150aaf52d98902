import pickle

import pytest

import sapwood as sw
from tests.tree.corpus import Frozen, Output, Pair

BATCH = {"image": 1, "target": {"boxes": 2}, "pair": [3, 4]}


@pytest.mark.parametrize(
    ("spec", "args", "kwargs"),
    [
        (None, (BATCH,), {}),
        ("image", (1,), {}),
        (["image", "pair"], (1, [3, 4]), {}),
        ([["target", "boxes"], ("pair", -1), None], (2, 4, BATCH), {}),
        ({"x": "image", "all": None}, (), {"x": 1, "all": BATCH}),
        ((["image"], {"y": ["pair", 0]}), (1,), {"y": 3}),
        ([[], {"y": "image"}], (), {"y": 1}),
        ([], (), {}),
        (sw.tree.NO_ARGS, (), {}),
        (sw.tree.AS_KWARGS, (), BATCH),
    ],
)
def test_specs(spec, args, kwargs):
    extract = sw.tree.extractor(pickle.loads(pickle.dumps(spec)))
    assert extract(BATCH) == pickle.loads(pickle.dumps(extract))(BATCH) == (args, kwargs)


def test_an_index_is_a_key():
    assert sw.tree.extractor(0)(("a", "b")) == (("a",), {})


@pytest.mark.parametrize("batch", [Frozen(1, 2, z=3), Pair(1, 2), Output(loss=1, logits=2)])
def test_records_pass_by_name(batch):
    _, kwargs = sw.tree.extractor(sw.tree.AS_KWARGS)(batch)
    assert list(kwargs.values())[:2] == [getattr(batch, name) for name in kwargs][:2] == [1, 2]


@pytest.mark.parametrize(
    ("spec", "batch", "error", "message"),
    [
        (["image", {"y": "pair"}], BATCH, TypeError, "as the path of argument 1"),
        ({"x": [["a"]]}, BATCH, TypeError, "as the path of argument 'x'"),
        ({0: "image"}, BATCH, TypeError, "strings as the argument names"),
        (sw.tree.AS_KWARGS, [1], TypeError, "named entries, such as a dict, found a list"),
        (sw.tree.AS_KWARGS, {1: 2}, TypeError, "strings as the keys of the batch, found 1"),
        ([["target", "box"]], BATCH, KeyError, r"nothing at 'target\.box'"),
    ],
)
def test_mistakes(spec, batch, error, message):
    with pytest.raises(error, match=message):
        sw.tree.extractor(spec)(batch)
