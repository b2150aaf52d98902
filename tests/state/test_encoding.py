import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import pathlib
import random
import subprocess
import sys
import threading
import types
import uuid
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from sapwood._state import classes
from sapwood._state.encoding import TAG, decode, encode


def saved(tree, **options):
    buffer = io.BytesIO()
    torch.save(encode(tree, **options), buffer)
    return buffer.getvalue()


def loaded(data):
    return decode(torch.load(io.BytesIO(data), weights_only=True))


def round_trip(tree, **options):
    return loaded(saved(tree, **options))


class Split(enum.Enum):
    TRAIN = "train"
    ODD = object()


class Level(enum.IntFlag):
    LOW = 1
    HIGH = 2


Pair = collections.namedtuple("Pair", "left right")
BUILT = []


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    x: object
    ids: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        BUILT.append(self)


class Options(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Lookup(collections.abc.Mapping):
    def __init__(self, required):
        self._items = required

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Marked(torch.Tensor):
    pass


VALUES = [
    *(None, True, 3, -(2**5000), 1.5, 2j, "text\ud800", b"", b"\xff\x00", bytearray(), ..., range(1, 9, 2)),
    *(slice(1, None, 2), {1, (2, "a")}, frozenset({Split.TRAIN}), Split.TRAIN, Split.ODD, Level.LOW | Level.HIGH),
    *(np.float32(0.1), np.float64(0.1), np.uint64(2**64 - 1), np.bool_(True), np.str_("ab"), np.bytes_(b"a")),
    *(np.longdouble(1) / 3, np.complex64(1j), np.datetime64("2020-02-29"), np.timedelta64(3, "s"), np.dtype("<f2")),
    *(pathlib.Path("a/b"), pathlib.PureWindowsPath("c:/a"), pathlib.PurePosixPath("a"), uuid.UUID(int=5)),
    *(datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.date(2020, 1, 2), datetime.timedelta(1, 2, 3)),
    *(decimal.Decimal("0.10"), fractions.Fraction(1, 3)),
    *(torch.bfloat16, torch.float8_e5m2, torch.device("cuda:1"), torch.sparse_coo, torch.channels_last),
    *(torch.Size([2, 3]), Pair(1, [2]), Sample(1, [np.int8(2)]), Options(a=1), Lookup({"a": {1}})),
    *(collections.deque([1], 3), collections.defaultdict(list, a=[1]), collections.Counter("aab")),
    *(collections.OrderedDict(b=1, a=2), collections.UserDict(a=1), collections.UserList([1])),
    *(collections.ChainMap({"a": 1}, {"b": 2}), types.SimpleNamespace(a=1), argparse.Namespace(out=pathlib.Path())),
    *({Split.TRAIN: 1, np.int64(2): 2, (1, 2): 3}, {TAG: "set", "value": [1]}, collections.Counter({b"a": 2})),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("copy", [False, True])
def test_values_come_back_equal_and_of_their_type(value, copy):
    back = round_trip({"in": [value]}, copy=copy)["in"][0]
    assert type(back) is type(value)
    assert back == value


def test_plain_things_stay_plain():
    tree = {"a": [1, 2.0, "x", None], (1, 2): (True, torch.float32), 3: collections.OrderedDict(b=1)}
    assert encode(tree) == tree


@given(hnp.arrays(hnp.nested_dtypes(max_leaves=3), hnp.array_shapes(min_dims=0, min_side=0, max_side=3)))
def test_arrays_of_any_dtype(array):
    back = round_trip(array.T)
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.T.shape, array.T.tobytes())
    assert back.flags.writeable


@given(
    st.recursive(
        st.none() | st.integers() | st.binary() | st.text() | st.frozensets(st.integers()),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.binary() | st.text(), inner),
        max_leaves=8,
    )
)
def test_any_nesting(tree):
    assert round_trip(tree) == tree


def test_object_arrays_are_stored_by_item():
    array = np.empty(2, object)
    array[:] = [[1, 2], pathlib.Path("a")]
    assert round_trip(array).tolist() == [[1, 2], pathlib.Path("a")]


