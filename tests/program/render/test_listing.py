import pytest

import sapwood as sw
from sapwood.program import Operator
from tests.program.formats.test_saved import STORED
from tests.program.helpers import SAMPLES, named_everywhere, op, program_of, traced_training


def test_a_whole_listing():
    assert sw.Program.load(STORED).listing().splitlines() == [
        "block 0 (parent -1)",
        "  var x : dense float32[batch, -1, 4], lod_level=1, input",
        "  var w : dense float32[4, 2], persistable parameter",
        "  var h : dense float32",
        "  var y : tensor_array",
        "",
        "  h = matmul(X=x, Y=w) [trans_y=False]",
        f"  {'y = while(X=h) [sub_block=1] {block 1}':72}  # target, head, model.py:12",
        "  return y",
        "  # not shown: 1 operator after the forward pass",
        "",
        "block 1 (parent 0)",
        "  h = clip(X=h) [bounds=[-inf, 6.0], fill=nan, turn=1j]",
    ]


@pytest.mark.parametrize(
    ("make", "later"),
    [
        (lambda: sw.Program.load(SAMPLES / "mlp_train.v2.pdmodel"), ["@GRAD", "_grad(", "sgd("]),
        (lambda: sw.Program.load(SAMPLES / "mlp_train.v3.json"), ["gradient", "_grad(", "sgd_(", "full_like"]),
        (lambda: traced_training(1), [".grad", "tanh_backward", "add_", "ones_like"]),
    ],
)
def test_gradients_and_later_phases_appear_with_backward(make, later):
    program = make()
    assert [word for word in later if word in program.listing()] == []
    assert [word for word in later if word in program.listing(backward=True)] == later


def test_one_block():
    program = sw.Program.load(SAMPLES / "cond.v2.pdmodel")
    listing = program.listing(block=2)
    assert listing.startswith("block 2 (parent 0)") and "exp(" in listing and "scale(" not in listing
    assert "reduce_sum" not in program.listing(block=1) + program.to_dot(block=1)
    for wrong in (3, -1, "1"):
        with pytest.raises(ValueError, match=f"from 0 to 2; found {wrong!r}"):
            program.listing(block=wrong)


def test_constants_and_dtypes():
    listing = sw.Program.load(SAMPLES / "kinds.v2.pdmodel").listing()
    assert "fill_constant_5.tmp_0 = -inf [shape=[2], dtype=float32]" in listing
    assert "assign_1.tmp_0 = [1, -2] [shape=[2], dtype=int64]" in listing
    assert "[in_dtype=float32, out_dtype=bfloat16" in listing


def test_a_fill_from_a_tensor_is_no_constant():
    fill = Operator("fill_constant", {"ValueTensor": ("v",)}, {"Out": ("x",)}, {"value": 0.0})
    assert "x = fill_constant(ValueTensor=v)" in program_of(fill).listing()


def test_long_values_are_cut():
    attributes = {"list": list(range(10_000)), "text": "a" * 10_000, "both": [["b" * 100] * 100] * 100}
    listing = program_of(op("f", attributes=attributes)).listing()
    assert "7, ... 9,992 more]" in listing
    assert len(listing) < 400


def test_control_characters_stay_text():
    listing = named_everywhere("a\x1b[2J\nb").listing()
    assert "\x1b" not in listing and listing.count(r"a\x1b[2J\nb") == 7