def test_containers_keep_what_they_hold_besides_items():
    state = round_trip(nn.BatchNorm1d(1).state_dict())
    assert state._metadata[""]["version"] == 2
    assert round_trip(collections.deque([1], 3)).maxlen == 3
    assert round_trip(collections.defaultdict(list))["new"] == []
    options = round_trip(Options(a=1))
    options.b = 2
    assert options == {"a": 1, "b": 2}


def test_no_constructor_runs():
    data = saved(Sample(1))
    BUILT.clear()
    assert loaded(data).x == 1
    assert not BUILT


def test_a_class_made_inside_a_function_is_found():
    @dataclasses.dataclass
    class Local:
        x: int

    assert round_trip(Local(1)) == Local(1)


def test_batches_of_libraries():
    from tensordict import TensorDict
    from transformers import BatchEncoding
    from transformers.modeling_outputs import CausalLMOutput

    x = torch.arange(6.0).view(2, 3)
    encoding = BatchEncoding({"input_ids": x})
    encoding._encodings = [threading.Lock()]
    nested = TensorDict({"x": x, "inner": {"y": x + 1}, "name": "cat"}, [2]).lock_()
    packed = pack_sequence([x[0, :2], x[1]], enforce_sorted=False)
    back = round_trip([encoding, CausalLMOutput(logits=x), nested, packed, x.max(0)])

    assert [type(part) for part in back[:4]] == [BatchEncoding, CausalLMOutput, TensorDict, type(packed)]
    assert torch.equal(back[0].to("cpu").input_ids, x)
    assert back[1].loss is None
    assert back[1].logits is back[1]["logits"] is back[1][0]
    assert back[2].batch_size == (2,)
    assert back[2]["name"] == "cat"
    assert torch.equal(back[2][1]["inner", "y"], x[1] + 1)
    assert torch.equal(pad_packed_sequence(back[3])[0], pad_packed_sequence(packed)[0])
    assert torch.equal(back[4].values, x[1])


def test_without_the_class_the_fields_remain(tmp_path, monkeypatch):
    (tmp_path / "absent.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    encoded = encode([Sample(1, [2]), Pair(3, 4), Lookup({"a": 5}), collections.UserList([6]), Split.TRAIN])
    for part in encoded[:4]:
        part["class"] = "absent:Thing"
    encoded[4]["value"] = ("absent:Thing", *encoded[4]["value"][1:])
    sample, pair, lookup, items, split = decode(encoded)
    assert (sample.x, sample["ids"], pair.right, pair, lookup, items) == (1, [2], 4, (3, 4), {"a": 5}, [6])
    assert split == "train"
    assert "absent" not in sys.modules


def test_without_the_class_a_dataclass_still_serves_in_a_set_and_as_a_key(monkeypatch):
    data = saved([{Sample(1, ()), Sample(2, ())}, {Sample(3, ()): "three"}])
    monkeypatch.setattr(classes, "imported_class", lambda name: dict if name == "builtins:dict" else None)
    members, table = loaded(data)
    assert sorted(member.x for member in members) == [1, 2]
    assert [(key.x, value) for key, value in table.items()] == [(3, "three")]


@pytest.mark.parametrize(
    "name", ["subprocess:Popen", "os:system", "threading:Thread", "torch.nn.modules.linear:Linear"]
)
def test_only_containers_are_built(name):
    assert subprocess.Popen
    assert decode(encode(types.SimpleNamespace(a=1)) | {"class": name}) == {"a": 1}


def test_a_namedtuple_whose_fields_changed_is_not_misread():
    back = decode(encode(Pair(1, 2)) | {"keys": ["right", "left"]})
    assert (back.right, back.left) == (1, 2)


def tensors():
    x = torch.arange(12.0).view(3, 4)
    with warnings.catch_warnings(), torch.inference_mode():
        warnings.simplefilter("ignore")
        inferred = x + 1
    return {
        "transposed": x.t(),
        "column": x[:, 1],
        "expanded": x[1, :1].expand(5, 5),
        "empty": x[:0],
        "conjugate": torch.complex(x, x).conj(),
        "float8": x.to(torch.float8_e4m3fn)[1],
        "uint16": x.to(torch.uint16),
        "sparse": x.to_sparse(),
        "computed": x.clone().requires_grad_() * 2,
        "parameter": nn.Parameter(x.clone()),
        "subclass": x.as_subclass(Marked),
        "inference": inferred[1],
    }


@pytest.mark.parametrize("name", tensors())
@pytest.mark.parametrize("copy", [False, True])
def test_tensors(name, copy):
    tensor = tensors()[name]
    back = round_trip(tensor, copy=copy)
    assert (type(back), back.requires_grad) == (type(tensor), tensor.requires_grad)
    torch.testing.assert_close(back, tensor, rtol=0, atol=0)


def test_meta_and_jagged_tensors():
    jagged = torch.nested.nested_tensor([torch.ones(2, 3), torch.zeros(1, 3)], layout=torch.jagged)
    meta, back = round_trip([torch.empty(2, device="meta"), jagged], copy=True)
    assert (meta.is_meta, meta.shape) == (True, (2,))
    assert [part.tolist() for part in back.unbind()] == [part.tolist() for part in jagged.unbind()]


@pytest.mark.parametrize("copy", [False, True])
def test_a_small_view_leaves_its_storage_behind(copy):
    big = torch.arange(1_000_000.0)
    views = [big[5:9], big[5:9], big[::250_000], big[7:8].expand(1_000_000)]
    data = saved(views, copy=copy)
    assert len(data) < 4000
    back = loaded(data)
    assert all(map(torch.equal, back, views))
    assert back[0].data_ptr() == back[1].data_ptr()
    assert big.untyped_storage().nbytes() == views[0].untyped_storage().nbytes() == 4_000_000


@pytest.mark.parametrize("copy", [False, True])
def test_shared_memory_stays_shared(copy):
    x = torch.zeros(3, 4)
    whole, transposed, row = round_trip([x.detach(), x.t(), x[1]], copy=copy)
    whole[1, 2] = 7
    assert transposed[2, 1] == row[2] == 7


def test_one_storage_under_two_dtypes():
    x = torch.ones(4)
    floats, bits = round_trip([x, x.view(torch.int32)])
    assert torch.equal(floats.view(torch.int32), bits)


def test_a_copy_is_independent():
    tree = {"dense": torch.ones(2), "sparse": torch.ones(2).to_sparse(), "array": np.ones(2), "list": [1.0, 1.0]}
    encoded = encode(tree, copy=True)
    tree["dense"].zero_(), tree["sparse"].zero_(), tree["array"].fill(0), tree["list"].clear()
    assert [float(sum(value)) for value in decode(encoded).values()] == [2, 2, 2, 2]


def test_generators_go_on_where_they_were():
    generators = [
        torch.Generator().manual_seed(1),
        random.Random(1),
        np.random.default_rng(1),
        np.random.RandomState(1),
    ]

    def draw(g):
        return torch.rand(1, generator=g[0]).item(), g[1].gauss(), g[2].random(), g[3].normal()

    draw(generators)
    assert draw(round_trip(generators)) == draw(generators)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: 0, r"the function at 'a\.1': reading it back would run code"),
        (nn.ReLU(), r"the ReLU at 'a\.1': name it as an object of its own"),
        (Sample(threading.Lock()), r"the lock at 'a\.1\.x'"),
        (collections.defaultdict(lambda: 0), r"at 'a\.1\.default_factory': use a built-in type"),
        (nn.UninitializedParameter(), "run the model once first"),
        (np.ma.array([1], mask=[True]), "its mask would be lost"),
    ],
)
def test_the_rest_is_refused_by_path(value, message):
    with pytest.raises(TypeError, match=message):
        encode({"a": [0, value]})


def test_a_callback_replaces_what_is_refused_once():
    paths = []
    tree = {"sample": Sample(print), "lookup": Lookup({"lock": threading.Lock()})}
    back = round_trip(tree, refused=lambda path, value: paths.append(path) or pathlib.Path("gone"))
    assert paths == [("sample", "x"), ("lookup", "lock")]
    assert back["sample"].x == back["lookup"]["lock"] == pathlib.Path("gone")


def test_cycles_and_endless_nesting():
    cycle = [1]
    cycle.append(cycle)
    with pytest.raises(TypeError, match="at '1': it contains itself"):
        encode(cycle)
    assert round_trip(cycle, refused=lambda path, value: None) == [1, None]
    deep = 0
    for _ in range(100):
        deep = Pair(deep, 0)
    assert round_trip(deep) == deep
    with pytest.raises(TypeError, match="deeper than 100 levels"):
        encode([[deep]])
